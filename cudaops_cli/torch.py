"""PyTorch's scaled_dot_product_attention on these kernels, with its gradients.

    from cudaops_cli.torch import scaled_dot_product_attention

This module needs PyTorch; the rest of the package does not.
"""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from cudaops_cli import InputError, flash_attn, flash_attn_bwd

__all__ = ["scaled_dot_product_attention"]

_TYPES = (torch.float32, torch.float16, torch.bfloat16)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    causal_align: Literal["top-left", "bottom-right"] = "top-left",
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
) -> Tensor:
    """As in torch.nn.functional, with the last three options as in `cudaops_cli.flash_attn`.

    Dropout, float64, a gradient for the mask and second derivatives are refused.
    """
    if dropout_p:
        raise InputError(f"attention with dropout is not supported; dropout_p is {dropout_p}")
    if attn_mask is not None and attn_mask.requires_grad and torch.is_grad_enabled():
        raise InputError("there is no gradient for attn_mask; detach it")
    inputs = [_checked(name, x) for name, x in zip("qkv", (query, key, value), strict=True)]
    shapes = [x.shape for x in inputs]
    try:
        leading, folded, mask = _fold(inputs, attn_mask, enable_gqa)
    except RuntimeError as error:
        found = ", ".join(str(list(shape)) for shape in shapes)
        raise InputError(f"query, key and value are {found}: {error}") from error
    if not all(x.numel() for x in folded):
        # Nothing to attend to, or nobody to attend: zeros, which still depend on the inputs.
        zero = sum(x[..., :0].sum() for x in folded)
        return query.new_zeros(*leading, shapes[0][-2], shapes[2][-1], dtype=inputs[0].dtype).add_(
            zero
        )
    options = {
        "scale": scale,
        "causal": is_causal,
        "causal_align": causal_align,
        "window": window,
        "softcap": softcap,
    }
    o = _Attention.apply(*folded, mask, options)
    return o if len(leading) == 2 else o.view(*leading, *o.shape[-2:])


def _checked(name: str, x: Tensor) -> Tensor:
    """An input in the type that autocast asks for, if it is on."""
    if x.dtype not in _TYPES or x.ndim < 2:
        raise InputError(
            f"{name} must be float32, float16 or bfloat16, with at least 2 axes; "
            f"it is {x.dtype} {list(x.shape)}"
        )
    place = x.device.type
    return x.to(torch.get_autocast_dtype(place)) if torch.is_autocast_enabled(place) else x


def _fold(
    inputs: list[Tensor], mask: Tensor | None, grouped: bool
) -> tuple[tuple[int, ...], list[Tensor], Tensor | None]:
    """Broadcast the axes in front of the rows, and make them two: batch and head.

    Also returns those axes as the result has them.
    """
    q, k, v = inputs
    if q.ndim == 4 and q.shape[:2] == k.shape[:2] == v.shape[:2] and k.ndim == v.ndim == 4:
        return q.shape[:2], inputs, mask
    rank = max(x.ndim for x in inputs) - 2
    q, k, v = (x.view((1,) * (max(rank, 1) + 2 - x.ndim) + x.shape) for x in inputs)
    batch = torch.broadcast_shapes(*(x.shape[:-3] for x in (q, k, v)))
    (kv_heads,) = torch.broadcast_shapes(k.shape[-3:-2], v.shape[-3:-2])
    heads = q.shape[-3] if grouped else torch.broadcast_shapes(q.shape[-3:-2], (kv_heads,))[0]

    def folded(x: Tensor, *last: int) -> Tensor:
        return x.expand(*batch, *last).reshape(math.prod(batch), *last)

    if mask is not None and len(batch) > 1:
        mask = folded(mask, *(1, 1, 1, *mask.shape)[-3:])
    inputs = [folded(x, n, *x.shape[-2:]) for x, n in ((q, heads), (k, kv_heads), (v, kv_heads))]
    return (*batch, heads)[:rank], inputs, mask


class _Attention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any]
    ) -> Tensor:
        context.options = options = options | {"backend": "auto" if q.is_cuda else "cpu"}
        o, lse = flash_attn(q, k, v, mask=mask, return_lse=True, **options)
        o, lse = _tensor(o, q.dtype), _tensor(lse, torch.float32)
        context.save_for_backward(q, k, v, mask, o, lse)
        return o

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, do: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, mask, o, lse = context.saved_tensors
        gradients = flash_attn_bwd(q, k, v, do, o, lse, mask=mask, **context.options)
        return *(_tensor(x, q.dtype) for x in gradients), None, None


def _tensor(result: Any, dtype: torch.dtype) -> Tensor:
    """A result as a tensor. On the host it is NumPy's, whose bfloat16 PyTorch does not know."""
    if isinstance(result, Tensor):
        return result
    return torch.from_numpy(result.view(f"i{result.itemsize}")).view(dtype)
