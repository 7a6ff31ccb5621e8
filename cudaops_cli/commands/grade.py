"""`cudaops grade`."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from cudaops_cli.commands import common, judging
from cudaops_cli.errors import InputError
from cudaops_cli.text import counted, one_line

if TYPE_CHECKING:
    from cudaops_cli.jobs.grading.gradebook import Tables
    from cudaops_cli.jobs.grading.scores import Record

_SHOWN = 5  # Rows of the ranking and of the causes.
_FOLDER = click.Path(file_okay=False, path_type=Path)
_LAYOUT = """\
ASSIGNMENT.toml:
  version = 1
  op = "flash-attn"
  build = "make hw4"        # optional; runs in a copy of the submission
  run = "./hw4 {in} {out}"
  atol = 5e-3               # optional, as are rtol, precision and build_timeout

  [[case]]
  name = "small"
  shape = "2,128,32"        # generated, with optional values and options; or input = "t01"
  points = 10
  timeout = 2               # optional, as are hidden, repeat and a tolerance of its own

DIR gets grades.csv, ranking.csv and causes.csv, and for each submission
NAME/feedback.txt and Gradescope's NAME/results.json."""


@click.command(
    cls=common.Command,
    layout=_LAYOUT,
    example="cudaops grade hw4.toml submissions/*/ --out grades --seed 8675309",
)
@click.argument("path", metavar="ASSIGNMENT.toml", type=click.Path(path_type=Path))
@click.argument(
    "places",
    metavar="SUBMISSION...",
    nargs=-1,
    required=True,
    type=click.Path(readable=False, path_type=Path),
)
@click.option("--out", required=True, type=_FOLDER, metavar="DIR", help="Where the results go.")
@judging.seed_option
@judging.jobs_option
@judging.shard_option
@click.option(
    "--launcher",
    metavar="'CMD'",
    help="Put this before each build and run, as in 'srun -G1'. {dir} holds the copy.",
)
@click.option(
    "--scratch",
    type=_FOLDER,
    metavar="FOLDER",
    help="Where copies and inputs lie (default the temporary folder; with --launcher, DIR).",
)
@common.backend_option
@common.device_option
def command(
    path: Path,
    places: tuple[Path, ...],
    out: Path,
    seed: int,
    jobs: int,
    shard: slice,
    launcher: str | None,
    scratch: Path | None,
    backend: str,
    device: int | None,
) -> None:
    """Build, run and score each submission's folder.

    A submission that DIR already holds is graded again only if it or the assignment has changed.
    """
    from cudaops_cli.jobs.grading import assignment, grader, submissions
    from cudaops_cli.jobs.grading.gradebook import GRADES, Gradebook
    from cudaops_cli.jobs.grading.launcher import Launcher
    from cudaops_cli.jobs.grading.scores import number
    from cudaops_cli.jobs.testing.workers import Workers

    task, prefix = assignment.read(path), Launcher.parse(launcher)
    # A launcher may lead to a machine that has other programs.
    if not (prefix.words or task.run.is_local) and (obstacle := task.run.obstacle()):
        advice = " (write ./NAME for a program that the submission builds)"
        raise InputError(f"{path}: run: {obstacle}{advice}")
    chosen = submissions.named(places, out)[shard]
    book = Gradebook(out, grader.fingerprint(task, seed), [case.name for case in task.cases])
    book.create()
    scratch = (scratch or (out if prefix.words else Path(tempfile.gettempdir()))).resolve()
    job = grader.Grader(task, book, seed, prefix, scratch, Workers(jobs), backend, device)
    pending = job.pending(chosen)
    if done := len(chosen) - len(pending):
        common.say(f"{done} of {len(chosen)} submissions are already graded in {out}")

    def show(record: "Record") -> None:
        common.echo(f"{one_line(record.name)}: {number(record.total)} of {number(task.points)}")

    job.grade(pending, show)
    tables = book.publish()
    if tables.outdated:
        common.say(f"{tables.outdated} results of another assignment or seed are left out")
    common.echo("\n".join(_summary(tables, out / GRADES)))


def _summary(tables: "Tables", grades: Path) -> Iterator[str]:
    passing = f"{len(tables.times)} {'passes' if len(tables.times) == 1 else 'pass'} every case"
    yield f"\n{grades}: {counted(len(tables.grades), 'submission')}, {passing}"
    if tables.times:
        yield "fastest:"
    for seconds, name in sorted(tables.times)[:_SHOWN]:
        yield f"  {seconds:8.3f} s  {one_line(name)}"
    if tables.causes:
        yield "commonest causes:"
    for name, count in tables.causes.most_common(_SHOWN):
        yield f"  {count:4}  {name}: {tables.examples[name]}"
