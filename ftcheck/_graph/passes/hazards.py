"""Leave to torch's own kernels the ops that Inductor is known to get wrong, so that the rest stays compiled."""

from functools import partial
from typing import Any

from torch import fx

from ftcheck._graph.passes import nodes
from ftcheck._graph.passes.draws import Outline
from ftcheck._graph.passes.fuse import replace_by_a_call
from ftcheck._torch.ops import aten

# Inductor turns these into writes to their first operand.
_SCATTERS = {
    *(aten.index_put, aten.index_add, aten.index_copy, aten.index_fill),
    *(aten.slice_scatter, aten.select_scatter, aten.diagonal_scatter),
}
_POOL_GRADIENTS = {aten.avg_pool2d_backward, aten.avg_pool3d_backward}
_CEIL_MODE = 5  # its position among their arguments


def _is_a_hazard(node: Any, written_inputs: set[object]) -> bool:
    op = getattr(node.target, "overloadpacket", None)
    if op in _POOL_GRADIENTS:  # it divides the last window by the wrong count
        return bool(node.args[_CEIL_MODE])
    if op not in _SCATTERS and op is not aten.clone:
        return False
    if nodes.storage_of(node.args[0]) in written_inputs:  # it reads from there after the write
        return True
    operand = node.args[0].meta["val"]
    is_expanded = any(
        size > 1 and not stride for size, stride in zip(operand.shape, operand.stride(), strict=True)
    )
    return op in _SCATTERS and is_expanded  # all rows would get the writes of each


def avoid_hazards(graph: fx.Graph, outline: Outline) -> fx.Graph:
    graph = nodes.copied(graph)
    written: set[object] = set(
        nodes.written_storages(graph) & set(map(nodes.storage_of, nodes.inputs_of(graph)))
    )
    for node in [node for node in graph.nodes if node.users and _is_a_hazard(node, written)]:
        replace_by_a_call(graph, [node], node, partial(outline, graph))
    return graph
