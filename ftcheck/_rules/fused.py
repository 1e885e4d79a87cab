"""Keep a fused kernel for the value and the first derivative, and still be right beyond them.

Nobody can tell in the forward pass how often plain autograd will differentiate a result. So the
choice waits for the backward pass, and elementary ops run only if that is differentiated in turn.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ftcheck._program.program import Mask, merged
from ftcheck._torch.autograd import hooks_removed, in_dual_level
from ftcheck._torch.functorch import is_tracked, unwrap_dead
from ftcheck._util.state import Precision

Gradients = tuple[Tensor, ...]


def _pull(fn: Callable[..., Any], primals: Sequence[Tensor], cotangents: Any) -> Gradients:
    with hooks_removed():
        _, pullback = torch.func.vjp(fn, *map(unwrap_dead, primals))  # type: ignore[misc]
    return tuple(
        pullback(cotangents, retain_graph=False, create_graph=torch.is_grad_enabled() or in_dual_level())
    )


@dataclass(eq=False)
class LayerCall:
    """A layer in its two forms, each a function of the call's tensors. It holds none of them."""

    fused: Callable[..., Tensor]
    elementary: Callable[..., Tensor]
    tracked: Mask
    has_graph: bool  # without one, the backward pass runs the kernel again
    needs_a_cotangent: bool  # so that the kernel's backward is bypassed with zeros, and not with None
    precision: Precision = field(default_factory=Precision.now)

    def bypass(self, cotangent: Tensor) -> Tensor | None:
        return torch.zeros_like(cotangent) if self.needs_a_cotangent else None

    def select(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return list(compress(tensors, self.tracked))

    def spread(self, selected: Sequence[Tensor], others: Sequence[Any]) -> list[Any]:
        return merged(others, self.tracked, selected)

    def gradients(self, form: Callable[..., Tensor], cotangent: Tensor, tensors: Sequence[Tensor]) -> Gradients:
        def layer(*selected: Tensor) -> Tensor:
            with self.precision.restored():
                return form(*self.spread(selected, tensors))

        return _pull(layer, self.select(tensors), cotangent)


class FusedResult(torch.autograd.Function):
    """The identity on a fused result. Its backward bypasses the fused one if it is being recorded."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: LayerCall, result: Tensor, *tensors: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        call, nothing = ctx.call, [None] * len(ctx.call.tracked)
        if in_dual_level():
            gradients = call.gradients(call.elementary, cotangent, ctx.saved_tensors)
            return None, call.bypass(cotangent), *call.spread(gradients, nothing)
        if torch.is_grad_enabled() or not call.has_graph:
            tensors = ctx.saved_tensors
            if not call.has_graph or any(map(is_tracked, (cotangent, *tensors))):
                gradients = FusedGradients.apply(call, cotangent, *tensors)
                return None, call.bypass(cotangent), *call.spread(gradients, nothing)
        return None, cotangent, *nothing


class FusedGradients(torch.autograd.Function):
    """The fused first derivative, whose own derivatives come from the elementary form."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: LayerCall, cotangent: Tensor, *tensors: Tensor) -> Gradients:
        gradients = call.gradients(call.fused, cotangent, tensors)
        return tuple(
            gradient.clone() if gradient is cotangent else gradient for gradient in gradients
        )  # it is saved too

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Gradients) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        call: LayerCall = ctx.call
        cotangent, *tensors = ctx.saved_tensors

        def gradients(cotangent: Tensor, *selected: Tensor) -> Gradients:
            return call.gradients(call.elementary, cotangent, call.spread(selected, tensors))

        first, *rest = _pull(gradients, [cotangent, *call.select(tensors)], cotangents)
        return None, first, *call.spread(rest, [None] * len(tensors))
