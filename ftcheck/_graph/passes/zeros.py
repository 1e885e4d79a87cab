"""Fold away the zeros that forward mode puts in place of a missing tangent.

torch has a special tensor for them, which fake tensors lack. Like that one, these give zero even times NaN.
"""

from typing import Any

from torch import Tensor, fx

from ftcheck._graph.passes import nodes
from ftcheck._torch.ops import CAST, PRIVATE_CONVOLUTION, aten

_PRODUCTS = {aten.mul, aten.mm, aten.bmm, aten.mv, aten.dot, aten.vdot}
_LINEAR_IN_FIRST = {aten.div, aten.neg, aten.clone, CAST}
_CONVOLUTIONS = {aten.convolution, PRIVATE_CONVOLUTION}
_FACTORS_OF_GRADIENTS = (0, 2), (0, 1), (0,)  # for a convolution's input, weight and bias
_SUMS = {aten.add.Tensor, aten.sub.Tensor}


def fold_zeros(graph: fx.Graph) -> fx.Graph:
    graph = nodes.copied(graph)
    written = nodes.written_storages(graph)
    shared = written | set(map(nodes.storage_of, nodes.outputs_of(graph)))  # these need memory of their own
    shared |= nodes.storages_read_by(graph, [aten.as_strided.default])
    zeros = {nodes.storage_of(node) for node in graph.nodes if nodes.EXACT_ZERO in node.meta} - written
    is_zero = lambda arg: isinstance(arg, fx.Node) and nodes.storage_of(arg) in zeros
    node: Any
    for node in graph.nodes if zeros else ():
        value, packet = node.meta.get("val"), getattr(node.target, "overloadpacket", None)
        if nodes.is_getitem(node) and (source := node.args[0]).target is aten.convolution_backward.default:
            factors = (source.args[at] for at in _FACTORS_OF_GRADIENTS[node.args[1]])
            if isinstance(value, Tensor) and any(map(is_zero, factors)):
                _make_zeros(node, value)
                zeros |= {nodes.storage_of(node)} - written
            continue
        if not isinstance(value, Tensor) or not any(map(is_zero, node.args)):
            continue
        others = [arg for arg in node.args if not is_zero(arg)]
        is_linear = packet in _PRODUCTS or (packet in _LINEAR_IN_FIRST and is_zero(node.args[0]))
        if packet in _CONVOLUTIONS:
            is_linear = any(map(is_zero, node.args[:2])) and (node.args[2] is None or is_zero(node.args[2]))
        if is_linear or (node.target in _SUMS and not others):
            _make_zeros(node, value)
            zeros |= {nodes.storage_of(node)} - written
        elif node.target in _SUMS and not node.kwargs and nodes.storage_of(node) not in shared:
            other = others[0]
            is_negated = node.target is aten.sub.Tensor and other is node.args[1]
            if not is_negated and _is_like(other, value) and nodes.storage_of(other) not in written:
                node.replace_all_uses_with(other)
    return graph


def _make_zeros(node: fx.Node, like: Tensor) -> None:
    with node.graph.inserting_before(node):
        options: dict[str, Any] = {"dtype": like.dtype, "device": like.device}
        empty = node.graph.call_function(aten.empty_strided.default, (like.shape, like.stride()), options)
    empty.meta["val"] = like
    node.target, node.args, node.kwargs = aten.zeros_like.default, (empty,), {}


def _is_like(arg: object, value: Tensor) -> bool:
    other = arg.meta["val"] if isinstance(arg, fx.Node) else None
    describe = lambda tensor: (tensor.dtype, tensor.device, tensor.shape, tensor.stride())
    return isinstance(other, Tensor) and describe(other) == describe(value)
