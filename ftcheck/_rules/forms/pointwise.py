"""Pointwise ops whose derivatives in torch are NaN or zero at a point where they are smooth."""

import math
from typing import Any

import torch
from torch import Tensor

from ftcheck._torch import functorch

_TERMS = 11  # of a series, which then has float64's precision up to a half


def sinc(input: Tensor) -> Tensor:
    is_small = input.abs() < 0.5
    square = (math.pi * input.where(is_small, 0)).square()
    series = 1 - square / (2 * _TERMS * (2 * _TERMS + 1))
    for k in range(_TERMS - 1, 0, -1):
        series = 1 - square * series / (2 * k * (2 * k + 1))
    angle = math.pi * input.where(~is_small, 1)
    return series.where(is_small, angle.sin() / angle)


def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    is_first = input.real > other.real
    high, low = input.where(is_first, other), other.where(is_first, input)
    return high + (low - high).where(high.isfinite(), -math.inf).exp().log1p()


def logaddexp2(input: Tensor, other: Tensor) -> Tensor:
    return logaddexp(input * math.log(2), other * math.log(2)) / math.log(2)


def logit(input: Tensor, eps: float | None = None) -> Any:
    return NotImplemented if eps is None or not 0 <= eps <= 0.5 else input.clamp(eps, 1 - eps).logit()


def polar(abs: Tensor, angle: Tensor) -> Tensor:
    return torch.complex(abs * angle.cos(), abs * angle.sin())


def power(input: Tensor | float, exponent: Tensor) -> Any:
    """torch takes `x ** 0` for a constant even if the exponent moves, and at 0 multiplies infinity by zero."""
    if not (dtype := torch.result_type(input, exponent)).is_floating_point:
        return NotImplemented
    base = input.to(dtype) if isinstance(input, Tensor) else torch.full_like(exponent, input, dtype=dtype)
    is_zero = (base == 0) & (exponent >= 0)
    others, fixed = base.where(~is_zero, 1), exponent.detach().to(dtype)
    if functorch.is_tracked(exponent) or functorch.has_tangent(exponent):
        is_positive = (others > 0) & others.isfinite()
        by_logarithm = (exponent * others.where(is_positive, 1).log()).exp()
        result = by_logarithm.where(is_positive, others.where(~is_positive, 1).pow(exponent))
    else:  # the tangent takes the logarithm of the base even so
        is_negative = others < 0
        result = (-others).where(is_negative, others).pow(fixed) * (1 - 2 * is_negative.to(dtype)).pow(fixed)
    return _power_of_zero(base.where(is_zero, 1), fixed).where(is_zero, result)


def _power_of_zero(base: Tensor, exponent: Tensor) -> Tensor:
    """As a product, with at most one factor more than the derivatives can use up."""
    order = functorch.derivative_count() + 1  # plain autograd may add to them
    is_product = (exponent % 1 == 0) | (exponent > order)
    result = base.where(~is_product, 1).pow(exponent)
    for count in range(order + 1):
        result = result * base.where(is_product & (exponent > count), 1)
    return result


def i1(input: Tensor) -> Tensor:
    is_small = input.abs() < 0.5
    half = input.where(is_small, 0) / 2
    series = sum(half ** (2 * k + 1) / (math.factorial(k) * math.factorial(k + 1)) for k in range(_TERMS))
    return torch.where(is_small, series, torch.special.i1(input.where(~is_small, 1)))
