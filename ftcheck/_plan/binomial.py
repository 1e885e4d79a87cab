"""The binomial schedule of Griewank and Walther ("Algorithm 799: revolve", 2000).

Of all ways to reverse a loop with a given number of checkpoints, it repeats the fewest steps.
"""

import itertools
import math
from collections.abc import Iterator


def repeats(length: int, checkpoints: int) -> int:
    """How often the most repeated step runs before its own backward."""
    return next(sweeps for sweeps in range(length) if math.comb(checkpoints + sweeps, checkpoints) >= length)


def first_segment(length: int, checkpoints: int) -> int:
    """How many steps to take before the next checkpoint."""
    sweeps = repeats(length, checkpoints)
    share = -(-length * sweeps // (checkpoints + sweeps))  # so that all segments have room to spare alike
    return min(share, length - math.comb(checkpoints + sweeps - 2, checkpoints - 1))


def segments(length: int, checkpoints: int) -> Iterator[int]:
    """The lengths between the checkpoints of the forward pass. Each has one checkpoint less than the last."""
    while length > 0:
        yield (steps := first_segment(length, checkpoints) if length > 1 else 1)
        length, checkpoints = length - steps, checkpoints - 1


def fewest_checkpoints(length: int, sweeps: int) -> int:
    """With which no step is repeated more often than this."""
    return next(count for count in itertools.count(1) if math.comb(count + sweeps, count) >= length)
