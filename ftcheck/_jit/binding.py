"""A capture as one caller uses it: calling its function again, and caching the graphs of its derivatives."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ftcheck._guard.failures import Warnings
from ftcheck._guard.guard import Guard
from ftcheck._guard.signature import Meta
from ftcheck._guard.watch import traced_by
from ftcheck._jit.arguments import Arguments
from ftcheck._jit.capture.first import Captured
from ftcheck._jit.capture.trace import Trace
from ftcheck._jit.graph import LOCK, Graph, graph_of
from ftcheck._jit.nests import (
    Forward,
    Function,
    Notes,
    Transform,
    Transposed,
    derived,
    is_plain_nest,
    name_of,
    repeats_under_a_new_vmap,
)
from ftcheck._jit.randomness import Draws, draws_differ
from ftcheck._jit.watch import CaptureWatch, current_watch
from ftcheck._program.program import Results
from ftcheck._torch.compilers import tracing
from ftcheck._transforms.remat import InRegion
from ftcheck._util.interrupts import clean_interrupts
from ftcheck.errors import RematError
from ftcheck.policies import save_nothing

_NOTHING = torch.empty(0, device="meta")


@dataclass(eq=False)
class Derivative:
    """One nest of transforms over a captured function, in the tree of all that have been met."""

    nest: tuple[Transform, ...] = ()
    children: dict[tuple[type, Transform], "Derivative"] = field(default_factory=dict)
    traced: dict[Hashable, "Traced | None"] = field(default_factory=dict)  # by the layout of the inputs
    last_backward: dict[Forward, Transposed] = field(default_factory=dict)  # the best guess at the next one

    def then(self, *nest: Transform) -> "Derivative":
        return reduce(Derivative._child, nest, self)

    def _child(self, transform: Transform) -> "Derivative":
        key = type(transform), transform
        return self.children.get(key) or self.children.setdefault(key, Derivative((*self.nest, transform)))

    @cached_property
    def kinds(self) -> frozenset[type]:
        return frozenset(map(type, self.nest))


class Traced(NamedTuple):
    """The graph of one derivative."""

    graph: Graph
    unbatched: Sequence[frozenset[int]] = ()
    guard: Guard | None = None  # on what only the backward pass reads, if there is any such state
    constant: Sequence[int] = ()  # the results that its first forward pass did not track
    backward: "tuple[Derivative, Traced] | None" = None  # if `graph` returns residuals, what starts from them

    def is_current(self) -> bool:
        if self.guard is not None and (watch := current_watch()) is not None:
            watch.absorb(self.guard.reads)
        return self.guard is None or self.guard.holds(())


@dataclass(eq=False)
class Binding:
    """A capture, with the objects of one caller. Blocks that are alike have a binding each, to one capture."""

    captured: Captured
    root: Derivative
    guard: Guard
    arguments: Arguments
    region: InRegion | None
    name: str
    warnings: Warnings
    _own: dict[Hashable, Traced] = field(default_factory=dict)  # those with a guard, which is on its objects

    def check_answers(self) -> None:
        """Before the function is called again. A guard can put back all other state, but not this."""
        with self.captured.settings.restored():
            changed = self.guard.new_answer()
        if changed is not None:
            raise RematError(
                f"jit: `{changed}` has changed since {self.name} was called, and its derivative must call it "
                "again. Change that after the backward pass, or pass the value in as an argument."
            )

    def cached(
        self, derivative: Derivative, key: Hashable, inputs: Sequence[Tensor], make: Callable[[], Traced | None]
    ) -> Traced | None:
        """What `make` gives for inputs of this layout. None, for a failure, is remembered too."""
        key = key, *[(each.shape, each.stride(), each.dtype, each.device) for each in inputs]
        while (derivative, key) in self._own or key in derivative.traced:
            traced = self._own.get((derivative, key)) or derivative.traced[key]
            if traced is not None and not traced.is_current():
                break
            if traced is None or traced.graph.fits(inputs):
                return traced
            key = key, *[inputs[i].storage_offset() for i in traced.graph.offsets]
        self.check_answers()
        with clean_interrupts(), LOCK, traced_by(None):
            traced = make()
        self._own.pop((derivative, key), None)
        if traced is not None and traced.guard is not None and traced.is_current():
            self._own[derivative, key] = traced
        else:
            derivative.traced[key] = traced
        return traced


class Call:
    """What the derivatives of one call must see again: its state, its untouched tensors, its random numbers."""

    def __init__(self, binding: Binding, tensors: Sequence[Tensor]) -> None:
        self.binding, self.captured = binding, binding.captured
        pairs = zip(tensors, self.captured.input_of, strict=True)
        self._untouched = [each if i is None else None for each, i in pairs]
        self.backward: tuple[Derivative, Traced] | None = None  # what its residuals are for
        self.is_plain: bool | None = None  # whether its first run was outside torch.func
        self._roots = binding.guard.roots
        hidden = tensors[binding.arguments.count :] if self.captured.has_custom_backward else ()
        self._hidden = list(map(weakref.ref, hidden))

    @property
    def keeps_residuals(self) -> bool:
        """Whether its backward pass may start from more than the inputs."""
        region, budget = self.binding.region, self.captured.graph.options.budget
        return budget is None and (region is None or region.policy != save_nothing)

    def has_moved_on(self) -> bool:
        """Whether the user's code in a backward pass could now read other state than that of the call."""
        guard = self.binding.guard
        if not self.captured.has_custom_backward:
            return False
        return not guard.holds(self._roots) or any(
            then() is not now and not is_a_modules  # or nothing under functional_call could be captured
            for then, now, is_a_modules in zip(self._hidden, guard.tensors(), guard.in_modules, strict=True)
        )

    @cached_property
    def draws(self) -> Draws:
        return Draws(self.captured.graph.devices, self.binding.guard.generators)

    def _function(self, nest: Sequence[Transform], notes: Notes, exits: ExitStack, is_live: bool) -> Function:
        """Until `exits` closes, a backward pass finds the state of the call, or if `is_live` that of now."""
        binding, captured = self.binding, self.captured
        roots, count = self._roots, binding.arguments.count
        # Any other derivative starts from the inputs alone, where the region would only repeat more work.
        region = (
            binding.region
            if any(type(transform) is Transposed and transform.joint for transform in nest)
            else None
        )

        def fn(inputs: Sequence[Tensor]) -> Results:
            inputs = [each.clone() if i in captured.written else each for i, each in enumerate(inputs)]
            for i in captured.parameters:
                tracing.pose_as_parameter(inputs[i])
            pairs: Any = zip(self._untouched, captured.input_of, strict=True)
            tensors: list[Any] = [each if i is None else inputs[i] for each, i in pairs]
            exits.enter_context(binding.guard.reinstated(tensors[count:]))
            args, kwargs = binding.arguments.rebuild(tensors[:count], roots)
            with captured.settings.restored():
                output = region(roots[0], args, kwargs) if region else roots[0](*args, **kwargs)
            if is_live and captured.has_custom_backward:
                exits.close()
                pairs = zip(self._hidden, tensors[count:], strict=True)
                exits.enter_context(binding.guard.with_stand_ins({id(real()): new for real, new in pairs}))
            return captured.results_of(output, inputs)

        return derived(fn, nest, notes)

    def trace(
        self,
        nest: Sequence[Transform],
        metas: Sequence[Meta],
        split: Callable[[fx.Graph], Sequence[fx.Graph]] = lambda graph: [graph],
    ) -> list[Traced]:
        """One for each graph that `split` makes of the whole."""
        guard, trace = self.binding.guard, Trace(each.device for each in metas)
        notes, reads = Notes(end_forward=trace.end_forward), self.captured.reads.copy()
        options = self.captured.graph.options._replace(allows_logs=True)
        trace.calls.earlier_answers = self.captured.answers

        def body() -> Results:
            inputs = [trace.new_input(each) for each in metas]
            watch = CaptureWatch(reads, lambda tensor: tensor, trace.generators.add, options)
            with watch.following(guard.roots), ExitStack() as exits:
                return self._function(nest, notes, exits, False)(inputs)

        with guard.reinstated([_NOTHING] * len(guard.sources)):
            trace.run(body)
            more = Guard(reads, guard.roots, beyond=guard)
        graphs = (
            graph_of(trace.module, each, options, name_of(nest, self.binding.name))
            for each in split(trace.graph(trace.inputs))
        )
        return [
            Traced(graph, notes.unbatched, None if more.is_empty else more, notes.constant or ())
            for graph in graphs
        ]

    def run_as_python(self, nest: Sequence[Transform], inputs: Sequence[Tensor], notes: Notes) -> Results:
        graph = self.captured.graph
        if graph.draws_by_level and self.is_plain != is_plain_nest(nest):
            raise draws_differ()
        if graph.has_fused_dropout and repeats_under_a_new_vmap(nest):
            raise draws_differ()
        self.binding.check_answers()
        with (
            clean_interrupts(),
            self.draws.around(None) if self.captured.graph.draws else nullcontext(),
            LOCK,
            tracing.outside_everything(),
            ExitStack() as exits,
        ):
            leaves = [each.detach().requires_grad_(each.requires_grad) for each in inputs]
            results = self._function(nest, notes, exits, True)(leaves)
            return [None if each is None else each.detach() for each in results]
