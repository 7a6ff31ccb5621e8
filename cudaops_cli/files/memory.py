"""The limit on what may be loaded whole."""

import os
import resource
from functools import cache
from pathlib import Path

from cudaops_cli.errors import InputError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@cache
def memory_bytes() -> int:
    """The machine's memory, or the lower limit that a container or `ulimit -v` sets."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(address_space)
    for name in _CONTAINER_LIMITS:
        try:
            limits.append(int(Path(name).read_text()))
        except (OSError, ValueError):  # No such container, or the word "max".
            continue
    return min(limits)


def check_fits(size: int, what: str) -> None:
    """Refuse to hold `size` bytes if this machine cannot."""
    if size > (limit := memory_bytes()):
        raise InputError(f"{what} would take {size:,} bytes of memory, and there are {limit:,}")
