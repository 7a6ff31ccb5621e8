"""Running a file of independent entries through the GPU in bounded memory.

A few threads each own a pinned buffer, a stream and device memory for one chunk of entries. Each
takes the next chunk, then reads, uploads, computes, downloads and writes it, so that all five
overlap. A chunk larger than the pinned buffer passes through it in pieces.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudaops_cli.gpu.device import Device, Memory
from cudaops_cli.gpu.driver import Bytes
from cudaops_cli.gpu.plan import Family, ceil_div
from cudaops_cli.gpu.program import Ran
from cudaops_cli.ops.problems import ITEM_BYTES, Attention, Problem

WORKERS = 4
BUFFER_BYTES = 2 << 20  # Small enough to stay in the CPU's cache, and quick to pin.
CHUNK_BYTES = 8 << 20  # Inputs and outputs together; enough work to fill the GPU.
DEVICE_BYTES = 1 << 30  # Entries so large that all the workers would pass this get fewer workers.

Transfer = Callable[[Bytes, int], object]  # Takes a buffer and an offset in the file.

_WHOLE = "q, k and v"  # The name of an attention record that goes to the GPU as it is.


class Records(NamedTuple):
    """A stretch of the input with one record for each entry."""

    offset: int
    sizes: Mapping[str, int]  # The bytes of each tensor in a record, in the file's order.


@dataclass(frozen=True)
class Job:
    """A file's worth of work."""

    entries: int
    problem: Callable[[int], Problem]  # For so many entries, in dense tensors.
    inputs: Sequence[Records]
    outputs: Mapping[str, int]  # The output is one stretch of such records.
    shared: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # Inputs of every entry.


def stream(
    gpu: Device,
    job: Job,
    read: Transfer,
    write: Transfer,
    *,
    family: Family | Literal["auto"] = "auto",
    progress: Callable[[int], object] | None = None,
) -> Ran:
    """Run the job, and say which family did the work.

    Several threads call `read` and `write` at once. `progress` gets the count of entries just
    written. When this returns or raises, no thread is left that could call any of the three.
    """
    with gpu.memory() as memory:
        return _Run(gpu, memory, job, read, write, family, progress).finish()


class _AbandonedError(Exception):
    """Another thread has failed."""


class _Piece(NamedTuple):
    """What passes through the pinned buffer at once: `rows` records, or a part of one tensor."""

    rows: int
    parts: list[tuple[str, int, int]]  # A tensor, an offset in its device memory, bytes a row.

    @property
    def size(self) -> int:
        return self.rows * sum(size for _, _, size in self.parts)

    def split(self, buffer: Bytes) -> Iterator[tuple[str, int, Bytes]]:
        """Each tensor's dense stretch of the buffer."""
        start = 0
        for name, offset, size in self.parts:
            yield name, offset, buffer[start : start + self.rows * size]
            start += self.rows * size

    def pair(self, records: Bytes, buffer: Bytes) -> Iterator[tuple[Bytes, Bytes]]:
        """Each tensor's columns of the records, with the same bytes in the buffer's order."""
        edges = list(accumulate(size for _, _, size in self.parts))[:-1]
        columns = np.split(records.reshape(self.rows, -1), edges, axis=1)
        for column, (_, _, dense) in zip(columns, self.split(buffer), strict=True):
            yield column, dense.reshape(self.rows, -1)


def _pieces(sizes: Mapping[str, int], count: int) -> Iterator[_Piece]:
    """Cut `count` records into pieces, in the file's order."""
    if len(sizes) == 1:
        sizes, count = {name: size * count for name, size in sizes.items()}, 1
    elif fit := BUFFER_BYTES // sum(sizes.values()):
        for first in range(0, count, fit):
            parts = [(name, first * size, size) for name, size in sizes.items()]
            yield _Piece(min(fit, count - first), parts)
        return
    for entry in range(count):
        for name, size in sizes.items():
            for start in range(0, size, BUFFER_BYTES):
                yield _Piece(1, [(name, entry * size + start, min(BUFFER_BYTES, size - start))])


def _keep_interleaved(job: Job) -> tuple[Job, dict[str, int]]:
    """Let attention's strides step over each record's other tensors, which saves sorting them.

    Returns the job to run, and where each tensor starts in its record.
    """
    sizes = job.inputs[0].sizes
    if not isinstance(job.problem(1), Attention) or list(sizes) != ["q", "k", "v"]:
        return job, {}
    if any(size % 16 for size in sizes.values()):
        return job, {}
    record = sum(sizes.values())

    def problem(count: int) -> Problem:
        dense = job.problem(count)
        assert isinstance(dense, Attention)
        step = record // ITEM_BYTES[dense.dtype]
        return replace(
            dense,
            q_strides=dense.q_strides._replace(batch=step),
            k_strides=dense.k_strides._replace(batch=step),
            v_strides=dense.v_strides._replace(batch=step),
        )

    inputs = [Records(job.inputs[0].offset, {_WHOLE: record}), *job.inputs[1:]]
    starts = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
    return replace(job, problem=problem, inputs=inputs), starts


class _Run:
    """What the threads of one job share."""

    def __init__(
        self,
        gpu: Device,
        memory: Memory,
        job: Job,
        read: Transfer,
        write: Transfer,
        family: Family | Literal["auto"],
        progress: Callable[[int], object] | None,
    ) -> None:
        self._gpu, self._memory = gpu, memory
        self._read, self._write, self._progress = read, write, progress
        job, self._starts = _keep_interleaved(job)
        self._job = job

        entry = {name: size for records in job.inputs for name, size in records.sizes.items()}
        entry |= job.outputs
        chunks = ceil_div(job.entries, max(1, CHUNK_BYTES // sum(entry.values())))
        self._step = ceil_div(job.entries, chunks)
        self._chunks = ceil_div(job.entries, self._step)
        counts = {self._step, job.entries - (self._chunks - 1) * self._step}
        self._programs = {count: gpu.program(job.problem(count), family) for count in counts}

        self._sizes = {name: self._step * size for name, size in entry.items()}
        for program in self._programs.values():
            for name, size in program.plan.scratch.items():
                self._sizes[name] = max(size, self._sizes.get(name, 0))
        self._shared = {name: memory.upload(array) for name, array in job.shared.items()}
        if job.shared:
            gpu.driver.synchronize(0)

        self._reporting = threading.Lock()
        self._errors: list[BaseException] = []
        self._ran: set[Ran] = set()

    def finish(self) -> Ran:
        count = min(WORKERS, self._chunks, max(1, DEVICE_BYTES // sum(self._sizes.values())))
        # Not Thread.join: once interrupted, it takes a running thread for a finished one.
        ends: list[threading.Event] = []
        try:
            for first in range(count):
                end = threading.Event()
                chunks = range(first, self._chunks, count)
                threading.Thread(target=self._guard, args=(chunks, end), daemon=True).start()
                ends.append(end)
            for end in ends:
                end.wait()
        except BaseException as error:  # Ctrl-C.
            self._errors.append(error)
            for end in ends:
                end.wait()
        if self._errors:
            raise self._errors[0]
        return self._ran.pop() if len(self._ran) == 1 else "hopper+portable"

    def _guard(self, chunks: range, end: threading.Event) -> None:
        try:
            with self._gpu.lane(BUFFER_BYTES) as (queue, buffer):
                self._work(chunks, queue, buffer)
        except BaseException as error:
            self._errors.append(error)
        finally:
            end.set()

    def _work(self, chunks: range, queue: int, buffer: Bytes) -> None:
        addresses = {name: self._memory.allocate(size) for name, size in self._sizes.items()}
        addresses |= {name: addresses[_WHOLE] + start for name, start in self._starts.items()}
        addresses |= self._shared
        for chunk in chunks:
            first = chunk * self._step
            count = min(self._step, self._job.entries - first)
            for offset, sizes in self._job.inputs:
                for piece, at in self._walk(sizes, offset, first, count):
                    self._upload(piece, at, buffer, addresses, queue)
            program = self._programs[count]
            program.start(addresses, queue)
            self._ran.add(self._gpu.ran(program.plan, addresses, queue))
            for piece, at in self._walk(self._job.outputs, 0, first, count):
                self._download(piece, at, buffer, addresses, queue)
            if self._progress:
                with self._reporting:
                    self._progress(count)

    def _walk(
        self, sizes: Mapping[str, int], offset: int, first: int, count: int
    ) -> Iterator[tuple[_Piece, int]]:
        """The pieces of a chunk's records, each with its offset in the file."""
        offset += first * sum(sizes.values())
        for piece in _pieces(sizes, count):
            if self._errors:
                raise _AbandonedError
            yield piece, offset
            offset += piece.size

    def _upload(
        self, piece: _Piece, offset: int, buffer: Bytes, addresses: Mapping[str, int], queue: int
    ) -> None:
        if piece.rows == 1:
            self._read(buffer[: piece.size], offset)
        else:
            records = np.empty(piece.size, np.uint8)
            self._read(records, offset)
            for column, dense in piece.pair(records, buffer):
                dense[...] = column
        for name, start, part in piece.split(buffer):
            self._gpu.driver.upload(addresses[name] + start, part, queue)
        self._gpu.driver.synchronize(queue)

    def _download(
        self, piece: _Piece, offset: int, buffer: Bytes, addresses: Mapping[str, int], queue: int
    ) -> None:
        for name, start, part in piece.split(buffer):
            self._gpu.driver.download(part, addresses[name] + start, queue)
        self._gpu.driver.synchronize(queue)
        if piece.rows == 1:
            self._write(buffer[: piece.size], offset)
        else:
            records = np.empty(piece.size, np.uint8)
            for column, dense in piece.pair(records, buffer):
                column[...] = dense
            self._write(records, offset)
