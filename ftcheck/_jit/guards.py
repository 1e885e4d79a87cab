"""Notice when the Python state that a function can reach has changed since its capture."""

import functools
import operator
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor

Read = Callable[[], Any]
Place = tuple[int, Any]  # the id of a container, and a key in it

_SCALARS = (bool, int, float, complex, str, bytes, type(None), frozenset)
_LIBRARIES = {"torch", "ftcheck", "optree", "numpy", *sys.stdlib_module_names}
_MOST_PLACES = 100_000  # nearest first; a data set in a list must not make each call slow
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


def _holds_settings(value: Any) -> bool:
    """The user's objects, torch's modules and optimizers, and namespaces. Not loggers or files."""
    cls = type(value)
    is_known = cls.__module__.startswith("torch.optim") or cls.__name__.endswith("Namespace")
    return (_is_users(cls.__module__) or callable(value) or is_known) and not isinstance(
        value, types.ModuleType
    )


def _is_generator(value: Any) -> bool:
    return type(value) is random.Random or type(value).__module__.startswith("numpy.random")


def _places_in(value: Any) -> Iterator[tuple[Place, Read]]:
    if isinstance(value, types.FunctionType):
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
        yield (id(value), len), value.__len__
        if len(value) <= _LONGEST:
            yield from (
                _entry(value, key) for key in (list(value) if isinstance(value, dict) else range(len(value)))
            )
    elif isinstance(value, set):
        yield (id(value), set), functools.partial(frozenset, value)
    elif isinstance(value, staticmethod | classmethod | property):
        yield _attribute(value, "fget" if isinstance(value, property) else "__func__")
    elif isinstance(value, type):
        for cls in (cls for cls in value.__mro__ if _is_users(cls.__module__)):
            names = {name for name in vars(cls) if name[:2] != "__" or name == "__call__"}
            yield from (((id(cls), name), _entry(vars(cls), name)[1]) for name in names)
    elif hasattr(value, "__array_interface__"):
        if value.size <= _LONGEST:
            yield (id(value), bytes), value.tobytes
    elif not isinstance(value, Tensor) and _holds_settings(value):
        slots = (name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()))
        fields = ("__class__", "__dict__", *(name for name in slots if name != "__weakref__"))
        yield from (_attribute(value, name) for name in fields if hasattr(value, name))


def _same(now: Any, then: Any) -> bool:
    return now is then or (type(now) is type(then) and isinstance(now, _SCALARS) and now == then)


class Guard:
    """The closure variables, globals, attributes and container entries that some objects can reach."""

    def __init__(self, roots: list[Any]) -> None:
        self._checks: dict[Place, tuple[Read, Any]] = {}
        self.generators: list[object] = []  # of Python and numpy, which a graph cannot draw from
        queue, seen = deque(roots), set()
        while queue and len(self._checks) < _MOST_PLACES:
            value = queue.popleft()
            if isinstance(value, _SCALARS) or id(value) in seen:
                continue
            seen.add(id(value))
            if _is_generator(value):
                self.generators.append(value)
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
