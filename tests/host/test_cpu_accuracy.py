"""The CPU back end has at most twice the error of PyTorch in the same type."""

import numpy as np
import pytest

from cudaops_cli import execute, reference
from tests.kernels.harness import DTYPES, case

torch = pytest.importorskip("torch")
F = torch.nn.functional


def attention(q, k, v):
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


def gradients(function):
    def backward(*tensors):
        *leaves, dy = tensors
        return torch.autograd.grad(function(*(x.requires_grad_() for x in leaves)), leaves, dy)

    return backward


ATTENTION_KINDS = "uniform positive low-scores very-low-scores tiny huge unbalanced outlier"
CONVOLUTION_KINDS = "uniform positive huge unbalanced outlier"
PEERS = {
    "flash-attn": (attention, "B=2,Nq=70,Nk=1100,d=32", ATTENTION_KINDS),
    "flash-attn-bwd": (gradients(attention), "B=2,Nq=70,Nk=600,d=32", ATTENTION_KINDS),
    "conv-fwd": (F.conv2d, "2,12,12,128,16,3", CONVOLUTION_KINDS),
    "conv-bwd": (gradients(F.conv2d), "2,30,30,8,16,3", CONVOLUTION_KINDS),
    "maxpool": (lambda x: F.max_pool2d(x, 2), "2,70,70", "negative"),
    "maxpool-bwd": (gradients(lambda x: F.max_pool2d(x, 2)), "2,70,70", "uniform ties"),
    "gelu-bwd": (gradients(lambda x: F.gelu(x, approximate="tanh")), "2,9,200", "normal tiny"),
    "softmax": (lambda x: x.softmax(-1), "2,3,5000", "uniform large"),
}


def errors(got, exact, batched):
    gaps = np.asarray(got, np.float64) - exact
    return np.linalg.norm(gaps.reshape(len(gaps) if batched else 1, -1), axis=1)


@pytest.mark.parametrize(
    ("op", "dtype", "kind"),
    [
        (op, dtype, kind)
        for op, (_, _, kinds) in PEERS.items()
        for dtype in DTYPES
        for kind in kinds.split()[: None if dtype == "float32" else 2]
    ],
)
def test_accuracy_rule(op, dtype, kind):
    peer, shape, _ = PEERS[op]
    call, inputs = case(op, shape, dtype, kind=kind)
    exact, got = reference.compute(call, inputs), execute.run(call, inputs, "cpu").outputs
    theirs = peer(*(torch.tensor(np.float32(x)).to(getattr(torch, dtype)) for x in inputs.values()))
    for name, plain in zip(got, theirs if isinstance(theirs, tuple) else [theirs], strict=False):
        batched = call.op.tensor(name).batched
        floor = 1e-6 * errors(0, exact[name], batched)
        allowed = np.maximum(2 * errors(plain.double().numpy(), exact[name], batched), floor)
        assert got[name].dtype.name == dtype
        assert (errors(got[name], exact[name], batched) <= allowed).all(), name
