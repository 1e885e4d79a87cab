"""A whole loop or branch as one op, in an outer graph or on a tape."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ftcheck._control.rolled.places import can_sweep
from ftcheck._control.rolled.plan import carry_bytes
from ftcheck._control.span import Span
from ftcheck._graph.callees import by_digest, call_as_an_op
from ftcheck._graph.graph import Graph, digest_of
from ftcheck._graph.lock import LOCK
from ftcheck._graph.passes.layouts import laid_out
from ftcheck._graph.passes.nodes import is_view, tensors_of
from ftcheck._jit.step import CapturedStep
from ftcheck._plan.binomial import repeats
from ftcheck._program.draws import Draws, draws_differ
from ftcheck._program.meta import Meta
from ftcheck._program.nests import Batched, Nest, Tangent, Transposed, is_outside_torch_func
from ftcheck._program.program import Outcome, Results
from ftcheck._tape.scopes import current_region
from ftcheck._torch.compilers import tracing
from ftcheck._torch.dispatch import is_tracing, without_transforms

Memory = Callable[[float], tuple[int, int]]  # as `Callee.memory`

BYTE = Meta(torch.uint8, torch.device("cpu"), (), ())
DEEPEST_ROW = 8  # each level of the recursion holds a cotangent, so fewer checkpoints would save nothing


def carries_held(length: int, checkpoints: int, order: int) -> int:
    """At the peak of a derivative. Beyond first order this is a bound that was fitted to measurements."""
    if order <= 1:
        return checkpoints + 4  # a step's carry and its cotangent, before and after
    depth = min(repeats(length, checkpoints), DEEPEST_ROW)
    return int((2.5 * checkpoints + 6 * depth + 34) * 3 ** (order - 2))


def _shared_gradient_bytes(step: CapturedStep, nest: Nest) -> int:
    masks = [transform.mask for transform in nest if type(transform) is Transposed]
    shared = range(step.carried + step.scanned, len(step.operands))
    metas = [step.operands[at] for at in shared if any(mask[at] for mask in masks)]
    return sum(math.prod(meta.shape) * max(meta.dtype.itemsize, 4) for meta in metas)  # added up in float32


def memory_of(step: CapturedStep, span: Span, nest: Nest, gives_token: bool, growth: float) -> tuple[int, int]:
    """As `Callee.memory`. The graphs of a step's derivatives are not traced yet, but will fit its budget."""
    tangents = sum(type(transform) is Tangent for transform in nest)
    order = tangents + sum(type(transform) is Transposed for transform in nest)
    batch = math.prod(transform.size for transform in nest if type(transform) is Batched)
    made = sum(value.nbytes for node in step.graph.nodes if not is_view(node) for value in tensors_of(node))
    budget = step.captured.options.budget
    of_a_step = int(min(made * batch * 4**order, budget.limit * growth if budget else math.inf))
    checkpoints = span.grown(growth) if span.grown else span.checkpoints
    carry, gradients = batch * carry_bytes(step), batch * _shared_gradient_bytes(step, nest)
    if can_sweep(step, nest):  # its checkpoints count with the token, and it holds one step's gradients
        working = carries_held(span.length, 0, 1) * carry + gradients
        return of_a_step + (working << tangents), (checkpoints * carry << tangents) * gives_token
    # Each level of a row holds a sum of gradients.
    sums = (min(repeats(span.length, checkpoints), DEEPEST_ROW) + 2) * 2 ** max(order - 1, 0)
    held = carries_held(span.length, checkpoints if order else 0, order)
    return of_a_step + held * carry + sums * gradients, 0


def is_recorded() -> bool:
    """Whether ops go into a graph or onto a tape, which must not grow with the length of a loop."""
    return is_tracing() or current_region() is not None


def run_as_one_op(
    step: CapturedStep,
    draws: Draws,
    nest: Nest,
    run: Callable[[Sequence[Tensor]], Outcome],
    inputs: Sequence[Tensor],
    describe: Callable[[], tuple[list[Meta | None], Memory]],
) -> Outcome:
    """One derivative of a call, with the random numbers of its first. Where ops are recorded, it is one.

    An op takes and returns only tensors, so the generators' states travel from the first to the others as one.
    """
    draws.note(nest)
    if not draws.is_laid_out_alike(nest):
        raise draws_differ()
    has_drawn = draws.states_of_an_op is not None
    draws_anew = bool(step.graph.draws) and not has_drawn

    def with_draws(inputs: Sequence[Tensor]) -> Outcome:
        if not step.graph.draws:
            return run(inputs)
        with (own := step.new_draws().resumed(inputs[-1] if has_drawn else None)).around(None):
            outcome = run(inputs[:-1] if has_drawn else inputs)
        return outcome._replace(results=[*outcome.results, own.states()]) if draws_anew else outcome

    inputs = inputs if draws.states_of_an_op is None else [*inputs, draws.states_of_an_op]
    if is_recorded():
        metas, memory = describe()
        if draws_anew:
            with tracing.outside_everything():
                metas.append(BYTE.stacked(len(draws.now().packed())).stacked(2))
        layouts = (is_outside_torch_func(nest),) if step.graph.draws_by_level else ()
        op = _ControlOp(lambda inputs: with_draws(inputs).results, metas, step.graph, layouts, memory)
        outcome = Outcome(op(inputs, draws_anew))
    else:
        outcome = with_draws(inputs)
    if draws_anew:
        draws.states_of_an_op = outcome.results.pop()
    return outcome


class _ControlOp:
    """An op's results are fixed before it runs, so it gives zeros for any that turn out to be missing."""

    can_run_twice = False

    def __init__(
        self,
        run: Callable[[Sequence[Tensor]], Results],
        results: list[Meta | None],
        graph: Graph,
        draws: tuple[object, ...],
        memory: Memory,
    ) -> None:
        self._run, self._results, self.graph, self.draws, self.memory = run, results, graph, draws, memory
        # Inductor's cache must find the same digest in the next process, but each op has a step of its own.
        stem, self.op_results = digest_of(graph.digest, results), [meta for meta in results if meta is not None]
        with LOCK:
            self.digest = next(digest for i in itertools.count() if (digest := f"{stem}-{i}") not in by_digest)
            by_digest[self.digest] = self

    def __call__(self, inputs: Sequence[Tensor], draws_anew: bool) -> Results:
        with without_transforms():
            outputs = iter(call_as_an_op(self, inputs, draws_anew))
        return [result and next(outputs) for result in self._results]

    def as_an_op(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        with tracing.outside_everything(), torch.no_grad():
            pairs = zip(self._run(inputs), self._results, strict=True)
            return [
                meta.empty().zero_()
                if result is None
                else laid_out(result.to_dense().resolve_conj().resolve_neg(), meta.stride)
                for result, meta in pairs
                if meta is not None
            ]
