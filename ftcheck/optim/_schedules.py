"""Learning rates as functions of the step."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ftcheck.optim._numbers import Scalar, checked, like


def warmup_cosine_decay_schedule(
    init_value: Scalar, peak_value: Scalar, warmup_steps: Scalar, decay_steps: Scalar, end_value: Scalar = 0.0
) -> Callable[[int | Tensor], Tensor]:
    """A straight rise and then half a cosine, as in optax. With 0 at both ends, it is transformers' schedule.

    Args:
        init_value: The rate at step 0.
        peak_value: The rate at the end of the warm-up.
        warmup_steps: How long the warm-up takes.
        decay_steps: The step at which the decay ends. It counts the warm-up too.
        end_value: The rate from then on.

    Returns:
        A function from the step to the rate, to pass as an optimizer's `lr`.

    >>> schedule = warmup_cosine_decay_schedule(0.0, 1.0, warmup_steps=2, decay_steps=6)
    >>> [round(schedule(step).item(), 2) for step in range(8)]
    [0.0, 0.5, 1.0, 0.85, 0.5, 0.15, 0.0, 0.0]
    """
    names = "init_value", "peak_value", "warmup_steps", "decay_steps", "end_value"
    given = zip(names, (init_value, peak_value, warmup_steps, decay_steps, end_value), strict=True)
    options = [checked(value, f"warmup_cosine_decay_schedule: {name}") for name, value in given]
    if all(isinstance(count, float) for count in options[2:4]) and decay_steps <= warmup_steps:
        raise ValueError(
            f"warmup_cosine_decay_schedule: decay_steps counts the warm-up too, so it must exceed "
            f"{warmup_steps}, got {decay_steps}"
        )

    def schedule(step: int | Tensor) -> Tensor:
        step = torch.as_tensor(step)
        step = step.to(torch.float32 if step.device.type == "mps" else torch.float64)
        first, peak, warmup, total, last = (like(option, step) for option in options)
        rise = first + (peak - first) * step / (warmup + (warmup == 0))
        progress = ((step - warmup) / (total - warmup)).clamp(0, 1)
        return torch.where(step < warmup, rise, last + (peak - last) * (1 + (math.pi * progress).cos()) / 2)

    return schedule
