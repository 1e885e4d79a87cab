"""`linearize`: many Jacobian-vector products at one point, with the primal work done once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ftcheck._transforms.common import Differentiated, check_callable, derivative_leaves, matching_tensors
from ftcheck._transforms.custom.graphs import check_linear, opaque_backwards, refuse_opaque
from ftcheck._transforms.custom.rules import is_linearizing
from ftcheck._transforms.grad import check_differentiable
from ftcheck._transforms.levels import Application, ReversePass
from ftcheck._util.interrupts import entry_point
from ftcheck._util.trees import Flat


@entry_point
def linearize(fn: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Run `fn(*primals)` once, and get a function that multiplies tangents by its Jacobian.

    That transposes the pullback of `fn`. So it holds what a backward pass would, and `remat` bounds that.

    Args:
        fn: A function from pytrees to a pytree.
        *primals: Its arguments, all of which are differentiated.
        has_aux: Whether `fn` returns `(output, aux)`, where `aux` is not differentiated.

    Returns:
        `(output, jvp_fn)`, then `aux` if any. `jvp_fn(*tangents)` takes a pytree for each primal, and returns
        the tangent of the output.

    Note:
        It stops at `no_grad`, where `jvp` does not. It first spends two backward passes to check that no hook
        or custom backward clips the gradient, and raises `RematError` if one does.

    >>> y, jvp_fn = linearize(torch.square, torch.tensor([1.0, 2.0]))
    >>> jvp_fn(torch.ones(2))
    tensor([2., 4.])
    """
    check_callable(fn, "linearize")
    inputs = Differentiated(primals, tuple(range(len(primals))), "linearize", name="primals")
    if not inputs.tensors:
        raise ValueError("linearize: there is no tensor to differentiate")
    reached: list[Tensor] = []

    def check(output: Flat) -> None:
        check_differentiable(output, "linearize")
        reached.extend(output.tensors)

    token = is_linearizing.set(True)
    try:
        forward = ReversePass(Application(fn, primals, {}, inputs, has_aux, "linearize"), check)
    finally:
        is_linearizing.reset(token)

    def pull(cotangents: list[Tensor]) -> list[Tensor]:
        with opaque_backwards(reached) as opaque:
            gradients = forward.pull(cotangents, retain_graph=False, create_graph=True)
        if opaque:
            raise refuse_opaque(opaque[0], "linearize")
        return gradients

    ones = ([torch.ones_like(output) for output in forward.outputs],)
    again = lambda cotangents: forward.pull(list(cotangents), retain_graph=True, create_graph=False)
    checked = check_linear(again, forward.outputs, "linearize")
    transposed = ReversePass(
        Application(pull, ones, {}, Differentiated(ones, 0, "linearize"), False, "linearize"),
        lambda _: None,
        is_kept=True,
    )
    output, outputs, aux = forward.output, forward.outputs, forward.aux
    given, shapes = Flat(tuple(primals), "primals").drop_tensors(), [tensor.shape for tensor in inputs.tensors]
    dtypes = [tensor.dtype for tensor in inputs.tensors]

    @entry_point
    def jvp_fn(*tangents: Any) -> Any:
        directions = matching_tensors(given, shapes, tangents, "tangents", "linearize")
        directions = [direction.to(dtype) for direction, dtype in zip(directions, dtypes, strict=True)]
        return output.rebuild(
            checked(transposed.pull(directions, retain_graph=True)), derivative_leaves(output)
        )

    value = output.rebuild(outputs)
    return (value, jvp_fn, aux) if has_aux else (value, jvp_fn)
