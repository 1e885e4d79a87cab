"""Find the capture that a call may use, or make one.

1. The caller's own binding, if its guard finds the very same objects. This is the usual case, and is quick.
2. Another caller's capture, if the objects are alike in all that it read. So equal blocks share one.
3. A new capture. After failures with this key, the tries become ever rarer.
"""

import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from ftcheck._graph.lock import LOCK
from ftcheck._graph.options import Options
from ftcheck._graph.waits import waiting
from ftcheck._guard.failures import Fallback, Mismatch, Uncapturable, warn
from ftcheck._guard.guard import Guard
from ftcheck._guard.signature import is_plain, signature_of
from ftcheck._guard.writes import Fill
from ftcheck._jit.arguments import Arguments
from ftcheck._jit.binding import Binding, Derivative
from ftcheck._jit.capture.first import Captured, FirstCapture
from ftcheck._jit.capture.watch import current_watch
from ftcheck._tape.scopes import name_of
from ftcheck._transforms.remat import InRegion
from ftcheck._util.caches import LRUCache

_CALLERS = 512
_BYTES = 512 * 2**20  # that the bindings of one caller may keep alive
_BINDINGS = 4  # for each key, as for train() and eval()
_FAILED_KEYS = 1024
_PATIENCE = 64  # calls between a failure and the next try, which doubles each time
_MANY_STATES = 8  # captures for one set of shapes, which deserve a warning
_MANY_SHAPES = 64


class Found(NamedTuple):
    """A binding, with the call's tensors."""

    binding: Binding
    tensors: list[Tensor]
    fills: Sequence[Fill] = ()  # which the call must make. The binding then serves no other


@dataclass
class _Caller:
    """A function, with the modules among its arguments."""

    bindings: dict[Hashable, list[Binding]] = field(default_factory=dict)  # the most recently used come last
    modules: list[weakref.ref[nn.Module]] = field(default_factory=list)
    captures: Counter[Hashable] | None = field(default_factory=Counter)  # by shapes, until it has warned
    filled_for: Hashable = None  # the key of its last capture, if that filled a memo

    def add(self, key: Hashable, binding: Binding) -> None:
        """Make it the first of its key, and forget the oldest keys beyond the limit."""
        others = [other for other in self.bindings.pop(key, ()) if other.captured is not binding.captured]
        self.bindings[key] = [binding, *others[: _BINDINGS - 1]]
        seen, total = {id(storage) for storage in binding.storages()}, 0
        for older in list(reversed(self.bindings))[1:]:
            for other in self.bindings[older]:
                held = {
                    id(storage): storage.nbytes() for storage in other.storages() if id(storage) not in seen
                }
                seen.update(held)
                total += other.nbytes + sum(held.values())
            if total > _BYTES:
                del self.bindings[older]

    def count(self, key: Hashable, arguments: Arguments) -> None:
        """Count a capture, and warn once if there are many."""
        if (captures := self.captures) is None:
            return
        captures[shapes := tuple(tensor.shape for tensor in arguments.tensors)] += 1
        if captures[shapes] == _MANY_STATES:
            changed = next(
                filter(None, (binding.guard.changed() for binding in self.bindings.get(key, ()))), None
            )
            reason = f"a new value of `{changed}`" if changed else "other arguments"
            reason = f"most recently for {reason}. Pass numbers that change as tensors."
        elif len(captures) == _MANY_SHAPES:
            reason = f"for {_MANY_SHAPES} sets of shapes. Pad them to a few sizes."
        else:
            return
        self.captures = None
        warn(f"jit has captured {name_of(arguments.roots[0])} {captures.total()} times, {reason}")


@dataclass
class _Failures:
    """Those in a row, for one key."""

    count: int = 0
    wait: int = 0  # calls until the next try
    was_quiet: bool = False

    def add(self, may_pass: bool = False) -> None:
        self.count += 1
        self.wait = 0 if may_pass and self.count == 1 else _PATIENCE << self.count


class Cache:
    """The captures of one jitted function, or of all the modules of one `remat_modules`."""

    def __init__(self, options: Options, region: InRegion | None, fallback: Fallback) -> None:
        self._options, self._region, self.fallback = options, region, fallback
        self._callers = LRUCache[Hashable, _Caller](_CALLERS)
        self._captures = weakref.WeakKeyDictionary[Derivative, tuple[Hashable, Captured]]()
        self._failures = LRUCache[Hashable, _Failures](_FAILED_KEYS)

    def find(self, arguments: Arguments, may_fill: bool) -> Found | None:
        """None if a capture has failed lately, and it is too soon for another try."""
        key = arguments.key()
        with LOCK:
            caller = self._caller(arguments)
            if bindings := caller.bindings.get(key):
                if len(caller.bindings) > 1:
                    caller.bindings[key] = caller.bindings.pop(key)
                if (found := _own(bindings, arguments)) is not None:
                    bindings.insert(0, bindings.pop(bindings.index(found.binding)))
                    return found
            found = self._shared(key, arguments) or self._new(caller, key, arguments, may_fill)
            if found is not None and not found.fills:
                caller.add(key, found.binding)
            return found

    def _caller(self, arguments: Arguments) -> _Caller:
        modules = arguments.modules()
        ids = tuple(map(id, (arguments.roots[0], *modules)))
        if (caller := self._callers.get(ids)) is None:
            caller = self._callers[ids] = _Caller()
            forget = partial(_forget, weakref.ref(self._callers), ids)  # its guards hold their weights
            caller.modules = [weakref.ref(module, forget) for module in modules]
        return caller

    def _shared(self, key: Hashable, arguments: Arguments) -> Found | None:
        for root, (its_key, captured) in list(self._captures.items()):
            if its_key == key:
                _tell_outer_capture(captured)
                try:
                    guard = Guard(captured.reads, arguments.reachable)
                except Uncapturable:  # a new capture will say why
                    continue
                if captured.admits(guard) and (tensors := _tensors(captured, guard, arguments)) is not None:
                    return Found(self._bind(captured, root, guard, arguments), tensors)
        return None

    def _new(self, caller: _Caller, key: Hashable, arguments: Arguments, may_fill: bool) -> Found | None:
        if (failures := self._failures.get_or_make(key, _Failures)).wait:
            failures.wait -= 1
            return None
        # A function may set up state of its own at its first call. An argument's is new each time.
        may_fill &= not arguments.has_objects and caller.filled_for != key
        first = FirstCapture(arguments, self._options, may_fill)
        try:
            with waiting("capture", name_of(arguments.roots[0])):
                captured, guard = _explaining_errors(first)
        except Uncapturable as failure:
            failure.quiet = failures.was_quiet = failure.quiet and not (
                failures.was_quiet or arguments.has_objects
            )
            if not failure.quiet:
                failure.confirm = partial(failures.add, failure.may_pass)
            raise
        failures.count, failures.was_quiet, caller.filled_for = 0, False, key if first.fills else None
        caller.count(key, arguments)
        root, tensors = Derivative(), [*arguments.tensors, *guard.tensors()]
        if not first.fills:
            self._captures[root] = key, captured
        return Found(self._bind(captured, root, guard, arguments), tensors, first.fills or ())

    def _bind(self, captured: Captured, root: Derivative, guard: Guard, arguments: Arguments) -> Binding:
        name = name_of(arguments.roots[0])
        return Binding(captured, root, guard, arguments.without_values(), self._region, name, self.fallback)


class PassingCache(Cache):
    """For closures that each call makes anew. It keeps their latest captures, and none of their tensors."""

    def __init__(self, options: Options) -> None:
        super().__init__(options, None, Fallback(is_forbidden=False))
        self._recent = LRUCache[Derivative, bool](_BINDINGS)

    def find(self, arguments: Arguments, may_fill: bool) -> Found | None:
        key = arguments.key()
        with LOCK:
            if found := self._shared(key, arguments) or self._new(_Caller(), key, arguments, may_fill):
                self._recent[found.binding.root] = True
            return found


def _explaining_errors(first: FirstCapture) -> tuple[Captured, Guard]:
    try:
        return first.run()
    except RecursionError as error:
        cause = "fn, or the state that it reads, is nested too deeply to follow"
        raise Uncapturable(cause, "Pass in only what it needs.") from error
    except Mismatch:
        raise
    except Exception as error:
        raise Uncapturable.because_of(error) from error


def _forget(callers: weakref.ref[LRUCache[Hashable, _Caller]], ids: Hashable, _: object) -> None:
    if (alive := callers()) is not None:
        alive.discard(ids)


def _own(bindings: list[Binding], arguments: Arguments) -> Found | None:
    for binding in bindings:
        _tell_outer_capture(binding.captured)
        if binding.guard.holds(arguments.roots):
            tensors = _tensors(binding.captured, binding.guard, arguments)
            if tensors is not None:
                return Found(binding, tensors)
    return None


def _tell_outer_capture(captured: Captured) -> None:
    """It must guard this state too, and swap the tensors there for its fakes before they are read."""
    if (watch := current_watch()) is not None:
        watch.absorb(captured.reads)


def _tensors(captured: Captured, guard: Guard, arguments: Arguments) -> list[Tensor] | None:
    """The call's tensors, if they are like those of the capture."""
    if not (hidden := guard.tensors()):
        return arguments.tensors
    if not all(issubclass(type(tensor), Tensor) and is_plain(tensor) for tensor in hidden):
        return None
    tensors = [*arguments.tensors, *hidden]
    return tensors if signature_of(tensors) == captured.signature else None
