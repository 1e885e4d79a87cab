"""`zero_grad` for modules and pytrees."""

from collections.abc import Iterator, MappingView
from typing import Any

import torch
from torch import Tensor, nn

from ftcheck._util.trees import Flat


def _parameters(tree: Any) -> Iterator[Tensor]:
    for leaf in Flat(tree, "params").leaves:
        if isinstance(leaf, Tensor):
            yield leaf
        elif isinstance(leaf, nn.Module):
            yield from leaf.parameters()
        elif isinstance(leaf, torch.optim.Optimizer):
            yield from _parameters([group["params"] for group in leaf.param_groups])
        elif isinstance(leaf, Iterator | MappingView | set):
            yield from _parameters(list(leaf))  # type: ignore[arg-type]
        elif leaf is tree:
            raise TypeError(
                f"zero_grad: params must be a module or a pytree of tensors, got {type(leaf).__name__}"
            )


def zero_grad(params: Any, set_to_none: bool = True) -> None:
    """Clear the `.grad` of some tensors, and free any graph that `backward(create_graph=True)` left on it.

    Args:
        params: A module, an optimizer, a pytree, or an iterator such as `model.parameters()`.
        set_to_none: If False, zero each gradient in place, so that views of DistributedDataParallel's buckets
            stay views.

    Returns:
        None.

    >>> p = torch.ones(2, requires_grad=True)
    >>> p.square().sum().backward()
    >>> zero_grad({"p": p}, set_to_none=False)
    >>> p.grad
    tensor([0., 0.])
    """
    for tensor in _parameters(params):
        if not (tensor.is_leaf or tensor.retains_grad) or tensor.grad is None:
            continue
        if set_to_none:
            tensor.grad = None
            continue
        if tensor.grad.grad_fn is None:
            tensor.grad.requires_grad_(False)
        else:
            try:
                tensor.grad.detach_()
            except RuntimeError:  # a view cannot be detached in place
                tensor.grad = tensor.grad.detach()
        tensor.grad.zero_()
