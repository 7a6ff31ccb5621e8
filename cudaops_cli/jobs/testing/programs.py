"""Running someone else's program: limits on its time, disk and output, and nothing left behind."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from threading import Event, Thread
from typing import IO, NamedTuple

from cudaops_cli.jobs.testing.workers import StoppedError
from cudaops_cli.threads import POLL_SECONDS

_KEPT_BYTES = 16384  # Of the start of a program's output, and again of its end.
_GRACE_SECONDS = 2.0  # After SIGTERM, which a launcher such as srun needs to pass on.
_DRAIN_SECONDS = 0.2  # A child that left the process group may hold the pipe open for ever.
_CANNOT_START = 127  # The shell's exit code for that.


class Ending(NamedTuple):
    """How a program ended."""

    code: int | None  # Negative for a signal; None if it was stopped at a limit.
    seconds: float
    printed: str  # Standard output and standard error together.
    complaint: str = ""  # What went wrong, in words.
    overflowed: bool = False  # Whether the limit that stopped it was that of the disk.


class _Transcript(Thread):
    """Keeps the start and the end of what a program prints, however much that is."""

    def __init__(self, pipe: IO[bytes]) -> None:
        super().__init__(daemon=True)
        self._pipe = pipe
        self._kept = b""
        self._dropped = 0
        self._wanted = True

    def run(self) -> None:
        with self._pipe:
            while self._wanted and (block := self._pipe.read(1 << 16)):
                kept = self._kept + block
                extra = max(0, len(kept) - 2 * _KEPT_BYTES)
                self._kept = kept[:_KEPT_BYTES] + kept[_KEPT_BYTES + extra :]
                self._dropped += extra

    def finish(self) -> str:
        """The text, once the program has ended."""
        self.join(_DRAIN_SECONDS)
        self._wanted, kept = False, self._kept
        gap = f"\n[{self._dropped:,} bytes left out]\n".encode() if self._dropped else b""
        return (kept[:_KEPT_BYTES] + gap + kept[_KEPT_BYTES:]).decode(errors="backslashreplace")


class _Child(Thread):
    """Starts a program and times it.

    Ctrl-C cannot interrupt a thread halfway through the start, which would leave the program
    running. And Popen.wait with a timeout polls, which would add up to 50 ms to the time.
    """

    def __init__(self, arguments: Sequence[str], cwd: Path | None) -> None:
        super().__init__(daemon=True)
        self._arguments, self._cwd = arguments, cwd
        self.started: Future[tuple[subprocess.Popen[bytes], _Transcript]] = Future()
        self.ended = Event()
        self.seconds = 0.0

    def run(self) -> None:
        if not self.started.set_running_or_notify_cancel():
            return
        start = time.perf_counter()
        try:
            process = subprocess.Popen(
                self._arguments,
                bufsize=0,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=self._cwd,
                env=os.environ | {"PWD": str(self._cwd)} if self._cwd else None,
                start_new_session=True,
            )
        except Exception as error:
            self.started.set_exception(error)
            return
        assert process.stdout
        self.started.set_result((process, _Transcript(process.stdout)))
        process.wait()
        self.seconds = time.perf_counter() - start
        self.ended.set()


def run(
    arguments: Sequence[str],
    timeout: float,
    stop: Event,
    cwd: Path | None = None,
    overflow: Callable[[], str] = str,
) -> Ending:
    """Run a program in a process group of its own, which ends with it.

    `overflow` is asked now and then, and a complaint from it ends the program. So does `stop`,
    which raises StoppedError.
    """
    child, start, excess = _Child(arguments, cwd), time.perf_counter(), ""
    try:
        child.start()
        if isinstance(error := child.started.exception(), OSError):
            reason = (error.strerror or str(error)).lower()
            return Ending(_CANNOT_START, 0.0, "", f"cannot start {arguments[0]}: {reason}")
        process, transcript = child.started.result()
        transcript.start()
        while not child.ended.wait(min(POLL_SECONDS, start + timeout - time.perf_counter())):
            if stop.is_set():
                raise StoppedError
            if time.perf_counter() >= start + timeout or (excess := overflow()):
                break
        stopped, seconds = excess or not child.ended.is_set(), time.perf_counter() - start
    finally:
        if not child.started.cancel() and not child.started.exception():
            _end(child.started.result()[0])
    if stopped:
        complaint = excess or f"stopped after {timeout:g} s"
        return Ending(None, seconds, transcript.finish(), complaint, bool(excess))
    code = process.returncode
    return Ending(code, child.seconds, transcript.finish(), _in_words(code))


def _in_words(code: int) -> str:
    if code < 0:
        return f"killed by signal {-code} ({signal.strsignal(-code)})"
    return f"exit code {code}" if code else ""


def _end(process: subprocess.Popen[bytes]) -> None:
    """End the program, if it still runs, and its children."""

    def wait() -> None:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)

    if hasattr(os, "killpg"):
        with suppress(ProcessLookupError, PermissionError):
            try:
                os.killpg(process.pid, signal.SIGTERM)
                wait()
            finally:
                os.killpg(process.pid, signal.SIGKILL)
    elif process.returncode is None:  # Windows has no process groups, and taskkill ends a tree.
        with suppress(OSError):
            tree = ["taskkill", "/F", "/T", "/PID", str(process.pid)]
            subprocess.run(tree, capture_output=True, check=False)
        process.terminate()
    wait()
