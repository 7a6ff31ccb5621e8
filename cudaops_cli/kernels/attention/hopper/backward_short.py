"""Attention's gradients with each small head in one block: the launch of backward_short.cu."""

from cudaops_cli.kernels.attention import masks, params
from cudaops_cli.kernels.attention.backward_steps import CHECK_BYTES
from cudaops_cli.kernels.attention.hopper.tensors import tensor_map
from cudaops_cli.kernels.attention.params import SLAB, Dims
from cudaops_cli.kernels.attention.portable import backward as portable
from cudaops_cli.kernels.attention.steps import Steps
from cudaops_cli.ops.problems import Attention, AttentionBackward
from cudaops_cli.plan import Kernel, Launch, Plan, Pointer, Struct, Traits, ceil_div


def takes(problem: Attention) -> bool:
    """Whether the kernel exists for a problem that suits the tensor cores."""
    small = max(problem.queries, problem.keys) <= 2 * SLAB and Dims.of(problem).head <= 64
    return small and problem.heads == problem.kv_heads and problem.softcap is None


def pays(problem: Attention, traits: Traits) -> bool:
    """Whether it beats the kernels that overlap a head's loads with another's products.

    In 16 bits those win on full tiles, as soon as a multiprocessor has several heads to take.
    """
    few = problem.batch * problem.heads <= 2 * traits.multiprocessors
    return problem.dtype == "float32" or max(problem.queries, problem.keys) <= SLAB or few


def plan(problem: AttentionBackward, traits: Traits) -> Plan:
    """The kernel and, in float32, the fallback."""
    forward, dims, steps = problem.forward, Dims.of(problem.forward), Steps()
    split = forward.dtype == "float32"
    consumers = ceil_div(max(forward.queries, forward.keys), SLAB)
    rows, heads = consumers * SLAB, forward.batch * forward.heads
    blocks = 1 if consumers > 1 else 2 if split and dims.head > 32 else 4
    resident, persistent = blocks * traits.multiprocessors, blocks < 4
    kernel = Kernel.of(
        "attention/hopper/backward_short.cu",
        "attention_backward_short",
        **params.macros(forward, dims),
        CONSUMERS=consumers,
        BLOCKS=blocks,
        PERSISTENT=persistent,
        DMASK=problem.with_dmask,
    )
    operands, tensors = params.operands(problem), params.tensors(problem)
    fields: Struct = {
        **{name: tensor_map(forward, operands[name], rows) for name in "qkv"},
        "d_o": tensor_map(forward, operands["do"], rows),
        **{name: tensors[name] for name in ("dq", "dk", "dv")},
        "shape": params.shape(forward, natural=True, mask=masks.BY_QUERY),
        "checks": Pointer("checks" if split else None),
        "ds": Pointer(masks.ds_buffer(problem)),
        "resident": resident,
    }
    # dS takes the place of K and V.
    pair_bytes, weight_bytes = rows * sum(dims.row_bytes), rows * rows * dims.item_bytes
    shared_bytes = pair_bytes + max(pair_bytes, weight_bytes) + weight_bytes + 1024
    masks.pack(steps, forward, masks.BY_QUERY)
    grid = min(heads, resident) if persistent else heads
    steps.add(Launch(kernel, (grid,), 128 * consumers, fields, shared_bytes))
    if not split:
        masks.reduce_dmask(steps, problem, traits)
        return steps.plan("hopper", "short")
    steps.reserve({"checks": heads * CHECK_BYTES})
    portable.add(steps, problem, traits, as_fallback=True)
    return steps.plan("hopper", "short", portable.FLAGS)
