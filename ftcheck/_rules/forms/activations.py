"""Attention and activations in elementary ops, with the signatures of those in torch.nn.functional."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ftcheck._rules.forms.precision import wide, without_autocast
from ftcheck._rules.softmax import softmax
from ftcheck._torch import functorch
from ftcheck._torch.ops import DECOMPOSITIONS, aten
from ftcheck._util.state import is_under_autocast


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """torch's own math backend will not do: its forward derivative is NaN for a row that is all masked."""
    if query.is_nested:
        return NotImplemented
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    dtype = torch.get_autocast_dtype(query.device.type) if _is_cast(query) else query.dtype
    with without_autocast(query):  # the kernels' scores are float32, and would overflow half precision
        scale = max(query.shape[-1], 1) ** -0.5 if scale is None else scale
        scores = (wide(query.to(dtype)) * scale) @ wide(key.to(dtype)).mT
    mask = attn_mask
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.zeros((), dtype=scores.dtype, device=scores.device).where(mask, -math.inf)
    if is_causal:
        future = torch.full(scores.shape[-2:], -math.inf, dtype=scores.dtype, device=scores.device).triu(1)
        mask = future if mask is None else mask + future
    empty = None if attn_mask is None or mask is None else (mask == -math.inf).all(-1, keepdim=True)
    if mask is not None:
        scores = scores + (mask if empty is None else mask.masked_fill(empty, 0)).to(scores.dtype)
    result = F.dropout(softmax(scores, -1), dropout_p).to(dtype) @ value
    return result if empty is None else result.masked_fill(empty, 0)


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    """Off the CPU, the kernels' batching rules need the query and a mask both to have every batch dimension."""
    if attn_mask is not None and not query.is_cpu and functorch.batch_size() is not None:
        zero = sum(each.new_zeros((), dtype=torch.int8) for each in (query, key, value, attn_mask))
        query, attn_mask = (each + zero.to(each.dtype) for each in (query, attn_mask))  # type: ignore[union-attr]
        if query.dim() == 4 and attn_mask.dim() <= 4:
            attn_mask = attn_mask.expand(len(query), *(1, 1, 1, *attn_mask.shape)[-3:])
    return F.scaled_dot_product_attention(query, key, value, attn_mask, *args, **kwargs)


def _is_cast(x: Tensor) -> bool:
    return is_under_autocast(x) and x.dtype is not torch.float64


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    result = (F.relu6(wide(input) + 3) / 6).to(input.dtype)
    return input.copy_(result) if inplace else result


def glu(input: Tensor, dim: int = -1) -> Any:
    if input.dim() == 0:
        return NotImplemented
    return DECOMPOSITIONS[aten.glu.default](input, dim)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    x = wide(input.clone() if inplace else input)
    result = (x * F.softplus(x).tanh()).to(input.dtype)
    return input.copy_(result) if inplace else result


def tanh_gelu(input: Tensor, *, approximate: str) -> Tensor:
    return input / 2 * (1 + (math.sqrt(2 / math.pi) * (input + 0.044715 * input**3)).tanh())
