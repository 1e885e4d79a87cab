"""A snapshot of the state that a capture read, for later calls to compare with and for derivatives to see."""

import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ftcheck._guard.boxes import MISSING, Box, Contents
from ftcheck._guard.reads import Reads, is_same, is_same_answer
from ftcheck._guard.walk import Source, Visit, Walk, parts_of, with_parts
from ftcheck._torch.compilers.tracing import MODULE_TABLES


@dataclass
class _Hidden:
    """Stands for a tensor, which the guard must not keep alive."""

    index: int


def _filled(template: Any, tensors: Sequence[Tensor]) -> Any:
    if type(template) is _Hidden:
        return tensors[template.index]
    if (parts := parts_of(template)) is None:
        return template
    new = [_filled(part, tensors) for part in parts]
    return template if all(map(operator.is_, new, parts)) else with_parts(template, new)


def _held(value: Any) -> Callable[[], Any]:
    return lambda: value


class Guard:
    """The state behind some roots, as far as `reads` follows it. The tensors in it are hidden inputs.

    With `beyond`, it checks only what that other guard does not.
    """

    def __init__(self, reads: Reads, roots: Sequence[Any], beyond: "Guard | None" = None) -> None:
        self.reads = reads
        self._roots = [
            weakref.ref(root) if issubclass(type(root), nn.Module) else _held(root) for root in roots
        ]
        self.sources: list[Source] = []
        generators: list[Any] = []
        walk = Walk(reads, self._hide, generators.append)
        walk.start(roots)
        self.fingerprint, self.by_identity, self.generators = walk.fingerprint, walk.by_identity, generators
        self.visits = walk.visits
        tables = {id(visit.box.owner) for visit in walk.visits if visit.label[1] in MODULE_TABLES}
        self.in_modules = [id(owner) in tables for _, owner, _ in self.sources]  # for each tensor
        self._values: defaultdict[Callable[..., Any], list[tuple[Any, ...]]] = defaultdict(list)
        self._outlines: defaultdict[Callable[..., Any], list[tuple[Any, ...]]] = defaultdict(list)
        known = {} if beyond is None else {_identity(visit.box): visit.found for visit in beyond.visits}
        for visit in walk.visits:
            self._add_checks(visit, known.get(_identity(visit.box)))
        asked = set() if beyond is None else {id(getter) for getter in beyond.reads.getters.values()}
        self._answers = [(getter, answer) for getter, answer in walk.answers if id(getter) not in asked]
        self.is_empty = not (self._values or self._outlines or self._answers)
        # By column, so that `holds` runs in C.
        self._values, self._outlines = (
            defaultdict(list, {function: list(zip(*rows, strict=True)) for function, rows in checks.items()})
            for checks in (self._values, self._outlines)
        )

    @property
    def roots(self) -> list[Any]:
        """It does not keep a module among them alive."""
        return [root() for root in self._roots]

    def _hide(self, tensor: Tensor, source: Source) -> _Hidden:
        self.sources.append(source)
        return _Hidden(len(self.sources) - 1)

    def _add_checks(self, visit: Visit, known: Contents | None) -> None:
        box, visit.before = visit.box, visit.before and dict.fromkeys(visit.before)
        if box.outline is not None and known is None:
            self._outlines[box.outline].append((box.owner, box.outline(box.owner)))
        for key, value in visit.found.items():
            if type(visit.replaced.get(key)) is _Hidden:
                visit.found[key] = None
            elif box.get is not None and key not in (known or ()):
                self._values[box.get].append((box.owner, key, None if value is MISSING else value))

    def holds(self, roots: Sequence[Any]) -> bool:
        """Whether every object is the very same. If not, a new guard may still have an equal fingerprint."""
        try:
            return (
                all(map(operator.is_, roots, self.roots))
                and all(tuple(map(f, owners)) == then for f, (owners, then) in self._outlines.items())
                and all(
                    all(map(operator.is_, map(get, owners, keys), then))
                    for get, (owners, keys, then) in self._values.items()
                )
                and self.new_answer() is None
            )
        except (AttributeError, ValueError):  # a slot or a variable has been deleted
            return False

    def new_answer(self) -> str | None:
        """The name of some getter that now gives another result."""
        for getter, answer in self._answers:
            if not is_same_answer(getter(), answer):
                return getter.name
        return None

    def changed(self) -> str | None:
        """The name of some value that is not as it was."""
        for visit in self.visits:
            now = visit.box.read()
            for key, value in visit.found.items():
                if key not in visit.replaced and not is_same(value, now.get(key, MISSING)):
                    return visit.label_of(key)[1]
        return self.new_answer()

    def tensors(self) -> list[Any]:
        """What is now where the tensors were."""
        return [get(owner, key) for get, owner, key in self.sources]

    def loose_tensors(self) -> Iterator[Tensor]:
        """Those of `tensors` that are in no module, and are still there."""
        for (get, owner, key), is_a_modules in zip(self.sources, self.in_modules, strict=True):
            with suppress(AttributeError, LookupError, ValueError):
                if not is_a_modules and issubclass(type(tensor := get(owner, key)), Tensor):
                    yield tensor

    @contextmanager
    def reinstated(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Put the state back as it was, with these as its tensors, and afterwards as it is now."""
        with ExitStack() as undo:
            for visit in self.visits:
                box, now = visit.box, visit.box.read()
                then = visit.found | {
                    key: _filled(template, tensors) for key, template in visit.replaced.items()
                }
                if visit.before is None:
                    if list(then) != list(now) or not all(map(operator.is_, then.values(), now.values())):
                        undo.callback(box.write, now)
                        box.write(then)
                    continue
                if visit.cls is not None:
                    then |= dict.fromkeys((now.keys() - visit.before.keys()) & self.reads.attributes, MISSING)
                if changes := {key: value for key, value in then.items() if now.get(key, MISSING) is not value}:
                    undo.callback(box.update, {key: now.get(key, MISSING) for key in changes})
                    box.update(changes)
            yield

    @contextmanager
    def with_stand_ins(self, stand_ins: dict[int, Tensor]) -> Iterator[None]:
        """Leave the state as it is now, but for these tensors, which are given by the ids of the real ones."""
        swap = lambda tensor, _: stand_ins.get(id(tensor), tensor)
        walk = Walk(self.reads, swap, lambda _: None, lambda box, replaced: box.update(replaced))
        try:
            walk.start(self.roots)
            yield
        finally:
            for visit in reversed(walk.visits):
                visit.swap_back()


def _identity(box: Box) -> tuple[type, int]:
    return type(box), id(getattr(box, "_cls", box.owner))
