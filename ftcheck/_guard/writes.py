"""What a function has written to the state that a walk found: the comparison, its meaning, and the way back."""

import gc
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from ftcheck._guard import boxes
from ftcheck._guard.boxes import MISSING, Contents
from ftcheck._guard.reads import is_same
from ftcheck._guard.walk import Visit, Walk
from ftcheck._torch.functorch import data_of
from ftcheck._torch.tensors import FakeTensor


class Write(NamedTuple):
    """The changes to one box."""

    visit: Visit
    changes: Contents  # the keys that were written, with what they held before
    where: str
    is_unread: bool  # no line did more with the box than append to it

    @property
    def is_a_list(self) -> bool:
        return isinstance(self.visit.box, boxes.Items)

    @property
    def is_a_log(self) -> bool:
        """A bounded deque moves its entries as it grows."""
        only_grew = all(before is MISSING for before in self.changes.values())
        return (
            self.is_a_list and self.is_unread and (only_grew or getattr(self.visit.box.owner, "maxlen", 0) > 0)
        )

    @property
    def fills_a_memo(self) -> bool:
        """Whether it only fills in what was missing, with what would serve a call on real tensors too."""
        now = self.visit.box.read()
        values = [now.get(key) for key in self.changes]
        is_of_the_capture = holds_a_fake([*self.changes, *values]) or any(x is FakeTensor for x in values)
        return is_fill(self.changes) and not (self.is_a_list or is_of_the_capture)


class Fill(NamedTuple):
    """The entries that a call has added to a memo."""

    box: boxes.Box
    entries: Contents

    @classmethod
    def taken_back(cls, write: Write) -> "Fill":
        box = write.visit.box
        entries = {key: value for key, value in box.read().items() if key in write.changes}
        box.update(write.changes)
        return cls(box, entries)


def is_fill(changes: Contents) -> bool:
    """Whether they only fill in what was missing, as a cache or a default does."""
    return all(before is MISSING or before is None or before is False for before in changes.values())


def changes_in(visit: Visit, walk: Walk) -> Contents:
    """The keys of its box that have been written since the walk, with what they held. It changes nothing."""
    now, given = visit.box.read(), visit.found | visit.replaced
    written = [key for key in given if not is_same(given[key], now.get(key, MISSING))]
    was_absent = lambda key: given.get(key, MISSING) is MISSING or key not in written
    is_import = lambda key: was_absent(key) and type(now[key]) is types.ModuleType
    changes = {
        key: visit.found.get(key, MISSING)
        for key in (*written, *_added(visit, now, walk))
        if not is_import(key)
    }
    return changes | _filled_with_fakes(visit, now)


def _added(visit: Visit, now: Contents, walk: Walk) -> Iterable[Any]:
    """Of an object's new attributes, only those count that some line could read."""
    if visit.before is None:
        return now.keys() - visit.found.keys()
    if visit.cls is None:
        return ()
    added = now.keys() - visit.before.keys()
    return added if walk.is_reflected(visit.cls) else added & walk.reads.attributes


def _filled_with_fakes(visit: Visit, now: Contents) -> Contents:
    """Attributes that were written before any line named them, as a pruned layer's `weight` is."""
    if visit.before is None or visit.cls is None:
        return {}
    pairs = {key: (visit.found.get(key, value), visit.before.get(key, MISSING)) for key, value in now.items()}
    is_a_fake = lambda value: issubclass(type(value), Tensor) and holds_a_fake(value)
    return {key: before for key, (first, before) in pairs.items() if first is not before and is_a_fake(first)}


def undo(walk: Walk) -> None:
    """Put every box back as the walk found it, with its real tensors."""
    for visit in reversed(walk.visits):
        changes = changes_in(visit, walk)
        if visit.before is None and (changes or visit.replaced):
            visit.box.write(visit.found)
        elif changes or visit.replaced:
            visit.box.update({key: visit.found[key] for key in visit.replaced} | changes)


def holds_a_fake(value: Any) -> bool:
    """Whether a tensor of the capture is anywhere inside `value`."""
    stack, seen = [value], set()
    while stack:
        cls = type(tensor := stack.pop())
        if issubclass(cls, Tensor):
            if type(data_of(tensor)) is FakeTensor:
                return True
        elif id(tensor) not in seen and not issubclass(cls, type | types.ModuleType | types.FrameType):
            seen.add(id(tensor))
            is_function = cls is types.FunctionType
            stack += [tensor.__closure__, tensor.__defaults__] if is_function else gc.get_referents(tensor)
    return False
