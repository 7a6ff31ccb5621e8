"""Private. From file to file: running an operation, generating a case, converting an input.

Where the batch entries are independent, each job holds only a few of them at a time.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple

from cudaops_cli import execute, head_start
from cudaops_cli.arrays import rounded
from cudaops_cli.errors import InputError, notice
from cudaops_cli.files import FileName, output, tensors
from cudaops_cli.files.memory import check_fits
from cudaops_cli.files.raw import Layout, RawTensor
from cudaops_cli.files.source import Source
from cudaops_cli.files.tensors import Input, Writer, WrongResultError
from cudaops_cli.gpu import streaming
from cudaops_cli.gpu.device import Device
from cudaops_cli.judge.rule import Rule
from cudaops_cli.ops.declaration import Call, Operation, Options
from cudaops_cli.ops.placement import Placement

if TYPE_CHECKING:
    from cudaops_cli.judge.report import Report

# Takes the number of batch entries that are done, and their total.
Progress = Callable[[int, int], object]

HOST_BATCH_BYTES = 8 << 20
GEN_BATCH_BYTES = 64 << 20  # Enough work for the judge to find the GPU worth using.
GPU_BATCH_BYTES = 256 << 20  # For what is not streamed: each batch allocates, and waits, anew.


class Checks(NamedTuple):
    """What to compare a result with: a file of answers, the float64 reference, or both."""

    expected: FileName | None
    reference: bool
    rule: Rule


class Outcome(NamedTuple):
    """What a run did. `reports` has the keys "expect" and "check", if those were asked for."""

    call: Call
    backend: str
    kernel: str
    reports: "dict[str, Report]"


def _silent(done: int, total: int) -> None:
    """Progress that nobody watches."""


def run(
    op: Operation,
    source: FileName,
    target: FileName,
    options: Options,
    *,
    backend: str = "auto",
    kernel: str = "auto",
    device: int | None = None,
    checks: Checks | None = None,
    progress: Progress = _silent,
) -> Outcome:
    """Run an operation. `target` is written if this returns, whatever the checks found."""
    place = Placement.parse(backend, kernel, device)
    expected = checks.expected if checks else None
    with ExitStack() as stack:
        wanted = tensors.outputs_in(op, target)
        given = stack.enter_context(tensors.open_input(op, source, options, wanted))
        call = given.call
        answer: tensors.Tensors | WrongResultError | None = None
        if expected is not None:
            try:
                answer = stack.enter_context(tensors.open_result(call, expected))
            except WrongResultError as error:
                answer = error
        reads = [source] if expected is None else [source, expected]
        writer = stack.enter_context(
            tensors.create_result(call, target, inputs=reads, read_back=checks is not None)
        )
        gpu, reason = execute.select(place.backend, place.device)
        if reason:
            notice(f"running on the CPU: {reason}")
        if checks or not gpu:
            head_start.give_up()
        place = place._replace(backend="cuda" if gpu else "cpu")
        if given.source and writer.layout:
            ran = _run_raw(gpu, op.finest(call), given.source, writer.file, place, progress)
        else:
            ran = _run_in_batches(given, writer, place, progress)
        reports = _compare(given, writer, answer, checks, place) if checks else {}
    return Outcome(call, place.backend, ran, reports)


def generate(
    call: Call,
    target: FileName,
    expected: FileName | None = None,
    *,
    values: str = "uniform",
    seed: int = 0,
    backend: str = "auto",
    device: int | None = None,
    progress: Progress = _silent,
) -> None:
    """Write the call's inputs with seeded values, and their float64 answer in its own type."""
    from cudaops_cli.judge import answers
    from cudaops_cli.reference.values import generate as draw

    if expected is not None and output.same_target(target, expected):
        raise InputError(f"the input and its answer cannot both be written to {target}")
    if backend == "cuda":
        execute.select(backend, device)  # Fails without a GPU, whether or not the answer needs one.
    call = tensors.as_stored(call, target)
    with ExitStack() as stack:
        inputs = stack.enter_context(tensors.create_input(call, target))
        if expected is not None:
            # Inputs that the format widens will be read as float32, and so must their answer be.
            wanted = tensors.outputs_in(call.op, expected)
            asked = call.op.validate(inputs.stored, call.options, wanted)
            results = stack.enter_context(tensors.create_result(asked, expected))
        for entries in _batches(call, GEN_BATCH_BYTES, progress):
            arrays = draw(call, values, seed, entries)
            inputs.write(arrays, entries)
            if expected is not None:
                arrays = {name: rounded(x, asked.inputs[name].dtype) for name, x in arrays.items()}
                part = _part(asked, entries)
                results.write(answers.compute(part, arrays, backend, device), entries)
        # The answer is published first, so nothing may be left that could fail for the input.
        inputs.finish()


def convert(
    op: Operation,
    source: FileName,
    target: FileName,
    options: Options,
    progress: Progress = _silent,
) -> None:
    """Write an input of the operation in another format."""
    with tensors.open_input(op, source, options) as given:
        stored = tensors.as_stored(given.call, target)
        with tensors.create_input(stored, target, inputs=[source]) as writer:
            if given.source:
                for entries in _batches(stored, HOST_BATCH_BYTES, progress):
                    writer.write(given.read(entries), entries)
            else:
                writer.write(
                    {n: x.reshape(stored.inputs[n].shape) for n, x in given.read().items()}
                )


def _batches(call: Call, budget: int, progress: Progress) -> Iterator[range | None]:
    """Ranges of the batch of about `budget` bytes each. None is the whole."""
    specs = [*call.inputs.items(), *call.outputs.items()]
    if call.batch is None:
        check_fits(sum(spec.nbytes for _, spec in specs), f"this {call.op.name}")
        progress(0, 1)
        yield None
        return
    entry = sum(spec.nbytes for name, spec in specs if call.op.tensor(name).batched) // call.batch
    check_fits(entry, f"one batch entry of this {call.op.name}")
    step = max(1, budget // entry)
    for start in range(0, call.batch, step):
        progress(start, call.batch)
        yield range(start, min(start + step, call.batch))
    progress(call.batch, call.batch)


def _part(call: Call, entries: range | None) -> Call:
    return call.with_batch(len(entries)) if entries else call


def _run_in_batches(given: Input, writer: Writer, place: Placement, progress: Progress) -> str:
    budget = GPU_BATCH_BYTES if place.backend == "cuda" else HOST_BATCH_BYTES
    kernels = set()
    for entries in _batches(given.call, budget, progress):
        result = execute.run(_part(given.call, entries), given.read(entries), *place)
        writer.write(result.outputs, entries)
        kernels.update(result.kernel.split("+"))
    return "+".join(sorted(kernels))


def _run_raw(
    gpu: Device | None,
    call: Call,
    source: Source,
    target: output.Output,
    place: Placement,
    progress: Progress,
) -> str:
    if gpu and call.batch:
        return _stream(gpu, call, source, target, place, progress)
    writer = Writer(target, "raw", call.outputs, Layout.of_result(call))
    return _run_in_batches(Input.of_raw(call, source), writer, place, progress)


def _stream(
    gpu: Device,
    call: Call,
    source: Source,
    target: output.Output,
    place: Placement,
    progress: Progress,
) -> str:
    """The bytes pass through pinned buffers and are never arrays."""
    total, done = call.batch or 1, 0
    places = Layout.of_input(call).places
    batched = {name: at for name, at in places.items() if call.op.tensor(name).batched}
    if call.op.raw.interleaved:
        sizes = {name: at.entry_bytes for name, at in batched.items()}
        records = [streaming.Records(min(at.offset for at in batched.values()), sizes)]
    else:
        records = [streaming.Records(at.offset, {n: at.entry_bytes}) for n, at in batched.items()]
    job = streaming.Job(
        entries=total,
        problem=lambda count: call.with_batch(count).problem,
        inputs=records,
        outputs={name: at.entry_bytes for name, at in Layout.of_result(call).places.items()},
        shared={n: RawTensor(source, at)[()] for n, at in places.items() if n not in batched},
    )

    def advance(count: int) -> None:
        nonlocal done
        done += count
        progress(done, total)

    progress(0, total)
    return streaming.stream(
        gpu, job, source.read_into, target.write_at, family=place.kernel, progress=advance
    )


def _compare(
    given: Input,
    writer: Writer,
    answer: tensors.Tensors | WrongResultError | None,
    checks: Checks,
    place: Placement,
) -> "dict[str, Report]":
    from cudaops_cli.judge.report import Report
    from cudaops_cli.judge.verdict import verify

    reports = {}
    with writer.written() as got:

        def judge(answer: tensors.Tensors | None) -> Report:
            return verify(
                given.call,
                given.tensors,
                got,
                answer=answer,
                rule=checks.rule,
                # The judge takes the GPU only for work that outlasts compiling its kernel.
                backend="auto" if place.backend == "cuda" else "cpu",
                device=place.device,
            )

        if isinstance(answer, WrongResultError):
            reports["expect"] = Report.failed(str(answer))
        elif answer is not None:
            reports["expect"] = judge(answer)
        if checks.reference:
            reports["check"] = judge(None)
    return reports
