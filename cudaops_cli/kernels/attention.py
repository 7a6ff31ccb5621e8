"""Attention: the Hopper kernel where it applies, and the portable one everywhere."""

from collections.abc import Iterator

from cudaops_cli.gpu.plan import Plan, Traits
from cudaops_cli.kernels import attention_hopper, attention_portable
from cudaops_cli.ops.problems import Attention


def plans(problem: Attention, traits: Traits) -> Iterator[Plan]:
    """Every plan for the problem, the fastest first."""
    yield from attention_hopper.plans(problem, traits)
    yield from attention_portable.plans(problem, traits)
