"""Reverse mode: `grad`, `value_and_grad` and `vjp`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, ParamSpec, get_args

from torch import Tensor

from ftcheck._torch import functorch
from ftcheck._transforms.common import (
    Argnums,
    Differentiated,
    check_argnums,
    check_callable,
    check_inexact,
    matching_tensors,
    wraps,
)
from ftcheck._transforms.copies import copyable
from ftcheck._transforms.levels import Application, ReversePass, check_has_tensors, reverse_gradient
from ftcheck._transforms.mixed.gradient import mixed_gradient
from ftcheck._transforms.remat import remat
from ftcheck._util.interrupts import entry_point
from ftcheck._util.trees import Flat
from ftcheck.policies import save_everything

P = ParamSpec("P")
Mode = Literal["reverse", "mixed"]

_may_outlive = ContextVar("may_outlive", default=False)


@contextmanager
def pullbacks_may_outlive_their_levels() -> Iterator[None]:
    """torch takes the wrapper of one exited level off a saved tensor. A region takes off any number."""
    token = _may_outlive.set(functorch.current_level() > 0)
    try:
        yield
    finally:
        _may_outlive.reset(token)


def check_differentiable(output: Flat, transform: str, real: bool = False) -> None:
    check_has_tensors(output, transform)
    check_inexact(output, transform, real=real, advice=" Return it as aux, with has_aux=True.")


def _evaluator(
    fn: Callable[..., Any], argnums: Argnums, has_aux: bool, mode: Mode, transform: str
) -> Callable[[Any, Any], tuple[Tensor, Any, Any]]:
    """A function from the arguments to the value, the aux and the gradients."""
    check_callable(fn, transform)
    check_argnums(argnums, transform)
    if mode not in get_args(Mode):
        raise ValueError(f"{transform}: mode must be 'reverse' or 'mixed', got {mode!r}")
    differentiate = mixed_gradient if mode == "mixed" else reverse_gradient

    def evaluate(args: Any, kwargs: Any) -> tuple[Tensor, Any, Any]:
        inputs = Differentiated(args, argnums, transform)
        value, aux, gradients = differentiate(Application(fn, args, kwargs, inputs, has_aux, transform))
        return value, aux, inputs.arrange(gradients)

    return evaluate


@copyable
def grad(
    fn: Callable[P, Any], argnums: Argnums = 0, has_aux: bool = False, *, mode: Mode = "reverse"
) -> Callable[P, Any]:
    """The gradient of a scalar function.

    Args:
        fn: A function of pytrees that returns a real scalar tensor.
        argnums: Which positional argument to differentiate, or a tuple of them.
        has_aux: Whether `fn` returns `(loss, aux)`, where `aux` is not differentiated.
        mode: How an outer level differentiates this gradient. "reverse" records the backward pass. "mixed"
            saves only the inputs, and later calls `fn` again for one forward-over-reverse pass.

    Returns:
        A function with the arguments of `fn`. It gives the gradients in the structure of the arguments that
        `argnums` picks, or `(gradients, aux)`.

    Note:
        In mixed mode, the second call is handed the first one's tensors, constants, random numbers and
        autocast, and what it does to Python state is undone. It refuses a second call that takes another
        path, an iterator within reach, a change to a numpy array of over 65,536 elements, `torch.vmap` over a
        closed-over tensor that needs a gradient, an op with no forward derivative, a write to a large
        argument, and random ops under an outer `jacrev` without `chunk_size=1`. The graph holds `fn` until
        its backward pass has run.

        On a GPU, if the second call gives another result and nothing shows why, that gradient is NaN and the
        next call raises. In a CUDA graph's capture, mixed mode is reverse mode.

    >>> grad(lambda p: p["w"].square().sum())({"w": torch.tensor([1.0, 2.0])})
    {'w': tensor([2., 4.])}
    """
    evaluate = _evaluator(fn, argnums, has_aux, mode, "grad")

    @wraps(fn)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        _, aux, gradients = evaluate(args, kwargs)
        return (gradients, aux) if has_aux else gradients

    return gradient


@copyable
def value_and_grad(
    fn: Callable[P, Any], argnums: Argnums = 0, has_aux: bool = False, *, mode: Mode = "reverse"
) -> Callable[P, tuple[Any, Any]]:
    """The value of a scalar function and its gradient, from one forward pass.

    Args:
        fn: A function of pytrees that returns a real scalar tensor.
        argnums: Which positional argument to differentiate, or a tuple of them.
        has_aux: Whether `fn` returns `(loss, aux)`, where `aux` is not differentiated.
        mode: As for `grad`.

    Returns:
        A function that gives `(value, gradients)`, or `((value, aux), gradients)`.

    >>> value_and_grad(torch.square)(torch.tensor(3.0))
    (tensor(9.), tensor(6.))
    """
    evaluate = _evaluator(fn, argnums, has_aux, mode, "value_and_grad")

    @wraps(fn)
    def both(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        value, aux, gradients = evaluate(args, kwargs)
        return (value, aux) if has_aux else value, gradients

    return both


@entry_point
def vjp(fn: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Run `fn(*primals)`, and get a function that multiplies cotangents by its Jacobian.

    Args:
        fn: A function from pytrees to a pytree.
        *primals: Its arguments, all of which are differentiated.
        has_aux: Whether `fn` returns `(output, aux)`, where `aux` is not differentiated.

    Returns:
        `(output, pullback)`, then `aux` if any. `pullback(cotangents, retain_graph=True, create_graph=None)`
        takes a pytree like the output, and returns a tuple with an entry for each primal.

    >>> y, pullback = vjp(torch.square, torch.tensor([1.0, 2.0]))
    >>> pullback(torch.ones(2))
    (tensor([2., 4.]),)
    """
    check_callable(fn, "vjp")
    inputs = Differentiated(primals, tuple(range(len(primals))), "vjp", name="primals")
    fn = remat(fn, policy=save_everything) if _may_outlive.get() else fn
    reverse = ReversePass(
        Application(fn, primals, {}, inputs, has_aux, "vjp"),
        lambda out: check_differentiable(out, "vjp"),
        is_kept=True,
    )
    output, shapes = reverse.output.rebuild(reverse.outputs), [output.shape for output in reverse.outputs]

    @entry_point
    def pullback(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        tensors = matching_tensors(reverse.output, shapes, cotangents, "cotangents", "vjp")
        return inputs.arrange(reverse.pull(tensors, retain_graph, create_graph))

    return (output, pullback, reverse.aux) if has_aux else (output, pullback)
