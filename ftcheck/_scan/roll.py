"""Capture the step of a scan and roll the loop, or else unroll it."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ftcheck._jit.arguments import Arguments
from ftcheck._jit.cache import Cache
from ftcheck._jit.callees import DRAW
from ftcheck._jit.capture.edges import is_entangled
from ftcheck._jit.failures import RunAsIs
from ftcheck._jit.jit import must_see_each_op, split_jit, to_save
from ftcheck._jit.passes import nodes
from ftcheck._jit.signature import atom_key, is_plain, meta_of, overlap
from ftcheck._jit.state.watch import Options, current_watch, traced_by
from ftcheck._scan import structure
from ftcheck._scan.body import Body
from ftcheck._scan.op import is_recorded
from ftcheck._scan.rolled import loop
from ftcheck._scan.span import Span
from ftcheck._scan.unrolled import unrolled
from ftcheck._tape.scopes import name_of
from ftcheck._torch.dispatch import Bare, no_torch_function
from ftcheck._torch.functorch import down_to
from ftcheck._util.trees import Flat


class _Captured(NamedTuple):
    """A step that can be rolled."""

    body: Body
    hidden: dict[int, Tensor]  # the closed-over tensors, by their place among those of the call
    carry: Flat
    y: Flat


class Roller(NamedTuple):
    """For a step that is jitted, or that is met during a capture."""

    step: structure.Step
    fn: structure.Step  # what to capture
    cache: Cache
    is_jitted: bool

    @classmethod
    def of(cls, step: structure.Step) -> "Roller | None":
        with traced_by(None):
            fn, jit = split_jit(step)
        if must_see_each_op() or (jit is not None and jit.verifies):
            return None
        if jit is not None:
            return cls(step, fn, jit.cache, True)
        if (watch := current_watch()) is not None:
            return cls(step, fn, Cache(Options(watch.options.backend, allows_logs=False), None), False)
        return None

    def scan(self, init: Any, xs: Flat, span: Span) -> tuple[Any, Any]:
        carry, failure = Flat(init, "carry"), None
        try:
            with traced_by(None), no_torch_function():
                captured = self._capture(carry, xs)
        except (Exception, RunAsIs) as error:  # a copy, without the frames and fake tensors of its traceback
            is_quiet = not self.is_jitted or (isinstance(error, RunAsIs) and error.quiet)
            captured, failure = None, None if is_quiet else RunAsIs.because_of(error)
        if captured is not None:
            return _run(captured, carry.tensors, xs.tensors, span)
        result = unrolled(self.step, init, xs, span)
        if failure is not None:  # only now is it sure that the fault is not the step's own
            self.cache.warnings.once(name_of(self.fn), failure, "is called for each element of its scan")
        return result

    def _capture(self, carry: Flat, xs: Flat) -> _Captured | None:
        given = [*carry.tensors, *xs.tensors]
        if not all(map(is_plain, given)):
            return None
        # Each is a tensor of its own, in one layout, and a carry may come to need a gradient at any step.
        with down_to(0), Bare():
            examples = [meta_of(each).packed().empty() for each in carry.tensors]
            x = [meta_of(each)._replace(shape=each.shape[1:]).packed().empty() for each in xs.tensors]
            for each in (*examples, *x):
                each.requires_grad = torch.is_grad_enabled() and meta_of(each).is_inexact
        arguments = Arguments(self.fn, (carry.rebuild(examples), xs.rebuild(x)), {})
        if (found := self.cache.find(arguments)) is None:
            return None
        captured, tensors = found.binding.captured, [*given, *found.tensors[len(given) :]]
        if captured.obstacle is not None:
            raise RunAsIs.because_of(captured.obstacle)
        body = Body(found.binding, found.tensors, len(examples), len(x))
        metas = [*body.metas[: len(examples)], *body.metas[body.carried :]]
        with down_to(0), Bare():
            output = captured.output.rebuild(
                each._replace(device=torch.device("meta")).empty() for each in metas
            )
        after, y = (
            Flat(*each) for each in zip(structure.checked_result(carry, output), ("carry", "y"), strict=True)
        )
        _check_carry(carry, after, body)
        _check_effects(body, tensors)
        _check_inner_gradients(body, tensors)
        _check_draws(body, found.binding.guard.generators)
        if not (body.count and body.outputs):
            return None
        return _Captured(body, {at: tensors[at] for at in (*body.written, *body.shared)}, after, y)


def _run(captured: _Captured, carry: list[Tensor], xs: list[Tensor], span: Span) -> tuple[Any, Any]:
    body, hidden = captured.body, captured.hidden
    saved = [
        each
        if (i := body.captured.input_of[at]) is None or at in body.captured.returned
        else to_save(body.captured, i, each)
        for at, each in hidden.items()
    ]
    carry, xs = ([each.clone() if each.is_inference() else each for each in part] for part in (carry, xs))
    count = len(body.written)
    with no_torch_function():
        results = loop(body, span, [*carry, *saved[:count], *xs, *saved[count:]])
    for at, value in zip(body.written, results[len(carry) :], strict=False):
        hidden[at].copy_(value)
    leaves = [
        torch.tensor(each).repeat(span.length) if isinstance(each, numbers.Number) else each
        for each in captured.y.leaves
    ]
    return captured.carry.rebuild(results[: len(carry)]), captured.y.rebuild(results[body.carried :], leaves)


def _check_carry(before: Flat, after: Flat, body: Body) -> None:
    """The next step must be the very call that was captured."""
    if before.spec.paths() != after.spec.paths() or before.spec != after.spec:
        raise RunAsIs("it returns the carry in other containers than it was given", "Make them the same.")
    for index, (old, new) in enumerate(zip(before.leaves, after.leaves, strict=True)):
        if index not in before.indices and old is not new and (atom_key(old) or 0) != atom_key(new):
            raise RunAsIs(f"{before.path(index)} changes, and is not a tensor", "Make it one.")
    if body.metas[: body.carried] != body.value_metas[: body.carried]:
        raise RunAsIs("it moves the carry to another device", "Start it there.")
    if body.captured.new_leaves:
        raise RunAsIs("it returns a new leaf tensor", "Use ftcheck.grad in place of requires_grad_().")


def _check_effects(body: Body, tensors: Sequence[Tensor]) -> None:
    given = body.carried - len(body.written) + body.scanned
    used = [*range(given), *body.written, *body.shared]
    if any(at < given for at in body.written):
        raise RunAsIs("it writes to its carry or its x", "Return a new tensor.")
    if overlap([tensors[at] for at in used], range(given, given + len(body.written))):
        raise RunAsIs("it writes to memory that it also reads as another tensor", "Use a clone().")


def _check_inner_gradients(body: Body, tensors: Sequence[Tensor]) -> None:
    """`torch.autograd.grad` in a step would follow the graph back through earlier steps, and a rolled one cannot."""
    captured, carried = body.captured, body.carried - len(body.written)
    wanted = [captured.inputs[i] for i in captured.differentiated]
    upstream = {body.count + i for i, _ in captured.edges.upstream}
    outputs = body.outputs[:carried]
    is_apart = lambda at: (
        outputs[at] >= body.count and outputs[at] not in upstream and outputs.count(outputs[at]) == 1
    )
    if wanted and not (
        all(at < carried and is_apart(at) and tensors[at].requires_grad for at in wanted)
        and all(sum(each is tensors[at] for each in tensors) == 1 for at in wanted)
        and not is_entangled([tensors[at] for at in wanted], tensors)
    ):
        raise RunAsIs("its torch.autograd.grad may reach into earlier steps", "Use ftcheck.grad.")


def _check_draws(body: Body, generators: Sequence[Any]) -> None:
    graph = body.captured.graph
    drawing = [node for node in graph.module.graph.nodes if nodes.draws(node) and node.target is not DRAW]
    drawn = [
        value
        for node in drawing
        for each in (node, *node.users)
        if each is node or nodes.storage_of(node) is None
        if isinstance(value := each.meta.get("val"), Tensor)
    ]
    if not all(
        each.is_contiguous() for each in drawn
    ):  # torch.func and plain autograd would lay them out differently
        raise RunAsIs("it draws random numbers for a tensor that is not contiguous", "Call contiguous() first.")
    if (
        body.draws
        and is_recorded()
        and (generators or len(graph.devices | {each.device for each in drawn}) > 1)
    ):
        raise RunAsIs(
            "it may draw from another generator than the default of its device", "Pass the noise in as xs."
        )
