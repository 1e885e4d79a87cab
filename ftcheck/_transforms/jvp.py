"""Forward mode: `jvp` and `hvp`."""

from collections.abc import Callable, Sequence
from typing import Any

from ftcheck._torch.compiler import graph_break
from ftcheck._transforms.common import Differentiated, check_callable, derivative_leaves, matching_tensors
from ftcheck._transforms.grad import grad
from ftcheck._transforms.levels import Call, Forward
from ftcheck._tree import Flat


@graph_break
def jvp(
    fn: Callable[..., Any],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    strict: bool = False,
    has_aux: bool = False,
) -> tuple[Any, ...]:
    """Run `fn(*primals)`, and return `(output, its derivative along tangents)`, then `aux` if any.

    With `strict`, an output that does not depend on the primals is an error.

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
    forward = Forward(Call(fn, primals, {}, inputs, has_aux, "jvp"), directions, strict)
    output = forward.output
    pair = output.rebuild(forward.outputs), output.rebuild(forward.tangents, derivative_leaves(output))
    return (*pair, forward.aux) if has_aux else pair


@graph_break
def hvp(fn: Callable[[Any], Any], x: Any, v: Any) -> Any:
    """The Hessian of scalar `fn` at `x`, times `v`: forward mode over reverse, with no Hessian formed.

    >>> import torch
    >>> hvp(lambda x: x.pow(3).sum(), torch.tensor([1.0, 2.0]), torch.tensor([1.0, 1.0]))
    tensor([ 6., 12.])
    """
    check_callable(fn, "hvp")
    inputs = Differentiated((x,), 0, "hvp")
    directions = matching_tensors(Flat(x, "x"), [tensor.shape for tensor in inputs.tensors], v, "v", "hvp")
    return inputs.arrange(Forward(Call(grad(fn), (x,), {}, inputs, False, "hvp"), directions).tangents)
