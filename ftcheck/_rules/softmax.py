"""The tangent of softmax, which torch gets right, but by a long way round."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ftcheck._torch import functorch
from ftcheck._torch.autograd import set_forward_grad_enabled
from ftcheck._torch.dispatch import is_tracing
from ftcheck._torch.ops import softmax_backward
from ftcheck._torch.tensors import kind_of
from ftcheck._util.state import is_under_autocast

_LARGE = 2**17  # below this many elements, a custom Function costs more than it saves


def _is_plain_float(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and kind_of(functorch.data_of(x)).dense


class _Softmax(torch.autograd.Function):
    """Its Jacobian is symmetric, so the backward kernel also gives the tangent, in one pass for torch's eight.

    Turning forward mode on tells the recorder that these are ordinary ops, and no raw kernel follows.
    """

    @staticmethod
    def forward(x: Tensor, dim: int) -> Tensor:
        with set_forward_grad_enabled(True):
            return x.softmax(dim)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
        ctx.dim = inputs[1]
        ctx.save_for_backward(output)
        ctx.save_for_forward(output)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        (result,) = ctx.saved_tensors
        return softmax_backward(cotangent, result, ctx.dim, result.dtype), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        (result,) = ctx.saved_tensors
        with set_forward_grad_enabled(True):
            return softmax_backward(tangent.to(result.dtype), result, ctx.dim, result.dtype)


def _suits_shortcut(x: Tensor) -> bool:
    """Only directly under `jvp(grad)`: a second forward level would skip a custom `jvp`, and get zero."""
    return (
        _is_plain_float(x)
        and (x.numel() >= _LARGE or is_tracing())
        and [kind for kind, _ in functorch.active_levels()] == ["Jvp", "Grad"]
        and not functorch.data_of(x).requires_grad
        and not is_under_autocast(x)
    )


def softmax(x: Tensor, dim: int) -> Tensor:
    result: Tensor = _Softmax.apply(x, dim) if _suits_shortcut(x) else x.softmax(dim)
    return result


SOFTMAXES = {Tensor.softmax, torch.softmax, F.softmax}


def softmax_call(input: Any = None, dim: Any = None, *others: Any, **options: Any) -> Any:
    """A call of one of `SOFTMAXES`, or NotImplemented if the shortcut does not cover it."""
    is_simple = type(dim) is int and not (others or options.get("dtype") or "out" in options)
    return _Softmax.apply(input, dim) if is_simple and _suits_shortcut(input) else NotImplemented
