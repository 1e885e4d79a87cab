"""Power series whose coefficients are computed on demand, and the pointwise functions of those."""

import math
from collections.abc import Callable
from functools import reduce
from operator import add
from typing import Any

import torch
from torch import Tensor


class Series:
    """Each coefficient is a tensor or a number, and may depend on the lower ones of the same series."""

    def __init__(self, coefficient: Callable[[int], Any], made: list["Series"]) -> None:
        self._coefficient, self._known, self._made = coefficient, list[Any](), made
        made.append(self)

    def __getitem__(self, n: int) -> Any:
        while len(self._known) <= n:
            self._known.append(self._coefficient(len(self._known)))
        return self._known[n]

    def release(self) -> None:
        """Of all that have been computed from the same input. They refer to each other in cycles."""
        made = self._made
        while made:
            vars(made.pop()).clear()

    def _new(self, coefficient: Callable[[int], Any]) -> "Series":
        return Series(coefficient, self._made)

    def map(self, linear: Callable[[Any], Any]) -> "Series":
        return self._new(lambda n: linear(self[n]))

    def joined(self, other: "Series", linear: Callable[[Any, Any], Any]) -> "Series":
        return self._new(lambda n: linear(self[n], other[n]))

    def __add__(self, other: "Series | float") -> "Series":
        if isinstance(other, Series):
            return self.joined(other, add)
        return self._new(lambda n: self[n] if n else self[0] + other)

    def __mul__(self, other: "Series | float") -> "Series":
        if other is self:  # each product but the middle one comes twice
            return self._new(self._square)
        if isinstance(other, Series):
            return self._new(lambda n: _sum_of_products((self[j], other[n - j]) for j in range(n + 1)))
        return self.map(lambda coefficient: coefficient * other)

    def _square(self, n: int) -> Any:
        half = _sum_of_products((self[j], self[n - j]) for j in range((n + 1) // 2))
        return _sum_of_products([(half, 2), (self[n // 2], 0 if n % 2 else self[n // 2])])

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> "Series":
        return self * -1 + other

    def __rtruediv__(self, other: float) -> "Series":
        lower = lambda n: _sum_of_products((self[j], inverse[n - j]) for j in range(1, n + 1))
        inverse: Series = self._new(lambda n: -inverse[0] * lower(n) if n else 1 / self[0])
        return inverse if other == 1 else inverse * other

    def through(self, value: Tensor, slope: Callable[["Series"], "Series"]) -> "Series":
        """The y that starts at `value` and has y' = slope(y) x', where x is this series."""
        rate = self._new(lambda n: self[n + 1] * (n + 1) if n else self[1])
        product = self._new(lambda n: _sum_of_products((rate[j], slopes[n - j]) for j in range(n + 1)))
        y = self._new(lambda n: value if not n else product[n - 1] / n if n > 1 else product[0])
        slopes = slope(y)
        return y

    def later(self, make: Callable[[], "Series"]) -> "Series":
        """For a series that is defined by way of the one that is being made."""
        return self._new(lambda n: make()[n])


def _sum_of_products(pairs: Any) -> Any:
    is_number = lambda factor, number: not isinstance(factor, Tensor) and factor == number
    terms = [
        a if is_number(b, 1) else b if is_number(a, 1) else a * b
        for a, b in pairs
        if not (is_number(a, 0) or is_number(b, 0))
    ]
    return reduce(add, terms) if terms else 0


def _exp(x: Series) -> Series:
    return x.through(x[0].exp(), lambda y: y)


def _pair(x: Series, first: Tensor, second: Tensor, sign: int) -> Series:
    """The first of two functions that are each other's slopes, as sin and cos are up to a sign."""
    other = x.later(lambda: partner)
    y = x.through(first, lambda _: other)
    partner = x.through(second, lambda _: y * sign)
    return y


def power(x: Series, exponent: float) -> Series:
    """It divides by x only where the derivative does, so a zero gives no NaN before it must."""
    if exponent in (0, 1):
        return x if exponent else x * 0 + 1
    if exponent > 0 and exponent == int(exponent):
        half = power(x, exponent // 2)
        return half * half * x if exponent % 2 else half * half
    if exponent > 1:
        return x.through(x[0] ** exponent, lambda _: exponent * power(x, exponent - 1))
    return x.through(x[0] ** exponent, lambda y: exponent * (y * (1 / x)))


def _sigmoid(x: Series) -> Series:
    return x.through(x[0].sigmoid(), lambda y: y * (1 - y))


def _tanh(x: Series) -> Series:
    return x.through(x[0].tanh(), lambda y: 1 - y * y)


def _erf(x: Series) -> Series:
    return x.through(x[0].erf(), lambda _: 2 / math.sqrt(math.pi) * _exp(-1 * (x * x)))


def _where(is_first: Tensor, first: Series, second: Series) -> Series:
    like = lambda value: torch.as_tensor(value, dtype=first[0].dtype, device=is_first.device)
    return first.joined(second, lambda a, b: like(a).where(is_first, like(b)))


def _softplus(x: Series, beta: float = 1, threshold: float = 20) -> Series:
    smooth = x.through(torch.nn.functional.softplus(x[0], beta, threshold), lambda _: _sigmoid(x * beta))
    return _where(x[0] * beta > threshold, x, smooth)


def _gelu(x: Series, approximate: str = "none") -> Series:
    if approximate == "tanh":
        return 0.5 * x * (1 + _tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * power(x, 3))))
    return 0.5 * x * (1 + _erf(x * math.sqrt(0.5)))


def _elu(x: Series, alpha: float = 1, scale: float = 1, rate: float = 1) -> Series:
    """As in torch, at zero it has its left slope and no curvature. Further right, exp might overflow."""
    is_negative = x[0] < 0
    curved = alpha * _exp(_where(is_negative, x * rate, x.map(lambda _: 0)))
    return scale * _where(is_negative, curved, _where(x[0] > 0, x, x * (alpha * rate)))


def _celu(x: Series, alpha: float = 1) -> Series:
    return _elu(x, alpha, 1, 1 / alpha)


def _by_slope(slope: Callable[[Series], Series]) -> Callable[[Series], Series]:
    """For the tables alone, since its coefficient 0 is a stand-in."""
    return lambda x: x.through(x[0], lambda _: slope(x))


# Each takes the op's own further arguments. The value comes from the op itself, so coefficient 0 of what
# an entry returns may be off.
HOLOMORPHIC: dict[str, Callable[..., Series]] = {
    "exp": _exp,
    "expm1": _exp,
    "exp2": lambda x: _exp(x * math.log(2)),
    "log": _by_slope(lambda x: 1 / x),
    "log2": _by_slope(lambda x: 1 / math.log(2) / x),
    "log10": _by_slope(lambda x: 1 / math.log(10) / x),
    "log1p": _by_slope(lambda x: 1 / (1 + x)),
    "sin": lambda x: _pair(x, x[0].sin(), x[0].cos(), -1),
    "cos": lambda x: _pair(x, x[0].cos(), -x[0].sin(), -1),
    "tan": lambda x: x.through(x[0].tan(), lambda y: 1 + y * y),
    "sinh": lambda x: _pair(x, x[0].sinh(), x[0].cosh(), 1),
    "cosh": lambda x: _pair(x, x[0].cosh(), x[0].sinh(), 1),
    "tanh": _tanh,
    "sigmoid": _sigmoid,
    "reciprocal": lambda x: 1 / x,
    "square": lambda x: x * x,
    "sqrt": lambda x: power(x, 0.5),
    "rsqrt": lambda x: power(x, -0.5),
}
REAL: dict[str, Callable[..., Series]] = {
    "asin": _by_slope(lambda x: power(1 - x * x, -0.5)),
    "acos": _by_slope(lambda x: -1 * power(1 - x * x, -0.5)),
    "atan": _by_slope(lambda x: 1 / (1 + x * x)),
    "asinh": _by_slope(lambda x: power(1 + x * x, -0.5)),
    "acosh": _by_slope(lambda x: power(x * x + -1, -0.5)),
    "atanh": _by_slope(lambda x: 1 / (1 - x * x)),
    "erf": _erf,
    "erfc": lambda x: -1 * _erf(x),
    "softplus": _softplus,
    "log_sigmoid": _by_slope(lambda x: _sigmoid(-1 * x)),
    "silu": lambda x: x * _sigmoid(x),
    "mish": lambda x: x * _tanh(_softplus(x)),
    "gelu": _gelu,
    "elu": _elu,
    "celu": _celu,
    "selu": lambda x: _elu(x, 1.6732632423543772, 1.0507009873554805),
}
POWERS = {"log", "log2", "log10", "reciprocal", "sqrt", "rsqrt"}
