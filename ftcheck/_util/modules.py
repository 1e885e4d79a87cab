"""Change how a module's `forward` is called, and nothing else about it.

A wrapper module would add a level to parameter names, and hide the module from `apply` and `isinstance`.
So the module gets a subclass of its own class. Hooks, FSDP's among them, stay outside `forward`, and the
class holds no module, so copies are independent.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

# Stands in for `forward(*args, **kwargs)`, where `args` starts with the module. It must hash and pickle.
Caller = Any

_CALLER = "_ftcheck_caller"


def _as_class(cls: Any, module: nn.Module) -> nn.Module:
    """An instance of `cls` that shares the `__dict__` of `module`."""
    alias: nn.Module = object.__new__(cls)
    object.__setattr__(alias, "__dict__", vars(module))
    return alias


@functools.lru_cache(maxsize=256)
def subclass(cls: Any, caller: Caller, method: str) -> Any:
    """`cls`, with `method` called through `caller`. Its instances copy and pickle as those of `cls` do."""
    original = getattr(cls, method)

    @functools.wraps(original)
    def replacement(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return caller(original, (self, *args), kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        make, args, *state = cls.__reduce_ex__(_as_class(cls, self), protocol)
        return _rebuild, (make, args, caller, method), *state

    members = {method: replacement, "__reduce_ex__": reduce, _CALLER: caller}
    if getattr(cls, "__deepcopy__", None):
        members["__deepcopy__"] = lambda self, memo: _rebuild(
            copy.deepcopy, (_as_class(cls, self), memo), caller, method
        )
    if becomes := getattr(cls, "cls_to_become", None):  # a lazy module changes class at its first call
        members["cls_to_become"] = subclass(becomes, caller, method)
    return type(cls)(cls.__name__, (cls,), {**members, "__module__": cls.__module__, "__doc__": cls.__doc__})


def _rebuild(make: Callable[..., Any], args: Any, caller: Caller, method: str) -> Any:
    """Stored models name this function."""
    module = make(*args)
    return _as_class(subclass(module.__class__, caller, method), module)


def caller_of(cls: type) -> Caller | None:
    """None unless `subclass` made this very class."""
    return vars(cls).get(_CALLER)


def with_caller(module: nn.Module, caller: Caller) -> nn.Module:
    """A module that shares all state with `module`, which stays as it is."""
    cls: Any = type(module)
    # Compiled and scripted modules have no `forward` to override.
    is_ordinary = inspect.isfunction(inspect.getattr_static(cls, "forward")) and "forward" not in vars(module)
    return _as_class(subclass(cls, caller, "forward" if is_ordinary else "__call__"), module)
