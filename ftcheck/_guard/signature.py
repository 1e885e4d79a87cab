"""What a graph depends on in the values of a call, apart from the numbers in its tensors."""

import numbers
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ftcheck._program.meta import meta_of, metas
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
    data, kind = tensor, kind_of(tensor)
    if not kind.dense:  # as a wrapper of torch.func's is not
        kind = kind_of(data := data_of(tensor))
    return kind.dense and not (kind.conj or kind.neg) and type(data) in (Tensor, nn.Parameter, FakeTensor)


def signature_of(tensors: Sequence[Tensor]) -> Hashable:
    """Their `metas`, which of them are one object, and what Python code could tell them apart by."""
    first: dict[int, int] = {}
    return metas(tensors), *[
        (first.setdefault(id(tensor), i), is_parameter(tensor), attributes_of(tensor))
        if vars(tensor)  # few have any, and the others are spared two calls
        else (first.setdefault(id(tensor), i), type(tensor) is nn.Parameter, ())
        for i, tensor in enumerate(tensors)
    ]


def overlap(tensors: Sequence[Tensor], written: Sequence[int]) -> bool:
    """Whether one of those that are written may share an element with any other."""
    groups = defaultdict[Hashable, list[tuple[int, Tensor]]](list)
    for i, data in enumerate(map(data_of, tensors)):
        storage = data.untyped_storage()
        groups[id(storage) if storage.resizable() else data.device].append((i, data))
    for group in (group for group in groups.values() if len(group) > 1):
        spans = [(i, *_bytes_of(data)) for i, data in group]
        if any(i != j and a < d and c < b for i, a, b in spans if i in written for j, c, d in spans):
            return True
    return False


def _bytes_of(data: Tensor) -> tuple[int, int]:
    """Its start and end. Several storages may be over memory that torch does not own, such as numpy's."""
    storage, meta = data.untyped_storage(), meta_of(data)
    start = meta.offset * meta.dtype.itemsize + (0 if storage.resizable() else storage.data_ptr())
    return start, start + meta.span * meta.dtype.itemsize
