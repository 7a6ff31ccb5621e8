"""Running a file of independent entries through the GPU in bounded memory.

A few threads each own a pinned buffer, a stream and device memory for one chunk of entries. Each
takes the next chunk, then reads, uploads, computes, downloads and writes it, so that all five
overlap. A chunk larger than the pinned buffer passes through it in pieces.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudaops_cli import execute, families
from cudaops_cli.jobs.pieces import Piece, cut
from cudaops_cli.ops.problems import ITEM_BYTES, Attention, Problem
from cudaops_cli.plan import ceil_div
from cudaops_cli.runtime.device import Device, Memory
from cudaops_cli.runtime.driver import Bytes
from cudaops_cli.threads import side_by_side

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

    @property
    def entry_bytes(self) -> dict[str, int]:
        """The bytes that one entry has in each tensor."""
        sizes = {name: size for records in self.inputs for name, size in records.sizes.items()}
        return {**sizes, **self.outputs}


def stream(
    gpu: Device,
    job: Job,
    read: Transfer,
    write: Transfer,
    *,
    family: str = "auto",
    progress: Callable[[int], object] | None = None,
) -> str:
    """Run the job, and say which family did the work.

    Several threads call `read` and `write` at once. `progress` gets the count of entries just
    written. When this returns or raises, no thread is left that could call any of the three.
    """
    with gpu.memory() as memory:
        return _Run(gpu, memory, job, read, write, family, progress).finish()


def chunk_entries(entries: int, entry_bytes: int) -> set[int]:
    """How many entries a job's chunks have: the last may have fewer than the others."""
    step = ceil_div(entries, ceil_div(entries, max(1, CHUNK_BYTES // entry_bytes)))
    return {step, entries % step or step}


def problems(job: Job) -> dict[int, Problem]:
    """What the job's chunks will ask of the GPU, by their count of entries."""
    job, _ = _keep_interleaved(job)
    counts = chunk_entries(job.entries, sum(job.entry_bytes.values()))
    return {count: job.problem(count) for count in counts}


class _AbandonedError(Exception):
    """Another thread has failed."""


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
        family: str,
        progress: Callable[[int], object] | None,
    ) -> None:
        self._gpu, self._memory = gpu, memory
        self._read, self._write, self._progress = read, write, progress
        self._programs = {
            count: execute.program(gpu, problem, family) for count, problem in problems(job).items()
        }
        self._job, self._starts = _keep_interleaved(job)
        self._step = max(self._programs)
        self._chunks = ceil_div(job.entries, self._step)

        self._sizes = {name: self._step * size for name, size in self._job.entry_bytes.items()}
        for program in self._programs.values():
            for name, size in program.plan.scratch.items():
                self._sizes[name] = max(size, self._sizes.get(name, 0))
        self._shared = {name: memory.upload(array) for name, array in job.shared.items()}
        if job.shared:
            gpu.driver.synchronize(0)

        self._reporting = threading.Lock()
        self._failed: Sequence[object] = ()
        self._ran: set[str] = set()

    def finish(self) -> str:
        count = min(WORKERS, self._chunks, max(1, DEVICE_BYTES // sum(self._sizes.values())))
        side_by_side(partial(self._work, count), count)
        return families.joined(self._ran)

    def _work(self, workers: int, number: int, failed: Sequence[object]) -> None:
        self._failed = failed
        with self._gpu.lane(BUFFER_BYTES) as (queue, buffer):
            self._run_chunks(range(number, self._chunks, workers), queue, buffer)

    def _run_chunks(self, chunks: range, queue: int, buffer: Bytes) -> None:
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
    ) -> Iterator[tuple[Piece, int]]:
        """The pieces of a chunk's records, each with its offset in the file."""
        offset += first * sum(sizes.values())
        for piece in cut(sizes, count, BUFFER_BYTES):
            if self._failed:
                raise _AbandonedError
            yield piece, offset
            offset += piece.size

    def _upload(
        self, piece: Piece, offset: int, buffer: Bytes, addresses: Mapping[str, int], queue: int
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
        self, piece: Piece, offset: int, buffer: Bytes, addresses: Mapping[str, int], queue: int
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
