"""Plans for the forward convolution."""

from collections.abc import Iterator

from cudaops_cli.gpu.plan import Plan, Traits
from cudaops_cli.kernels import conv_portable
from cudaops_cli.ops.problems import Convolution


def plans(problem: Convolution, traits: Traits) -> Iterator[Plan]:
    """Every plan that applies, the fastest first."""
    yield Plan("portable", "fma", (conv_portable.apply(problem, traits, transposed=False),))
