"""Private. NumPy arrays in the terms of the operations."""

from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudaops_cli.ops.tensors import Spec

Array = NDArray[Any]


def numpy_dtype(name: str) -> np.dtype[Any]:
    """The NumPy type of this name. ml_dtypes can take a second to import, so it waits for need."""
    if name == "bfloat16":
        import_module("ml_dtypes")  # It registers the name with NumPy.
    return np.dtype(name)


def spec_of(array: Array) -> Spec:
    """The shape and type of a dense copy of the array."""
    return Spec(array.shape, array.dtype.name)


def rounded(array: Array, dtype: str) -> Array:
    """The array in another type, in which values past the largest become infinite."""
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(numpy_dtype(dtype), copy=False)
