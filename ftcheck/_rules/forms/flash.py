"""The CPU's flash attention under vmap. torch has no rule for it, and would loop over the examples and warn."""

from typing import Any

import torch
from torch import Tensor

from ftcheck._torch.ops import FLASH_ON_A_CPU, FLASH_ON_A_CPU_BACKWARD


def _as_one_batch(function: Any, info: Any, dims: Any, options: Any, *tensors: Any) -> tuple[Any, int]:
    """A rule for vmap, which joins its batch with the kernel's."""

    def joined(tensor: Tensor | None, dim: int | None) -> Tensor | None:
        if tensor is None:
            return None
        stacked = tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
        flat = stacked.flatten(0, 1)
        return flat if flat.stride(-1) == 1 or flat.dim() < 4 else flat.contiguous()

    size = tensors[0].shape[1 if dims[1] == 0 else 0]
    results = function.apply(options, *map(joined, tensors, dims[1:]))
    return tuple(result.unflatten(0, (info.batch_size, size)) for result in results), 0


class _Attention(torch.autograd.Function):
    """It has one derivative, as the kernel does."""

    @staticmethod
    def forward(options: dict[str, Any], query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Any:
        return FLASH_ON_A_CPU(query, key, value, attn_mask=mask, **options)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.options = inputs[0]
        ctx.save_for_backward(*inputs[1:], *output)
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None, _: None) -> Any:
        if cotangent is None:
            return (None,) * 5
        return None, *_Gradients.apply(ctx.options, cotangent, *ctx.saved_tensors), None

    @staticmethod
    def vmap(*args: Any) -> Any:
        return _as_one_batch(_Attention, *args)


class _Gradients(torch.autograd.Function):
    """The kernel's backward pass."""

    @staticmethod
    def forward(options: dict[str, Any], *tensors: Any) -> Any:
        cotangent, query, key, value, mask, *results = tensors
        return FLASH_ON_A_CPU_BACKWARD(cotangent, query, key, value, *results, attn_mask=mask, **options)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(*args: Any) -> Any:
        return _as_one_batch(_Gradients, *args)


def mappable_flash(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Any:
    """For arguments that torch would give to the kernel. Since torch 2.14, those may lack the batch."""
    if query.dim() == 3:
        return mappable_flash(query[None], key[None], value[None], mask, is_causal, scale).squeeze(0)
    if mask is not None:
        if mask.dtype is torch.bool:
            mask = torch.zeros((), dtype=query.dtype, device=query.device).where(mask, -torch.inf)
        mask = mask.expand(len(query), *(1, 1, 1, *mask.shape)[-3:])
    options = {"dropout_p": 0.0, "is_causal": is_causal, "scale": scale}
    return _Attention.apply(options, query, key, value, mask)[0]
