"""Errors of the operating system, as the two errors that callers handle."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from cudaops_cli.errors import InputError, MachineError

# With these the user named the wrong file. All the others are the machine's fault.
_WRONG_NAME = {
    errno.EACCES,
    errno.EBADF,
    errno.EISDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.ENOENT,
    errno.ENOTDIR,
    errno.ENXIO,
    errno.EPERM,
}


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Report an OSError as "cannot ACTION: reason"."""
    try:
        yield
    except OSError as error:
        kind = InputError if error.errno in _WRONG_NAME else MachineError
        raise kind(f"cannot {action}: {(error.strerror or str(error)).lower()}") from error
