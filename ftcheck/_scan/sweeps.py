"""The two passes of a rolled loop under no transform, which call the step's graphs and nothing else."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ftcheck._jit.graph import Graph
from ftcheck._jit.observer import GraphObserver, GraphRun
from ftcheck._jit.randomness import draws_differ
from ftcheck._jit.staged import packed
from ftcheck._jit.steps import Forward, Transposed
from ftcheck._plan.binomial import first_segment
from ftcheck._program.program import Mask, Results
from ftcheck._scan.body import Body
from ftcheck._scan.span import Span
from ftcheck._torch.dispatch import innermost_mode
from ftcheck._util.state import RandomState


class Checkpoint(NamedTuple):
    """All that it takes to go on from a step."""

    step: int
    carry: Results  # None where it is still the first carry, which the backward pass is given anyway
    random: RandomState | None


class _Pullback(NamedTuple):
    """The backward pass of a step, for one pattern of missing cotangents."""

    graph: Graph | None  # None if no result of the step's program has a cotangent
    results: list[int]  # those that have one, among the values and results
    values: list[int]  # that each result of the graph is the gradient of
    recurs: bool = False


class Sweeps:
    """Each pass returns None, before it has done anything, if a graph that it needs cannot be captured."""

    def __init__(
        self, body: Body, span: Span, inputs: Sequence[Tensor], first: Forward | Transposed | None
    ) -> None:
        self._body, self._span, self._first = body, span, first
        carry, self._xs, self._shared = body.split([each.detach() for each in inputs])
        self._init = [each.contiguous() for each in carry]
        self._tracked = body.tracked(first.mask)[0] if first else ()
        self._mask = tuple(self._tracked[at] for at in body.sources) if first else ()
        self._copies_x = True  # until it is known that no graph depends on where its inputs lie
        steps = [Forward(self._mask, first.is_plain)] if first and any(self._mask) else []
        self._step = body.graph(steps, self._values(self._init, 0))

    def _values(self, carry: list[Tensor], step: int) -> list[Any]:
        at = self._span.index_of(step)
        if self._copies_x:
            carry, x = list(map(_at_offset_zero, carry)), [_at_offset_zero(each[at]) for each in self._xs]
            return [*carry, *x, *self._shared]
        return [*carry, *[each[at].contiguous() for each in self._xs], *self._shared]

    def _advance(self, carry: list[Tensor], steps: range, ys: Sequence[Tensor] = ()) -> list[Tensor]:
        assert self._step is not None
        run, sources, body, span = self._step.compiled, self._body.sources, self._body, self._span
        to_carry, to_ys = body.outputs[: body.carried], body.outputs[body.carried :]
        for step in steps:
            pool = self._values(carry, step)
            pool += run(*[pool[at] for at in sources])
            carry = [pool[at].contiguous() for at in to_carry]
            for stacked, at in zip(ys, to_ys, strict=False):
                stacked[span.index_of(step)] = pool[at]
            span.count(step)
        return carry

    def _checkpoint(self, step: int, carry: list[Tensor]) -> Checkpoint:
        kept = [None if each is first else each for each, first in zip(carry, self._init, strict=False)]
        return Checkpoint(step, kept, self._body.new_call().draws.now() if self._body.draws else None)

    def forward(self, checkpoints: list[Checkpoint] | None) -> Results | None:
        """It lays down the first checkpoints of the backward pass, if it is given a list for them."""
        if self._step is None:
            return None
        body, span, carry = self._body, self._span, self._init
        self._copies_x = bool(self._step.offsets)
        ys = [each.stacked(span.length).empty() for each in body.metas[body.carried :]]
        for part in span.split(None if checkpoints is not None else [span.length]):
            start = part.start - span.start
            if checkpoints is not None:
                checkpoints.append(self._checkpoint(start, carry))
            carry = self._advance(carry, range(start, start + part.length), ys)
        _report(
            "scan",
            self._step,
            kept=[each for _, kept, _ in checkpoints or () for each in kept if each is not None],
        )
        return [*carry, *ys]

    def backward(self, cotangents: Sequence[Tensor], checkpoints: list[Checkpoint]) -> Results | None:
        """It uses up the checkpoints as it goes, and lays down more by the binomial schedule."""
        assert isinstance(self._first, Transposed)
        body, span, given = self._body, self._span, iter(cotangents)
        flowing: Results = [next(given).detach() if is_used else None for is_used in self._first.used]
        of_carry, of_ys = flowing[: body.carried], flowing[body.carried :]
        if self._step is None or (pullbacks := self._pullbacks(self._first)) is None:
            return None
        graphs = [self._step, *(each.graph for each in pullbacks.values() if each.graph)]
        if any(each.draws != self._step.draws for each in graphs):
            raise draws_differ()
        self._copies_x, end = any(each.offsets for each in graphs), None
        totals: Results = [None] * body.count
        checkpoints[:] = checkpoints or [self._checkpoint(0, self._init)]
        for step in reversed(range(span.length)):
            values = self._values(self._restore(step, checkpoints), step)
            flowing = [*of_carry, *[each if each is None else each[span.index_of(step)] for each in of_ys]]
            gradients = self._pull(pullbacks[tuple([each is not None for each in flowing])], values, flowing)
            of_carry = gradients[: body.carried]
            self._accumulate(totals, gradients, step)
            end = end or self._checkpoint(span.length, [])
            span.progress.backward(span.start + step)
            del values, flowing, gradients
        if end is not None and end.random is not None:
            end.random.rewind()
        _report("vjp(scan)", graphs[-1], is_backward=True)
        return list(compress([*of_carry, *totals[body.carried :]], self._first.mask))

    def _restore(self, step: int, checkpoints: list[Checkpoint]) -> list[Tensor]:
        """The carry before this step, which is the last that is left, with the generators as they were then."""
        start, kept, random = checkpoints[-1]
        carry = [first if each is None else each for each, first in zip(kept, self._init, strict=True)]
        if random is not None:
            random.rewind()
        while start < step:
            length = first_segment(step + 1 - start, self._span.checkpoints + 1 - len(checkpoints))
            carry, start = self._advance(carry, range(start, start + length)), start + length
            checkpoints.append(self._checkpoint(start, carry))
        checkpoints.pop()
        return carry

    def _pullbacks(self, transposed: Transposed) -> dict[Mask, _Pullback] | None:
        """One for each pattern that the pass will meet. A zero in place of a missing cotangent could turn NaN."""
        body, used, found = self._body, transposed.used, dict[Mask, _Pullback]()
        values, wanted = self._values(self._init, 0), list(compress(body.sources, self._mask))
        while used not in found and len(found) < self._span.length:
            present, graph, reached = set(compress(body.outputs, used)), None, []
            results = sorted(at for at in present if at >= body.count)
            if results and wanted:
                mask = tuple(at in present for at in range(body.count, body.count + body.result_count))
                examples = [body.metas[body.outputs.index(at)].empty() for at in results]
                graph = body.graph([transposed._replace(mask=self._mask, used=mask)], values, examples)
                if graph is None:
                    return None
                reached = list(compress(wanted, graph.results))
            carried = [self._tracked[at] and (at in present or at in reached) for at in range(body.carried)]
            before = (*carried, *used[body.carried :])
            found[used], used = _Pullback(graph, results, reached), before
        # The first few may run once each, which is not worth a compilation.
        order = list(found)
        recurring = order[order.index(used) :] if used in found else []
        return {key: each._replace(recurs=key in recurring) for key, each in found.items()}

    def _pull(self, pullback: _Pullback, values: list[Tensor], cotangents: Results) -> Results:
        """From the cotangents of a step's outputs to those of its values."""
        body = self._body
        pool: list[Any] = [None] * (body.count + body.result_count)
        _add(pool, body.outputs, cotangents)
        if pullback.graph is not None:
            run = pullback.graph.compiled if pullback.recurs else pullback.graph.op_by_op
            given = [packed(pool[at]) for at in pullback.results]
            given = list(map(_at_offset_zero, given)) if self._copies_x else given
            _add(pool, pullback.values, run(*[values[at] for at in body.sources], *given))
        return [each if is_tracked else None for each, is_tracked in zip(pool, self._tracked, strict=False)]

    def _accumulate(self, totals: list[Any], gradients: Results, step: int) -> None:
        carried, scanned = self._body.carried, self._body.scanned
        for at, gradient in enumerate(gradients[carried:], carried):
            if gradient is None:
                continue
            if at < carried + scanned:
                if totals[at] is None:
                    totals[at] = torch.zeros_like(self._xs[at - carried])
                totals[at][self._span.index_of(step)] = gradient
            else:
                totals[at] = gradient.clone() if totals[at] is None else totals[at].add_(gradient)


def _add(pool: list[Any], places: Sequence[int], terms: Sequence[Tensor | None]) -> None:
    for at, term in zip(places, terms, strict=True):
        if term is not None:
            pool[at] = term if pool[at] is None else pool[at] + term


def _at_offset_zero(tensor: Tensor) -> Tensor:
    return (
        tensor.clone(memory_format=torch.contiguous_format) if tensor.storage_offset() else tensor.contiguous()
    )


def _report(name: str, graph: Graph, is_backward: bool = False, kept: Sequence[Tensor] = ()) -> None:
    if (observer := innermost_mode(GraphObserver)) is not None:
        observer.graph_ran(GraphRun(name, graph, (), is_backward, kept))
