"""Follow a function as it is captured: swap its tensors for fakes, and refuse what a graph would freeze."""

import gc
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

from torch import Generator, Tensor
from torch.autograd import Function

from ftcheck._graph.options import Options
from ftcheck._guard import boxes
from ftcheck._guard.allowlist import Allowlist, class_of
from ftcheck._guard.boxes import Box, Contents
from ftcheck._guard.code.frames import refresh, traced_by
from ftcheck._guard.code.libraries import is_users
from ftcheck._guard.code.lines import Line, lines_of
from ftcheck._guard.failures import Uncapturable
from ftcheck._guard.reads import Reads
from ftcheck._guard.writes import Fill, Write, holds_a_fake, is_fill, undo
from ftcheck._torch.autograd import in_dual_level
from ftcheck._torch.compilers.tracing import is_real
from ftcheck._transforms.custom.rules import WithRule
from ftcheck._util.sites import Site
from ftcheck.errors import RematError

T = TypeVar("T")

_DIFFER_IN_A_CAPTURE = frozenset(("initial_seed", "is_inference", "is_inference_mode_enabled"))
_local = threading.local()


def current_watch() -> "CaptureWatch | None":
    """That of the innermost capture on this thread."""
    return getattr(_local, "watch", None)


def outer_options() -> Options | None:
    """Those of the innermost capture on this thread."""
    watch: CaptureWatch | None = getattr(_local, "watch", None)
    return None if watch is None else watch.options


class CaptureWatch(Allowlist):
    """A tensor is swapped before the line that uses it runs."""

    def __init__(
        self,
        reads: Reads,
        swap: Callable[[Tensor], Tensor],
        on_generator: Callable[[Generator], None],
        options: Options,
        is_first: bool = False,
    ) -> None:
        super().__init__(reads, lambda tensor, _: swap(tensor), on_generator, self._swap_in, is_first)
        self.options, self._has_swapped_a_cell, self._made = options, False, 0
        self._callbacks: list[Callable[..., Any]] = []
        self.began_in_a_dual_level = in_dual_level()  # which gives none of its fakes a tangent

    @contextmanager
    def following(self, roots: Sequence[Any], fills: list[Fill] | None) -> Iterator[None]:
        """Afterwards the state is as it was before, but for logs, which keep their new entries on success.

        The function may fill a memo only if there is a list of `fills`, which then gets the entries.
        """
        outer, _local.watch = current_watch(), self
        keep_logs = False
        try:
            self.walk.start(roots)
            with self._tracing():
                yield
            self._finish()
            writes = self.writes()
            filled = [write for write in writes if fills is not None and write.fills_a_memo]
            writes = [write for write in writes if not any(write is fill for fill in filled)]
            objects = (visit.box.owner for visit in self.walk.visits if type(visit.box) is boxes.Fields)
            has_a_kv_cache = any(type(reached).__name__.endswith("Cache") for reached in objects)
            if (failure := _objection(writes, self.options.allows_logs, has_a_kv_cache)) is not None:
                raise failure
            self.walk.reads.logs |= {write.visit.label for write in writes}
            self.walk.reads.logs -= self.walk.reads.inspected
            self.walk.reads.logs -= {
                visit.label for visit in self.walk.visits if not self._is_only_appended_to(visit)
            }
            if self._callbacks:
                self._check_callbacks()
            keep_logs = True
            if fills is not None:
                fills += map(Fill.taken_back, filled)
        finally:
            _local.watch = outer
            for lookups in self._lookups.values():
                lookups.close()
            if keep_logs:
                for visit in reversed(self.walk.visits):
                    visit.swap_back()
            else:
                undo(self.walk)
            self._empty_caches()

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        try:
            with traced_by(tracer := self._on_call):
                yield
                is_unbroken = sys.gettrace() is tracer
        except Exception as error:  # perhaps from compiled code that wanted the real container
            if self._lookups and not isinstance(error, RematError):
                next(iter(self._lookups.values())).refuse()
            raise
        if self.walk.failure is not None:  # the function has caught it, or a jitted function inside has
            raise self.walk.failure
        if not is_unbroken:
            self.refuse("fn is traced by a debugger", "Remove the breakpoint to capture it.")

    def absorb(self, reads: Reads) -> None:
        """Take in the reads of a jitted function whose graph runs in place of its lines."""
        self.walk.reads.logs |= reads.logs
        self.walk.reads.inspected |= reads.inspected
        self.walk.reads.is_personal |= reads.is_personal
        self.walk.add_attributes(reads.attributes)
        for cls in reads.reflected:
            self.walk.add_reflected(cls)
        for scope, names in reads.globals.values():
            self.walk.add_globals(scope, names)
        for getter in reads.getters.values():
            self.walk.add_getter(getter)

    def will_call(self, fn: Callable[..., Any]) -> None:
        """The graph will call `fn` whenever it runs, so the lists that only `fn` uses are no state to guard."""
        self.walk.reads.is_personal = True
        self._callbacks.append(fn)
        if code := getattr(getattr(fn, "func", fn), "__code__", None):
            self.walk.reads.logs |= {(True, name) for name in (*code.co_freevars, *code.co_names)}

    def _check_callbacks(self) -> None:
        """What the capture has made for itself will not be there when the graph calls them."""
        with self._real_state():
            for value in (value for fn in self._callbacks for value in _held_by(fn)):
                is_a_fake = isinstance(value, Tensor) and not is_real(value)
                if is_a_fake or (type(value) in (list, dict, set) and not self.walk.has_seen(value)):
                    kind = "tensor" if is_a_fake else type(value).__name__
                    raise Uncapturable(
                        f"a callback or a stream's source uses a {kind} that fn is given or makes",
                        "Let it use only what fn closes over, or return that value among the ys.",
                    )

    @contextmanager
    def _real_state(self) -> Iterator[None]:
        """Inside, the function's state has its real tensors."""
        with ExitStack() as undo:
            for visit in reversed(self.walk.visits):
                fakes = set(map(id, visit.replaced.values()))
                if swapped := fakes and {key: x for key, x in visit.box.read().items() if id(x) in fakes}:
                    undo.callback(visit.box.update, swapped)
                    visit.swap_back()
            yield

    def made_once(self, make: Callable[[], T]) -> T:
        """What `make` gives at the first capture."""
        made, self._made = self.walk.reads.made, self._made + 1
        if len(made) < self._made:
            with self._real_state():
                made.append(make())
        return made[self._made - 1]  # type: ignore[no-any-return]

    def read_ahead(self) -> bool:
        """Reach what the custom rules name, since a derivative can take no new input. Says if there are any."""
        found = [reached for reached in self.walk.by_identity if issubclass(type(reached), WithRule)]
        for rule in (getattr(rule, "__func__", rule) for function in found for rule in function.rules):
            if type(rule) is types.FunctionType and is_users(rule.__globals__.get("__name__") or ""):
                for line in lines_of(rule.__code__, rule.__code__.co_firstlineno).values():
                    self.walk.add_attributes(line.attributes)
                    self.walk.add_globals(rule.__globals__, line.globals)
        return bool(found)

    def has_met_a_custom_function(self) -> bool:
        return any(
            issubclass(type(reached), type) and issubclass(reached, Function)
            for reached in self.walk.by_identity
        )

    def _empty_caches(self) -> None:
        spoilt = [memo.function for memo in self._memos.values() if holds_a_fake(memo.results())]
        for function in spoilt:
            function.cache_clear()
        if spoilt:
            self.refuse(f"`{spoilt[0].__name__}` caches a tensor", "Call it outside, and pass its result in.")

    def _swap_in(self, box: Box, replaced: Contents) -> None:
        box.update(replaced)
        self._has_swapped_a_cell |= isinstance(box, boxes.Cell)

    def _on_line(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        next_function = super()._on_line(frame, event, arg)
        if self._has_swapped_a_cell and event == "line":
            self._has_swapped_a_cell = False
            refresh(frame)
        return next_function

    def _add(self, line: Line, frame: types.FrameType, is_torchs: bool) -> None:
        super()._add(line, frame, is_torchs)
        for name in () if is_torchs else line.attributes & _DIFFER_IN_A_CAPTURE:
            site = Site(frame.f_code.co_filename, frame.f_lineno)
            self.refuse(f"{site} calls {name}, which gives another result in a capture", "Pass that result in.")

    def _on_each_run(self, line: Line, frame: types.FrameType) -> None:
        super()._on_each_run(line, frame)
        for cls in (class_of(chain, line, frame) for chain in line.identified if "id" not in frame.f_globals):
            if cls is object or issubclass(cls, Tensor):
                site = Site(frame.f_code.co_filename, frame.f_lineno)
                self.refuse(
                    f"{site} calls id, which tells a fake tensor from the real one", "Use `is`, or names."
                )


def _objection(writes: Sequence[Write], allows_logs: bool, has_a_kv_cache: bool) -> Uncapturable | None:
    """Why no graph can stand for a function that made these writes. None if they all go to logs."""
    advice = "Keep state that changes in a tensor, and update that in place or return it."
    advice = "If you do not need this KV cache, pass use_cache=False." if has_a_kv_cache else advice
    objections = []
    for write in writes:
        if not (allows_logs and write.is_a_log):
            quiet = is_fill(write.changes) and not write.is_a_list
            cure = f"If only its first call does, make that one without jit. {advice}" if quiet else advice
            objections.append(Uncapturable(f"fn overwrites {write.where}", cure, may_pass=True, quiet=quiet))
        elif holds_a_fake([value for key, value in write.visit.box.read().items() if key in write.changes]):
            objections.append(Uncapturable(f"fn appends a tensor to {write.where}", "Return it instead."))
    return min(objections, key=lambda failure: failure.quiet, default=None)


def _held_by(fn: Any) -> list[Any]:
    if type(fn) is partial:
        return [*_held_by(fn.func), *fn.args, *fn.keywords.values()]
    return [getattr(fn, "__self__", None), *gc.get_referents(*getattr(fn, "__closure__", None) or ())]
