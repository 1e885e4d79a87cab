"""The transformer that the figures are measured on, and torch's own ways to differentiate it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import optree
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

HEADS = 4
Params = list[dict[str, Tensor]]


class Size(NamedTuple):
    layers: int
    width: int
    batch: int
    tokens: int
    device: str = "cpu"

    def __str__(self) -> str:
        return f"{self.layers} layers, width {self.width}, {self.batch} x {self.tokens} tokens"

    def sample(self) -> tuple[Params, Tensor]:
        d = self.width
        matrix = lambda rows, columns: torch.randn(rows, columns, device=self.device) / rows**0.5
        layer = lambda: {
            "qkv": matrix(d, 3 * d),
            "out": matrix(d, d),
            "up": matrix(d, 4 * d),
            "down": matrix(4 * d, d),
        }
        return [layer() for _ in range(self.layers)], torch.randn(
            self.batch, self.tokens, d, device=self.device
        )


def block(weights: dict[str, Tensor], x: Tensor) -> Tensor:
    norm = lambda h: F.layer_norm(h, h.shape[-1:])
    heads = lambda h: h.unflatten(-1, (HEADS, -1)).transpose(-2, -3)
    query, key, value = map(heads, (norm(x) @ weights["qkv"]).chunk(3, -1))
    mixed = (query @ key.mT * query.shape[-1] ** -0.5).softmax(-1) @ value
    x = x + mixed.transpose(-2, -3).flatten(-2) @ weights["out"]
    return x + F.gelu(norm(x) @ weights["up"]) @ weights["down"]


def unwrapped(fn: Callable) -> Callable:
    return fn


def loss(wrap: Callable = unwrapped) -> Callable[[Params, Tensor], Tensor]:
    layer = wrap(block)

    def total(params: Params, x: Tensor) -> Tensor:
        for weights in params:
            x = layer(weights, x)
        return x.square().mean()

    return total


def after_sgd(grad: Callable, wrap_block: Callable = unwrapped, wrap_step: Callable = unwrapped) -> Callable:
    """The loss after four steps of SGD."""
    inner = loss(wrap_block)
    step = wrap_step(
        lambda params, x: optree.tree_map(lambda p, g: p - 0.1 * g, params, grad(inner)(params, x))
    )
    return lambda params, x: inner(step(step(step(step(params, x), x), x), x), x)


def checkpointed(fn: Callable) -> Callable:
    return partial(checkpoint, fn, use_reentrant=False)


def selective(fn: Callable) -> Callable:
    matmuls = [torch.ops.aten.mm.default, torch.ops.aten.bmm.default]
    return partial(checkpointed(fn), context_fn=partial(create_selective_checkpoint_contexts, matmuls))


def autograd(fn: Callable, create_graph: bool = False) -> Callable:
    """`grad` by torch.autograd, since torch's checkpoint does not run under torch.func."""

    def gradient(params: Params, *rest: Tensor) -> Params:
        params = optree.tree_map(lambda p: p if p.requires_grad else p.detach().requires_grad_(), params)
        leaves, spec = optree.tree_flatten(params)
        return spec.unflatten(torch.autograd.grad(fn(params, *rest), leaves, create_graph=create_graph))

    return gradient
