"""`scan`: a loop whose backward pass holds a bounded number of carries. It is rolled where it can be."""

from collections.abc import Callable
from typing import Any, TypeVar

from ftcheck._control import structure
from ftcheck._control.checkpoints import MOST_SWEEPS, usual_count, with_room_for
from ftcheck._control.progress import Progress
from ftcheck._control.rolled.roller import Roller
from ftcheck._control.span import Span
from ftcheck._control.unrolled import unrolled
from ftcheck._jit.step import StepFunction
from ftcheck._plan.binomial import fewest_checkpoints
from ftcheck._transforms.common import check_callable, check_count
from ftcheck._util.interrupts import entry_point
from ftcheck._util.trees import Flat

Carry = TypeVar("Carry")


@entry_point
def scan(
    step: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    *,
    checkpoints: int | None = None,
    progress: bool = False,
) -> tuple[Carry, Any]:
    """Loop `carry, y = step(carry, x)` over the first dimension of `xs`.

    If `step` is jitted, or the scan is inside `jit`, the loop is rolled: the step is captured once, and only
    the checkpoints and the ys grow with the length. Any other step is called once for each element.

    Args:
        step: Its carry must keep its structure, shapes and dtypes.
        init: The first carry.
        xs: A pytree of tensors of one length, or None with `length`.
        length: The number of steps.
        reverse: Go from the last element to the first. The ys stay in the order of `xs`.
        checkpoints: The most carries to hold for the backward pass. The default is 1.5 log2(length). A
            rolled loop holds up to sqrt(2 length) + 16 as long as they fit in 52 MiB.
        progress: Show on stderr how far the forward and the backward pass have come.

    Returns:
        `(carry, ys)`: the last carry, and the ys stacked along a new first dimension.

    >>> scan(lambda total, x: (total + x, total), torch.tensor(0), torch.tensor([1, 2, 3]))
    (tensor(6), tensor([0, 1, 3]))
    """
    check_callable(step, "scan", "step")
    check_count(length, "scan: length", 0)
    check_count(checkpoints, "scan: checkpoints", 1)
    if not isinstance(progress, bool):
        raise TypeError(f"scan: progress must be a bool, got {progress!r}")
    flat = structure.flat_xs(xs)
    length, checkpoints = int(structure.length_of(flat, length)), checkpoints and int(checkpoints)
    if length == 0:
        return init, structure.no_ys(step, init, flat)
    if checkpoints is not None and checkpoints < (least := fewest_checkpoints(length, MOST_SWEEPS)):
        raise ValueError(
            f"scan: checkpoints={checkpoints} would repeat some of {length} steps more than {MOST_SWEEPS} "
            f"times. Pass at least {least}."
        )
    count = checkpoints or usual_count(length)
    span = Span(0, length, count, reverse, Progress(length, progress))
    if (function := StepFunction.of(step)) is None:
        return unrolled(step, init, flat, span)
    return Roller(step, function).scan(
        init, flat, span if checkpoints else with_room_for(Flat(init, "carry"), span)
    )
