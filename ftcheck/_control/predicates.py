"""Predicates on data, and how a step is taken by only some examples of a vmap.

An example that does not take a step would compute on values that the step was never meant for. That may raise,
never end, or give NaN, which a zero cotangent does not cancel once a shared weight's gradient is summed. So it
is given the operands of an example that does take the step, as constants, and its results are dropped.

Its cotangents are dropped too, since that other example's slope may be infinite, and a custom backward need not
take zero to zero. For a mapped operand the select does that. A shared one has a cotangent for each example only
where a grad is inside the vmap, so with a custom backward it is first given the batch.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ftcheck._control.structure import summary
from ftcheck._program.call import call
from ftcheck._program.linear import Diagonal, LinearMap
from ftcheck._program.program import GradLevel, VmapLevel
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


def fed(predicate: Tensor, operands: Sequence[Tensor], has_custom_backward: bool) -> list[Tensor]:
    """The operands of the first example for which it holds, in place of those of any for which it does not."""
    if not (vmaps := functorch.vmaps_of(predicate)):
        return list(operands)
    mapped = [i for i, operand in enumerate(operands) if vmaps & functorch.vmaps_of(operand)]
    with _on_plain_data():
        holds, levels = functorch.batch_dims_first(predicate)
        first = holds.flatten().to(torch.uint8).argmax(0, keepdim=True)
        index = {
            level: first // math.prod(holds.shape[dim + 1 :]) % holds.shape[dim] if len(levels) > 1 else first
            for dim, level in enumerate(levels)
        }
        donors = {i: _one_example(operands[i], index) for i in mapped}
    has_a_grad_inside = any(kind == "Grad" and level > min(vmaps) for kind, level in functorch.active_levels())

    def shared(operand: Tensor) -> Any:
        if not functorch.is_tracked(operand):
            return operand
        if has_custom_backward:
            return select(predicate, operand, operand.detach())
        return (
            call(Diagonal([(0, _Dropping(holds, tuple(levels)))]), [operand])[0]
            if has_a_grad_inside
            else operand
        )

    return [
        select(predicate, operand, functorch.mapped_by(*donors[i])) if i in donors else shared(operand)
        for i, operand in enumerate(operands)
    ]


@dataclass(frozen=True)
class _Dropping(LinearMap):
    """The identity, whose transpose gives zeros to the examples for which a predicate does not hold."""

    holds: Tensor  # with a dimension for each of `levels`
    levels: tuple[int, ...]
    dims: tuple[int | None, ...] = ()  # for each leading dimension of its tensor: which of the levels it is of
    inside: float = math.inf  # the vmaps from this level on have ended, and their numbers may be used again
    drops: bool = False

    def __call__(self, tensor: Tensor) -> Tensor:
        if not (self.drops and any(self.dims)):
            return tensor.view_as(tensor)
        summed = [dim for dim, level in enumerate(self.levels) if level not in self.dims]
        holds = self.holds.any(summed) if summed else self.holds
        index = (
            *(slice(None) if level else None for level in self.dims),
            *[None] * (tensor.dim() - len(self.dims)),
        )
        return select(holds[index], tensor, 0)

    def transposed(self, level: GradLevel) -> LinearMap:
        return replace(self, drops=True, inside=min(self.inside, level.level))

    def batched(self, level: VmapLevel) -> LinearMap:
        is_its = level.level in self.levels and level.level < self.inside
        return replace(self, dims=(level.level if is_its else None, *self.dims))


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
