"""A branch on data under vmap: take it where all examples agree, or else ask for the batch to be split."""

import gc
import re
import weakref
from collections.abc import Callable, Collection, Container, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ftcheck._torch import functorch
from ftcheck._torch.dispatch import Bare, is_tracing
from ftcheck._torch.overrides import is_left_aligned
from ftcheck._torch.tensors import kind_of
from ftcheck._util.sites import user_site

_AS_A_TENSOR: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(
        (torch.equal, Tensor.equal), lambda input, other: input.shape == other.shape and (input == other).all()
    ),
    **dict.fromkeys(
        (torch.allclose, Tensor.allclose), lambda *args, **kwargs: torch.isclose(*args, **kwargs).all()
    ),
    **dict.fromkeys((torch.is_nonzero, Tensor.is_nonzero), lambda input: input),
}
QUESTIONS = {Tensor.__bool__, Tensor.item, Tensor.__int__, Tensor.__index__, is_left_aligned, *_AS_A_TENSOR}
WRITES = {
    method
    for name in dir(Tensor)
    if re.fullmatch(r"[a-z]\w*[a-z\d]_|__setitem__|__i(add|sub|mul|div|truediv|and|or|xor)__", name)
    and name not in ("requires_grad_", "detach_")
    and callable(method := getattr(Tensor, name))
}


class Written:
    """The storages that were written under a vmap and are still alive, in order."""

    def __init__(self) -> None:
        self.count, self._storages = 0, weakref.WeakValueDictionary[int, UntypedStorage]()

    def note(self, tensor: Tensor) -> None:
        if isinstance(tensor, Tensor) and kind_of(data := functorch.data_of(tensor)).dense:
            self._storages[self.count], self.count = data.untyped_storage(), self.count + 1

    def any_since(self, count: int, but: Container[UntypedStorage] = ()) -> bool:
        """Once a call has been abandoned, what it wrote is alive only if it belongs outside, or in a graph."""
        is_any = lambda: any(at >= count and storage not in but for at, storage in self._storages.items())
        if is_any():
            gc.collect()  # its frames may be in a cycle
        return is_any()


class Split(BaseException):
    """The examples of one vmap disagree. It is no `Exception`, so that the user's code does not catch it."""

    def __init__(self, level: int, outcomes: Tensor) -> None:
        self.level, self.outcomes, self.site = level, outcomes, user_site()  # a number for each example


def is_mapped(value: object) -> bool:
    return isinstance(value, Tensor) and any(map(functorch.is_batched, functorch.layers(value)))


def answer(func: Callable[..., Any], args: Sequence[Any], kwargs: Any, splittable: Collection[int]) -> Any:
    """NotImplemented leaves the question to torch."""
    if is_tracing() or not any(map(is_mapped, (*args, *kwargs.values()))):
        return NotImplemented
    if func is is_left_aligned:  # it only chooses a fast path, which vmap could not take
        return False
    if func in _AS_A_TENSOR:
        found = answer(Tensor.__bool__, [test := _AS_A_TENSOR[func](*args, **kwargs)], {}, splittable)
        return bool(test) if found is NotImplemented else found
    tensor = args[0]
    if tensor.numel() != 1 or (
        func is not Tensor.__bool__ and (tensor.is_floating_point() or tensor.is_complex())
    ):
        return NotImplemented
    tensor = tensor != 0 if func is Tensor.__bool__ else tensor
    with Bare():
        data, levels = functorch.batch_dims_first(tensor)
        if data.is_meta or not data.numel():
            return NotImplemented
        data = data.cpu()
        for dim, level in enumerate(levels):
            rows = data.movedim(dim, 0).reshape(data.shape[dim], -1).long()
            if not (rows == rows[0]).all():
                if level not in splittable:
                    return NotImplemented
                raise Split(level, rows.unique(dim=0, return_inverse=True)[1])
        return func(data.reshape(-1)[0])
