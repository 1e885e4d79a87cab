"""`jet` and `laplacian`."""

import itertools
import numbers
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, ParamSpec

import torch
from torch import Tensor

from ftcheck._program.collective import unit_vectors
from ftcheck._torch.dispatch import is_tracing
from ftcheck._transforms.batching.vmap import vmap
from ftcheck._transforms.common import (
    Argnums,
    Differentiated,
    check_argnums,
    check_callable,
    derivative_leaves,
    flat_result,
    matching_tensors,
    wraps,
)
from ftcheck._transforms.copies import copyable
from ftcheck._transforms.jacobians import first_example
from ftcheck._transforms.jvp import jvp
from ftcheck._transforms.levels import check_has_tensors
from ftcheck._transforms.taylor.mode import Taylor
from ftcheck._transforms.taylor.stacks import Coefficients, Collapsed, StackKind
from ftcheck._transforms.taylor.yielding import GivesWay
from ftcheck._util.interrupts import entry_point
from ftcheck._util.state import RandomState
from ftcheck._util.trees import Flat

P = ParamSpec("P")


def _push(
    kind: StackKind, fn: Callable[[Sequence[Tensor]], Any], xs: list[Tensor], stacks: list[Tensor], name: str
) -> tuple[Flat, list[Tensor], list[Tensor]]:
    """The structure of the output, its tensors, and their stacks."""
    outputs, modes = list[Flat](), list[Taylor]()

    def flat_fn(*tensors: Tensor) -> list[Tensor]:
        copies = [tensor.clone() for tensor in tensors]  # it may write to them, and then be called again
        check_has_tensors(output := flat_result(fn(copies), "output", name), name)
        found = output.tensors
        outputs[:] = [output.drop_tensors()]
        return found

    def in_the_mode(*tensors: Tensor) -> list[Tensor]:
        modes.append(Taylor(kind, len(stacks[0])))
        with modes[-1].entered() if kind.order > 1 else nullcontext():
            return flat_fn(*tensors)

    def along(rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        values, tangents = jvp(in_the_mode, tuple(xs), tuple(rows))
        return list(map(first_example, values)), tangents

    if not xs:
        raise ValueError(f"{name}: there is no tensor to differentiate")
    random = None if is_tracing() else RandomState(x.device for x in xs)
    try:
        found = vmap(along, out_dims=(None, 0), randomness="same")(stacks)
    except GivesWay as signal:
        if signal.args[0] not in modes:
            raise
        found = None
    if found is None:  # out here, the traceback has let go of the first call's tensors
        if random is not None:
            random.rewind()
        found = kind.by_jvps(flat_fn, xs, stacks)
    return outputs[0], *found


@entry_point
def jet(
    fn: Callable[..., Any], primals: Sequence[Any], series: Sequence[Sequence[Any]]
) -> tuple[Any, list[Any]]:
    """The derivatives of `fn` along a curve, up to any order, for work that grows with the square of the order.

    Args:
        fn: A function from pytrees to a pytree.
        primals: A tuple of its arguments, which is the curve's point at 0.
        series: For each argument, a list of the curve's first, second and further derivatives at 0. Each is
            like that argument, or is a number for all its elements.

    Returns:
        `(output, derivatives)`, where `derivatives[n - 1]` is like the output, and holds its nth derivative.

    >>> jet(torch.exp, (torch.tensor(0.0),), ([2, 0, 0],))
    (tensor(1.), [tensor(2.), tensor(4.), tensor(8.)])
    """
    check_callable(fn, "jet")
    if not isinstance(primals, tuple | list):
        raise TypeError(
            f"jet: primals must be a tuple with an entry for each argument, got {type(primals).__name__}"
        )
    inputs = Differentiated(primals, tuple(range(len(primals))), "jet", name="primals")
    if not (order := _order_of(series, len(primals))):
        return fn(*primals), []
    kind, stacks = Coefficients(order), list[Tensor]()
    for i, (flat, terms) in enumerate(zip(inputs.flats, series, strict=True)):
        rows = [_like(flat, term, f"series[{i}][{n}]") for n, term in enumerate(terms)]
        stacks += map(kind.stack_of, zip(*rows, strict=True))
    call = lambda tensors: fn(*inputs.substitute(primals, tensors))
    output, values, found = _push(kind, call, inputs.tensors, stacks, "jet")
    orders = zip(*map(kind.derivatives_of, found), strict=True)
    return output.rebuild(values), [output.rebuild(list(rows), derivative_leaves(output)) for rows in orders]


def _order_of(series: Any, count: int) -> int:
    if not isinstance(series, tuple | list) or len(series) != count:
        raise TypeError(f"jet: series must be a tuple with a list of terms for each of the {count} primals")
    for i, terms in enumerate(series):
        if not (isinstance(terms, tuple | list) or (isinstance(terms, Tensor) and terms.dim())):
            raise TypeError(f"jet: series[{i}] must be a list of terms, got {type(terms).__name__}")
        if len(terms) != len(series[0]):
            raise TypeError(f"jet: series[{i}] has {len(terms)} terms, but series[0] has {len(series[0])}")
    return len(series[0]) if series else 0


def _like(flat: Flat, term: Any, name: str) -> list[Tensor]:
    """One term of a series, for each tensor of its primal."""
    if isinstance(term, numbers.Number):
        return [torch.full(x.shape, term, dtype=x.dtype, device=x.device) for x in flat.tensors]  # type: ignore[call-overload]
    try:
        tensors = matching_tensors(flat, [x.shape for x in flat.tensors], term, name, "jet")
    except ValueError as error:
        raise TypeError(str(error)) from None
    return [tensor.to(x.dtype) for tensor, x in zip(tensors, flat.tensors, strict=True)]


@copyable
def laplacian(fn: Callable[P, Any], argnums: Argnums = 0) -> Callable[P, Any]:
    """The sum of the second derivatives along all elements of an argument, in one forward pass.

    Args:
        fn: A function from pytrees to a pytree.
        argnums: Which positional argument to differentiate, or a tuple of them, to sum over all.

    Returns:
        A function that gives the Laplacian of each element of the output, in the structure of the output.

    >>> laplacian(lambda x: x.square().sum())(torch.ones(3))
    tensor(6.)
    """
    check_callable(fn, "laplacian")
    check_argnums(argnums, "laplacian")

    @wraps(fn)
    def summed(*args: Any, **kwargs: Any) -> Any:
        inputs = Differentiated(args, argnums, "laplacian", real=True)
        *starts, total = itertools.accumulate((x.numel() for x in inputs.tensors), initial=0)
        stacks = [_unit_rows(x, start, total + 1) for x, start in zip(inputs.tensors, starts, strict=True)]
        call = lambda tensors: fn(*inputs.substitute(args, tensors), **kwargs)
        with unit_vectors("laplacian"):
            output, _, found = _push(Collapsed(), call, inputs.tensors, stacks, "laplacian")
        return output.rebuild([2 * stack[-1] for stack in found], derivative_leaves(output))

    return summed


def _unit_rows(x: Tensor, start: int, count: int) -> Tensor:
    """Row `start + i` has a one at element i."""
    rows, columns = (torch.arange(size, device=x.device) for size in (count, x.numel()))
    return (rows[:, None] == columns + start).to(x.dtype).view(count, *x.shape)
