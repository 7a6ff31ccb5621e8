"""Threads that run programs side by side, while the main thread does all of the judging.

Only the main thread gets Ctrl-C, so long computations belong there. Judging one result at a time
also keeps the judge's memory the same for any number of jobs.
"""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Event, current_thread
from typing import TypeVar

from cudaops_cli.threads import POLL_SECONDS

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class StoppedError(Exception):
    """Unwinds a worker after Ctrl-C, or after an error elsewhere."""


class Workers:
    """A pool of `jobs` threads. The thread that makes it is its main thread."""

    def __init__(self, jobs: int = 1) -> None:
        self.stop = Event()
        self._jobs = jobs
        self._main = current_thread()
        self._requests: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def map(
        self, work: Callable[[_Item], _Result], items: Iterable[_Item]
    ) -> Generator[_Result, None, None]:
        """The results, in the order of the items. Close the generator to stop early."""
        if self._jobs == 1:
            yield from map(work, items)
            return
        pool = ThreadPoolExecutor(self._jobs)
        try:
            futures = [pool.submit(work, item) for item in items]
            for future in futures:
                future.add_done_callback(self._report)
            for future in futures:
                while not future.done():
                    with suppress(Empty):
                        self._requests.get(timeout=POLL_SECONDS)()
                yield future.result()
        finally:
            self.stop.set()
            pool.shutdown(cancel_futures=True)

    def check(self) -> None:
        """Unwind this worker if the pool is stopping."""
        if self.stop.is_set():
            raise StoppedError

    def _report(self, _: object) -> None:
        """Wake the main thread, which may be waiting for the work that has just ended."""
        self._requests.put(lambda: None)

    def on_main(self, function: Callable[[], _Result]) -> _Result:
        """Call a function on the main thread, and wait for it. An error in it ends `map`."""
        if current_thread() is self._main:
            return function()
        future: Future[_Result] = Future()
        self._requests.put(lambda: future.set_result(function()))
        while not wait([future], POLL_SECONDS).done:
            self.check()
        return future.result()
