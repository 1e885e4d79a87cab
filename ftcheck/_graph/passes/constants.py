"""Make a graph's literal tensors its last inputs, so that its compiled code holds no tensor."""

from torch import Tensor, fx

from ftcheck._graph.passes import nodes
from ftcheck._torch.ops import aten


def lift_constants(root: fx.GraphModule, graph: fx.Graph) -> tuple[fx.Graph, list[Tensor]]:
    graph, constants = nodes.copied(graph), list[Tensor]()
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(value := getattr(root, node.target), Tensor):
            with graph.inserting_before(next(other for other in graph.nodes if other.op != "placeholder")):
                node.replace_all_uses_with(graph.placeholder(f"constant_{len(constants)}"))
            graph.erase_node(node)
            constants.append(value)
    for node in graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
        node.target = aten.clone.default
    return graph, constants
