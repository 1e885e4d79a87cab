"""A module that is another in every way but how it is called.

A wrapper would add a level to parameter names and hide the module from `apply` and `isinstance`.
A twin is an instance of a subclass that shares the original's `__dict__`.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn

# Takes the original module, the positional arguments and the keyword arguments.
Caller = Callable[[Any, Any, Any], Any]


def _call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    return self.ftcheck_caller(self.ftcheck_original, args, kwargs)


def _reduce(self: Any, protocol: int) -> tuple[Any, ...]:
    return twin_of, (self.ftcheck_original, self.ftcheck_caller)


@cache
def _twin_class(cls: type[nn.Module]) -> type[nn.Module]:
    members = {
        "__slots__": ("ftcheck_caller", "ftcheck_original"),
        "__call__": _call,
        "__reduce_ex__": _reduce,
        "__deepcopy__": None,  # so that copying goes through `__reduce_ex__`
        "__doc__": cls.__doc__,
    }
    return type(cls)(cls.__name__, (cls,), members)  # type: ignore[misc, no-any-return]


def twin_of(module: nn.Module, caller: Caller) -> nn.Module:
    twin = object.__new__(_twin_class(type(module)))
    for name, value in (("__dict__", vars(module)), ("ftcheck_original", module), ("ftcheck_caller", caller)):
        object.__setattr__(twin, name, value)
    return twin
