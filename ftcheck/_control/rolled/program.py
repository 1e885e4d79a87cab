"""A rolled loop, as a program from the first carry, the xs and the shared tensors to the last carry and the ys.

Under any vmaps and jvps and one pass of reverse mode, it is a sweep over that derivative of its step
(`places.py`). Reverse over reverse follows from another rule: a loop is a row of shorter loops, cut at the
checkpoints. Each of those is one node that saves its first carry, so the rule applies again in the backward
pass, down to single steps.

A `while_loop` counts its steps in its first run. Each later run is a scan of that length.
"""

import weakref
from collections.abc import Container, Hashable, Iterable, Sequence
from functools import cache, partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ftcheck._control.op import BYTE, is_recorded, run_as_one_op
from ftcheck._control.predicates import by_example, for_any_example
from ftcheck._control.rolled import flow
from ftcheck._control.rolled.memory import DEEPEST_ROW, memory_of
from ftcheck._control.rolled.places import can_sweep
from ftcheck._control.rolled.plan import NoSweep
from ftcheck._control.rolled.resume import ResumableSweeps
from ftcheck._control.rolled.summary import in_short
from ftcheck._control.rolled.sweeps import Sweeps
from ftcheck._control.span import Limit, Span
from ftcheck._control.stores.memory import Store
from ftcheck._guard.failures import warn
from ftcheck._jit.step import CapturedStep
from ftcheck._plan.binomial import fewest_checkpoints
from ftcheck._program.call import call
from ftcheck._program.draws import Draws
from ftcheck._program.meta import Meta, meta_of
from ftcheck._program.nests import Forward, Nest, Nested, Transposed, derived_metas, has
from ftcheck._program.program import Effect, Mask, Outcome, Program, Residuals, Results, VmapLevel
from ftcheck._torch.autograd import hooks_removed, next_sequence_number
from ftcheck._torch.dispatch import without_transforms
from ftcheck._transforms.derived import derived
from ftcheck._transforms.rounding import HALF, widen_sums
from ftcheck._util.ranks import agreed

_WIDEST = 64  # the parts of a row that has no backward pass

# A backward pass must free checkpoints one by one, and autograd would free its saved tensors only at the end.
# So autograd saves a token, and they live as long as that does.
_checkpoints = weakref.WeakKeyDictionary[UntypedStorage, tuple[Hashable, Store]]()
_LENGTH = BYTE._replace(dtype=torch.int64)


def loop(step: CapturedStep, span: Span, inputs: Sequence[Tensor]) -> list[Tensor]:
    # Only a sweep can hand its checkpoints to the backward pass. Otherwise the nodes of a row hold them.
    if step.graph.draws_by_level and not (is_recorded() or span.limit):
        return _row(step, _in_memory(_in_common(step, span)), inputs)
    return _call(step, span, inputs, is_in_a_row=False)


def _call(step: CapturedStep, span: Span, inputs: Sequence[Tensor], is_in_a_row: bool) -> list[Any]:
    return call(_Rolled(_LoopCall(step, span, is_in_a_row, step.new_draws(), [])), inputs)


def _row(step: CapturedStep, span: Span, inputs: Sequence[Tensor]) -> list[Tensor]:
    carry, xs, shared = step.split(inputs)
    parts = span._replace(
        checkpoints=max(span.checkpoints, fewest_checkpoints(span.length, DEEPEST_ROW))
    ).split()
    ys, start = [], next_sequence_number()
    for part, its_xs in zip(parts, span.split_xs(xs, parts), strict=True):
        if part.length > 1:
            outputs = _call(step, part, [*carry, *its_xs, *shared], is_in_a_row=True)
            ys.append(outputs[step.carried :])
        else:
            outputs = step([*carry, *(x.squeeze(0) for x in its_xs), *shared], part.is_last)
            ys.append([y.unsqueeze(0) for y in outputs[step.carried :]])
            part.report(0, outputs[step.carried :])
            part.progress.follow(part.start, outputs)
        carry = outputs[: step.carried]
    results = [*carry, *map(torch.cat, zip(*(ys[::-1] if span.reverse else ys), strict=True))]
    if any(tensor.dtype in HALF for tensor in shared):
        widen_sums(results, start, len(parts))
    return results


def _in_common(step: CapturedStep, span: Span) -> Span:
    """Ranks that share a step's collectives must repeat the same steps, so all take the fewest checkpoints."""
    if not step.graph.groups:
        return span
    offload, length = span.offload, "an unknown number of" if span.limit else span.length
    what = f"starts a loop of {length} steps{' that can be resumed' * bool(offload and offload.resumes)}"
    count = agreed(step.graph.groups, what, offload.checkpoints if offload else span.checkpoints, min)
    return span._replace(
        checkpoints=min(count, span.checkpoints) if offload else count,
        offload=offload and offload._replace(checkpoints=count),
    )


def _in_memory(span: Span) -> Span:
    """For a row, whose nodes hold its checkpoints."""
    if span.offload is not None:
        warn(
            "scan: offload and resume do not apply to this derivative of the loop, which keeps its checkpoints "
            "in memory. For a second derivative, use hvp or jvp over grad."
        )
    return span._replace(offload=None)


def _until_it_stops(step: CapturedStep, limit: Limit, inputs: Sequence[Tensor]) -> tuple[list[Tensor], int]:
    """The last carry, and the number of steps."""
    (carry, _, shared), taken = step.split(inputs), 0
    while for_any_example(carry[0]):
        limit.check(taken, by_example(carry[0]))
        carry, taken = step([*carry, *shared], is_last=False), taken + 1
    return carry, taken


def _by_rows(step: CapturedStep, span: Span, nest: Nest, inputs: Sequence[Tensor]) -> tuple[Outcome, int]:
    """With the number of steps."""
    if not (step.graph.draws or step.depends_on_tracking):  # then a forward pass changes no value
        nest = tuple(
            transform for transform in nest if type(transform) is not Forward or transform.stops_tangents
        )
    span = _in_memory(span if has(nest, Forward, Transposed) else span._replace(checkpoints=_WIDEST))
    length = span.length

    def row(inputs: Sequence[Tensor]) -> Any:
        nonlocal length
        if span.limit is None:
            return _row(step, span, inputs)
        carry, length = _until_it_stops(step, span.limit, inputs)
        return carry

    leaves = [tensor.detach() for tensor in inputs]
    for transform in nest:  # torch would refuse `requires_grad_` inside the nest's vmaps
        if isinstance(transform, Forward | Transposed) and transform.by_autograd:
            for leaf in compress(leaves, transform.mask):
                leaf.requires_grad_()
    with hooks_removed():
        outcome = derived(row, nest, leaves)
    return outcome._replace(results=[None if x is None else x.detach() for x in outcome.results]), length


class _LoopCall(NamedTuple):
    """What all derivatives of one call of a loop share."""

    step: CapturedStep
    span: Span
    is_in_a_row: bool  # so its first carry is all that it may hold
    draws: Draws
    length: list[Tensor]  # of a `while_loop`, once it has run


class _LoopRun(NamedTuple):
    """One derivative of a loop as a function of plain tensors, which is all that an op can take and return.

    So the token of the checkpoints follows its inputs or its results, and then the length of a `while_loop`
    or the ticket of a callback.
    """

    step: CapturedStep
    span: Span
    nest: Nest
    takes_token: bool
    gives_token: bool
    takes_length: bool
    takes_ticket: bool

    @property
    def gives_length(self) -> bool:
        return self.span.limit is not None and not self.takes_length

    def run(self, inputs: Sequence[Tensor], part: float) -> Outcome:
        inputs, span = list(inputs), _in_common(self.step, self.span.within(part))
        if self.takes_ticket and span.callback is not None:
            span = span._replace(is_replay=not span.callback.is_due(inputs.pop()))
        if self.takes_length:
            span = span._replace(length=int(inputs.pop()), limit=None)
        token = inputs.pop().untyped_storage() if self.takes_token else None
        key, store = (None, Store()) if token is None else _checkpoints.pop(token, (None, Store()))
        try:
            key, store, outcome, length = self._sweep(span, inputs, part, key, store)
        except NoSweep:
            store.close(has_failed=True)
            (outcome, length), store = _by_rows(self.step, span, self.nest, inputs), Store()
        # The caller may write to a result, and a compiled graph to an input that it has no more use for.
        taken = {tensor.untyped_storage() for tensor in inputs if tensor.layout is torch.strided}
        store.settle(partial(_unshared, taken=taken))
        results = _unshared(outcome.results, taken)
        if self.gives_token:
            results.append(new_token := BYTE.empty().zero_())
            _checkpoints[new_token.untyped_storage()] = key, store
        if self.gives_length:
            results.append(_LENGTH.empty().fill_(length))
        return outcome._replace(results=results)

    def _sweep(
        self, span: Span, inputs: Sequence[Tensor], part: float, key: Hashable, store: Store
    ) -> tuple[Hashable, Store, Outcome, int]:
        """`store` has the checkpoints of the sweep that `key` stands for."""
        if span.limit and not (self.nest or inputs[0]):  # solvers have many loops that take no step
            return key, store, Outcome([*inputs[: self.step.carried]]), 0
        if not can_sweep(self.step, self.nest):
            raise NoSweep("it has two passes of reverse mode, or masks that depend on the transforms")
        is_backward, resumes = has(self.nest, Transposed), bool(span.offload and span.offload.resumes)
        span = span._replace(checkpoints=span.offload.checkpoints) if span.offload else span
        with without_transforms(), torch.no_grad():
            sweeps = (ResumableSweeps if resumes else Sweeps)(self.step, span, self.nest, inputs, part)
            has_a_store, length = is_backward or resumes or self.gives_token, span.length
            if has_a_store and (sweeps.key != key or store.is_closed):
                store.close(has_failed=True)
                store = sweeps.new_store()
            try:
                if span.limit is not None:
                    outcome, length = sweeps.until_it_stops(store if has_a_store else None)
                elif is_backward:
                    outcome = in_short(sweeps, store, partial(sweeps.backward, store))
                else:
                    outcome = in_short(sweeps, store, partial(sweeps.forward, store if has_a_store else None))
            except BaseException:
                store.close(has_failed=True)
                raise
        if not self.gives_token:
            store.close(has_failed=False)
        return sweeps.key, store, outcome, length


def _unshared(tensors: Iterable[Tensor | None], taken: set[UntypedStorage]) -> Results:
    found = list(tensors)
    for i, tensor in enumerate(found):
        if tensor is not None and tensor.layout is torch.strided:
            found[i] = tensor.clone() if tensor.untyped_storage() in taken else tensor
            taken.add(tensor.untyped_storage())
    return found


class _Rolled(Nested[_LoopCall]):
    """A loop under the transforms that have been peeled so far."""

    __slots__ = ()

    def batched(self, level: VmapLevel, forced: bool = False) -> Program:
        # An op's results are fixed before it runs, and those of a `while_loop` must not depend on its length.
        return Nested.batched(self, level, forced=is_recorded() or self.source.step.has_a_predicate)

    def result_metas(self, inputs: Sequence[Meta] = ()) -> list[Meta | None]:
        step, length = self.source.step, self.source.span.length
        carry, x, shared = step.split(step.operands)
        xs, ys = ([meta.stacked(length) for meta in metas] for metas in (x, step.outputs[step.carried :]))
        return derived_metas(self.nest, [*carry, *xs, *shared], [*carry, *ys], partial(flow.reached, step))

    @property
    def summed_groups(self) -> Container[str]:
        graph = self.source.step.graph
        return graph.groups if self.is_backward else graph.summed_groups

    @property
    def effects(self) -> Effect:
        return Effect.DRAWS if self.source.step.graph.draws else Effect.NONE

    def constant_results(self, mask: Mask) -> Sequence[int]:
        step = self.source.step
        if not self.nest and flow.is_known(step, mask):
            return list(set(range(len(step.outputs))) - flow.tracked_outputs(step, mask))
        return () if self.is_backward else range(step.visible, step.carried)  # see `checks.writes`

    def paths(self) -> Sequence[tuple[int, int]]:
        return self.source.step.paths if self.source.span.is_last and not self.is_backward else ()

    def run(self, inputs: Sequence[Tensor], residuals: Residuals) -> Outcome:
        step, span, is_in_a_row, draws, length = self.source
        nest = self.essential_nest(step.depends_on_tracking)
        gives_token = can_sweep(step, nest) and has(nest, Forward) and not is_in_a_row
        span = span._replace(is_replay=True) if self.is_backward else span
        ticket = [span.callback.new_ticket()] if span.callback and not span.is_replay and is_recorded() else []
        function = _LoopRun(step, span, nest, bool(residuals.tensors), gives_token, bool(length), bool(ticket))
        its_span, metas = span._replace(limit=None) if length else span, lambda: list(map(meta_of, inputs))
        describe = lambda: (
            [*self.result_metas(), *[BYTE] * gives_token, *[_LENGTH] * function.gives_length],
            cache(partial(memory_of, step, its_span, nest, metas(), (function.takes_token, gives_token))),
        )
        outcome = run_as_one_op(
            step, draws, nest, function.run, [*inputs, *residuals.tensors, *length, *ticket], describe
        )
        results: list[Any] = outcome.results
        if function.gives_length:
            length.append(results.pop())
        return outcome._replace(residuals=Residuals([results.pop()])) if gives_token else outcome
