"""Capture the step of a scan and roll the loop, or else unroll it."""

import inspect
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ftcheck._guard.failures import RunAsIs
from ftcheck._guard.signature import Meta, is_plain, meta_of
from ftcheck._guard.watch import traced_by
from ftcheck._jit.arguments import Arguments
from ftcheck._jit.cache import Cache
from ftcheck._jit.jit import check_derivable, must_see_each_op, split_jit, to_save
from ftcheck._jit.watch import Options, current_watch
from ftcheck._program.program import Mask
from ftcheck._program.writes import watch_inputs
from ftcheck._scan import checks, structure
from ftcheck._scan.body import Body
from ftcheck._scan.rolled import loop
from ftcheck._scan.span import Span
from ftcheck._scan.unrolled import unrolled
from ftcheck._tape.scopes import name_of
from ftcheck._torch.dispatch import Bare, no_torch_function
from ftcheck._torch.functorch import down_to
from ftcheck._transforms.copies import function_of
from ftcheck._transforms.remat import split_region
from ftcheck._util.state import is_capturing
from ftcheck._util.trees import Flat, key_orders

_STEP_SHARE = 0.5  # of a budget


class _Captured(NamedTuple):
    """A step that can be rolled."""

    body: Body
    tensors: list[Tensor]  # the first carry, the xs, and the hidden inputs
    carry: Flat  # these two are the structures that it returns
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
            inner, region = split_region(step) if inspect.isfunction(function_of(step)) else (step, None)
            # A rolled loop recomputes its step in any case.
            fn, jit = split_jit(step if region is None or region.verify else inner)
        if must_see_each_op() or (jit is not None and jit.verifies):
            return None
        outer = None if (watch := current_watch()) is None else watch.options
        if jit is not None and not (outer and outer.budget):
            return cls(step, fn, jit.cache, True)
        if outer is None:
            return None
        options = Options(outer.backend, outer.budget and outer.budget.part(_STEP_SHARE), allows_logs=False)
        return cls(step, step if jit is None else fn, Cache(options, None), False)

    def scan(self, init: Any, xs: Flat, span: Span, is_first: bool = True) -> tuple[Any, Any]:
        carry, captured, failure = Flat(init, "carry"), None, None
        may_peel = is_first and span.length > 1
        if may_peel and any(isinstance(leaf, numbers.Number) for leaf in carry.leaves):
            return self._peel(init, xs, span)
        try:
            with traced_by(None), no_torch_function():
                captured = self._capture(carry, xs)
        except RunAsIs as error:  # a copy, without the frames and fake tensors of its traceback
            failure = RunAsIs(error.cause, error.advice, quiet=error.quiet)
        except Exception as error:
            failure = RunAsIs.because_of(error)
        if captured is not None:
            return _run(captured, span)
        if may_peel and failure is not None and failure.quiet:
            return self._peel(init, xs, span)
        result = unrolled(self.step, init, xs, span)
        if failure is not None and self.is_jitted:  # only now is it sure that the fault is not the step's own
            self.cache.warnings.once(
                name_of(getattr(self.fn, "func", self.fn)), failure, "is called for each element of its scan"
            )
        return result

    def _peel(self, init: Any, xs: Flat, span: Span) -> tuple[Any, Any]:
        """Take the first step alone: it may turn numbers into tensors, reorder a dict or fill a cache."""
        first, rest = span.split([1, span.length - 1])
        its_xs, later_xs = span.split_xs(xs.tensors, [first, rest])
        carry, y = structure.checked_step(self.step, init, xs.rebuild(each[0] for each in its_xs))
        copy, rest = structure.copied(y), rest._replace(checkpoints=span.checkpoints)
        span.progress.skip_the_first()
        carry, ys = self.scan(carry, structure.flat_xs(xs.rebuild(later_xs)), rest, is_first=False)
        return carry, structure.join(copy, ys, span.reverse)

    def _capture(self, before: Flat, xs: Flat) -> _Captured | None:
        given = [*before.tensors, *xs.tensors]
        if not all(map(is_plain, given)):
            return None
        if (found := self._find_steady(before, xs)) is None:
            return None
        body, hidden = found
        captured, tensors = body.captured, [*given, *hidden]
        if not all(map(is_plain, hidden)) or (body.draws and any(map(is_capturing, captured.graph.devices))):
            return None
        with down_to(0), Bare():
            metas = *body.metas[: body.visible], *body.metas[body.carried :]
            output = captured.output.rebuild(
                each._replace(device=torch.device("meta")).empty() for each in metas
            )
        after, y = structure.checked_result(before, output)
        if (
            key_orders(after) != key_orders(before.rebuild(before.tensors))
            or Flat(after, "carry").spec != before.spec
        ):
            raise RunAsIs("it changes the order or the class of a dict in the carry", "Keep them.", quiet=True)
        checks.carry(body, before, Flat(after, "carry"))
        checks.writes(body, tensors)
        checks.inner_gradients(body, tensors)
        checks.draws(body, tensors)
        return (
            _Captured(body, tensors, Flat(after, "carry"), Flat(y, "y"))
            if body.count and body.outputs
            else None
        )

    def _find_steady(self, carry: Flat, xs: Flat) -> tuple[Body, list[Tensor]] | None:
        """A capture that tracks each carry that needs a gradient at any step, with its hidden inputs."""
        bodies, tracked = {}, tuple(each.requires_grad for each in carry.tensors)
        while tracked not in bodies:
            if (found := self._find(carry, tracked, xs)) is None:
                return None
            bodies[tracked] = found
            tracked = tuple(found[0].results_require_grad[: len(tracked)])
            if not torch.is_grad_enabled():
                return found
        ever = tuple(map(any, zip(*bodies, strict=True)))
        if (found := bodies.get(ever) or self._find(carry, ever, xs)) is None:
            return None
        if any(body.captured.answers != found[0].captured.answers for body, _ in bodies.values()):
            raise RunAsIs("it reads a requires_grad that changes from step to step", "Pass a flag.", quiet=True)
        return found

    def _find(self, carry: Flat, tracked: Mask, xs: Flat) -> tuple[Body, list[Tensor]] | None:
        """For examples, each a tensor of its own in the one layout that all steps get."""
        with down_to(0), Bare():
            carried = [_example(meta_of(each), has) for each, has in zip(carry.tensors, tracked, strict=True)]
            x = [_example(meta_of(each).unstacked(), each.requires_grad) for each in xs.tensors]
        fn: Callable[..., Any] = self.fn
        args: tuple[Any, ...] = (carry.rebuild(carried), xs.rebuild(x))
        if type(bound := self.fn) is partial:  # its tensors are arguments then, so no cache holds on to them
            fn, args = _bound_step, (*args, bound.func, bound.args, bound.keywords)
        if (found := self.cache.find(Arguments(fn, args, {}))) is None:
            return None
        check_derivable(found.binding.captured)
        if len(found.binding.captured.returned) < len(carried):
            return None  # the unrolled loop will say what is wrong
        return Body(found.binding, found.tensors, len(carried), len(x)), found.tensors[len(carried) + len(x) :]


def _bound_step(carry: Any, x: Any, fn: Callable[..., Any], args: Any, keywords: Any) -> Any:
    return fn(*args, carry, x, **keywords)


def _example(meta: Meta, requires_grad: bool) -> Tensor:
    example = meta.packed().empty()
    example.requires_grad = requires_grad
    return example


def _laid_out_like(last: Tensor, first: Tensor) -> Tensor:
    """Most ops keep a layout such as channels_last, and a later `view` may rely on it."""
    if first.is_contiguous() or 0 in first.stride():
        return last
    order = sorted(range(first.dim()), key=first.stride, reverse=True)
    return last.permute(order).contiguous().permute([order.index(dim) for dim in range(first.dim())])


def _run(captured: _Captured, span: Span) -> tuple[Any, Any]:
    body, tensors = captured.body, captured.tensors
    with no_torch_function():
        inputs = [tensors[at].clone() if tensors[at].is_inference() else tensors[at] for at in body.order]
        for i, at in enumerate(body.sources):
            if body.order[at] >= body.visible + body.scanned and at not in body.outputs:  # a hidden input
                inputs[at] = to_save(body.captured, i, inputs[at])
        results = loop(body, span, inputs)
    watch_inputs([(inputs[at], is_saved) for at, is_saved in body.operands_saved().items()], results)
    for at, value in zip(body.written, results[body.visible :], strict=False):
        tensors[at].copy_(value)
    stacked = lambda leaf: torch.tensor(leaf).repeat(span.length) if isinstance(leaf, numbers.Number) else leaf
    ys = captured.y.rebuild(results[body.carried :], list(map(stacked, captured.y.leaves)))
    return captured.carry.rebuild(map(_laid_out_like, results[: body.visible], tensors)), ys
