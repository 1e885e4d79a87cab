"""One call of a captured function, as a program. Each derivative is traced when it is first run.

A forward pass of first order is traced together with its backward pass, and keeps residuals for it. Every
other backward pass starts from the inputs alone, so that it can be differentiated in turn.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ftcheck._guard.failures import RunAsIs
from ftcheck._guard.signature import is_plain, meta_of
from ftcheck._jit.binding import Call, Derivative, Traced
from ftcheck._jit.nests import Batched, Forward, Notes, Tangent, Transform, Transposed, is_plain_nest, name_of
from ftcheck._jit.observer import GraphObserver, GraphRun
from ftcheck._jit.passes.partition import partition
from ftcheck._program.program import Batch, Mask, Program, Results, Reverse
from ftcheck._torch.dispatch import innermost_mode, is_tracing, without_transforms
from ftcheck._torch.tensors import is_zero_tensor
from ftcheck._util.state import Precision


@dataclass(eq=False, slots=True)
class Staged(Program):
    """A call under the transforms that have been peeled so far."""

    call: Call
    derivative: Derivative
    residuals: list[Tensor] | None = None  # to fill in a forward pass, and to use up in a backward one
    exited: int | None = None  # the level of the newest backward pass
    unbatched: list[frozenset[int]] = field(default_factory=list)  # `run` tells the programs on the way
    constant: Sequence[int] = ()
    untracked: list[int] = field(default_factory=list)  # `run` tells them this too
    is_saved: bool = False  # some level keeps its inputs
    shows_paths: bool = True  # false where nobody but a loop sees its results

    @property
    def draws(self) -> bool:
        return bool(self.call.captured.graph.draws)

    def _has(self, *kinds: type) -> bool:
        return not self.derivative.kinds.isdisjoint(kinds)

    def _then(self, nest: Sequence[Transform], residuals: list[Tensor] | None) -> "Staged":
        derivative = self.derivative.then(*nest)
        return Staged(
            self.call,
            derivative,
            residuals,
            self.exited,
            self.unbatched,
            self.constant,
            self.untracked,
            self.is_saved,
            self.shows_paths,
        )

    def batched(self, batch: Batch) -> Program:
        return self._then([Batched.of(batch, self.exited)], self.residuals)

    def tangent(self, mask: Mask) -> Program:
        return self._then([Tangent(mask)], None)

    def forward(self, reverse: Reverse, residuals: list[Tensor]) -> Program:
        captured, is_first = self.call.captured, not self._has(Forward, Transposed)
        # A further level changes no value, so it needs no graph, unless it changes draws or tangents.
        nest = [Forward.of(reverse)] if is_first or self.draws or reverse.stops_tangents else []
        if self._has(Transposed):
            staged = self._then(nest, self.residuals)
        else:
            staged = self._then(nest, residuals if is_first and not self._has(Tangent) else None)
        is_known = not self._has(Tangent, Transposed) and all(compress(captured.requires_grad, reverse.mask))
        # Below a vmap or a jvp, the capture could not see what is tracked, so its own graph must tell.
        staged.constant = captured.constant if is_known else self.untracked if is_first else ()
        staged.is_saved = True
        return staged

    def transposed(self, reverse: Reverse, used: Mask, residuals: list[Tensor]) -> Program:
        transform = Transposed.of(reverse, used)
        self.derivative.last_backward[Forward(reverse.mask, transform.is_plain)] = transform
        return Staged(self.call, self.derivative.then(transform), residuals, reverse.level)

    def constant_results(self) -> Sequence[int]:
        return self.constant

    def paths(self) -> Sequence[tuple[int, int]]:
        return self.call.captured.paths if self.shows_paths and not self._has(Transposed) else ()

    def has_separate_results(self) -> bool:
        return self.call.captured.edges.has_separate_results and not self.derivative.nest

    def aliased_results(self) -> Sequence[int]:
        return () if self._has(Transposed) else self.call.captured.aliased

    def unbatched_results(self) -> frozenset[int]:
        return self.unbatched[sum(type(transform) is Batched for transform in self.derivative.nest) - 1]

    def run(self, inputs: Sequence[Tensor]) -> Results:
        call, count = self.call, len(self.call.captured.inputs)
        if call.is_plain is None:
            call.is_plain = is_plain_nest(self.derivative.nest)
        if len(inputs) > count:  # one layout for tangents and cotangents, so one graph for every layer
            with without_transforms():
                inputs = [*inputs[:count], *map(packed, inputs[count:])]
        can_trace = all(map(is_plain, inputs[count:])) and not (self._has(Transposed) and call.has_moved_on())
        if can_trace and call.backward and call.backward[0] is self.derivative and self.residuals is not None:
            traced, given, self.residuals[:] = call.backward[1], [*inputs, *self.residuals], []
            if len(given) == len(traced.graph.inputs) and traced.is_current() and traced.graph.fits(given):
                return self._run(traced, given, repeats_draws=False)
        if (found := self.traced(inputs) if can_trace else None) is None:
            results = call.run_as_python(self.derivative.nest, inputs, notes := Notes())
            self.unbatched[:], self.untracked[:] = notes.unbatched, notes.constant or ()
            return results
        self.untracked[:] = found.constant
        if self.residuals is None or self._has(Transposed) or (split := self._split(found, inputs)) is None:
            return self._run(found, inputs)
        length = len(found.graph.results)
        kept: Any = self._run(split, inputs, length)
        call.backward, self.residuals[:] = split.backward, kept[length:]
        return list(kept[:length])

    def _run(
        self, traced: Traced, inputs: Sequence[Tensor], length: int | None = None, repeats_draws: bool = True
    ) -> Results:
        """Whatever results lie beyond `length` are residuals."""
        graph, self.unbatched[:] = traced.graph, traced.unbatched
        repeats_draws &= (self.draws or bool(graph.draws)) and not is_tracing()
        with self.call.draws.around(graph.draws) if repeats_draws else nullcontext():
            results = graph(inputs, keep_aliases=bool(self.aliased_results()))
        if (observer := innermost_mode(GraphObserver)) is not None:
            name = name_of(self.derivative.nest, self.call.binding.name)
            kept: Any = inputs if self.is_saved else (), results[length:] if length else ()
            observer.graph_ran(GraphRun(name, graph, results, self._has(Transposed), *kept))
        return results

    def traced(self, inputs: Sequence[Tensor]) -> Traced | None:
        """None if this derivative cannot be captured."""
        captured, binding, nest = self.call.captured, self.call.binding, self.derivative.nest
        # Under torch.func, dropout lays its mask out in another way.
        is_the_function = all(
            type(transform) is Forward and (transform.is_plain or not self.draws) for transform in nest
        )
        if is_the_function and not captured.written and captured.graph.fits(inputs):
            return Traced(captured.graph)

        def make() -> Traced | None:
            try:
                return self.call.trace(nest, [meta_of(each) for each in inputs])[0]
            except (Exception, RunAsIs) as failure:
                if is_tracing():
                    raise
                binding.warnings.once(name_of(nest, binding.name), failure)
                return None

        return binding.cached(self.derivative, None, inputs, make)

    def _split(self, forward: Traced, inputs: Sequence[Tensor]) -> Traced | None:
        """This forward pass with residuals, or None if its backward pass is to start from the inputs."""
        binding, nest, results = self.call.binding, self.derivative.nest, forward.graph.results
        if not self.call.keeps_residuals:
            return None
        at, first = next((i, transform) for i, transform in enumerate(nest) if type(transform) is Forward)
        before = binding.root.then(*nest[:at])
        if (backward := before.last_backward.get(first)) is None:
            mask = [
                i not in self.constant and each is not None and each.is_inexact
                for i, each in enumerate(results)
            ]
            backward = Transposed(first.mask, first.is_plain, tuple(mask), Precision.now().without_autocast())

        def make() -> Traced | None:
            used = list(compress(range(len(results)), backward.used))
            vmaps: Any = nest[at + 1 :]  # they map over the cotangents too, wherever they do over the results
            after = [
                transform._replace(mask=(*transform.mask, *(i not in unbatched for i in used)))
                for transform, unbatched in zip(vmaps, forward.unbatched[at:], strict=True)
            ]
            metas = [
                *map(meta_of, inputs),
                *(each.packed() for each in compress(results, backward.used) if each),
            ]
            try:
                early, late = self.call.trace(
                    (*nest[:at], backward._replace(joint=True), *after),
                    metas,
                    lambda joint: partition(joint, len(inputs), len(results)),
                )
            except (Exception, RunAsIs):  # the backward pass will say why, if there ever is one
                return None
            late = late._replace(
                unbatched=[frozenset(i - len(results) for i in each) for each in late.unbatched]
            )
            return early._replace(backward=(before.then(backward, *after), late))

        return binding.cached(self.derivative, backward, inputs, make) if any(backward.used) else None


def packed(tensor: Tensor) -> Tensor:
    if is_zero_tensor(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_conj().resolve_neg().contiguous() if tensor.layout is torch.strided else tensor
