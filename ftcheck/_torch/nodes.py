"""The nodes of an autograd graph, and what their names say about them."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

Edge = tuple[Any, int]  # a node, and which of its results

# How many temporaries a backward node needs, each as large as its largest cotangent.
_KNOWN = {
    0: "Add Addmm Alias Bmm Cat Clone Expand Gelu LogSoftmax Mm Mul Neg NllLoss Permute Relu ReshapeAlias "
    "SafeSoftmax Select Sigmoid Slice Softmax Split SplitWithSizes Squeeze Stack Sum T Tanh ToCopy Transpose "
    "Unbind UnsafeSplit UnsafeView Unsqueeze View",
    1: "AvgPool2D Convolution Cos CudnnBatchNorm Embedding Exp LeakyRelu MaskedFill MaxPool2DWithIndices Mean "
    "MseLoss NativeBatchNorm NativeDropout NativeGroupNorm NativeLayerNorm Sin Sub Where FusedResultGenerated "
    "ScaledDotProductFlashAttentionForCpu ScaledDotProductFlashAttention ScaledDotProductEfficientAttention",
    2: "Abs Div Erf Log MkldnnRnnLayer Pow Rsqrt Sqrt FusedResult",
    4: "Silu Mish",
    16: "LinalgLstsq LinalgPinv",
    64: "LinalgMatrixExp",  # it takes the exponential of a matrix twice as wide
}
_TEMPORARIES = {name: count for count, names in _KNOWN.items() for name in names.split()}
_REARRANGING = {"Alias", "Clone", "Permute", "ReshapeAlias", "Squeeze", "T", "ToCopy", "Transpose", "View"}
_REARRANGING |= {"UnsafeView", "Unsqueeze"}
_OTHERWISE = 7  # the most that was seen for any other, for cumprod and sinc


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def cotangent_bytes(node: Any, position: int) -> int:
    """The size of the cotangent that an autograd node expects at `position`."""
    expected = node._input_metadata[position]
    return 0 if expected.is_nested_tensor else int(math.prod(expected.shape) * expected.dtype.itemsize)


def only_rearranges(node: Any) -> bool:
    """Whether its result has each element of its one input once, perhaps in another dtype."""
    return node.name().partition("Backward")[0] in _REARRANGING


def is_reentrant(node: Any) -> bool:
    """Whether it is that of torch's reentrant checkpoint."""
    return bool(node.name() == "CheckpointFunctionBackward")


def cotangent_dtype(node: Any, position: int) -> torch.dtype:
    dtype: torch.dtype = node._input_metadata[position].dtype
    return dtype


def temporaries(node: Any) -> int:
    return _TEMPORARIES.get(node.name().partition("Backward")[0], _OTHERWISE)


def norm_order(node: Any) -> int:
    """Which derivative of a fused layer or batch norm `node` computes, or 0 if it is some other node."""
    return node.name().count("Backward") if re.search("(Layer|Batch)NormBackward", node.name()) else 0


def needs_a_cotangent(node: Any) -> bool:
    """Whether its kernel has no case for a missing one."""
    return node is not None and "CudnnAttention" in node.name()


def all_nodes(tensors: Iterable[Tensor], goes_on: Callable[[Any], bool] = lambda node: True) -> list[Any]:
    """Those of the graph behind some tensors. What lies beyond a node is left out unless `goes_on(node)`."""
    found, stack = dict[Any, None](), [tensor.grad_fn for tensor in tensors]
    while stack:
        if (node := stack.pop()) is not None and node not in found:
            found[node] = None
            stack += [after for after, _ in node.next_functions] if goes_on(node) else ()
    return list(found)


def edge_of(tensor: Tensor) -> Edge:
    return (tensor.grad_fn, tensor.output_nr) if tensor.grad_fn else (get_gradient_edge(tensor).node, 0)


def edges_below(tensors: Iterable[Tensor], oldest: int = 0) -> set[Edge]:
    """Those that their gradients flow along, but for the ones beyond nodes that are older than `oldest`."""
    is_recent = lambda node: sequence_number(node) >= oldest
    recent = filter(is_recent, all_nodes(tensors, is_recent))
    return {edge for node in recent for edge in node.next_functions if edge[0] is not None}


def paths_between(results: Sequence[Tensor]) -> list[tuple[int, int]]:
    """The pairs in which the second is computed from the first, or is the same tensor again."""
    edges = {i: edge_of(result) for i, result in enumerate(results) if result.grad_fn is not None}
    oldest = min((sequence_number(node) for node, _ in edges.values()), default=0)
    below = {j: edges_below([results[j]], oldest) for j in edges}
    return [
        (i, j) for i, edge in edges.items() for j in edges if edge in below[j] or (edge == edges[j] and i < j)
    ]


def leading_to(leaves: Iterable[Tensor], nodes: Sequence[Any]) -> set[Any]:
    """Those of a graph's nodes that `torch.autograd.grad` runs when it is asked for `leaves`."""
    ids, before = set(map(id, leaves)), defaultdict(list)
    for node in nodes:
        for after, _ in node.next_functions:
            before[after].append(node)
    found, stack = set(), [node for node in nodes if id(leaf_of(node)) in ids]
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += before[node]
    return found


def leaf_of(node: Any) -> Tensor | None:
    """The tensor whose gradient it accumulates, if it does."""
    return node.variable if node.name().endswith("AccumulateGrad") else None


def is_an_error(node: Any) -> bool:
    """As `once_differentiable` leaves behind."""
    return node is not None and node.name().endswith("::Error")


@cache
def _saved_names(cls: type) -> list[str]:
    return [name for name in dir(cls) if name.startswith("_raw_saved_")]


def _variables_of(node: Any) -> list[Any]:
    cls: type = type(node)
    fields = (getattr(node, name) for name in _saved_names(cls))
    return [variable for field in fields for variable in (field if type(field) is tuple else (field,))]


def is_checkpointed(node: Any) -> bool:
    """Whether torch's own checkpoint, of either kind, will call a function again for it."""
    hooks = (variable.unpack_hook for variable in _variables_of(node) if variable is not None)
    has_its_hook = any(getattr(hook, "__module__", None) == "torch.utils.checkpoint" for hook in hooks)
    return has_its_hook or is_reentrant(node)


def saved_by(node: Any) -> list[Tensor]:
    """The tensors that it has saved, but for those in the hands of hooks. Nothing is unpacked."""
    return [
        variable.data
        for variable in _variables_of(node)
        if variable is not None and variable.unpack_hook is None and variable.data is not None
    ]
