"""Both compilers build every kernel for each architecture that it serves, to fit its launches.

The plans of the problems below hold hundreds of combinations of macros, and a compile takes
seconds. So an ordinary run has NVRTC build each file once for each card. `--long-tail` gives it a
wider sample, and nvcc, the slower, one build of each file. `--every-kernel` gives both all of them.
"""

import re
import subprocess
import tempfile
from collections import defaultdict
from functools import cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from cudaops_cli import kernels, ops
from cudaops_cli.jit import compiler, nvrtc, toolkit
from cudaops_cli.jit.cache import key
from cudaops_cli.jit.contract import unit_of
from cudaops_cli.jit.target import Target
from cudaops_cli.kernels import copy
from cudaops_cli.kernels.judge import attention_moments
from cudaops_cli.plan import Kernel, Traits, round_up
from tests.builds import built
from tests.kernels.harness import DTYPES, H100, call_of

OTHERS = (
    Traits("T4", (7, 5), 40, 64 * 1024),
    Traits("A100", (8, 0), 108, 163 * 1024),
    Traits("A10", (8, 6), 72, 99 * 1024),
    Traits("L4", (8, 9), 58, 99 * 1024),
    Traits("B200", (10, 0), 148, 227 * 1024),
    Traits("GeForce RTX 5090", (12, 0), 170, 99 * 1024),
)
BLOCK_REGISTERS = 65536

ATTENTION = [
    *((f"B=4,H=32,N={n},d={d}", {}) for n in (128, 1024, 8192) for d in (32, 64, 128, 256)),
    *((f"B=4,H=8,N=4096,d={d}", {"causal": True}) for d in (64, 128)),
    *((f"B=4,H=8,N=1024,d={d}", {"softcap": 30}) for d in (64, 128)),
    ("B=4,H=8,N=128,d=64", {"softcap": 30}),
    *((f"B=4,H=32,Hkv=8,Nq=1,Nk=32768,d={d}", {}) for d in (64, 128)),
    ("2,100,3", {}),
    ("B=4,H=8,N=1024,d=192,dv=128", {}),
    ("B=4,H=8,N=1024,d=64", {"extras": ["bool-mask", "kv-lengths"], "dropout": 0.1}),
    ("B=64,H=8,N=49,d=32", {"extras": ["mask"]}),
]
CONVOLUTION = [
    ("64,224,224,3,64,7", {"stride": 2, "padding": 3}),
    ("64,56,56,64,64,3", {"padding": 1}),
    ("64,56,56,64,256,1", {}),
    ("64,56,56,128,128,3", {"stride": 2, "padding": 1}),
    ("64,28,28,512,1024,1", {"stride": 2}),
    ("64,14,14,1024,256,1", {}),
    ("64,7,7,512,512,3", {"padding": 1}),
    ("64,7,7,512,2048,1", {}),
    ("8,33,33,32,32,3", {"groups": 32}),
    ("64,14,14,256,256,3", {"padding": 1, "nhwc": True}),
    ("64,28,28,256,256,3", {"padding": 1, "groups": 32, "nhwc": True}),
]
POOLING = [
    ("8192,112,112", {}),
    ("8192,112,112", {"size": 3, "stride": 2, "padding": 1}),
    ("64,27,27", {"size": 3, "stride": 1}),
    ("64,64,64", {"size": 32}),
    ("64,64,112,112", {"size": 3, "stride": 2, "padding": 1, "nhwc": True}),
]
WIDTHS = (3, 32, 1024, 8192, 50257, 262144, 2**21)
PROBLEMS = {
    "flash-attn": [
        *ATTENTION,
        ("B=8,H=32,N=2048,d=64", {"extras": ["bool-mask"], "dropout": 0.1}),
        ("B=8,H=32,N=2048,d=128", {"extras": ["mask"]}),
    ],
    "flash-attn-bwd": [
        *ATTENTION,
        ("B=4,H=8,N=1024,d=64", {"extras": ["key-bias"], "return_dmask": True}),
    ],
    "conv-fwd": CONVOLUTION,
    "conv-bwd": CONVOLUTION,
    "matmul": [(x, {}) for x in ("1,4096,768,3072", "1,768,4096,768", "1,1,4096,50257")],
    "maxpool": POOLING,
    "maxpool-bwd": POOLING,
    "gelu-bwd": [("8,1024,768", {"approximate": form}) for form in ("tanh", "none")],
    "softmax": [
        *((f"1,512,{width}", {}) for width in WIDTHS),
        *((f"8,{width},100", {"axis": 1}) for width in (10, 100000)),
    ],
    "lse": [("8,1024,2", {"base": base}) for base in ("2", "e")],
}
# Kernels that serve no operation, and so are in no problem's plans.
TOOLS = (
    *copy.plan((2, 3), (3, 1), (1, 2), 2).launches,
    *attention_moments.plan(call_of("flash-attn", "1,8,8").problem, None, (0, 0, 0), 0).launches,
)


class Unit(NamedTuple):
    """One compile."""

    card: Traits
    kernel: Kernel
    text: str

    @property
    def source(self):
        return self.kernel.source

    @property
    def defines(self):
        return self.kernel.defines

    def __str__(self):
        macros = ",".join(f"{name}={value}" for name, value in self.defines)
        return f"{compiler.architecture(self.card.capability)}-{self.source}-{macros}"


def plans_on(card):
    for op, problems in PROBLEMS.items():
        for shape, options in problems:
            for dtype in DTYPES:
                yield from kernels.plans(call_of(op, shape, dtype, **options).problem, card)


@cache
def launches():
    """The launches of all the plans, by the unit that holds their kernel."""
    found = defaultdict(list)
    for card in (H100, *OTHERS):
        for launch in chain(TOOLS, *(plan.launches for plan in plans_on(card))):
            found[Unit(card, *unit_of(launch))].append(launch)
    return found


@cache
def hopper_only():
    """The units of Hopper's own kernels. The others' tiles can differ from card to card."""
    tiled = re.compile("/(portable|depthwise|mma)/")
    portable = {x[1:] for x in launches() if x.card != H100 or tiled.search(x.source)}
    return {unit for unit in launches() if unit[1:] not in portable}


def sample(units):
    """Few units, among which each file meets each card, and each value of each of its macros.

    A spill can come of any combination, so all of Hopper's own units are in, but for float16's,
    which need the same registers as bfloat16's, and the GEMM's, which are too many.
    """

    def facts(unit):
        return {(unit.source, fact) for fact in (unit.card, *unit.defines)}

    chosen = [x for x in units if x in hopper_only() and "__half" not in dict(x.defines).values()]
    chosen = [x for x in chosen if not x.source.startswith("matmul/")]
    unmet = set().union(*map(facts, units)).difference(*map(facts, chosen))
    while unmet:
        chosen.append(max(units, key=lambda unit: len(facts(unit) & unmet)))
        unmet -= facts(chosen[-1])
    return chosen


def pytest_generate_tests(metafunc):
    if "unit" in metafunc.fixturenames:
        units = for_nvcc = list(launches())
        if not metafunc.config.getoption("every_kernel"):
            units = sample(units)
            for_nvcc = {unit.source: unit for unit in reversed(units)}.values()
            if not metafunc.config.getoption("long_tail"):
                units = {(unit.source, unit.card): unit for unit in reversed(units)}.values()
                for_nvcc = []
        pairs = [(unit, "nvrtc") for unit in units] + [(unit, "nvcc") for unit in for_nvcc]
        metafunc.parametrize(("unit", "tool"), pairs, ids=str)


def run_nvcc(text, flags, capability):
    """nvcc's messages and its PTX."""
    command = [toolkit.find(capability).nvcc, *flags, "--cubin", "--keep", "unit.cu"]
    command.append(f"-arch={compiler.architecture(capability)}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "unit.cu").write_text(text)
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stderr, next(Path(folder).glob("*.ptx")).read_text()


def compile_report(unit, tool="nvrtc"):
    """What ptxas says of the unit, and the head of each of its kernels in PTX."""
    capability = unit.card.capability
    found = toolkit.find(capability) if tool == "nvcc" else nvrtc.load(Target(capability))
    flags = [*compiler.FLAGS, "--ptxas-options=-v", f"-I{compiler.SOURCES}"]

    def make(path):
        if tool == "nvcc":
            log, ptx = run_nvcc(unit.text, flags, capability)
        else:
            _, ptx, log = found.compile(unit.text, flags, capability)
        path.write_text(log + "".join(re.findall(r"\.entry [^{]*", ptx)))

    name = key(compiler.digest(unit), capability, found.release)
    return built(f"{tool}-{name}.txt", make).read_text()


def allowed_spill(unit):
    """Attention's backward pass fills the registers, so that each option pushes a few words out."""
    macros = dict(unit.defines)
    if "backward" not in unit.source or "MASK" not in macros:
        return 0
    plain = macros["MASK"] == "void" and not (macros["DROPOUT"] or macros["RAGGED"])
    return 32 if plain and macros["HEAD_DIM"] <= 128 else 192


def test_compiles_and_fits_its_launches(unit, tool):
    report = compile_report(unit, tool)
    assert "warning" not in report
    if unit in hopper_only():
        assert int(re.search(r"(\d+) bytes stack frame", report)[1]) <= allowed_spill(unit), report
        assert "Potential Performance Loss" not in report  # Such as wgmma made to run in turn.
    for launch in launches()[unit]:
        name = launch.kernel.name
        usage = re.search(rf"entry function '{name}'.*?Used (\d+) registers([^\n]*)", report, re.S)
        assert usage, f"{unit.source} has no kernel {name}"
        static = re.search(r"(\d+) bytes smem", usage[2])
        assert round_up(int(usage[1]), 8) * round_up(launch.threads, 128) <= BLOCK_REGISTERS
        assert int(static[1] if static else 0) + launch.shared_bytes <= unit.card.shared_bytes
        bound = re.search(rf"\.entry {name}\([^)]*\)\s*\.maxntid (\d+)", report)
        assert not bound or launch.threads <= int(bound[1])


def test_every_operation_has_problems():
    assert PROBLEMS.keys() == ops.OPERATIONS.keys()


def test_every_source_is_reached_by_a_plan():
    sources = {str(x.relative_to(compiler.SOURCES)) for x in compiler.SOURCES.rglob("*.cu")}
    assert sources == {unit.source for unit in launches()}


def test_other_cards_get_no_hopper_plans():
    assert {plan.family for card in OTHERS for plan in plans_on(card)} == {"mma", "portable"}


def test_assembly_is_only_in_the_ptx_folder():
    others = (x for x in compiler.SOURCES.rglob("*.cu*") if x.parent.name != "ptx")
    assert [x for x in others if re.search(r"\b(__)?asm(__)?\b", x.read_text())] == []
