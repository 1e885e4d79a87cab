"""Read the variables of a frame that is being traced, without changing them or running the user's code."""

import ctypes
import sys
from contextlib import suppress
from types import FrameType, MemberDescriptorType
from typing import Any

from torch import nn

from ftcheck._guard.boxes import MISSING
from ftcheck._guard.code.lines import Chain

if sys.version_info[:2] == (3, 12):
    # Here a tracer that reads `f_locals` copies a comprehension's variable over a closure's of the same name.
    _get_variable = ctypes.PYFUNCTYPE(*[ctypes.py_object] * 3)(("PyFrame_GetVar", ctypes.pythonapi))

    def _local(frame: FrameType, name: str) -> Any:
        try:
            return _get_variable(frame, name)
        except NameError:
            return MISSING
else:

    def _local(frame: FrameType, name: str) -> Any:
        return frame.f_locals.get(name, MISSING)


class traced_by:
    """`sys.settrace` as a context. Each jitted call enters one, and a class is quicker than a generator."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __enter__(self) -> None:
        self._before = sys.gettrace()
        sys.settrace(self._function)

    def __exit__(self, *_: object) -> None:
        sys.settrace(self._before)


def refresh(frame: FrameType) -> None:
    """Call this after setting a cell, or Python writes back the values that were last read from the frame."""
    if sys.version_info < (3, 12):
        _local(frame, "")


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def variable(frame: FrameType, name: str) -> Any:
    code = frame.f_code
    if name in code.co_varnames or name in code.co_cellvars or name in code.co_freevars:
        return _local(frame, name)
    return frame.f_globals.get(name, frame.f_builtins.get(name, MISSING))


def arguments_of(frame: FrameType) -> tuple[Any, ...]:
    """The named positional ones, of a frame that has just started."""
    return tuple(_local(frame, name) for name in frame.f_code.co_varnames[: frame.f_code.co_argcount])


def _attribute(owner: Any, name: str) -> Any:
    """Missing if code would compute it."""
    is_class = issubclass(type(owner), type)
    classes = map(vars, (owner if is_class else type(owner)).__mro__)
    found = next((table[name] for table in classes if name in table), MISSING)
    if type(found) is MemberDescriptorType and not is_class:
        with suppress(AttributeError):
            return found.__get__(owner)
    if hasattr(type(found), "__get__"):
        return MISSING
    if is_class or not type(owner).__dictoffset__:
        return found
    own = object.__getattribute__(owner, "__dict__")
    children = own.get("_modules", {}) if issubclass(type(owner), nn.Module) else {}
    return own.get(name, children.get(name, found))


def values_along(frame: FrameType, chain: Chain) -> list[Any]:
    """That of its variable and of each attribute in turn, for as far as they are known."""
    values = [variable(frame, chain[0])]
    for name in chain[1:]:
        if values[-1] is not MISSING:
            values.append(_attribute(values[-1], name))
    return values[:-1] if values[-1] is MISSING else values
