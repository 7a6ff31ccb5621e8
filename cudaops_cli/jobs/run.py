"""An operation from file to file, and the checks of its result."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

from cudaops_cli import execute, families
from cudaops_cli.errors import notice
from cudaops_cli.files import FileName, output, tensors
from cudaops_cli.files.raw import Layout, RawTensor
from cudaops_cli.files.source import Source
from cudaops_cli.files.tensors import Input, Writer, WrongResultError
from cudaops_cli.jobs import batches, streaming
from cudaops_cli.jobs.batches import Progress, silent
from cudaops_cli.judge.rule import Rule
from cudaops_cli.ops.declaration import Call, Operation, Options
from cudaops_cli.ops.placement import Placement
from cudaops_cli.ops.problems import Problem
from cudaops_cli.runtime import early_init
from cudaops_cli.runtime.device import Device

if TYPE_CHECKING:
    from cudaops_cli.judge.report import Report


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
    progress: Progress = silent,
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

        job = cache(partial(_job, given, writer))

        def compute(gpu: Device | None, reason: str | None) -> tuple[Placement, str]:
            if reason:
                notice(f"running on the CPU: {reason}")
            if checks or not gpu:
                early_init.give_up()
            chosen = place._replace(backend="cuda" if gpu else "cpu")
            if gpu and given.source and (streamed := job()):
                return chosen, _stream(gpu, streamed, given.source, writer.file, chosen, progress)
            return chosen, _run_in_batches(*_finest(given, writer), chosen, progress)

        if early_init.holds():  # Another thread is still making the context.
            execute.prepare_ahead(_problems(call, job()), place)
        place, ran = execute.placed(place, compute)
        reports = _compare(given, writer, answer, checks, place) if checks else {}
    return Outcome(call, place.backend, ran, reports)


def _run_in_batches(given: Input, writer: Writer, place: Placement, progress: Progress) -> str:
    budget = batches.GPU_BYTES if place.backend == "cuda" else batches.HOST_BYTES
    ran = set()
    for entries in batches.ranges(given.call, budget, progress):
        result = execute.run(batches.part(given.call, entries), given.read(entries), *place)
        writer.write(result.outputs, entries)
        ran.add(result.kernel)
    return families.joined(ran)


def _finest(given: Input, writer: Writer) -> tuple[Input, Writer]:
    """From raw file to raw file, the same bytes as the most entries that they can be cut into."""
    if not (given.source and writer.layout):
        return given, writer
    call = given.call.op.finest(given.call)
    finer = Writer(writer.file, "raw", call.outputs, Layout.of_result(call))
    return Input.of_raw(call, given.source), finer


def _problems(call: Call, job: streaming.Job | None) -> Iterable[Problem]:
    """What the GPU will be asked for first."""
    if job:
        return streaming.problems(job).values()
    return [batches.part(call, next(batches.ranges(call, batches.GPU_BYTES, silent))).problem]


def _job(given: Input, writer: Writer) -> streaming.Job | None:
    """The run as a stream, if it is one from a raw file of entries to another."""
    if not ((source := given.source) and writer.layout):
        return None
    call = given.call.op.finest(given.call)
    if not call.batch:
        return None
    places = Layout.of_input(call).places
    batched = {name: at for name, at in places.items() if call.op.tensor(name).batched}
    if call.op.raw.interleaved:
        sizes = {name: at.entry_bytes for name, at in batched.items()}
        records = [streaming.Records(min(at.offset for at in batched.values()), sizes)]
    else:
        records = [streaming.Records(at.offset, {n: at.entry_bytes}) for n, at in batched.items()]
    return streaming.Job(
        entries=call.batch,
        problem=lambda count: call.with_batch(count).problem,
        inputs=records,
        outputs={name: at.entry_bytes for name, at in Layout.of_result(call).places.items()},
        shared={n: RawTensor(source, at)[()] for n, at in places.items() if n not in batched},
    )


def _stream(
    gpu: Device,
    job: streaming.Job,
    source: Source,
    target: output.Output,
    place: Placement,
    progress: Progress,
) -> str:
    """The bytes pass through pinned buffers and are never arrays."""
    total, done = job.entries, 0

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
