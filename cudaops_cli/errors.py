"""The two ways in which a call can fail, and the notices of one that goes on."""

import sys
import warnings


class InputError(ValueError):
    """The tensors, files or options are wrong. The command line exits with 2."""


class MachineError(RuntimeError):
    """The machine cannot do the work: no GPU, a failed compile, a full disk. Exit code 3."""


class Notice(UserWarning):
    """The call goes on, but not quite as asked. The command line prints it as one line."""


def notice(message: str) -> None:
    """Issue a Notice, on behalf of the code that called the package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("cudaops_cli"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, Notice, stacklevel=level)
