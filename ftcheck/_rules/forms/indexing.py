"""Indexing by a scalar tensor, without reading its value as torch does. That gives a copy and no view."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8)


def _parts_of(index: Any) -> tuple[Any, ...]:
    return index if type(index) is tuple else (index,)


def _is_a_scalar(part: Any) -> bool:
    return isinstance(part, Tensor) and not part.dim() and part.dtype in _INTEGERS


def has_a_scalar(index: Any, is_unknown: Callable[[Tensor], bool]) -> bool:
    return any(_is_a_scalar(part) and is_unknown(part) for part in _parts_of(index))


def _width(part: Any) -> int:
    """How many dimensions it indexes."""
    if part is None or part is ... or type(part) is bool:
        return 0
    if not isinstance(part, Tensor | slice | int):  # a list or an array
        part = torch.as_tensor(part)
    return part.dim() if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8) else 1


def _scalars_first(tensor: Tensor, index: Any) -> tuple[Tensor, tuple[Tensor, ...], tuple[Any, ...]]:
    """A view that starts with the dimensions that the scalars index, those scalars, and the other parts."""
    parts, dims, dim = _parts_of(index), [], 0
    if (spare := tensor.dim() - sum(map(_width, parts))) < 0:
        raise IndexError(f"too many indices for tensor of dimension {tensor.dim()}")
    for part in parts:
        dims += [dim] if _is_a_scalar(part) else []
        dim += spare if part is ... else _width(part)
    scalars = tuple(part.long().unsqueeze(0) for part in parts if _is_a_scalar(part))
    moved = tensor.movedim(dims, list(range(len(dims))))
    return moved, scalars, tuple(part for part in parts if not _is_a_scalar(part))


def copies(index: Any) -> bool:
    """Whether torch would give a copy too."""
    is_basic = lambda part: part is None or part is ... or type(part) in (int, slice) or _is_a_scalar(part)
    return not all(map(is_basic, _parts_of(index)))


def getitem(tensor: Tensor, index: Any) -> Tensor:
    moved, scalars, rest = _scalars_first(tensor, index)
    return moved[scalars].squeeze(0)[rest]


def setitem(tensor: Tensor, index: Any, value: Any) -> None:
    moved, scalars, rest = _scalars_first(tensor, index)
    picked = moved[scalars].squeeze(0)
    picked[rest] = value
    moved[scalars] = picked
