"""How many checkpoints a loop holds, unless the user says."""

import math

from ftcheck._control.rolled.memory import carries_held
from ftcheck._control.span import Span
from ftcheck._jit.step import outer_budget
from ftcheck._plan.binomial import fewest_checkpoints
from ftcheck._torch import functorch
from ftcheck._util.trees import Flat

MOST_SWEEPS = 100  # each is one more level of nested regions
_CHECKPOINTS_SHARE = 0.35  # of a budget
_SMALL = 52 * 2**20  # bytes of checkpoints that are not worth a repeated step


def usual_count(length: int) -> int:
    return max(1, math.ceil(1.5 * math.log2(length)))


def most_useful(length: int) -> int:
    """With sqrt(2 length) no step is repeated twice, and the rest is for residuals."""
    return math.isqrt(2 * length) + 16


def with_room_for(carry: Flat, span: Span) -> Span:
    """As many as fit in a little memory, or in a share of a budget."""
    size = sum(tensor.numel() * tensor.element_size() for tensor in carry.tensors) * (
        functorch.batch_size() or 1
    )
    useful, order = most_useful(span.length), functorch.derivative_count()
    if order - (tangents := len(functorch.jvp_levels())) <= 1:  # a sweep, whose carry has the tangents too
        size, order = size << tangents, 1
    if (budget := outer_budget()) is None:
        return span._replace(checkpoints=max(span.checkpoints, min(_SMALL // max(size, 1), useful)))
    room = budget.limit * _CHECKPOINTS_SHARE / max(size, 1)
    counts = range(fewest_checkpoints(span.length, MOST_SWEEPS // 4), useful + 1)
    held = {count: carries_held(span.length, count, order) for count in counts}
    least = min(held.values())
    grown = lambda growth: max(count for count in counts if held[count] <= max(room * growth, least))
    return span._replace(checkpoints=grown(1), grown=grown)
