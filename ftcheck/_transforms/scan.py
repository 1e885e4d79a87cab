"""`scan`: a loop whose backward pass holds a bounded number of carries.

The loop is a nest of regions, laid out by the binomial schedule.
"""

import math
import numbers
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ftcheck._plan.binomial import first_segment, repeats
from ftcheck._torch.compiler import graph_break
from ftcheck._torch.tracing import NEEDS_DATA, fake_tensors
from ftcheck._transforms.common import check_callable, is_array, is_int
from ftcheck._transforms.remat import rematerialize
from ftcheck._util.trees import Flat
from ftcheck.policies import save_nothing

Carry = TypeVar("Carry")

_MOST_SWEEPS = 100  # each is one more level of nested regions


class _Loop:
    """The loop's state. No stack frame holds a carry, so only the checkpoints do."""

    def __init__(
        self, step: Callable[[Any, Any], Any], init: Any, xs: Flat, length: int, reverse: bool
    ) -> None:
        self.step, self.carry, self.xs = step, init, xs
        self.order = iter(reversed(range(length)) if reverse else range(length))
        self.slices = [tensor.unbind() for tensor in xs.tensors]  # indexing would make backward quadratic
        self.ys: list[Flat] = []

    def advance(self) -> None:
        at = next(self.order)
        self.carry, y = _checked_step(self.step, self.carry, self.xs.rebuild(each[at] for each in self.slices))
        flat = Flat(y, "y")
        for index in flat.indices:  # a view of the carry would hold all of it, and see later writes to it
            flat.leaves[index] = flat.leaves[index].clone()
        self.ys.append(flat)

    def sweep(self, length: int, checkpoints: int) -> None:
        """Take `length` steps as a row of regions, each laid out with the checkpoints that are left."""
        while length > 0:
            steps = first_segment(length, checkpoints) if length > 1 else 1
            body, args = (self.advance, ()) if steps == 1 else (self.sweep, (steps, checkpoints))
            rematerialize(body, save_nothing, False, args, {})
            length, checkpoints = length - steps, checkpoints - 1


def _summary(leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"
    return "None" if leaf is None else type(leaf).__name__


def _check_alike(before: Flat, after: Any, name: str, rule: str) -> None:
    try:
        leaves = before.match(after, name)
        Flat(after, name).match(before.rebuild(before.tensors), before.name)
    except ValueError as error:
        raise TypeError(f"scan: {rule}, but {error}") from None
    for index, (old, new) in enumerate(zip(before.leaves, leaves, strict=True)):
        is_scalar = isinstance(new, numbers.Number) or (isinstance(new, Tensor) and new.dim() == 0)
        if _summary(old) != _summary(new) and not (isinstance(old, numbers.Number) and is_scalar):
            path = before.path(index)
            raise TypeError(
                f"scan: {rule}, but {path} is {_summary(old)} and {name}{path.removeprefix(before.name)} "
                f"is {_summary(new)}"
            )


def _checked_step(step: Callable[[Any, Any], Any], carry: Any, x: Any) -> tuple[Any, Any]:
    before = Flat(carry, "carry")
    result = step(carry, x)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"scan: step must return a pair (carry, y), got {_summary(result)}")
    after = Flat(result[0], "new_carry")
    if after.spec != before.spec or list(map(_summary, after.leaves)) != list(map(_summary, before.leaves)):
        _check_alike(before, result[0], "new_carry", "the carry must keep its structure, shapes and dtypes")
    return result[0], result[1]


def _stack(ys: list[Flat]) -> Any:
    first = ys[0]
    summaries = list(map(_summary, first.leaves))
    for y in ys:
        if y.spec != first.spec or list(map(_summary, y.leaves)) != summaries:
            _check_alike(first, y.rebuild(y.tensors), "later_y", "every step must give the same kind of y")
    return first.spec.unflatten(_stack_leaf([y.leaves[i] for y in ys], first, i) for i in range(len(summaries)))


def _stack_leaf(values: list[Any], first: Flat, index: int) -> Any:
    if isinstance(values[-1], Tensor | numbers.Number):
        return torch.stack([each if isinstance(each, Tensor) else torch.tensor(each) for each in values])
    if is_array(values[0]) or any(each != values[0] for each in values):
        raise TypeError(f"scan: {first.path(index)} must be a tensor to be stacked, got {_summary(values[0])}")
    return values[0]


def _no_ys(step: Callable[[Any, Any], Any], init: Any, xs: Flat) -> Any:
    """With no step to take, only a trial can show what `ys` looks like. Fake tensors keep it harmless."""
    carry = Flat(init, "init")
    with torch.no_grad(), fake_tensors():
        x = xs.rebuild(tensor.new_empty(tensor.shape[1:]) for tensor in xs.tensors)
        try:
            _, y = _checked_step(step, carry.rebuild(tensor.clone() for tensor in carry.tensors), x)
        except NEEDS_DATA:
            return None
        ys = Flat(_stack([Flat(y, "y")]), "ys")
        kinds = [(tensor.shape[1:], tensor.dtype, tensor.device) for tensor in ys.tensors]
    return ys.rebuild(torch.empty(0, *shape, dtype=dtype, device=device) for shape, dtype, device in kinds)


def _length(xs: Flat, length: int | None) -> int:
    lengths = {} if length is None else {"length": length}
    for index, leaf in enumerate(xs.leaves):
        if is_array(leaf) or isinstance(leaf, numbers.Number):
            raise TypeError(f"scan: {xs.path(index)} must be a tensor to scan over, got {_summary(leaf)}")
        if isinstance(leaf, Tensor):
            if leaf.dim() == 0:
                raise ValueError(f"scan: {xs.path(index)} is a scalar, which has no dimension to scan over")
            lengths[f"the length of {xs.path(index)}"] = leaf.shape[0]
    if not lengths:
        raise ValueError("scan: pass length, or xs with a tensor in it")
    (first, count), *others = lengths.items()
    for other, different in others:
        if different != count:
            raise ValueError(f"scan: lengths must be equal, but {first} is {count} and {other} is {different}")
    return count


def _check_count(value: Any, name: str, least: int) -> None:
    if value is not None and not is_int(value):
        raise TypeError(f"scan: {name} must be an int or None, got {value!r}")
    if value is not None and value < least:
        raise ValueError(f"scan: {name} must be at least {least}, got {value}")


@graph_break
def scan(
    step: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: Any = None,
    *,
    length: int | None = None,
    reverse: bool = False,
    checkpoints: int | None = None,
) -> tuple[Carry, Any]:
    """Loop `carry, y = step(carry, x)` over the first dimension of `xs`.

    Args:
        step: Called once for each step. The carry must keep its structure, shapes and dtypes.
        init: The first carry.
        xs: A pytree of tensors of one length, or None with `length`.
        length: The number of steps.
        reverse: Go from the last element to the first. The ys stay in the order of `xs`.
        checkpoints: The most carries to hold for the backward pass. The default is 1.5 log2(length).

    Returns:
        `(carry, ys)`: the last carry, and the ys stacked along a new first dimension.

    >>> scan(lambda total, x: (total + x, total), torch.tensor(0), torch.tensor([1, 2, 3]))
    (tensor(6), tensor([0, 1, 3]))
    """
    check_callable(step, "scan", "step")
    _check_count(length, "length", 0)
    _check_count(checkpoints, "checkpoints", 1)
    flat = Flat(xs, "xs")
    length = _length(flat, length)
    if length == 0:
        return init, _no_ys(step, init, flat)
    checkpoints = checkpoints or max(1, math.ceil(1.5 * math.log2(length)))
    if repeats(length, checkpoints) > _MOST_SWEEPS:
        least = next(more for more in range(checkpoints, length) if repeats(length, more) <= _MOST_SWEEPS)
        raise ValueError(
            f"scan: checkpoints={checkpoints} would repeat some of {length} steps more than {_MOST_SWEEPS} "
            f"times. Pass at least {least}."
        )
    loop = _Loop(step, init, flat, length, reverse)
    loop.sweep(length, checkpoints)
    return loop.carry, _stack(loop.ys[::-1] if reverse else loop.ys)
