"""Find the capture that a call may use, or make one.

1. The caller's own binding, if its guard finds the very same objects. This is the usual case, and is quick.
2. Another caller's capture, if the objects are alike in all that it read. So equal blocks share one.
3. A new capture. After failures with this key, the tries become ever rarer.
"""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ftcheck._graph.lock import LOCK
from ftcheck._graph.options import Options
from ftcheck._guard.failures import RunAsIs, Warnings, warn
from ftcheck._guard.guard import Guard
from ftcheck._guard.signature import is_plain, signature_of
from ftcheck._jit.arguments import Arguments
from ftcheck._jit.binding import Binding, Derivative
from ftcheck._jit.capture.first import Captured, FirstCapture
from ftcheck._jit.capture.watch import current_watch
from ftcheck._tape.scopes import name_of
from ftcheck._torch.dispatch import is_tracing
from ftcheck._torch.functorch import current_level
from ftcheck._transforms.remat import InRegion
from ftcheck._util.caches import LRUCache

_CALLERS = 512
_KEYS = 16  # for each caller
_BINDINGS = 4  # for each key, as for train() and eval()
_PATIENCE = 64  # calls between a failure and the next try, which doubles each time
_WARN_AT = 8  # captures for one caller


class Found(NamedTuple):
    """A binding, with the call's tensors."""

    binding: Binding
    tensors: list[Tensor]


@dataclass
class _Caller:
    """A function, with the modules among its arguments."""

    bindings: LRUCache[Hashable, list[Binding]] = field(default_factory=lambda: LRUCache(_KEYS))
    modules: list[weakref.ref[nn.Module]] = field(default_factory=list)
    captures: int = 0
    failed_quietly: bool = False  # at its last capture


@dataclass
class _Failures:
    """Those in a row, for one key."""

    count: int = 0
    wait: int = 0  # calls until the next try

    def add(self, may_pass: bool = False) -> None:
        self.count += 1
        self.wait = 0 if may_pass and self.count == 1 else _PATIENCE << self.count


def may_be_differentiated(arguments: Arguments) -> bool:
    """Or captured in turn. An error is then no use to the caller, whose program may have run without jit."""
    tensors = [
        *arguments.tensors,
        *(parameter for module in arguments.modules() for parameter in module.parameters()),
    ]
    is_tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return is_tracked or current_level() > 0 or is_tracing()


class Cache:
    """The captures of one jitted function, or of all the modules of one `remat_modules`."""

    def __init__(self, options: Options, region: InRegion | None) -> None:
        self._options, self._region, self.warnings = options, region, Warnings()
        self._callers = LRUCache[Hashable, _Caller](_CALLERS)
        self._captures = weakref.WeakKeyDictionary[Derivative, tuple[Hashable, Captured]]()
        self._failures = LRUCache[Hashable, _Failures](_KEYS)

    def find(self, arguments: Arguments) -> Found | None:
        """None if the function is to run as it is."""
        key = arguments.key()
        with LOCK:
            caller = self._caller(arguments)
            bindings = caller.bindings.get_or_make(key, list)
            found = (
                _own(bindings, arguments) or self._shared(key, arguments) or self._new(caller, key, arguments)
            )
            if found is not None and not (bindings and bindings[0] is found.binding):
                others = [binding for binding in bindings if binding.captured is not found.binding.captured]
                bindings[:] = found.binding, *others[: _BINDINGS - 1]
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
                except RunAsIs:  # a new capture will say why
                    continue
                if captured.admits(guard) and (tensors := _tensors(captured, guard, arguments)) is not None:
                    return Found(self._bind(captured, root, guard, arguments), tensors)
        return None

    def _new(self, caller: _Caller, key: Hashable, arguments: Arguments) -> Found | None:
        if (failures := self._failures.get_or_make(key, _Failures)).wait:
            failures.wait -= 1
            return None
        first = FirstCapture(arguments, self._options)
        try:
            captured, guard = first.run()
        except RunAsIs as failure:
            # A module may fill a cache of its own at its first call. An argument's is new each time.
            has_objects = len(arguments.roots[1:]) > len(arguments.modules())
            failure.quiet = caller.failed_quietly = failure.quiet and not (caller.failed_quietly or has_objects)
            if not failure.quiet:
                failures.add(failure.may_pass)
            raise
        except RecursionError as error:
            cause = "fn, or the state that it reads, is nested too deeply to follow"
            raise RunAsIs.because_of(RunAsIs(cause, "Pass in only what it needs."), failures.add) from error
        except Exception as error:
            if may_be_differentiated(arguments) or (
                torch.is_grad_enabled() and first.has_met_a_tracked_tensor()
            ):
                raise RunAsIs.because_of(error, failures.add) from error
            raise
        failures.count, caller.failed_quietly, caller.captures = 0, False, caller.captures + 1
        if caller.captures == _WARN_AT:
            changed = next(
                filter(None, (binding.guard.changed() for binding in caller.bindings.get(key) or ())), None
            )
            warn(
                f"jit has captured {name_of(arguments.roots[0])} {_WARN_AT} times, most recently for "
                f"{f'a new value of `{changed}`' if changed else 'other arguments or shapes'}. "
                "Keep shapes fixed, and pass numbers that change as tensors."
            )
        self._captures[root := Derivative()] = key, captured
        tensors = [*arguments.tensors, *guard.tensors()]
        return Found(self._bind(captured, root, guard, arguments), tensors)

    def _bind(self, captured: Captured, root: Derivative, guard: Guard, arguments: Arguments) -> Binding:
        name = name_of(arguments.roots[0])
        return Binding(captured, root, guard, arguments.without_values(), self._region, name, self.warnings)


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
