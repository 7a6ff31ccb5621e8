"""The real driver code, `doctor` and the fallback notice, on a stub of NVIDIA's library."""

import json
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from cudaops_cli.errors import MachineError
from cudaops_cli.jit import toolkit
from cudaops_cli.jobs import doctor
from cudaops_cli.runtime import machine as machines

HERE = Path(__file__).parent

PROGRAM = """
import json, threading
import numpy as np
from cudaops_cli.errors import MachineError
from cudaops_cli.runtime import device
from cudaops_cli.plan import *
from cudaops_cli.runtime.program import Program

def program(threads=128, **attributes):
    tiles = TensorMap(Pointer("x", 16), 2, (64, 8), (256,), (32, 4), swizzle=64)
    arguments = {"tiles": tiles, "y": Pointer("y", 4), "count": -7}
    kernel = Kernel.of("common/numeric.cuh", "probe")
    launch = Launch(kernel, (32, 2), threads, arguments, 1000, **attributes)
    return Program(driver, Plan("hopper", "", (launch,)))

def report(action):
    try:
        print(json.dumps({"result": action()}), flush=True)
    except MachineError as error:
        print(json.dumps({"error": str(error)}), flush=True)

driver = device.get(0).driver
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    pytest.importorskip("cuda.bindings")
    folder = tmp_path_factory.mktemp("driver")
    flags = ["-std=c++20", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(
        ["g++", *flags, "-o", folder / "libcuda.so.1", HERE / "stub_driver.cpp"], check=True
    )
    shutil.copy(HERE / "stub_pycuda.py", folder / "pycuda.py")
    return folder


@pytest.fixture
def machine(library, tmp_path):
    """The environment of a machine that has all it needs."""
    try:
        toolkit.find()
    except MachineError as error:
        pytest.skip(str(error))
    path = [library, HERE.parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        "LD_LIBRARY_PATH": str(library),
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "CUDAOPS_CACHE_DIR": str(tmp_path / "cache"),
        "STUB_LOG": str(tmp_path / "log"),
        "STUB_VERSION": "99000",
        "CUDAOPS_COMPILER": "",
    }


def events(machine, script):
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM + script], env=os.environ | machine, capture_output=True
    )
    assert (done.returncode, done.stderr.decode()) == (0, "")
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_a_launch_reaches_the_driver_whole_from_any_thread(machine):
    shared_limit, *_, large_cluster, first, second = events(
        machine,
        """
wide = program(cluster=16, dependent=True)
wide.start({"x": 0x1000, "y": 0x2000}, 0)
thread = threading.Thread(target=wide.start, args=({"x": 0x3000, "y": 0x4000}, 77))
thread.start()
thread.join()
""",
    )
    assert shared_limit == {"attribute": [8, 232448 - 1024]}
    assert large_cluster == {"attribute": [14, 1]}
    for launch, x, y, stream in (first, 0x1000, 0x2000, 0), (second, 0x3000, 0x4000, 77):
        block = bytes.fromhex(launch.pop("block"))
        assert struct.unpack_from("<10Q", block) == (x + 16, 1, 64, 8, 256, 32, 4, 1, 1, 2)
        assert struct.unpack("<Qi", block[128:]) == (y + 4, -7)
        sizes = {"grid": [32, 2, 1], "threads": 128, "shared": 1000, "stream": stream}
        assert launch == {"kernel": "probe", **sizes, "attributes": [[4, 16], [6, 1]]}


def test_dependent_launch_is_left_out_before_sm_90(machine):
    script = 'program(dependent=True).start({"x": 0, "y": 0}, 0)'
    assert events(machine | {"STUB_CAPABILITY": "80"}, script)[-1]["attributes"] == []
    assert Path(machine["STUB_LOG"]).read_text().startswith("sm_80 ")


def test_copies_and_failures(machine):
    *_, memory, launch, copied = (
        x
        for x in events(
            machine,
            """
def round_trip():
    stream, pinned, address = driver.create_stream(), driver.allocate_pinned(8), driver.allocate(8)
    pinned[:] = range(8)
    driver.upload(address, pinned[2:6], stream)
    driver.download(back := np.empty(4, np.uint8), address, stream)
    driver.synchronize(stream)
    driver.free(address)
    return back.tolist()

too_wide = program(threads=2048)
report(lambda: driver.allocate(2**40))
report(lambda: too_wide.start({"x": 0, "y": 0}, 0))
report(round_trip)
""",
        )
    )
    assert "CUDA_ERROR_OUT_OF_MEMORY" in memory["error"]
    assert "the launch of probe" in launch["error"]
    assert copied == {"result": [2, 3, 4, 5]}


def hide(module):
    return f"import sys; sys.modules[{module!r}] = None"


def without_driver(card):
    return (
        "from cudaops_cli.runtime import startup; startup.DRIVER_LIBRARY = 'libabsent.so'\n"
        f"from cudaops_cli.runtime import machine; machine.has_card = lambda: {card}"
    )


NO_NVCC = "from cudaops_cli.jit import toolkit; toolkit._candidates = list"
NO_NVRTC = hide("cuda.bindings.nvrtc")
NO_COMPILER = f"{hide('pycuda')}\n{NO_NVRTC}"
PYCUDA = {"CUDAOPS_COMPILER": "pycuda"}

FAULTS = {
    "no driver": ("driver", without_driver(card=True), {}, "no NVIDIA driver", "ubuntu-drivers"),
    "old driver": ("driver", "", {"STUB_VERSION": "12020"}, "runs CUDA 12.2", "ubuntu-drivers"),
    "hidden card": ("GPU", "", {"STUB_GPUS": "0"}, "no GPU is visible", "unset CUDA_VISIBLE"),
    "no bindings": ("cuda-bindings", hide("cuda.bindings.driver"), {}, "not installed", "pip "),
    "no compiler": ("compiler", NO_COMPILER, {}, "NVRTC is not installed", "[nvrtc,cudart]"),
    "no pycuda": ("compiler", hide("pycuda"), PYCUDA, "pycuda is not installed", "conda-forge"),
    "no nvcc": ("compiler", NO_NVCC, PYCUDA, "nvcc is not on PATH", "pip install 'cuda-toolkit"),
    "Volta": ("compiler", NO_COMPILER, {"STUB_CAPABILITY": "70"}, "not installed", "nvrtc-cu12"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_doctor_and_the_fallback_name_the_cause_and_its_fix(machine, cli, spawn, fault):
    name, prelude, settings, cause, fix = FAULTS[fault]
    how = {"prelude": prelude, "env": machine | settings}
    report = spawn("doctor --json --backend cuda", code=3, **how).json()
    (finding,) = (x for x in report["checks"] if x["needed"] and not x["ok"] and x["name"] == name)
    assert report["backend"] == "cpu"
    assert cause in finding["detail"]
    assert fix in finding["fix"]

    cli("gen softmax in --shape 1,2,3")
    run = spawn("softmax in out --json", **how)
    assert run.json()["backend"] == "cpu"
    assert run.err == f"cudaops: running on the CPU: {finding['detail']}; fix: {finding['fix']}\n"


@pytest.mark.parametrize(
    ("prelude", "settings", "reason"),
    [
        (without_driver(card=False), {}, "this machine has no NVIDIA GPU"),
        ("", {"STUB_CAPABILITY": "61"}, "capability 6.1, and the kernels need 7.0 or later"),
    ],
)
def test_nothing_is_to_be_installed_where_it_would_not_help(
    machine, cli, spawn, prelude, settings, reason
):
    how = {"prelude": prelude, "env": machine | settings}
    assert reason in spawn("doctor --backend cuda", code=3, **how).out.decode()
    cli("gen softmax in --shape 1,2,3")
    assert spawn("softmax in out", **how).err.endswith(
        f"{reason}; fix: choose the CPU with --backend cpu\n"
    )


def test_a_card_is_known_by_its_vendor(tmp_path, monkeypatch):
    monkeypatch.setattr(machines, "PCI_DEVICES", tmp_path)
    for slot, vendor, found in ("00", "0x8086", False), ("01", "0x10de", True):
        (tmp_path / slot).mkdir()
        (tmp_path / slot / "vendor").write_text(f"{vendor}\n")
        assert machines.has_card() == found


@pytest.mark.parametrize(("prelude", "used"), [("", "pycuda"), (NO_NVCC, "nvrtc")])
def test_doctor_says_which_compiler_will_be_used(machine, spawn, prelude, used):
    silent = machine | {"STUB_SILENT": "1"}
    checks = spawn("doctor --json", prelude=prelude, env=silent).json()["checks"]
    (finding,) = (x for x in checks if x["name"] == "compiler")
    assert finding["detail"].startswith(f"{used}: ")


def test_a_cached_kernel_needs_no_compiler(machine, cli, spawn):
    cli("gen softmax in --shape 1,2,3")
    for prelude in "", NO_COMPILER:
        run = spawn("softmax in out --json", prelude=prelude, env=machine | {"STUB_SILENT": "1"})
        assert (run.json()["backend"], run.err) == ("cuda", "")


LATE_IMPORTS = """
import os, sys
from cudaops_cli.runtime import device
get, leave, before = device.get, os._exit, set()

def watched_get(place):
    gpu = get(place)
    before.update(before or sys.modules)
    return gpu

def watched_exit(code):
    print(*(name for name in sys.modules.keys() - before if hasattr(sys.modules[name], "__file__")))
    sys.stdout.flush()
    leave(code)

device.get, os._exit = watched_get, watched_exit
"""


@pytest.mark.parametrize("op", ["flash-attn", "softmax"])
def test_a_cached_run_imports_nothing_once_the_context_is_ready(machine, cli, spawn, op):
    cli(f"gen {op} in --shape 2,128,32")
    how = {"prelude": LATE_IMPORTS, "env": machine | {"STUB_SILENT": "1"}}
    first, cached = (spawn(f"{op} in out --backend cuda", **how).out.split() for _ in range(2))
    assert b"cudaops_cli.jit.source_module" in first
    assert cached == []


LATE_LOOKUPS = """
from cudaops_cli.jit import cache
from cudaops_cli.runtime import device
get, read, opened = device.get, cache.read, []
device.get = lambda place: opened.append(place) or get(place)
cache.read = lambda name: print("late" if opened else "early", flush=True) or read(name)
"""


@pytest.mark.parametrize("suffix", ["bin", "safetensors"])
def test_kernels_are_read_before_the_context_is_awaited(machine, cli, spawn, suffix):
    cli(f"gen flash-attn in.{suffix} --shape 131,128,32")
    how = {"prelude": LATE_LOOKUPS, "env": machine | {"STUB_SILENT": "1"}}
    _, cached = (spawn(f"flash-attn in.{suffix} out.{suffix} --backend cuda", **how) for _ in "12")
    assert set(cached.out.split()) == {b"early"}


def test_a_forked_child_uses_the_cpu(machine):
    parent, child = events(
        machine | {"STUB_SILENT": "1"},
        """
import os, warnings
from cudaops_cli import execute, ops
call = ops.sizes.from_shape(ops.find("softmax"), "1,1,2", {})
run = lambda: execute.run(call, {"x": np.zeros((1, 1, 2), np.float32)})[1:]
report(run)
with warnings.catch_warnings(action="ignore"):
    if os.fork() == 0:
        report(run)
        os._exit(0)
os.wait()
""",
    )
    assert parent["result"][0] == "cuda"
    assert child["result"][0] == "cpu"
    assert "forked child" in child["result"][2]


def test_a_device_that_is_not_there(machine, cli, spawn):
    cli("gen softmax in --shape 1,2,3")
    run = spawn(
        "softmax in out --backend cuda --device 2", code=3, env=machine | {"STUB_GPUS": "2"}
    )
    assert "there is no GPU 2; fix: choose a device from 0 to 1" in run.err


def test_doctor_runs_a_kernel_where_all_is_there(gpu, cli, monkeypatch):
    monkeypatch.setattr(doctor, "_needs", lambda index: iter(()))
    out = cli("doctor --backend cuda").out
    assert "a softmax on the GPU is right" in out
    assert out.endswith("Operations will run on the GPU.\n")
