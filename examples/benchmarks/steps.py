"""The two steps of the long loops, written once for torch and JAX."""

from collections.abc import Callable
from typing import Any


def adam(state: Any, gradients: Any, sqrt: Callable) -> Any:
    """Without the correction for bias. `state` is the parameters and their two moments."""
    params, means, squares = state
    means = [0.9 * mean + 0.1 * g for mean, g in zip(means, gradients, strict=True)]
    squares = [0.99 * square + 0.01 * g * g for square, g in zip(squares, gradients, strict=True)]
    return (
        [p - 1e-4 * m / sqrt(s + 1e-6) for p, m, s in zip(params, means, squares, strict=True)],
        means,
        squares,
    )


def burgers(u: Any, roll: Callable) -> Any:
    """One explicit step of the viscous Burgers equation on a ring, by central differences."""
    left, right = roll(u, 1), roll(u, -1)
    return u + 0.05 * (0.5 * (left - 2 * u + right) - u * (right - left) / 2)
