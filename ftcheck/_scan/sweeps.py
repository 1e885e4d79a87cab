"""The two passes of a rolled loop, which call the graphs of its step and nothing else.

The backward sweep follows the schedule that `_plan/binomial.py` explains.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ftcheck._graph.observer import GraphObserver, GraphRun
from ftcheck._guard.signature import is_plain
from ftcheck._jit.step import CapturedStep
from ftcheck._plan.binomial import first_segment
from ftcheck._program.meta import meta_of, packed
from ftcheck._program.nests import Nest, Tangent
from ftcheck._program.program import Outcome, Results
from ftcheck._rules.forms.precision import wide
from ftcheck._scan.places import Places
from ftcheck._scan.plan import NoSweep, Plan, StepGraph, residual_share
from ftcheck._scan.span import Span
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
        self._plan = Plan(
            places, span.length, {place: meta_of(tensor) for place, tensor in self._shared.items()}
        )
        self._init, self._xs = self._taken_in(operands)
        self._laid_out: Callable[[Tensor], Tensor] = Tensor.contiguous
        self._prepare(self._plan.forward)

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

    def _prepare(self, graphs: Iterable[StepGraph]) -> None:
        executables = (graph.executable for graph in set(graphs) if graph.executable is not None)
        if any(executable.graph.offsets for executable in executables):
            self._laid_out = _at_offset_zero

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

    def _inputs(self, graph: StepGraph, carried: ByPlace, scanned: ByPlace, t: int) -> list[Tensor]:
        index, laid_out = self._span.index_of(t), self._laid_out
        tensors = self._shared.copy()
        tensors.update(zip(carried, map(laid_out, carried.values()), strict=True))
        for place, stacked in scanned.items():
            tensors[place] = laid_out(stacked[index])
        return list(map(tensors.__getitem__, graph.inputs))

    def _take(self, graph: StepGraph, carry: ByPlace, t: int, ys: ByPlace) -> tuple[ByPlace, Sequence[Tensor]]:
        """One step. Returns the next carry, and any residuals."""
        results, carry = graph.run(*self._inputs(graph, carry, self._xs, t)), {}
        for place, result in zip(graph.results, results, strict=False):
            if place in self._places.next:
                carry[self._places.next[place]] = result.contiguous()
            elif ys:
                ys[place][self._span.index_of(t)] = result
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
        kept = [
            tensor
            for checkpoint in checkpoints or ()
            for tensor in checkpoint.carry.values()
            if tensor is not None
        ]
        self._report(graphs, "scan", kept)
        found |= {places.next[place]: tensor for place, tensor in carry.items()}
        outputs = len(self._step.outputs) << list(map(type, places.nest[: places.turn])).count(Tangent)
        constant = [i for i, place in enumerate(places.results[:outputs]) if place not in places.tracked]
        return Outcome(self._given_out(found, False), places.unbatched_results(), constant)

    def backward(self, checkpoints: list[Checkpoint]) -> Outcome:
        """It uses up the checkpoints as it goes, and lays down more."""
        places, span = self._places, self._span
        flowing, of_ys = self._taken_in(place for place in self._given if not places.is_operand(place))
        graphs = self._plan.backward(self._has_room_for_residuals())
        self._prepare([*graphs, *filter(None, (graph.with_residuals for graph in set(graphs)))])
        self._report(graphs, "vjp(scan)")
        checkpoints[:], end = checkpoints or [self._checkpoint(0, self._init)], None
        totals, of_xs, scanned = _Totals(), {}, self._xs | of_ys
        for place in {place for graph in set(graphs) for place in graph.results if places.is_scanned(place)}:
            totals.found[place], of_xs[place] = self._stacked(place, is_backward=True)
            totals.found[place].zero_()
        for t in reversed(range(span.length)):
            graph, (carry, residuals) = graphs[t], self._restore(t, checkpoints, graphs)
            if graph.with_residuals is not None and not residuals:
                residuals = self._take(graph.with_residuals, carry, t, {})[1]
            elif graph.executable is None and end is None and self._step.graph.draws:
                self._take(self._plan.forward[t], carry, t, {})  # or the generators would stop short
            inputs, flowing = self._inputs(graph, carry | flowing, scanned, t), {}
            gradients = dict(zip(graph.results, graph.run(*inputs, *residuals) if inputs else (), strict=True))
            del carry, residuals, inputs
            for place in graph.results:
                if place in self._places.next:
                    flowing[self._places.next[place]] = packed(gradients.pop(place))
                elif place in of_xs:
                    of_xs[place][span.index_of(t)] = gradients.pop(place)
                else:
                    totals.add(place, gradients.pop(place))
            end = end or self._checkpoint(span.length, {})
            span.progress.backward(span.start + t)
        if end is not None and end.random is not None:
            end.random.rewind()
        found = totals.rounded() | {self._places.next[place]: cotangent for place, cotangent in flowing.items()}
        return Outcome(self._given_out(found, is_backward=True))

    def _has_room_for_residuals(self) -> bool:
        """Two more graphs must be captured, so a good part of a long loop must gain by them."""
        length, checkpoints = self._span.length, self._span.checkpoints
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

    def _report(self, graphs: Sequence[StepGraph], name: str, kept: Sequence[Tensor] = ()) -> None:
        """Each graph once, and the checkpoints with the first."""
        if (observer := innermost_mode(GraphObserver)) is not None:
            for executable in filter(None, (graph.executable for graph in dict.fromkeys(graphs))):
                observer.graph_ran(GraphRun(name, executable.graph, (), name != "scan", kept))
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


def _at_offset_zero(tensor: Tensor) -> Tensor:
    return (
        tensor.clone(memory_format=torch.contiguous_format) if tensor.storage_offset() else tensor.contiguous()
    )
