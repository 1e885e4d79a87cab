"""Pointwise ops whose derivatives in torch are NaN or zero at a point where they are smooth."""

import math
from typing import Any

import torch
from torch import Tensor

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


def power(input: Tensor, exponent: Tensor) -> Any:
    """torch takes `x ** 0` for a constant, even where the exponent is differentiated too."""
    if input.is_complex() or exponent.is_complex():
        return NotImplemented
    is_positive = (input > 0) & input.isfinite()
    base = input.where(is_positive, 1).to(torch.result_type(input, exponent))
    return (exponent * base.log()).exp().where(is_positive, input.where(~is_positive, 1).pow(exponent))


def i1(input: Tensor) -> Tensor:
    is_small = input.abs() < 0.5
    half = input.where(is_small, 0) / 2
    series = sum(half ** (2 * k + 1) / (math.factorial(k) * math.factorial(k + 1)) for k in range(_TERMS))
    return torch.where(is_small, series, torch.special.i1(input.where(~is_small, 1)))
