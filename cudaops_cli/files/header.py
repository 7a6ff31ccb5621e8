"""A raw input's header: the call that it describes, or why the file cannot be one."""

import struct
from collections.abc import Iterator

from cudaops_cli.errors import InputError
from cudaops_cli.files.raw import FIELD, Layout
from cudaops_cli.files.signatures import SIGNATURE_BYTES, recognize
from cudaops_cli.files.source import BLOCK_BYTES, Source
from cudaops_cli.ops import OPERATIONS, sizes
from cudaops_cli.ops.declaration import Call, Operation, Options

# How programs get the header wrong: a byte order, a struct code, and what to say.
_MISWRITTEN = (
    (">", "i", "it is big-endian: write it little-endian"),
    ("<", "q", "its header is int64: write it as int32"),
    ("<", "f", "its header is float32: write it as int32"),
)
_SHAPING_OPTIONS = ("size", "stride", "padding", "dilation", "ceil_mode", "groups")


def read_call(op: Operation, source: Source, options: Options) -> Call:
    """The call that the file holds. Its size is checked, and nothing else is read."""
    options = op.resolve(options)
    header = _fields(op, source)
    if header is None:
        problem = f"the header alone, int32 {' '.join(op.raw.header)}, takes {_start(op)} bytes"
        raise _refusal(op, source, problem, [_found(source), *_wrong_file(op, source, options)])
    says = f"the header says {_describe(op, header)}"
    try:
        call = sizes.from_header(op, header, options)
    except InputError as error:
        reason = str(error).removeprefix(f"{op.name}: ")
        causes = _wrong_file(op, source, options)
        causes = causes or [f"Most likely {cause}." for cause in _other_operation(op, source)]
        raise _refusal(op, source, f"{says}, but {reason}", [_found(source), *causes]) from None
    expected = Layout.of_input(call).size
    if _has_size(source, expected):
        return call
    causes = _wrong_file(op, source, options) or [_wrong_size(call, source, expected)]
    problem = f"{says}, which takes {expected:,} bytes"
    raise _refusal(op, source, problem, [_found(source), *causes])


def small_fields(source: Source) -> str | None:
    """The first three fields in words, if they look like sizes and not like float32 values."""
    op = OPERATIONS["flash-attn"]
    header = _fields(op, source)
    return _describe(op, header) if header and all(0 < size < 2**23 for size in header) else None


def _describe(op: Operation, header: tuple[int, ...]) -> str:
    return " ".join(f"{name}={size}" for name, size in zip(op.raw.header, header, strict=True))


def matching(source: Source) -> Iterator[Operation]:
    """The operations for which, with default options, the file has the size of an input."""
    for op in OPERATIONS.values():
        if _fits(op, source, _fields(op, source), {}, _start(op)):
            yield op


def other_width(found: int, expected: int) -> str | None:
    """The type that data has if it takes `found` bytes where float32 would take `expected`."""
    return {2 * expected: "float64", expected // 2: "float16 or bfloat16"}.get(found)


def _start(op: Operation) -> int:
    return len(op.raw.header) * FIELD.itemsize


def _fields(
    op: Operation, source: Source, order: str = "<", code: str = "i"
) -> tuple[int, ...] | None:
    form = struct.Struct(order + code * len(op.raw.header))
    head = source.head(form.size)
    if len(head) < form.size or not all(field % 1 == 0 for field in form.unpack(head)):
        return None
    return tuple(map(int, form.unpack(head)))


def _has_size(source: Source, size: int) -> bool:
    return source.measure(size + 1) == size


def _fits(
    op: Operation, source: Source, header: tuple[int, ...] | None, options: Options, start: int
) -> bool:
    """Whether the file is that header's data, beginning at byte `start`."""
    if header is None:
        return False
    try:
        size = Layout.of_input(sizes.from_header(op, header, options)).size
    except InputError:
        return False
    return _has_size(source, size - _start(op) + start)


def _found(source: Source) -> str:
    size = source.measure(BLOCK_BYTES)
    return f"The file has {'' if source.measured else 'at least '}{size:,} bytes."


def _refusal(op: Operation, source: Source, problem: str, sentences: list[str]) -> InputError:
    return InputError(
        f"{source.name} is not a raw {op.name} input: {problem}. {' '.join(sentences)}"
    )


def _wrong_file(op: Operation, source: Source, options: Options) -> list[str]:
    """The likely cause, where it is the header that cannot be believed."""
    head = source.head(SIGNATURE_BYTES)
    if kind := recognize(head):
        return [kind]
    for order, code, cause in _MISWRITTEN:
        start = struct.calcsize(order + code) * len(op.raw.header)
        if _fits(op, source, _fields(op, source, order, code), options, start):
            return [f"Most likely {cause}."]
    if len(head) < _start(op):
        return ["It is cut short."]
    # Read as float32, a size below 2^23 is a subnormal number, and a small negative one a NaN.
    values = struct.unpack_from("<3f", head)
    if all(x == 0 or 1e-30 < abs(x) < 1e30 for x in values):
        shown = ", ".join(f"{x:.3g}" for x in values)
        return [
            f"It starts with what look like float32 values ({shown}), so most likely it is an "
            "output file, or its header is missing."
        ]
    return []


def _other_operation(op: Operation, source: Source) -> list[str]:
    others = [other.name for other in matching(source) if other is not op]
    return [f"it is an input of {' or '.join(others)}"] if others else []


def _wrong_size(call: Call, source: Source, expected: int) -> str:
    """The likely cause, where the header is sound but the data is not the size that it says."""
    op, start = call.op, _start(call.op)
    found = source.measure(2 * expected)
    causes = []
    if dtype := other_width(found - start, expected - start):
        causes.append(f"it holds {dtype}, not float32")
    causes += _other_operation(op, source)
    if not causes:
        causes.append("it is cut short" if found < expected else "it is too long")
        causes.append("its header is wrong")
    flags = [option.flag for option in op.options if option.name in _SHAPING_OPTIONS]
    if "dy" in call.inputs and flags:
        causes.append(f"it was written for another {', '.join(flags[:-1])} or {flags[-1]}")
    elif "w" in call.inputs:
        causes.append("it was written for another --groups")
    return f"Most likely {', or '.join(causes)}."
