"""Follow a function line by line as it is captured, to learn what it reads and whether it writes."""

import functools
import gc
import inspect
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

from torch import Tensor, nn
from torch.autograd import Function

from ftcheck._jit.failures import RunAsIs
from ftcheck._jit.passes.fit import Budget
from ftcheck._jit.state import boxes
from ftcheck._jit.state.boxes import MISSING, Box, Contents
from ftcheck._jit.state.lines import Chain, Label, Line, is_followed, is_standard, lines_of, words_in
from ftcheck._jit.state.walk import Reads, Visit, Walk, is_same
from ftcheck._torch.functorch import data_of
from ftcheck._torch.tensors import FakeTensor
from ftcheck._util.sites import Site, user_site

_IMPORTERS = ("importlib._bootstrap", "_frozen_importlib")
# tensordict makes every torch.vmap ask these about a class. They are pure, but keep their answers in globals.
_MEMOISED = {
    ("tensordict.base", "_is_tensor_collection"),
    ("tensordict.utils", "_is_tensorclass"),
    ("tensordict.utils", "_is_unbatched"),
}
_STARTS_A_THREAD = {("threading", "start"), ("concurrent.futures.thread", "submit")}
_DIFFER_IN_A_CAPTURE = frozenset(("initial_seed", "is_inference", "is_inference_mode_enabled"))
_CACHE = type(functools.cache(id))
_local = threading.local()


class Options(NamedTuple):
    """How a function is captured."""

    backend: str
    budget: Budget | None = None
    allows_logs: bool = True  # a list that it appends to then has an entry for each capture, not for each call


def current_watch() -> "Watch | None":
    """That of the innermost capture on this thread."""
    return getattr(_local, "watch", None)


@contextmanager
def traced_by(function: Any) -> Iterator[None]:
    before = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(before)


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
    """Extends a walk by each line just before it runs, so that a tensor is swapped before it is used."""

    def __init__(
        self,
        reads: Reads,
        swap: Callable[[Tensor], Tensor],
        on_generator: Callable[[Any], None],
        options: Options,
    ) -> None:
        self.options = options
        self.walk = Walk(reads, lambda tensor, _: swap(tensor), on_generator, self._swap_in)
        self._lines: set[tuple[int, int]] = set()
        self._inspected: set[Label] = set()
        self._sites: dict[str, Site] = {}  # of each name: the last new line that stores to it, or the first
        self._is_skipping = self._has_swapped_a_cell = False

    @contextmanager
    def following(self, roots: Sequence[Any]) -> Iterator[None]:
        """Afterwards the state is as it was before, but for logs, which keep their new entries on success."""
        outer, _local.watch = current_watch(), self
        keep_logs = False
        try:
            self.walk.start(roots)
            with traced_by(self._on_call):
                yield
            if self.walk.failure is not None:  # a jitted function inside has taken it for its own
                raise self.walk.failure
            self._check_writes()
            self.walk.reads.logs -= self._inspected
            keep_logs = True
        finally:
            _local.watch = outer
            for visit in reversed(self.walk.visits):
                self._undo(visit, keep_logs)
            self._empty_caches()

    def absorb(self, reads: Reads) -> None:
        """Take in the reads of a jitted function whose graph runs in place of its lines."""
        self.walk.reads.logs |= reads.logs
        self.walk.add_attributes(reads.attributes)
        for cls in reads.reflected:
            self.walk.add_reflected(cls)
        for scope, names in reads.globals.values():
            self.walk.add_globals(scope, names)

    def has_met_a_custom_function(self) -> bool:
        return any(
            issubclass(type(each), type) and issubclass(each, Function) for each in self.walk.by_identity
        )

    def _fail(self, cause: str, advice: str) -> NoReturn:
        self.walk.failure = RunAsIs(cause, advice)
        raise self.walk.failure

    def _empty_caches(self) -> None:
        for each in self.walk.by_identity:
            if type(each) is _CACHE and holds_a_fake(each):
                each.cache_clear()
                self._fail(f"`{each.__name__}` caches a tensor", "Call it outside, and pass its result in.")

    def _swap_in(self, box: Box, replaced: Contents) -> None:
        box.update(replaced)
        self._has_swapped_a_cell |= isinstance(box, boxes.Cell)

    def _on_call(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        module = frame.f_globals.get("__name__") or ""
        if self._is_skipping:
            return None
        # What a module does as it is imported is no part of the function.
        if module in _IMPORTERS or (module, frame.f_code.co_name) in _MEMOISED:
            self._is_skipping, frame.f_trace_lines = True, False
            return self._on_skipped
        if (module, frame.f_code.co_name) in _STARTS_A_THREAD and frame.f_back and frame.f_back.f_trace:
            self._fail(f"fn hands work to another thread at {user_site()}", "Do that outside the jit.")
        if module == "weakref" and not (frame.f_back and frame.f_back.f_trace):
            return None  # a table of ftcheck's or torch's own
        return self._on_line if is_followed(module) else None

    def _on_skipped(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        self._is_skipping = event != "return"
        return self._on_skipped

    def _on_line(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        code = frame.f_code
        if event == "line" and (line := lines_of(code, code.co_firstlineno).get(frame.f_lineno)):
            is_torchs = frame.f_globals.get("__name__", "").startswith("torch.")
            if (key := (id(line), id(frame.f_globals))) not in self._lines:
                self._lines.add(key)
                self._add(line, frame, is_torchs)
            if not is_torchs:
                self._add_values(line, frame)
            while self.walk.words:
                self.walk.add_attributes({self.walk.words.pop()})
            if self._has_swapped_a_cell:  # before 3.13, Python writes its stale copy of the variables back
                self._has_swapped_a_cell = frame.f_locals is None
        return self._on_line

    def _add(self, line: Line, frame: types.FrameType, is_torchs: bool) -> None:
        scope = frame.f_globals
        self.walk.by_identity.append(line)
        self.walk.add_attributes(line.attributes)
        if is_torchs:  # of its globals, only the tables of hooks change
            self.walk.add_globals(scope, [name for name in line.globals if name.endswith("_hooks")])
            return
        if not is_standard(scope.get("__name__", "").partition(".")[0]):  # whose globals never change
            self.walk.add_globals(scope, line.globals)
        for name in line.imports:
            spellings = name, name.partition(".")[0], f"{scope.get('__package__')}.{name}"
            self.walk.add_globals(sys.modules, spellings)
        self._inspected |= line.inspected
        site = Site(frame.f_code.co_filename, frame.f_lineno)
        for name in (*line.attributes, *line.globals, *(name for _, name in line.inspected)):
            self._sites.setdefault(name, site)
        self._sites |= dict.fromkeys(line.stored, site)
        for name in line.attributes & _DIFFER_IN_A_CAPTURE:
            self._fail(f"{site} calls {name}, which gives another result in a capture", "Pass that result in.")

    def _add_values(self, line: Line, frame: types.FrameType) -> None:
        """What the line reads by way of its variables, which may differ each time that it runs."""
        for chain in line.reflected:
            self.walk.add_reflected(_class_of(chain, frame))
        for cls in (_class_of(chain, frame) for chain in line.identified if "id" not in frame.f_globals):
            if cls is object or issubclass(cls, Tensor):
                site = Site(frame.f_code.co_filename, frame.f_lineno)
                self._fail(
                    f"{site} calls id, which tells a fake tensor from the real one", "Use `is`, or names."
                )
        variables = frame.f_locals
        for value in (variables.get(name) for is_variable, name in line.inspected if is_variable):
            if issubclass(type(value), list | deque):
                self._inspected |= self.walk.labels.get(id(value), set())
            elif type(value) is str:
                self.walk.words.update(words_in(value))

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

    def _check_writes(self) -> None:
        filled = None
        for visit in self.walk.visits:
            if not (changes := self._changes(visit)):
                continue
            name = visit.label_of(next(iter(changes)))[1]
            where = f"`{name}`" + (f" at {self._sites[name]}" if name in self._sites else "")
            if self.options.allows_logs and self._is_log(visit, changes):
                if holds_a_fake([each for key, each in visit.box.read().items() if key in changes]):
                    raise RunAsIs(f"fn appends a tensor to {where}", "Return it instead.")
                self.walk.reads.logs.add(visit.label)
                continue
            is_fill = all(before is MISSING or before is None or before is False for before in changes.values())
            failure = RunAsIs(
                f"fn overwrites {where}",
                "If you do not need this KV cache, pass use_cache=False."
                if any("Cache" in getattr(each.cls, "__name__", "") for each in self.walk.visits)
                else "Keep state that changes in a tensor, and update that in place or return it.",
                may_pass=True,
                quiet=is_fill and not isinstance(visit.box, boxes.Items),
            )
            if not failure.quiet:
                raise failure
            filled = filled or failure
        if filled:
            raise filled

    def _undo(self, visit: Visit, keep_logs: bool) -> None:
        if keep_logs:
            return visit.swap_back()
        changes = self._changes(visit)
        if visit.before is None and (changes or visit.replaced):
            visit.box.write(visit.found)
        elif changes or visit.replaced:
            visit.box.update({key: visit.found[key] for key in visit.replaced} | changes)


def _class_of(chain: Chain, frame: types.FrameType) -> type:
    """The class of what the chain names, or that class itself. `object` stands for every class."""
    value = frame.f_locals.get(chain[0], frame.f_globals.get(chain[0], MISSING)) if chain else MISSING
    for name in chain[1:]:
        children = vars(value).get("_modules", {}) if issubclass(type(value), nn.Module) else {}
        value = inspect.getattr_static(value, name, children.get(name, MISSING))
        if hasattr(type(value), "__get__"):
            return object
    return object if value is MISSING else value if issubclass(type(value), type) else type(value)
