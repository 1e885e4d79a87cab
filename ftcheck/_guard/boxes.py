"""The mutable things that hold Python objects, read and written without running any of the user's code."""

import functools
import sys
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from types import CellType, FunctionType
from typing import Any

MISSING: Any = object()

Contents = dict[Any, Any]


class Box:
    """One container, attribute table or variable, seen as a dict."""

    # Guards call these two on thousands of owners at once, so they are plain functions, in C if possible.
    get: Callable[[Any, Any], Any] | None = None  # from the owner and a key
    outline: Callable[[Any], Any] | None = None  # from the owner: whatever else can change, by value
    is_variable = False

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def read(self) -> Contents:
        raise NotImplementedError

    def write(self, contents: Contents) -> None:
        raise NotImplementedError

    def update(self, changes: Contents) -> None:
        """`MISSING` deletes a key."""
        self.write({key: value for key, value in (self.read() | changes).items() if value is not MISSING})


class Entries(Box):
    """A dict."""

    get = staticmethod(dict.get)

    def __init__(self, owner: dict[Any, Any]) -> None:
        base: Any = OrderedDict if issubclass(type(owner), OrderedDict) else dict
        self.owner, self._base = owner, base
        is_builtin = type(owner) in (dict, OrderedDict, defaultdict)
        self.outline = (tuple if dict.__len__(owner) else len) if is_builtin else _keys_of(base)

    def read(self) -> Contents:
        return {key: dict.get(self.owner, key) for key in list(self._base.__iter__(self.owner))}

    def write(self, contents: Contents) -> None:
        base, now = self._base, self.read()
        for key in now.keys() - contents.keys():
            base.__delitem__(self.owner, key)
        in_order = [key for key in now if key in contents] == list(contents)[: len(self.read())]
        for key, value in contents.items():
            if key in now and not in_order:
                base.__delitem__(self.owner, key)
            if not in_order or now.get(key, MISSING) is not value:
                base.__setitem__(self.owner, key, value)


@functools.cache
def _keys_of(base: Any) -> Callable[[Any], Any]:
    return lambda owner: tuple(base.__iter__(owner))


class Globals(Entries):
    """The variables of a Python module. Which others it has makes no difference."""

    is_variable = True

    def __init__(self, owner: dict[Any, Any]) -> None:
        super().__init__(owner)
        self.outline = None


class Items(Box):
    """A list or a deque."""

    def __init__(self, owner: Any) -> None:
        base: Any = list if issubclass(type(owner), list) else deque
        self.owner, self._base, self.get, self.outline = owner, base, base.__getitem__, base.__len__

    def read(self) -> Contents:
        return dict(enumerate(self._base.__iter__(self.owner)))

    def write(self, contents: Contents) -> None:
        self._base.clear(self.owner)
        self._base.extend(self.owner, contents.values())


class Members(Box):
    """A set."""

    outline = staticmethod(set.copy)

    def read(self) -> Contents:
        return dict(enumerate(set.__iter__(self.owner)))

    def write(self, contents: Contents) -> None:
        set.clear(self.owner)
        set.update(self.owner, contents.values())


class Fields(Box):
    """Attributes that are in no dict: slots, an object's class, or a function's defaults."""

    def __init__(self, owner: Any, names: Sequence[str]) -> None:
        base: Any = threading.local if issubclass(type(owner), threading.local) else object
        self.owner, self._names = owner, names
        self.get = (
            getattr if type(owner) in (FunctionType, CellType) else base.__getattribute__
        )  # it is quicker

    def read(self) -> Contents:
        assert self.get is not None
        contents = {}
        for name in self._names:
            with suppress(AttributeError, ValueError):  # not set yet
                contents[name] = self.get(self.owner, name)
        return contents

    def write(self, contents: Contents) -> None:
        now = self.read()
        for name in now.keys() - contents.keys():
            object.__delattr__(self.owner, name)
        for name, value in contents.items():
            if now.get(name, MISSING) is not value:
                object.__setattr__(self.owner, name, value)


class Cell(Fields):
    """A closure variable."""

    is_variable = True

    def __init__(self, owner: Any, name: str) -> None:
        super().__init__(owner, ["cell_contents"])
        self.name = name


class Partial(Fields):
    """A `functools.partial`, whose fields can only be set together."""

    def __init__(self, owner: Any) -> None:
        super().__init__(owner, ["func", "args", "keywords"])

    def write(self, contents: Contents) -> None:
        self.owner.__setstate__((*contents.values(), vars(self.owner)))


class ClassAttributes(Box):
    """The attributes that one class defines."""

    get = staticmethod(type(vars(object)).get)
    outline = staticmethod(len)

    def __init__(self, cls: type) -> None:
        self.owner, self._cls = vars(cls), cls

    def read(self) -> Contents:
        return dict(self.owner)

    def write(self, contents: Contents) -> None:
        for name in self.owner.keys() - contents.keys():
            type.__delattr__(self._cls, name)
        for name, value in contents.items():
            if self.owner.get(name, MISSING) is not value:
                type.__setattr__(self._cls, name, value)


class ContextValue(Box):
    """A `ContextVar`."""

    get = staticmethod(lambda owner, _: owner.get(None))

    def read(self) -> Contents:
        return {"value": self.owner.get(None)}

    def write(self, contents: Contents) -> None:
        self.owner.set(contents["value"])


class ArrayBytes(Box):
    """A numpy array."""

    outline = staticmethod(lambda owner: (owner.shape, owner.tobytes()))

    def read(self) -> Contents:
        return {"type": f"{self.owner.dtype.str}{self.owner.shape}", "elements": self.owner.tobytes()}

    def write(self, contents: Contents) -> None:
        if contents["elements"] != self.owner.tobytes():
            self.owner.flat = sys.modules["numpy"].frombuffer(contents["elements"], self.owner.dtype)


def is_array(cls: type) -> bool:
    return any((base.__module__, base.__name__) == ("numpy", "ndarray") for base in cls.__mro__)


def box_of(value: Any) -> Box | None:
    """None if it is no mutable container."""
    cls = type(value)
    if issubclass(cls, dict):
        return Entries(value)
    if issubclass(cls, list | deque):
        return Items(value)
    if issubclass(cls, set):
        return Members(value)
    if issubclass(cls, functools.partial):
        return Partial(value)
    if cls is ContextVar:
        return ContextValue(value)
    return ArrayBytes(value) if is_array(cls) and not value.dtype.hasobject else None
