"""Drop what only autograd cared about, and what no output or effect depends on."""

from torch import fx

from ftcheck._graph.passes import nodes
from ftcheck._torch.ops import aten

_IDENTITIES = (aten.detach.default, aten.alias.default)


def simplify(graph: fx.Graph) -> fx.Graph:
    graph = nodes.copied(graph)
    if not nodes.reshapes_in_place(graph):
        for node in graph.nodes:
            if node.target in _IDENTITIES:
                node.replace_all_uses_with(node.all_input_nodes[0])
    # A write is dead too, if its memory is the graph's own and nothing reads that later.
    read_later = {nodes.storage_of(node) for node in nodes.inputs_of(graph)}
    for node in reversed(graph.nodes):
        is_read = any(nodes.storage_of(target) in read_later for target in nodes.targets_of(node))
        if node.users or is_read or node.op in ("placeholder", "output") or nodes.has_effect(node):
            read_later.update(map(nodes.storage_of, node.all_input_nodes))
        else:
            graph.erase_node(node)
    return graph
