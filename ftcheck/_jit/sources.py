"""The sources in which a Python object holds other objects, each with a way to read it again."""

import dis
import functools
import operator
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, MutableSequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor

Read = Callable[[], Any]
Source = tuple[int, Any]  # the id of a container, and a key in it
Sources = Iterator[tuple[Source, Read]]

# The keys of sources that stand for a whole container.
LENGTH, KEY_COUNT, CONTENTS = object(), object(), object()

_LIBRARIES = {"torch", "ftcheck", "optree", "numpy", *sys.stdlib_module_names}
_LONGEST = 1000


def _is_users(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in _LIBRARIES


def is_users_module(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and _is_users(vars(value).get("__name__"))


def is_installed(scope: dict[str, Any]) -> bool:
    return "-packages" in (scope.get("__file__") or "")


class _Names(NamedTuple):
    """What a code object may look up."""

    globals: set[str]
    imports: set[str]
    every: set[str]  # with attributes, and with strings that `getattr` could be given


@functools.lru_cache(maxsize=8192)
def _names_in(code: types.CodeType) -> _Names:
    names = _Names(set(), set(), set(code.co_names))
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.globals.add(instruction.argval)
        elif instruction.opname in ("IMPORT_NAME", "IMPORT_FROM"):
            names.imports.add(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            for ours, inner in zip(names, _names_in(constant), strict=True):
                ours.update(inner)
        elif isinstance(constant, str) and constant.isidentifier():
            names.every.add(constant)
    if not names.globals.isdisjoint(("globals", "eval")):
        names.globals.update(names.every)
    return names


def names_used(value: Any) -> set[str]:
    """The globals, attributes and modules that one of the user's functions may ask for."""
    is_users = isinstance(value, types.FunctionType) and _is_users(value.__globals__.get("__name__"))
    return _names_in(value.__code__).every if is_users else set()


def entries(container: Any, keys: Collection[Any]) -> Sources:
    return (((id(container), key), functools.partial(operator.getitem, container, key)) for key in keys)


def _attributes(owner: Any, *names: str) -> Sources:
    return (((id(owner), name), functools.partial(getattr, owner, name)) for name in names)


def _in_function(fn: types.FunctionType) -> Sources:
    for cell in fn.__closure__ or ():
        yield from _attributes(cell, "cell_contents")
    if not _is_users(fn.__globals__.get("__name__")):
        return
    yield from _attributes(fn, "__defaults__", "__kwdefaults__", "__dict__")
    names, package = _names_in(fn.__code__), fn.__globals__.get("__package__")
    yield from entries(fn.__globals__, names.globals & fn.__globals__.keys())
    for scope in map(vars, filter(is_users_module, map(fn.__globals__.get, names.globals))):
        yield from entries(scope, names.every & scope.keys())
    if is_installed(fn.__globals__):
        return
    imported = (full for name in names.imports for full in (name, f"{package}.{name}"))
    yield from entries(sys.modules, [name for name in imported if is_users_module(sys.modules.get(name))])


def _is_array(value: Any) -> bool:
    return any(cls.__module__ == "numpy" and cls.__name__ == "ndarray" for cls in type(value).__mro__)


def _in_container(value: Any) -> Sources:
    if isinstance(value, dict):
        yield (id(value), KEY_COUNT), value.__len__
        yield from entries(value, list(value) if len(value) <= _LONGEST else ())
    elif isinstance(value, list | tuple | deque):
        yield (id(value), LENGTH), value.__len__
        yield from entries(value, range(len(value)) if len(value) <= _LONGEST else ())
    elif isinstance(value, set):
        yield (id(value), CONTENTS), functools.partial(frozenset, value)
    elif isinstance(value, ContextVar):
        yield (id(value), CONTENTS), functools.partial(value.get, None)
    elif _is_array(value) and value.size <= _LONGEST:
        yield (id(value), CONTENTS), value.tobytes


def _holds_settings(value: Any) -> bool:
    """The user's objects, torch's modules and optimizers, namespaces and collections. Not loggers or files."""
    cls = type(value)
    if (
        _is_users(cls.__module__)
        or cls.__module__.startswith("torch.optim")
        or cls.__name__.endswith("Namespace")
    ):
        return True
    if isinstance(value, dict | list | deque):
        return False  # one of Python's own, with nothing but its entries
    return callable(value) or isinstance(value, Mapping | MutableSequence | threading.local)


def sources_in(value: Any) -> Sources:
    """A module has none of its own: what counts there depends on the names that are used."""
    if isinstance(value, types.FunctionType):
        yield from _in_function(value)
    elif isinstance(value, types.MethodType):
        yield from _attributes(value, "__self__", "__func__")
    elif isinstance(value, functools.partial):
        yield from _attributes(value, "func", "args", "keywords")
    elif isinstance(value, staticmethod | classmethod | property):
        yield from _attributes(value, "fget" if isinstance(value, property) else "__func__")
    elif isinstance(value, type):
        for cls in (cls for cls in value.__mro__ if _is_users(cls.__module__)):
            for name in [name for name in vars(cls) if name[:2] != "__" or name == "__call__"]:
                yield (id(cls), name), functools.partial(operator.getitem, vars(cls), name)
    elif not isinstance(value, Tensor | types.ModuleType):
        yield from _in_container(value)
        if _holds_settings(value):
            slots = (name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()))
            fields = ("__class__", "__dict__", *(name for name in slots if name != "__weakref__"))
            yield from _attributes(value, *(name for name in fields if hasattr(value, name)))
