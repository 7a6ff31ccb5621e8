"""`verify` on a caller's arrays."""

from collections.abc import Mapping
from typing import Any

from cudaops_cli import ops
from cudaops_cli.api.on_host import as_array, as_input
from cudaops_cli.api.request import by_name
from cudaops_cli.arrays import spec_of
from cudaops_cli.errors import InputError
from cudaops_cli.judge import verdict
from cudaops_cli.judge.report import Report
from cudaops_cli.judge.rule import Rule
from cudaops_cli.ops.declaration import Operation
from cudaops_cli.ops.placement import Placement


def verify(
    name: str,
    wanted: tuple[str, ...] | None,
    inputs: Any,
    got: Any,
    rule: tuple[Any, ...],
    placement: tuple[Any, ...],
    options: dict[str, Any],
) -> Report:
    """Bring the arrays to the host, name them, and judge."""
    op, place = ops.find(name), Placement.parse(*placement)
    given = {"mask": options.pop("mask", None)} | _named_inputs(op, inputs)
    arrays = {key: as_input(key, array) for key, array in given.items() if array is not None}
    call = op.validate({key: spec_of(array) for key, array in arrays.items()}, options, wanted)
    outputs = tuple(call.outputs)
    results = {key: as_array(key, x) for key, x in by_name("got", got, op.name, outputs).items()}
    if not results or not results.keys() <= set(outputs):
        found = ", ".join(map(str, results)) or "nothing"
        raise InputError(f"got must hold some of {', '.join(outputs)}; found {found}")
    return verdict.verify(
        call, arrays, results, rule=Rule(*rule), backend=place.backend, device=place.device
    )


def _named_inputs(op: Operation, inputs: Any) -> dict[str, Any]:
    """Name inputs given as one array, a mapping, or the function's positional arguments."""
    if isinstance(inputs, Mapping):
        return {str(name).lower(): array for name, array in inputs.items()}
    names = [tensor.name for tensor in op.inputs if tensor.name != "mask"]
    arrays = inputs if isinstance(inputs, tuple | list) else [inputs]
    if len(arrays) > len(names):
        raise InputError(f"found {len(arrays)} inputs, but {op.name} takes {', '.join(names)}")
    return dict(zip(names, arrays, strict=False))
