"""Calls on which torch's forward mode drops a tangent or changes its dtype, whatever the formula."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import optree
import torch
from torch import Tensor

from ftcheck._torch import functorch
from ftcheck._torch.autograd import set_forward_grad_enabled
from ftcheck._torch.dispatch import Context, no_torch_function
from ftcheck._torch.overrides import spellings
from ftcheck._util.refuse import refusing_if
from ftcheck._util.trees import is_inexact

Function = Callable[..., Any]

_NAMES = (
    "add sub subtract rsub mul multiply div divide true_divide pow remainder fmod xlogy xlog1py copysign where"
)
_OPERATORS = "rsub", "rdiv", "rtruediv", "pow", "rpow"  # the others arrive under those names
ARITHMETIC = {
    *(func for name in _NAMES.split() for func in (*spellings(name), *spellings(f"{name}_"))),
    *(getattr(Tensor, f"__{name}__") for name in _OPERATORS),
}


def scalar_arithmetic(func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A Python float gets a zero tangent of float64, and only a tensor with a dimension outranks that.

    Returns NotImplemented for a call that is safe as it is.
    """
    given = (*args, *kwargs.values())
    tensors = [arg for arg in given if isinstance(arg, Tensor)]
    if (
        any(
            tensor.dim() or tensor.dtype is torch.float64 or tensor.device != tensors[0].device
            for tensor in tensors
        )
        or not any(isinstance(arg, numbers.Complex) and not isinstance(arg, numbers.Integral) for arg in given)
        or "out" in kwargs
    ):
        return NotImplemented
    lift = lambda tensor: tensor.unsqueeze(0) if isinstance(tensor, Tensor) else tensor
    result = func(
        *(lifted := list(map(lift, args))),
        **{name: arg if name == "alpha" else lift(arg) for name, arg in kwargs.items()},
    )
    if lifted and result is lifted[0]:  # in place
        return args[0]
    return result.squeeze(0).clone() if isinstance(result, Tensor) else result


def _primals(tree: Any) -> Any:
    return optree.tree_map(lambda leaf: functorch.primal_of(leaf) if isinstance(leaf, Tensor) else leaf, tree)


class _PrimalContext:
    """A custom Function's `ctx`, whose saved tensors lack the tangents of the level that asks."""

    def __init__(self, ctx: Any) -> None:
        vars(self).update(_ctx=ctx, saved_tensors=_primals(ctx.saved_tensors))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._ctx, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._ctx, name)


def seen_by_outer_levels(function: Any, routing: Callable[[], Context]) -> type:
    """torch turns forward mode off for all levels while a custom `jvp` runs, so outer ones would get zero."""

    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        with set_forward_grad_enabled(True):
            function.setup_context(ctx, inputs, output)

    def jvp(ctx: Any, *tangents: Any) -> Any:
        with set_forward_grad_enabled(True), routing():
            return _primals(function.jvp(_PrimalContext(ctx), *tangents))

    def backward(ctx: Any, *cotangents: Any) -> Any:
        with routing():
            return function.backward(ctx, *cotangents)

    methods = {method.__name__: staticmethod(method) for method in (setup_context, jvp, backward)}
    return type(function.__name__, (function,), methods)


def with_unknown_tangents(result: Any, arguments: Any) -> Any:
    """A custom op has no forward formula, and torch takes its tangent for zero. Make it NaN.

    That does no harm if the result goes unused, or is detached.
    """
    moving = [
        leaf for leaf in optree.tree_leaves(arguments) if is_inexact(leaf) and functorch.has_tangent(leaf)
    ]
    results = list(filter(is_inexact, optree.tree_leaves(result)))
    if not moving or not results or any(map(functorch.has_tangent, results)):
        return result
    zero = sum(tensor.flatten()[:0].real.sum() for tensor in moving).sqrt()  # type: ignore[union-attr]
    return optree.tree_map(lambda leaf: leaf + zero.to(leaf) if is_inexact(leaf) else leaf, result)


def known(tangents: Sequence[Tensor], culprit: str) -> list[Tensor]:
    """The tangents, unless a NaN from `with_unknown_tangents` has reached one."""
    message = (
        f"the custom op {culprit} has no forward derivative, and torch would take it for zero. Call it from an "
        "autograd.Function that has a jvp method, or detach() its arguments."
    )
    with no_torch_function():
        return [refusing_if(tangent.isnan().any(), message)(tangent) for tangent in tangents]
