"""Normalizations and distances in elementary ops, with the signatures of torch's own."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ftcheck._rules.forms.precision import wide
from ftcheck._torch.functorch import has_tangent, is_tracked
from ftcheck._util.state import is_under_autocast

Dims = int | Sequence[int] | None


def _standardize(x: Tensor, dims: Sequence[int], eps: float) -> Tensor:
    x = wide(x)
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


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Any:
    if input.dim() < 2 or num_groups < 1 or input.shape[1] % num_groups:
        return NotImplemented
    grouped = input.unflatten(1, (num_groups, input.shape[1] // num_groups))
    standardized = _standardize(grouped, range(2, grouped.dim()), eps).flatten(1, 2)
    result = _affine(standardized, weight, bias, _per_channel(input))
    return result if not input.is_cpu and is_under_autocast(input) else result.to(input.dtype)


def has_a_derivative(statistic: Tensor | None) -> bool:
    """The kernels would take it for a constant, or raise."""
    return statistic is not None and (is_tracked(statistic) or has_tangent(statistic))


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
            result = _affine(wide(input), None, -running_mean, _per_channel(input))
            result = _affine(result, (wide(running_var) + eps).rsqrt(), None, _per_channel(input))
        else:
            return NotImplemented
        return _affine(result, weight, bias, _per_channel(input)).to(input.dtype)

    return normalize


batch_norm = _with_running_statistics(torch.batch_norm, lambda x: [0, *range(2, x.dim())])
instance_norm = _with_running_statistics(torch.instance_norm, lambda x: range(2, x.dim()))


def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Any:
    norms = vector_norm(input, p, [other for other in range(input.dim()) if other != dim % input.dim()], True)
    if norms is NotImplemented:
        return norms
    return input * (maxnorm / (norms.where(norms > maxnorm, 1) + 1e-7)).where(norms > maxnorm, 1)


def with_statistics(kernel: Any, form: Any) -> Any:
    """For a `native_` norm, which also returns its statistics. Those are constants to torch."""

    def run(*args: Any) -> Any:
        _, *statistics = kernel(*(arg.detach() if isinstance(arg, Tensor) else arg for arg in args))
        result = form(*args)
        return result if result is NotImplemented else (result, *statistics)

    return run


def native_batch_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, *others: Any) -> Any:
    """Its overloads have running statistics, a training flag, or both. The kernel has updated the former."""
    *options, momentum, eps = others
    if len(options) == 3 and not options[2]:
        return batch_norm(input, weight, bias, *options, momentum, eps, False)
    return batch_norm(input, weight, bias, None, None, True, momentum, eps, False)


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    others = [other for other in range(v.dim()) if dim == -1 or other != dim % v.dim()]
    squares = wide(v).square()
    return (v * (g / (squares.sum(others, keepdim=True) if others else squares).sqrt())).to(v.dtype)


def _power(x: Tensor, exponent: float) -> Tensor:
    """Some derivative is infinite at zero. torch takes it as 0."""
    return x if exponent == 1 else x.masked_fill(x == 0, 1).pow(exponent).masked_fill(x == 0, 0)


def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Any:
    x = x if dtype is None else x.to(dtype)
    dims = tuple(range(x.dim())) if dim is None else (dim,) if isinstance(dim, int) else tuple(dim)
    if x.is_complex() or not dims or ord <= 0:
        return NotImplemented
    if ord == math.inf:
        return x.abs().amax(dims, keepdim)
    powers = wide(x).pow(ord) if ord % 2 == 0 else _power(wide(x).abs(), ord)
    return _power(powers.sum(dims, keepdim), 1 / ord).to(x.dtype)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Any:
    def unit(x: Tensor) -> Tensor:
        length = vector_norm(x, 2, dim, keepdim=True)
        return x / (length + (length.clamp_min(eps) - length).detach())  # type: ignore[no-any-return]

    left, right = torch.broadcast_tensors(x1, x2)
    return (unit(left) * unit(right)).sum(dim) if left.dim() else NotImplemented


def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2, eps: float = 1e-6, keepdim: bool = False) -> Any:
    return vector_norm(x1 - x2 + eps, p, -1, keepdim)


def _distance(difference: Tensor, p: float) -> Any:
    if p == 0:
        return difference.sign().abs().sum(-1)
    if p != math.inf or not difference.shape[-1]:
        return vector_norm(difference, min(p, 2) if p == math.inf else p, -1)
    sizes = difference.abs()
    largest = sizes.detach().amax(-1, keepdim=True)
    # The kernels give the whole gradient to each element of a tie.
    return largest.squeeze(-1) + (sizes - sizes.detach()).where(sizes == largest, 0).sum(-1)


def cdist(
    x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "use_mm_for_euclid_dist_if_necessary"
) -> Any:
    is_large = max(x1.shape[-2], x2.shape[-2]) > 25
    if p == 2 and (
        compute_mode == "use_mm_for_euclid_dist" or (is_large and compute_mode.endswith("necessary"))
    ):
        squares = x1.square().sum(-1)[..., None] + x2.square().sum(-1)[..., None, :] - 2 * x1 @ x2.mT
        return _power(squares.clamp_min(0), 0.5)
    return _distance(x1[..., :, None, :] - x2[..., None, :, :], p)


def pdist(input: Tensor, p: float = 2) -> Any:
    first, second = torch.triu_indices(len(input), len(input), 1, device=input.device)
    return _distance(input[first] - input[second], p)
