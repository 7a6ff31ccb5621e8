"""`cudaops test`."""

import shlex
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cudaops_cli.commands import common, judging
from cudaops_cli.errors import InputError
from cudaops_cli.judge.report import STAMP
from cudaops_cli.judge.rule import Rule
from cudaops_cli.ops.declaration import Operation, Options
from cudaops_cli.text import counted

if TYPE_CHECKING:
    from cudaops_cli.jobs.testing.cases import Case
    from cudaops_cli.jobs.testing.runner import Runner

_LAYOUT = """\
DIR and the folders below it hold cases of two forms:
  NAME.case.toml  version = 1, op = "OP", input = "FILE", answer = "FILE" (optional),
                  and a table [options] of OP's flags
  NAME, NAME.out  an input and its answer (optional), for flash-attn unless --op says otherwise
DIR may also be one case file, or with --op one input."""


@click.command(
    cls=common.Command,
    takes_op=True,
    layout=_LAYOUT,
    example="cudaops test testcases\n"
    "cudaops test testcases/edge --source attention.cu\n"
    "cudaops test testcases/edge --exec './a.out {in} {out}' --timeout 10 --junit report.xml",
)
@click.argument("place", metavar="DIR", type=click.Path(path_type=Path))
@judging.program_options
@click.option(
    "--op",
    type=common.OPERATION,
    metavar="OP",
    help="Run only OP's cases, and take plain pairs as OP's, with its options.",
)
@click.option("--only", multiple=True, metavar="NAME", help="Run only this case; * is a wildcard.")
@judging.shard_option
@judging.jobs_option
@click.option(
    "--repeat",
    type=click.IntRange(1),
    default=1,
    metavar="N",
    help="Run each case N times. Every run must pass, and the time is the median.",
)
@click.option("--junit", type=common.FILE, metavar="FILE", help="Write the results as JUnit XML.")
@click.option(
    "--audit", is_flag=True, help="Run nothing; list the known faults that no case catches."
)
@common.rule_options
@common.backend_option
@common.kernel_option
@common.device_option
@common.json_option
def command(
    place: Path,
    line: str | None,
    sources: tuple[Path, ...],
    emulate: bool,
    timeout: float,
    scratch: Path | None,
    op: Operation | None,
    only: tuple[str, ...],
    shard: slice,
    jobs: int,
    repeat: int,
    junit: str | None,
    audit: bool,
    backend: str,
    kernel: str,
    device: int | None,
    as_json: bool,
    options: Options,
    **limits: Any,
) -> None:
    """Run a folder of cases through cudaops or through any program."""
    from cudaops_cli.jobs.testing import discovery, selection, source
    from cudaops_cli.jobs.testing.runner import Runner
    from cudaops_cli.jobs.testing.workers import Workers

    program = judging.Program(line, sources, emulate)
    if audit and (program.flags() or junit is not None):
        raise InputError("--audit runs no program, so it takes no --exec, --source or --junit")
    if options and not op:
        raise InputError("an operation's options need --op")
    template = program.template()
    runner = Runner(
        template,
        Rule(**limits),
        timeout,
        backend,
        kernel,
        device,
        scratch,
        repeat,
        workers=Workers(jobs),
    )
    named = selection.named(discovery.find(place, op, options), only)
    # Whoever names one input and its options has written the command to suit them.
    skips = {} if discovery.is_input(place) else selection.skipped(named, template)
    chosen = named[shard]
    selection.check([case for case in chosen if case.name not in skips])
    if audit:
        ok = _audit(chosen, runner, as_json)
    else:
        again = [str(place), *(["--op", op.name, *op.flags(options)] if op else [])]
        again += program.flags() + _flags(runner)
        with source.built(runner, sources, emulate) as ready:
            ok = _run(chosen, skips, ready, junit, as_json, again)
    if not ok:
        raise SystemExit(common.MISMATCH)


def _flags(runner: "Runner") -> list[str]:
    """The options that make another run like this one."""
    given = {
        "--timeout": None if runner.timeout == judging.DEFAULT_TIMEOUT else f"{runner.timeout:g}",
        "--repeat": runner.repeat if runner.repeat > 1 else None,
        "--scratch": runner.scratch,
        "--backend": runner.backend,
        "--kernel": runner.kernel,
        "--device": runner.device,
    }
    pairs = ((flag, value) for flag, value in given.items() if value not in (None, "auto"))
    return [str(word) for pair in pairs for word in pair] + runner.rule.flags()


def _run(
    cases: Sequence["Case"],
    skips: dict[str, str],
    runner: "Runner",
    junit: str | None,
    as_json: bool,
    again: list[str],
) -> bool:
    from cudaops_cli.files import output
    from cudaops_cli.jobs.testing import results
    from cudaops_cli.jobs.testing.outcome import Outcome

    def reproduce(case: "Case") -> str:
        return shlex.join(["cudaops", "test", *again, "--only", case.name])

    taken = junit is not None and output.is_standard_output(junit)
    if taken and as_json:
        raise InputError("--json and --junit cannot both write to standard output")

    def show(text: str) -> None:
        common.echo(text, err=as_json or taken)

    def run(case: "Case") -> results.Result:
        outcome = Outcome("skipped", skips[case.name]) if case.name in skips else runner.run(case)
        return results.Result(case, outcome)

    done, table = [], results.Table([x for x in cases if x.name not in skips])
    with ExitStack() as stack:
        files = [path for case in cases for path in (case.input, case.answer) if path]
        report = None if junit is None else stack.enter_context(output.create(junit, inputs=files))
        show(table.header())
        for result in stack.enter_context(closing(runner.workers.map(run, cases))):
            done.append(result)
            if result.case.name not in skips:
                show(table.row(*result))
        if report:
            report.file.write(results.as_junit(done, again[0], reproduce))
    for paragraph in results.failures(done, reproduce):
        show(paragraph)
    show("\n" + results.totals(done))
    if as_json:
        common.print_json(results.as_json(done, reproduce))
    return not any(outcome.failed for _, outcome in done)


def _audit(cases: Sequence["Case"], runner: "Runner", as_json: bool) -> bool:
    from cudaops_cli.jobs.testing.audit import audit

    entries = audit(cases, runner.rule, runner.backend, runner.device)
    missed = [entry for entry in entries if not entry.caught_by]
    lines = [f"missed: {entry.op}: {entry.fault.text}" for entry in missed]
    catch = f"{counted(len(cases), 'case')} {'catches' if len(cases) == 1 else 'catch'}"
    lines.append(f"{catch} {len(entries) - len(missed)} of {len(entries)} known faults")
    common.echo("\n".join(lines), err=as_json)
    if as_json:
        faults = [entry.as_json() for entry in entries]
        common.print_json({**STAMP, "ok": not missed, "missed": len(missed), "faults": faults})
    return not missed
