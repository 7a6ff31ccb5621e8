"""Launches of the Hopper kernel that computes dw and dbias."""

from dataclasses import replace
from math import prod

from cudaops_cli.gpu.plan import C_TYPES, Kernel, Launch, Pointer, ceil_div
from cudaops_cli.kernels import conv_hopper, conv_portable
from cudaops_cli.kernels.conv_hopper import CHUNK, ROW_BYTES, THREADS
from cudaops_cli.kernels.conv_portable import Partials, ints
from cudaops_cli.kernels.divisor import divisor
from cudaops_cli.ops.problems import Convolution, ConvolutionBackward, Window

_STAGE_ROWS = 256  # The tile's filters and terms together.
_STAGES = {2: 2, 1: 5}  # By pieces.
_RESERVED_BYTES = 10 * 1024  # Shared memory beside the stages.
LEAST_TERMS = 4  # With fewer, a filter's sums too often all cancel and call the fallback.


def suits(problem: ConvolutionBackward) -> bool:
    """Whether the kernel takes this problem."""
    conv = problem.forward
    return (
        "dw" in problem.wanted
        and conv_hopper.suits(conv)
        and conv_hopper.gathers(conv)
        and conv_portable.filter_size(conv) >= LEAST_TERMS
    )


def add(steps: conv_hopper.Steps, problem: ConvolutionBackward) -> None:
    """Queue the launches."""
    conv, window = problem.forward, problem.forward.window
    term_tiles, filter_tiles = _tiles(conv)
    chunks = ceil_div(conv_portable.output_pixels(conv), CHUNK)
    part_chunks = conv_hopper.part_chunks(chunks, term_tiles * filter_tiles, steps.traits)
    partials = Partials.of(problem, part_chunks * CHUNK)
    items = term_tiles * filter_tiles * partials.parts
    blocks = min(items, steps.traits.multiprocessors)
    pieces = conv_hopper.pieces(conv)
    fallback = steps.flags(blocks if pieces == 2 else 0)

    one = (1, 1)
    pointwise = Window(
        image=window.output, size=one, stride=one, dilation=one, before=(0, 0), output=window.output
    )
    gradient = replace(conv, channels=conv.filters, window=pointwise)
    run = next(run for run in (8 // pieces, 4, 1) if prod(window.output) % run == 0)
    arguments = (
        (Pointer("dy"), conv_portable.geometry(gradient), *ints(run)),
        (Pointer("x"), conv_portable.geometry(conv), *ints(run if window == pointwise else 1)),
        partials.argument,
        fallback.flags if fallback else Pointer(None),
        (
            conv_hopper.raster(conv.batch, window.output),
            divisor(term_tiles),
            divisor(filter_tiles),
            *ints(items),
        ),
    )
    kernel = Kernel.of(
        "conv/weights_hopper.cu",
        "conv_weights_hopper",
        ELEMENT=C_TYPES[conv.dtype],
        FILTERS=_tile_filters(conv),
    )
    shared_bytes = _STAGES[pieces] * pieces * _STAGE_ROWS * ROW_BYTES + _RESERVED_BYTES
    steps.scratch |= partials.scratch
    steps.overlap(Launch(kernel, (blocks,), THREADS, arguments, shared_bytes))
    if fallback:
        steps.closing.append(conv_portable.weights(conv, steps.traits, partials, fallback))
    steps.closing.append(conv_portable.join(conv, partials))


def _tile_filters(conv: Convolution) -> int:
    return 64 if conv.filters <= 64 else 128


def _tiles(conv: Convolution) -> tuple[int, int]:
    """How many lie along the terms, and along the filters."""
    filters, terms = _tile_filters(conv), conv_portable.filter_size(conv)
    return ceil_div(terms, _STAGE_ROWS - filters), ceil_div(conv.filters, filters)
