"""The two passes of a rolled loop, which call the graphs of its step and nothing else.

The backward sweep follows the schedule that `_plan/binomial.py` explains.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ftcheck._control.rolled.places import Places
from ftcheck._control.rolled.plan import NoSweep, Plan, StepGraph, residual_share
from ftcheck._control.span import Span
from ftcheck._graph.observer import GraphObserver, GraphRun
from ftcheck._guard.signature import is_plain
from ftcheck._jit.step import CapturedStep
from ftcheck._plan.binomial import first_segment
from ftcheck._program.meta import meta_of, packed
from ftcheck._program.nests import Nest, Tangent
from ftcheck._program.program import Outcome, Results
from ftcheck._rules.forms.precision import wide
from ftcheck._torch.dispatch import innermost_mode
from ftcheck._util.state import RandomState

_LONG = 64  # steps

ByPlace = dict[int, Tensor]


class Checkpoint(NamedTuple):
    """All that it takes to go on from a step."""

    t: int  # how many steps have been taken
    carry: dict[int, Tensor | None]  # None where it is still the first carry, which a backward pass has anyway
    random: RandomState | None
    residuals: Sequence[Tensor] = ()  # of this step, where there is room for them


class _StepCaller:
    """Calls the graph of a step. It works out beforehand all that is the same at every step."""

    def __init__(self, graph: StepGraph, places: Places, span: Span, shared: ByPlace, scanned: ByPlace) -> None:
        self._graph, self.index_of = graph, span.index_of
        results, inputs = list(enumerate(graph.results)), list(enumerate(graph.inputs))
        # These three pair the index of a result with the place that it goes to.
        self.handed_on = [(i, places.next[place]) for i, place in results if place in places.next]
        self.stacked = [(i, place) for i, place in results if places.is_scanned(place)]
        self.summed = [
            (i, place) for i, place in results if not (place in places.next or places.is_scanned(place))
        ]
        self._carried = [(i, place) for i, place in inputs if place in places.next]
        self._reads_offsets = graph.executable is not None and bool(graph.executable.graph.offsets)
        used = () if graph.executable is None else graph.executable.graph.used_inputs
        self._scanned = [(i, scanned[place]) for i, place in inputs if place in scanned and i in used]
        self._constant: list[Any] = [
            scanned[place][0].contiguous() if place in scanned and i not in used else shared.get(place)
            for i, place in inputs
        ]

    def __call__(self, carry: ByPlace, t: int, *residuals: Tensor) -> Sequence[Tensor]:
        inputs = self._constant.copy()
        for i, place in self._carried:
            inputs[i] = carry[place]
        for i, stacked in self._scanned:
            inputs[i] = stacked[self.index_of(t)].contiguous()
        for i, _ in (*self._carried, *self._scanned) if self._reads_offsets else ():
            inputs[i] = inputs[i].clone() if inputs[i].storage_offset() else inputs[i]
        return self._graph.run(*inputs, *residuals)


class Sweeps:
    """Those of one derivative of a loop. Each raises `NoSweep` before it has done anything, if at all."""

    def __init__(self, step: CapturedStep, span: Span, nest: Nest, inputs: Sequence[Tensor]) -> None:
        self._step, self._span, self._places = step, span, (places := Places(step, nest))
        given = [*inputs[: len(step.operands)], *map(packed, inputs[len(step.operands) :])]
        if not all(map(is_plain, given)):
            raise NoSweep("a tangent or a cotangent is no plain tensor")
        self._given = {place: tensor.detach() for place, tensor in zip(places.inputs, given, strict=True)}
        operands = list(filter(places.is_operand, self._given))
        self._shared = {
            place: self._given[place]
            for place in operands
            if not (places.is_carried(place) or places.is_scanned(place))
        }
        shared = {place: meta_of(tensor) for place, tensor in self._shared.items()}
        self._plan = Plan(places, None if span.limit else span.length, shared)
        self._init, self._xs = self._taken_in(operands)
        self._callers: dict[StepGraph, _StepCaller] = {}
        self._prepare(self._plan.forward, self._xs)

    @property
    def key(self) -> Hashable:
        """Equal for two sweeps of one call that can use each other's checkpoints."""
        return tuple(
            (place, tensor.shape) for place, tensor in self._given.items() if self._places.is_operand(place)
        )

    def _taken_in(self, inputs: Iterable[int]) -> tuple[ByPlace, ByPlace]:
        """Those of some inputs that are carried, and those that are scanned, with the steps first."""
        places, carried, scanned = self._places, {}, {}
        for place in (place for place in inputs if place not in self._shared):
            has = places.vmaps_outside(place, is_a_result=False)
            wants = places.vmaps_in_a_step(place, not places.is_operand(place))
            length = self._span.length if places.is_scanned(place) else None
            if self._given[place].shape != places.meta_of(place, has, length).shape:
                raise NoSweep("its forward pass was a row, and has mapped fewer results")
            tensor = places.conformed(self._given[place], has, wants)
            if length is None:
                carried[place] = tensor.contiguous()
            else:
                scanned[place] = tensor.movedim(len(wants), 0)
        return carried, scanned

    def _prepare(self, graphs: Iterable[StepGraph], scanned: ByPlace) -> None:
        for graph in set(graphs):
            self._callers[graph] = _StepCaller(graph, self._places, self._span, self._shared, scanned)

    def _given_out(self, found: ByPlace, is_backward: bool) -> Results:
        places = self._places
        return [
            places.conformed(
                found[place], places.vmaps_in_a_step(place, is_backward), places.vmaps_outside(place, True)
            )
            if place in found
            else None
            for place in places.results
        ]

    def _stacked(self, place: int, is_backward: bool) -> tuple[Tensor, Tensor]:
        """Room for what all steps put in a place, and a view of that with the steps first."""
        vmaps = self._places.vmaps_in_a_step(place, is_backward)
        whole = self._places.meta_of(place, vmaps, self._span.length).empty()
        return whole, whole.movedim(len(vmaps), 0)

    def _take(self, graph: StepGraph, carry: ByPlace, t: int, ys: ByPlace) -> tuple[ByPlace, Sequence[Tensor]]:
        """One step. Returns the next carry, and any residuals."""
        caller = self._callers[graph]
        results, carry = caller(carry, t), {}
        for i, place in caller.handed_on:
            carry[place] = results[i].contiguous()
        for i, place in caller.stacked if ys else ():
            ys[place][caller.index_of(t)] = results[i]
        return carry, results[len(graph.results) :]

    def _checkpoint(self, t: int, carry: ByPlace) -> Checkpoint:
        kept = {place: None if tensor is self._init.get(place) else tensor for place, tensor in carry.items()}
        return Checkpoint(t, kept, self._step.new_draws().now() if self._step.graph.draws else None)

    def forward(self, checkpoints: list[Checkpoint] | None) -> Outcome:
        """It lays down the first checkpoints of the backward pass, if it is given a list for them."""
        places, span, graphs, carry = self._places, self._span, self._plan.forward, self._init
        found, ys = {}, {}
        for place in {place for graph in set(graphs) for place in graph.results if places.is_scanned(place)}:
            found[place], ys[place] = self._stacked(place, is_backward=False)
            if not all(place in graph.results for graph in set(graphs)):
                found[place].zero_()
        for part in span.split(None if checkpoints is not None else [span.length]):
            start = part.start - span.start
            if checkpoints is not None:
                checkpoints.append(self._checkpoint(start, carry))
            for t in range(start, start + part.length):
                carry, _ = self._take(graphs[t], carry, t, ys)
                span.report(t)
        return self._outcome(found, carry, checkpoints)

    def until_it_stops(self, checkpoints: list[Checkpoint] | None) -> tuple[Outcome, int]:
        """As `forward`, for a `while_loop`. It returns the number of steps too.

        The checkpoints are evenly spaced. Every other one goes whenever they would leave the backward pass too
        little room to hold the carries between two of them.
        """
        limit, room = self._span.limit, self._span.checkpoints
        assert limit is not None
        graph, carry, t, spacing = self._plan.forward[0], self._init, 0, 1
        while (goes_on := carry[0]).any():
            limit.check(t, goes_on)
            if checkpoints is not None and t % spacing == 0:
                checkpoints.append(self._checkpoint(t, carry))
                if len(checkpoints) > max(room - spacing, room // 2, 1):
                    checkpoints[:], spacing = checkpoints[::2], 2 * spacing
            (carry, _), graph, t = self._take(graph, carry, t, {}), self._plan.after(graph), t + 1
        return self._outcome({}, carry, checkpoints), t

    def _outcome(self, found: ByPlace, carry: ByPlace, checkpoints: list[Checkpoint] | None) -> Outcome:
        """Of a forward pass that has found these ys."""
        places = self._places
        kept = [
            tensor
            for checkpoint in checkpoints or ()
            for tensor in checkpoint.carry.values()
            if tensor is not None
        ]
        self._report(self._plan.forward, is_backward=False, kept=kept)
        found |= {places.next[place]: tensor for place, tensor in carry.items()}
        outputs = len(self._step.outputs) << list(map(type, places.nest[: places.turn])).count(Tangent)
        constant = [i for i, place in enumerate(places.results[:outputs]) if place not in places.tracked]
        return Outcome(self._given_out(found, False), places.unbatched_results(), constant)

    def backward(self, checkpoints: list[Checkpoint]) -> Outcome:
        """It uses up the checkpoints as it goes, and lays down more."""
        places, span = self._places, self._span
        flowing, of_ys = self._taken_in(place for place in self._given if not places.is_operand(place))
        graphs = self._plan.backward(self._has_room_for_residuals())
        self._prepare(
            [*graphs, *filter(None, (graph.with_residuals for graph in set(graphs)))], self._xs | of_ys
        )
        self._report(graphs, is_backward=True)
        checkpoints[:], end = checkpoints or [self._checkpoint(0, self._init)], None
        totals, of_xs = _Totals(), {}
        for place in {place for graph in set(graphs) for place in graph.results if places.is_scanned(place)}:
            totals.found[place], of_xs[place] = self._stacked(place, is_backward=True)
            totals.found[place].zero_()
        for t in reversed(range(span.length)):
            graph, (carry, residuals) = graphs[t], self._restore(t, checkpoints, graphs)
            if graph.with_residuals is not None and not residuals:
                residuals = self._take(graph.with_residuals, carry, t, {})[1]
            elif graph.executable is None and end is None and self._step.graph.draws:
                self._take(self._plan.forward[t], carry, t, {})  # or the generators would stop short
            caller = self._callers[graph]
            gradients: list[Any] = list(caller(carry | flowing, t, *residuals)) if graph.executable else []
            del carry, residuals
            flowing = {place: packed(gradients[i]) for i, place in caller.handed_on}
            for i, place in caller.stacked:
                of_xs[place][caller.index_of(t)] = gradients[i]
            for i, place in caller.summed:
                totals.add(place, gradients[i])
                gradients[i] = None
            del gradients
            end = end or self._checkpoint(span.length, {})
            span.progress.backward(span.start + t)
        if end is not None and end.random is not None:
            end.random.rewind()
        found = totals.rounded() | {self._places.next[place]: cotangent for place, cotangent in flowing.items()}
        return Outcome(self._given_out(found, is_backward=True))

    def _has_room_for_residuals(self) -> bool:
        """Two more graphs must be captured, so a good part of a long loop must gain by them."""
        length, checkpoints = self._span.length, self._span.checkpoints
        if self._step.has_a_predicate:  # which graphs it needs must not depend on data
            return False
        # These are the carries beyond those that it takes to repeat each step once.
        spare = math.comb(checkpoints + 2, 2) - length
        return length > max(_LONG, 2 * checkpoints) and 0 < residual_share(self._step) * length / 4 <= spare

    def _restore(
        self, t: int, checkpoints: list[Checkpoint], backward: Sequence[StepGraph]
    ) -> tuple[ByPlace, Sequence[Tensor]]:
        """The carry and any residuals of the last step that is left, with the generators as they were then."""
        start, kept, random, _ = checkpoints[-1]
        carry = {place: self._init[place] if tensor is None else tensor for place, tensor in kept.items()}
        if random is not None:
            random.rewind()
        while start < t:
            free, keeping = self._span.checkpoints + 1 - len(checkpoints), backward[start].with_residuals
            if keeping is not None and (t - start) * self._carries_kept_by(keeping) <= free:
                (carry, residuals), length = self._take(keeping, carry, start, {}), 1
                checkpoints[-1] = checkpoints[-1]._replace(residuals=residuals)
            else:
                for at in range(start, start + (length := first_segment(t + 1 - start, free))):
                    carry, _ = self._take(self._plan.forward[at], carry, at, {})
            checkpoints.append(self._checkpoint(start := start + length, carry))
        return carry, checkpoints.pop().residuals

    def _carries_kept_by(self, keeping: StepGraph) -> float:
        assert keeping.executable is not None
        results = keeping.executable.graph.outputs
        carry = sum(
            meta.nbytes
            for place, meta in zip(keeping.results, results, strict=False)
            if place in self._places.next
        )
        return 1 + sum(meta.nbytes for meta in results[len(keeping.results) :]) / max(carry, 1)

    def _report(self, graphs: Sequence[StepGraph], is_backward: bool, kept: Sequence[Tensor] = ()) -> None:
        """Each graph once, and the checkpoints with the first."""
        if (observer := innermost_mode(GraphObserver)) is not None:
            name = "while_loop" if self._step.has_a_predicate else "scan"
            for executable in filter(None, (graph.executable for graph in dict.fromkeys(graphs))):
                observer.graph_ran(
                    GraphRun(f"vjp({name})" if is_backward else name, executable.graph, (), is_backward, kept)
                )
                kept = ()


class _Totals:
    """The gradients of the xs and the shared tensors. Those in half precision are added up in float32."""

    def __init__(self) -> None:
        self.found: ByPlace = {}
        self._dtypes: dict[int, torch.dtype] = {}

    def add(self, place: int, gradient: Tensor) -> None:
        if place in self.found:
            self.found[place].add_(gradient)
        else:
            self.found[place], self._dtypes[place] = wide(gradient.clone()), gradient.dtype

    def rounded(self) -> ByPlace:
        return {place: total.to(self._dtypes.get(place, total.dtype)) for place, total in self.found.items()}
