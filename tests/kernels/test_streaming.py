"""Raw files through the GPU, with buffers so small that a few kilobytes take every path."""

import signal
import threading
import time

import numpy as np
import pytest

from cudaops_cli import execute, ops
from cudaops_cli.errors import MachineError
from cudaops_cli.files import tensors
from cudaops_cli.jobs import streaming
from cudaops_cli.jobs.generate import generate
from cudaops_cli.jobs.run import run
from cudaops_cli.ops import sizes

CASES = [
    ("flash-attn", "7,12,32"),  # Goes to the GPU interleaved.
    ("flash-attn", "7,5,31"),  # K and V are not aligned within a record.
    ("flash-attn-bwd", "7,12,32"),
    ("conv-fwd", "7,8,8,4,8,3"),
    ("maxpool-bwd", "7,16,16"),
    ("gelu-bwd", "7,11,33"),
    ("softmax", "7,11,33"),
    ("softmax", "7,1,333"),
    ("lse", "7,201,2"),
]
# Bytes of a buffer and of a chunk: entries in pieces, a few records a piece, and all at once.
SIZES = [(1000, 1500), (13_000, 40_000), (1 << 20, 1 << 20)]


@pytest.fixture
def shrink(monkeypatch):
    def apply(buffer, chunk):
        monkeypatch.setattr(streaming, "BUFFER_BYTES", buffer)
        monkeypatch.setattr(streaming, "CHUNK_BYTES", chunk)

    return apply


@pytest.mark.parametrize(("buffer", "chunk"), SIZES)
@pytest.mark.parametrize(("name", "shape"), CASES)
def test_a_streamed_file_holds_the_right_values(gpu, shrink, tmp_path, name, shape, buffer, chunk):
    op, source, target = ops.find(name), tmp_path / "in", tmp_path / "out"
    generate(sizes.from_shape(op, shape, {}, wanted=op.raw.outputs), source)
    shrink(buffer, chunk)
    seen = []
    outcome = run(
        op, source, target, {}, kernel="portable", progress=lambda done, _: seen.append(done)
    )
    assert (outcome.backend, outcome.kernel) == ("cuda", "portable")
    assert seen == sorted(set(seen))
    with tensors.open_input(op, source, {}, op.raw.outputs) as given:
        assert seen[-1] == op.finest(given.call).batch
        want = execute.run(given.call, given.read(), "cpu").outputs
    records = np.concatenate([x.reshape(7, -1) for x in want.values()], axis=1)
    got = np.fromfile(target, np.float32)
    np.testing.assert_allclose(got, records.ravel(), atol=1e-4, rtol=1e-4)


@pytest.mark.hopper
def test_one_chunk_that_falls_back_shows_in_the_family(gpu, shrink, tmp_path):
    op, source = ops.find("flash-attn"), tmp_path / "in"
    generate(sizes.from_shape(op, "3,128,64", {}, wanted=["o"]), source)
    shrink(1 << 20, 1)
    assert run(op, source, tmp_path / "out", {}).kernel == "hopper"
    np.memmap(source, np.float32, "r+")[-1] = np.inf
    assert run(op, source, tmp_path / "out", {}).kernel == "hopper+portable"


def softmax_job(entries):
    call = sizes.from_shape(ops.find("softmax"), "1,1,33", {})
    inputs = [streaming.Records(0, {"x": 132})]
    return streaming.Job(entries, lambda n: call.with_batch(n).problem, inputs, {"y": 132})


def zeros(buffer, offset):
    buffer[:] = 0


def test_memory_does_not_grow_with_the_batch(emulated_gpu, shrink):
    shrink(512, 4 * 264)
    driver, held = emulated_gpu.driver, []

    def write(buffer, offset):
        assert buffer.size <= 512
        held.append(sum(x.size for x in list(driver.buffers.values())))

    before = sum(x.size for x in driver.buffers.values())
    streaming.stream(emulated_gpu, softmax_job(400), zeros, write)
    assert max(held) - before <= streaming.WORKERS * 4 * 264
    assert sum(x.size for x in driver.buffers.values()) == before


def test_huge_entries_get_fewer_workers(emulated_gpu, shrink, monkeypatch):
    shrink(512, 1)
    monkeypatch.setattr(streaming, "DEVICE_BYTES", 300)
    writers = set()
    streaming.stream(
        emulated_gpu, softmax_job(8), zeros, lambda *_: writers.add(threading.current_thread())
    )
    assert len(writers) == 1


@pytest.mark.parametrize("fault", ["read", "write", "interrupt"])
def test_a_failure_stops_every_thread_and_frees_the_memory(emulated_gpu, shrink, fault):
    shrink(512, 1)
    calls, ended = [], threading.Event()

    def transfer(step):
        def call(buffer, offset):
            calls.append(ended.is_set())
            zeros(buffer, offset)
            if offset == 20 * 132 and step == fault:
                raise MachineError("the disk is full")
            if offset == 20 * 132 and (step, fault) == ("read", "interrupt"):
                time.sleep(0.1)  # By then the main thread waits, and this signal does not wake it.
                signal.raise_signal(signal.SIGINT)

        return call

    before, threads = len(emulated_gpu.driver.buffers), set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt if fault == "interrupt" else MachineError):
        streaming.stream(emulated_gpu, softmax_job(10**6), transfer("read"), transfer("write"))
    ended.set()
    for thread in set(threading.enumerate()) - threads:
        if thread.is_alive():  # Ctrl-C can leave one listed that has not begun.
            thread.join()
    assert len(calls) < 10**5
    assert not any(calls)
    assert len(emulated_gpu.driver.buffers) == before
