"""The folder in which compilers' work is kept between runs of the tests, by its content."""

import fcntl
import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CACHE = Path(os.environ.get("CUDAOPS_TEST_CACHE") or ROOT / "build" / "tests").absolute()


def built(name, make):
    """The cached file of this name. If there is none, `make(path)` writes it, in one process."""
    path = CACHE / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_name(f"{path.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                draft = path.with_name(f"draft-{path.name}")
                make(draft)
                draft.replace(path)
    return path
