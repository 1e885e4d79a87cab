"""The two passes of a rolled loop, which call the graphs of its step and nothing else.

The backward sweep follows the schedule that `_plan/binomial.py` explains.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ftcheck._control.rolled.memory import working_memory
from ftcheck._control.rolled.places import Places
from ftcheck._control.rolled.plan import NoSweep, Plan, StepGraph, has_room_for_residuals
from ftcheck._control.span import Span
from ftcheck._control.stores.folder import FolderStore, Naming
from ftcheck._control.stores.memory import Checkpoint, HostStore, Store
from ftcheck._graph.observer import GraphObserver, GraphRun
from ftcheck._guard.signature import is_plain
from ftcheck._jit.step import CapturedStep
from ftcheck._plan.binomial import first_segment
from ftcheck._program.meta import meta_of, packed
from ftcheck._program.nests import Nest, Tangent
from ftcheck._program.program import Outcome, Results
from ftcheck._rules.forms.precision import wide
from ftcheck._torch.dispatch import innermost_mode

ByPlace = dict[int, Tensor]

_LONGEST_RECORDED = 256  # steps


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

    def __init__(
        self, step: CapturedStep, span: Span, nest: Nest, inputs: Sequence[Tensor], part: float
    ) -> None:
        self._step, self._span, self._places = step, span, (places := Places(step, nest))
        self._observer = innermost_mode(GraphObserver)
        given = [*inputs[: len(step.operands)], *map(packed, inputs[len(step.operands) :])]
        if not all(map(is_plain, given)):
            raise NoSweep("a tangent or a cotangent is no plain tensor")
        self._given = {place: tensor.detach() for place, tensor in zip(places.inputs, given, strict=True)}
        self._shared = {place: tensor for place, tensor in self._given.items() if places.is_shared(place)}
        self._plan = Plan(places, span, {place: meta_of(x) for place, x in self._shared.items()}, part)
        self._init, self._xs = self._taken_in(filter(places.is_operand, self._given))
        self._callers: dict[StepGraph, _StepCaller] = {}
        self._prepare(self._plan.forward, self._xs)

    @property
    def key(self) -> Hashable:
        """Equal for two sweeps of one call that can use each other's checkpoints."""
        return tuple(
            (place, tensor.shape) for place, tensor in self._given.items() if self._places.is_operand(place)
        )

    @property
    def is_long(self) -> bool:
        """Too long for `explain` to record. It has recorded a `while_loop` by the time it knows its length."""
        has_a_loop = not all(callee.can_run_twice for callee in self._step.graph.callees)
        return (has_a_loop or self._span.length > _LONGEST_RECORDED) and not self._step.has_a_predicate

    @property
    def device(self) -> torch.device:
        return max(self._step.operands, key=lambda meta: meta.nbytes).device

    def working_memory(self, has_checkpoints: bool) -> int:
        return working_memory(self._places, self._plan, self._span, has_checkpoints)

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

    def new_store(self) -> Store:
        if (offload := self._span.offload) is None:
            return Store()
        return (
            HostStore()
            if offload.folder is None
            else FolderStore.within(offload.folder.expanduser(), self._naming())
        )

    def _naming(self) -> Naming:
        places = self._places
        devices = {place: places.meta_of(place, ()).device for place in range(places.count)}
        return Naming({place: places.name_of(place) for place in devices}, devices, self._step.new_draws().now)

    def forward(self, store: Store | None) -> Outcome:
        """It lays down the first checkpoints of the backward pass, if it is given a store for them."""
        places, span, graphs = self._places, self._span, self._plan.forward
        found, ys = {}, {}
        for place in {place for graph in set(graphs) for place in graph.results if places.is_scanned(place)}:
            found[place], ys[place] = self._stacked(place, is_backward=False)
            if not all(place in graph.results for graph in set(graphs)):
                found[place].zero_()
        starts = {part.start - span.start for part in span.split()} if store is not None else set()
        shown = [ys[place] for place in sorted(ys) if place in places.outputs] if span.callback else ()
        first, carry = self._start_forward(store, ys)
        for t in range(span.length):
            if t >= first:
                if t in starts and store is not None and len(store) <= span.checkpoints:
                    self._lay_down(store, t, carry, ys)
                carry, _ = self._take(graphs[t], carry, t, ys)
            span.report(t, shown and [y[span.index_of(t)] for y in shown])
        self._end_forward(store, carry, ys)
        return self._outcome(found, carry, store)

    def until_it_stops(self, store: Store | None) -> tuple[Outcome, int]:
        """As `forward`, for a `while_loop`. It returns the number of steps too.

        The checkpoints are evenly spaced. Every other one goes whenever they would leave the backward pass too
        little room to hold the carries between two of them.
        """
        limit, room = self._span.limit, self._span.checkpoints
        assert limit is not None
        graph, carry, t, spacing = self._plan.forward[0], self._init, 0, 1
        while (goes_on := carry[0]).any():
            limit.check(t, goes_on)
            if store is not None and t % spacing == 0:
                store.push(self._checkpoint(t, carry))
                if len(store) > max(room - spacing, room // 2, 1):
                    store.drop_every_other()
                    spacing *= 2
            (carry, _), graph, t = self._take(graph, carry, t, {}), self._plan.after(graph), t + 1
        return self._outcome({}, carry, store), t

    def _outcome(self, found: ByPlace, carry: ByPlace, store: Store | None) -> Outcome:
        """Of a forward pass that has found these ys."""
        places = self._places
        self._report(self._plan.forward, is_backward=False, kept=store.tensors() if store else ())
        found |= {places.next[place]: tensor for place, tensor in carry.items()}
        outputs = len(self._step.outputs) << list(map(type, places.nest[: places.turn])).count(Tangent)
        constant = [i for i, place in enumerate(places.results[:outputs]) if place not in places.tracked]
        return Outcome(self._given_out(found, False), places.unbatched_results(), constant)

    def backward(self, store: Store) -> Outcome:
        """It uses up the checkpoints as it goes, and lays down more."""
        places, span = self._places, self._span
        flowing, of_ys = self._taken_in(place for place in self._given if not places.is_operand(place))
        graphs = self._plan.backward(has_room_for_residuals(self._step, span))
        self._prepare(
            [*graphs, *filter(None, (graph.with_residuals for graph in set(graphs)))], self._xs | of_ys
        )
        self._report(graphs, is_backward=True)
        if not store:
            store.push(self._checkpoint(0, self._init))
        totals, of_xs = Totals(), {}
        for place in {place for graph in set(graphs) for place in graph.results if places.is_scanned(place)}:
            totals.found[place], of_xs[place] = self._stacked(place, is_backward=True)
            totals.found[place].zero_()
        left, flowing, end = self._start_backward(store, graphs, flowing, totals)
        for t in reversed(range(left)):
            graph, (carry, residuals) = graphs[t], self._restore(t, store, graphs)
            store.read_ahead()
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
            self._after_backward(store, t, flowing, totals, end)
        if end is not None and end.random is not None:
            end.random.rewind()
        found = totals.rounded() | {self._places.next[place]: cotangent for place, cotangent in flowing.items()}
        return Outcome(self._given_out(found, is_backward=True))

    # These five are where a run that can be resumed reads and writes its files.

    def _start_forward(self, store: Store | None, ys: ByPlace) -> tuple[int, ByPlace]:
        """The first step to take, and its carry."""
        return 0, self._init

    def _lay_down(self, store: Store, t: int, carry: ByPlace, ys: ByPlace) -> None:
        store.push(self._checkpoint(t, carry))

    def _end_forward(self, store: Store | None, carry: ByPlace, ys: ByPlace) -> None: ...

    def _start_backward(
        self, store: Store, graphs: Sequence[StepGraph], flowing: ByPlace, totals: "Totals"
    ) -> tuple[int, ByPlace, Checkpoint | None]:
        """How many steps are left, the cotangents after them, and the generators after the last of all."""
        return self._span.length, flowing, None

    def _after_backward(
        self, store: Store, t: int, flowing: ByPlace, totals: "Totals", end: Checkpoint
    ) -> None:
        self._span.progress.backward(self._span.start + t)

    def _carry_at(self, checkpoint: Checkpoint) -> ByPlace:
        """It rewinds the generators too."""
        if checkpoint.random is not None:
            checkpoint.random.rewind()
        return {place: self._init[place] if x is None else x for place, x in checkpoint.carry.items()}

    def _restore(self, t: int, store: Store, backward: Sequence[StepGraph]) -> tuple[ByPlace, Sequence[Tensor]]:
        """The carry and any residuals of the last step that is left, with the generators as they were then."""
        start, carry, residuals = (top := store.top()).t, self._carry_at(top), top.residuals
        del top
        if start == t:
            store.drop()
            return carry, residuals
        while True:
            free, keeping = max(self._span.checkpoints + 1 - len(store), 1), backward[start].with_residuals
            if keeping is not None and (t - start) * self._carries_kept_by(keeping) <= free:
                (carry, residuals), length, top = self._take(keeping, carry, start, {}), 1, store.top()
                store.drop()
                store.push(top._replace(residuals=residuals))
            else:
                for at in range(start, start + (length := first_segment(t + 1 - start, free))):
                    carry, _ = self._take(self._plan.forward[at], carry, at, {})
            if (start := start + length) == t:
                return carry, ()
            store.push(self._checkpoint(start, carry))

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
        if (observer := self._observer) is not None:
            name = "while_loop" if self._step.has_a_predicate else "scan"
            for executable in filter(None, (graph.executable for graph in dict.fromkeys(graphs))):
                observer.graph_ran(
                    GraphRun(f"vjp({name})" if is_backward else name, executable.graph, (), is_backward, kept)
                )
                kept = ()


class Totals:
    """The gradients of the xs and the shared tensors. Those in half precision are added up in float32."""

    def __init__(self) -> None:
        self.found: ByPlace = {}
        self.dtypes: dict[int, torch.dtype] = {}

    def add(self, place: int, gradient: Tensor) -> None:
        if place in self.found:
            self.found[place].add_(gradient)
        else:
            self.found[place], self.dtypes[place] = wide(gradient.clone()), gradient.dtype

    def resume(self, place: int, total: Tensor, dtype: torch.dtype) -> None:
        if place in self.found:
            self.found[place].copy_(total)
        else:
            self.found[place], self.dtypes[place] = total, dtype

    def rounded(self) -> ByPlace:
        return {place: total.to(self.dtypes.get(place, total.dtype)) for place, total in self.found.items()}
