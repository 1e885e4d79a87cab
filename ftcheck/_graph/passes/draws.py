"""Take each random op out of a compiler's hands.

Left to it, a draw may be dropped, moved or laid out anew, and so differ between a graph and its derivative.
Each becomes a call of its own small graph, and a token that passes from one call to the next fixes their order.
"""

import operator
from collections.abc import Callable

from torch import fx

from ftcheck._graph.passes import nodes
from ftcheck._torch.ops import aten

Outline = Callable[[fx.Graph, fx.Graph, list[fx.Node]], fx.Node]  # adds a call of the second graph to the first


def _alone(node: fx.Node, tensors: list[fx.Node], like: fx.Node) -> fx.Graph:
    """From a token and the node's tensors, to a token, the new values of its targets, and its results."""
    graph = fx.Graph()
    token, *inputs = [graph.placeholder(f"input_{i}") for i in range(len(tensors) + 1)]
    for new, old in zip((token, *inputs), (like, *tensors), strict=True):
        new.meta["val"] = old.meta["val"]
    new_of = dict(zip(tensors, inputs, strict=True))
    for target in nodes.targets_of(node):
        new_of[target] = graph.call_function(aten.clone.default, (new_of[target],))
        new_of[target].meta["val"] = target.meta["val"].clone()
    call = graph.node_copy(node, lambda source: new_of.get(source) or graph.node_copy(source))
    results = [call]
    if nodes.storage_of(node) is None:
        results = [graph.node_copy(user, lambda _: call) for user in node.users]
    graph.output(
        [token, *(new_of[target] for target in nodes.targets_of(node)), *results[_returns_target(node) :]]
    )
    return graph


def _returns_target(node: fx.Node) -> bool:
    return nodes.storage_of(node) in map(nodes.storage_of, nodes.targets_of(node))


def isolate_draws(graph: fx.Graph, outline: Outline) -> fx.Graph:
    """The last token is one more output."""
    graph = nodes.copied(graph)
    drawing = [node for node in graph.nodes if nodes.draws(node)]
    example = next(
        result for node in drawing for result in (node, *node.users) if nodes.storage_of(result) is not None
    )
    with graph.inserting_before(drawing[0]):
        first = token = graph.call_function(aten.zeros.default, ([1],), {"device": example.meta["val"].device})
    first.meta["val"] = example.meta["val"].new_zeros(1).float()
    first.kwargs = {**first.kwargs, "dtype": first.meta["val"].dtype}
    for node in drawing:
        tensors = [source for source in node.all_input_nodes if nodes.storage_of(source) is not None]
        old = [node] if nodes.storage_of(node) is not None else list(node.users)
        with graph.inserting_before(node):
            call = outline(graph, _alone(node, tensors, first), [token, *tensors])
            results = (
                graph.call_function(operator.getitem, (call, i)) for i in range(len(tensors) + len(old) + 1)
            )
            token = next(results)
            written = [
                graph.call_function(aten.copy_.default, (target, next(results)))
                for target in nodes.targets_of(node)
            ]
            for result in old:
                new = written[0] if result is node and _returns_target(node) else next(results)
                new.meta["val"] = result.meta.get("val")
                result.replace_all_uses_with(new)
        for dead in dict.fromkeys([*old, node]):
            graph.erase_node(dead)
    graph.output_node().args = ([*nodes.outputs_of(graph), token],)
    return graph
