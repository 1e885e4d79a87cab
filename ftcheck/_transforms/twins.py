"""A module that is another in every way but its `forward`.

A wrapper would add a level to parameter names and hide the module from `apply` and `isinstance`.
A twin is an instance of a subclass that shares the original's `__dict__`.
"""

import functools
import inspect
from typing import Any, Protocol

from torch import nn


class Caller(Protocol):
    def __call__(self, forward: Any, args: Any, kwargs: Any, /) -> Any:
        """Stands in for `forward(*args, **kwargs)`, where `args` starts with the module."""

    def __hash__(self) -> int: ...


def _sharing(cls: Any, module: nn.Module) -> nn.Module:
    twin: nn.Module = object.__new__(cls)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


@functools.lru_cache(maxsize=256)
def _twin_class(cls: Any, caller: Caller, method: str) -> Any:
    original = getattr(cls, method)

    @functools.wraps(original)
    def replacement(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return caller(original, (self, *args), kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return twin_of, (_sharing(cls, self), caller)

    # Without `__deepcopy__`, copying goes through `__reduce_ex__` too.
    members = {method: replacement, "__reduce_ex__": reduce, "__deepcopy__": None, "__doc__": cls.__doc__}
    if becomes := getattr(cls, "cls_to_become", None):  # a lazy module changes class at its first call
        members["cls_to_become"] = _twin_class(becomes, caller, method)
    return type(cls)(cls.__name__, (cls,), members)


def twin_of(module: nn.Module, caller: Caller) -> nn.Module:
    """Stored models name this function, so it must not move."""
    # Hooks, FSDP's among them, stay outside `forward`. Compiled and scripted modules have none to override.
    is_ordinary = inspect.isfunction(inspect.getattr_static(type(module), "forward")) and "forward" not in vars(
        module
    )
    cls: Any = type(module)
    return _sharing(_twin_class(cls, caller, "forward" if is_ordinary else "__call__"), module)
