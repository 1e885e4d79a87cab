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

RNN_RECORD = 16  # what oneDNN's LSTM keeps for its backward pass, in units of its output


def workspace(
    op: ops.Op, args: Sequence[Any], kwargs: dict[str, Any], results: Sequence[Any], is_cpu: bool
) -> int:
    """The tensors among the arguments may be fake or meta ones. The results need only a shape and `nbytes`."""
    given: Any = args, kwargs
    tensors = [leaf for leaf in optree.tree_leaves(given) if isinstance(leaf, Tensor)]
    if op in (aten.convolution.default, aten.convolution_backward.default):
        return _convolution(ops.named_arguments(op, args, kwargs), results, is_cpu)
    if op.name() == "ftcheck::fetch":  # the batch as its source gives it
        return int(sum(result.nbytes for result in results))
    if op.name() == "ftcheck::send":  # its buffers. One tensor that is laid out as it travels needs fewer
        is_direct = len(tensors) == 1 and (args[1] != "all_gather" or args[2] == [-tensors[0].dim()])
        return int(sum(x.nbytes for x in (*tensors, *(() if is_direct else results))))
    if ops.is_trilinear(op):
        return _trilinear(ops.named_arguments(op, args, kwargs)) + 2 * _largest(*tensors, *results)
    strided = sum(tensor.nbytes for tensor in tensors if not tensor.is_contiguous())
    if copies := ops.copies_made(op):
        return int(strided) + copies * _largest(*tensors, *results)
    if torch.Tag.pointwise in op.tags:
        dtypes = [tensor.dtype for tensor in tensors if tensor.dim()]
        if not (is_cpu and dtypes) or op.overloadpacket in (aten.where, aten.masked_fill, aten.masked_fill_):
            return 0
        common = functools.reduce(torch.promote_types, dtypes)  # to which the CPU casts each operand first
        return sum(tensor.numel() * common.itemsize for tensor in tensors if tensor.dtype is not common)
    if ops.is_plain_matmul(op):
        is_widened = (
            is_cpu and results[0].dtype.itemsize < 4
        )  # some CPUs add up in a float32 copy of the result
        copies = sum(x.nbytes for x in tensors[-2:] if 1 not in x.stride()[-2:] or x.is_conj())
        return copies + (2 * results[0].nbytes if is_widened else 0)
    if op.overloadpacket in (aten.sum, aten.mean) and is_cpu:  # it casts first too, half precision to float32
        size = max(results[0].dtype.itemsize, 4)
        return tensors[0].numel() * size if tensors[0].dtype.itemsize != size else 0
    if ops.is_attention(op):  # a block of scores for each thread, and one for their gradients
        return 2 * 4 * torch.get_num_threads() * min(tensors[1].shape[-2], 512) * 256 if is_cpu else 0
    if ops.makes_a_workspace(op):
        return RNN_RECORD * int(tensors[0].nbytes + results[0].nbytes)
    if ops.reads_any_layout(op):
        return 0
    # Most other kernels are written in terms of simpler ones, or work on a copy.
    return strided if ops.needs_no_workspace(op) else strided + _largest(*tensors)


def _largest(*tensors: Any) -> int:
    return int(max((tensor.nbytes for tensor in tensors), default=0))


def _trilinear(given: dict[str, Any]) -> int:
    """It multiplies its operands out along all dimensions but one, over which it loops."""
    shapes = [list(given[f"i{i}"].shape) for i in (1, 2, 3)]
    for i, shape in enumerate(shapes, 1):
        for dim in sorted(given[f"expand{i}"]):
            shape.insert(dim, 1)
    sizes = list(torch.broadcast_shapes(*shapes))
    del sizes[given.get("unroll_dim", 1)]
    return int(math.prod(sizes) * given["i1"].dtype.itemsize)


def _convolution(given: dict[str, Any], results: Sequence[Any], is_cpu: bool) -> int:
    image, weight = given["input"], given["weight"]
    output = given["grad_output"] if "grad_output" in given else results[0]
    if is_cpu and unfolds_its_input(given):
        places = image.shape if given["transposed"] else output.shape
        return int(places[0] * math.prod(places[2:]) * math.prod(weight.shape[1:]) * image.dtype.itemsize)
    # A library copies them to a layout of its own, in which each group's channels fill whole blocks.
    block = (16 if "512" in torch.backends.cpu.get_cpu_capability() or not is_cpu else 8) * given["groups"]
    is_depthwise = given["groups"] == image.shape[1] > 1
    blocked = lambda x: x.nbytes * (1 if is_depthwise else -(-x.shape[1] // block) * block / max(x.shape[1], 1))
    return int((blocked(image) + weight.nbytes + blocked(output)) * (2 if "grad_output" in given else 1))
