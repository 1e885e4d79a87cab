"""Copy a function with its closure as it is now, so that calling it later means the same."""

import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import optree

_CONTAINERS = (dict, list, tuple)


def frozen(fn: Any, replace: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    """Later changes to the variables and plain containers that `fn` closes over do not reach the copy.

    `replace` maps each leaf found there.
    """
    return _copy(fn, replace, {})


def _copy(value: Any, replace: Callable[[Any], Any], copies: dict[int, Any]) -> Any:
    if id(value) in copies:
        return copies[id(value)]
    if type(value) in _CONTAINERS:
        with suppress(RecursionError):  # a container that holds itself is shared as it is
            is_leaf = lambda node: type(node) not in _CONTAINERS
            copy = lambda leaf: _copy(leaf, replace, copies)
            return copies.setdefault(id(value), optree.tree_map(copy, value, is_leaf=is_leaf))
    if not isinstance(value, types.FunctionType) or not value.__closure__:
        return replace(value)
    cells = tuple(copies.setdefault(id(cell), types.CellType()) for cell in value.__closure__)
    fn = types.FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, cells)
    fn.__kwdefaults__, fn.__dict__, copies[id(value)] = value.__kwdefaults__, value.__dict__, fn
    for cell, original in zip(cells, value.__closure__, strict=True):
        with suppress(ValueError):  # the variable is not bound yet
            cell.cell_contents = _copy(original.cell_contents, replace, copies)
    return fn
