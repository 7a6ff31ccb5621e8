"""Plans for the gradients of a convolution."""

from collections.abc import Iterator

from cudaops_cli.gpu.plan import Plan, Traits
from cudaops_cli.kernels import conv_portable
from cudaops_cli.ops.problems import ConvolutionBackward


def plans(problem: ConvolutionBackward, traits: Traits) -> Iterator[Plan]:
    """Every plan that applies, the fastest first."""
    conv, launches, scratch = problem.forward, [], {}
    if "dx" in problem.wanted:
        launches.append(conv_portable.apply(conv, traits, transposed=True))
    if problem.wanted - {"dx"}:
        partials = conv_portable.split_pixels(problem, traits)
        launches += (
            conv_portable.weights(conv, traits, partials),
            conv_portable.join(conv, partials),
        )
        scratch = partials.scratch
    yield Plan("portable", "fma", tuple(launches), scratch)
