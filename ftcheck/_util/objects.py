"""Tensors inside objects that are not pytree nodes, such as an unregistered dataclass."""

import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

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
        items = each.values() if isinstance(each, dict) else each if isinstance(each, _CONTAINERS) else ()
        stack += [item for item in (*items, *attributes_of(each).values()) if not isinstance(item, _ATOMS)]


def is_only_attributes(value: object) -> bool:
    """Whether `with_attributes` makes a whole copy of it."""
    is_builtin = lambda cls: isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    return set(filter(is_builtin, type(value).__mro__)) <= {object, types.SimpleNamespace}


def with_attributes(cls: Any, attributes: Mapping[str, Any]) -> Any:
    instance = (types.SimpleNamespace if issubclass(cls, types.SimpleNamespace) else object).__new__(cls)
    for name, value in attributes.items():
        if type(getattr(cls, name, None)) is types.MemberDescriptorType:
            object.__setattr__(instance, name, value)
        else:
            vars(instance)[name] = value
    return instance
