"""A tensor without its numbers."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ftcheck._tape.memory.layout import Layout
from ftcheck._torch.tensors import is_zero_tensor


class Meta(NamedTuple):
    """All of a tensor that a capture can see."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    requires_grad: bool = False
    offset: int = 0

    @property
    def is_inexact(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def span(self) -> int:
        return Layout(self.dtype, torch.Size(self.shape), self.stride, 0).span

    def empty(self) -> Tensor:
        if not self.offset:
            return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)
        storage = torch.empty(self.offset + self.span, dtype=self.dtype, device=self.device)
        return storage.as_strided(self.shape, self.stride, self.offset)

    def packed(self) -> "Meta":
        """As of a new contiguous tensor."""
        strides = accumulate(reversed(self.shape), lambda step, size: step * max(size, 1), initial=1)
        return Meta(self.dtype, self.device, tuple(self.shape), tuple(strides)[-2::-1] if self.shape else ())

    @property
    def is_contiguous(self) -> bool:
        triples = zip(self.shape, self.stride, self.packed().stride, strict=True)
        return all(size == 1 or stride == packed for size, stride, packed in triples)

    def unstacked(self) -> "Meta":
        return self._replace(shape=self.shape[1:], stride=self.stride[1:])

    def stacked(self, count: int) -> "Meta":
        return self._replace(shape=(count, *self.shape)).packed()

    def dense_stride(self) -> tuple[int, ...]:
        """Its strides, unless they leave gaps or overlap."""
        return self.stride if self.span == math.prod(self.shape) else self.packed().stride


def metas(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """The fields of each tensor's `Meta`, but for the offset, which few graphs depend on."""
    return tuple(
        [
            (tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.requires_grad)
            for tensor in tensors
        ]
    )


def meta_of(tensor: Tensor) -> Meta:
    return Meta(*metas([tensor])[0], tensor.storage_offset())  # type: ignore[call-arg]


def packed(tensor: Tensor) -> Tensor:
    """In the one layout that graphs take a tangent or a cotangent in."""
    if is_zero_tensor(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_conj().resolve_neg().contiguous() if tensor.layout is torch.strided else tensor
