"""Plans for the gradients of a convolution."""

from collections.abc import Iterator

from cudaops_cli.gpu.plan import Plan, Traits
from cudaops_cli.kernels import conv_apply_hopper, conv_hopper, conv_portable, conv_weights_hopper
from cudaops_cli.ops.problems import ConvolutionBackward


def plans(problem: ConvolutionBackward, traits: Traits) -> Iterator[Plan]:
    """Every plan that applies, the fastest first. Each gradient uses Hopper's kernel if it can."""
    work = conv_apply_hopper.Work(problem.forward, transposed=True)
    hopper_dw = traits.hopper and conv_weights_hopper.suits(problem)
    if traits.hopper and "dx" in problem.wanted and work.suits:
        for tile in conv_apply_hopper.tiles(work, traits):
            variant = f"dx {tile}" + ", dw" * hopper_dw
            yield _steps(problem, traits, tile, hopper_dw).plan(variant)
    elif hopper_dw:
        yield _steps(problem, traits, None, hopper_dw).plan("dw")
    portable = _steps(problem, traits, None, hopper_dw=False)
    yield Plan("portable", "fma", tuple(portable.launches), portable.scratch)


def _steps(
    problem: ConvolutionBackward, traits: Traits, dx_tile: conv_apply_hopper.Tile | None, hopper_dw: bool
) -> conv_hopper.Steps:
    conv, steps = problem.forward, conv_hopper.Steps(traits)
    if dx_tile:
        conv_apply_hopper.add(steps, conv_apply_hopper.Work(conv, transposed=True), dx_tile)
    elif "dx" in problem.wanted:
        steps.launches.append(conv_portable.apply(conv, traits, transposed=True))

    if hopper_dw:
        conv_weights_hopper.add(steps, problem, conv_weights_hopper.part_chunks(conv, traits))
    elif problem.wanted - {"dx"}:
        partials = conv_portable.split_pixels(problem, traits)
        steps.scratch |= partials.scratch
        steps.launches.append(conv_portable.weights(conv, traits, partials))
        steps.launches.append(conv_portable.join(conv, partials))
    return steps
