"""Calls on arrays that live on a GPU.

Some kernels take 10 microseconds, so all that can be settled without the addresses is settled once,
and a repeat call does one dictionary lookup before it allocates and launches.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from cudaops_cli.api.request import Request, check_target
from cudaops_cli.errors import InputError
from cudaops_cli.gpu import arrays
from cudaops_cli.gpu.arrays import View
from cudaops_cli.gpu.program import Program
from cudaops_cli.ops.placement import Placement
from cudaops_cli.ops.problems import ITEM_BYTES
from cudaops_cli.ops.tensors import Shape, Spec

_REMEMBERED = 4096  # A decoding loop makes a new shape at every step, so the cache must forget.
_OUT = "out for "  # Sets a target's name apart from an input's.


class _Prepared(NamedTuple):
    program: Program
    inputs: tuple[str, ...]
    copied: tuple[str, ...]  # The inputs that the kernels cannot read where they lie.
    outputs: tuple[tuple[str, Shape, str], ...]


_prepared: dict[tuple[object, ...], _Prepared] = {}


def apply(request: Request) -> dict[str, Any]:
    """Queue the work and return its outputs at once."""
    tensors = request.inputs
    if targets := request.targets():
        tensors = tensors | {_OUT + name: array for name, array in targets.items()}
    with arrays.Call(tensors, request.stream) as gpu:
        key = (request.op, request.wanted, gpu.signature)
        try:
            prepared = _prepared[key, request.options, request.placement]
        except (KeyError, TypeError):  # A list, as an option, has no hash.
            prepared = None
        program, inputs, copied, outputs = prepared or _look_up(request, gpu, key)
        views = gpu.views
        if copied:
            views = views | {name: gpu.dense(views[name]) for name in copied}
        addresses = {name: views[name].address for name in inputs}
        results, indirect = {}, []
        for name, shape, dtype in outputs:
            target = views[_OUT + name] if name in targets else None
            if target and _writable_in_place(target, _OUT + name, views):
                addresses[name] = target.address
                continue
            results[name], addresses[name] = gpu.allocate(shape, dtype)
            if target:
                indirect.append((target.owner, results[name]))
        gpu.launch(program, addresses)
        for pair in indirect:
            gpu.copy(*pair)
    return results | targets


def _look_up(request: Request, gpu: arrays.Call, key: tuple[object, ...]) -> _Prepared:
    """The slow way to a prepared call: by its parsed options, or else by preparing it."""
    place = Placement.parse(*request.placement)
    settled = key, tuple(request.parsed_options().values()), place
    prepared = _prepared.get(settled) or _prepare(request, gpu, place)
    if len(_prepared) >= _REMEMBERED:
        _prepared.clear()
    _prepared[settled] = prepared
    if _is_constant((request.options, request.placement)):
        _prepared[key, request.options, request.placement] = prepared
    return prepared


def _is_constant(value: object) -> bool:
    """Whether an option can be a key as it was given. A tensor has a hash, but may change."""
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return value is None or isinstance(value, int | float | str | np.generic)


def _prepare(request: Request, gpu: arrays.Call, place: Placement) -> _Prepared:
    if place.backend == "cpu":
        raise InputError("the arrays are on a GPU; move them to the host to use the CPU back end")
    if place.device not in (None, gpu.index):
        raise InputError(f"device is {place.device}, but the arrays are on GPU {gpu.index}")
    views = {name: gpu.views[name] for name in request.inputs}
    specs = {
        name: Spec(tuple(view.shape), view.dtype, view.strides if view.aligned else None)
        for name, view in views.items()
    }
    call = request.validate(specs)
    for name, spec in call.outputs.items():
        if target := gpu.views.get(_OUT + name):
            check_target(name, Spec(target.shape, target.dtype, target.strides), spec)
    copied = [
        name
        for name, view in views.items()
        if not (view.aligned and (view.dense or call.inputs[name].strides))
    ]
    outputs = [(name, spec.shape, spec.dtype) for name, spec in call.outputs.items()]
    program = gpu.program(call.problem, place.kernel)
    return _Prepared(program, tuple(views), tuple(copied), tuple(outputs))


def _writable_in_place(target: View, name: str, views: dict[str, View]) -> bool:
    """Whether kernels can write straight to it: none of them expects its arrays to overlap."""
    if not (target.dense and target.aligned):
        return False
    start, stop = _extent(target)
    for other, view in views.items():
        if other != name:
            first, end = _extent(view)
            if first < stop and start < end:
                return False
    return True


def _extent(view: View) -> tuple[int, int]:
    """The addresses that bound an array."""
    below, above = _reach(view.shape, view.strides, view.dtype)
    return view.address + below, view.address + above


@lru_cache(_REMEMBERED)
def _reach(shape: Shape, strides: Shape, dtype: str) -> tuple[int, int]:
    item = ITEM_BYTES[dtype]
    steps = [(size - 1) * stride * item for size, stride in zip(shape, strides, strict=True)]
    return sum(min(step, 0) for step in steps), sum(max(step, 0) for step in steps) + item
