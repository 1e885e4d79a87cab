"""`jit`: decide whether a call runs a graph directly, as a program, or as it is."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, Literal, ParamSpec, TypeVar, overload

import torch
from torch import Tensor, nn

from ftcheck._graph.observer import GraphObserver, GraphRun
from ftcheck._graph.options import BACKENDS, GraphBudget, Options
from ftcheck._guard.failures import RunAsIs, attempt
from ftcheck._guard.signature import is_plain, overlap
from ftcheck._jit.arguments import Arguments
from ftcheck._jit.binding import Binding
from ftcheck._jit.cache import Cache, may_be_differentiated
from ftcheck._jit.call import JitCall
from ftcheck._jit.capture.first import Captured
from ftcheck._jit.capture.watch import current_watch, outer_options
from ftcheck._jit.staged import Staged
from ftcheck._program.call import call
from ftcheck._program.edges import is_entangled
from ftcheck._program.writes import watch_inputs
from ftcheck._tape.scopes import name_of
from ftcheck._torch import functorch
from ftcheck._torch.autograd import in_dual_level
from ftcheck._torch.dispatch import innermost_mode, is_tracing, no_torch_function
from ftcheck._torch.overrides import function_modes
from ftcheck._transforms.common import check_callable
from ftcheck._transforms.copies import copyable, mark_caller, split_caller
from ftcheck._transforms.custom.linearity import Linear, running_rules
from ftcheck._transforms.custom.rules import is_linearizing
from ftcheck._transforms.remat import InRegion, split_region
from ftcheck._util.interrupts import entry_point
from ftcheck._util.modules import caller_of, with_caller
from ftcheck._util.sizes import parse_size
from ftcheck._util.state import is_capturing

M = TypeVar("M", bound=nn.Module)
P = ParamSpec("P")
R = TypeVar("R")
Backend = Literal["eager", "inductor"]

_OUR_MODES = ("ftcheck._program", "ftcheck._rules", Linear.__module__, "ftcheck._jit", "torch.fx")


class Jit:
    """How `jit` calls a function or a module's `forward`, inside `region` if it has one.

    Stored models name this class. A copy starts with nothing captured.
    """

    def __init__(self, backend: str, region: InRegion | None, limit: int | None = None) -> None:
        self._backend, self._region, self._limit = backend, region, limit
        self.cache = Cache(Options(backend, None if limit is None else GraphBudget(limit, limit)), region)

    def __reduce__(self) -> tuple[Any, ...]:
        return Jit, (self._backend, self._region, self._limit)

    @property
    def verifies(self) -> bool:
        return self._region is not None and self._region.verify and torch.is_grad_enabled()

    @entry_point
    def __call__(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        run, failure = attempt(partial(self._prepare, fn, args, kwargs))
        if run is not None:
            return run()
        result = self._region(fn, args, kwargs) if self._region else fn(*args, **kwargs)
        failure = None if failure is None or failure.quiet else failure
        if failure is None and self._limit is not None and not is_tracing():
            failure = RunAsIs("a graph cannot serve this call", "See what cannot be captured in docs/jit.md.")
        if failure is not None:  # only now is it sure that the fault is not the function's own
            failure.confirm()
            outcome = () if self._limit is None else ("runs as it is, and its budget does not hold",)
            self.cache.warnings.once(name_of(fn), failure, *outcome)
        return result

    def _prepare(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Callable[[], Any] | None:
        """The rest of the call, or None if the function is to run as it is."""
        if must_see_each_op():
            return None
        if self.verifies:
            raise RunAsIs(
                "verify=True checks a replay, and a graph has none", "Turn it off once it has passed."
            )
        arguments = Arguments(fn, args, kwargs)
        if not all(map(is_plain, arguments.tensors)):
            return None
        if any(rule.follows(arguments.tensors) for rule in running_rules()):  # it checks each op on a tangent
            return None
        if (error := arguments.unhashable()) is not None:
            raise RunAsIs.because_of(error) if may_be_differentiated(arguments) else error
        found = self.cache.find(arguments)
        return None if found is None else _choose(*found)


def must_see_each_op() -> bool:
    """Whether something is active that a graph would escape: a tracer, a mode, or bare forward AD."""
    if torch.is_anomaly_enabled():
        return True
    kinds = [kind for kind, _ in functorch.active_levels()]
    if "" in kinds or (in_dual_level() and "Jvp" not in kinds) or (is_tracing() and current_watch() is None):
        return True
    return not all(type(mode).__module__.startswith(_OUR_MODES) for mode in function_modes())


def _choose(binding: Binding, tensors: list[Tensor]) -> Callable[[], Any] | None:
    captured = binding.captured
    inputs = [tensors[at] for at in captured.inputs]
    if captured.written and overlap(inputs, captured.written):
        return None
    if captured.differentiated and is_entangled([inputs[i] for i in captured.differentiated], inputs):
        raise RunAsIs(
            "fn calls torch.autograd.grad for a tensor from outside that has a hook, or that another of its "
            "inputs was computed from",
            "Use ftcheck.grad, or compute that input inside the jit.",
        )
    in_a_cuda_graph = bool(captured.graph.draws) and any(map(is_capturing, captured.graph.devices))
    if in_a_cuda_graph and captured.graph.has_a_drawing_loop:  # its sweeps rewind the generator
        return None
    if not (functorch.current_level() or captured.is_tracked) and captured.graph.fits(inputs):
        return partial(_run_directly, binding, inputs, tensors)
    check_derivable(captured)
    # No outer graph can rewind a generator, and a view would lose touch with the tangent of its base.
    cannot_rewind = in_a_cuda_graph or (captured.graph.draws and is_tracing())
    if cannot_rewind or (captured.aliased and in_dual_level()):
        return None
    return partial(_run_as_a_program, binding, inputs, tensors)


def check_derivable(captured: Captured) -> None:
    if captured.obstacle is not None:
        raise RunAsIs.because_of(captured.obstacle)
    if captured.has_custom_backward and is_linearizing.get():
        raise RunAsIs("linearize must see its custom backward", "Put the jit around the rest of it.")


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
def jit(fn: M, *, backend: Backend = ..., budget: float | str | None = ...) -> M: ...
@overload
def jit(fn: Callable[P, R], *, backend: Backend = ..., budget: float | str | None = ...) -> Callable[P, R]: ...
@copyable
def jit(fn: Any, *, backend: Backend = "eager", budget: float | str | None = None) -> Any:
    """Capture `fn` as a graph, and run that on later calls, under any transform.

    The Python of `fn` runs at captures only: once for new shapes or new Python state, and once for each
    derivative. Closed-over tensors and module parameters are read at each call, and get gradients.

    Args:
        fn: A function or a module. With `remat` around it, its policy says what the backward pass keeps.
        backend: "eager" runs torch's kernels one by one. "inductor" compiles them, which takes a while.
        budget: The most memory that a call may allocate, its results included, as bytes or as text such as
            "2GiB". What does not fit is computed again, with no `remat` needed.

    Returns:
        A function with the signature of `fn`. For a module, a module that shares its state and hooks.

    >>> from ftcheck import grad, remat
    >>> grad(grad(jit(remat(torch.exp))))(torch.tensor(0.0))
    tensor(1.)
    """
    check_callable(fn, "jit")
    check_backend(backend, "jit", "backend")
    inner, region = split_region(fn)
    caller = Jit(backend, region, None if budget is None else parse_size(budget, "jit: budget"))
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
