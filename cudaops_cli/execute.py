"""Private. Where plans meet the runtime: a validated call, run on the GPU or on the CPU."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np

from cudaops_cli import kernels, reference
from cudaops_cli.arrays import Array, laid_out, numpy_dtype, rounded, viewed
from cudaops_cli.errors import MachineError
from cudaops_cli.jit import compiler
from cudaops_cli.jit.contract import unit_of
from cudaops_cli.ops.declaration import Call
from cudaops_cli.ops.placement import Placement
from cudaops_cli.ops.problems import Problem
from cudaops_cli.runtime import device as devices
from cudaops_cli.runtime import machine
from cudaops_cli.runtime.program import Program

T = TypeVar("T")

CPU_KERNEL = "numpy"

_REMEMBERED_PROGRAMS = 1024


class Result(NamedTuple):
    """The outputs of a call, and what computed them."""

    outputs: dict[str, Array]
    backend: str  # cuda or cpu.
    kernel: str  # The families that did the work, or numpy.
    reason: str | None = None  # Why `auto` used the CPU, and the fix, in one line.


def select(backend: str, device: int | None) -> tuple[devices.Device | None, str | None]:
    """The GPU to use, or None for the CPU, with the reason if `auto` found no GPU to use."""
    if backend == "cpu":
        return None, None
    try:
        return devices.get(device or 0), None
    except MachineError as error:
        if backend == "cuda":
            raise
        return None, str(error)


def placed(place: Placement, work: Callable[[devices.Device | None, str | None], T]) -> T:
    """Call `work` with what `select` gives, and again with the CPU if `auto` cannot compile."""
    try:
        return work(*select(place.backend, place.device))
    except compiler.NoCompilerError as error:
        if place.backend == "cuda":
            raise
        return work(None, str(error))


def prepare_ahead(problems: Iterable[Problem], place: Placement) -> None:
    """Read the problems' kernels from the cache. This asks for the card but not for its context."""
    with suppress(MachineError):  # The run itself finds the same fault, and reports it.
        traits, target = machine.require_card(place.device or 0)
        for problem in problems:
            for launch in kernels.choose(problem, traits, place.kernel).launches:
                compiler.read_ahead(unit_of(launch), target)


@lru_cache(_REMEMBERED_PROGRAMS)
def program(gpu: devices.Device, problem: Problem, family: str = "auto") -> Program:
    """The family's fastest plan for the problem, ready to launch."""
    return Program(gpu.driver, kernels.choose(problem, gpu.traits, family))


def run(
    call: Call,
    inputs: Mapping[str, Array],
    backend: str = "auto",
    kernel: str = "auto",
    device: int | None = None,
) -> Result:
    """Compute the call's outputs in their own types, and wait for them."""
    place = Placement.parse(backend, kernel, device)
    call.op.check_values(call, inputs)

    def work(gpu: devices.Device | None, reason: str | None) -> Result:
        if gpu is None:
            return Result(_on_cpu(call, inputs), "cpu", CPU_KERNEL, reason)
        arrays = {name: laid_out(inputs[name], spec) for name, spec in call.inputs.items()}
        wanted = {name: (x.shape, numpy_dtype(x.dtype)) for name, x in call.outputs.items()}
        outputs, ran = gpu.run(
            kernels.choose(call.problem, gpu.traits, place.kernel), arrays, wanted
        )
        return Result({x: viewed(outputs[x], call.outputs[x]) for x in outputs}, "cuda", ran)

    try:
        return placed(place, work)
    except MemoryError as error:
        raise MachineError(f"{call.op.name} ran out of memory: {error}") from error


def _on_cpu(call: Call, inputs: Mapping[str, Array]) -> dict[str, Array]:
    results = reference.compute(call, inputs, np.float32)
    return {name: laid_out(rounded(results[name], x.dtype), x) for name, x in call.outputs.items()}
