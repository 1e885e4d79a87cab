"""Walk from a function to all the state that its executed lines could have read.

Containers and closures are entered whole. Attributes and globals are followed only if an executed line has
their name, so a model's unread settings, and a trainer's other fields, are left alone.
"""

import gc
import io
import logging
import operator
import random
import re
import threading
import types
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor, nn

from ftcheck._guard import boxes
from ftcheck._guard.boxes import MISSING, Box, Contents
from ftcheck._guard.code.libraries import compiled_name, home_of, is_followed, is_standard, is_users
from ftcheck._guard.code.lines import Label, words_in
from ftcheck._guard.failures import Uncapturable
from ftcheck._guard.large import is_large, real_of
from ftcheck._guard.reads import Getter, Reads
from ftcheck._guard.signature import atom_key, is_plain
from ftcheck._torch.compilers.tracing import PATCHING_MODULE
from ftcheck._util.objects import slots_of

_BOUND = (types.BuiltinMethodType, types.MethodWrapperType)
_VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_NO_LABEL: Label = (False, "")
_ROOT: Label = (False, "an argument")
_COMPILED_FIELDS = ((BaseException, "args"), (defaultdict, "default_factory"))
_ANNOTATIONS = ("__annotate__", "__annotate_func__")  # these functions close over their whole class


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


class Judge(Protocol):
    """Decides about the values that a walk cannot guard by looking into them."""

    def named(self, value: Any, label: Label, source: Source | None, has_a_name: bool) -> Any:
        """Sees each value that a line could use. Returns what is to take its place."""

    def opaque(self, value: Any, label: Label) -> None:
        """Sees each object that has more to it than attributes, and is no container."""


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
        judge: Judge | None = None,
    ) -> None:
        self.reads, self._on_tensor, self._on_replaced, self._judge = reads, on_tensor, on_replaced, judge
        self.answers: list[tuple[Getter, Any]] = []
        self.visits: list[Visit] = []
        self.fingerprint: list[Hashable] = []  # equal for two walks that no executed line could tell apart
        self.by_identity: list[Any] = []  # the objects whose ids it holds
        self.scopes_reached: set[int] = set()  # the ids of the globals of the functions that it has met
        self.words: set[str] = set()  # in the strings that it has met, which a line may use as attributes
        self.labels: defaultdict[int, set[Label]] = defaultdict(set)  # every name of an object, by its id
        self.failure: Uncapturable | None = None
        self._on_generator = on_generator
        self._seen: dict[int, tuple[int, Any, Any]] = {}
        self._waiting: defaultdict[str, list[Visit]] = defaultdict(list)
        self._scopes: dict[int, Visit] = {}

    def start(self, roots: Iterable[Any]) -> None:
        self._visit(Tensor, _NO_LABEL, None)
        for root in roots:
            if issubclass(cls := type(root), nn.Module) and id(root) not in self._seen:
                self._seen[id(root)] = len(self._seen), root, root  # no box may keep it alive
                self._visit(cls, _NO_LABEL, None)
                self._enter_some(boxes.Entries(vars(root)), cls)
            self._visit(root, _ROOT, None)
        for scope, names in list(self.reads.globals.values()):
            self._follow_globals(scope, names)
        for getter in list(self.reads.getters.values()):
            self._ask(getter)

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

    def add_getter(self, getter: Getter) -> None:
        code = getattr(getter.function, "__code__", getter.function)
        if (key := (code, *(atom_key(arg) or id(arg) for arg in getter.args))) not in self.reads.getters:
            self.reads.getters[key] = getter
            self._ask(getter)

    def add_result(self, result: Any, name: str) -> None:
        """Go on from what a library has returned. A tensor in there cannot be replaced."""
        if issubclass(type(result), Tensor):
            self._by_identity(result)
        elif issubclass(type(result), tuple) and not is_large(result):
            self.fingerprint.append(tuple.__len__(result))
            for part in tuple.__iter__(result):
                self.add_result(part, name)
        else:
            self._visit(result, (True, name), None)

    def _ask(self, getter: Getter) -> None:
        self.answers.append((getter, answer := getter()))
        self.add_result(answer, getter.name)

    def add_reflected(self, cls: type) -> None:
        if cls not in self.reads.reflected:
            self.reads.reflected.add(cls)
            for visit in [visit for visit in self.visits if visit.cls and self.is_reflected(visit.cls)]:
                self._follow(visit, list(visit.box.read()))

    def is_reflected(self, cls: type) -> bool:
        """A logger is not, since it leads to every handler and its files, and none of that gives a result."""
        return not (_is_ours(cls) or issubclass(cls, logging.Logger)) and any(
            reflected is object or cls in reflected.__mro__ for reflected in self.reads.reflected
        )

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
            elif key == "__class__" and isinstance(box, boxes.Fields):
                self._visit(value, _NO_LABEL, None)
            elif type(value) is types.ModuleType and (box.is_variable or visit.cls is types.ModuleType):
                self._visit(value, _NO_LABEL, None)  # the lines will show what is used of it
            elif (
                visit.cls is types.ModuleType and key not in self.reads.attributes and _is_imported(key, value)
            ):
                self._by_identity(value)
            else:
                source, has_a_name = (box.get, box.owner, key), box.is_variable or visit.cls is not None
                if (new := self._visit(value, visit.label_of(key), source, has_a_name)) is not value:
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

    def _visit(self, value: Any, label: Label, source: Any, has_a_name: bool = False) -> Any:
        """Returns what is to take its place. A value `has_a_name` if it is a variable or an attribute."""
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
        value = real_of(value)
        judge = None if label is _NO_LABEL else self._judge
        substitute = value if judge is None else judge.named(value, label, source, has_a_name)
        if (seen := self._seen.get(id(value))) is not None:
            self.fingerprint.append((seen[0],))
            return seen[2] if substitute is value else substitute
        self._seen[id(value)] = (index := len(self._seen)), value, value
        if type(value) is not type:
            self._visit(type(value), _NO_LABEL, None)
        if is_large(value):
            self._by_identity(value)
            return substitute
        if (parts := parts_of(value)) is None:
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
        self.failure = Uncapturable(cause, advice, **options)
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
            if is_users(vars(self._by_identity(value)).get("__name__", "")):
                self._enter_some(boxes.Entries(vars(value)), cls)
        elif cls in weakref.ProxyTypes:
            with suppress(ReferenceError):
                self._visit(value.__init__.__self__, label, None)
        elif cls is frozenset:
            for member in value:
                self._visit(member, label, None)
        elif issubclass(cls, torch.Generator | random.Random) or home_of(cls).startswith("numpy.random"):
            self._on_generator(self._by_identity(value))
        elif issubclass(cls, Iterator) and not is_followed(home_of(cls)) and not issubclass(cls, io.IOBase):
            self._fail(f"fn uses the iterator `{label[1]}`", "Take its next value outside, and pass that in.")
        else:
            self._open_object(value, label)

    def _open_function(self, fn: Any) -> None:
        module = fn.__globals__.get("__name__") or ""
        # While it runs, torch's tracer puts closures over itself in place of `Module.__call__` and others.
        if module == PATCHING_MODULE or not (fn.__closure__ or vars(fn) or is_users(module)):
            self._by_identity(fn)
            return
        self.scopes_reached.add(id(self._by_identity(fn.__globals__)))
        fields = ["__code__", "__defaults__", "__kwdefaults__", "__dict__"]
        if module.startswith("ftcheck."):  # nobody sets the code or the defaults of a transform's wrapper
            self._by_identity(fn.__code__)
            fields = [name for name in fields[1:] if getattr(fn, name) is not None]
        self._enter(boxes.Fields(fn, fields))
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            if (seen := self._seen.get(id(cell))) is not None:
                self.fingerprint.append((seen[0],))
            else:
                self._seen[id(cell)] = len(self._seen), cell, cell
                self._enter(boxes.Cell(cell, name))

    def _open_class(self, cls: type) -> None:
        for base in cls.__bases__:
            self._visit(base, _NO_LABEL, None)
        is_a_library = is_standard(home_of(cls)) or not is_followed(home_of(cls))
        if not is_a_library or cls is Tensor or issubclass(cls, nn.Module):
            self._enter_some(boxes.ClassAttributes(cls), cls, lambda name: _is_special(name, vars(cls)[name]))

    def _open_object(self, value: Any, label: Label) -> None:
        box = boxes.box_of(value)
        if box is None and not _is_only_attributes(type(value)):
            self._by_identity(value)
            if self._judge is not None:
                self._judge.opaque(value, label)
        elif isinstance(box, boxes.Items) and label in self.reads.logs:
            self.fingerprint.append("log")
        elif box is not None:
            self._enter(box, label)
        self._open_attributes(value)

    def _open_attributes(self, value: Any) -> None:
        cls = type(value)
        slots = [*slots_of(cls), *(name for base, name in _COMPILED_FIELDS if issubclass(cls, base))]
        has_dict = issubclass(cls, threading.local) or (cls.__dictoffset__ and cls is not OrderedDict)
        if _is_ours(cls):
            if names := getattr(cls, "guarded_attributes", ()):
                self._enter(boxes.Fields(value, names))
        elif slots or has_dict:
            fields = boxes.Fields(value, [*slots, "__class__", "__dict__"])
            self._enter_some(fields, cls, lambda name: name.startswith("__"))


def _is_ours(cls: type) -> bool:
    """The classes that ftcheck makes for modules count as the user's."""
    return home_of(cls).startswith("ftcheck") and not issubclass(cls, nn.Module)


def _is_imported(name: str, value: Any) -> bool:
    """Whether a module has this global for its own code, and not for `getattr` to find by a computed name."""
    return name.startswith("__") or compiled_name(value) is not None


def _is_special(name: str, value: Any) -> bool:
    """Whether it is a method of the user's that Python may call with no line naming it."""
    is_method = name.startswith("__") and name not in _ANNOTATIONS and type(value) is types.FunctionType
    return is_method and is_users(value.__globals__.get("__name__") or "")


def _is_only_attributes(cls: Any) -> bool:
    """Whether an instance has no state but its attributes, and no code that reads them unseen."""
    if _is_ours(cls):
        return bool(getattr(cls, "is_known_by_attributes", False))
    is_seen = is_followed(home_of(cls)) or issubclass(cls, nn.Module)
    return cls is types.SimpleNamespace or (cls.__new__ is object.__new__ and is_seen)
