"""Every plan of every operation on a few small, ragged shapes.

scripts/gpu_check.py runs `test_every_plan` under compute-sanitizer, so between them the shapes must
reach every kernel.
"""

import pytest

from cudaops_cli import kernels
from cudaops_cli.jit.compiler import SOURCES
from tests.kernels.harness import H100, case, check, check_every_plan

DTYPES = ("float32", "bfloat16")
ATTENTION = [
    ("B=1,H=2,Hkv=1,N=200,d=64", {"causal": True}),
    ("B=2,H=1,N=150,d=7", {"extras": ["bool-mask", "kv-lengths"], "dropout": 0.1}),
]
CONVOLUTION = [
    ("2,12,12,64,64,3", {"padding": 1}),
    ("1,9,11,3,5,3", {"stride": 2}),
    ("50,4,4,72,136,1", {}),
]
POOLING = [
    ("3,13,18", {"size": 3, "stride": 2, "padding": 1}),
    ("2,8,7,9", {"size": 3, "stride": 2, "padding": 1, "nhwc": True}),
]
SHAPES = {
    "flash-attn": [*ATTENTION, ("B=1,Nq=3,Nk=1100,d=64", {}), ("B=1,Nq=150,Nk=77,d=64", {})],
    "flash-attn-bwd": [
        *ATTENTION,
        ("B=1,Nq=300,Nk=270,d=64", {}),
        ("B=2,Nq=200,Nk=136,d=32", {}),
        ("B=2,Nq=100,Nk=77,d=64", {}),
        ("B=2,H=1,Nq=70,Nk=136,d=8", {"extras": ["key-bias"], "return_dmask": True}),
    ],
    "conv-fwd": CONVOLUTION,
    "conv-bwd": CONVOLUTION,
    "matmul": [("2,37,50,21", {}), ("1,64,4100,64", {})],
    "maxpool": POOLING,
    "maxpool-bwd": POOLING,
    "gelu-bwd": [("3,7,101", {})],
    "softmax": [
        *((f"1,3,{n}", {}) for n in (33, 2051, 20001)),
        *((f"2,{n},36", {"axis": 1}) for n in (37, 1100)),
    ],
    "lse": [("3,101,2", {})],
}
# These are planned for two multiprocessors, so that a block takes several work tiles on any card.
CROWDED = {"flash-attn": "B=7,Nq=100,Nk=140,d=24", "flash-attn-bwd": "B=5,N=70,d=24"}
SHAPES |= {op: [*SHAPES[op], (shape, {})] for op, shape in CROWDED.items()}
CASES = [(op, shape, options) for op, shapes in SHAPES.items() for shape, options in shapes]
each_case = pytest.mark.parametrize(
    ("op", "shape", "options"), CASES, ids=[f"{op}:{shape}" for op, shape, _ in CASES]
)


@each_case
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_plan(gpu, monkeypatch, op, shape, options, dtype):
    if shape == CROWDED.get(op):
        monkeypatch.setattr(gpu, "traits", gpu.traits._replace(multiprocessors=2))
    check_every_plan(gpu, case(op, shape, dtype, **options))


@each_case
def test_card_without_hopper_instructions(old_gpu, op, shape, options):
    assert check(old_gpu, case(op, shape, **options)).ran in ("mma", "portable")


def test_the_shapes_reach_every_kernel():
    reached = {
        SOURCES / launch.kernel.source
        for op, shape, options in CASES
        for dtype in DTYPES
        for plan in kernels.plans(case(op, shape, dtype, **options).call.problem, H100)
        for launch in plan.launches
    }
    tools = {*SOURCES.glob("judge/*.cu"), *SOURCES.glob("copy/*.cu")}  # They serve no operation.
    assert reached == set(SOURCES.rglob("*.cu")) - tools
