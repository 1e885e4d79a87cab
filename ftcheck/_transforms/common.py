"""What all transforms share: wrapping the user's function, and checking its arguments and results."""

import enum
import functools
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ftcheck._torch import functorch
from ftcheck._util.interrupts import entry_point
from ftcheck._util.trees import Flat, is_inexact

F = TypeVar("F", bound=Callable[..., Any])
Argnums = int | Sequence[int]


def check_callable(fn: object, transform: str, name: str = "fn") -> None:
    if not callable(fn):
        raise TypeError(f"{transform}: {name} must be callable, got {type(fn).__name__}")


def wraps(fn: Callable[..., Any]) -> Callable[[F], F]:
    """Give a transformed function the name, docstring and signature of `fn`, and make it an `entry_point`."""
    original = fn.forward if isinstance(fn, nn.Module) else fn
    # Copying `__dict__` would make torch.compile mistake the wrapper for a function that it compiled.
    return lambda wrapper: functools.update_wrapper(entry_point(wrapper), original, updated=())  # type: ignore[return-value]


def is_int(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def check_count(value: Any, name: str, least: int) -> None:
    if value is not None and not is_int(value):
        raise TypeError(f"{name} must be an int or None, got {value!r}")
    if value is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")


def checked_chunk_size(chunk_size: Any, transform: str) -> int | None:
    """As a Python int, since torch takes no numpy integer for a size."""
    check_count(chunk_size, f"{transform}: chunk_size", 1)
    return None if chunk_size is None else int(chunk_size)


def check_argnums(argnums: object, transform: str) -> None:
    positions = argnums if isinstance(argnums, tuple | list | range) else (argnums,)
    if not all(map(is_int, positions)):
        raise TypeError(f"{transform}: argnums must be an int or a sequence of ints, got {argnums!r}")
    if not positions:
        raise ValueError(f"{transform}: argnums must not be empty")


def is_array(leaf: object) -> bool:
    """A numpy array or the like, which a transform can neither differentiate nor map over."""
    return not isinstance(leaf, Tensor | type) and hasattr(leaf, "__array__") and getattr(leaf, "ndim", 0) > 0


def is_collection(leaf: object) -> bool:
    """A range, a data set, a loader or the like, whose elements a transform cannot take."""
    has_elements = isinstance(leaf, Iterable) or hasattr(type(leaf), "__getitem__")
    return has_elements and not isinstance(leaf, Tensor | str | bytes | type | torch.Size | enum.Enum)


def flat_result(tree: Any, name: str, transform: str) -> Flat:
    """What a function returns under the current level, none of whose wrappers may get out inside an object."""
    level = functorch.current_level()
    return Flat(tree, name).opened(lambda tensor: functorch.level_of(tensor) == level, transform)


def check_inexact(flat: Flat, transform: str, *, real: bool = False, advice: str = "") -> None:
    for index in flat.indices:
        dtype: torch.dtype = flat.leaves[index].dtype
        if not (dtype.is_floating_point or (dtype.is_complex and not real)):
            kinds = "real floating-point" if real else "floating-point or complex"
            raise TypeError(f"{transform}: {flat.path(index)} must be a {kinds} tensor, got {dtype}.{advice}")


def derivative_leaves(flat: Flat) -> list[Any]:
    """What a derivative has in place of leaves that are not tensors.

    They pass through, except for floats and arrays, which could be taken for their own derivatives.
    """
    inexact = lambda leaf: isinstance(leaf, numbers.Complex) and not isinstance(leaf, numbers.Integral)
    return [
        None if isinstance(leaf, Tensor) or inexact(leaf) or is_array(leaf) else leaf for leaf in flat.leaves
    ]


class Differentiated:
    """The arguments that `argnums` picks, as one list of tensors."""

    def __init__(
        self, args: Sequence[Any], argnums: Argnums, transform: str, *, name: str = "args", real: bool = False
    ) -> None:
        self._single = not isinstance(argnums, Sequence)
        self.positions = _positions(argnums, len(args), transform)
        self.flats = [Flat(args[i], f"{name}[{i}]") for i in self.positions]
        for flat in self.flats:
            advice = " Cast it, or pass it in an argument that is not differentiated."
            check_inexact(flat, transform, real=real, advice=advice)
            is_module = bool(flat.leaves) and isinstance(flat.leaves[0], nn.Module)
            if flat.indices or not is_module:
                flat.refuse_holders(is_inexact, transform)
            if flat.leaves and not flat.indices:
                kind = type(flat.leaves[0]).__name__
                hint = " For a module, see torch.func.functional_call." if is_module else ""
                raise TypeError(
                    f"{transform}: {flat.path(0)} must be a tensor to differentiate, got {kind}.{hint}"
                )
        self.tensors = [tensor for flat in self.flats for tensor in flat.tensors]

    def substitute(self, args: Sequence[Any], tensors: Sequence[Tensor]) -> list[Any]:
        """`args` with these tensors in place of the differentiated ones."""
        result, remaining = list(args), iter(tensors)
        for position, flat in zip(self.positions, self.flats, strict=True):
            result[position] = flat.rebuild([next(remaining) for _ in flat.indices])
        return result

    def arrange(self, derivatives: Sequence[Any]) -> Any:
        """One derivative for each tensor, in the structure of the arguments."""
        remaining = iter(derivatives)
        trees = [
            flat.rebuild([next(remaining) for _ in flat.indices], derivative_leaves(flat))
            for flat in self.flats
        ]
        return trees[0] if self._single else tuple(trees)


def _positions(argnums: Argnums, count: int, transform: str) -> list[int]:
    given = argnums if isinstance(argnums, Sequence) else (argnums,)
    if any(not -count <= i < count for i in given):
        raise ValueError(f"{transform}: argnums={argnums} is out of range for {count} positional argument(s)")
    positions = [int(i) % count for i in given]
    if len(set(positions)) < len(positions):
        raise ValueError(f"{transform}: argnums={argnums} names an argument twice")
    return positions


def split_aux(result: Any, has_aux: bool, transform: str) -> tuple[Any, Any]:
    if not has_aux:
        return result, None
    if not isinstance(result, tuple) or len(result) != 2:
        got = f"a tuple of {len(result)}" if isinstance(result, tuple) else type(result).__name__
        raise TypeError(f"{transform}: with has_aux=True, fn must return a pair (output, aux), got {got}")
    return result[0], result[1]


def matching_tensors(
    flat: Flat, shapes: Sequence[torch.Size], tree: Any, name: str, transform: str
) -> list[Tensor]:
    """The tangents or cotangents that `tree` holds for the tensors of `flat`."""
    Flat(tree, name).refuse_holders(is_inexact, transform)
    leaves = flat.match(tree, name)
    for index, shape in zip(flat.indices, shapes, strict=True):
        leaf = leaves[index]
        if is_inexact(leaf) and leaf.shape == shape:
            continue
        path = name + flat.path(index).removeprefix(flat.name)
        if isinstance(leaf, Tensor) and leaf.shape != shape:
            raise ValueError(
                f"{transform}: {path} has shape {list(leaf.shape)}, but {flat.path(index)} has {list(shape)}"
            )
        got = leaf.dtype if isinstance(leaf, Tensor) else type(leaf).__name__
        raise TypeError(f"{transform}: {path} must be a floating-point or complex tensor, got {got}")
    return [leaves[index] for index in flat.indices]
