"""One call of a captured function as a program. Each derivative is traced when it is first run."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ftcheck._jit import steps
from ftcheck._jit.capture import Capture
from ftcheck._jit.captured import Arguments, Captured
from ftcheck._jit.failures import RunAsIs
from ftcheck._jit.graph import LOCK, Graph, graph_of
from ftcheck._jit.observer import GraphObserver, GraphRun
from ftcheck._jit.passes import nodes
from ftcheck._jit.passes.partition import partition
from ftcheck._jit.randomness import Draws
from ftcheck._jit.signature import Meta, is_plain, meta_of
from ftcheck._jit.state.guard import Guard
from ftcheck._jit.state.walk import Reads
from ftcheck._jit.state.watch import Watch, current_watch
from ftcheck._jit.steps import Batched, Forward, Notes, Step, Tangent, Transposed
from ftcheck._program.program import Batch, Mask, Program, Results, Reverse
from ftcheck._torch import tracing
from ftcheck._torch.dispatch import innermost_mode, is_tracing, without_transforms
from ftcheck._torch.functorch import current_level
from ftcheck._torch.tensors import is_zero_tensor
from ftcheck._transforms.remat import InRegion
from ftcheck._util.state import Precision
from ftcheck.policies import save_nothing

_NOTHING = torch.empty(0, device="meta")


class Traced(NamedTuple):
    """The graph of one derivative."""

    graph: Graph
    unbatched: list[frozenset[int]]
    reads: Reads | None = None  # with `guard`: what only the backward pass reads, if anything
    guard: Guard | None = None

    def holds(self) -> bool:
        if self.reads is not None and (watch := current_watch()) is not None:
            watch.absorb(self.reads)
        return self.guard is None or self.guard.holds(())


class Split(NamedTuple):
    """A forward pass that keeps residuals, and the backward pass that starts from them."""

    forward: Traced
    backward: Traced
    serves: "Derivative"


@dataclass(eq=False)
class Derivative:
    """One nest of transforms over a captured function. It holds what has been traced for it, by layout."""

    steps: tuple[Step, ...] = ()
    children: dict[Hashable, "Derivative"] = field(default_factory=dict)
    traced: dict[Hashable, Any] = field(default_factory=dict)
    last_backward: dict[Mask, Transposed] = field(default_factory=dict)  # the best guess at the next one

    def then(self, step: Step) -> "Derivative":
        key = type(step), step
        return self.children.get(key) or self.children.setdefault(key, Derivative((*self.steps, step)))


@dataclass(eq=False)
class Binding:
    """A capture, with the objects of one caller. Identical blocks have one binding each, to the same capture."""

    captured: Captured
    root: Derivative
    guard: Guard
    arguments: Arguments
    region: InRegion | None
    name: str
    warn: Callable[[BaseException], None]
    private: dict[Hashable, Any] = field(default_factory=dict)  # traces that read more than the guard covers


class Call:
    """What the derivatives of one call must see again: its state, its untouched tensors, its random numbers."""

    def __init__(self, binding: Binding, tensors: Sequence[Tensor]) -> None:
        self.binding, self.captured = binding, binding.captured
        self.untouched = [
            each if i is None else None for each, i in zip(tensors, self.captured.input_at, strict=True)
        ]
        self.split: Split | None = None

    @cached_property
    def draws(self) -> Draws:
        return Draws(self.captured.devices, self.binding.guard.generators)

    def function(self, derivative: Sequence[Step], notes: Notes, exits: ExitStack) -> steps.Function:
        """The state of the call stays in place until `exits` closes, since a backward pass may read it."""
        binding, captured = self.binding, self.captured
        roots, count = binding.guard.roots, len(binding.arguments.flat.indices)
        # Every other derivative starts from the inputs alone, where a region would only repeat work.
        is_joint = any(type(step) is Transposed and step.joint for step in derivative)
        region = binding.region if is_joint else None

        def fn(inputs: Sequence[Tensor]) -> Results:
            inputs = [each.clone() if i in captured.written else each for i, each in enumerate(inputs)]
            for i in captured.parameters:
                tracing.pose_as_parameter(inputs[i])
            pairs = zip(self.untouched, captured.input_at, strict=True)
            tensors: list[Any] = [each if i is None else inputs[i] for each, i in pairs]
            exits.enter_context(binding.guard.reinstated(tensors[count:]))
            args, kwargs = binding.arguments.rebuild(tensors[:count], roots)
            with captured.settings.restored():
                output = region(roots[0], args, kwargs) if region else roots[0](*args, **kwargs)
            return captured.results_of(output, inputs)

        return steps.derived(fn, derivative, notes)

    def trace(
        self, derivative: Sequence[Step], metas: Sequence[Meta]
    ) -> tuple[fx.GraphModule, fx.Graph, Traced]:
        """The last has no graph yet."""
        guard, capture = self.binding.guard, Capture(each.device for each in metas)
        notes, reads = Notes(end_forward=capture.end_forward), self.captured.reads.copy()

        def body() -> Results:
            inputs = [capture.new_input(each) for each in metas]
            watch = Watch(reads, lambda tensor: tensor, capture.generators.add)
            with watch.following(guard.roots), ExitStack() as exits:
                return self.function(derivative, notes, exits)(inputs)

        with guard.reinstated([_NOTHING] * len(guard.sources)):
            module = capture.run(body)
            more = Guard(reads, guard.roots, beyond=guard)
        traced = Traced(
            self.captured.graph, notes.unbatched, *((None, None) if more.is_empty else (reads, more))
        )
        return module, capture.finish(module, capture.inputs), traced

    def run_python(self, derivative: Sequence[Step], inputs: Sequence[Tensor], notes: Notes) -> Results:
        leaves = [each.detach().requires_grad_(each.requires_grad) for each in inputs]
        with self.draws.around(None) if self.captured.graph.draws else nullcontext():
            with LOCK, tracing.outside_everything(), ExitStack() as exits:
                results = self.function(derivative, notes, exits)(leaves)
        return [None if each is None else each.detach() for each in results]


@dataclass(eq=False, slots=True)
class Staged(Program):
    """A call under the transforms that have been peeled so far."""

    call: Call
    derivative: Derivative
    notes: list[frozenset[int]] = field(default_factory=list)  # filled by `run`, for the programs on the way
    to_keep: list[Tensor] | None = None  # set while this is a forward pass of first order
    residuals: list[Tensor] | None = None
    exited: int | None = None  # the level of the newest backward pass
    constant: Sequence[int] = ()
    is_saved: bool = False  # some level keeps its inputs

    @property
    def draws(self) -> bool:  # type: ignore[override]
        return bool(self.call.captured.graph.draws)

    def _has(self, *kinds: type) -> bool:
        return any(type(step) in kinds for step in self.derivative.steps)

    def batched(self, batch: Batch) -> Program:
        # A vmap that began after the forward pass, as jacrev's does, must repeat its numbers for each example.
        is_new = self.exited is not None and batch.level >= self.exited
        step = Batched(batch.mask, batch.size, "same" if is_new else batch.randomness)
        return replace(self, derivative=self.derivative.then(step))

    def tangent(self, mask: Mask) -> Program:
        return replace(self, derivative=self.derivative.then(Tangent(mask)), to_keep=None, residuals=None)

    def forward(self, reverse: Reverse, residuals: list[Tensor]) -> Program:
        captured = self.call.captured
        is_known = not self._has(Tangent, Transposed) and all(compress(captured.requires_grad, reverse.mask))
        staged = replace(self, to_keep=None, is_saved=True, constant=captured.constant if is_known else ())
        is_first = not self._has(Forward, Transposed)
        if is_first or self.draws:  # a further level changes no value, unless another kernel draws differently
            staged.derivative = self.derivative.then(Forward(reverse.mask, reverse.level == 0))
        if is_first and not self._has(Tangent):
            staged.to_keep = residuals
        return staged

    def transposed(self, reverse: Reverse, used: Mask, residuals: list[Tensor]) -> Program:
        step = Transposed(reverse.mask, reverse.level == current_level() == 0, used, Precision())
        self.derivative.last_backward[reverse.mask] = step
        return Staged(self.call, self.derivative.then(step), residuals=residuals, exited=reverse.level)

    def constant_results(self) -> Sequence[int]:
        return self.constant

    def aliased_results(self) -> Sequence[int]:
        return () if self._has(Transposed) else self.call.captured.aliased

    def unbatched_results(self) -> frozenset[int]:
        return self.notes[sum(type(step) is Batched for step in self.derivative.steps) - 1]

    def run(self, inputs: Sequence[Tensor]) -> Results:
        call, count = self.call, len(self.call.captured.inputs)
        if len(inputs) > count:  # one layout for tangents and cotangents, so one graph for every layer
            with without_transforms():
                inputs = [*inputs[:count], *map(_packed, inputs[count:])]
        if (split := call.split) and split.serves is self.derivative and self.residuals is not None:
            given, self.residuals[:] = [*inputs, *self.residuals], []
            if (
                split.backward.holds()
                and split.backward.graph.fits(given)
                and all(map(is_plain, given[count:]))
            ):
                return self._run(split.backward, given, is_repeatable=False)
        traced = self._traced(inputs) if all(map(is_plain, inputs)) else None
        if traced is None:
            notes = Notes()
            results = call.run_python(self.derivative.steps, inputs, notes)
            self.notes[:] = notes.unbatched
            return results
        if self.to_keep is None or (split := self._split(traced, inputs)) is None:
            return self._run(traced, inputs)
        length = len(traced.graph.results)
        results = self._run(split.forward, inputs, residuals=len(split.forward.graph.results) - length)
        call.split, self.to_keep[:] = split, results[length:]  # type: ignore[assignment]
        return results[:length]

    def _run(self, traced: Traced, inputs: Sequence[Tensor], residuals: int = 0, is_repeatable: bool = True) -> Results:
        graph, self.notes[:] = traced.graph, traced.unbatched
        repeats_draws = is_repeatable and (graph.draws or self.draws) and not is_tracing()
        with self.call.draws.around(graph.draws) if repeats_draws else nullcontext():
            results = graph(inputs, keep_aliases=bool(self.aliased_results()))
        if (observer := innermost_mode(GraphObserver)) is not None:
            name = steps.name_of(self.derivative.steps, self.call.binding.name)
            kept: Any = inputs if self.is_saved else (), results[len(results) - residuals :]
            observer.graph_ran(GraphRun(name, graph, results, self._has(Transposed), *kept))
        return results

    def _cached(self, key: Hashable, inputs: Sequence[Tensor], make: Callable[[], Any]) -> Any:
        """What `make` gives, which is a `Traced`, a `Split` or None, for inputs of this layout."""
        key = key, *[(each.shape, each.stride(), each.dtype, each.device) for each in inputs]
        shared, private = self.derivative.traced, self.call.binding.private
        while True:
            found = private.get((self.derivative, key), shared.get(key, self))
            traced = found.forward if type(found) is Split else found
            if found is self or (traced is not None and not traced.holds()):
                with LOCK:
                    found = make()
                traced = found.forward if type(found) is Split else found
                is_private = traced is not None and traced.guard is not None and traced.holds()
                (private if is_private else shared)[(self.derivative, key) if is_private else key] = found
                return found
            if traced is None or traced.graph.fits(inputs):
                return found
            key = key, *[inputs[i].storage_offset() for i in traced.graph.offsets]

    def _traced(self, inputs: Sequence[Tensor]) -> Traced | None:
        call, captured = self.call, self.call.captured
        # Under torch.func, dropout lays its mask out in another way.
        changes_nothing = lambda step: type(step) is Forward and (step.is_plain or not self.draws)
        if all(map(changes_nothing, self.derivative.steps)) and not captured.written and captured.graph.fits(inputs):
            return Traced(captured.graph, [])

        def make() -> Traced | None:
            try:
                module, graph, traced = call.trace(self.derivative.steps, [meta_of(each) for each in inputs])
            except (Exception, RunAsIs) as failure:
                if is_tracing():
                    raise
                call.binding.warn(failure)
                return None
            return traced._replace(graph=graph_of(module, graph, captured.backend))

        found: Traced | None = self._cached(None, inputs, make)
        return found

    def _split(self, forward: Traced, inputs: Sequence[Tensor]) -> Split | None:
        """None if the backward pass is to start from the inputs."""
        call, region, path = self.call, self.call.binding.region, self.derivative.steps
        if region is not None and region.policy == save_nothing:
            return None
        at = next(i for i, step in enumerate(path) if type(step) is Forward)
        parent = call.binding.root
        for step in path[:at]:
            parent = parent.then(step)
        first: Any = path[at]
        backward = parent.last_backward.get(first.mask)
        if backward is None:
            results = enumerate(forward.graph.results)
            used = [i not in self.constant and each is not None and each.is_inexact for i, each in results]
            backward = Transposed(first.mask, first.is_plain, tuple(used), Precision().without_autocast())

        def make() -> Split | None:
            results = forward.graph.results
            used = list(compress(range(len(results)), backward.used))
            later: list[Any] = list(path[at + 1 :])
            before = len(forward.unbatched) - len(later)
            for k, unbatched in enumerate(forward.unbatched[before:]):
                later[k] = later[k]._replace(mask=(*later[k].mask, *(i not in unbatched for i in used)))
            metas = [*map(meta_of, inputs), *(results[i].packed() for i in used)]  # type: ignore[union-attr]
            try:
                module, joint, traced = call.trace((*path[:at], backward._replace(joint=True), *later), metas)
            except (Exception, RunAsIs):  # the backward pass says why, if there ever is one
                return None
            if nodes.reshapes_in_place(joint):
                return None
            first, second = (
                graph_of(module, each, call.captured.backend)
                for each in partition(joint, len(inputs), len(results))
            )
            unbatched = [frozenset(i - len(results) for i in each) for each in traced.unbatched]
            serves = parent.then(backward)
            for step in later:
                serves = serves.then(step)
            halves = traced._replace(graph=first), traced._replace(graph=second, unbatched=unbatched)
            return Split(*halves, serves)

        found: Split | None = self._cached(backward, inputs, make) if any(backward.used) else None
        return found


def _packed(tensor: Tensor) -> Tensor:
    if is_zero_tensor(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if tensor.layout is not torch.strided:
        return tensor
    return tensor.resolve_conj().resolve_neg().contiguous()
