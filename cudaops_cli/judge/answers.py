"""Float64 answers for answer files."""

from collections.abc import Mapping

import numpy as np

from cudaops_cli import reference
from cudaops_cli.arrays import Array
from cudaops_cli.judge.blocks import in_parallel
from cudaops_cli.judge.bounds import Oracle
from cudaops_cli.ops.declaration import Call


def compute(
    call: Call, inputs: Mapping[str, Array], backend: str = "auto", device: int | None = None
) -> dict[str, Array]:
    """The call's outputs in float64, from the GPU if the work is large and there is one."""
    oracle = Oracle.of(call, inputs, backend=backend, device=device)
    if oracle.device is None:
        return reference.compute(call, inputs)
    answers = {name: np.empty(spec.shape) for name, spec in call.outputs.items()}
    for writes, found in in_parallel(lambda x: (x.writes, oracle.expect(x)), oracle.pieces()):
        for name, block in writes.items():
            answers[name][block] = found[name].value
    return answers
