"""Tensors inside objects that are not pytree nodes, such as an unregistered dataclass."""

import dataclasses
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

_CONTAINERS = (list, tuple, set, frozenset, deque)
_ATOMS = (type, types.ModuleType, types.FunctionType, types.MethodType, str, int, float)


def attributes_of(value: object) -> dict[str, Any]:
    if isinstance(value, _ATOMS):
        return {}
    classes = (cls for cls in type(value).__mro__ if "__slots__" in vars(cls))
    slots = (
        name for cls in classes for name, each in vars(cls).items() if type(each) is types.MemberDescriptorType
    )
    return {
        **getattr(value, "__dict__", {}),
        **{name: getattr(value, name) for name in slots if hasattr(value, name)},
    }


def tensors_in(value: object) -> Iterator[Tensor]:
    """All that its attributes and items lead to."""
    stack, seen = [value], {}
    while stack:
        if id(each := stack.pop()) in seen:
            continue
        seen[id(each)] = each
        if isinstance(each, Tensor):
            yield each
            continue
        items: Any = each if isinstance(each, _CONTAINERS) else ()
        if isinstance(each, dict) or (isinstance(each, Mapping) and not is_only_attributes(each)):
            items = each.values()
        stack += [item for item in (*items, *attributes_of(each).values()) if not isinstance(item, _ATOMS)]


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
