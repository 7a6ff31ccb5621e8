"""Attention's 16-bit gradients on Hopper: the launches of cuda_src/attention/backward_relay."""

import math

import numpy as np

from cudaops_cli.gpu.plan import C_TYPES, Kernel, Launch, Plan, Pointer, Traits, ceil_div
from cudaops_cli.kernels import attention_backward_hopper as H
from cudaops_cli.kernels.divisor import divisor
from cudaops_cli.ops.problems import Attention

_ITEM = 128  # Keys.
_SLAB = 64
_TERM_BYTES = 8  # For each query.


def plan(problem: Attention, traits: Traits, lag: float = 3, **extra: int) -> Plan:
    """The pass that prepares, and the one that finds the gradients."""
    depth = H._depth(problem)
    step = 64 if depth > 64 else 128
    steps, items = ceil_div(problem.queries, step), ceil_div(problem.keys, _ITEM)
    key_heads, group = problem.batch * problem.kv_heads, problem.heads // problem.kv_heads
    rows = problem.batch * problem.heads * steps * step
    counters = 1 + 2 * key_heads * items
    macros = {"ELEMENT": C_TYPES[problem.dtype], "DEPTH": depth}
    prepare = Launch(
        Kernel.of("attention/backward_relay/prepare.cu", "attention_backward_prepare", **macros),
        grid=(rows // _SLAB,),
        threads=128,
        arguments=(
            (
                divisor(steps * step // _SLAB),
                *map(np.int32, (problem.queries, problem.depth, problem.value_depth)),
                *map(np.int32, (-problem.highest, problem.keys - 1 - problem.lowest, counters)),
            ),
            *map(Pointer, ("o", "do", "lse", "dq", "terms", "counters")),
        ),
        dependent=True,
    )
    most = max(round(lag * traits.multiprocessors / (group * _mean_steps(problem, step))), 1)
    abreast = ceil_div(key_heads, ceil_div(key_heads, most))
    log2e = math.log2(math.e)
    shape = (
        np.int32(key_heads),
        divisor(problem.kv_heads),
        *map(np.int32, (group, problem.queries, problem.keys, steps, items, abreast)),
        *map(np.int32, (-problem.highest, -problem.lowest)),
        np.float32(problem.scale / problem.softcap if problem.softcap else problem.scale * log2e),
        np.float32((problem.softcap or 0) * log2e),
        np.float32(problem.scale),
    )
    maps = tuple(
        H._map(problem, name, step if name in ("q", "do") else _SLAB)
        for name in ("q", "k", "v", "do", "dq", "dk", "dv")
    )
    gradients = Launch(
        Kernel.of(
            "attention/backward_relay/gradients.cu",
            "attention_backward_relay",
            SOFTCAP=problem.softcap is not None,
            **macros,
            **extra,
        ),
        grid=(min(key_heads * items, traits.multiprocessors),),
        threads=3 * 128,
        arguments=(
            maps,
            shape,
            (Pointer("terms"), Pointer("sums"), Pointer("counters"), Pointer("counters", 4)),
        ),
        shared_bytes=227 * 1024,
        dependent=True,
    )
    scratch = {
        "terms": rows * _TERM_BYTES,
        "sums": rows * depth * 4 if items > 1 else 16,
        "counters": counters * 4,
    }
    return Plan("hopper", "relay", (prepare, gradients), scratch)


def _mean_steps(problem: Attention, step: int) -> float:
    """How many steps an item takes for each query head, going by a sample of the items."""
    items = np.linspace(0, (problem.keys - 1) // _ITEM, 33).round()
    first = np.maximum(items * _ITEM - problem.highest, 0) // step
    last = np.minimum((items + 1) * _ITEM - 1 - problem.lowest, problem.queries - 1) // step
    return float(np.maximum(last - first + 1, 1).mean())
