"""Which graph each step of a sweep runs. All are traced beforehand, so that a sweep cannot fail halfway."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

from ftcheck._control.rolled import flow
from ftcheck._control.rolled.places import Places, StepNest
from ftcheck._control.span import Span
from ftcheck._graph.executable import Executable
from ftcheck._graph.lowering import Lowered
from ftcheck._graph.passes import nodes
from ftcheck._graph.passes.kernels import is_tiny
from ftcheck._jit.binding import Traced
from ftcheck._jit.step import CapturedStep
from ftcheck._plan.binomial import longest
from ftcheck._program.draws import draws_differ
from ftcheck._program.meta import Meta
from ftcheck._program.nests import Batched, Transposed
from ftcheck._torch import ops

_LONG = 64  # steps


class NoSweep(Exception):
    """No sweep can serve this derivative of the loop, so a row must. The message says why."""


@dataclass(eq=False)
class StepGraph:
    """The graph for one pattern of empty places. A backward pass that has nothing to do has none."""

    executable: Executable | None
    inputs: Sequence[int] = ()
    results: Sequence[int] = ()  # without those that are missing
    hands_on: frozenset[int] = frozenset()  # the places that it fills for the next step of its sweep
    with_residuals: "StepGraph | None" = None  # the forward step, if this backward one starts from residuals
    uses: int = 0

    @cached_property
    def run(self) -> Lowered:
        """One use is not worth a compilation."""
        assert self.executable is not None
        is_worth_it = self.uses > 1 or self.executable.options.budget is not None
        return self.executable.compiled if is_worth_it else self.executable.op_by_op


class Plan:
    """`forward` has a graph for each step, within `part` of the step's budget. `given` describes the inputs.

    For a loop whose length is not known yet, it has each graph once, and `after` says which comes next.
    """

    def __init__(self, places: Places, span: Span, given: dict[int, Meta], part: float) -> None:
        self._places, self._part, length = places, part, None if span.limit else span.length
        self._shared = {place: meta for place, meta in given.items() if places.is_shared(place)}
        # All runs of a `while_loop` must agree on what has a batch or a gradient, whatever their length.
        self._horizon = math.inf if length is None or places.step.has_a_predicate else length
        self._first = frozenset(filter(places.is_operand, places.inputs))
        self._always = frozenset(place for place in self._first if not places.is_carried(place))
        self._steps_to_batch = 0  # how many it takes until no carry gains a batch
        if places.nest and places.turn == 0 and flow.is_known(places.step, places.nest[0].mask):
            outputs = flow.tracked_outputs(places.step, places.nest[0].mask)  # this spares traces
            places.grow(places.tracked, (len(places.step.operands) + i for i in outputs))
        if places.step.has_a_predicate:  # it may take no step at all
            places.grow(places.tracked, places.handed_on(places.tracked))
        while self._grows():
            pass
        self._given = dict[frozenset[int], StepGraph]()  # by the places that it is given
        if length is None:
            self.forward = self._each_once()
        else:
            self.forward = self._follow(self._first, [frozenset()] * length, self._forward_graph)

    def _each_once(self) -> list[StepGraph]:
        present = self._first
        while present not in self._given:
            present = self._given.setdefault(present, self._forward_graph(present)).hands_on
        graph = self._given[present]
        while not graph.uses:  # these come round again
            graph.uses, graph = 2, self.after(graph)
        return list(self._given.values())

    def after(self, graph: StepGraph) -> StepGraph:
        return self._given[graph.hands_on]

    def _grows(self) -> bool:
        """Whether some step gives a carry a batch or a gradient that it was not yet known to have."""
        places, present, seen = self._places, self._first, set[frozenset[int]]()
        while present not in seen and len(seen) < self._horizon:
            seen.add(present)
            step_nest, traced = self._traced(present, forces=False)
            results = set(compress(step_nest.results, traced.graph.results))
            mapped = dict(_mapped(step_nest, traced))
            self._check_batches(mapped, present, results)
            grown = [places.grow(places.mapped[at], outputs) for at, outputs in mapped.items()]
            for _, outputs in (stage for stage in step_nest.stages if stage[0] == places.turn):
                tracked = (
                    place for i, place in enumerate(outputs) if place in results and i not in traced.constant
                )
                grown.append(places.grow(places.tracked, tracked))
            if any(grown):
                return True
            present = self._operands_after(results)
        return False

    def _check_batches(self, mapped: dict[int, set[int]], present: frozenset[int], results: set[int]) -> None:
        """A sweep gives a carry its batch from the first step on, which must not show.

        It would in a result that has no batch, and in a custom backward, which need not be linear: to clip each
        example's cotangent is not to clip their sum.
        """
        places, has_gained = self._places, False
        for at, outputs in mapped.items():
            before, after = places.mapped[at], places.handed_on(outputs)
            if (before & places.handed_on(results)) - after:
                raise NoSweep("a carry loses its batch")
            has_gained |= bool((after - before) & present)
        self._steps_to_batch += has_gained
        if has_gained and (places.step.captured.has_custom_backward or self._steps_to_batch >= self._horizon):
            raise NoSweep("a carry gains its batch too late")

    def _operands_after(self, outputs: Iterable[int]) -> frozenset[int]:
        return self._always | self._places.handed_on(outputs)

    def _metas(self, step_nest: StepNest) -> list[Meta]:
        places = self._places
        return [
            self._shared.get(place)
            or places.meta_of(place, places.vmaps_in_a_step(place, not places.is_operand(place)))
            for place in step_nest.inputs
        ]

    def _traced(self, present: frozenset[int], forces: bool) -> tuple[StepNest, Traced]:
        step_nest = self._places.of_a_step(present, is_backward=False, forces=forces)
        assert step_nest is not None
        return step_nest, self._trace(step_nest)

    def _trace(self, step_nest: StepNest) -> Traced:
        if (traced := self._places.step.traced(step_nest.nest, self._metas(step_nest))) is None:
            raise NoSweep("a derivative of the step cannot be captured")
        return traced

    def _forward_graph(self, present: frozenset[int]) -> StepGraph:
        step_nest, traced = self._traced(present, forces=False)
        results = list(compress(step_nest.results, traced.graph.results))
        mapped = dict(_mapped(step_nest, traced))
        if any(
            wanted.intersection(results) - mapped.get(at, set()) for at, wanted in self._places.mapped.items()
        ):
            step_nest, traced = self._traced(present, forces=True)
        return StepGraph(
            traced.executable.aiming_at(self._part), step_nest.inputs, results, self._operands_after(results)
        )

    def _follow(
        self,
        present: frozenset[int],
        others: Iterable[frozenset[int]],
        make: Callable[[frozenset[int]], StepGraph],
    ) -> list[StepGraph]:
        """Each step is given what the last one hands on, and the next of `others`."""
        found, graphs = dict[tuple[frozenset[int], frozenset[int]], StepGraph](), []
        for other in others:
            graph = found.get((present, other)) or found.setdefault((present, other), make(present | other))
            graphs.append(graph)
            present, graph.uses = graph.hands_on, graph.uses + 1
        return graphs

    def backward(self, keeps_residuals: bool) -> list[StepGraph]:
        """The graph of each step's backward pass, from the first step to the last."""
        places = self._places
        cotangents = frozenset(place for place in places.inputs if not places.is_operand(place))
        of_ys = frozenset(filter(places.is_scanned, cotangents))

        def make(present: frozenset[int]) -> StepGraph:
            if (step_nest := places.of_a_step(present, is_backward=True, forces=True)) is None:
                return StepGraph(None, hands_on=of_ys)
            traced = self._trace(step_nest)
            step_nests[graph := self._backward_graph(step_nest, traced, of_ys)] = step_nest
            return graph

        step_nests: dict[StepGraph, StepNest] = {}
        operands = [self._first, *(graph.hands_on for graph in self.forward)][:-1]
        graphs = self._follow(cotangents, reversed(operands), make)[::-1]
        for forward, backward in dict.fromkeys(zip(self.forward, graphs, strict=True)):
            if (
                backward.executable
                and forward.executable
                and backward.executable.draws != forward.executable.draws
            ):
                raise draws_differ()
        usual = max(step_nests, key=lambda graph: graph.uses, default=None)
        if keeps_residuals and usual is not None and places.turn == len(places.nest) - 1:
            split = self._split(usual, step_nests[usual], self.forward[graphs.index(usual)])
            graphs = [split if graph is usual else graph for graph in graphs]
        return graphs

    def _backward_graph(self, step_nest: StepNest, traced: Traced, of_ys: frozenset[int]) -> StepGraph:
        results = list(compress(step_nest.results, traced.graph.results))
        hands_on = of_ys | self._places.handed_on(results)
        return StepGraph(traced.executable.aiming_at(self._part), step_nest.inputs, results, hands_on)

    def _split(self, whole: StepGraph, step_nest: StepNest, forward: StepGraph) -> StepGraph:
        """The backward pass from residuals, or else `whole`."""
        *inner, backward = step_nest.nest
        assert type(backward) is Transposed
        counts = len(backward.mask), len(backward.used)
        early = self._places.step.halves(
            (*inner, backward._replace(joint=True)), self._metas(step_nest), counts
        )
        if early is None or early.backward is None or len(early.graph.results) == counts[1]:
            return whole
        keeping = replace(forward, executable=early.executable.aiming_at(self._part), uses=whole.uses)
        return replace(
            whole, executable=early.backward.executable.aiming_at(self._part), with_residuals=keeping
        )


def _mapped(step_nest: StepNest, traced: Traced) -> Iterator[tuple[int, set[int]]]:
    """The position of each vmap, and the results that it has turned out to map."""
    vmaps = compress(step_nest.stages, (type(transform) is Batched for transform in step_nest.nest))
    for (at, results), unbatched in zip(vmaps, traced.unbatched, strict=True):
        yield at, {place for i, place in enumerate(results) if i not in unbatched}


def carry_bytes(step: CapturedStep) -> int:
    return max(1, sum(meta.nbytes for meta in step.outputs[: step.carried]))


def has_room_for_residuals(step: CapturedStep, span: Span) -> bool:
    """Two more graphs must be captured, so a good part of a long loop must gain by them."""
    # Which graphs a loop runs must not depend on the data of a `while_loop`, or on the sizes of one rank.
    if step.has_a_predicate or span.offload or step.graph.groups:
        return False
    # These are the carries beyond those that it takes to repeat each step once.
    spare = longest(span.checkpoints, 2) - span.length
    return (
        span.length > max(_LONG, 2 * span.checkpoints) and 0 < _residual_share(step) * span.length / 4 <= spare
    )


def _residual_share(step: CapturedStep) -> float:
    """About how many carries' worth of memory it takes to spare a step's backward pass its costly ops."""
    costly = (node for node in step.graph.nodes if (op := nodes.op_of(node)) and ops.is_matmul(op))
    if step.captured.options.backend == "inductor":  # to repeat those is as quick as to hand their results on
        costly = (node for node in costly if not is_tiny(node))
    return sum(storage.nbytes() for storage in map(nodes.storage_of, costly) if storage) / carry_bytes(step)
