"""Take one level of differentiation apart from the others, with ordinary ops.

A custom rule runs where it is called, under all the active transforms, so what it closes over needs no care. It
gets `x` as two parts: one that the innermost level does not follow, and a zero that only this level follows.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ftcheck._rules.routing import ExactLayers
from ftcheck._torch import functorch
from ftcheck._torch.autograd import in_dual_level
from ftcheck._torch.functorch import SingleLevelFunction, single_level_functions
from ftcheck._torch.overrides import find_mode
from ftcheck._transforms.mixed.calls import USE_REVERSE, is_in_mixed_mode
from ftcheck._util.trees import is_inexact
from ftcheck.errors import RematError


class DerivativeLevel(NamedTuple):
    """Plain autograd and bare `forward_ad` both have the number 0."""

    number: int
    is_forward: bool


def levels_of(tensor: Tensor) -> list[DerivativeLevel]:
    """Those that follow it."""
    found, forward = [], functorch.jvp_levels()
    for layer in functorch.layers(functorch.unwrap_dead(tensor)) if is_inexact(tensor) else ():
        number = max(functorch.level_of(layer), 0)
        if number in forward and functorch.tangent_of(layer) is not None:
            found.append(DerivativeLevel(number, True))
        if layer.requires_grad and torch.is_grad_enabled():
            found.append(DerivativeLevel(number, False))
    if in_dual_level() and not forward and functorch.has_bare_tangent(tensor):
        found.append(DerivativeLevel(0, True))
    return found


def innermost(tensors: Sequence[Tensor]) -> DerivativeLevel | None:
    return max((level for tensor in tensors for level in levels_of(tensor)), default=None)


def refuse_mixed_mode(name: str) -> None:
    if is_in_mixed_mode():
        raise RematError(
            f'grad(mode="mixed") needs a symmetric Hessian, which {name} may not give. {USE_REVERSE}'
        )


def _at(level: DerivativeLevel, fn: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Apply `fn` as at that level, below any vmaps inside it. No other level inside it follows `tensor`."""
    if (number := functorch.level_of(tensor := functorch.unwrap_dead(tensor))) > level.number:
        result = _at(level, fn, functorch.unwrap(tensor))
        return (
            functorch.wrap_batched(result, functorch.batch_dim(tensor), number)
            if functorch.is_batched(tensor)
            else result
        )
    with functorch.down_to(level.number):
        return fn(tensor)


def stopped(tensor: Tensor, level: DerivativeLevel) -> Tensor:
    """`detach`, for one level."""
    if level not in levels_of(tensor):
        return tensor
    if level.number:
        return _at(level, lambda x: functorch.wrap_tracking(functorch.unwrap(x), level.number), tensor)
    return _at(level, lambda x: forward_ad.unpack_dual(x).primal if level.is_forward else x.detach(), tensor)


class _Zero(SingleLevelFunction):  # type: ignore[misc]
    """Zeros that no level below knows of, with the derivative of the identity."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return torch.zeros_like(tensor)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Tensor:
        return cotangent


def change_of(tensor: Tensor, level: DerivativeLevel) -> Tensor:
    """Zeros with the derivative of `tensor` at this level. The levels below see only how that moves."""
    if level not in levels_of(tensor):
        return torch.zeros_like(tensor)
    if level.is_forward:
        return zeroed(tensor - stopped(tensor, level))
    with single_level_functions():
        return _at(level, _Zero.apply, tensor)


def zeroed(tensor: Tensor) -> Tensor:
    """Zeros with the derivatives of `tensor`, whatever its values."""
    result = tensor.clone()
    result.detach().zero_()
    return result


Pull = Callable[[Sequence[Tensor], Sequence[Tensor]], list[Tensor | None]]


def _renumbered(tensor: Tensor, numbers: dict[int, int]) -> Tensor:
    level = functorch.level_of(tensor := functorch.unwrap_dead(tensor))
    if level not in numbers or not functorch.is_batched(tensor):
        return tensor
    return functorch.wrap_batched(
        _renumbered(functorch.unwrap(tensor), numbers), functorch.batch_dim(tensor), numbers[level]
    )


def in_the_same_vmaps(pull: Pull, tensors: Sequence[Tensor], level: DerivativeLevel, name: str) -> Pull:
    """For a backward that closes over tensors of the vmaps inside `level`, which will have ended by then.

    A Function's backward runs in a new vmap for each that maps its `tensors`. Those get the old numbers.
    """
    layers = (layer for tensor in tensors for layer in functorch.layers(tensor) if functorch.is_batched(layer))
    if not (old := sorted({number for number in map(functorch.level_of, layers) if number > level.number})):
        return pull

    def renumbered(saved: Sequence[Tensor], cotangents: Sequence[Tensor]) -> list[Tensor | None]:
        vmaps, below = functorch.vmap_levels(), functorch.current_level() - len(old)
        if below >= old[0]:
            raise RematError(
                f"the residuals of {name} hold a function from inside a vmap, and the backward pass runs under "
                "more transforms than that did. Return the tensors that it needs as the residuals."
            )
        numbers = dict(enumerate(old, below + 1))
        with functorch.down_to(below), functorch.vmaps_at({then: vmaps[now] for now, then in numbers.items()}):
            found = pull(*([_renumbered(tensor, numbers) for tensor in given] for given in (saved, cotangents)))
        back = {then: now for now, then in numbers.items()}
        return [None if tensor is None else _renumbered(tensor, back) for tensor in found]

    return renumbered


def note_first_order(tensors: Sequence[Tensor], name: str) -> None:
    """These have one derivative at each level. A `torch.autograd.grad` inside a transform would ask for two."""
    if (routing := find_mode(ExactLayers)) is not None:
        nodes = (
            layer.grad_fn for x in tensors for layer in functorch.layers(x) if functorch.is_tracking(layer)
        )
        routing.first_order_nodes.update({node: name for node in nodes if node is not None})
