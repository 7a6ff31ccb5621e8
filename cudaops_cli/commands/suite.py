"""`cudaops suite`."""

from pathlib import Path

import click

from cudaops_cli.commands import common, judging
from cudaops_cli.errors import InputError
from cudaops_cli.ops.declaration import Operation
from cudaops_cli.text import counted

NAMES = ("smoke", "edge", "large", "course")

_LAYOUT = """\
NAME is one of:
  smoke   a small case of every operation
  edge    inputs that have broken other kernels
  large   those of them that take many megabytes
  course  the 30 shapes of a FlashAttention assignment: 8 GB, best made with a GPU
DIR gets an input, its answer and a file NAME.case.toml for each case."""


@click.command(
    cls=common.Command,
    layout=_LAYOUT,
    example="cudaops suite edge cases --op flash-attn --multiple N=128 --allow d=32,64\n"
    "cudaops test cases --exec './a.out {in} {out}'",
)
@click.argument("name", metavar="NAME", type=click.Choice(NAMES))
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option("--op", type=common.OPERATION, metavar="OP", help="Write only OP's cases.")
@click.option(
    "--only", multiple=True, metavar="NAME", help="Write only this case; * is a wildcard."
)
@judging.constraint_options
@judging.seed_option
@click.option(
    "--jobs",
    type=click.IntRange(1),
    default=4,
    metavar="N",
    help="Write N cases at once (default 4).",
)
@common.backend_option
@common.device_option
def command(
    name: str,
    folder: Path,
    op: Operation | None,
    only: tuple[str, ...],
    multiple: dict[str, int],
    allow: dict[str, list[int]],
    seed: int,
    jobs: int,
    backend: str,
    device: int | None,
) -> None:
    """Write a suite of cases for `test`, fitted to the sizes that a program has to take."""
    from cudaops_cli.jobs.suites import fitting, recipe
    from cudaops_cli.jobs.suites.catalog import SUITES
    from cudaops_cli.jobs.testing import selection
    from cudaops_cli.jobs.testing.constraints import Constraints

    recipes = [x for x in SUITES[name] if op is None or x.op == op.name]
    if op and not recipes:
        covered = ", ".join({x.op: None for x in SUITES[name]})
        raise InputError(f"the suite {name} has no {op.name} cases; it covers {covered}")
    fitted = fitting.fit(recipes, Constraints(multiple, allow), complete=name == "edge")
    chosen = selection.named(fitted, only)
    with common.progress(name, "cases") as progress:
        recipe.write(chosen, folder, seed, backend, device, jobs, progress)
    common.echo(f"{folder}: {counted(len(chosen), 'case')}")
