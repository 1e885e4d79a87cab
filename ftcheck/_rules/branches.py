"""A branch on data under vmap: take it where all examples agree, or else ask for the batch to be split."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ftcheck._torch import functorch
from ftcheck._torch.dispatch import Bare, is_tracing
from ftcheck._torch.overrides import is_left_aligned
from ftcheck._util.sites import user_site

QUESTIONS = {
    Tensor.__bool__,
    Tensor.item,
    Tensor.__int__,
    Tensor.__index__,
    torch.equal,
    Tensor.equal,
    is_left_aligned,
}


class Split(BaseException):
    """The examples of one vmap disagree. It is no `Exception`, so that the user's code does not catch it."""

    def __init__(self, level: int, outcomes: Tensor) -> None:
        self.level, self.outcomes, self.site = level, outcomes, user_site()  # a number for each example


def answer(func: Callable[..., Any], args: Sequence[Any], splittable: Collection[int]) -> Any:
    """NotImplemented leaves the question to torch."""
    is_mapped = lambda x: isinstance(x, Tensor) and any(map(functorch.is_batched, functorch.layers(x)))
    if is_tracing() or not any(map(is_mapped, args)):
        return NotImplemented
    if func is is_left_aligned:  # it only chooses a fast path, which vmap could not take
        return False
    if func in (torch.equal, Tensor.equal):
        return args[0].shape == args[1].shape and answer(
            Tensor.__bool__, [(args[0] == args[1]).all()], splittable
        )
    tensor = args[0]
    if tensor.numel() != 1 or (
        func is not Tensor.__bool__ and (tensor.is_floating_point() or tensor.is_complex())
    ):
        return NotImplemented
    tensor = tensor != 0 if func is Tensor.__bool__ else tensor
    with Bare():
        data, levels = functorch.data_of(tensor), list[int]()
        for layer in reversed([each for each in functorch.layers(tensor) if functorch.is_batched(each)]):
            data = data.movedim(len(levels) + functorch.batch_dim(layer), len(levels))
            levels.append(functorch.level_of(layer))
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
