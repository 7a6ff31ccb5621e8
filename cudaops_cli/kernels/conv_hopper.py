"""What the plans of the Hopper convolutions share; see cuda_src/conv/hopper.cuh."""

from dataclasses import dataclass, field
from math import prod

import numpy as np

from cudaops_cli.gpu.plan import Argument, Launch, Plan, Pointer, Traits
from cudaops_cli.kernels.conv_portable import Fallback
from cudaops_cli.kernels.divisor import divisor
from cudaops_cli.ops.problems import Convolution

THREADS = 512
CHUNK = 64  # The depth of one stage.
ROW_BYTES = 128  # One piece of a chunk.
MOST_GATHERED = 15  # Rows, and columns, of a window that is read through a table of terms.
_MOST_INDEX = 2**30  # Leaves room in 32 bits for tiles past the end, and for offsets in bytes.


@dataclass
class Steps:
    """A plan being put together."""

    traits: Traits
    launches: list[Launch] = field(default_factory=list)
    scratch: dict[str, int] = field(default_factory=dict)

    def flags(self, count: int) -> Fallback | None:
        """Set aside this many fallback flags, if any."""
        if not count:
            return None
        used = self.scratch.get("flags", 0)
        self.scratch["flags"] = used + 4 * count
        return Fallback(Pointer("flags", used), count)

    def plan(self, variant: str) -> Plan:
        """The finished plan."""
        fallback = "flags" if "flags" in self.scratch else None
        return Plan("hopper", variant, tuple(self.launches), self.scratch, fallback)


def pieces(conv: Convolution) -> int:
    """How many 16-bit values stand for one element."""
    return 2 if conv.dtype == "float32" else 1


def suits(conv: Convolution) -> bool:
    """Whether the shape meets what every Hopper convolution needs."""
    plane = prod(map(max, conv.window.image, conv.window.output))
    planes = max(conv.batch, conv.channels, conv.filters)
    return conv.groups == 1 and planes * plane < _MOST_INDEX


def gathers(conv: Convolution) -> bool:
    """Whether a table of terms can describe the window."""
    return max(conv.window.size) <= MOST_GATHERED


def raster(batch: int, grid: tuple[int, int]) -> Argument:
    """The kernels' Raster struct."""
    return divisor(grid[1]), divisor(grid[0]), np.int32(batch * prod(grid))
