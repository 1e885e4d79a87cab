"""Any mapping as a pytree node, such as a tokenizer's batch. No constructor runs, since each has its own."""

from collections import ChainMap, OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from ftcheck._util.objects import attributes_of, builtin_bases, set_attributes, tensors_in

_DICTS = (dict, OrderedDict, defaultdict)
_VIEWS = (MappingProxyType, ChainMap)  # these take a dict, and have nothing else
_SELF = "__dict__"  # as the store of a dict that is its own table of attributes


@dataclass(frozen=True)
class Shell:
    """A mapping without its values."""

    cls: Any
    keys: tuple[Any, ...]
    store: str | None = None  # the attribute that holds the entries, as `data` does in a UserDict
    mirrored: tuple[str, ...] = ()  # the entries that are attributes, or attributes too
    others: dict[str, Any] = field(default_factory=dict, compare=False)  # the remaining attributes
    others_key: tuple[object, ...] = ()  # which compare by identity, unless they are plain values

    def filled(self, values: Iterable[Any]) -> Any:
        entries = dict(zip(self.keys, values, strict=True))
        if self.cls in _VIEWS:
            return self.cls(entries)
        base = _dict_base(self.cls)
        mapping: Any = (base or object).__new__(self.cls)
        for key, value in entries.items() if base else ():
            base.__setitem__(mapping, key, value)
        stored = {} if self.store is None else {self.store: mapping if self.store == _SELF else entries}
        set_attributes(mapping, self.others | {name: entries[name] for name in self.mirrored} | stored)
        return mapping


def _dict_base(cls: type) -> Any:
    return next((base for base in cls.__mro__ if base in _DICTS), None)


def _holds_the_entries(store: object, mapping: Mapping[Any, Any]) -> bool:
    if not isinstance(store, dict) or type(store) not in (dict, OrderedDict) or len(store) != len(mapping):
        return False
    return list(store) == list(mapping) and all(mapping[key] is value for key, value in store.items())


def taken_apart(mapping: Mapping[Any, Any]) -> tuple[list[Any], Shell] | None:
    """Its values and its shell. None if those would not make a whole copy, or would leave a tensor out."""
    cls = type(mapping)
    if cls in _VIEWS:
        return list(mapping.values()), Shell(cls, tuple(mapping))
    if not builtin_bases(cls) <= {object, *_DICTS}:
        return None
    attributes, store = attributes_of(mapping), None
    if base := _dict_base(cls):
        entries = dict(base.items(mapping))
        if getattr(mapping, _SELF, None) is mapping:
            attributes, store = {}, _SELF
        if isinstance(mapping, defaultdict):
            attributes["default_factory"] = mapping.default_factory
    elif store := next(
        (name for name, value in attributes.items() if _holds_the_entries(value, mapping)), None
    ):
        entries = attributes.pop(store)
    elif all(key in attributes and attributes[key] is mapping[key] for key in mapping):
        entries = dict(mapping)
    else:
        return None
    mirrored = tuple([name for name in attributes if name in entries and attributes[name] is entries[name]])
    others = {name: value for name, value in attributes.items() if name not in mirrored}
    if next(tensors_in(others), None) is not None:
        return None
    key = [(name, repr(x) if type(x) in (bool, int, float, str) else id(x)) for name, x in others.items()]
    return list(entries.values()), Shell(cls, tuple(entries), store, mirrored, others, tuple(key))
