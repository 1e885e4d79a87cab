"""The memory that a kernel takes for itself while it runs, estimated from its arguments."""

import functools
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
        dtypes = [each.dtype for each in tensors if each.dim()]
        if not (is_cpu and dtypes) or "where" in op.name() or "masked_fill" in op.name():
            return 0
        common = functools.reduce(torch.promote_types, dtypes)
        return sum(each.numel() * common.itemsize for each in tensors if each.dtype is not common)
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
