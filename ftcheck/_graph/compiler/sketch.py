"""A few numbers that stand for a result, so that two runs can be compared without holding either."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_LENGTH = 256
_PIECES, _SMALLEST_PIECE = 64, 4096  # a sketch is made piece by piece, to need little memory


class Sketch(NamedTuple):
    """The distance between two of them is about that between their tensors."""

    projection: Tensor  # of the finite elements
    shape: tuple[int, ...]
    dtype: torch.dtype
    nans: int
    infinities: tuple[int, int]  # negative and positive

    @property
    def norm(self) -> float:
        return math.hypot(*self.projection.tolist())

    @property
    def is_all_nan(self) -> bool:
        return 0 < math.prod(self.shape) <= self.nans

    def difference(self, other: "Sketch") -> str:
        """How `other` is wrong, in words."""
        if (self.shape, self.dtype) != (other.shape, other.dtype):
            return f"comes back as {other.dtype} of shape {list(other.shape)}"
        if self[1:] != other[1:]:
            return "has other NaNs or infinities"
        return f"is off by {self.distance(other) / self.norm:.2g} of its norm" if self.norm else "is not zero"

    def distance(self, other: "Sketch") -> float:
        return math.hypot(*(self.projection - other.projection).tolist()) if self[1:] == other[1:] else math.inf


def _pieces(tensor: Tensor, most: int) -> Iterator[Tensor]:
    if tensor.numel() <= most:
        yield tensor
        return
    dim = max(range(tensor.dim()), key=tensor.size)
    for half in tensor.chunk(2, dim):
        yield from _pieces(half, most)


def sketch_of(tensor: Tensor) -> Sketch:
    """Each element gets a random sign, and is added to one of a few sums."""
    wide = torch.float32 if tensor.device.type == "mps" else torch.float64
    generator = torch.Generator(tensor.device).manual_seed(0)
    projection = torch.zeros(_LENGTH, dtype=wide, device=tensor.device)
    counts = torch.zeros(3, dtype=torch.int64, device=tensor.device)
    for piece in _pieces(tensor, max(_SMALLEST_PIECE, tensor.numel() // _PIECES)):
        real = torch.view_as_real(piece.resolve_conj()) if piece.is_complex() else piece
        values = torch.nn.functional.pad(real.to(wide).flatten(), (0, -real.numel() % _LENGTH))
        counts += torch.stack([test(values).sum() for test in (torch.isnan, torch.isneginf, torch.isposinf)])
        signs = torch.empty_like(values).bernoulli_(generator=generator).mul_(2).sub_(1)
        projection += signs.mul_(values.nan_to_num(0, 0, 0)).view(-1, _LENGTH).sum(0)
    nans, negative, positive = counts.tolist()
    return Sketch(projection.cpu(), tuple(tensor.shape), tensor.dtype, nans, (negative, positive))
