"""One call of a captured function, as a program. Each derivative is traced when it is first run.

A forward pass of first order is traced together with its backward pass, and keeps residuals for it. Every
other backward pass starts from the inputs alone, so that it can be differentiated in turn.
"""

from collections.abc import Callable, Container, Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import compress, takewhile
from typing import Any, NamedTuple

from torch import Tensor

from ftcheck._graph.observer import GraphObserver, GraphRun
from ftcheck._guard.failures import Uncapturable
from ftcheck._guard.signature import is_plain
from ftcheck._jit.binding import Derivative, Traced
from ftcheck._jit.call import JitCall
from ftcheck._jit.capture.watch import outer_options
from ftcheck._jit.derivatives import run_as_python, trace_halves, trace_whole
from ftcheck._program.meta import Meta, meta_of, packed
from ftcheck._program.nests import (
    Batched,
    Forward,
    Nest,
    Nested,
    Tangent,
    Transposed,
    derivative_name,
    derived_metas,
    has,
)
from ftcheck._program.program import Effect, Mask, Outcome, Residuals, Results
from ftcheck._torch.dispatch import innermost_mode, is_tracing, without_transforms
from ftcheck._util.state import Precision


class _Halves(NamedTuple):
    """A forward pass that keeps residuals, and the backward pass that they are for."""

    forward: "Staged"
    derivative: Derivative  # these two are of the forward pass
    whole: Traced
    early: Traced
    backward: Derivative


class Staged(Nested[JitCall]):
    """A call under the transforms that have been peeled so far."""

    __slots__ = ()

    def result_metas(self, inputs: Sequence[Meta]) -> list[Meta | None]:
        graph = self.source.captured.graph
        return derived_metas(
            self.nest, graph.inputs, [*graph.results, *(graph.inputs[i] for i in graph.written)]
        )

    @property
    def effects(self) -> Effect:
        return Effect.DRAWS if self.source.captured.graph.draws else Effect.NONE

    def constant_results(self, mask: Mask) -> Sequence[int]:
        """Below a vmap or a jvp, the capture could not see what is tracked. Then only a run can tell."""
        captured = self.source.captured
        is_known = all(compress(captured.requires_grad, mask)) and not has(self.nest, Tangent, Transposed)
        return captured.constant if is_known else ()

    @property
    def summed_groups(self) -> Container[str]:
        graph = self.source.captured.graph
        return graph.groups if self.is_backward else graph.summed_groups

    def aliased_results(self) -> Sequence[int]:
        captured = self.source.captured
        return () if self.is_backward else [*captured.aliased, *captured.picked]

    def paths(self) -> Sequence[tuple[int, int]]:
        return () if self.is_backward else self.source.captured.paths

    def has_separate_results(self) -> bool:
        return self.source.captured.edges.has_separate_results and not self.nest

    def run(self, inputs: Sequence[Tensor], residuals: Residuals) -> Outcome:
        call, count = self.source, len(self.source.captured.inputs)
        derivative = call.binding.root.then(*self.essential_nest(call.captured.graph.draws_by_tracking))
        if call.captured.graph.draws:
            call.draws.note(self.nest)
        if len(inputs) > count:  # one layout for tangents and cotangents, so one graph for every layer
            with without_transforms():
                inputs = [*inputs[:count], *map(packed, inputs[count:])]
        if not all(map(is_plain, inputs[count:])):
            failure = Uncapturable("a tangent or a cotangent is no plain tensor", "Pass a plain one.")
            return self._run_as_python(derivative, inputs, failure)
        if self.is_backward and call.has_moved_on():
            cause = "the state that its custom backward may read has changed since the call"
            return self._run_as_python(
                derivative, inputs, Uncapturable(cause, "Change it after the backward pass.")
            )
        if self.is_backward:
            self._note_backward()
        if residuals.purpose is not None and (outcome := self._from_residuals(derivative, inputs, residuals)):
            return outcome
        if isinstance(whole := self._whole(derivative, inputs), Uncapturable):
            return self._run_as_python(derivative, inputs, whole)
        if (split := self.split(derivative, whole, inputs)) is None:
            return Outcome(self._execute(whole, inputs), whole.unbatched, whole.constant)
        length = len(whole.graph.results)
        results: Any = self._execute(split.early, inputs, length)
        kept = Residuals(results[length:], split)
        return Outcome(results[:length], split.early.unbatched, whole.constant, kept)

    def _run_as_python(
        self, derivative: Derivative, inputs: Sequence[Tensor], failure: Uncapturable
    ) -> Outcome:
        if is_tracing():  # it would escape the outer capture
            raise Uncapturable(failure.cause, failure.advice).at(failure.site)
        binding, run = self.source.binding, partial(run_as_python, self.source, derivative.nest, inputs)
        return binding.fallback.run(
            run, failure, f"{derivative_name(self.nest, binding.name)} cannot be captured"
        )

    def _from_residuals(
        self, derivative: Derivative, inputs: Sequence[Tensor], residuals: Residuals
    ) -> Outcome | None:
        """None if this backward pass must start from the inputs alone.

        If the residuals are for another, it makes its own, with the graph that the next forward pass will use.
        """
        split, tensors = residuals.purpose, list[Any](residuals.tensors)
        if split.backward is not derivative:
            primals = inputs[: len(self.source.captured.inputs)]
            if [*map(type, derivative.nest)] != [*map(type, split.backward.nest)]:
                return None
            split = split.forward.split(split.derivative, split.whole, primals)
            if split is None or split.backward is not derivative:
                return None
            tensors = self._execute(split.early, primals)[len(split.whole.graph.results) :]
        late, given = split.early.backward, [*inputs, *tensors]
        if not (late.is_current() and late.graph.fits(given)):
            return None
        return Outcome(self._execute(late, given, may_draw=False), late.unbatched)

    def _note_backward(self) -> None:
        """The next forward pass will keep residuals for a backward pass like this one."""
        at, first = _first_reverse(self.nest)
        if type(first) is Transposed:
            before = self.source.binding.root.then(*self.nest[:at])
            before.last_backward[Forward(first.mask, first.by_autograd)] = first

    def _execute(
        self, traced: Traced, inputs: Sequence[Tensor], length: int | None = None, may_draw: bool = True
    ) -> Results:
        """Whatever results lie beyond `length` are residuals."""
        call, graph = self.source, traced.graph
        repeats_draws = may_draw and (call.captured.graph.draws or graph.draws) and not is_tracing()
        with call.draws.around(graph.draws) if repeats_draws else nullcontext():
            results = traced.executable(inputs, outer_options(), keep_aliases=bool(self.aliased_results()))
        if (observer := innermost_mode(GraphObserver)) is not None:
            since_backward = takewhile(lambda transform: type(transform) is not Transposed, reversed(self.nest))
            kept: Any = inputs if has(list(since_backward), Forward) else (), results[length:] if length else ()
            name = derivative_name(self.nest, call.binding.name)
            observer.graph_ran(GraphRun(name, graph, results, self.is_backward, *kept))
        return results

    def _whole(self, derivative: Derivative, inputs: Sequence[Tensor]) -> Traced | Uncapturable:
        call, captured, nest = self.source, self.source.captured, derivative.nest
        # Under torch.func, dropout lays its mask out in another way.
        is_the_function = all(
            type(transform) is Forward and (transform.by_autograd or not captured.graph.draws)
            for transform in nest
        )
        if is_the_function and not captured.written and captured.graph.fits(inputs):
            return Traced(captured.executable)
        return self._cached(
            derivative, None, inputs, lambda: trace_whole(call, nest, list(map(meta_of, inputs)))
        )

    def split(self, derivative: Derivative, whole: Traced, inputs: Sequence[Tensor]) -> _Halves | None:
        """None if this pass keeps no residuals."""
        call, nest, results = self.source, self.nest, whole.graph.results
        if [kind for kind in map(type, nest) if kind is not Batched] != [Forward] or not call.keeps_residuals:
            return None
        at, first = _first_reverse(nest)
        before = call.binding.root.then(*nest[:at])
        if (backward := before.last_backward.get(first)) is None:
            constant = {*self.constant_results(first.mask), *whole.constant}
            mask = tuple(
                i not in constant and meta is not None and meta.is_inexact for i, meta in enumerate(results)
            )
            backward = Transposed(first.mask, first.by_autograd, mask, Precision.now().without_autocast())
        used = list(compress(range(len(results)), backward.used))
        vmaps: Any = nest[at + 1 :]  # they map over the cotangents too, wherever they do over the results
        after = [
            vmap._replace(mask=(*vmap.mask, *(i not in unbatched for i in used)))
            for vmap, unbatched in zip(vmaps, whole.unbatched[at:], strict=True)
        ]

        def make() -> Traced | Uncapturable:
            metas = [
                *map(meta_of, inputs),
                *(meta.packed() for meta in compress(results, backward.used) if meta),
            ]
            joint = (*nest[:at], backward._replace(joint=True), *after)
            return trace_halves(call, joint, metas, (len(inputs), len(results)))

        early = self._cached(derivative, backward, inputs, make) if used else None
        if not isinstance(early, Traced):
            return None
        return _Halves(self, derivative, whole, early, before.then(backward, *after))

    def _cached(
        self,
        derivative: Derivative,
        key: Hashable,
        inputs: Sequence[Tensor],
        make: Callable[[], Traced | Uncapturable],
    ) -> Traced | Uncapturable:
        key = key, *[(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in inputs]
        return self.source.binding.cached(derivative, key, lambda i: int(inputs[i].storage_offset()), make)


def _first_reverse(nest: Nest) -> tuple[int, Any]:
    return next(
        (at, transform) for at, transform in enumerate(nest) if type(transform) in (Forward, Transposed)
    )
