"""Walk from a function to all the state that its executed lines could have read.

Containers and closures are entered whole. Attributes and globals are followed only if an executed line has
their name, so a model's unread settings, and a trainer's other fields, are left alone.
"""

import functools
import gc
import io
import operator
import random
import re
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ftcheck._guard import boxes
from ftcheck._guard.boxes import MISSING, Box, Contents
from ftcheck._guard.failures import RunAsIs
from ftcheck._guard.lines import Label, is_followed, words_in
from ftcheck._guard.signature import atom_key, is_plain

LONGEST = 10_000  # a longer container is guarded by its length alone
LARGEST = 2**20  # and an array of more bytes by its identity

_CALLED_FROM_C = ("forward", "backward", "setup_context", "jvp", "vjp", "vmap", "__wrapped__")
_BOUND = (types.BuiltinMethodType, types.MethodWrapperType)
_VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_NO_LABEL: Label = (False, "")


def is_same(left: Any, right: Any) -> bool:
    return left is right or ((key := atom_key(left)) is not None and key == atom_key(right))


@dataclass
class Reads:
    """The names on the lines that a capture executed."""

    attributes: set[str] = field(default_factory=lambda: set(_CALLED_FROM_C))
    globals: dict[int, tuple[dict[str, Any], set[str]]] = field(default_factory=dict)  # by the scope's id
    reflected: set[type] = field(default_factory=set)  # any attribute of their instances may have been read
    logs: set[Label] = field(default_factory=set)  # lists that were only appended to

    def copy(self) -> "Reads":
        scopes = {key: (scope, set(names)) for key, (scope, names) in self.globals.items()}
        return Reads(set(self.attributes), scopes, set(self.reflected), set(self.logs))


@dataclass(eq=False)
class Visit:
    """What the walk found in one box."""

    box: Box
    label: Label
    before: Contents | None  # all that it had, if only some keys were followed
    found: Contents = field(default_factory=dict)
    replaced: Contents = field(default_factory=dict)  # where a value is or holds a tensor
    cls: type | None = None  # of the object whose attributes these are

    def label_of(self, key: Any) -> Label:
        name = self.box.name if isinstance(self.box, boxes.Cell) else key
        return (self.box.is_variable, name) if type(name) is str else self.label

    def swap_back(self) -> None:
        """Undo the replacements, wherever in the box they now are: a bounded deque moves its entries."""
        real = {id(new): self.found[key] for key, new in self.replaced.items()}
        if real and (found := {key: real[id(x)] for key, x in self.box.read().items() if id(x) in real}):
            self.box.update(found)


Source = tuple[Callable[[Any, Any], Any], Any, Any]  # a getter, and the owner and key to call it with


def parts_of(value: Any) -> tuple[Any, ...] | None:
    """The parts of an immutable holder, which must be made anew for one of them to be replaced."""
    cls = type(value)
    if issubclass(cls, weakref.ref):
        return (weakref.ref.__call__(value),)
    return tuple(tuple.__iter__(value)) if issubclass(cls, tuple) else None


def with_parts(value: Any, parts: Iterable[Any]) -> Any:
    cls: Any = type(value)
    if issubclass(cls, weakref.ref):
        return weakref.ref(*parts)
    new = cls(parts) if hasattr(cls, "n_fields") else tuple.__new__(cls, parts)  # as torch.max returns
    if cls.__dictoffset__:
        new.__dict__ = value.__dict__
    return new


def _part(value: Any, index: int) -> Any:
    return tuple.__getitem__(value, index) if issubclass(type(value), tuple) else value()


class Walk:
    """Visits each object once, and goes further whenever it is given more names.

    `on_tensor` says what is to stand for each tensor, and `on_replaced` hears where. None leaves tensors alone.
    """

    def __init__(
        self,
        reads: Reads,
        on_tensor: Callable[[Tensor, Source], Any] | None,
        on_generator: Callable[[Any], None],
        on_replaced: Callable[[Box, Contents], None] = lambda box, replaced: None,
    ) -> None:
        self.reads, self._on_tensor, self._on_replaced = reads, on_tensor, on_replaced
        self.visits: list[Visit] = []
        self.fingerprint: list[Hashable] = []  # equal for two walks that no executed line could tell apart
        self.by_identity: list[Any] = []  # the objects whose ids it holds
        self.words: set[str] = set()  # in the strings that it has met, which a line may use as attributes
        self.labels: defaultdict[int, set[Label]] = defaultdict(set)  # every name of an object, by its id
        self.failure: RunAsIs | None = None
        self._on_generator = on_generator
        self._seen: dict[int, tuple[int, Any, Any]] = {}
        self._waiting: defaultdict[str, list[Visit]] = defaultdict(list)
        self._scopes: dict[int, Visit] = {}

    def start(self, roots: Iterable[Any]) -> None:
        for root in roots:
            if issubclass(cls := type(root), nn.Module) and id(root) not in self._seen:
                self._seen[id(root)] = len(self._seen), root, root  # no box may keep it alive
                self._visit(cls, _NO_LABEL, None)
                self._enter_some(boxes.Entries(vars(root)), cls)
            self._visit(root, _NO_LABEL, None)
        for scope, names in list(self.reads.globals.values()):
            self._follow_globals(scope, names)

    def add_attributes(self, names: frozenset[str] | set[str]) -> None:
        new = names - self.reads.attributes
        self.reads.attributes |= new
        for name in sorted(new):
            for visit in self._waiting.pop(name, ()):
                self._follow(visit, [name])

    def add_globals(self, scope: dict[str, Any], names: Iterable[str]) -> None:
        known = self.reads.globals.setdefault(id(scope), (scope, set()))[1]
        if new := set(names) - known:
            known |= new
            self._follow_globals(scope, new)

    def add_reflected(self, cls: type) -> None:
        if cls not in self.reads.reflected:
            self.reads.reflected.add(cls)
            for visit in [each for each in self.visits if each.cls and self.is_reflected(each.cls)]:
                self._follow(visit, list(visit.box.read()))

    def is_reflected(self, cls: type) -> bool:
        return not _is_ours(cls) and any(each is object or cls in each.__mro__ for each in self.reads.reflected)

    def has_seen(self, value: Any) -> bool:
        return id(value) in self._seen

    def _follow_globals(self, scope: dict[str, Any], names: set[str]) -> None:
        if id(scope) not in self._scopes:
            self._scopes[id(scope)] = Visit(boxes.Globals(scope), _NO_LABEL, {})
            self.visits.append(self._scopes[id(scope)])
        self._follow(self._scopes[id(scope)], sorted(names), scope)

    def _follow(self, visit: Visit, keys: Iterable[Any], contents: Contents | None = None) -> None:
        box, replaced = visit.box, {}
        contents = box.read() if contents is None else contents
        new_keys = {key: contents.get(key, MISSING) for key in keys if key not in visit.found}
        visit.found |= new_keys  # all at once, so that the box can be restored wherever the walk stops
        for key, value in new_keys.items():
            self._visit(key, _NO_LABEL, None)
            self.labels[id(value)].add(visit.label_of(key))
            self.words.update(words_in(value) if type(value) is str else ())
            if key == "__dict__" and isinstance(box, boxes.Fields):
                self._enter_some(boxes.Entries(value), type(box.owner))
            elif (new := self._visit(value, visit.label_of(key), (box.get, box.owner, key))) is not value:
                replaced[key] = new
        if replaced:
            visit.replaced |= replaced
            self._on_replaced(box, replaced)

    def _enter(self, box: Box, label: Label = _NO_LABEL) -> None:
        self.visits.append(visit := Visit(box, label, None))
        contents = box.read()
        self.fingerprint.append(len(contents))
        self._follow(visit, contents, contents)

    def _enter_some(self, box: Box, cls: type, always: Callable[[str], bool] = lambda name: False) -> None:
        contents, everything = box.read(), self.is_reflected(cls)
        self.visits.append(visit := Visit(box, _NO_LABEL, contents, cls=cls))
        wanted = [name for name in contents if everything or name in self.reads.attributes or always(name)]
        for name in contents.keys() - wanted:
            self._waiting[name].append(visit)
        self.fingerprint.append(len(wanted))
        self._follow(visit, wanted, contents)

    def _visit(self, value: Any, label: Label, source: Any) -> Any:
        """Returns what is to stand for `value`, which is itself unless it is or holds a tensor."""
        if (key := atom_key(value)) is not None:
            self.fingerprint.append(key)
            return value
        if issubclass(type(value), Tensor):
            if self._on_tensor is None:
                return value
            if source is None or source[0] is None:
                self._fail("fn looks into a dict or a set whose keys are tensors", "Use names as the keys.")
            if nn.parameter.is_lazy(value):
                self._fail("a lazy module has no weights yet", "Call it once first.", may_pass=True, quiet=True)
            self.fingerprint.append(Tensor)
            return self._on_tensor(value, source) if is_plain(value) else self._by_identity(value)
        if (seen := self._seen.get(id(value))) is not None:
            self.fingerprint.append((seen[0],))
            return seen[2]
        self._seen[id(value)] = (index := len(self._seen)), value, value
        if type(value) is not type:
            self._visit(type(value), _NO_LABEL, None)
        if (parts := parts_of(value)) is None or len(parts) > LONGEST:
            self._open(value, label)
            return value
        self.fingerprint.append(len(parts))
        self.words.update(word for part in parts if type(part) is str for word in words_in(part))
        if issubclass(type(value), tuple):
            self._open_attributes(value)
        new = [self._visit(part, label, source and (_part, value, i)) for i, part in enumerate(parts)]
        if any(a is not b for a, b in zip(new, parts, strict=True)):
            self._seen[id(value)] = index, value, with_parts(value, new)
            self.by_identity.append(new)  # a weak reference does not keep its new target
        return self._seen[id(value)][2]

    def _fail(self, cause: str, advice: str, **options: bool) -> NoReturn:
        self.failure = RunAsIs(cause, advice, **options)
        raise self.failure

    def _by_identity(self, value: Any) -> Any:
        self.fingerprint.append(id(value))
        self.by_identity.append(value)
        return value

    def _open(self, value: Any, label: Label) -> None:
        cls = type(value)
        if cls is types.FunctionType:
            self._open_function(value)
        elif cls in (types.MethodType, staticmethod, classmethod, property):
            for name in ("__self__", "__func__", "fget", "fset"):
                self._visit(getattr(value, name, None), label, None)
        elif cls in _BOUND and not issubclass(type(value.__self__), Tensor):
            self.fingerprint.append(value.__name__)
            if value.__self__ is None or issubclass(type(value.__self__), type | types.ModuleType):
                self._by_identity(value)
                if issubclass(type(value.__self__), type):  # from torch 2.14, `Function.apply` is such a method
                    self._visit(value.__self__, label, None)
            else:  # a list that can only be reached through its `append` is a log
                label = (False, f"{label[1]}()") if value.__name__ in ("append", "extend") else label
                self.labels[id(value.__self__)].add(label)
                self._visit(value.__self__, label, None)
        elif issubclass(cls, _VIEWS):
            self._visit(gc.get_referents(value)[0], label, None)
        elif cls in (operator.attrgetter, operator.methodcaller):
            self.words.update(re.findall(r"\w+", repr(self._by_identity(value))))
        elif issubclass(cls, type):
            self._open_class(self._by_identity(value))
        elif issubclass(cls, types.ModuleType):
            if is_followed(name := vars(self._by_identity(value)).get("__name__", "")) and name[:6] != "torch.":
                self._enter_some(boxes.Entries(vars(value)), cls)
        elif cls is frozenset:
            for member in value:
                self._visit(member, label, None)
        elif cls in (torch.Generator, random.Random) or cls.__module__.startswith("numpy.random"):
            self._on_generator(self._by_identity(value))
        elif issubclass(cls, Iterator) and not is_followed(cls.__module__) and not issubclass(cls, io.IOBase):
            self._fail(f"fn uses the iterator `{label[1]}`", "Take its next value outside, and pass that in.")
        else:
            self._open_object(value, label)

    def _open_function(self, fn: Any) -> None:
        self._by_identity(fn.__globals__)
        self._enter(boxes.Fields(fn, ("__code__", "__defaults__", "__kwdefaults__", "__dict__")))
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            if (seen := self._seen.get(id(cell))) is not None:
                self.fingerprint.append((seen[0],))
            else:
                self._seen[id(cell)] = len(self._seen), cell, cell
                self._enter(boxes.Cell(cell, name))

    def _open_class(self, cls: type) -> None:
        for base in cls.__bases__:
            self._visit(base, _NO_LABEL, None)
        if is_followed(cls.__module__) and not (cls.__module__.startswith("torch.") and _is_importable(cls)):
            is_special = lambda name: name.startswith("__") and type(vars(cls)[name]) is types.FunctionType
            self._enter_some(boxes.ClassAttributes(cls), cls, is_special)

    def _open_object(self, value: Any, label: Label) -> None:
        cls = type(value)
        box = _container(value)
        if box is None and not _is_only_attributes(cls):
            self._by_identity(value)
        elif isinstance(box, boxes.Items) and label in self.reads.logs:
            self.fingerprint.append("log")
        elif isinstance(box, boxes.Items | boxes.Entries | boxes.Members) and len(box.read()) > LONGEST:
            box.outline = len
            self.visits.append(Visit(box, label, box.read()))
            self.fingerprint.append(len(box.read()))
            self._by_identity(value)
        elif box is not None:
            self._enter(box, label)
        self._open_attributes(value)

    def _open_attributes(self, value: Any) -> None:
        cls = type(value)
        slots = [name for base in cls.__mro__ if "__slots__" in vars(base) for name in _slots_of(base)]
        has_dict = issubclass(cls, threading.local) or (cls.__dictoffset__ and cls is not OrderedDict)
        if (slots or has_dict) and not _is_ours(cls):
            fields = boxes.Fields(value, [*slots, "__class__", "__dict__"])
            self._enter_some(fields, cls, lambda name: name.startswith("__"))


def _is_ours(cls: type) -> bool:
    """The classes that ftcheck makes for modules count as the user's."""
    return cls.__module__.startswith("ftcheck") and not issubclass(cls, nn.Module)


def _is_importable(cls: type) -> bool:
    return getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls


def _slots_of(cls: type) -> list[str]:
    return [name for name, each in vars(cls).items() if type(each) is types.MemberDescriptorType]


def _is_only_attributes(cls: Any) -> bool:
    """Whether an instance has no state but its attributes, and no code that reads them unseen."""
    is_seen = is_followed(cls.__module__) or issubclass(cls, nn.Module)
    return cls is types.SimpleNamespace or (cls.__new__ is object.__new__ and is_seen)


def _container(value: Any) -> Box | None:
    cls = type(value)
    if issubclass(cls, dict):
        return boxes.Entries(value)
    if issubclass(cls, list | deque):
        return boxes.Items(value)
    if issubclass(cls, set):
        return boxes.Members(value)
    if issubclass(cls, functools.partial):
        return boxes.Partial(value)
    if cls is ContextVar:
        return boxes.ContextValue(value)
    is_array = any((base.__module__, base.__name__) == ("numpy", "ndarray") for base in cls.__mro__)
    return boxes.ArrayBytes(value) if is_array and value.nbytes <= LARGEST else None
