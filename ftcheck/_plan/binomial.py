"""The binomial schedule of Griewank and Walther ("Algorithm 799: revolve", 2000).

Of all ways to reverse a loop with a given number of checkpoints, it repeats the fewest steps.
"""

import math


def repeats(length: int, checkpoints: int) -> int:
    """How often the most repeated step runs before its own backward."""
    return next(sweeps for sweeps in range(length) if math.comb(checkpoints + sweeps, checkpoints) >= length)


def first_segment(length: int, checkpoints: int) -> int:
    """How many steps to take before the next checkpoint."""
    sweeps = repeats(length, checkpoints)
    most = math.comb(checkpoints + sweeps - 1, checkpoints)
    return min(most, length - math.comb(checkpoints + sweeps - 2, checkpoints - 1))
