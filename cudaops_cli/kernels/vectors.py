"""The host's side of common/vector.cuh."""

from cudaops_cli.ops.problems import ITEM_BYTES, DType

VECTOR_BYTES = 16


def vector_items(dtype: DType) -> int:
    """How many elements the widest access moves."""
    return VECTOR_BYTES // ITEM_BYTES[dtype]
