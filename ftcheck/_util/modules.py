"""Change how a module's `forward` is called, and nothing else about it.

A wrapper module would add a level to parameter names, and hide the module from `apply` and `isinstance`.
So the module gets a subclass of its own class. Hooks, FSDP's among them, stay outside `forward`, and the
class holds no module, so copies are independent.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import nn

from ftcheck._torch.compilers.tracing import MODULE_TABLES

# Stands in for `forward(*args, **kwargs)`, where `args` starts with the module. It must hash and pickle.
Caller = Any

_OVERRIDE = "_ftcheck_override"  # of a subclass: the arguments that made it from its base


def _as_class(cls: Any, module: nn.Module) -> nn.Module:
    """An instance of `cls` that shares the `__dict__` of `module`."""
    alias: nn.Module = object.__new__(cls)
    object.__setattr__(alias, "__dict__", vars(module))
    return alias


def _settings_of(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name.startswith("_ftcheck")}


def _new_subclass(cls: Any, caller: Caller, method: str, in_place: bool) -> Any:
    """`cls`, with `method` called through `caller`.

    A module that takes this class `in_place` copies and pickles as itself. One from `with_caller` does so
    as the original module, wrapped again.
    """
    base, overrides = cls, [(caller, method, in_place)]
    while _OVERRIDE in vars(base):  # pickle cannot find these classes by name
        base, overrides = base.__base__, [vars(base)[_OVERRIDE], *overrides]
    has_own_reduce = base.__reduce__ is not object.__reduce__ or base.__reduce_ex__ is not object.__reduce_ex__

    @functools.wraps(getattr(cls, method))
    def replacement(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return caller(getattr(cls, method), (self, *args), kwargs)  # the class may have been patched since

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        if not in_place:
            return with_caller, (_as_class(cls, self), caller)
        if has_own_reduce:
            return overridden, (_as_class(base, self), _settings_of(self), *overrides)
        return blank, (base, *overrides), self.__getstate__()

    def deepcopy(self: nn.Module, memo: dict[int, Any]) -> nn.Module:
        """The base class copies the module itself, so that whatever refers to that gets the copy."""
        own_class, self.__class__ = type(self), base
        try:
            copied = copy.deepcopy(self, memo)
        finally:
            self.__class__ = own_class
        return overridden(copied, copy.deepcopy(_settings_of(self), memo), *overrides)

    members = {method: replacement, "__reduce_ex__": reduce, _OVERRIDE: (caller, method, in_place)}
    members |= {"__module__": cls.__module__} if in_place else {}
    members |= {"__deepcopy__": None} if not in_place else {"__deepcopy__": deepcopy} if has_own_reduce else {}
    if becomes := getattr(cls, "cls_to_become", None):  # a lazy module changes class at its first call
        members["cls_to_become"] = subclass(becomes, caller, method, in_place)
    return type(cls)(cls.__name__, (cls,), {**members, "__doc__": cls.__doc__})


_shared_subclass = functools.lru_cache(maxsize=256)(_new_subclass)


def subclass(cls: Any, caller: Caller, method: str, in_place: bool) -> Any:
    """As `_new_subclass`. A caller with state of its own may hold modules, so no cache may hold it."""
    is_stateless = isinstance(caller, tuple) or inspect.isfunction(caller)
    return (_shared_subclass if is_stateless else _new_subclass)(cls, caller, method, in_place)


def _with_overrides(cls: Any, overrides: Iterable[tuple[Caller, str, bool]]) -> Any:
    return functools.reduce(lambda base, override: subclass(base, *override), overrides, cls)


def blank(cls: Any, *overrides: tuple[Caller, str, bool]) -> Any:
    """Where unpickling starts. Stored models name this function."""
    return object.__new__(_with_overrides(cls, overrides))


def overridden(module: nn.Module, settings: dict[str, Any], *overrides: tuple[Caller, str, bool]) -> nn.Module:
    """Wrap a copy that the module's class has made in its own way. Stored models name this function."""
    vars(module).update(settings)
    module.__class__ = _with_overrides(type(module), overrides)
    return module


def caller_of(cls: type) -> Caller | None:
    """None unless `subclass` made this very class."""
    return vars(cls).get(_OVERRIDE, [None])[0]


def without_caller(module: nn.Module) -> nn.Module:
    """The reverse of `with_caller`."""
    return _as_class(type(module).__base__, module)


def with_caller(module: nn.Module, caller: Caller) -> nn.Module:
    """A module that shares all state with `module`, which stays as it is. Stored models name this function."""
    cls: Any = type(module)
    # Compiled and scripted modules have no `forward` to override.
    is_ordinary = inspect.isfunction(inspect.getattr_static(cls, "forward")) and "forward" not in vars(module)
    return _as_class(subclass(cls, caller, "forward" if is_ordinary else "__call__", False), module)


@contextmanager
def noting_tensors(swap: Callable[[Any], Any]) -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """Note the parameters and buffers of each module that is called.

    The result puts them back for a moment, as `swap` gives them, since `functional_call` may have ended.
    """
    tables: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}

    def note(module: nn.Module, _: object) -> None:
        for child in module.modules() if id(vars(module)[MODULE_TABLES[0]]) not in tables else ():
            for table in (vars(child)[name] for name in MODULE_TABLES):
                tables[id(table)] = table, dict(table)

    @contextmanager
    def reinstated() -> Iterator[None]:
        with ExitStack() as exits:
            for table, then in tables.values():
                moved = {name: tensor for name, tensor in then.items() if table.get(name, tensor) is not tensor}
                exits.callback(table.update, {name: table[name] for name in moved})
                table.update(moved)
            yield

    with nn.modules.module.register_module_forward_pre_hook(note):
        yield reinstated
    for _, then in tables.values():
        then.update({name: swap(tensor) for name, tensor in then.items()})
