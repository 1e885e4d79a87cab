"""What a graph depends on in the values of a call, apart from the numbers in its tensors."""

import math
import numbers
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ftcheck._tape.memory.layout import Layout
from ftcheck._torch.compilers.tracing import attributes_of, is_parameter
from ftcheck._torch.functorch import data_of
from ftcheck._torch.tensors import FakeTensor, kind_of

_ATOMS = {type(None), bool, int, str, bytes, range, type(...), torch.dtype, torch.device, torch.Size}
_NUMBERS = {"builtins", "numpy", "fractions", "decimal"}


def atom_key(value: Any) -> tuple[type, Any] | None:
    """What an immutable value compares by, or None if it is to be compared by its identity or its parts."""
    cls = type(value)
    if cls in _ATOMS:
        return cls, value
    is_atom = cls.__module__ in _NUMBERS and issubclass(cls, numbers.Number | str | slice)
    return (cls, repr(value)) if is_atom else None  # 0.0 is not -0.0, and NaN is NaN


def is_plain(tensor: Tensor) -> bool:
    """Whether a graph can take it as an input."""
    data = data_of(tensor)
    kind = kind_of(data)
    return kind.dense and not (kind.conj or kind.neg) and type(data) in (Tensor, nn.Parameter, FakeTensor)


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
    return tuple([(each.dtype, each.device, each.shape, each.stride(), each.requires_grad) for each in tensors])


def meta_of(tensor: Tensor) -> Meta:
    return Meta(*metas([tensor])[0], tensor.storage_offset())  # type: ignore[call-arg]


def signature_of(tensors: Sequence[Tensor]) -> Hashable:
    """Their `metas`, which of them are one object, and what Python code could tell them apart by."""
    first: dict[int, int] = {}
    return metas(tensors), *[
        (first.setdefault(id(each), i), is_parameter(each), attributes_of(each))
        for i, each in enumerate(tensors)
    ]


def overlap(tensors: Sequence[Tensor], written: Sequence[int]) -> bool:
    """Whether one of those that are written may share an element with any other."""
    extents = defaultdict(list)
    for i, data in enumerate(map(data_of, tensors)):
        extents[id(data.untyped_storage())].append((i, data))
    for group in (group for group in extents.values() if len(group) > 1):
        metas = [(i, meta_of(data)) for i, data in group]
        spans = [
            (i, each.offset * each.dtype.itemsize, (each.offset + each.span) * each.dtype.itemsize)
            for i, each in metas
        ]
        if any(i != j and a < d and c < b for i, a, b in spans if i in written for j, c, d in spans):
            return True
    return False
