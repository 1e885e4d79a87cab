"""Follow a function line by line, to learn what it reads and whether it writes."""

import gc
import sys
import types
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from ftcheck._guard import boxes
from ftcheck._guard.boxes import MISSING, Contents
from ftcheck._guard.code.frames import module_of
from ftcheck._guard.code.libraries import Known, is_followed, is_standard, is_users, known
from ftcheck._guard.code.lines import Label, Line, lines_of
from ftcheck._guard.reads import is_same
from ftcheck._guard.walk import Visit, Walk
from ftcheck._torch.backends import LAYER_TABLES
from ftcheck._torch.functorch import data_of
from ftcheck._torch.tensors import FakeTensor
from ftcheck._util.sites import Site

# tensordict makes every torch.vmap ask these about a class. They are pure, but keep their answers in globals.
_MEMOISED = {
    ("tensordict.base", "_is_tensor_collection"),
    ("tensordict.utils", "_is_tensorclass"),
    ("tensordict.utils", "_is_unbatched"),
}


class traced_by:
    """`sys.settrace` as a context. Each jitted call enters one, and a class is quicker than a generator."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __enter__(self) -> None:
        self._before = sys.gettrace()
        sys.settrace(self._function)

    def __exit__(self, *_: object) -> None:
        sys.settrace(self._before)


@contextmanager
def no_collections() -> Iterator[None]:
    """The garbage collector runs other people's Python, which would be taken for the function's own."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def holds_a_fake(value: Any) -> bool:
    """Whether a tensor of the capture is anywhere inside `value`."""
    stack, seen = [value], set()
    while stack:
        cls = type(each := stack.pop())
        if issubclass(cls, Tensor):
            if type(data_of(each)) is FakeTensor:
                return True
        elif id(each) not in seen and not issubclass(cls, type | types.ModuleType | types.FrameType):
            seen.add(id(each))
            is_function = cls is types.FunctionType
            stack += [each.__closure__, each.__defaults__] if is_function else gc.get_referents(each)
    return False


class Watch:
    """Extends a walk by each line just before it runs, to see a value before the line can change it."""

    def __init__(self, walk: Walk) -> None:
        self.walk = walk
        self._lines: set[tuple[int, int]] = set()
        self._inspected: set[Label] = set()
        self._sites: dict[str, Site] = {}  # of each name: the last new line that stores to it, or the first
        self._is_skipping = False

    def _on_call(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        if self._is_skipping:
            return None
        module, name = module_of(frame), frame.f_code.co_name
        # What a logger's handlers do, or a module as it is imported, is no part of the function.
        if (not is_users(module) and known(module, name) is Known.EFFECT) or (module, name) in _MEMOISED:
            return self._skip(frame)
        is_called_by_a_line = frame.f_back is not None and frame.f_back.f_trace is not None
        if module == "weakref" and not is_called_by_a_line:
            return None  # a table of ftcheck's or torch's own
        if not module and id(frame.f_globals) not in self.walk.scopes_reached:
            if not is_called_by_a_line:
                return None  # code that a library has generated for itself
            self.walk.scopes_reached.add(id(frame.f_globals))
        return self._on_line if is_followed(module) else None

    def _skip(self, frame: types.FrameType) -> Any:
        """Follow nothing until this frame returns."""
        self._is_skipping, frame.f_trace_lines = True, False
        return self._on_skipped

    def _on_skipped(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        self._is_skipping = event != "return"
        return self._on_skipped

    def _on_line(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        code = frame.f_code
        if event == "line" and (line := lines_of(code, code.co_firstlineno).get(frame.f_lineno)):
            is_torchs = module_of(frame).startswith("torch.")
            if (key := (id(line), id(frame.f_globals))) not in self._lines:
                self._lines.add(key)
                self._add(line, frame, is_torchs)
            if not is_torchs:
                self._on_each_run(line, frame)
            while self.walk.words:
                self.walk.add_attributes({self.walk.words.pop()})
        return self._on_line

    def _add(self, line: Line, frame: types.FrameType, is_torchs: bool) -> None:
        scope = frame.f_globals
        self.walk.by_identity.append(line)
        self.walk.add_attributes(line.attributes)
        if is_torchs:  # its other tables are only filled as caches
            self.walk.add_globals(scope, filter(LAYER_TABLES.fullmatch, line.globals))
            return
        if not is_standard(module_of(frame)):  # whose globals never change
            self.walk.add_globals(scope, line.globals)
        for name in line.imports:
            spellings = name, name.partition(".")[0], f"{scope.get('__package__')}.{name}"
            self.walk.add_globals(sys.modules, spellings)
        self._inspected |= line.inspected
        site = Site(frame.f_code.co_filename, frame.f_lineno)
        for name in (*line.attributes, *line.globals, *(name for _, name in line.inspected)):
            self._sites.setdefault(name, site)
        self._sites |= dict.fromkeys(line.stored, site)

    def _on_each_run(self, line: Line, frame: types.FrameType) -> None:
        """For a line of the user's, whose variables may differ each time."""

    def _where(self, visit: Visit, changes: Contents) -> str:
        name = visit.label_of(next(iter(changes)))[1]
        return f"`{name}`" + (f" at {self._sites[name]}" if name in self._sites else "")

    def _changes(self, visit: Visit) -> Contents:
        """The keys that the function has written, with what they held."""
        now, given = visit.box.read(), visit.found | visit.replaced
        if visit.before is None:
            added: Iterable[Any] = now.keys() - given.keys()
        else:
            added = now.keys() - visit.before.keys() if visit.cls is not None else ()
            if visit.cls is not None and not self.walk.is_reflected(visit.cls):
                added = self.walk.reads.attributes.intersection(added)
        written = [*(key for key in given if not is_same(given[key], now.get(key, MISSING))), *added]
        is_import = lambda key: given.get(key, MISSING) is MISSING and type(now[key]) is types.ModuleType
        changes = {key: visit.found.get(key, MISSING) for key in written if not is_import(key)}
        for key in now if visit.before is not None and visit.cls is not None else ():
            # Written before any line named it, as the hook of torch.nn.utils.prune writes `weight`.
            first, before = visit.found.get(key, now[key]), (visit.before or {}).get(key, MISSING)
            if first is not before and issubclass(type(first), Tensor) and holds_a_fake(first):
                changes[key] = before
        return changes

    def _is_log(self, visit: Visit, changes: Contents) -> bool:
        labels = {visit.label, *self.walk.labels.get(id(visit.box.owner), ())}
        if not isinstance(visit.box, boxes.Items) or not labels.isdisjoint(self._inspected):
            return False
        return (
            all(before is MISSING for before in changes.values()) or getattr(visit.box.owner, "maxlen", 0) > 0
        )

    def _undo(self, visit: Visit) -> None:
        changes = self._changes(visit)
        if visit.before is None and (changes or visit.replaced):
            visit.box.write(visit.found)
        elif changes or visit.replaced:
            visit.box.update({key: visit.found[key] for key in visit.replaced} | changes)


def is_fill(changes: Contents) -> bool:
    """Whether they only fill in what was missing, as a cache or a default does."""
    return all(before is MISSING or before is None or before is False for before in changes.values())
