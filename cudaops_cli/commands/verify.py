"""`cudaops verify`."""

from typing import Any

import click

from cudaops_cli.commands import common, judging
from cudaops_cli.judge.report import Report
from cudaops_cli.judge.rule import Rule
from cudaops_cli.ops.declaration import Operation, Options


@click.command(
    cls=common.Command,
    takes_op=True,
    example="./a.out in.bin got.bin\ncudaops verify flash-attn in.bin got.bin --plot errors.png",
)
@common.op_argument
@click.argument("source", metavar="IN", type=common.FILE)
@click.argument("result", metavar="GOT", type=common.FILE)
@common.rule_options
@click.option("--plot", type=common.FILE, metavar="FILE.png", help="Draw a map of the errors.")
@common.backend_option
@common.device_option
@common.json_option
def command(
    op: Operation,
    source: str,
    result: str,
    plot: str | None,
    backend: str,
    device: int | None,
    as_json: bool,
    options: Options,
    **limits: Any,
) -> None:
    """Judge anyone's result from its input alone, and say what is wrong with it.

    It needs no answer file and no tolerance. OP's own options apply.
    """
    from cudaops_cli.files import tensors
    from cudaops_cli.judge.plot import Plot
    from cudaops_cli.judge.verdict import verify

    rule = Rule(**limits)
    judging.one_standard_input(source, result)
    picture = None if plot is None else Plot(plot, inputs=(source, result))
    with (
        tensors.open_input(op, source, options) as given,
        common.progress("verify", "parts") as progress,
    ):
        try:
            with tensors.open_result(given.call, result) as got:
                report = verify(
                    given.call,
                    given.tensors,
                    got,
                    rule=rule,
                    backend=backend,
                    device=device,
                    plot=picture,
                    progress=progress,
                )
        except tensors.WrongResultError as error:
            report = Report.failed(str(error))
    judging.conclude(report, as_json)
