"""Keep the gradient of a tensor that many chunks share from being rounded away."""

import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import optree
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ftcheck._torch import functorch
from ftcheck._torch.dispatch import no_torch_function
from ftcheck._util.state import is_under_autocast

R = TypeVar("R")

_MOST_ADDITIONS = {torch.bfloat16: 64, torch.float16: 512}  # after which a sum is off by about a percent


@contextmanager
def without_autocast_cache() -> Iterator[None]:
    """Each use of a weight gets a cast of its own, so their gradients meet in the weight's dtype."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def _dtype_of_the_sum(tensor: Tensor) -> torch.dtype:
    """Autocast keeps its cast of a weight, and autograd then adds up the gradients of that."""
    is_weight = tensor.dtype is torch.float32 and tensor.is_leaf and tensor.requires_grad
    is_cached = is_weight and is_under_autocast(tensor) and torch.is_autocast_cache_enabled()
    return torch.get_autocast_dtype(tensor.device.type) if is_cached else tensor.dtype


class _AtRisk(TorchFunctionMode):
    """Collects the operands whose gradients would suffer from `count` additions."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self._count, self.found = count, weakref.WeakValueDictionary[int, Tensor]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given: Any = args, kwargs
        result = func(*args, **(kwargs or {}))
        with no_torch_function():
            if isinstance(result, Tensor) and functorch.is_tracked(result):
                for each in optree.tree_leaves(given):
                    if isinstance(each, Tensor) and self._is_at_risk(each):
                        self.found[id(each)] = each
        return result

    def _is_at_risk(self, tensor: Tensor) -> bool:
        most = _MOST_ADDITIONS.get(_dtype_of_the_sum(tensor), self._count)
        return self._count > most and functorch.is_tracked(tensor)


def warning_of_rounding(batch_of: Callable[[Any], R], count: int) -> Callable[[Any], R]:
    """Closures hide what `count` chunks share, so it watches for the operands that the first two both have."""
    if count <= min(_MOST_ADDITIONS.values()) or not torch.is_grad_enabled():
        return batch_of
    watches: list[_AtRisk] = []

    def run(chunk: Any) -> R:
        if len(watches) == 2:
            return batch_of(chunk)
        with _AtRisk(count) as watch:
            batch = batch_of(chunk)
        if watches and not set(watches[0].found).isdisjoint(watch.found):
            warnings.warn(
                f"vmap: {count} chunks share a tensor whose gradient would be added up in half precision, "
                "which loses the later terms. Use fewer chunks, or keep that tensor in float32 and use "
                "torch.autocast(..., cache_enabled=False).",
                stacklevel=1,
            )
        watches.append(watch)
        return batch

    return run
