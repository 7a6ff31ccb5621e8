"""The `cudaops` command: it finds the subcommand, and turns failures into exit codes."""

import signal
import warnings
from importlib import import_module
from typing import Any, NoReturn

import click

from cudaops_cli.commands import TOOLS
from cudaops_cli.commands.common import ANY_LAYOUT, BAD_INPUT, BAD_MACHINE, FORMATS, Command, say
from cudaops_cli.errors import InputError, MachineError, Notice
from cudaops_cli.ops import OPERATIONS
from cudaops_cli.version import __version__


class Terminated(KeyboardInterrupt):
    """A signal that ends the run as Ctrl-C does. Its argument is the signal's number."""


class Group(click.Group, Command):
    """Loads a subcommand only when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*OPERATIONS, *TOOLS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in TOOLS:
            tool: click.Command = import_module(f"{__package__}.{cmd_name}").command
            tool.name = cmd_name
            return tool
        if op := OPERATIONS.get(cmd_name.replace("_", "-")):
            from cudaops_cli.commands.operation import command_for

            return command_for(op)
        if ctx.resilient_parsing or cmd_name.startswith("-"):
            return None
        from difflib import get_close_matches

        guess = get_close_matches(cmd_name, self.list_commands(ctx), 1)
        hint = "".join(f" Did you mean {name}?" for name in guess)
        raise click.UsageError(f"No such command {cmd_name!r}.{hint}", ctx)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in (("Operations", tuple(OPERATIONS)), ("Tools", TOOLS)):
            commands = filter(None, (self.get_command(ctx, name) for name in names))
            with formatter.section(title):
                formatter.write_dl([(str(c.name), c.get_short_help_str(100)) for c in commands])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("default", Notice)
                warnings.showwarning = lambda message, *_, **__: say(str(message))
                return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except InputError as error:
            _fail(BAD_INPUT, f"error: {error}")
        except (MachineError, OSError) as error:
            _fail(BAD_MACHINE, f"error: {error}")
        except MemoryError:
            _fail(BAD_MACHINE, "error: out of memory")
        except KeyboardInterrupt as stop:
            number = stop.args[0] if isinstance(stop, Terminated) else signal.SIGINT
            _fail(128 + number, "interrupted; no unfinished output was kept")
        except Exception:
            import traceback

            # Python's own exit code would be 1, which here says that a result is wrong.
            _fail(BAD_MACHINE, f"this is a bug in cudaops:\n{traceback.format_exc().rstrip()}")


def _fail(code: int, message: str) -> NoReturn:
    say(message)
    raise SystemExit(code)


@click.group(
    cls=Group,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    layout=f"{FORMATS}\n{ANY_LAYOUT}",
    example="cudaops gen flash-attn in.bin want.bin --shape 2,1024,64\n"
    "cudaops flash-attn in.bin out.bin --expect want.bin",
)
@click.version_option(__version__, prog_name="cudaops", message="%(prog)s %(version)s")
def cudaops() -> None:
    """Fast CUDA kernels with true float32 accuracy, and a judge for anyone else's.

    Exit codes: 0 done or matching, 1 a mismatch, 2 bad input or usage, 3 a fault of the machine.
    """
