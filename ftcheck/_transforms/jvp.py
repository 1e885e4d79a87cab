"""Forward mode: `jvp` and `hvp`."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ftcheck._transforms.common import Differentiated, check_callable, derivative_leaves, matching_tensors
from ftcheck._transforms.levels import Application, TangentPass, reverse_gradient
from ftcheck._util.interrupts import entry_point
from ftcheck._util.trees import Flat


@entry_point
def jvp(
    fn: Callable[..., Any],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    strict: bool = False,
    has_aux: bool = False,
) -> tuple[Any, ...]:
    """Run `fn(*primals)` in forward mode, for its derivative along `tangents`.

    Args:
        fn: A function from pytrees to a pytree.
        primals: A tuple of its arguments.
        tangents: A tuple of the same structure and shapes.
        strict: Whether an output that does not depend on the primals is an error.
        has_aux: Whether `fn` returns `(output, aux)`, where `aux` is not differentiated.

    Returns:
        `(output, tangent of the output)`, then `aux` if any.

    >>> import torch
    >>> jvp(torch.square, (torch.tensor(3.0),), (torch.tensor(1.0),))
    (tensor(9.), tensor(6.))
    """
    check_callable(fn, "jvp")
    for name, value in (("primals", primals), ("tangents", tangents)):
        if not isinstance(value, tuple | list):
            raise TypeError(
                f"jvp: {name} must be a tuple with an entry for each argument, got {type(value).__name__}"
            )
    inputs = Differentiated(primals, tuple(range(len(primals))), "jvp", name="primals")
    shapes = [tensor.shape for tensor in inputs.tensors]
    directions = matching_tensors(Flat(tuple(primals), "primals"), shapes, tuple(tangents), "tangents", "jvp")
    forward = TangentPass(Application(fn, primals, {}, inputs, has_aux, "jvp"), directions, strict)
    output = forward.output
    pair = output.rebuild(forward.outputs), output.rebuild(forward.tangents, derivative_leaves(output))
    return (*pair, forward.aux) if has_aux else pair


@entry_point
def hvp(fn: Callable[[Any], Any], x: Any, v: Any) -> Any:
    """A Hessian-vector product, by forward mode over reverse, with no Hessian formed.

    It stops wherever the gradient does, as at `no_grad`, so it equals a double backward pass.

    Args:
        fn: A function of one pytree that returns a real scalar tensor.
        x: The point.
        v: The vector, with the structure and shapes of `x`.

    Returns:
        The Hessian of `fn` at `x` times `v`, in the structure of `x`.

    >>> import torch
    >>> hvp(lambda x: x.pow(3).sum(), torch.tensor([1.0, 2.0]), torch.tensor([1.0, 1.0]))
    tensor([ 6., 12.])
    """
    check_callable(fn, "hvp")
    inputs = Differentiated((x,), 0, "hvp")
    directions = matching_tensors(Flat(x, "x"), [tensor.shape for tensor in inputs.tensors], v, "v", "hvp")

    def gradient(x: Any) -> list[Tensor]:
        call = Application(fn, (x,), {}, Differentiated((x,), 0, "hvp"), False, "hvp", stops_tangents=True)
        return reverse_gradient(call)[2]

    return inputs.arrange(
        TangentPass(Application(gradient, (x,), {}, inputs, False, "hvp"), directions).tangents
    )
