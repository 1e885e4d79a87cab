"""Attention and activations in elementary ops, with the signatures of those in torch.nn.functional."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ftcheck._rules.softmax import softmax
from ftcheck._torch.ops import DECOMPOSITIONS, aten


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
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    dtype, hidden = scores.dtype, None
    scores = scores.to(torch.promote_types(dtype, torch.float32))
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        hidden = ~attn_mask
    elif attn_mask is not None:
        hidden, scores = attn_mask == -math.inf, scores + attn_mask
    if is_causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        hidden = future if hidden is None else hidden | future
    if hidden is not None:
        scores = scores.masked_fill(hidden, torch.finfo(scores.dtype).min)
    result = F.dropout(softmax(scores, -1), dropout_p).to(dtype) @ value
    return result if hidden is None else result.masked_fill(hidden.all(-1, keepdim=True), 0)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    result = F.relu6(input + 3) / 6
    return input.copy_(result) if inplace else result


def glu(input: Tensor, dim: int = -1) -> Any:
    if input.dim() == 0:
        return NotImplemented
    return DECOMPOSITIONS[aten.glu.default](input, dim)
