"""Private. Start-up settings for a process that runs one GPU job, and how to take them back.

For most files, starting takes longer than computing. Only `__main__` calls `take`, so a program
that imports cudaops_cli, a tool, and any program that a tool runs never see these settings.
Whatever this module imports at its top delays the GPU's context.
"""

import os

_BLAS_THREADS = "OPENBLAS_NUM_THREADS"

_added: set[str] | None = None  # The variables that were set, for as long as the settings hold.


def take(device: int) -> None:
    """Begin to open the GPU, if there is a driver. Call this before NumPy is imported."""
    global _added
    from cudaops_cli.runtime import startup

    before = set(os.environ)
    # NumPy spends 90 ms on starting BLAS threads that a GPU run never uses.
    if not before & {"OMP_NUM_THREADS", "GOTO_NUM_THREADS"}:
        os.environ.setdefault(_BLAS_THREADS, "1")
    has_driver = startup.start(device)
    _added = set(os.environ) - before
    if not has_driver:
        _restore_environment()


def holds() -> bool:
    """Whether the process has taken the settings and has not given them up."""
    return _added is not None


def give_up() -> None:
    """Work is coming for the CPU after all, so NumPy gets its threads back."""
    if _BLAS_THREADS in _restore_environment():
        from threadpoolctl import threadpool_limits

        from cudaops_cli import system

        threadpool_limits(system.cores(), "blas")


def _restore_environment() -> set[str]:
    global _added
    names, _added = _added or set(), None
    for name in names:
        del os.environ[name]
    return names
