"""Save a tensor through its torch.func wrappers.

A saved tensor under `grad(vmap(grad(f)))` is three wrappers around plain data, and each `grad`
wrapper has its own place in its own graph. All of that is kept, and only the data is swapped.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ftcheck._torch import functorch
from ftcheck._torch.autograd import in_dual_level, save_edge
from ftcheck._torch.tensors import is_zero_tensor

Load = Callable[[], Tensor]
Save = Callable[[Tensor], Load]

with torch.inference_mode(False):
    _NOTHING = torch.empty(0, device="cpu")


def save_wrapped(tensor: Tensor, save_data: Save) -> Load:
    """Save all but the outermost autograd edge of `tensor`, which the caller holds."""
    if functorch.is_batched(tensor):
        dim, level = functorch.batch_dim(tensor), functorch.level_of(tensor)
        load = _save(functorch.unwrap(tensor), save_data)
        return lambda: functorch.wrap_batched(load(), dim, level)
    if functorch.is_tracking(tensor):
        load = _save(functorch.unwrap(tensor), save_data)
        if functorch.is_dead(tensor):
            return lambda: functorch.wrap_dead(functorch.unwrap_dead(load()))
        level = functorch.level_of(tensor)
        witness = functorch.wrap_tracking(_NOTHING, level)  # dies with the level, whose number gets reused
        return lambda: (
            functorch.wrap_dead(functorch.unwrap_dead(load()))
            if functorch.is_dead(witness)
            else functorch.wrap_tracking(load(), level)
        )
    return save_data(tensor)


def _save(tensor: Tensor, save_data: Save) -> Load:
    """Save a wrapper's contents, with their autograd edge or their tangent."""
    if functorch.is_batched(tensor):
        return save_wrapped(tensor, save_data)
    has_edge = tensor.requires_grad
    if in_dual_level():
        levels = functorch.jvp_levels()
        if functorch.level_of(tensor) in levels and not functorch.is_dead(tensor):
            return _save_dual(tensor, save_data)
        has_edge |= not levels  # the dual level is forward_ad's, so any tensor may have a tangent
    return _save_with_edge(tensor, save_data) if has_edge else save_wrapped(tensor, save_data)


def _save_with_edge(tensor: Tensor, save_data: Save) -> Load:
    attach, load = save_edge(tensor), save_wrapped(tensor, save_data)
    return lambda: attach(load())


def _save_dual(tensor: Tensor, save_data: Save) -> Load:
    """Autograd would hold the tangent itself, so split it off and save it as data too."""
    tangent = functorch.tangent_of(tensor)
    if tangent is None:
        return save_wrapped(tensor, save_data)
    if is_zero_tensor(functorch.data_of(tangent)):
        return _save_with_edge(tensor, save_data)
    load_primal, load_tangent = save_wrapped(tensor, save_data), save_wrapped(tangent, save_data)

    def load() -> Tensor:
        primal = load_primal()
        return primal if functorch.is_dead(primal) else functorch.with_tangent(primal, load_tangent())

    return load
