"""Plans for the forward convolution."""

from collections.abc import Iterator

from cudaops_cli.gpu.plan import Plan, Traits
from cudaops_cli.kernels import conv_apply_hopper, conv_hopper, conv_portable
from cudaops_cli.ops.problems import Convolution


def plans(problem: Convolution, traits: Traits) -> Iterator[Plan]:
    """Every plan that applies, the fastest first."""
    work = conv_apply_hopper.Work(problem, transposed=False)
    if traits.hopper and work.suits:
        for tile in conv_apply_hopper.tiles(work, traits):
            steps = conv_hopper.Steps(traits)
            conv_apply_hopper.add(steps, work, tile)
            yield steps.plan(f"y {tile}")
    yield Plan("portable", "fma", (conv_portable.apply(problem, traits, transposed=False),))
