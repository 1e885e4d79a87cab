"""Tensors inside objects that are not pytree nodes, such as an unregistered dataclass."""

import dataclasses
import types
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

_CONTAINERS = (list, tuple, set, frozenset, deque)
T = TypeVar("T")

_ATOMS = (type, types.ModuleType, types.FunctionType, types.MethodType, str, int, float)


def slots_of(cls: type) -> list[str]:
    """The names in its `__slots__`, and in those of its bases."""
    members = (member for base in cls.__mro__ if "__slots__" in vars(base) for member in vars(base).items())
    return [name for name, value in members if type(value) is types.MemberDescriptorType]


def attributes_of(value: object) -> dict[str, Any]:
    if isinstance(value, _ATOMS):
        return {}
    return {
        **getattr(value, "__dict__", {}),
        **{name: getattr(value, name) for name in slots_of(type(value)) if hasattr(value, name)},
    }


def tensors_in(value: object) -> Iterator[Tensor]:
    """All that its attributes and items lead to."""
    stack, seen = [value], {}
    while stack:
        if id(reached := stack.pop()) in seen:
            continue
        seen[id(reached)] = reached
        if isinstance(reached, Tensor):
            yield reached
            continue
        items: Any = reached if isinstance(reached, _CONTAINERS) else ()
        if isinstance(reached, dict) or (isinstance(reached, Mapping) and not is_only_attributes(reached)):
            items = reached.values()
        stack += [item for item in (*items, *attributes_of(reached).values()) if not isinstance(item, _ATOMS)]


def builtin_bases(cls: type) -> set[type]:
    """Those whose instances may have state that is no attribute."""
    return {base for base in cls.__mro__ if isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)}


def is_only_attributes(value: object) -> bool:
    """Whether `with_attributes` makes a whole copy of it."""
    return builtin_bases(type(value)) <= {object, types.SimpleNamespace}


def is_record(value: object) -> bool:
    """Whether its class says that it is only data."""
    return not isinstance(value, type | nn.Module) and (
        dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace)
    )


def set_attributes(instance: object, attributes: Mapping[str, Any]) -> None:
    """Past any `__setattr__` or property of its class."""
    for name, value in attributes.items():
        if name == "__dict__" or type(getattr(type(instance), name, None)) is types.MemberDescriptorType:
            object.__setattr__(instance, name, value)
        else:
            vars(instance)[name] = value


def with_attributes(cls: Any, attributes: Mapping[str, Any]) -> Any:
    instance = (types.SimpleNamespace if issubclass(cls, types.SimpleNamespace) else object).__new__(cls)
    set_attributes(instance, attributes)
    return instance


@dataclass
class Opaque(Generic[T]):
    """Carries a Python object through `Function.apply`, which would take a container apart."""

    value: T
