"""A whole loop or branch as one op, in an outer graph or on a tape."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ftcheck._graph.callees import by_digest, call_as_an_op
from ftcheck._graph.graph import Graph, digest_of
from ftcheck._graph.lock import LOCK
from ftcheck._graph.options import Share
from ftcheck._graph.passes.layouts import laid_out
from ftcheck._jit.step import CapturedStep
from ftcheck._program.draws import Draws, draws_differ
from ftcheck._program.meta import Meta
from ftcheck._program.nests import Nest, is_outside_torch_func
from ftcheck._program.program import Outcome, Results
from ftcheck._tape.scopes import current_region
from ftcheck._torch.compilers import tracing
from ftcheck._torch.dispatch import is_tracing, without_transforms

Memory = Callable[[Share], tuple[int, int]]  # as `Callee.memory`

BYTE = Meta(torch.uint8, torch.device("cpu"), (), ())


def is_recorded() -> bool:
    """Whether ops go into a graph or onto a tape, which must not grow with the length of a loop."""
    return is_tracing() or current_region() is not None


def run_as_one_op(
    step: CapturedStep,
    draws: Draws,
    nest: Nest,
    run: Callable[[Sequence[Tensor], float], Outcome],
    inputs: Sequence[Tensor],
    describe: Callable[[], tuple[list[Meta | None], Memory]],
) -> Outcome:
    """One derivative of a call, with the random numbers of its first. Where ops are recorded, it is one.

    An op takes and returns only tensors, so the generators' states travel from the first to the others as one.
    `run` is also given the part of its share of a budget that it must keep to.
    """
    draws.note(nest)
    if not draws.is_laid_out_alike(nest):
        raise draws_differ()
    has_drawn = draws.states_of_an_op is not None
    draws_anew = bool(step.graph.draws) and not has_drawn

    def with_draws(inputs: Sequence[Tensor], part: float = 1) -> Outcome:
        if not step.graph.draws:
            return run(inputs, part)
        with (own := step.new_draws().resumed(inputs[-1] if has_drawn else None)).around(None):
            outcome = run(inputs[:-1] if has_drawn else inputs, part)
        return outcome._replace(results=[*outcome.results, own.states()]) if draws_anew else outcome

    inputs = inputs if draws.states_of_an_op is None else [*inputs, draws.states_of_an_op]
    if is_recorded():
        metas, memory = describe()
        if draws_anew:
            with tracing.outside_everything():
                metas.append(BYTE.stacked(len(draws.now().packed())).stacked(2))
        layouts = (is_outside_torch_func(nest),) if step.graph.draws_by_level else ()
        op = _ControlOp(with_draws, metas, step.graph, layouts, memory)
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
        run: Callable[[Sequence[Tensor], float], Outcome],
        results: list[Meta | None],
        graph: Graph,
        draws: tuple[object, ...],
        memory: Memory,
    ) -> None:
        self._run, self._results, self.graph, self.draws, self.memory = run, results, graph, draws, memory
        self._part: float = 1
        # Inductor's cache must find the same digest in the next process, but each op has a step of its own.
        stem, self.op_results = digest_of(graph.digest, results), [meta for meta in results if meta is not None]
        with LOCK:
            self.digest = next(digest for i in itertools.count() if (digest := f"{stem}-{i}") not in by_digest)
            by_digest[self.digest] = self

    def __call__(self, inputs: Sequence[Tensor], draws_anew: bool) -> Results:
        with without_transforms():
            outputs = iter(call_as_an_op(self, inputs, draws_anew))
        return [result and next(outputs) for result in self._results]

    def keep_to(self, part: float) -> None:
        self._part = min(self._part, part)

    def as_an_op(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        with tracing.outside_everything(), torch.no_grad():
            pairs = zip(self._run(inputs, self._part).results, self._results, strict=True)
            return [
                meta.empty().zero_()
                if result is None
                else laid_out(result.to_dense().resolve_conj().resolve_neg(), meta.stride)
                for result, meta in pairs
                if meta is not None
            ]
