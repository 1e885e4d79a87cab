"""The two passes of a rolled loop under no transform, which call the step's graphs and nothing else."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ftcheck._jit.graph import Graph
from ftcheck._jit.nests import Forward, Transposed
from ftcheck._jit.observer import GraphObserver, GraphRun
from ftcheck._jit.randomness import draws_differ
from ftcheck._jit.staged import packed
from ftcheck._plan.binomial import first_segment
from ftcheck._program.program import Mask, Results
from ftcheck._rules.forms.precision import wide
from ftcheck._scan import flow
from ftcheck._scan.body import Body
from ftcheck._scan.pullbacks import Pullback, add_at, pullbacks
from ftcheck._scan.span import Span
from ftcheck._torch.dispatch import innermost_mode
from ftcheck._util.state import RandomState

_LONG = 64  # steps


class Checkpoint(NamedTuple):
    """All that it takes to go on from a step."""

    step: int
    carry: Results  # None where it is still the first carry, which the backward pass is given anyway
    random: RandomState | None
    residuals: Sequence[Tensor] = ()  # of this step, where there is room for them


class Sweeps:
    """Each pass returns None, before it has done anything, if a graph that it needs cannot be captured."""

    def __init__(
        self, body: Body, span: Span, inputs: Sequence[Tensor], first: Forward | Transposed | None
    ) -> None:
        self._body, self._span, self._first = body, span, first
        carry, self._xs, self._shared = body.split([each.detach() for each in inputs])
        self._init = [each.contiguous() for each in carry]
        self._tracked = flow.tracked(body, first.mask)[0] if first else ()
        mask = tuple(self._tracked[at] for at in body.sources) if first else ()
        self._copies_x = True  # until it is known that no graph depends on where its inputs lie
        nest = [Forward(mask, first.is_plain)] if first and any(mask) else []
        self._step = body.graph(nest, self._operands(self._init, 0))

    def _operands(self, carry: list[Tensor], step: int) -> list[Any]:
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
            pool = self._operands(carry, step)
            pool += run(*[pool[at] for at in sources])
            carry = [pool[at].contiguous() for at in to_carry]
            for stacked, at in zip(ys, to_ys, strict=False):
                stacked[span.index_of(step)] = pool[at]
            span.report(step)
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
            kept=[each for one in checkpoints or () for each in one.carry if each is not None],
        )
        return [*carry, *ys]

    def backward(self, cotangents: Sequence[Tensor], checkpoints: list[Checkpoint]) -> Results | None:
        """It uses up the checkpoints as it goes, and lays down more by the binomial schedule."""
        assert isinstance(self._first, Transposed)
        body, span, given = self._body, self._span, iter(cotangents)
        flowing: Results = [next(given).detach() if is_used else None for is_used in self._first.used]
        of_carry, of_ys = flowing[: body.carried], flowing[body.carried :]
        if self._step is None or (found := self._pullbacks(self._first)) is None:
            return None
        totals: Results = [None] * body.count
        checkpoints[:], end = checkpoints or [self._checkpoint(0, self._init)], None
        keeping = next((each.forward for each in found.values() if each.forward), None)
        for step in reversed(range(span.length)):
            carry, residuals = self._restore(step, checkpoints, keeping)
            flowing = [*of_carry, *[each if each is None else each[span.index_of(step)] for each in of_ys]]
            pullback = found[tuple([each is not None for each in flowing])]
            if body.draws and end is None and pullback.graph is None:  # or the generators would stop short
                self._advance(carry, range(step, step + 1))
            gradients = self._pull(pullback, self._operands(carry, step), flowing, residuals)
            of_carry = gradients[: body.carried]
            self._accumulate(totals, gradients, step)
            end = end or self._checkpoint(span.length, [])
            span.progress.backward(span.start + step)
            del carry, residuals, flowing, gradients
        if end is not None and end.random is not None:
            end.random.rewind()
        totals = [
            x if x is None else x.to(meta.dtype) for x, meta in zip(totals, body.operand_metas, strict=True)
        ]
        return list(compress([*of_carry, *totals[body.carried :]], self._first.mask))

    def _pullbacks(self, transposed: Transposed) -> dict[Mask, Pullback] | None:
        body, (_, length, checkpoints, *_) = self._body, self._span
        spare = (
            math.comb(checkpoints + 2, 2) - length
        )  # carries, beyond those it takes to repeat each step once
        # Two more graphs must be captured, so a good part of a long loop must gain by them.
        has_room = length > max(_LONG, 2 * checkpoints) and 0 < body.residual_share * length / 4 <= spare
        found = pullbacks(body, transposed, self._operands(self._init, 0), length, has_room)
        assert self._step is not None
        self._copies_x = bool(self._step.offsets)
        for each in (found or {}).values():
            if (first := each.forward or each.graph) is not None and each.graph is not None:
                if first.draws != self._step.draws:
                    raise draws_differ()
                self._copies_x |= bool(first.offsets or each.graph.offsets)
                _report("vjp(scan)", each.graph, is_backward=True)
        return found

    def _restore(
        self, step: int, checkpoints: list[Checkpoint], keeping: Graph | None
    ) -> tuple[list[Tensor], Sequence[Tensor]]:
        """The carry and any residuals of the last step that is left, with the generators as they were then.

        `keeping` is the step with residuals. It stands in for the plain one where all that is left has room.
        """
        body, (start, kept, random, _) = self._body, checkpoints[-1]
        carry = [first if each is None else each for each, first in zip(kept, self._init, strict=True)]
        if random is not None:
            random.rewind()
        while start < step:
            free = self._span.checkpoints + 1 - len(checkpoints)
            if keeping is not None and (step - start) * self._carries_kept_by(keeping) <= free:
                pool = self._operands(carry, start)
                pool += keeping.compiled(*[pool[at] for at in body.sources])
                checkpoints[-1] = checkpoints[-1]._replace(residuals=pool[body.count + body.result_count :])
                carry, length = [pool[at].contiguous() for at in body.outputs[: body.carried]], 1
            else:
                length = first_segment(step + 1 - start, free)
                carry = self._advance(carry, range(start, start + length))
            checkpoints.append(self._checkpoint(start := start + length, carry))
        return carry, checkpoints.pop().residuals

    def _carries_kept_by(self, keeping: Graph) -> float:
        residuals = keeping.results[self._body.result_count :]
        return 1 + sum(each.nbytes for each in residuals if each) / self._body.carry_bytes

    def _pull(
        self, pullback: Pullback, operands: list[Tensor], cotangents: Results, residuals: Sequence[Tensor]
    ) -> Results:
        """From the cotangents of a step's outputs to those of its operands."""
        body = self._body
        pool: list[Any] = [None] * (body.count + body.result_count)
        add_at(pool, body.outputs, cotangents)
        if pullback.graph is not None:
            inputs, given = [operands[at] for at in body.sources], [packed(pool[at]) for at in pullback.results]
            given = list(map(_at_offset_zero, given)) if self._copies_x else given
            if pullback.forward is not None:
                given += residuals or pullback.forward.compiled(*inputs)[body.result_count :]
            run = pullback.graph.compiled if pullback.recurs else pullback.graph.op_by_op
            add_at(pool, pullback.operands, list(run(*inputs, *given)))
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
                totals[at] = wide(gradient.clone()) if totals[at] is None else totals[at].add_(gradient)


def _at_offset_zero(tensor: Tensor) -> Tensor:
    return (
        tensor.clone(memory_format=torch.contiguous_format) if tensor.storage_offset() else tensor.contiguous()
    )


def _report(name: str, graph: Graph, is_backward: bool = False, kept: Sequence[Tensor] = ()) -> None:
    if (observer := innermost_mode(GraphObserver)) is not None:
        observer.graph_ran(GraphRun(name, graph, (), is_backward, kept))
