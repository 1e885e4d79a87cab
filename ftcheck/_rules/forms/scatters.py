"""Ops that scatter, in terms of the few whose derivatives torch gets right."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ftcheck._rules.forms.scans import scan
from ftcheck._torch import functorch

_IDENTITIES = {"sum": 0.0, "mean": 0.0, "prod": 1.0, "amax": -math.inf, "amin": math.inf}


def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    if reduce not in _IDENTITIES or not input.dim() == index.dim() == src.dim():
        return NotImplemented
    if input.dim() == 0:
        return scatter_reduce(input[None], 0, index[None], src[None], reduce, include_self=include_self)[0]
    src = src[tuple(map(slice, index.shape))]
    if reduce in ("sum", "mean"):
        return input.scatter_reduce(dim, index, src, reduce, include_self=include_self)
    reached = lambda: torch.zeros_like(input, dtype=torch.bool).scatter(dim, index, True)
    if not include_self:  # or torch would share the gradient with an element that happens to tie
        input = input.masked_fill(reached(), _IDENTITIES[reduce])
    if reduce != "prod":
        return input.scatter_reduce(dim, index, src, reduce)
    keys, order = index.sort(dim)
    is_last = keys.diff(dim=dim, append=keys.narrow(dim, 0, min(keys.shape[dim], 1)) * 0 - 1) != 0
    products = scan(torch.mul, src.gather(dim, order), dim, keys).where(is_last, 0)
    return input * torch.zeros_like(input).scatter_add(dim, keys, products).where(reached(), 1)


def index_reduce(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    if reduce == "sum" or index.numel() != (source.shape[dim] if source.dim() else 1):
        return NotImplemented
    shape = [index.numel() if other == dim % source.dim() else 1 for other in range(source.dim())]
    spread = index.long().reshape(shape).expand(source.shape)
    return scatter_reduce(input, dim, spread, source, reduce, include_self=include_self)


def index_fill(input: Tensor, dim: int, index: Tensor, value: Tensor) -> Any:
    if value.dim() or index.dim() > 1:
        return NotImplemented
    places = torch.zeros(input.shape[dim] if input.dim() else 1, dtype=torch.bool, device=input.device)
    shape = [-1 if other == dim % input.dim() else 1 for other in range(input.dim())]
    return value.to(input).where(places.index_fill(0, index, True).reshape(shape), input)


def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Any:
    if offsets is None and lengths is not None:
        offsets = torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))
    how = {"max": "amax", "min": "amin", "mean": "sum"}.get(reduce, reduce)
    if (
        offsets is None
        or indices is not None
        or how not in _IDENTITIES
        or axis % data.dim() != offsets.dim() - 1
    ):
        return NotImplemented
    axis, count, trailing = offsets.dim() - 1, offsets.shape[-1] - 1, (1,) * (data.dim() - offsets.dim())
    positions = torch.arange(data.shape[axis], device=data.device).expand(data.shape[: axis + 1])
    # The first and the last bin take what lies outside all segments.
    bins = torch.searchsorted(offsets.contiguous(), positions.contiguous(), right=True)
    shape = *data.shape[:axis], count + 2, *data.shape[axis + 1 :]
    start = data.new_full(shape, _IDENTITIES[how] if initial is None else initial)
    spread = bins.reshape(bins.shape + trailing).expand(data.shape)
    result = scatter_reduce(start, axis, spread, data, how).narrow(axis, 1, count)
    if reduce != "mean":
        return result
    sizes = offsets.diff().reshape(*offsets.shape[:-1], count, *trailing)
    return (result / sizes.clamp_min(1)).where(sizes > 0, math.nan if initial is None else initial)


def max_unpool(input: Tensor, indices: Tensor, output_size: Sequence[int], *_: Any) -> Any:
    """Where windows overlap, one element is written several times, and torch counts each in the gradient."""
    values, places = input.flatten(-len(output_size)), indices.flatten(-len(output_size))
    order = torch.arange(places.shape[-1], device=places.device).expand(places.shape)
    shape = *values.shape[:-1], math.prod(output_size)
    last = places.new_full(shape, -1).scatter_reduce(-1, places, order, "amax")
    return values.gather(-1, last.clamp_min(0)).where(last >= 0, 0).unflatten(-1, tuple(output_size))


def select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Any:
    if not input.dim() or src.shape != input.select(dim, index).shape:
        return NotImplemented
    start = index % input.shape[dim]
    return input.slice_scatter(src.unsqueeze(dim), dim, start, start + 1)


def as_strided_scatter(
    input: Tensor, src: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Any:
    if functorch.batch_size() is not None or not input.numel():
        return NotImplemented
    offset = int(input.storage_offset())
    views = (
        (input.shape, input.stride(), offset),
        (size, stride, offset if storage_offset is None else storage_offset),
    )
    ends = (start + sum((n - 1) * step for n, step in zip(*layout, strict=True)) for *layout, start in views)
    addresses = torch.arange(max(ends) + 1, device=input.device)
    own, written = (addresses.as_strided(*view).flatten() for view in views)
    sources = torch.full_like(addresses, -1).scatter(
        0, written, torch.arange(len(written), device=input.device)
    )
    sources = sources[own].view(input.shape)
    return src.flatten()[sources].where(sources >= 0, input) if len(written) else input.clone()


def tensor_split(input: Tensor, tensor_indices_or_sections: Any, dim: int = 0) -> Any:
    """torch reads the indices through a pointer, which a transform's wrapper does not have."""
    cuts = tensor_indices_or_sections
    if not isinstance(cuts, Tensor) or any(map(functorch.is_batched, functorch.layers(cuts))):
        return NotImplemented
    return input.tensor_split([int(cut) for cut in cuts] if cuts.dim() else int(cuts), dim)


def roll_a_scalar(input: Tensor, shifts: Any, dims: Any = ()) -> Any:
    return NotImplemented if dims not in ((), [], None) else input.clone()


def to_dense(input: Tensor, dtype: torch.dtype | None = None, *, masked_grad: bool | None = None) -> Any:
    """torch 2.14 drops the tangent of a tensor that is dense already."""
    return input.to(dtype=dtype) if input.layout is torch.strided else NotImplemented


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """Its batching rules would broadcast the batch dimension against the mask."""
    return torch.masked_select(*torch.broadcast_tensors(input, mask))
