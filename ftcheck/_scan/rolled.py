"""A rolled loop, as a program.

Its value and its gradient call the step's graphs directly (`sweeps.py`). Every other derivative follows from
one rule: a loop is a row of shorter loops, cut at the checkpoints. Each of those is one node that saves its
first carry, so the rule applies again in the backward pass, down to single steps.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ftcheck._guard.signature import Meta
from ftcheck._jit.nests import Batched, Forward, Notes, Tangent, Transform, Transposed, derived, is_plain_nest
from ftcheck._jit.randomness import draws_differ
from ftcheck._plan.binomial import fewest_checkpoints
from ftcheck._program.call import call
from ftcheck._program.program import Batch, Mask, Program, Results, Reverse
from ftcheck._scan import flow
from ftcheck._scan.body import Body
from ftcheck._scan.op import LoopOp, is_recorded, memory_of, result_metas
from ftcheck._scan.span import Span
from ftcheck._scan.sweeps import Checkpoint, Sweeps
from ftcheck._torch import functorch
from ftcheck._torch.autograd import hooks_removed, next_sequence_number
from ftcheck._torch.compilers.tracing import outside_everything
from ftcheck._torch.dispatch import without_transforms
from ftcheck._transforms.rounding import HALF, widen_sums

_DEEPEST = 8  # each level of the recursion holds a cotangent, so fewer checkpoints would save nothing
_WIDEST = 64  # the parts of a row that has no backward pass

# A backward pass must free them one by one, and autograd would free its saved tensors only at the end. So it
# saves a token, and they live as long as that does.
_checkpoints: "weakref.WeakKeyDictionary[UntypedStorage, list[Checkpoint]]" = weakref.WeakKeyDictionary()
_TOKEN = Meta(torch.uint8, torch.device("cpu"), (), ())


def loop(body: Body, span: Span, inputs: Sequence[Tensor]) -> list[Tensor]:
    """From the first carry, the xs and the shared tensors, to the last carry and the ys."""
    # Only a direct sweep can hand its checkpoints to the backward pass. Otherwise the nodes of a row hold them.
    has_sweeps = not body.draws_by_level and all(kind == "Grad" for kind, _ in functorch.active_levels())
    if has_sweeps or is_recorded():
        return call(_Rolled(_Loop(body, span)), inputs)  # type: ignore[return-value]
    return _row(body, span, inputs)


def _row(body: Body, span: Span, inputs: Sequence[Tensor]) -> list[Tensor]:
    carry, xs, shared = body.split(inputs)
    parts = span._replace(checkpoints=max(span.checkpoints, fewest_checkpoints(span.length, _DEEPEST))).split()
    ys, start = [], next_sequence_number()
    for part, its_xs in zip(parts, span.split_xs(xs, parts), strict=True):
        if part.length > 1:
            outputs: Any = call(_Rolled(_Loop(body, part), is_in_a_row=True), [*carry, *its_xs, *shared])
            ys.append(outputs[body.carried :])
        else:
            outputs = body(carry, [each.squeeze(0) for each in its_xs], shared, part.is_last)
            ys.append([each.unsqueeze(0) for each in outputs[body.carried :]])
            part.report(0)
            part.progress.follow(part.start, outputs)
        carry = outputs[: body.carried]
    results = [*carry, *map(torch.cat, zip(*(ys[::-1] if span.reverse else ys), strict=True))]
    if any(each.dtype in HALF for each in shared):
        widen_sums(results, start, len(parts))
    return results


class _Loop(NamedTuple):
    """One derivative of a loop, as a function of plain tensors.

    Two more tensors may follow its inputs or its results: the token, and then the states of the generators
    around the first run, which later runs repeat.
    """

    body: Body
    span: Span
    nest: tuple[Transform, ...] = ()
    has_token: bool = False  # as an input of a backward pass, and as a result of a forward one
    has_drawn: bool = False

    def then(self, transform: Transform) -> "_Loop":
        return self._replace(nest=(*self.nest, transform), has_token=False)

    @property
    def is_backward(self) -> bool:
        return any(type(each) is Transposed for each in self.nest)

    def __call__(self, notes: Notes, inputs: Sequence[Tensor]) -> Results:
        inputs, draws = list(inputs), self.body.new_call().draws if self.body.draws else None
        if draws and self.has_drawn:
            draws.unpack(inputs.pop())
        takes_token, gives_token = self.has_token and self.is_backward, self.has_token and not self.is_backward
        checkpoints = _checkpoints.pop(inputs.pop().untyped_storage(), []) if takes_token else []
        with draws.around(None) if draws else nullcontext():
            if (results := self._sweep(inputs, checkpoints)) is None:
                checkpoints.clear()
                results = self._by_rows(inputs, notes)
        # The caller may write to a result, and a compiled graph to an input that it has no more use for.
        taken = {each.untyped_storage() for each in inputs if each.layout is torch.strided}
        for tensors in (*(each.carry for each in checkpoints), results):
            tensors[:] = _unshared(tensors, taken)
        if gives_token:
            results.append(token := _TOKEN.empty().zero_())
            _checkpoints[token.untyped_storage()] = checkpoints
        return [*results, draws.packed()] if draws and not self.has_drawn else results

    def _sweep(self, inputs: Sequence[Tensor], checkpoints: list[Checkpoint]) -> Results | None:
        first, *later = self.nest or [None]
        if later or isinstance(first, Batched | Tangent):
            return None
        if first and (self.body.draws_by_level or not flow.is_known(self.body, first.mask)):
            return None
        with without_transforms(), torch.no_grad():
            sweeps = Sweeps(self.body, self.span, inputs[: self.body.count], first)
            if isinstance(first, Transposed):
                return sweeps.backward(inputs[self.body.count :], checkpoints)
            return sweeps.forward(checkpoints if self.has_token else None)

    def _by_rows(self, inputs: Sequence[Tensor], notes: Notes) -> Results:
        matters = lambda each: type(each) is not Forward or each.stops_tangents or self.body.depends_on_tracking
        nest = list(filter(matters, self.nest))
        is_tracked = any(type(each) in (Forward, Transposed) for each in nest)
        span = self.span if is_tracked else self.span._replace(checkpoints=_WIDEST)
        leaves = [each.detach() for each in inputs]
        for each in nest:  # it cannot do this itself inside a later vmap
            if isinstance(each, Forward | Transposed) and each.is_plain:
                for leaf in compress(leaves, each.mask):
                    leaf.requires_grad_()
        with hooks_removed():
            results = derived(partial(_row, self.body, span), nest, notes)(leaves)  # type: ignore[arg-type]
        return [None if each is None else each.detach() for each in results]

    def as_one_op(self, inputs: Sequence[Tensor]) -> Results:
        metas = result_metas(self.body, self.span.length, self.nest)
        metas += [_TOKEN] if self.has_token and not self.is_backward else []
        if draws := self.body.draws and not self.has_drawn:
            with outside_everything():
                size = len(self.body.new_call().draws.now().packed())
            metas.append(_TOKEN.stacked(size).stacked(2))
        layouts = (is_plain_nest(self.nest),) if self.body.draws_by_level else ()
        memory = partial(memory_of, self.body, self.span, self.nest, self.has_token and not self.is_backward)
        return LoopOp(lambda inputs: self(Notes(), inputs), metas, self.body.captured.graph, layouts, memory)(
            inputs, draws
        )


def _unshared(tensors: Results, taken: set[UntypedStorage]) -> Iterator[Tensor | None]:
    for each in tensors:
        if each is None or each.layout is not torch.strided:
            yield each
        else:
            yield each.clone() if each.untyped_storage() in taken else each
            taken.add(each.untyped_storage())


@dataclass(eq=False)
class _Rolled(Program):
    """A loop under the transforms that have been peeled so far. The lists are shared with its derivatives."""

    loop: _Loop
    is_in_a_row: bool = False  # so its first carry is all that it may hold
    token: list[Tensor] = field(default_factory=list)
    drawn: list[Tensor] = field(default_factory=list)
    drew_plainly: list[bool] = field(default_factory=list)
    unbatched: list[frozenset[int]] = field(default_factory=list)
    exited: int | None = None  # the level of the newest backward pass
    constant: Sequence[int] = ()

    @property
    def draws(self) -> bool:
        return self.loop.body.draws

    def batched(self, batch: Batch) -> Program:
        return replace(
            self, loop=self.loop.then(Batched.of(batch, self.exited)._replace(maps_all=is_recorded()))
        )

    def tangent(self, mask: Mask) -> Program:
        return replace(self, loop=self.loop.then(Tangent(mask)))

    def forward(self, reverse: Reverse, residuals: list[Tensor]) -> Program:
        loop = self.loop.then(Forward.of(reverse))
        body = loop.body
        constant = [] if loop.is_backward else list(range(body.visible, body.carried))  # see `checks.writes`
        if self.loop.nest:  # a further level changes no value
            matters = body.depends_on_tracking or reverse.stops_tangents
            return replace(self, loop=loop if matters else self.loop, constant=constant)
        if flow.is_known(body, reverse.mask):
            constant = [i for i, is_tracked in enumerate(flow.tracked(body, reverse.mask)[1]) if not is_tracked]
        loop = loop._replace(has_token=not self.is_in_a_row)
        return replace(self, loop=loop, token=residuals, constant=constant)

    def transposed(self, reverse: Reverse, used: Mask, residuals: list[Tensor]) -> Program:
        loop = self.loop.then(Transposed.of(reverse, used))
        loop = loop._replace(span=loop.span._replace(is_replay=True), has_token=bool(residuals))
        return replace(self, loop=loop, token=residuals, exited=reverse.level, constant=())

    def constant_results(self) -> Sequence[int]:
        return self.constant

    def paths(self) -> Sequence[tuple[int, int]]:
        return self.loop.body.paths if self.loop.span.is_last and not self.loop.is_backward else ()

    def unbatched_results(self) -> frozenset[int]:
        count = sum(type(each) is Batched for each in self.loop.nest)
        return self.unbatched[count - 1] if self.unbatched else frozenset()

    def run(self, inputs: Sequence[Tensor]) -> Results:
        loop, notes = self.loop._replace(has_drawn=bool(self.drawn)), Notes()
        self.drew_plainly[:] = self.drew_plainly or [is_plain_nest(loop.nest)]
        if loop.body.draws_by_level and self.drew_plainly != [is_plain_nest(loop.nest)]:
            raise draws_differ()
        given = [*inputs, *(self.token if loop.has_token else ()), *self.drawn]
        results: list[Any] = loop.as_one_op(given) if is_recorded() else loop(notes, given)
        self.unbatched[:] = notes.unbatched
        if self.draws and not self.drawn:
            self.drawn.append(results.pop())
        if loop.has_token and not loop.is_backward:
            self.token.append(results.pop())
        return results
