"""A mapped function makes a tensor with no batch, such as `torch.zeros(4)`, and then fills it from an example.

torch refuses that write, and a tensor cannot gain a batch afterwards. So the vmap calls the function again, and
this time gives the batch to each new tensor of that dtype and size.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ftcheck._torch import functorch
from ftcheck._torch.dispatch import no_torch_function
from ftcheck._torch.tensors import kind_of
from ftcheck._util.sites import user_site

_DISTRIBUTIONS = (
    "bernoulli",
    "cauchy",
    "exponential",
    "geometric",
    "log_normal",
    "normal",
    "random",
    "uniform",
)
_DRAWS = {getattr(Tensor, f"{name}_") for name in _DISTRIBUTIONS}


class Extent(NamedTuple):
    """What is known of the tensor that a write would fail on, which may be a view of the one that was made."""

    dtype: torch.dtype
    nbytes: int  # of its storage, for one example

    @classmethod
    def of(cls, tensor: Tensor) -> "Extent":
        data = functorch.data_of(tensor)
        return cls(data.dtype, data.untyped_storage().nbytes() * tensor.numel() // max(data.numel(), 1))


class NeedsABatch(BaseException):
    """It is no `Exception`, so that the user's code does not catch it."""

    def __init__(self, levels: set[int], extent: Extent) -> None:
        self.levels, self.extent, self.site = levels, extent, user_site()


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and kind_of(functorch.data_of(value)).dense


def check_write(func: Any, args: Sequence[Any], kwargs: dict[str, Any], vmaps: Collection[int]) -> None:
    """Before a write to `args[0]`, under the vmaps of these levels."""
    if not isinstance(args[0], Tensor) or not (missing := set(vmaps) - functorch.vmaps_of(args[0])):
        return
    parts = (part for arg in (*args[1:], *kwargs.values()) for part in (arg if type(arg) is tuple else (arg,)))
    needed = {level for part in parts if isinstance(part, Tensor) for level in functorch.vmaps_of(part)}
    if func in _DRAWS:
        needed |= functorch.levels_with_different_draws()
    with no_torch_function():
        if missing & needed and _is_dense(args[0]):
            raise NeedsABatch(missing & needed, Extent.of(args[0]))


class GivesABatch(TorchFunctionMode):
    """Gives the batch of `example` to each new tensor of one of these extents."""

    def __init__(self, example: Tensor, extents: Collection[Extent]) -> None:
        super().__init__()
        self._example, self._extents = example, extents

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        with no_torch_function():
            if not (isinstance(result, Tensor) and self._is_wanted(result, args)):
                return result
            everywhere = self._example.new_ones((), dtype=torch.bool, device=result.device)
            return result.where(everywhere, result)

    def _is_wanted(self, result: Tensor, args: Sequence[Any]) -> bool:
        if not _is_dense(result) or Extent.of(result) not in self._extents:
            return False
        storage = functorch.data_of(result).untyped_storage()
        is_new = not any(_is_dense(arg) and functorch.data_of(arg).untyped_storage() is storage for arg in args)
        is_a_leaf = result.is_leaf and result.requires_grad
        return is_new and not is_a_leaf and functorch.level_of(self._example) not in functorch.vmaps_of(result)
