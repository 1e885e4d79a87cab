"""`jit`, and the cache that says which capture a call may use."""

import sys
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, ParamSpec, TypeVar, overload

import torch
from torch import Tensor, nn

from ftcheck._jit.captured import Arguments, Captured, Settings
from ftcheck._jit.failures import RunAsIs, Uncapturable
from ftcheck._jit.graph import BACKENDS, LOCK
from ftcheck._jit.observer import GraphObserver, GraphRun
from ftcheck._jit.signature import is_plain, overlap, signature_of
from ftcheck._jit.staged import Binding, Call, Derivative, Staged
from ftcheck._jit.state.guard import Guard
from ftcheck._jit.state.watch import current_watch, traced_by
from ftcheck._program.call import call
from ftcheck._tape.scopes import name_of
from ftcheck._torch import functorch
from ftcheck._torch.autograd import in_dual_level
from ftcheck._torch.compiler import graph_break
from ftcheck._torch.dispatch import innermost_mode, is_tracing, no_torch_function
from ftcheck._torch.overrides import function_modes
from ftcheck._transforms.common import check_callable, wraps
from ftcheck._transforms.remat import InRegion, split_region
from ftcheck._util.caches import LRUCache
from ftcheck._util.modules import with_caller
from ftcheck._util.sites import is_library, user_site
from ftcheck._util.trees import Flat, key_orders

M = TypeVar("M", bound=nn.Module)
P = ParamSpec("P")
R = TypeVar("R")
Backend = Literal["eager", "inductor"]

_KEYS = 16  # for each function or module
_BINDINGS = 4  # for each key, as for train() and eval()
_OWNERS = 512
_WARN_AT = 8  # captures
_OUR_MODES = ("ftcheck._rules", "ftcheck._jit", "torch.fx")


@dataclass
class _Slot:
    """What is known of one owner's calls with one key."""

    bindings: list[Binding] = field(default_factory=list)  # the last used first
    failures: int = 0
    runs_as_is: bool = False


@dataclass
class _Owner:
    """A function, with the modules among its arguments."""

    slots: LRUCache[Hashable, _Slot] = field(default_factory=lambda: LRUCache(_KEYS))
    captures: int = 0


def _is_hidden_from_graphs() -> bool:
    """Whether something is active that must see the function's own ops: a tracer, a mode, or bare forward AD."""
    kinds = [kind for kind, _ in functorch.active_levels()]
    if "" in kinds or (in_dual_level() and "Jvp" not in kinds) or (is_tracing() and current_watch() is None):
        return True
    return not all(type(mode).__module__.startswith(_OUR_MODES) for mode in function_modes())


def _warn(message: str) -> None:
    frame, level = sys._getframe(), 1  # noqa: SLF001
    while frame.f_back is not None and is_library(frame.f_globals.get("__name__") or ""):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


class Jit:
    """How `jit` calls a function or a module's `forward`, inside `region` if it has one.

    Stored models name this class. A copy starts with nothing captured.
    """

    def __init__(self, backend: str, region: InRegion | None) -> None:
        self.backend, self.region = backend, region
        self._owners = LRUCache[Hashable, _Owner](_OWNERS)
        self._shared = weakref.WeakKeyDictionary[Derivative, tuple[Hashable, Captured]]()
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Jit, (self.backend, self.region)

    @graph_break
    def __call__(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        failure: BaseException | None = None
        if not _is_hidden_from_graphs():
            tracked: list[Tensor] = []
            try:
                with traced_by(None), no_torch_function():
                    run = self._prepare(Arguments(fn, args, kwargs), key_orders((args, kwargs)), tracked)
            except RunAsIs as as_is:
                failure = None if as_is.quiet else as_is.with_traceback(None)
            except Exception as error:
                if not _is_differentiated(fn, args, kwargs, tracked):
                    raise
                failure = error.with_traceback(None)
            else:
                if run is not None:
                    return run()
        result = self.region(fn, args, kwargs) if self.region else fn(*args, **kwargs)
        if failure is not None:  # only now is it sure that the fault is not the function's own
            self._warn(name_of(fn), failure)
        return result

    def _warn(self, name: str, failure: BaseException) -> None:
        if isinstance(failure, RunAsIs | Uncapturable):
            cause, advice = failure.cause, failure.advice
        else:
            cause, advice = f"its capture at {user_site()} raised {type(failure).__name__}", str(failure)
        if cause not in self._warned:
            self._warned.add(cause)
            _warn(f"jit: {name} runs as it is, with no speed-up, because {cause}. {advice}")

    def _prepare(
        self, arguments: Arguments, orders: Hashable, tracked: list[Tensor]
    ) -> Callable[[], Any] | None:
        """The rest of the call, or None if the function is to run as it is."""
        if self.region is not None and self.region.verify and torch.is_grad_enabled():
            raise RunAsIs(
                "verify=True checks a replay, and a graph has none", "Turn it off when it has passed."
            )
        if not all(map(is_plain, arguments.tensors)):
            return None
        key = *arguments.key, orders, Settings.now(), signature_of(arguments.tensors)
        roots = arguments.roots
        with LOCK:
            owner_key = id(roots[0]), *[id(root) for root in roots[1:] if issubclass(type(root), nn.Module)]
            owner = self._owners.get_or_make(owner_key, _Owner)
            slot = owner.slots.get_or_make(key, _Slot)
            found = self._find(slot, arguments) or self._share(slot, key, arguments)
            if found is None:
                if slot.runs_as_is:
                    return None
                found = self._capture(owner, slot, key, arguments, tracked)
        return _plan(*found)

    def _find(self, slot: _Slot, arguments: Arguments) -> tuple[Binding, list[Tensor]] | None:
        watch = current_watch()
        for binding in slot.bindings:
            if watch is not None:
                watch.absorb(binding.captured.reads)
            if binding.guard.holds(arguments.roots) and (
                tensors := _tensors(binding.captured, binding.guard, arguments)
            ):
                slot.bindings.remove(binding)
                slot.bindings.insert(0, binding)
                return binding, tensors[0]
        return None

    def _share(self, slot: _Slot, key: Hashable, arguments: Arguments) -> tuple[Binding, list[Tensor]] | None:
        """Look for a capture of other objects that are alike, such as another block."""
        watch = current_watch()
        for root, (its_key, captured) in [] if slot.runs_as_is else list(self._shared.items()):
            if its_key == key:
                if watch is not None:
                    watch.absorb(captured.reads)
                guard = Guard(captured.reads, arguments.roots)
                if captured.admits(guard) and (tensors := _tensors(captured, guard, arguments)):
                    return self._bind(slot, captured, root, guard, arguments), tensors[0]
        return None

    def _capture(
        self, owner: _Owner, slot: _Slot, key: Hashable, arguments: Arguments, tracked: list[Tensor]
    ) -> tuple[Binding, list[Tensor]]:
        try:
            captured = Captured(arguments, self.backend, tracked)
        except RunAsIs as failure:
            slot.failures += 1
            slot.runs_as_is = not failure.may_pass or slot.failures > 1
            failure.quiet &= not slot.runs_as_is
            raise
        except Uncapturable:
            slot.runs_as_is = _is_differentiated(
                arguments.roots[0], arguments.roots, arguments.tensors, tracked
            )
            raise
        slot.failures, owner.captures = 0, owner.captures + 1
        if owner.captures == _WARN_AT:
            _warn(
                f"jit has captured {getattr(arguments.roots[0], '__name__', arguments.roots[0])} {_WARN_AT} times. "
                "Keep shapes fixed, and pass numbers that change as tensors."
            )
        root, guard = Derivative(), vars(captured).pop("first_guard")
        self._shared[root] = key, captured
        tensors = [*arguments.tensors, *guard.tensors()]
        return self._bind(slot, captured, root, guard, arguments), tensors

    def _bind(
        self, slot: _Slot, captured: Captured, root: Derivative, guard: Guard, arguments: Arguments
    ) -> Binding:
        name = name_of(arguments.roots[0])
        warn = lambda failure, warn=weakref.WeakMethod(self._warn): (method := warn()) and method(name, failure)
        binding = Binding(captured, root, guard, arguments.drop_values(), self.region, name, warn)
        others = [each for each in slot.bindings if each.captured is not captured]
        slot.bindings = [binding, *others[: _BINDINGS - 1]]
        return binding


def _tensors(captured: Captured, guard: Guard, arguments: Arguments) -> tuple[list[Tensor]] | None:
    """The call's tensors, if they are like those of the capture."""
    hidden = guard.tensors()
    if not all([issubclass(type(each), Tensor) and is_plain(each) for each in hidden]):
        return None
    tensors = [*arguments.tensors, *hidden]
    return (tensors,) if not hidden or signature_of(tensors) == captured.signature else None


def _is_differentiated(fn: Any, args: Any, kwargs: Any, tracked: Sequence[Tensor]) -> bool:
    """Whether something may take a derivative of this call, or is capturing it."""
    if functorch.current_level() or is_tracing():
        return True
    leaves = [fn, *tracked, *Flat((args, kwargs), "arguments").leaves]
    tensors = (
        each for leaf in leaves for each in (leaf.parameters() if isinstance(leaf, nn.Module) else [leaf])
    )
    return torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in tensors)


def _plan(binding: Binding, tensors: list[Tensor]) -> Callable[[], Any] | None:
    captured = binding.captured
    inputs = [tensors[at] for at in captured.inputs]
    if captured.written and overlap(inputs, captured.written):
        return None
    is_transformed = functorch.current_level() > 0
    if not (is_transformed or captured.is_tracked) and captured.graph.fits(inputs):
        return lambda: _run_directly(binding, inputs, tensors)
    if captured.obstacle is not None:
        raise RunAsIs(captured.obstacle.cause, captured.obstacle.advice)
    if (captured.graph.draws and is_tracing()) or (captured.aliased and in_dual_level()):
        return None
    return lambda: _run_as_a_program(binding, inputs, tensors, is_transformed)


def _run_directly(binding: Binding, inputs: list[Tensor], tensors: list[Tensor]) -> Any:
    captured = binding.captured
    with no_torch_function():
        results = captured.graph(inputs, keep_aliases=bool(captured.aliased))
        if (observer := innermost_mode(GraphObserver)) is not None:
            observer.graph_ran(GraphRun(binding.name, captured.graph, results))
    return captured.output_of(results, tensors)


def _run_as_a_program(
    binding: Binding, inputs: list[Tensor], tensors: list[Tensor], is_transformed: bool
) -> Any:
    captured, given = binding.captured, list(inputs)
    for i in captured.written:  # a derivative starts from the values before the write
        given[i] = given[i].clone()
    for i in () if is_transformed else captured.unreached:  # the function may have cut off a used-up graph
        if given[i].grad_fn is not None:
            given[i] = given[i].detach().requires_grad_()
    results: list[Any] = call(Staged(Call(binding, tensors), binding.root), given)
    for i, value in zip(captured.written, results[captured.count :], strict=True):
        inputs[i].copy_(value)
    return captured.output_of(results, tensors)


def check_backend(backend: object, caller: str, name: str) -> None:
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise ValueError(f"{caller}: {name} must be 'eager' or 'inductor', got {backend!r}")


@overload
def jit(fn: M, *, backend: Backend = ...) -> M: ...
@overload
def jit(fn: Callable[P, R], *, backend: Backend = ...) -> Callable[P, R]: ...
def jit(fn: Any, *, backend: Backend = "eager") -> Any:
    """Capture `fn` as a graph, and run that on later calls, under any transform.

    The Python of `fn` runs at captures only: once for new shapes or new Python state, and once for each
    derivative. Closed-over tensors and module parameters are read at each call, and get gradients.

    Args:
        fn: A function or a module. With `remat` around it, its policy says what the backward pass keeps.
        backend: "eager" runs torch's kernels one by one. "inductor" compiles them, which takes a while.

    Returns:
        A function with the signature of `fn`. For a module, a module that shares its state and hooks.

    >>> from ftcheck import grad, remat
    >>> grad(grad(jit(remat(torch.exp))))(torch.tensor(0.0))
    tensor(1.)
    """
    check_callable(fn, "jit")
    check_backend(backend, "jit", "backend")
    inner, region = split_region(fn)
    caller = Jit(backend, region)
    if isinstance(fn, nn.Module):
        return with_caller(inner, caller)

    @wraps(fn)
    def jitted(*args: Any, **kwargs: Any) -> Any:
        return caller(inner, args, kwargs)

    return jitted
