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

    __slots__ = ("_framework", "_scope", "index", "stream", "views")

    def __init__(self, arrays: Mapping[str, Any], stream: object = None) -> None:
        self._framework = framework = frameworks.choose(arrays.values())
        self.views = {name: framework.view(name, array) for name, array in arrays.items()}
        places = {view.device for view in self.views.values()}
        if len(places) > 1:
            found = ", ".join(f"{name} on GPU {view.device}" for name, view in self.views.items())
            raise InputError(f"the arrays must share one GPU; found {found}")
        self.index = index = places.pop()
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

    @property
    def signature(self) -> tuple[object, ...]:
        """All but the addresses: calls that agree in this and their options share a program."""
        return (
            device.get(self.index),
            *[
                (name, x.shape, x.strides, x.dtype, x.address % 16)
                for name, x in self.views.items()
            ],
        )

    def empty(self, shape: tuple[int, ...], dtype: str) -> View:
        """A new dense array."""
        return self._framework.view("", self._framework.empty(shape, dtype, self.index))

    def copy(self, target: View, source: View) -> None:
        """Queue a copy between arrays of one shape, whatever their strides and types."""
        self._framework.copy(target.owner, source.owner)

    def convert(self, view: View, dtype: str) -> View:
        """A dense, aligned copy in the given type."""
        result = self.empty(view.shape, dtype)
        self.copy(result, view)
        return result

    def dense(self, view: View) -> View:
        """The view itself if it is dense and aligned, or else a copy that is."""
        return view if view.dense and view.aligned else self.convert(view, view.dtype)

    def program(self, problem: Problem, family: Family | Literal["auto"] = "auto") -> Program:
        """The fastest program for the problem on the arrays' GPU."""
        return device.get(self.index).program(problem, family)

    def launch(self, program: Program, addresses: dict[str, int]) -> None:
        """Queue the program. Its scratch is added to `addresses`."""
        if program.scratch_bytes:
            # Dropping the block on return is safe: the pool reuses it only on this stream.
            _block, base = self._framework.scratch(program.scratch_bytes, self.index)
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
