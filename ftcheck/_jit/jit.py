"""`jit`: decide whether a call runs a graph directly, as a program, or as it is."""

import math
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, Literal, ParamSpec, TypeVar, overload

import torch
from torch import Tensor, nn

from ftcheck._graph.observer import GraphObserver, GraphRun
from ftcheck._graph.options import BACKENDS, GraphBudget, Options
from ftcheck._guard.failures import Fallback, Uncapturable, attempt
from ftcheck._guard.signature import overlap
from ftcheck._jit.arguments import Arguments
from ftcheck._jit.binding import Binding
from ftcheck._jit.cache import Cache
from ftcheck._jit.call import JitCall
from ftcheck._jit.capture.first import Captured
from ftcheck._jit.capture.watch import current_watch, outer_options
from ftcheck._jit.staged import Staged
from ftcheck._program.call import call
from ftcheck._program.edges import is_entangled
from ftcheck._program.shards import check_shards
from ftcheck._program.writes import watch_inputs
from ftcheck._rules.statistics import FollowsStatistics
from ftcheck._tape.scopes import name_of
from ftcheck._torch import functorch
from ftcheck._torch.autograd import in_dual_level
from ftcheck._torch.dispatch import innermost_mode, is_tracing, no_torch_function
from ftcheck._torch.overrides import find_mode, function_modes
from ftcheck._transforms.common import check_callable
from ftcheck._transforms.copies import copyable, mark_caller, split_caller
from ftcheck._transforms.custom.linearity import Linear, running_rules
from ftcheck._transforms.custom.rules import is_linearizing
from ftcheck._transforms.remat import InRegion, split_region
from ftcheck._transforms.taylor.yielding import in_taylor_mode, leave_taylor_mode
from ftcheck._util.interrupts import entry_point
from ftcheck._util.modules import caller_of, with_caller
from ftcheck._util.sizes import parse_size
from ftcheck._util.state import is_capturing

M = TypeVar("M", bound=nn.Module)
P = ParamSpec("P")
R = TypeVar("R")
Backend = Literal["eager", "inductor"]

_OUR_MODES = (
    "ftcheck._program",
    "ftcheck._rules",
    Linear.__module__,
    "ftcheck._jit",
    "ftcheck._distributed",
    "torch.fx",
)
_NAMES_OF_MODES = {
    "_CallMode": 'mode="mixed"',
    "Example": "from_autograd",
    "SameStandIns": "from_autograd",
    "_NoGenerators": 'a vmap with randomness="same" whose examples take different branches',
    "CollectGenerators": 'a vmap with randomness="same" and chunks',
}


class Jit:
    """How `jit` calls a function or a module's `forward`, inside `region` if it has one.

    Stored models name this class. A copy starts with nothing captured.
    """

    def __init__(
        self, backend: str, region: InRegion | None, limit: int | None = None, strict: bool = False
    ) -> None:
        self._backend, self._region, self._limit, self._strict = backend, region, limit, strict
        options = Options(backend, None if limit is None else GraphBudget(limit, limit))
        self.cache = Cache(options, region, Fallback(is_forbidden=strict or limit is not None))

    def __reduce__(self) -> tuple[Any, ...]:
        return Jit, (self._backend, self._region, self._limit, self._strict)

    @property
    def verifies(self) -> bool:
        return self._region is not None and self._region.verify and torch.is_grad_enabled()

    @entry_point
    def __call__(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        run, failure = attempt(partial(self._prepare, fn, args, kwargs))
        if run is not None:
            return run()
        as_it_is = lambda: self._region(fn, args, kwargs) if self._region else fn(*args, **kwargs)
        if failure is None or self._may_join_a_trace():
            return as_it_is()
        return self.cache.fallback.run(as_it_is, failure, f"{name_of(fn)} cannot be captured")

    def _may_join_a_trace(self) -> bool:
        """Whether the function's lines are captured by a tracer around it, within its budget."""
        outer = outer_options()
        theirs = outer.budget.limit if outer and outer.budget else math.inf
        return is_tracing() and (self._limit is None or theirs <= self._limit)

    def _prepare(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Callable[[], Any] | None:
        """The rest of the call. None if it has been said lately why the function must run as it is."""
        if in_taylor_mode():  # it has a rule for each op, which is quicker than nested jvps of a graph
            if self._limit is not None:
                leave_taylor_mode()
            return None
        if (observer := who_must_see_each_op()) is not None:
            raise Uncapturable(
                f"{observer} must see each of its ops", "Call fn outside that, or drop this jit."
            )
        if self.verifies:
            raise Uncapturable(
                "verify=True checks a replay, and a graph has none", "Turn it off once it has passed."
            )
        arguments = Arguments(fn, args, kwargs)
        arguments.check()
        if any(rule.follows(arguments.tensors) for rule in running_rules()):
            raise Uncapturable("a custom_jvp rule checks each op on a tangent", "Put the jit around that rule.")
        if (found := self.cache.find(arguments, may_fill=True)) is None:
            return None
        run = _choose(found.binding, found.tensors)
        if found.fills:
            found.binding.fill(found.fills)
        return run


def who_must_see_each_op() -> str | None:
    """Whatever is active that a graph would escape."""
    if torch.is_anomaly_enabled():
        return "anomaly detection"
    kinds = [kind for kind, _ in functorch.active_levels()]
    watch = current_watch()
    if "" in kinds or (is_tracing() and watch is None):
        return "another tracer or transform"
    if in_dual_level() and "Jvp" not in kinds and not (watch and watch.began_in_a_dual_level):
        return "torch.autograd.forward_ad"
    for cls in map(type, function_modes()):
        if not cls.__module__.startswith(_OUR_MODES):
            names = (_NAMES_OF_MODES.get(base.__name__) for base in cls.__mro__)
            return next(filter(None, names), f"the mode {cls.__name__}")
    return None


def _choose(binding: Binding, tensors: list[Tensor]) -> Callable[[], Any]:
    captured = binding.captured
    inputs = [tensors[at] for at in captured.inputs]
    if captured.written and overlap(inputs, captured.written):
        raise Uncapturable("fn writes to memory that it also reads as another tensor", "Pass a clone().")
    if captured.differentiated and is_entangled([inputs[i] for i in captured.differentiated], inputs):
        raise Uncapturable(
            "fn calls torch.autograd.grad for a tensor from outside that has a hook, or that another of its "
            "inputs was computed from",
            "Use ftcheck.grad, or compute that input inside the jit.",
        )
    for i, group, is_certain in captured.shards:
        check_shards([inputs[i]], group, is_certain)
    in_a_cuda_graph = bool(captured.graph.draws) and any(map(is_capturing, captured.graph.devices))
    is_direct = not (functorch.current_level() or captured.is_tracked) and captured.graph.fits(inputs)
    if is_direct and not (in_a_cuda_graph and captured.graph.has_a_drawing_loop):
        return partial(_run_directly, binding, inputs, tensors)
    check_derivable(captured)
    if in_a_cuda_graph or (captured.graph.draws and is_tracing()):
        cause = "its derivative must rewind a generator, which the graph around it cannot"
        raise Uncapturable(cause, "Pass the noise in, or use only the outer graph.")
    if captured.aliased and in_dual_level():
        raise Uncapturable("fn returns a view, which would lose the tangent of its base", "Return a clone().")
    return partial(_run_as_a_program, binding, inputs, tensors)


def check_derivable(captured: Captured) -> None:
    if captured.obstacle is not None:
        raise Uncapturable(*captured.obstacle)
    if captured.graph.has_a_batch_norm and find_mode(FollowsStatistics):
        cause = "as_function must see its norm layers, to follow their statistics"
        raise Uncapturable(cause, "Put the jit around apply.")
    if captured.has_custom_backward and is_linearizing.get():
        raise Uncapturable("linearize must see its custom backward", "Put the jit around the rest of it.")


def _run_directly(binding: Binding, inputs: list[Tensor], tensors: list[Tensor]) -> Any:
    captured = binding.captured
    with no_torch_function():
        results = captured.executable(inputs, outer_options(), keep_aliases=bool(captured.aliased))
        if (observer := innermost_mode(GraphObserver)) is not None:
            observer.graph_ran(GraphRun(binding.name, captured.graph, results))
    return captured.output_of(results, tensors)


def to_save(captured: Captured, i: int, tensor: Tensor) -> Tensor:
    """Input `i` as an autograd node may take it."""
    if i in captured.written or tensor.is_inference():  # a derivative starts from the values saved here
        tensor = tensor.clone()
    is_cut_off = tensor.grad_fn is not None and i in captured.unreached and not functorch.current_level()
    return tensor.detach().requires_grad_() if is_cut_off else tensor  # its graph may have been used up


def _run_as_a_program(binding: Binding, inputs: list[Tensor], tensors: list[Tensor]) -> Any:
    captured = binding.captured
    given = [to_save(captured, i, tensor) for i, tensor in enumerate(inputs)]
    results: list[Any] = call(Staged(JitCall(binding, tensors)), given)
    watch_inputs(zip(given, captured.is_saved, strict=True), results)
    for i, value in zip(captured.written, results[len(captured.graph.results) :], strict=True):
        inputs[i].copy_(value)
    return captured.output_of(results, tensors)


def check_backend(backend: object, caller: str, name: str) -> None:
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise ValueError(f"{caller}: {name} must be 'eager' or 'inductor', got {backend!r}")


@overload
def jit(fn: M, *, backend: Backend = ..., budget: float | str | None = ..., strict: bool = ...) -> M: ...
@overload
def jit(
    fn: Callable[P, R], *, backend: Backend = ..., budget: float | str | None = ..., strict: bool = ...
) -> Callable[P, R]: ...
@copyable
def jit(fn: Any, *, backend: Backend = "eager", budget: float | str | None = None, strict: bool = False) -> Any:
    """Capture `fn` as a graph, and run that on later calls, under any transform.

    The Python of `fn` runs at captures only: once for new shapes or new Python state, and once for each
    derivative. Closed-over tensors and module parameters are read at each call, and get gradients.

    Args:
        fn: A function or a module. With `remat` around it, its policy says what the backward pass keeps.
        backend: "eager" runs torch's kernels one by one. "inductor" compiles them, which takes a while.
        budget: The most memory that a call may allocate, its results included, as bytes or as text such as
            "2GiB". What does not fit is computed again, with no `remat` needed.
        strict: Raise `RematError` if a call cannot be captured, as a budget does. By default such a call runs
            as it is, with one warning.

    Returns:
        A function with the signature of `fn`. For a module, a module that shares its state and hooks.

    Note:
        A function keeps about 512 MiB of captures, and four Python states for each set of arguments. A first
        call that fills a memo has a capture of its own. During a capture, `torch.compiler.is_compiling()` is
        true in every thread, the tensors that `fn` reaches are swapped for fakes, and a debugger that was
        started earlier does not stop inside. Call `breakpoint()` there, and `fn` runs as it is.

        A container of over 10,000 entries or a numpy array of over 1 MiB is guarded only where `fn` looks it
        up. A derivative sees the state of its call, and raises if a cached function or an `Event` has changed
        since. On the CPU, each input that is not saved is read once in each pass for a checksum, so take
        batches from a large data set outside. `table[t]` with a scalar tensor comes out as a copy.

        Under a budget, an inner `jit` is planned as a part of the whole unless its own budget is tighter. A
        custom op without `declare_pure` runs once, and is taken to need as much workspace as its largest
        argument. A `scan` gives its checkpoints about a third and its step half, or less if the rest does not
        fit then. Each pass of a derivative from outside is fitted on its own.

        The check of compiled code costs two more runs, writes to copies and rewinds the generators. It also
        tries random numbers for a constant float input, or else checks again when that has changed. The parts
        between rolled loops, collectives and impure ops are compiled one by one if they have eight ops, and
        not at all under a budget that repeats ops. A compiled graph on the CPU keeps up to 1 MiB of buffers
        between calls.

    >>> from ftcheck import grad, remat
    >>> grad(grad(jit(remat(torch.exp))))(torch.tensor(0.0))
    tensor(1.)
    """
    check_callable(fn, "jit")
    check_backend(backend, "jit", "backend")
    if not isinstance(strict, bool):
        raise TypeError(f"jit: strict must be a bool, got {strict!r}")
    inner, region = split_region(fn)
    caller = Jit(backend, region, None if budget is None else parse_size(budget, "jit: budget"), strict)
    if isinstance(fn, nn.Module):
        return with_caller(inner, caller)

    @wraps(fn, updated=())
    def jitted(*args: Any, **kwargs: Any) -> Any:
        return caller(inner, args, kwargs)

    return mark_caller(jitted, inner, caller)


def split_jit(fn: Any) -> tuple[Any, Jit | None]:
    """What to capture for a call of `fn` and who does that, if it is a result of `jit`, or a partial of one."""
    if type(fn) is partial:
        inner, caller = split_jit(fn.func)
        return partial(inner, *fn.args, **fn.keywords), caller
    if isinstance(of_a_module := caller_of(type(fn)), Jit):
        return fn, of_a_module
    return split_caller(fn, Jit)
