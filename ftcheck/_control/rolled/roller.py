"""Capture the step of a scan and roll the loop, or else unroll it."""

import numbers
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ftcheck._control import structure
from ftcheck._control.rolled import checks
from ftcheck._control.rolled.program import loop
from ftcheck._control.span import Span
from ftcheck._control.unrolled import unrolled
from ftcheck._guard.code.frames import traced_by
from ftcheck._guard.failures import Uncapturable, attempt
from ftcheck._guard.signature import is_plain
from ftcheck._jit.step import CapturedStep, StepFunction, outer_options
from ftcheck._program.meta import Meta, meta_of
from ftcheck._program.program import Mask
from ftcheck._program.writes import watch_inputs
from ftcheck._torch.dispatch import Bare, no_torch_function
from ftcheck._torch.functorch import down_to
from ftcheck._util.state import is_capturing
from ftcheck._util.trees import Flat, key_orders
from ftcheck.errors import RematError


class Rollable(NamedTuple):
    """A step that can be rolled."""

    step: CapturedStep
    tensors: list[Tensor]  # the first carry, the xs, and the hidden inputs
    carry: Flat  # these two are the structures that it returns
    y: Flat


class Roller(NamedTuple):
    """For a step that is jitted, or that is met during a capture."""

    step: structure.Step
    function: StepFunction

    def scan(self, init: Any, xs: Flat, span: Span, is_first: bool = True) -> tuple[Any, Any]:
        carry = Flat(init, "carry")
        may_peel = is_first and span.length > 1
        if may_peel and any(isinstance(leaf, numbers.Number) for leaf in carry.leaves):
            return self._peel(init, xs, span)
        captured, failure = attempt(partial(self.capture, carry, xs), Exception)
        if captured is not None:
            return run_rolled(captured, span)
        if may_peel and failure is not None and failure.quiet:
            return self._peel(init, xs, span)
        if span.offload is not None:
            failure = failure or Uncapturable(
                "it has a sparse tensor, or has failed before", "Use plain tensors."
            )
            if outer_options() is not None:
                raise failure
            raise RematError(
                f"scan: offload needs a step that can be captured, and{failure.where} {failure.cause}. "
                f"{failure.advice}"
            ) from failure.error
        return self.function.fall_back(partial(unrolled, self.step, init, xs, span), failure)

    def _peel(self, init: Any, xs: Flat, span: Span) -> tuple[Any, Any]:
        """Take the first step alone: it may turn numbers into tensors, reorder a dict or fill a cache."""
        first, rest = span.split([1, span.length - 1])
        its_xs, later_xs = span.split_xs(xs.tensors, [first, rest])
        carry, y = structure.checked_step(self.step, init, xs.rebuild(x[0] for x in its_xs))
        copy, rest = structure.copied(y), rest._replace(checkpoints=span.checkpoints)
        span.report(0, copy.tensors, copy)
        span.progress.skip_the_first()
        carry, ys = self.scan(carry, structure.flat_xs(xs.rebuild(later_xs)), rest, is_first=False)
        return carry, structure.join(copy, ys, span.reverse)

    def capture(self, before: Flat, xs: Flat) -> Rollable | None:
        given = [*before.tensors, *xs.tensors]
        if not all(map(is_plain, given)):
            return None
        if (found := self.find_steady(before, xs)) is None:
            return None
        step, hidden = found
        captured, tensors = step.captured, [*given, *hidden]
        with traced_by(None):
            cannot_draw_again = step.graph.draws and any(map(is_capturing, captured.graph.devices))
        if cannot_draw_again or not all(map(is_plain, hidden)):
            return None
        with down_to(0), Bare():
            metas = *step.outputs[: step.visible], *step.outputs[step.carried :]
            output = captured.output.rebuild(
                meta._replace(device=torch.device("meta")).empty() for meta in metas
            )
        after, y = structure.checked_result(before, output)
        if (
            key_orders(after) != key_orders(before.rebuild(before.tensors))
            or Flat(after, "carry").spec != before.spec
        ):
            raise Uncapturable(
                "it changes the order or the class of a dict in the carry", "Keep them.", quiet=True
            )
        checks.carry(step, before, Flat(after, "carry"))
        checks.writes(step, tensors)
        checks.inner_gradients(step, tensors)
        checks.draws(step, tensors)
        checks.effects(step)
        checks.shards(step, tensors)
        return (
            Rollable(step, tensors, Flat(after, "carry"), Flat(y, "y"))
            if step.operands and step.outputs
            else None
        )

    def find_steady(self, carry: Flat, xs: Flat) -> tuple[CapturedStep, list[Tensor]] | None:
        """A capture that tracks each carry that needs a gradient at any step, with its hidden inputs."""
        steps, tracked = {}, tuple(tensor.requires_grad for tensor in carry.tensors)
        while tracked not in steps:
            if (found := self._find(carry, tracked, xs)) is None:
                return None
            steps[tracked] = found
            tracked = tuple(found[0].outputs_require_grad[: len(tracked)])
            if not torch.is_grad_enabled():
                return found
        ever = tuple(map(any, zip(*steps, strict=True)))
        if (found := steps.get(ever) or self._find(carry, ever, xs)) is None:
            return None
        if any(step.captured.answers != found[0].captured.answers for step, _ in steps.values()):
            raise Uncapturable(
                "it reads a requires_grad that changes from step to step", "Pass a flag.", quiet=True
            )
        return found

    def _find(self, carry: Flat, tracked: Mask, xs: Flat) -> tuple[CapturedStep, list[Tensor]] | None:
        """For examples, each a tensor of its own in the one layout that all steps get."""
        with down_to(0), Bare():
            carried = [
                example(meta_of(tensor), has) for tensor, has in zip(carry.tensors, tracked, strict=True)
            ]
            x = [example(meta_of(tensor).unstacked(), tensor.requires_grad) for tensor in xs.tensors]
        return self.function.capture(carry.rebuild(carried), xs.rebuild(x), len(carried), len(x))


def example(meta: Meta, requires_grad: bool) -> Tensor:
    tensor = meta.packed().empty()
    tensor.requires_grad = requires_grad
    return tensor


def _laid_out_like(last: Tensor, first: Tensor) -> Tensor:
    """Most ops keep a layout such as channels_last, and a later `view` may rely on it."""
    if first.is_contiguous() or 0 in first.stride():
        return last
    order = sorted(range(first.dim()), key=first.stride, reverse=True)
    return last.permute(order).contiguous().permute([order.index(dim) for dim in range(first.dim())])


def run_rolled(captured: Rollable, span: Span) -> tuple[Any, Any]:
    step, tensors = captured.step, captured.tensors
    with no_torch_function():
        inputs = step.to_save(tensors)
        results = loop(step, span._replace(y=captured.y), inputs)
    with traced_by(None):
        watch_inputs(zip(inputs, step.is_saved, strict=True), results)
    written = slice(step.visible, step.carried)
    for tensor, value in zip(step.operands_among(tensors)[written], results[written], strict=True):
        tensor.copy_(value)
    stacked = lambda leaf: torch.tensor(leaf).repeat(span.length) if isinstance(leaf, numbers.Number) else leaf
    ys = captured.y.rebuild(results[step.carried :], list(map(stacked, captured.y.leaves)))
    return captured.carry.rebuild(map(_laid_out_like, results[: step.visible], tensors)), ys
