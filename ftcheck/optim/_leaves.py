"""From a rule for one tensor to an optimizer over pytrees."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ftcheck._rules.forms.precision import wide
from ftcheck._util.trees import Flat, is_inexact
from ftcheck.optim._numbers import Scalar, checked, is_off


class Optimizer(NamedTuple):
    """A pair of pure functions, as in optax.

    `init(params)` gives the first state, a pytree of tensors whose structure never changes.
    `update(gradients, state, params)` gives `(updates, state)`, for `apply_updates`.
    """

    init: Callable[[Any], Any]
    update: Callable[..., tuple[Any, Any]]


class Leaf(NamedTuple):
    """What a rule sees of one parameter. Its tensors are real, and float32 at least."""

    gradient: Tensor
    param: Any  # None if there is no weight decay
    lr: Scalar
    weight_decay: Scalar
    t: Tensor  # the number of this step, from 1, as a float


Moments = dict[str, Tensor]  # by torch.optim's names for them
Rule = Callable[[Leaf, Moments], Tensor]  # replaces the moments in the dict, and returns the update


def inexact_leaves(tree: Any, name: str, caller: str) -> Flat:
    flat = Flat(tree, name)
    if any(isinstance(leaf, torch.nn.Module) for leaf in flat.leaves) or hasattr(tree, "__next__"):
        raise TypeError(f"{caller}: {name} must be a pytree of tensors, such as as_function gives for a module")
    flat.refuse_holders(is_inexact, caller)
    for index in flat.indices:
        if not is_inexact(leaf := flat.leaves[index]):
            raise TypeError(f"{caller}: {flat.path(index)} must be floating-point or complex, got {leaf.dtype}")
    return flat


def _matched(flat: Flat, tree: Any, name: str, caller: str, prefix: bool = False) -> list[Any]:
    """For each tensor of `flat`, its counterpart in `tree`."""
    try:
        leaves = flat.match(tree, name, prefix=prefix)
    except ValueError as error:
        raise TypeError(f"{caller}: {error}") from None
    return [leaves[index] for index in flat.indices]


def counterparts(flat: Flat, tree: Any, name: str, caller: str) -> list[Tensor]:
    """The tensors of `tree` at the key paths of those of `flat`, which must have the same shapes."""
    found = _matched(flat, tree, name, caller)
    for index, own, other in zip(flat.indices, flat.tensors, found, strict=True):
        if not is_inexact(other):
            got = other.dtype if isinstance(other, Tensor) else type(other).__name__
            raise TypeError(f"{caller}: {flat.path(index, name)} must be a floating-point tensor, got {got}")
        if other.shape != own.shape:
            raise TypeError(
                f"{caller}: {flat.path(index, name)} has shape {list(other.shape)}, but {flat.path(index)} has "
                f"{list(own.shape)}"
            )
    return found


def _rates(flat: Flat, given: Any, step: Tensor, name: str, caller: str) -> list[Scalar]:
    """One for each tensor, from a number, a tensor, a prefix tree of those, or a function of the step."""
    if isinstance(given, torch.nn.ParameterDict | torch.nn.ParameterList):
        given = dict(given.items()) if isinstance(given, torch.nn.ParameterDict) else list(given)
    rates, paths = [], flat.spec.accessors()
    found = _matched(flat, given(step) if callable(given) else given, name, caller, prefix=True)
    for index, tensor, rate in zip(flat.indices, flat.tensors, found, strict=True):
        path = paths[index].codify("")
        rate = rate(step) if callable(rate) else rate
        if not isinstance(rate, Tensor) or rate.numel() == 1:
            rate = checked(rate, f"{caller}: {name}{path}")
            rates.append(rate.reshape(()) if isinstance(rate, Tensor) else rate)
            continue
        sizes = zip(reversed(rate.shape), reversed(tensor.shape), strict=False)
        if rate.dim() > tensor.dim() or any(size not in (1, wanted) for size, wanted in sizes):
            raise TypeError(
                f"{caller}: {name}{path} has shape {list(rate.shape)}, which does not broadcast to that of "
                f"{flat.name}{path}, {list(tensor.shape)}"
            )
        rates.append(rate.unsqueeze(-1) if tensor.is_complex() else rate)
    return rates


def _real(tensor: Tensor) -> Tensor:
    """torch.optim treats the two parts of a complex number as two parameters."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else wide(tensor)


def _restored(real: Tensor, tensor: Tensor) -> Tensor:
    return torch.complex(*real.unbind(-1)) if tensor.is_complex() else real


def leaf_by_leaf(name: str, rule: Rule, moments: Sequence[str], lr: Any, weight_decay: Any) -> Optimizer:
    """Its state has the number of steps taken, and a tree like the parameters for each of the `moments`."""
    for option, rates in (("lr", lr), ("weight_decay", weight_decay)):
        flat = Flat(rates, option, keep_none=True)
        for index, rate in enumerate(() if callable(rates) else flat.leaves):
            if not (callable(rate) or isinstance(rate, Tensor)):
                checked(rate, f"{name}: {flat.path(index)}")

    def init(params: Any) -> dict[str, Any]:
        flat = inexact_leaves(params, "params", name)
        step = torch.zeros((), dtype=torch.int64, device=flat.tensors[0].device if flat.indices else None)
        zeros = lambda: (torch.zeros_like(wide(param.detach())) for param in flat.tensors)
        return {"step": step, **{moment: _tree_like(flat, zeros()) for moment in moments}}

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, dict[str, Any]]:
        if not hasattr(state, "keys") or set(state.keys()) != {"step", *moments}:
            raise TypeError(
                f"{name}: state must be one from this optimizer, with the keys {['step', *moments]}"
            )
        flat = inexact_leaves(*((gradients, "gradients") if params is None else (params, "params")), name)
        step, updates, new = state["step"], [], {moment: list[Tensor]() for moment in moments}
        next_step = step + 1
        old = {moment: counterparts(flat, state[moment], f"state[{moment!r}]", name) for moment in moments}
        columns = (
            counterparts(flat, gradients, "gradients", name),
            _rates(flat, lr, step, "lr", name),
            _rates(flat, weight_decay, step, "weight_decay", name),
        )
        for i, (param, gradient, rate, decay) in enumerate(zip(flat.tensors, *columns, strict=True)):
            if params is None and not is_off(decay):
                raise TypeError(
                    f"{name}: weight decay needs the parameters, as in update(gradients, state, params)"
                )
            gradient = _real(gradient.to(torch.promote_types(param.dtype, torch.float32)))
            cast = lambda value, like=gradient: value.to(like) if isinstance(value, Tensor) else value
            leaf = Leaf(
                gradient, None if is_off(decay) else _real(param), cast(rate), cast(decay), cast(next_step)
            )
            its_moments = {moment: _real(old[moment][i]) for moment in moments}
            updates.append(_restored(rule(leaf, its_moments), param))
            for moment in moments:
                new[moment].append(_restored(its_moments[moment], param))
        trees = {moment: _tree_like(flat, new[moment]) for moment in moments}
        return _tree_like(flat, updates), {"step": next_step, **trees}

    return Optimizer(init, update)


def _tree_like(flat: Flat, tensors: Any) -> Any:
    """It has None in place of any leaf that is no tensor."""
    return flat.rebuild(tensors, [None] * len(flat.leaves))
