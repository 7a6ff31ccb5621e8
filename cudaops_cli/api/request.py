"""The arguments of a public function, as the caller gave them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from cudaops_cli.errors import InputError
from cudaops_cli.ops import OPERATIONS
from cudaops_cli.ops.declaration import Call, Specs
from cudaops_cli.ops.tensors import Spec, show


class Request(NamedTuple):
    """Nothing in it has been checked yet."""

    op: str
    wanted: tuple[str, ...]
    inputs: dict[str, Any]
    options: tuple[Any, ...]  # In the order of their declaration.
    out: Any
    stream: Any
    placement: tuple[Any, Any, Any]  # backend, kernel, device.

    def parsed_options(self) -> dict[str, Any]:
        """The options by name."""
        pairs = zip(OPERATIONS[self.op].options, self.options, strict=True)
        return {option.name: option.parse(value) for option, value in pairs}

    def validate(self, specs: Specs) -> Call:
        """Check the request, given what its inputs turned out to be."""
        return OPERATIONS[self.op].validate(specs, self.parsed_options(), self.wanted)

    def targets(self) -> dict[str, Any]:
        """The arrays of `out=`, by the name of the output that each receives."""
        if self.out is None:
            return {}
        targets = by_name("out", self.out, self.op, self.wanted)
        for name in sorted(targets.keys() - set(self.wanted)):
            raise InputError(f"out has an array for {name}, which this call does not compute")
        return targets


def by_name(what: str, arrays: Any, op: str, wanted: tuple[str, ...]) -> dict[str, Any]:
    """Name results given as one array, a mapping, or a tuple like the one the function returns."""
    every = [tensor.name for tensor in OPERATIONS[op].outputs]
    chosen = [name for name in every if name in wanted]
    if isinstance(arrays, Mapping):
        pairs = list(arrays.items())
    elif isinstance(arrays, tuple | list):
        if len(arrays) > len(every):
            raise InputError(
                f"{what} holds {len(arrays)} arrays, but {op} gives {', '.join(every)}"
            )
        pairs = list(zip(chosen if len(arrays) <= len(chosen) else every, arrays, strict=False))
    else:
        pairs = list(zip(chosen, [arrays], strict=False))
    return {name: array for name, array in pairs if array is not None}


def check_target(name: str, found: Spec, expected: Spec) -> None:
    """Refuse an array of `out=` that cannot hold its result."""
    if found[:2] != expected[:2]:
        raise InputError(
            f"out must be {show(expected.shape)} {expected.dtype} to hold {name}; "
            f"found {show(found.shape)} {found.dtype}"
        )
    if 0 in found.steps:
        raise InputError(f"out cannot hold {name}: it is a broadcast view, whose elements overlap")
