"""Normalizations and distances in elementary ops, with the signatures of torch's own.

Like the other elementary forms, each returns NotImplemented for arguments that it does not cover.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ftcheck._util.state import is_under_autocast

Dims = int | Sequence[int] | None


def _standardize(x: Tensor, dims: Sequence[int], eps: float) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    centred = x - x.mean(tuple(dims), keepdim=True)
    return centred * (centred.square().mean(tuple(dims), keepdim=True) + eps).rsqrt()


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _per_channel(x: Tensor) -> tuple[int, ...]:
    return x.shape[1], *(1,) * (x.dim() - 2)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    shape = tuple(normalized_shape)
    if not shape or input.shape[-len(shape) :] != shape:
        return NotImplemented
    result = _affine(_standardize(input, range(-len(shape), 0), eps), weight, bias, shape)
    # Autocast runs this op in float32 everywhere but on the CPU.
    return result if not input.is_cpu and is_under_autocast(input) else result.to(input.dtype)


def functional_layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    """Arguments are bound by the signature, and that of `F.layer_norm` is one shorter."""
    return layer_norm(input, normalized_shape, weight, bias, eps)


def _with_running_statistics(fused: Any, dims_of: Any) -> Any:
    def normalize(
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
        cudnn_enabled: bool,
    ) -> Any:
        if training:
            if running_mean is not None or running_var is not None:
                fused(input.detach(), None, None, running_mean, running_var, True, momentum, eps, cudnn_enabled)
            result = _standardize(input, dims_of(input), eps)
        elif running_mean is not None and running_var is not None:
            result = _affine(input, None, -running_mean, _per_channel(input))
            result = _affine(result, (running_var + eps).rsqrt(), None, _per_channel(input))
        else:
            return NotImplemented
        return _affine(result, weight, bias, _per_channel(input)).to(input.dtype)

    return normalize


batch_norm = _with_running_statistics(torch.batch_norm, lambda x: [0, *range(2, x.dim())])
instance_norm = _with_running_statistics(torch.instance_norm, lambda x: range(2, x.dim()))


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    others = [each for each in range(v.dim()) if dim == -1 or each != dim % v.dim()]
    return v * (g / (v.square().sum(others, keepdim=True) if others else v.square()).sqrt())


def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Any:
    x = x if dtype is None else x.to(dtype)
    dims = tuple(range(x.dim())) if dim is None else (dim,) if isinstance(dim, int) else tuple(dim)
    if x.is_complex() or not dims or ord <= 0:
        return NotImplemented
    if ord == math.inf:
        return x.abs().amax(dims, keepdim)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    total = (wide.square() if ord == 2 else wide.abs().pow(ord)).sum(dims, keepdim)
    zero = total == 0  # the root has no derivative there, and torch takes it as 0
    return total.masked_fill(zero, 1).pow(1 / ord).masked_fill(zero, 0).to(x.dtype)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Any:
    def unit(x: Tensor) -> Tensor:
        length = vector_norm(x, 2, dim, keepdim=True)
        return x / (length + (length.clamp_min(eps) - length).detach())  # type: ignore[no-any-return]

    left, right = torch.broadcast_tensors(x1, x2)
    return (unit(left) * unit(right)).sum(dim) if left.dim() else NotImplemented


def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2, eps: float = 1e-6, keepdim: bool = False) -> Any:
    return vector_norm(x1 - x2 + eps, p, -1, keepdim)


def cdist(
    x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "use_mm_for_euclid_dist_if_necessary"
) -> Any:
    is_large = max(x1.shape[-2], x2.shape[-2]) > 25
    if p == 2 and (
        compute_mode == "use_mm_for_euclid_dist" or (is_large and compute_mode.endswith("necessary"))
    ):
        squares = x1.square().sum(-1)[..., None] + x2.square().sum(-1)[..., None, :] - 2 * x1 @ x2.mT
        return squares.masked_fill(squares <= 0, 1).sqrt().masked_fill(squares <= 0, 0)
    return vector_norm(x1[..., :, None, :] - x2[..., None, :, :], p, -1)


def pdist(input: Tensor, p: float = 2) -> Any:
    first, second = torch.triu_indices(len(input), len(input), 1, device=input.device)
    return vector_norm(input[first] - input[second], p, -1)
