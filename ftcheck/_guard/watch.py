"""Follow a function line by line, to learn what it reads and whether it writes."""

import sys
import types
from typing import Any

from ftcheck._guard.boxes import Contents
from ftcheck._guard.code.frames import module_of
from ftcheck._guard.code.libraries import Known, is_followed, is_standard, is_users, known
from ftcheck._guard.code.lines import Line, lines_of
from ftcheck._guard.walk import Visit, Walk
from ftcheck._guard.writes import Write, changes_in
from ftcheck._torch.backends import LAYER_TABLES
from ftcheck._util.sites import Site

# These answer a question about a class once, and remember it. tensordict makes every torch.vmap ask its own.
_MEMOISED = {
    ("abc", "__subclasscheck__"),
    ("tensordict.base", "_is_tensor_collection"),
    ("tensordict.utils", "_is_tensorclass"),
    ("tensordict.utils", "_is_unbatched"),
}


class Watch:
    """Extends a walk by each line just before it runs, to see a value before the line can change it."""

    def __init__(self, walk: Walk) -> None:
        self.walk = walk
        self._lines: set[tuple[int, int]] = set()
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
        self.walk.reads.inspected |= line.inspected
        site = Site(frame.f_code.co_filename, frame.f_lineno)
        for name in (*line.attributes, *line.globals, *(name for _, name in line.inspected)):
            self._sites.setdefault(name, site)
        self._sites |= dict.fromkeys(line.stored, site)

    def _on_each_run(self, line: Line, frame: types.FrameType) -> None:
        """For a line of the user's, whose variables may differ each time."""

    def writes(self) -> list[Write]:
        """What the function has changed so far."""
        found = ((visit, changes_in(visit, self.walk)) for visit in self.walk.visits)
        return [
            Write(visit, changes, self._where(visit, changes), self._is_only_appended_to(visit))
            for visit, changes in found
            if changes
        ]

    def _where(self, visit: Visit, changes: Contents) -> str:
        name = visit.label_of(next(iter(changes)))[1]
        return f"`{name}`" + (f" at {self._sites[name]}" if name in self._sites else "")

    def _is_only_appended_to(self, visit: Visit) -> bool:
        return self.walk.reads.inspected.isdisjoint(
            {visit.label, *self.walk.labels.get(id(visit.box.owner), ())}
        )
