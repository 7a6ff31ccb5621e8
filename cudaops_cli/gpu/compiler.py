"""From a kernel to its cubin: from the cache, or else by pycuda's SourceModule."""

import os
import re
import tempfile
from pathlib import Path
from typing import Any

from cudaops_cli.errors import MachineError
from cudaops_cli.gpu import cache
from cudaops_cli.gpu.plan import Kernel
from cudaops_cli.gpu.toolkit import Toolkit

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the sources inside the package, and a checkout beside it.
SOURCES = (
    _PACKAGE / "cuda_src" if (_PACKAGE / "cuda_src").is_dir() else _PACKAGE.parent / "cuda_src"
)

_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*"([^"]+)"', re.MULTILINE)
_FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")  # nvcc itself reads these.


def architecture(capability: tuple[int, int]) -> str:
    """nvcc's name for the card. Only the `a` form of sm_90 has wgmma."""
    return "sm_90a" if capability == (9, 0) else f"sm_{capability[0]}{capability[1]}"


def flags(kernel: Kernel) -> list[str]:
    """nvcc's options, but for the architecture and the include path."""
    return ["-std=c++20", *(f"-D{name}={value}" for name, value in kernel.defines)]


def source_digest(kernel: Kernel) -> str:
    """A hash of the kernel's file and of every header of ours that it reaches."""
    texts: dict[str, bytes | None] = {}

    def visit(name: str) -> bool:
        """Read a file and what it includes, and say whether it exists."""
        name = os.path.normpath(name)
        if name not in texts:
            texts[name] = text = _read(name)
            for header in map(os.fsdecode, _INCLUDE.findall(text or b"")):
                if not visit(f"{name}/../{header}"):  # nvcc looks beside the file first.
                    visit(header)
        return texts[name] is not None

    if not visit(kernel.source):
        raise MachineError(f"{SOURCES / kernel.source} is missing; fix: reinstall cudaops")
    return cache.key(*filter(None, texts.values()))


def _read(name: str) -> bytes | None:
    try:
        # Not pathlib, which would slow the start of every run.
        with open(os.path.join(SOURCES, name), "rb", buffering=0) as file:  # noqa: PTH118, PTH123
            return file.read()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise MachineError(f"cannot read {SOURCES / name}: {error.strerror}") from error


def cubin(kernel: Kernel, toolkit: Toolkit, capability: tuple[int, int], index: int) -> bytes:
    """The machine code of the kernel's file for GPU `index`. A hit runs no program."""
    target = architecture(capability)
    outside = [os.environ.get(name) for name in _FLAG_VARIABLES]
    name = cache.key(source_digest(kernel), flags(kernel), outside, target, toolkit.release)
    name = f"{Path(kernel.source).stem}-{name}.cubin"
    code = cache.read(name)
    if code is None:
        code = _compile(kernel, toolkit, target, index)
        cache.write(name, code)
    return code


def import_pycuda() -> tuple[Any, Any]:
    """pycuda's compiler and driver modules."""
    try:
        from pycuda import compiler, driver
    except ImportError as error:
        raise MachineError(
            f"pycuda does not load ({error}); "
            "fix: pip install --force-reinstall --no-cache-dir pycuda"
        ) from error
    return compiler, driver


def _compile(kernel: Kernel, toolkit: Toolkit, target: str, index: int) -> bytes:
    compiler, driver = import_pycuda()
    # Given a text with an #include, pycuda runs the preprocessor an extra time for its own key.
    options = [*flags(kernel), f"-I{SOURCES}", "--pre-include", str(SOURCES / kernel.source)]
    settings = {"nvcc": str(toolkit.nvcc), "options": options, "no_extern_c": True, "arch": target}
    try:
        if "PYCUDA_DISABLE_CACHE" in os.environ:  # SourceModule would then leave no cubin.
            return bytes(compiler.compile("", **settings))
        driver.init()
        context = driver.Device(index).retain_primary_context()
        context.push()
        try:
            with tempfile.TemporaryDirectory() as folder:
                compiler.SourceModule("", cache_dir=folder, **settings)
                return next(Path(folder).glob("*.cubin")).read_bytes()
        finally:
            context.pop()
    except (driver.Error, OSError) as error:
        raise MachineError(f"cannot compile {kernel.source}: {error}") from error
