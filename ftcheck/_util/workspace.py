"""The memory that a kernel takes for itself while it runs, estimated from its arguments."""

import math
from collections.abc import Sequence
from typing import Any

import optree
import torch
from torch import Tensor

from ftcheck._torch import ops
from ftcheck._torch.backends import unfolds_its_input
from ftcheck._torch.ops import aten


def workspace(
    op: ops.Op, args: Sequence[Any], kwargs: dict[str, Any], results: Sequence[Any], is_cpu: bool
) -> int:
    """The tensors among the arguments may be fake or meta ones. The results need only a shape and `nbytes`."""
    given: Any = args, kwargs
    tensors = [each for each in optree.tree_leaves(given) if isinstance(each, Tensor)]
    if op in (aten.convolution.default, aten.convolution_backward.default):
        return _convolution(ops.named_arguments(op, args, kwargs), results, is_cpu)
    if torch.Tag.pointwise in op.tags:  # the CPU casts each operand to the common dtype first
        dtype = max((each.dtype for each in tensors if each.dim()), key=lambda d: d.itemsize, default=None)
        is_cast = lambda each: is_cpu and dtype is not None and each.dtype is not dtype
        is_exempt = "where" in op.name() or "masked_fill" in op.name() or dtype is None
        return 0 if is_exempt else sum(each.numel() * dtype.itemsize for each in tensors if is_cast(each))  # type: ignore[union-attr]
    if ops.is_plain_matmul(op):
        return sum(each.nbytes for each in tensors[-2:] if 1 not in each.stride()[-2:])
    if ops.reads_any_layout(op):
        return 0
    return sum(each.nbytes for each in tensors if "linalg" in op.name() or not each.is_contiguous())


def _convolution(given: dict[str, Any], results: Sequence[Any], is_cpu: bool) -> int:
    image, weight = given["input"], given["weight"]
    output = given["grad_output"] if "grad_output" in given else results[0]
    copies = image.nbytes + weight.nbytes + output.nbytes  # in the layouts that a library prefers
    if not (is_cpu and unfolds_its_input(given)):
        return int(copies * (2 if "grad_output" in given else 1))
    places = image.shape if given["transposed"] else output.shape
    return int(places[0] * math.prod(places[2:]) * math.prod(weight.shape[1:]) * image.dtype.itemsize)
