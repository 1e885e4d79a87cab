"""Embedding bags and grid sampling in elementary ops, with the signatures of torch.nn.functional's."""

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ftcheck._rules.forms.precision import wide

_MODES, _PADDINGS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    unusual = sparse or scale_grad_by_freq or input.is_nested or (input.dim() == 1) == (offsets is None)
    if unusual or mode not in ("sum", "mean", "max") or (per_sample_weights is not None and mode != "sum"):
        return NotImplemented
    positions = torch.arange(input.numel(), device=input.device)
    if offsets is None:
        count, bags = len(input), positions // max(input.shape[1], 1)
    else:
        count = len(offsets) - include_last_offset
        bags = (torch.searchsorted(offsets, positions, right=True) - 1).clamp(max=count - 1)
    indices = input.flatten()
    rows = wide(F.embedding(indices, weight, None, max_norm, norm_type))
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape(-1, 1)
    used = (indices != (-1 if padding_idx is None else padding_idx % len(weight)))[:, None]
    total = lambda values: values.new_zeros(count, values.shape[1]).index_add(0, bags, values)
    sizes = total(used.to(rows.dtype))
    if mode == "max":
        spread, values = bags[:, None].expand_as(rows), rows.detach().where(used, -math.inf)
        best = values.new_full((count, rows.shape[1]), -math.inf).scatter_reduce(0, spread, values, "amax")
        candidates = positions[:, None].where(used & ~(values < best[bags]), len(positions))
        first = torch.full_like(best, len(positions), dtype=torch.long).scatter_reduce(
            0, spread, candidates, "amin"
        )
        return F.pad(rows, (0, 0, 0, 1)).gather(0, first).to(weight.dtype)  # the first of a tie wins
    return (total(rows.where(used, 0)) / (sizes.clamp_min(1) if mode == "mean" else 1)).to(weight.dtype)


def _pad_coordinate(x: Tensor, size: int, padding_mode: str, align_corners: bool) -> Tensor:
    if padding_mode == "reflection":
        low, span = (0.0, size - 1) if align_corners else (-0.5, size)
        x = span - ((x - low).abs() % (2 * span) - span).abs() + low if span else x * 0
    if padding_mode == "zeros":
        return x
    return x.where((x > 0) & (x < size - 1), x.detach().clamp(0, size - 1))


def _cubic(distance: Tensor, is_near: bool) -> Tensor:
    a = -0.75
    if is_near:
        return ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a


def _taps(
    x: Tensor, size: int, mode: str, padding_mode: str, align_corners: bool
) -> list[tuple[Tensor, Tensor]]:
    """Along one axis: each pixel that contributes, with its weight."""
    x = (x + 1) / 2 * (size - 1) if align_corners else ((x + 1) * size - 1) / 2
    pad = lambda x: _pad_coordinate(x, size, padding_mode, align_corners)
    x = x if mode == "bicubic" else pad(x)
    left = x.detach().floor()
    t = x - left
    if mode == "nearest":
        taps = [(x.detach().round(), torch.ones_like(x))]
    elif mode == "bilinear":
        taps = [(left, 1 - t), (left + 1, t)]
    else:
        distances = {-1: 1 + t, 0: t, 1: 1 - t, 2: 2 - t}
        taps = [(pad(left + k), _cubic(distance, k in (0, 1))) for k, distance in distances.items()]
    return [(at.long().clamp(0, size - 1), weight * ((at >= 0) & (at < size))) for at, weight in taps]


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Any:
    sizes = input.shape[2:]
    known = mode in _MODES and padding_mode in _PADDINGS
    if not known or grid.shape[-1] != len(sizes) or grid.dim() != input.dim():
        return NotImplemented
    coordinates = grid.flatten(1, -2).unbind(-1)[::-1]  # the grid lists the last axis first
    axes = [
        _taps(x, size, mode, padding_mode, bool(align_corners))
        for x, size in zip(coordinates, sizes, strict=True)
    ]
    pixels, result = input.flatten(2), input.new_zeros(())
    for corner in itertools.product(*axes):
        (index, weight), *rest = corner
        for (at, share), size in zip(rest, sizes[1:], strict=True):
            index, weight = index * size + at, weight * share
        result = result + pixels.gather(2, index[:, None].expand(-1, pixels.shape[1], -1)) * weight[:, None]
    return result.unflatten(2, grid.shape[1:-1])


def grid_sampler(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Any:
    return grid_sample(input, grid, _MODES[interpolation_mode], _PADDINGS[padding_mode], align_corners)
