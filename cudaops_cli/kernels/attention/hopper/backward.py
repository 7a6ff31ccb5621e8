"""Attention's gradients on Hopper's tensor cores: which kernels take a problem."""

from collections.abc import Iterator

from cudaops_cli.kernels.attention import params
from cudaops_cli.kernels.attention.hopper import backward_fused as fused
from cudaops_cli.kernels.attention.hopper import backward_short as short
from cudaops_cli.kernels.attention.hopper import backward_two_pass as two_pass
from cudaops_cli.kernels.attention.hopper.tensors import can_map
from cudaops_cli.ops.problems import AttentionBackward
from cudaops_cli.plan import Plan, Traits


def plans(problem: AttentionBackward, traits: Traits) -> Iterator[Plan]:
    """The Hopper plans, given o and lse, the fastest first. A problem may suit none."""
    if not (params.suits_tensor_cores(problem.forward) and can_map(problem)):
        return
    others = [way for way in (short, fused) if way.takes(problem.forward)]
    paying = [way for way in others if way.pays(problem.forward, traits)]
    yield from (way.plan(problem, traits) for way in paying)
    yield from two_pass.plans(problem, traits)
    yield from (way.plan(problem, traits) for way in others if way not in paying)
