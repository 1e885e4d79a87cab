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


def adaptive_step(field: Callable, lib: Any, state: Any) -> Any:
    """One attempt of Bogacki and Shampine's method. `state` is the time, the point and the step's size."""
    time, y, size = state
    size = lib.minimum(size, 1 - time)
    first = field(y)
    second = field(y + size / 2 * first)
    third = field(y + 3 * size / 4 * second)
    new = y + size * (2 * first + 3 * second + 4 * third) / 9
    error = size * (-5 * first / 72 + second / 12 + third / 9 - field(new) / 8)
    ratio = lib.stop_gradient(lib.abs(error).max()) / 1e-4
    factor = lib.clip(0.9 * (ratio + 1e-9) ** (-1 / 3), 0.2, 5)
    return lib.where(ratio <= 1, time + size, time), lib.where(ratio <= 1, new, y), size * factor


def flow_loss(lib: Any, params: Any, starts: Any) -> Any:
    """Of a neural ODE, at time 1. Each example takes steps of its own."""
    field = lambda y: 4 * lib.tanh(lib.tanh(y @ params[0]) @ params[1]) @ params[2]
    step = lambda state: adaptive_step(field, lib, state)
    solve = lambda y: lib.while_loop(lambda state: state[0] < 1, step, (0.0, y, 0.1))[1]
    return (lib.vmap(solve)(starts) ** 2).mean()


def equilibrium_loss(lib: Any, weight: Any, inputs: Any) -> Any:
    """Of the fixed point of one layer, for each example."""

    def solve(x: Any) -> Any:
        layer = lambda z: lib.tanh(z @ weight + x)
        is_moving = lambda pair: lib.abs(pair[0] - pair[1]).max() > 1e-5
        iterate = lambda z: lib.iterate(is_moving, lambda pair: (layer(pair[0]), pair[0]), (layer(z), z))[0]
        return lib.root(lambda z: layer(z) - z, iterate, 0 * x)

    return (lib.vmap(solve)(inputs) ** 2).mean()


def field(tanh: Callable, params: Any, x: Any) -> Any:
    """A network with no bias in its last layer, on which no derivative along x would depend."""
    *hidden, last = params
    for weight, bias in hidden:
        x = tanh(x @ weight + bias)
    return x @ last
