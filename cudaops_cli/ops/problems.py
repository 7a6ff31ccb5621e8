"""Validated work: the sizes and resolved options of one call, without its data.

A problem is all that a reference, a plan or the judge needs to know. It is hashable, so plans are
cached by it. No size is zero. Tensors are dense and row-major unless a field gives their strides.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

DType = Literal["float32", "float16", "bfloat16"]
ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "bool": 1}


class Strides(NamedTuple):
    """Steps, in elements, through a [batch, head, row, channel] tensor with adjacent channels."""

    batch: int
    head: int
    row: int


class Mask(NamedTuple):
    """A mask as seen through [batch, head, query, key]; a broadcast axis has stride 0."""

    dtype: DType | Literal["bool"]
    strides: tuple[int, int, int, int]


@dataclass(frozen=True, kw_only=True)
class Attention:
    """q, k, v [, mask] -> o [, lse]. Inputs without a head axis have one head.

    Causal, window and alignment are folded into one band: query i sees key j when
    lowest <= j - i <= highest. Both lie in [-queries, keys], and those values mean no limit.
    """

    dtype: DType
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    depth: int
    value_depth: int
    scale: float
    lowest: int
    highest: int
    softcap: float | None
    mask: Mask | None
    q_strides: Strides
    k_strides: Strides
    v_strides: Strides
    with_lse: bool

    @property
    def banded(self) -> bool:
        """Whether the band hides any key from any query."""
        return self.lowest > 1 - self.queries or self.highest < self.keys - 1


@dataclass(frozen=True, kw_only=True)
class AttentionBackward:
    """q, k, v, do [, mask] [, o, lse] -> dq, dk, dv. `saved` says that o and lse are given."""

    forward: Attention
    saved: bool


@dataclass(frozen=True, kw_only=True)
class Window:
    """A window that slides over an image. Every pair is (vertical, horizontal)."""

    image: tuple[int, int]
    size: tuple[int, int]
    stride: tuple[int, int]
    dilation: tuple[int, int]
    before: tuple[int, int]  # Padding at the top and left; `output` accounts for the rest.
    output: tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class Convolution:
    """x, w [, bias] -> y."""

    dtype: DType
    batch: int
    channels: int
    filters: int
    groups: int
    window: Window
    with_bias: bool


@dataclass(frozen=True, kw_only=True)
class ConvolutionBackward:
    """x, w, dy -> those of dx, dw and dbias that are `wanted`."""

    forward: Convolution
    wanted: frozenset[str]


@dataclass(frozen=True, kw_only=True)
class Pooling:
    """x -> y."""

    dtype: DType
    planes: int
    window: Window


@dataclass(frozen=True, kw_only=True)
class PoolingBackward:
    """x, dy -> dx."""

    forward: Pooling


@dataclass(frozen=True, kw_only=True)
class GeluBackward:
    """x, dy -> dx."""

    dtype: DType
    count: int
    approximate: Literal["tanh", "none"]


@dataclass(frozen=True, kw_only=True)
class Softmax:
    """x -> y, both seen as [outer, width, inner] and normalized along width."""

    dtype: DType
    outer: int
    width: int
    inner: int
    scale: float


@dataclass(frozen=True, kw_only=True)
class LogSumExp:
    """md -> lse, which is float32 whatever the pairs' type."""

    dtype: DType
    count: int
    base: Literal["2", "e"]


Problem = (
    Attention
    | AttentionBackward
    | Convolution
    | ConvolutionBackward
    | Pooling
    | PoolingBackward
    | GeluBackward
    | Softmax
    | LogSumExp
)
