"""Follow a function as it is captured: swap its tensors for fakes, and refuse what a graph would freeze."""

import functools
import inspect
import threading
import types
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

from torch import Tensor, nn
from torch.autograd import Function

from ftcheck._guard import boxes
from ftcheck._guard.boxes import MISSING, Box, Contents
from ftcheck._guard.failures import RunAsIs
from ftcheck._guard.lines import Chain, Line, words_in
from ftcheck._guard.walk import Reads, Walk
from ftcheck._guard.watch import Watch, holds_a_fake, is_fill, traced_by
from ftcheck._jit.passes.fit import Budget
from ftcheck._util.sites import Site, user_site

_STARTS_A_THREAD = {("threading", "start"), ("concurrent.futures.thread", "submit")}
_DIFFER_IN_A_CAPTURE = frozenset(("initial_seed", "is_inference", "is_inference_mode_enabled"))
_CACHE = type(functools.cache(id))
_local = threading.local()


class Options(NamedTuple):
    """How a function is captured."""

    backend: str
    budget: Budget | None = None
    allows_logs: bool = True  # a list that it appends to then has an entry for each capture, not for each call


def current_watch() -> "CaptureWatch | None":
    """That of the innermost capture on this thread."""
    return getattr(_local, "watch", None)


class CaptureWatch(Watch):
    """A tensor is swapped before the line that uses it runs."""

    def __init__(
        self,
        reads: Reads,
        swap: Callable[[Tensor], Tensor],
        on_generator: Callable[[Any], None],
        options: Options,
    ) -> None:
        super().__init__(Walk(reads, lambda tensor, _: swap(tensor), on_generator, self._swap_in))
        self.options, self._has_swapped_a_cell = options, False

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
                if keep_logs:
                    visit.swap_back()
                else:
                    self._undo(visit)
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
        called = frame.f_globals.get("__name__"), frame.f_code.co_name
        if called in _STARTS_A_THREAD and not self._is_skipping and frame.f_back and frame.f_back.f_trace:
            self._fail(f"fn hands work to another thread at {user_site()}", "Do that outside the jit.")
        return super()._on_call(frame, event, arg)

    def _on_line(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        next_function = super()._on_line(frame, event, arg)
        if self._has_swapped_a_cell and event == "line":  # before 3.13, Python writes its stale variables back
            self._has_swapped_a_cell = frame.f_locals is None
        return next_function

    def _add(self, line: Line, frame: types.FrameType, is_torchs: bool) -> None:
        super()._add(line, frame, is_torchs)
        for name in () if is_torchs else line.attributes & _DIFFER_IN_A_CAPTURE:
            site = Site(frame.f_code.co_filename, frame.f_lineno)
            self._fail(f"{site} calls {name}, which gives another result in a capture", "Pass that result in.")

    def _on_each_run(self, line: Line, frame: types.FrameType) -> None:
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

    def _check_writes(self) -> None:
        filled = None
        for visit in self.walk.visits:
            if not (changes := self._changes(visit)):
                continue
            where = self._where(visit, changes)
            if self.options.allows_logs and self._is_log(visit, changes):
                if holds_a_fake([each for key, each in visit.box.read().items() if key in changes]):
                    raise RunAsIs(f"fn appends a tensor to {where}", "Return it instead.")
                self.walk.reads.logs.add(visit.label)
                continue
            failure = RunAsIs(
                f"fn overwrites {where}",
                "If you do not need this KV cache, pass use_cache=False."
                if any("Cache" in getattr(each.cls, "__name__", "") for each in self.walk.visits)
                else "Keep state that changes in a tensor, and update that in place or return it.",
                may_pass=True,
                quiet=is_fill(changes) and not isinstance(visit.box, boxes.Items),
            )
            if not failure.quiet:
                raise failure
            filled = filled or failure
        if filled:
            raise filled


def _class_of(chain: Chain, frame: types.FrameType) -> type:
    """The class of what the chain names, or that class itself. `object` stands for every class."""
    value = frame.f_locals.get(chain[0], frame.f_globals.get(chain[0], MISSING)) if chain else MISSING
    for name in chain[1:]:
        children = vars(value).get("_modules", {}) if issubclass(type(value), nn.Module) else {}
        value = inspect.getattr_static(value, name, children.get(name, MISSING))
        if hasattr(type(value), "__get__"):
            return object
    return object if value is MISSING else value if issubclass(type(value), type) else type(value)
