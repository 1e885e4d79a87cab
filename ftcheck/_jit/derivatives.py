"""The derivatives of a jitted call: as one graph, as two with residuals between them, or as Python.

All three call the function again. A graph has lost the custom backwards, hooks and `no_grad` that they need.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

from torch import Tensor, fx

from ftcheck._graph.effects import without_effects
from ftcheck._graph.executable import executable_of
from ftcheck._graph.graph import graph_of
from ftcheck._graph.lock import LOCK
from ftcheck._graph.passes.partition import partition
from ftcheck._graph.waits import waiting
from ftcheck._guard.failures import Uncapturable, attempt
from ftcheck._guard.guard import Guard
from ftcheck._jit.binding import Traced
from ftcheck._jit.call import JitCall
from ftcheck._jit.capture.trace import Trace
from ftcheck._jit.capture.watch import CaptureWatch
from ftcheck._program.draws import draws_differ
from ftcheck._program.meta import Meta
from ftcheck._program.nests import Nest, Transposed, derivative_name, has
from ftcheck._program.program import Outcome
from ftcheck._torch.compilers import tracing
from ftcheck._transforms.derived import Function, derived, repeats_under_a_new_vmap
from ftcheck._util.interrupts import clean_interrupts

Wrap = Callable[[Function], Function]  # gives the function other inputs and results
_Found = tuple[fx.Graph, Callable[[fx.Graph], Traced]]  # with how to make a `Traced` of it or of a part


def _as_it_is(fn: Function) -> Function:
    return fn


def trace_whole(
    call: JitCall, nest: Nest, metas: Sequence[Meta], wrap: Wrap = _as_it_is
) -> Traced | Uncapturable:
    """That derivative as one graph, or why it cannot be."""
    if isinstance(found := _attempt(call, nest, metas, wrap), Uncapturable):
        return found
    graph, traced = found
    return traced(graph)


def trace_halves(
    call: JitCall, nest: Nest, metas: Sequence[Meta], counts: tuple[int, int], wrap: Wrap = _as_it_is
) -> Traced | Uncapturable:
    """A forward pass with residuals and its `backward`, from a nest with a joint transform.

    `counts` are those of its inputs and results. On failure the backward pass starts from the inputs alone.
    """
    if isinstance(found := _attempt(call, nest, metas, wrap), Uncapturable):
        return found
    joint, traced = found
    if (halves := partition(joint, *counts)) is None:
        return Uncapturable("fn changes the shape of a tensor in place", "Use a view.")
    early, late = map(traced, halves)
    gradients = range(len(late.graph.results))
    unbatched = [{i for i in gradients if i + counts[1] in indices} for indices in late.unbatched]
    return early._replace(backward=late._replace(unbatched=unbatched))


def _attempt(call: JitCall, nest: Nest, metas: Sequence[Meta], wrap: Wrap) -> _Found | Uncapturable:
    with waiting("capture", derivative_name(nest, call.binding.name)):
        found, failure = attempt(partial(_trace, call, nest, metas, wrap), Exception)
    if failure is not None:
        failure.error = None  # it is cached, and an exception has frames
        return failure
    assert found is not None
    return found


def _trace(call: JitCall, nest: Nest, metas: Sequence[Meta], wrap: Wrap) -> _Found:
    captured, guard, trace = call.captured, call.binding.guard, Trace(meta.device for meta in metas)
    reads, options = captured.reads.copy(), captured.options._replace(allows_logs=True)
    trace.calls.earlier_answers = captured.answers
    # Any other derivative starts from the inputs alone, where the region would only repeat more work.
    is_joint = any(type(transform) is Transposed and transform.joint for transform in nest)

    def body() -> Outcome:
        inputs = [trace.new_input(meta) for meta in metas]
        watch = CaptureWatch(reads, lambda tensor: tensor, trace.generators.add, options)
        with watch.following(guard.roots, fills=[]), call.again(in_its_region=is_joint) as fn:
            return derived(wrap(fn), nest, inputs, trace.end_forward)

    with call.binding.as_at_the_call():
        _, unbatched, constant, _ = trace.run(body)
        more = Guard(reads, guard.roots, beyond=guard)

    def traced(part: fx.Graph) -> Traced:
        graph = graph_of(trace.module, part, derivative_name(nest, call.binding.name))
        return Traced(executable_of(graph, options), unbatched, constant, None if more.is_empty else more)

    graph = trace.graph(trace.inputs)
    return without_effects(graph) if has(nest, Transposed) and not is_joint else graph, traced


def run_as_python(call: JitCall, nest: Nest, inputs: Sequence[Tensor]) -> Outcome:
    graph = call.captured.graph
    if graph.draws and not call.draws.is_laid_out_alike(nest):
        raise draws_differ()
    if graph.has_fused_dropout and repeats_under_a_new_vmap(nest):
        raise draws_differ()
    call.binding.check_answers()
    with (
        clean_interrupts(),
        call.draws.around(None) if graph.draws else nullcontext(),
        LOCK,
        tracing.outside_everything(),
        call.again(is_live=True) as fn,
    ):
        outcome = derived(fn, nest, [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in inputs])
        return outcome._replace(results=[None if x is None else x.detach() for x in outcome.results])
