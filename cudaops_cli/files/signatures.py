"""What a file is, judging by its first bytes and not by its name."""

SIGNATURE_BYTES = 64

_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer, not the data: run `git lfs pull`",
    b"\x93NUMPY": "a .npy file: its name must end in .npy",
    b"PK\x03\x04": "a zip archive: if it is a .npz file, its name must end in .npz",
    b"\x1f\x8b\x08": "compressed with gzip: unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd: unpack it first",
    b"\xfd7zXZ\x00": "compressed with xz: unpack it first",
    b"\x89HDF": "an HDF5 file, which cudaops does not read",
}


def recognize(head: bytes) -> str | None:
    """A sentence on what a file that starts with `head` really is, if that can be told."""
    if not head:
        return "It is empty."
    for signature, kind in _SIGNATURES.items():
        if head.startswith(signature):
            return f"It is {kind}."
    if head[4:10] == b'\0\0\0\0{"':
        return "It is a .safetensors file: its name must end in .safetensors."
    text = head.removeprefix(b"\xef\xbb\xbf")
    if all(32 <= byte < 127 or byte in b"\t\r\n" for byte in text):
        return "It is text, and cudaops reads only binary files."
    return None
