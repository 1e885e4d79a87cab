"""Notice when the Python state that a function can reach has changed since its capture."""

import functools
import operator
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor

from ftcheck._torch.tensors import kind_of, version

Read = Callable[[], Any]
Place = tuple[int, Any]  # the id of a container, and a key in it

_SCALARS = (bool, int, float, complex, str, bytes, type(None))
_LIBRARIES = {"torch", "ftcheck", "optree", "numpy", *sys.stdlib_module_names}
_MOST_PLACES = 20_000  # nearest first; a data set in a list must not make each call slow
_LONGEST = 1000


def _is_users(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in _LIBRARIES


def _names_used(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_used(constant)


def _entry(container: Any, key: Any) -> tuple[Place, Read]:
    return (id(container), key), functools.partial(operator.getitem, container, key)


def _attribute(owner: Any, name: str) -> tuple[Place, Read]:
    return (id(owner), name), functools.partial(getattr, owner, name)


def _has_users_attributes(value: Any) -> bool:
    cls = type(value)
    holds_settings = _is_users(cls.__module__) or callable(value) or cls.__name__.endswith("Namespace")
    return holds_settings and hasattr(value, "__dict__") and not isinstance(value, types.ModuleType)


def _places_in(value: Any) -> Iterator[tuple[Place, Read]]:
    if isinstance(value, Tensor):
        if kind_of(value).versioned:
            yield (id(value), version), functools.partial(version, value)
    elif isinstance(value, types.FunctionType):
        yield from (_attribute(cell, "cell_contents") for cell in value.__closure__ or ())
        if _is_users(value.__globals__.get("__name__")):
            yield from (_attribute(value, name) for name in ("__defaults__", "__kwdefaults__"))
            names = set(_names_used(value.__code__))
            used = [value.__globals__[name] for name in names if name in value.__globals__]
            modules = [each for each in used if isinstance(each, types.ModuleType) and _is_users(each.__name__)]
            for scope in (value.__globals__, *map(vars, modules)):
                yield from (_entry(scope, name) for name in names if name in scope)
    elif isinstance(value, types.MethodType):
        yield from (_attribute(value, name) for name in ("__self__", "__func__"))
    elif isinstance(value, functools.partial):
        yield from (_attribute(value, name) for name in ("func", "args", "keywords"))
    elif isinstance(value, dict | list | tuple):
        if value or type(value) in (dict, list):  # a module's empty hook tables are most of its state
            yield (id(value), len), value.__len__
        if len(value) <= _LONGEST:
            yield from (
                _entry(value, key) for key in (list(value) if isinstance(value, dict) else range(len(value)))
            )
    elif isinstance(value, type):
        if _is_users(value.__module__):
            yield from (
                _entry(vars(value), name) for name in vars(value) if name[:2] != "__" or name == "__call__"
            )
    elif hasattr(value, "__array_interface__"):
        if value.size <= _LONGEST:
            yield (id(value), bytes), value.tobytes
    elif _has_users_attributes(value):
        yield from (_entry(vars(value), name) for name in list(vars(value)))
        yield _attribute(value, "__class__")


def _same(now: Any, then: Any) -> bool:
    return now is then or (type(now) is type(then) and isinstance(now, _SCALARS) and now == then)


class Guard:
    """The closure variables, globals, attributes and container entries that some objects can reach."""

    def __init__(self, roots: list[Any]) -> None:
        self._checks: dict[Place, tuple[Read, Any]] = {}
        queue, seen = deque(roots), set()
        while queue and len(self._checks) < _MOST_PLACES:
            value = queue.popleft()
            if isinstance(value, _SCALARS) or id(value) in seen:
                continue
            seen.add(id(value))
            for place, read in _places_in(value):
                with suppress(ValueError):  # a variable that is not bound yet
                    self._checks[place] = read, (found := read())
                    queue.append(found)

    def _changed(self) -> Iterator[Place]:
        for place, (read, then) in self._checks.items():
            try:
                if (now := read()) is not then and not _same(now, then):
                    yield place
            except (LookupError, ValueError, AttributeError):
                yield place

    def ignore_changes_so_far(self) -> None:
        """What the function changes itself, such as a log, would otherwise force a capture at each call."""
        for place in list(self._changed()):
            del self._checks[place]

    def holds(self) -> bool:
        return next(self._changed(), None) is None
