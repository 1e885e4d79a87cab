"""Hold each kernel to the strides of its fake result, where a later view depends on them."""

import torch
from torch import Tensor, fx

from ftcheck._graph.passes import nodes
from ftcheck._tape.memory.layout import Layout
from ftcheck._torch import ops
from ftcheck._torch.ops import RESHAPES, aten


def laid_out(tensor: Tensor, stride: tuple[int, ...]) -> Tensor:
    if tensor.stride() == stride and not tensor.storage_offset():
        return tensor
    return Layout(tensor.dtype, tensor.shape, stride, 0).conform(tensor)


def pin_layouts(graph: fx.Graph) -> fx.Graph:
    graph = nodes.copied(graph)
    by_strides = nodes.storages_read_by(graph, [aten.as_strided.default])
    reshaped = nodes.storages_read_by(graph, RESHAPES)
    for node in list(graph.nodes):
        op, value, storage = nodes.op_of(node), node.meta.get("val"), nodes.storage_of(node)
        if op is None or not isinstance(value, Tensor) or value.dim() < 2 or value.storage_offset():
            continue
        if ops.is_view(op) or ops.written_parameters(op):
            continue
        is_predictable = torch.Tag.pointwise in op.tags or ops.is_plain_matmul(op)
        if storage in by_strides or (storage in reshaped and not is_predictable):
            with graph.inserting_after(node):
                pinned = graph.call_function(laid_out, (node, value.stride()))
            node.replace_all_uses_with(pinned, lambda user, pinned=pinned: user is not pinned)
    return graph


def inputs_read_by_offset(graph: fx.Graph) -> list[int]:
    """Those whose place in their storage the graph depends on."""
    storages = nodes.storages_read_by(graph, [aten.as_strided.default, aten.as_strided_scatter.default])
    return [i for i, node in enumerate(nodes.inputs_of(graph)) if nodes.storage_of(node) in storages]
