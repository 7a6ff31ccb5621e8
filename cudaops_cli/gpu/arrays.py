"""Calls on arrays that already live on a GPU.

Nothing here waits for the GPU. Results and scratch come from the arrays' own framework, whose pool
knows the stream that each block belongs to.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Literal, Self

from cudaops_cli.errors import InputError
from cudaops_cli.gpu import device, frameworks
from cudaops_cli.gpu.frameworks import View, on_gpu
from cudaops_cli.gpu.plan import Family
from cudaops_cli.gpu.program import Program
from cudaops_cli.ops.problems import Problem

__all__ = ["Call", "View", "on_gpu"]


class Call:
    """The arrays of one call, their GPU and their stream. Use it in a `with` block."""

    __slots__ = ("_framework", "_scope", "index", "signature", "stream", "views")

    def __init__(self, arrays: Mapping[str, Any], stream: object = None) -> None:
        self._framework = framework = frameworks.choose(arrays.values())
        self.views: dict[str, View] = {}
        layouts = []
        for name, array in arrays.items():
            self.views[name] = view = framework.view(name, array)
            layouts.append((name, view.address % 16, view[2:]))
        self.index = index = view.device
        for view in self.views.values():
            if view.device != index:
                found = ", ".join(f"{name} on GPU {x.device}" for name, x in self.views.items())
                raise InputError(f"the arrays must share one GPU; found {found}")
        # All but the addresses: calls that agree in this and their options share a program.
        self.signature = (device.get(index), *layouts)
        wanted = None if stream is None else _handle(stream)
        self._scope: AbstractContextManager[object] | None
        self.stream, self._scope = framework.enter(index, wanted)

    def __enter__(self) -> Self:
        if self._scope is not None:
            self._scope.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        if self._scope is not None:
            self._scope.__exit__(None, None, None)

    def allocate(self, shape: tuple[int, ...], dtype: str) -> tuple[Any, int]:
        """A new dense array, and its address."""
        return self._framework.allocate(shape, dtype, self.index)

    def copy(self, target: Any, source: Any) -> None:
        """Queue a copy between arrays of one shape, whatever their strides."""
        self._framework.copy(target, source)

    def dense(self, view: View) -> View:
        """A dense, aligned copy."""
        array, _ = self.allocate(view.shape, view.dtype)
        self.copy(array, view.owner)
        return self._framework.view("", array)

    def program(self, problem: Problem, family: Family | Literal["auto"] = "auto") -> Program:
        """The fastest program for the problem on the arrays' GPU."""
        return device.get(self.index).program(problem, family)

    def launch(self, program: Program, addresses: dict[str, int]) -> None:
        """Queue the program. Its scratch is added to `addresses`."""
        if program.scratch_bytes:
            # Dropping the block on return is safe: the pool reuses it only on this stream.
            _block, base = self._framework.allocate((program.scratch_bytes,), "uint8", self.index)
            for name, offset in program.scratch_offsets.items():
                addresses[name] = base + offset
        program.start(addresses, self.stream)


def _handle(stream: object) -> int:
    """The driver's number for a stream of PyTorch, CuPy or cuda.core, or the number itself."""
    if hasattr(stream, "cuda_stream"):
        stream = stream.cuda_stream
    elif hasattr(stream, "ptr"):
        stream = stream.ptr
    elif hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    if isinstance(stream, bool) or not isinstance(stream, int) or not 0 <= stream < 2**64:
        raise InputError(f"stream must be a CUDA stream or its integer handle; found {stream!r}")
    return stream
