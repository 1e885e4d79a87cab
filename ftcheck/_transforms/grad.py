"""Reverse mode: `grad`, `value_and_grad` and `vjp`."""

from collections.abc import Callable
from typing import Any, ParamSpec

import torch
from torch import Tensor

from ftcheck._torch.compiler import graph_break
from ftcheck._transforms.common import (
    Argnums,
    Differentiated,
    check_argnums,
    check_callable,
    check_inexact,
    matching_tensors,
    wraps,
)
from ftcheck._transforms.levels import Call, Reverse, check_has_tensors
from ftcheck._tree import Flat

P = ParamSpec("P")


def _check_scalar(output: Flat, transform: str) -> None:
    value = output.rebuild(output.tensors)
    if not isinstance(value, Tensor):
        hint = " To return more than the loss, pass has_aux=True." if isinstance(value, tuple) else ""
        raise TypeError(
            f"{transform}: the output of fn must be a scalar tensor, got {type(value).__name__}.{hint}"
        )
    if value.dim() != 0:
        raise ValueError(
            f"{transform}: the output of fn must be a scalar, got shape {list(value.shape)}. "
            "Reduce it with sum() or mean(), or use vjp or jacrev."
        )
    check_inexact(output, transform, real=True)


def check_differentiable(output: Flat, transform: str, real: bool = False) -> None:
    check_has_tensors(output, transform)
    check_inexact(output, transform, real=real, advice=" Return it as aux, with has_aux=True.")


def _evaluate(call: Call) -> tuple[Tensor, Any, Any]:
    """The value, the aux and the gradients."""
    reverse = Reverse(call, lambda output: _check_scalar(output, call.transform))
    (value,) = reverse.outputs
    gradients = reverse.pull([torch.ones_like(value)], retain_graph=False)
    return value, reverse.aux, call.inputs.arrange(gradients)


def grad(fn: Callable[P, Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[P, Any]:
    """The gradient of a scalar function, in the structure of the arguments that `argnums` picks.

    With `has_aux`, `fn` returns `(loss, aux)` and the result is `(gradients, aux)`.

    >>> grad(lambda p: p["w"].square().sum())({"w": torch.tensor([1.0, 2.0])})
    {'w': tensor([2., 4.])}
    """
    check_callable(fn, "grad")
    check_argnums(argnums, "grad")

    @wraps(fn)
    def gradient(*args: P.args, **kwargs: P.kwargs) -> Any:
        _, aux, gradients = _evaluate(
            Call(fn, args, kwargs, Differentiated(args, argnums, "grad"), has_aux, "grad")
        )
        return (gradients, aux) if has_aux else gradients

    return gradient


def value_and_grad(
    fn: Callable[P, Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[P, tuple[Any, Any]]:
    """As `grad`, but the result is `(value, gradients)`, or `((value, aux), gradients)`.

    >>> value_and_grad(torch.square)(torch.tensor(3.0))
    (tensor(9.), tensor(6.))
    """
    check_callable(fn, "value_and_grad")
    check_argnums(argnums, "value_and_grad")

    @wraps(fn)
    def both(*args: P.args, **kwargs: P.kwargs) -> tuple[Any, Any]:
        inputs = Differentiated(args, argnums, "value_and_grad")
        value, aux, gradients = _evaluate(Call(fn, args, kwargs, inputs, has_aux, "value_and_grad"))
        return (value, aux) if has_aux else value, gradients

    return both


@graph_break
def vjp(fn: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Run `fn(*primals)`, and return `(output, pullback)` or `(output, pullback, aux)`.

    `pullback(cotangents, retain_graph=True, create_graph=None)` takes a pytree like the output and
    returns a tuple with one for each primal.

    >>> y, pullback = vjp(torch.square, torch.tensor([1.0, 2.0]))
    >>> pullback(torch.ones(2))
    (tensor([2., 4.]),)
    """
    check_callable(fn, "vjp")
    inputs = Differentiated(primals, tuple(range(len(primals))), "vjp", name="primals")
    reverse = Reverse(
        Call(fn, primals, {}, inputs, has_aux, "vjp"), lambda out: check_differentiable(out, "vjp")
    )
    output, shapes = reverse.output.rebuild(reverse.outputs), [each.shape for each in reverse.outputs]

    @graph_break
    def pullback(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        tensors = matching_tensors(reverse.output, shapes, cotangents, "cotangents", "vjp")
        return inputs.arrange(reverse.pull(tensors, retain_graph, create_graph))

    return (output, pullback, reverse.aux) if has_aux else (output, pullback)
