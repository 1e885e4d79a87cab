"""The steps of the loops, written once for torch and JAX."""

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


def regression_loss(params: Any, x: Any, y: Any, tanh: Callable) -> Any:
    """Of a small network, whose `params` are each layer's weight and bias."""
    *hidden, (last, offset) = params
    for weight, bias in hidden:
        x = tanh(x @ weight + bias)
    return ((x @ last + offset - y) ** 2).mean()


def sgd(params: Any, gradients: Any, rate: Any) -> Any:
    return [
        tuple(p - rate * g for p, g in zip(*pair, strict=True)) for pair in zip(params, gradients, strict=True)
    ]


def adapted_loss(loss: Callable, grad: Callable, params: Any, x: Any, y: Any) -> Any:
    """One task of MAML: two steps on the first half of its points, and the loss on the second."""
    for _ in range(2):
        params = sgd(params, grad(loss)(params, x[0], y[0]), 0.01)
    return loss(params, x[1], y[1])
