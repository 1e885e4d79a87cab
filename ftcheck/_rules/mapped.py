"""Ops that go wrong under vmap, and the same calls in forms that torch gets right."""

from collections.abc import Callable, Sequence
from typing import Any

import optree
import torch
from torch import Tensor

from ftcheck._program.function import ByReverse
from ftcheck._program.program import Outcome, Residuals
from ftcheck._torch import functorch
from ftcheck._torch.dispatch import Mode, below_user_modes, restore_math_bits
from ftcheck._torch.ops import aten

Function = Callable[..., Any]


class _LuSolves(Mode):
    """The CPU's `lu_solve` steps from factor to factor by the stride of their last batch dimension.

    Where that has size 1, as a second vmap leaves it, the stride means nothing. So a real one is moved there.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        restore_math_bits()
        if op is not aten.linalg_lu_solve.default or all(size == 1 for size in args[0].shape[:-2]):
            return op(*args, **(kwargs or {}))
        factors, pivots, b = args
        last = max(dim for dim in range(-factors.dim(), -2) if factors.shape[dim] != 1)
        b = b[(None,) * max(factors.dim() - b.dim(), 0)]
        moved = factors.movedim(last, -3), pivots.movedim(last + 1, -2), b.movedim(last, -3)
        return op(*moved, **(kwargs or {})).movedim(-3, last).mT.contiguous().mT


class WithLuSolves(ByReverse):
    """For an op whose derivatives call `lu_solve`, from C++ where only a dispatch mode can see it."""

    def run(self, inputs: Sequence[Tensor], residuals: Residuals) -> Outcome:
        with below_user_modes(_LuSolves()):
            return super().run(inputs, residuals)


def lu_solve(op: Function, /, *args: Any, **kwargs: Any) -> Any:
    with below_user_modes(_LuSolves()):
        return op(*args, **kwargs)


def mapped_zero(tensors: Sequence[Tensor]) -> Any:
    """A zero that has the batch dimensions of all these tensors, and gives them to whatever it is added to."""
    return sum(tensor.new_zeros((), dtype=torch.int8) for tensor in tensors)


def alike(op: Function, /, *args: Any, **kwargs: Any) -> Any:
    """For a rule that is right only if each vmap maps all of the floating-point arguments, or none."""
    arguments: Any = args, kwargs
    is_float = lambda tensor: isinstance(tensor, Tensor) and tensor.is_floating_point()
    floats = list(filter(is_float, optree.tree_leaves(arguments)))
    if all(functorch.vmaps_of(tensor) == functorch.vmaps_of(floats[0]) for tensor in floats):
        return op(*args, **kwargs)
    zero = mapped_zero(floats)
    arguments = optree.tree_map(lambda leaf: leaf + zero.to(leaf) if is_float(leaf) else leaf, arguments)
    return op(*arguments[0], **arguments[1])
