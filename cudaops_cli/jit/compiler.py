"""From a kernel to its cubin: from the cache, or else from the first compiler that works."""

import os
import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

from cudaops_cli.errors import MachineError
from cudaops_cli.jit import cache
from cudaops_cli.jit.contract import HEADER, Unit
from cudaops_cli.jit.target import Compiler, Target
from cudaops_cli.jit.target import architecture as architecture

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the sources inside the package, and a checkout beside it.
SOURCES = (
    _PACKAGE / "cuda_src" if (_PACKAGE / "cuda_src").is_dir() else _PACKAGE.parent / "cuda_src"
)

FLAGS = ("-std=c++20",)

# The compilers in order of preference, each with its module. A cache hit imports neither.
_MODULES = {"pycuda": "source_module", "nvrtc": "nvrtc"}

_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*"([^"]+)"', re.MULTILINE)
_FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")  # nvcc itself reads these.

_Lookup = tuple[dict[str, str], bytes | None]  # Each compiler's entry in the cache, and any code.
_looked_up: dict[tuple[Unit, Target], _Lookup] = {}


class NoCompilerError(MachineError):
    """A kernel is not in the cache, and the machine has nothing to compile it with."""


def digest(unit: Unit) -> str:
    """A hash of the unit's text and of every file of ours that it reaches."""
    texts: dict[str, bytes | None] = {}

    def visit(name: str) -> bool:
        """Read a file and what it includes, and say whether it exists."""
        name = os.path.normpath(name)
        if name not in texts:
            texts[name] = text = _read(name)
            for header in map(os.fsdecode, _INCLUDE.findall(text or b"")):
                if not visit(f"{name}/../{header}"):  # A compiler looks beside the file first.
                    visit(header)
        return texts[name] is not None

    if not visit(unit.kernel.source):
        raise MachineError(f"{SOURCES / unit.kernel.source} is missing; fix: reinstall cudaops")
    visit(HEADER)
    return cache.key(unit.text, FLAGS, *filter(None, texts.values()))


def _read(name: str) -> bytes | None:
    try:
        # Not pathlib, which would slow the start of every run.
        with open(os.path.join(SOURCES, name), "rb", buffering=0) as file:  # noqa: PTH118, PTH123
            return file.read()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise MachineError(f"cannot read {SOURCES / name}: {error.strerror}") from error


def read_ahead(unit: Unit, target: Target) -> None:
    """Look in the cache now, so that the next `cubin` of this unit need not."""
    if (unit, target) not in _looked_up:
        _looked_up[unit, target] = _look_up(unit, target)


def _look_up(unit: Unit, target: Target) -> _Lookup:
    """The key holds nothing that would take a compiler to find out."""
    outside = [os.environ.get(name) for name in _FLAG_VARIABLES]
    key = cache.key(digest(unit), outside, target.capability, target.needs_cuda_12)
    entries = {name: f"{unit.kernel.name}-{key}.{name}.cubin" for name in allowed()}
    return entries, next(filter(None, map(cache.read, entries.values())), None)


def cubin(unit: Unit, target: Target) -> bytes:
    """The unit's machine code."""
    earlier = _looked_up.pop((unit, target), None)
    entries, code = earlier or _look_up(unit, target)
    if code:
        return code
    faults = []
    # nvcc can be present and still fail, as it does beside a gcc that is too new for it.
    for compiler in usable(target):
        try:
            code = compiler.build(unit.text, [*FLAGS, f"-I{SOURCES}"])
        except MachineError as fault:
            faults.append(fault)
        else:
            cache.write(entries[compiler.name], code)
            return code
    raise MachineError(f"cannot compile {unit.kernel.source}: {faults[0]}")


def allowed() -> tuple[str, ...]:
    """The names of the compilers that CUDAOPS_COMPILER leaves, the preferred one first."""
    forced = os.environ.get("CUDAOPS_COMPILER", "").strip().lower()
    if forced and forced not in _MODULES:
        raise NoCompilerError(
            f"CUDAOPS_COMPILER is {forced!r}; fix: set it to {' or '.join(_MODULES)}, or unset it"
        )
    return (forced,) if forced else tuple(_MODULES)


def usable(target: Target) -> Iterator[Compiler]:
    """The compilers that suit the target, the preferred one first. Raises if there is none."""
    names, faults = allowed(), []
    for name in names:
        try:
            yield import_module(f"{__package__}.{_MODULES[name]}").find(target)
        except MachineError as fault:
            faults.append(str(fault))
    if len(faults) == len(names):
        # Only the last fix is given: NVRTC's, which is the quickest, unless pycuda is forced.
        causes = [fault.partition("; fix: ")[0] for fault in faults[:-1]]
        raise NoCompilerError(", and ".join([*causes, faults[-1]]))
