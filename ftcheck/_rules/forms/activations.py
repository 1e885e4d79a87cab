"""Activations in elementary ops, with the signatures of those in torch.nn.functional."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ftcheck._rules.forms.precision import wide
from ftcheck._torch.ops import DECOMPOSITIONS, aten


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    result = (F.relu6(wide(input) + 3) / 6).to(input.dtype)
    return input.copy_(result) if inplace else result


def glu(input: Tensor, dim: int = -1) -> Any:
    if input.dim() == 0:
        return NotImplemented
    return DECOMPOSITIONS[aten.glu.default](input, dim)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    x = wide(input.clone() if inplace else input)
    result = (x * F.softplus(x).tanh()).to(input.dtype)
    return input.copy_(result) if inplace else result


def tanh_gelu(input: Tensor, *, approximate: str) -> Tensor:
    return input / 2 * (1 + (math.sqrt(2 / math.pi) * (input + 0.044715 * input**3)).tanh())


def prelu(input: Tensor, weight: Tensor) -> Any:
    if weight.numel() != 1 and (input.dim() < 2 or weight.shape != input.shape[1:2]):
        return NotImplemented
    slope = weight.reshape(() if weight.numel() == 1 else (-1, *(1,) * (input.dim() - 2)))
    return input.where(input > 0, slope.to(input.dtype) * input)
