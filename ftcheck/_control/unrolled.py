"""A loop that calls its step for each element: a nest of regions, laid out by the binomial schedule."""

from collections.abc import Callable
from typing import Any

from ftcheck._control import structure
from ftcheck._control.span import Span
from ftcheck._torch.autograd import next_sequence_number
from ftcheck._transforms.remat import rematerialize
from ftcheck._transforms.rounding import widen_sums
from ftcheck._util.trees import Flat
from ftcheck.policies import save_nothing


class _Unrolled:
    """The loop's state. No stack frame holds a carry, so only the checkpoints do."""

    def __init__(self, step: structure.Step, init: Any, xs: Flat, span: Span) -> None:
        self._step, self.carry, self._xs, self._span = step, init, xs, span
        self._slices = [tensor.unbind() for tensor in xs.tensors]  # indexing would make backward quadratic
        self.ys: list[Flat] = []

    def advance(self) -> None:
        span, step = self._span, len(self.ys)
        x = self._xs.rebuild(slices[span.index_of(step)] for slices in self._slices)
        self.carry, y = structure.checked_step(self._step, self.carry, x)
        self.ys.append(structure.copied(y))
        span.report(step, self.ys[-1].tensors, self.ys[-1])
        if span.progress.is_shown:
            span.progress.follow(span.start + step, [*Flat(self.carry, "carry").tensors, *self.ys[-1].tensors])


def in_regions(span: Span, advance: Callable[[], None], goes_on: Callable[[], bool] = lambda: True) -> None:
    """Call `advance` once for each step, for as long as the loop `goes_on`."""
    for part in span.split():
        if not goes_on():
            break
        body, args = (advance, ()) if part.length == 1 else (in_regions, (part, advance, goes_on))
        rematerialize(body, save_nothing, False, args, {})


def unrolled(step: structure.Step, init: Any, xs: Flat, span: Span) -> tuple[Any, Any]:
    start = next_sequence_number()
    loop = _Unrolled(step, init, xs, span)
    in_regions(span, loop.advance)
    results = loop.carry, structure.stack(loop.ys, span.reverse)
    widen_sums(results, start, span.length)
    return results
