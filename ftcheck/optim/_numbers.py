"""Hyperparameters, and arithmetic that has a derivative where a gradient is zero."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

Scalar = float | Tensor


def checked(value: Any, name: str, below: float | None = None) -> Any:
    """A number in range, as a float. Or a tensor of one element, whose value is not read."""
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        return value
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        got = f"shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise TypeError(f"{name} must be a number or a real tensor of one element, got {got}")
    if math.isnan(value) or float(value) < 0 or (below is not None and float(value) >= below):
        limits = "at least 0" if below is None else f"at least 0 and below {below}"
        raise ValueError(f"{name} must be {limits}, got {value}")
    return float(value)


def is_off(value: Scalar) -> bool:
    """A tensor never is, since it may have a derivative."""
    return not isinstance(value, Tensor) and value == 0


def like(value: Scalar, tensor: Tensor) -> Any:
    """A scalar that goes with `tensor`, under a vmap too."""
    return value.reshape(()).to(tensor.device, tensor.dtype) if isinstance(value, Tensor) else value


def root(squares: Tensor, eps_root: Scalar = 0.0, factor: Scalar = 1.0) -> Tensor:
    """Of `squares + factor * eps_root`. Its infinite slope at 0 would turn a square's zero slope into NaN."""
    if not is_off(eps_root):
        squares = squares + factor * like(eps_root, squares)
        if not isinstance(eps_root, Tensor):
            return torch.sqrt(squares)
    is_zero = squares == 0
    return squares.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)


def bias_correction(beta: Scalar, count: Tensor) -> Tensor:
    """`1 - beta**count`. torch takes it in double precision, which a float32 power would miss by 1e-5."""
    if isinstance(beta, Tensor):
        return 1 - like(beta, count) ** count  # type: ignore[no-any-return]
    return -torch.expm1(count * math.log(beta)) if beta else torch.ones_like(count)
