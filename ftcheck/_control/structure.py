"""What a step must return, and how its ys are stacked."""

import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ftcheck._control.stream import FROM_A_LOADER, Stream
from ftcheck._guard.failures import Mismatch
from ftcheck._torch.compilers.tracing import NEEDS_DATA, fake_tensors
from ftcheck._transforms.common import is_array, is_collection
from ftcheck._util.objects import is_record
from ftcheck._util.trees import Flat

Step = Callable[[Any, Any], Any]

KEEP_THE_CARRY = "the carry must keep its structure, shapes and dtypes"


def summary(leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"
    return "None" if leaf is None else type(leaf).__name__


def is_double(tensors: Iterable[Tensor]) -> bool:
    return any(tensor.dtype in (torch.float64, torch.complex128) for tensor in tensors)


def scalar(number: Any, beside: Sequence[Tensor]) -> Tensor:
    """On the device of those tensors, and in double precision if one of them is."""
    dtype = {float: torch.float64, complex: torch.complex128}.get(type(number)) if is_double(beside) else None
    return torch.tensor(number, dtype=dtype, device=beside[0].device if beside else None)


def arrange_alike(before: Flat, after: Flat, rule: str) -> None:
    """`after` is left with its leaves in the order of `before`."""
    try:
        after.arrange_like(before)
    except ValueError as error:
        raise Mismatch(f"{rule}, but {error}") from None


def check_alike(before: Flat, after: Flat, rule: str) -> None:
    """As `arrange_alike`, for shapes and dtypes too. A number may have become any scalar."""
    arrange_alike(before, after, rule)
    for index, (old, new) in enumerate(zip(before.leaves, after.leaves, strict=True)):
        is_scalar = isinstance(new, numbers.Number) or (isinstance(new, Tensor) and new.dim() == 0)
        if summary(old) != summary(new) and not (isinstance(old, numbers.Number) and is_scalar):
            raise Mismatch(
                f"{rule}, but {before.path(index)} is {summary(old)} and {after.path(index)} is {summary(new)}"
            )


def checked_step(step: Step, carry: Any, x: Any) -> tuple[Any, Any]:
    before = Flat(carry, "carry")
    return checked_result(before, step(carry, x))


def checked_result(before: Flat, result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"scan: step must return a pair (carry, y), got {summary(result)}")
    check_alike(before, Flat(result[0], "new_carry"), f"scan: {KEEP_THE_CARRY}")
    return result[0], result[1]


def _with_objects_opened(y: Any) -> Flat:
    return Flat(y, "y").opened(lambda _: True, "scan", only=lambda leaf: not isinstance(leaf, nn.Module))


def copied(y: Any) -> Flat:
    """A view of the carry would hold all of it, and see later writes to it."""
    flat = _with_objects_opened(y)
    for index in flat.indices:
        flat.leaves[index] = flat.leaves[index].clone()
    return flat


def stack(ys: list[Flat], reverse: bool = False) -> Any:
    """`ys` are in the order of the steps."""
    first = ys[0]
    for y in ys[1:]:
        y.name = "later_y"
        check_alike(first, y, "scan: every step must give the same kind of y")
    columns = zip(*(y.leaves for y in (ys[::-1] if reverse else ys)), strict=True)
    return first.spec.unflatten(_stack_leaf(list(column), first, i) for i, column in enumerate(columns))


def _stack_leaf(values: list[Any], first: Flat, index: int) -> Any:
    if isinstance(values[-1], Tensor | numbers.Number):
        like = next((value for value in values if isinstance(value, Tensor)), None)
        return torch.stack([_as_tensor(value, like) for value in values])
    if is_array(values[0]) or any(value != values[0] for value in values):
        raise TypeError(f"scan: {first.path(index)} must be a tensor to be stacked, got {summary(values[0])}")
    return values[0]


def _as_tensor(value: Any, like: Tensor | None) -> Tensor:
    """A number takes the precision and the device of the tensors beside it."""
    if isinstance(value, Tensor):
        return value
    if like is None:
        return torch.tensor(value)
    return torch.tensor(value, dtype=torch.result_type(like.new_empty(1), value), device=like.device)


def join(first: Flat, later: Any, reverse: bool) -> Any:
    """The y of one step, with the stacked ys of the steps after it."""
    rest = _with_objects_opened(later)
    second = _with_objects_opened(rest.rebuild(tensor[0] for tensor in rest.tensors))
    heads = _with_objects_opened(stack([first, second]))
    pairs = zip(heads.tensors, rest.arrange_like(heads).tensors, strict=True)
    return heads.rebuild(torch.cat([tail, head[:1]] if reverse else [head[:1], tail]) for head, tail in pairs)


def no_ys(step: Step, init: Any, xs: Flat) -> Any:
    """With no step to take, only a trial can show what `ys` looks like. Fake tensors keep it harmless."""
    carry = Flat(init, "init")
    with torch.no_grad(), fake_tensors():
        x = xs.rebuild(tensor.new_empty(tensor.shape[1:]) for tensor in xs.tensors)
        try:
            _, y = checked_step(step, carry.rebuild(tensor.clone() for tensor in carry.tensors), x)
        except NEEDS_DATA:
            return None
        ys = _with_objects_opened(stack([copied(y)]))
        kinds = [(tensor.shape[1:], tensor.dtype, tensor.device) for tensor in ys.tensors]
    return ys.rebuild(torch.empty(0, *shape, dtype=dtype, device=device) for shape, dtype, device in kinds)


def flat_xs(xs: Any) -> Flat:
    """Whatever is no tensor goes whole to every step, so it must not look like something to scan over."""
    flat = Flat(xs, "xs").opened(lambda _: True, "scan", only=is_record)
    for index, leaf in enumerate(flat.leaves):
        if isinstance(leaf, DataLoader | IterableDataset | Iterator):
            raise TypeError(
                f"scan: {flat.path(index)} is a {summary(leaf)}, which is read once. {FROM_A_LOADER}"
            )
        if is_array(leaf) or is_collection(leaf) or isinstance(leaf, numbers.Number):
            advice = "Use torch.arange." if isinstance(leaf, range) else "Stack its elements into tensors."
            advice = "Use ftcheck.stream." if isinstance(leaf, Dataset) else advice
            advice = "Close over a constant." if isinstance(leaf, numbers.Number) else advice
            raise TypeError(
                f"scan: {flat.path(index)} must be a tensor to scan over, got {summary(leaf)}. {advice}"
            )
    for index in flat.holders(lambda _: True, only=lambda leaf: type(leaf) is not Stream):
        flat.refuse(index, "scan", "If all steps share it, let the step close over it.")
    return flat


def length_of(xs: Flat, length: int | None) -> int:
    lengths = {} if length is None else {"length": length}
    for index, leaf in enumerate(xs.leaves):
        if isinstance(leaf, Tensor):
            if leaf.dim() == 0:
                raise ValueError(f"scan: {xs.path(index)} is a scalar, which has no dimension to scan over")
            lengths[f"the length of {xs.path(index)}"] = leaf.shape[0]
        elif type(leaf) is Stream and leaf.length is not None:
            lengths[f"the length of {xs.path(index)}"] = leaf.length
    if not lengths:
        raise ValueError("scan: pass length, or xs with a tensor or a stream of some length in it")
    (first, count), *others = lengths.items()
    for other, different in others:
        if different != count:
            raise ValueError(f"scan: lengths must be equal, but {first} is {count} and {other} is {different}")
    return count
