"""Hold each kernel to the strides of its fake result, wherever something depends on them.

Even a pointwise kernel may choose others. A view would then fail, two graphs would lay out one random mask in
two ways, and a later graph would take a residual for what it is not.
"""

from torch import Tensor, fx

from ftcheck._graph.callees import CALL, DRAW
from ftcheck._graph.passes import nodes
from ftcheck._tape.memory.layout import Layout
from ftcheck._torch import ops
from ftcheck._torch.ops import aten

_BY_STRIDES = (
    *ops.RESHAPES,
    aten.as_strided.default,
    aten.as_strided_scatter.default,
    aten.view.dtype,
    aten.view_as_complex.default,
)


def laid_out(tensor: Tensor, stride: tuple[int, ...]) -> Tensor:
    if tensor.stride() == stride and not tensor.storage_offset():
        return tensor
    steps = zip(tensor.shape, tensor.stride(), stride, strict=True)
    if not tensor.storage_offset() and all(size == 1 or has == wants for size, has, wants in steps):
        return tensor.as_strided(tensor.shape, stride)
    return Layout(tensor.dtype, tensor.shape, stride, 0).conform(tensor)


def _is_another_graph(node: fx.Node) -> bool:
    """Whether it calls a part that has been outlined, or a callee."""
    if isinstance(node.target, ops.Op):
        return node.target in (CALL, DRAW)
    return node.op == "call_function" and not nodes.is_getitem(node)


def pin_layouts(graph: fx.Graph) -> fx.Graph:
    graph = nodes.copied(graph)
    pinned = nodes.storages_read_by(graph, _BY_STRIDES) | set(map(nodes.storage_of, nodes.outputs_of(graph)))
    for node in graph.nodes:
        if nodes.draws(node) or _is_another_graph(node):
            pinned.update(map(nodes.storage_of, node.all_input_nodes))
    for node in list(graph.nodes):
        op, value = nodes.op_of(node), node.meta.get("val")
        if op is None or not isinstance(value, Tensor) or value.dim() < 2 or value.storage_offset():
            continue
        if nodes.storage_of(node) not in pinned or ops.is_view(op) or ops.written_parameters(op):
            continue
        if not (ops.is_plain_matmul(op) or 0 in value.stride()):
            with graph.inserting_after(node):
                pin = graph.call_function(laid_out, (node, value.stride()))
            node.replace_all_uses_with(pin, lambda user, pin=pin: user is not pin)
    return graph


def inputs_read_by_offset(graph: fx.Graph) -> list[int]:
    """Those whose place in their storage the graph depends on."""
    storages = nodes.storages_read_by(graph, [aten.as_strided.default, aten.as_strided_scatter.default])
    return [i for i, node in enumerate(nodes.inputs_of(graph)) if nodes.storage_of(node) in storages]
