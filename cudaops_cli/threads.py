"""Private. A few threads that end together.

Importing concurrent.futures would add 7 ms to every run.
"""

import threading
from collections.abc import Callable, Sequence

POLL_SECONDS = 0.1  # How often a thread that waits looks whether it should stop.


def side_by_side(work: Callable[[int, Sequence[object]], None], count: int) -> None:
    """Run `work(number, failed)` on `count` threads, wait for all, and raise the first error.

    `failed` becomes true after an error or Ctrl-C, and the work should then end soon.
    """
    errors: list[BaseException] = []
    working = [threading.Lock() for _ in range(count)]

    def guard(number: int) -> None:
        with working[number]:
            try:
                if not errors:
                    work(number, errors)
            except BaseException as error:
                errors.append(error)

    threads = [threading.Thread(target=guard, args=(x,), daemon=True) for x in range(count)]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            # A signal that comes just before a wait, or to another thread, does not end the wait.
            while thread.is_alive():
                thread.join(POLL_SECONDS)
    except BaseException as error:
        # After Ctrl-C in `start` or `join`, a Thread no longer knows whether it is running.
        errors.append(error)
        for lock in working:
            with lock:
                pass
    if errors:
        raise errors[0]
