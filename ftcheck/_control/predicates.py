"""Predicates on data, and how a step is taken by only some examples of a vmap.

An example that does not take a step would compute on values that the step was never meant for. That may raise,
never end, or give NaN, which a zero cotangent does not cancel once a shared weight's gradient is summed. So it
is given the operands of an example that does take the step, as constants, and its results are dropped.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ftcheck._control.structure import summary
from ftcheck._torch import functorch
from ftcheck._torch.dispatch import no_torch_function
from ftcheck._util.trees import is_inexact


def checked_predicate(value: Any, name: str) -> Tensor | bool:
    """A scalar tensor of bools, or a bool."""
    if not isinstance(value, Tensor):
        if isinstance(value, int) or (getattr(value, "shape", None) == () and value.dtype.kind in "biu"):
            return bool(value)
    elif value.numel() == 1 and not is_inexact(value):
        return value.reshape(()).bool()
    hint = (
        " Reduce it with any() or all(), or use vmap."
        if isinstance(value, Tensor) and value.numel() > 1
        else ""
    )
    raise TypeError(f"{name} must be a bool, or a tensor with one bool in it, got {summary(value)}.{hint}")


def is_mapped(predicate: Tensor | bool) -> bool:
    return isinstance(predicate, Tensor) and bool(functorch.vmaps_of(predicate))


@contextmanager
def _on_plain_data() -> Iterator[None]:
    with no_torch_function(), functorch.down_to(0):
        yield


def by_example(predicate: Tensor) -> Tensor:
    """A plain tensor, with a dimension for each vmap that maps it."""
    with _on_plain_data():
        return functorch.batch_dims_first(predicate)[0]


def for_any_example(predicate: Tensor) -> Tensor:
    """A plain scalar, with memory of its own."""
    with _on_plain_data():
        return functorch.data_of(predicate).any()


def fed(predicate: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
    """The operands of the first example for which it holds, in place of those of any for which it does not."""
    vmaps, found = functorch.vmaps_of(predicate), list(operands)
    if not (mapped := [i for i, operand in enumerate(operands) if vmaps & functorch.vmaps_of(operand)]):
        return found
    with _on_plain_data():
        holds, levels = functorch.batch_dims_first(predicate)
        first = holds.flatten().to(torch.uint8).argmax(0, keepdim=True)
        index = {
            level: first // math.prod(holds.shape[dim + 1 :]) % holds.shape[dim] if len(levels) > 1 else first
            for dim, level in enumerate(levels)
        }
        donors = [_one_example(operands[i], index) for i in mapped]
    for i, donor in zip(mapped, donors, strict=True):
        found[i] = select(predicate, operands[i], functorch.mapped_by(*donor))
    return found


def _one_example(tensor: Tensor, index: dict[int, Tensor]) -> tuple[Tensor, list[int]]:
    """As `batch_dims_first`, at this index of some vmaps."""
    data, levels = functorch.batch_dims_first(tensor)
    data = data.detach()
    for dim in reversed([dim for dim, level in enumerate(levels) if level in index]):
        data = data.index_select(dim, index[levels[dim]].to(data.device)).squeeze(dim)
    return data, [level for level in levels if level not in index]


def select(predicate: Tensor, if_true: Any, if_false: Any) -> Tensor:
    like = next((value for value in (if_true, if_false) if isinstance(value, Tensor)), predicate)
    return torch.where(predicate.to(like.device), if_true, if_false)
