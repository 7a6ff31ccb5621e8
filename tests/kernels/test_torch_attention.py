"""The swap for PyTorch's scaled_dot_product_attention: on the host and on a GPU."""

import pytest

from cudaops_cli import InputError

torch = pytest.importorskip("torch")
ours = pytest.importorskip("cudaops_cli.torch").scaled_dot_product_attention
theirs = torch.nn.functional.scaled_dot_product_attention


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu_only)])
def place(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch built for CUDA")
    torch.manual_seed(0)
    return request.param


def with_gradients(attention, inputs, *arguments, **options):
    leaves = [x.detach().requires_grad_() for x in inputs]
    o = attention(*leaves, *arguments, **options)
    upstream = torch.linspace(-1, 2, o.numel(), device=o.device).view(o.shape).sin()
    return o, *torch.autograd.grad(o, leaves, upstream.to(o.dtype))


@pytest.mark.parametrize(
    ("q", "kv", "mask", "options"),
    [
        ((2, 3), (2, 3), None, {"is_causal": True, "scale": 0.4}),
        ((2, 3), (2, 3), (2, 1, 1, 11), {}),
        ((2, 4), (2, 2), None, {"enable_gqa": True}),
        ((), (), (9, 11), {}),
        ((3,), (3,), (3, 9, 11), {}),
        ((2, 3), (1, 1), None, {}),
        ((1,), (2, 3), None, {}),
        ((2, 2, 3), (2, 2, 3), (2, 1, 1, 9, 11), {}),
        ((0, 3), (0, 3), None, {}),
    ],
)
def test_values_and_gradients_are_pytorchs(place, q, kv, mask, options):
    inputs = [torch.randn(x, device=place) for x in ((*q, 9, 16), (*kv, 11, 16), (*kv, 11, 8))]
    mask = mask and torch.rand(mask, device=place) < 0.8
    exact = with_gradients(
        theirs, [x.cpu().double() for x in inputs], None if mask is None else mask.cpu(), **options
    )
    for got, want in zip(with_gradients(ours, inputs, mask, **options), exact, strict=True):
        torch.testing.assert_close(got, want.float().to(place), rtol=1e-5, atol=1e-5)


def test_window_and_soft_cap_reach_both_passes(place):
    def plain(q, k, v):
        scores = 2 * torch.tanh(q @ k.mT / 4 / 2)
        seen = torch.ones_like(scores, dtype=torch.bool).tril(2).triu(-1)
        return scores.masked_fill(~seen, -torch.inf).softmax(-1) @ v

    inputs = [torch.randn(1, 2, rows, 16, device=place) for rows in (9, 11, 11)]
    got = with_gradients(ours, inputs, window=(3, 0), causal_align="bottom-right", softcap=2)
    torch.testing.assert_close(got, with_gradients(plain, inputs), rtol=1e-5, atol=1e-5)


def test_autocast_chooses_the_type(place):
    inputs = [torch.randn(1, 2, 9, 16, device=place) for _ in "qkv"]
    with torch.autocast(place, torch.bfloat16):
        got, want = (with_gradients(attention, inputs) for attention in (ours, theirs))
    assert got[0].dtype == torch.bfloat16
    torch.testing.assert_close(got, want, rtol=3e-2, atol=3e-2)


def test_refusals():
    x = torch.randn(1, 4, 5, 8)
    with pytest.raises(InputError, match="dropout"):
        ours(x, x, x, dropout_p=0.1)
    with pytest.raises(InputError, match="no gradient for attn_mask"):
        ours(x, x, x, torch.zeros(5, 5, requires_grad=True))
    with pytest.raises(InputError, match="float64"):
        ours(x, x.double(), x)
    with pytest.raises(InputError, match=r"\[1, 4, 5, 8\], \[1, 2, 5, 8\]"):
        ours(x, x[:, :2], x[:, :2])


class Block(torch.nn.Module):
    def __init__(self, attention, width, heads):
        super().__init__()
        nn, self.attention, self.heads = torch.nn, attention, heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.feed = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU())

    def forward(self, x):
        q, k, v = self.project(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(self.attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.feed(x)


def training_losses(attention, place, dtype):
    """A small transformer learns to repeat the token three places back, which takes attention."""
    torch.manual_seed(1)
    tokens, length, width = 16, 12, 64
    embed, places = torch.nn.Embedding(tokens, width), torch.nn.Embedding(length, width)
    body = torch.nn.Sequential(
        *(Block(attention, width, 2) for _ in range(2)), torch.nn.Linear(width, tokens)
    )
    optimizer = torch.optim.Adam(
        torch.nn.ModuleList([embed, places, body]).to(place).parameters(), 5e-3
    )
    losses = []
    for text in torch.randint(tokens, (40, 32, length)).to(place):
        with torch.autocast(place, torch.bfloat16, enabled=dtype == "bfloat16"):
            logits = body(embed(text) + places.weight)
        loss = torch.nn.functional.cross_entropy(logits[:, 3:].float().mT, text[:, :-3])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 5e-2)])
def test_training_gives_pytorchs_losses(place, dtype, tolerance):
    got, want = (training_losses(attention, place, dtype) for attention in (ours, theirs))
    assert want[-1] < want[0] / 10
    assert got == pytest.approx(want, abs=tolerance)
