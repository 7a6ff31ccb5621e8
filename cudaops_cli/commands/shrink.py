"""`cudaops shrink`."""

import shlex
import shutil
from pathlib import Path
from typing import Any

import click

from cudaops_cli.commands import common, judging
from cudaops_cli.errors import InputError
from cudaops_cli.judge.report import STAMP
from cudaops_cli.judge.rule import Rule
from cudaops_cli.ops.declaration import Operation, Options
from cudaops_cli.text import counted


@click.command(
    cls=common.Command,
    takes_op=True,
    example="cudaops shrink flash-attn in.bin small.bin --exec './a.out {in} {out}' \\\n"
    "    --multiple N=128 --keep d",
)
@common.op_argument
@click.argument("source", metavar="IN", type=common.FILE)
@click.argument("target", metavar="SMALL", type=common.FILE)
@judging.program_options
@judging.constraint_options
@click.option("--keep", multiple=True, metavar="SIZE", help="Leave a size as it is, such as d.")
@click.option(
    "--repeat",
    type=click.IntRange(1),
    default=10,
    metavar="N",
    help="Try a failure that comes and goes up to N times (default 10).",
)
@common.rule_options
@common.backend_option
@common.device_option
@common.json_option
def command(
    op: Operation,
    source: str,
    target: str,
    line: str | None,
    sources: tuple[Path, ...],
    emulate: bool,
    timeout: float,
    scratch: Path | None,
    multiple: dict[str, int],
    allow: dict[str, list[int]],
    keep: tuple[str, ...],
    repeat: int,
    backend: str,
    device: int | None,
    as_json: bool,
    options: Options,
    **limits: Any,
) -> None:
    """Cut a failing input down to a small one that still fails.

    It must fail in the same way: a mismatch keeps its cause, a fault its line, and a crash its
    exit code. OP's own options apply, and SMALL has IN's format.
    """
    from cudaops_cli.files import format_of, output, tensors
    from cudaops_cli.jobs.testing.constraints import Constraints
    from cudaops_cli.jobs.testing.runner import Runner
    from cudaops_cli.jobs.testing.samples import Sample, sizes_of
    from cudaops_cli.jobs.testing.shrink import OnFiles, Shrinker
    from cudaops_cli.jobs.testing.source import built

    program = judging.Program(line, sources, emulate)
    if (template := program.template()) is None:
        raise InputError(
            "shrink needs the program: --exec 'CMD {in} {out}', or --source PROGRAM.cu"
        )
    if (kind := format_of(source)) != format_of(target):
        raise InputError(f"{target} must have the format of {source}, which is {kind}")
    if as_json and output.is_standard_output(target):
        raise InputError("--json and SMALL cannot both write to standard output")
    rule = Rule(**limits)
    runner = Runner(template, rule, timeout, backend, device=device, scratch=scratch)
    with tensors.open_input(op, source, options) as given:
        whole = Sample(given.call, given.read(), sizes_of(given.call, raw=kind == "raw"))
    kept = [word for text in keep for word in text.replace(" ", "").split(",")]
    constraints = Constraints(multiple, allow).around(whole.sizes, kept)
    with output.create(target, inputs=[source]) as file, built(runner, sources, emulate) as ready:
        attempt = OnFiles(ready, ".bin" if kind == "raw" else f".{kind}")
        shrinker = Shrinker(attempt, constraints, repeat, _progress)
        small, outcome = shrinker.shrink(whole, shrinker.first_failure(whole))
        with attempt.stored(small) as case, case.input.open("rb") as content:
            shutil.copyfileobj(content, file.file)
    if as_json:
        report = None if outcome.report is None else outcome.report.as_json()
        summary = {"sizes": small.sizes, "runs": shrinker.runs, "status": outcome.status}
        details = {"message": outcome.summary, "intermittent": shrinker.intermittent}
        common.print_json(
            STAMP | summary | details | {"fault": outcome.fault or None, "report": report}
        )
    else:
        again = template.fill(Path(target), Path(f"got{case.result_suffix}"), op.name, case.flags)
        if sources:
            again = ["cudaops", "test", target, "--op", op.name, *case.flags]
            again += program.flags() + rule.flags()
        lines = [f"{whole} -> {small} in {counted(shrinker.runs, 'run')}: {outcome.status}"]
        if shrinker.intermittent and not outcome.intermittent:
            lines.append("the failure comes and goes on larger inputs")
        lines += [outcome.explanation, f"reproduce: {shlex.join(again)}"]
        common.echo("\n".join(lines), err=output.is_standard_output(target))
    if outcome.passes == outcome.runs - 1 > 0:
        common.say(f"{target} failed only once; a larger --repeat may show the failure again")
        raise SystemExit(common.MISMATCH)


def _progress(sample: object) -> None:
    common.say(f"still fails with {sample}")
