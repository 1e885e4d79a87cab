"""The binomial schedule: how to reverse a loop while holding only a few of its carries.

A backward pass needs the carries last to first, and a loop makes them first to last. So it holds some, the
checkpoints, and gets each other one by repeating steps from the checkpoint before it. Here are 6 steps with 2
checkpoints. An `o` is a checkpoint, a `-` is a step, and a `<` is the backward pass of a step, which runs that
step too:

    step       0 1 2 3 4 5
    forward    o - - o - -      the first carry is always a checkpoint
    backward         o - <      from the last checkpoint to the last step
                     o <
                     <          which frees that checkpoint
               o - o            so it can be laid down again
                   <
               o <
               <

With c checkpoints and no step repeated more than r times, the longest loop that can be reversed has C(c + r, c)
steps. To see why, put a checkpoint after the first segment. The steps after it have c - 1 checkpoints left and
all r repeats. The steps before it have all c again, but have used up one repeat. That is Pascal's rule, and
`first_segment` cuts a loop so that both sides obey it. No other schedule repeats fewer steps.

The bound is Griewank's ("Achieving logarithmic growth of temporal and spatial complexity in reverse automatic
differentiation", 1992). The schedule is from Griewank and Walther ("Algorithm 799: revolve", 2000).
"""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache


def longest(checkpoints: int, sweeps: int) -> int:
    """The most steps that can be reversed with none repeated more often than this."""
    return math.comb(checkpoints + sweeps, checkpoints)


def repeats(length: int, checkpoints: int) -> int:
    """How often the most repeated step runs before its own backward."""
    return next(sweeps for sweeps in range(length) if longest(checkpoints, sweeps) >= length)


@lru_cache(maxsize=4096)  # a sweep asks at every step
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
    return next(count for count in itertools.count(1) if longest(count, sweeps) >= length)
