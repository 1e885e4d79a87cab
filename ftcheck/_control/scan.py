"""`scan`: a loop whose backward pass holds a bounded number of carries. It is rolled where it can be."""

import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from ftcheck._control import structure
from ftcheck._control.callbacks import Callback
from ftcheck._control.capture import function_for
from ftcheck._control.checkpoints import MOST_SWEEPS, most_useful, usual_count, with_room_for
from ftcheck._control.progress import Progress
from ftcheck._control.rolled.roller import Roller
from ftcheck._control.span import Offload, Span
from ftcheck._control.stream import Stream, with_batches
from ftcheck._control.unrolled import unrolled
from ftcheck._jit.step import StepFunction, current_watch, split_jit, who_must_see_each_op
from ftcheck._plan.binomial import fewest_checkpoints
from ftcheck._rules.routing import ExactLayers
from ftcheck._torch.dispatch import is_tracing
from ftcheck._torch.overrides import find_mode
from ftcheck._transforms.common import check_callable, check_count
from ftcheck._transforms.taylor.yielding import leave_taylor_mode
from ftcheck._util.interrupts import entry_point
from ftcheck._util.trees import Flat
from ftcheck.errors import RematError

Carry = TypeVar("Carry")

_LONGEST_IN_TAYLOR_MODE = 32  # steps, which it unrolls. A longer loop is rolled, under nested jvps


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
    callback: Callable[[int, Any], object] | None = None,
    offload: str | os.PathLike[str] | None = None,
    resume: bool = False,
) -> tuple[Carry, Any]:
    """Loop `carry, y = step(carry, x)` over the first dimension of `xs`.

    If `step` is jitted, or the scan is inside `jit`, the loop is rolled: the step is captured once, and only
    the checkpoints and the ys grow with the length. Any other step is called once for each element.

    Args:
        step: Its carry must keep its structure, shapes and dtypes.
        init: The first carry.
        xs: A pytree of tensors and streams of one length, or None with `length`.
        length: The number of steps.
        reverse: Go from the last element to the first. The ys stay in the order of `xs`.
        checkpoints: The most carries to hold for the backward pass. The default is 1.5 log2(length). A
            rolled loop holds up to sqrt(2 length) + 16 as long as they fit in 52 MiB.
        progress: Show on stderr how far the forward and the backward pass have come.
        callback: Is given the index and the `y` of each step, once for each call of the scan.
        offload: "cpu" keeps the checkpoints in pinned host memory, and a path in files in that folder. The
            loop is then rolled, and holds sqrt(2 length) + 16 of them by default.
        resume: Keep the files if the run is killed or fails, and go on from them when it is started again.

    Returns:
        `(carry, ys)`: the last carry, and the ys stacked along a new first dimension.

    Note:
        A loop is also unrolled if its step returns a new leaf, reads a `requires_grad` that changes, calls
        `torch.autograd.grad` for anything but a carry that needs a gradient, writes a differentiated value to
        a closed-over tensor, hands on a differentiated half-precision tensor unchanged, or draws random
        numbers with a transposed or expanded carry or x. Inside `jit` or `remat`, it must draw from its
        device's default generator. Finding out may call the step once more, with its changes to Python state
        undone.

        A rolled loop takes the slower way of reverse over reverse for dropout on a tensor that is not
        contiguous, for a carry that loses its batch or gains it in a step with a custom backward, and on a
        GPU for dropout with attention or a recurrent layer whose weights have `requires_grad`. That way takes
        more checkpoints than you ask for if it would repeat a step more than eight times.

        The results of a rolled loop are new tensors. Inside `jit` or `remat`, a higher derivative gives zeros
        where autograd would give None, and a sparse gradient comes out dense. At length 0, the step is tried
        on fake tensors for the shape of `ys`, which is None if that needs data.

    >>> scan(lambda total, x: (total + x, total), torch.tensor(0), torch.tensor([1, 2, 3]))
    (tensor(6), tensor([0, 1, 3]))
    """
    check_callable(step, "scan", "step")
    check_count(length, "scan: length", 0)
    check_count(checkpoints, "scan: checkpoints", 1)
    for name, flag in (("progress", progress), ("resume", resume)):
        if not isinstance(flag, bool):
            raise TypeError(f"scan: {name} must be a bool, got {flag!r}")
    if callback is not None:
        check_callable(callback, "scan", "callback")
    folder, flat = _folder_of(offload, resume), structure.flat_xs(xs)
    length, checkpoints = int(structure.length_of(flat, length)), checkpoints and int(checkpoints)
    if length > _LONGEST_IN_TAYLOR_MODE and (is_tracing() or split_jit(step)[1]):
        leave_taylor_mode()
    function = StepFunction.of(step) or (None if offload is None else _to_offload(step))
    if streams := {i: leaf for i, leaf in enumerate(flat.leaves) if type(leaf) is Stream}:
        indices = torch.arange(length, device="cpu")
        flat = structure.flat_xs(
            flat.spec.unflatten(indices if i in streams else x for i, x in enumerate(flat.leaves))
        )
        step = partial(with_batches, step, streams)
        function = function and function._replace(fn=partial(with_batches, function.fn, streams))
    if length == 0:
        return init, None if streams else structure.no_ys(step, init, flat)
    if checkpoints is not None and checkpoints < (least := fewest_checkpoints(length, MOST_SWEEPS)):
        raise ValueError(
            f"scan: checkpoints={checkpoints} would repeat some of {length} steps more than {MOST_SWEEPS} "
            f"times. Pass at least {least}."
        )
    count = checkpoints or usual_count(length)
    span = Span(0, length, count, reverse, Progress(length, progress))
    if callback is not None:
        if (watch := current_watch()) is not None:
            watch.will_call(callback)
        span = span._replace(callback=Callback(callback, length, reverse))
    if function is None:
        return unrolled(step, init, flat, span)
    carry = Flat(init, "carry")
    if folder is not None or (offload is not None and not all(tensor.is_cpu for tensor in carry.tensors)):
        is_under_grad = bool((routing := find_mode(ExactLayers)) and routing.grad_levels)
        span = span._replace(offload=Offload(folder, checkpoints or most_useful(length), resume, is_under_grad))
    return Roller(step, function).scan(init, flat, span if checkpoints else with_room_for(carry, span))


def _folder_of(offload: object, resume: bool) -> Path | None:
    if not isinstance(offload, str | os.PathLike | torch.device | None):
        raise TypeError(f'scan: offload must be "cpu", a folder or None, got {offload!r}')
    name = str(offload).strip().lower() if isinstance(offload, str | torch.device) else None
    if name is not None and re.fullmatch(r"|disk|host|(cuda|gpu|mps|xpu|meta|cpu(?=:))(:\d+)?", name):
        raise ValueError(
            f'scan: offload must be "cpu" or a folder, got {offload!r}. For a folder, write "./{name}".'
        )
    if offload is not None and name != "cpu":
        return Path(offload)  # type: ignore[arg-type]
    if resume:
        raise ValueError("scan: resume=True needs a folder as offload")
    return None


def _to_offload(step: Callable[..., Any]) -> StepFunction:
    """Only a rolled loop knows its checkpoints from the other tensors that a backward pass needs."""
    if (function := function_for(step, "scan")) is None:
        raise RematError(f"scan: offload needs a rolled loop, and {who_must_see_each_op()} must see each op")
    return function
