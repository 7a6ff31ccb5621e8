"""Private. Tensors on disk: raw, .npy, .npz and .safetensors files, and output that is atomic."""

from pathlib import Path
from typing import Literal

Format = Literal["raw", "npy", "npz", "safetensors"]
FileName = str | Path

# Only this string means a standard stream, so Path("-") and "./-" name an ordinary file.
STANDARD_STREAM = "-"

# The name of the one tensor in a .npy file.
UNNAMED = ""

_FORMATS: dict[str, Format] = {".npy": "npy", ".npz": "npz", ".safetensors": "safetensors"}


def format_of(path: FileName) -> Format:
    """The format that a file's suffix selects, in any letter case."""
    return _FORMATS.get(Path(path).suffix.lower(), "raw")
