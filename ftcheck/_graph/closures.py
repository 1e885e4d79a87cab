"""Turn a closure into a graph and the tensors that it reads, in the middle of a trace.

A loop's step is captured apart, and can take only tensors that its Python names. This serves a function that
reaches them in other ways, as a backward pass does, and that is never differentiated.
"""

from collections.abc import Callable, Iterator

from torch import Tensor, fx

from ftcheck._graph.executable import executable_of
from ftcheck._graph.graph import graph_of
from ftcheck._graph.options import Options
from ftcheck._graph.passes import nodes
from ftcheck._graph.passes.simplify import simplify
from ftcheck._guard.code.frames import traced_by
from ftcheck._tape.scopes import CannotTrace
from ftcheck._torch.compilers import tracing

_INLINED = 64  # nodes, up to which it is fused with the ops around it


def converted(fn: Callable[[Tensor], Tensor], example: Tensor, options: Options) -> Callable[[Tensor], Tensor]:
    """`fn`, for tensors like `example`. What does not depend on the argument stays in the trace."""
    argument = example.new_empty(example.shape)
    start = nodes.newest(tracing.graph_being_traced())
    result = fn(argument.clone()).contiguous()
    with traced_by(None):
        graph, outside = _part(tracing.node_of(argument), list(_nodes_after(start)), tracing.node_of(result))
        constants = list(map(tracing.fake_of, outside))
        with tracing.outside_everything():
            executable = executable_of(
                graph_of(fx.GraphModule({}, fx.Graph()), simplify(graph), "matvec"), options
            )
    is_small = len(graph.nodes) <= _INLINED
    return lambda tensor: executable([tensor.contiguous(), *constants], options, is_small)[0]  # type: ignore[return-value]


def _nodes_after(node: fx.Node) -> Iterator[fx.Node]:
    end = nodes.newest(node.graph)
    while node is not end:
        yield (node := node.next)


def _part(argument: fx.Node, body: list[fx.Node], result: fx.Node) -> tuple[fx.Graph, list[fx.Node]]:
    """The nodes that must run again for another argument, and the others that they read."""
    written = {nodes.storage_of(target) for node in body for target in nodes.targets_of(node)}
    inside = {argument: None}
    for node in body:
        is_written = any(value.untyped_storage() in written for value in nodes.tensors_of(node))
        is_input = tracing.INPUT in node.meta
        if not is_input and (is_written or nodes.has_effect(node) or inside.keys() & node.all_input_nodes):
            inside[node] = None
    read = (source for node in list(inside)[1:] for source in node.all_input_nodes)
    outside = [node for node in dict.fromkeys((*read, result)) if node not in inside]
    if any(nodes.storage_of(node) in written for node in outside):
        raise CannotTrace("a solver's matvec writes to a tensor from outside", "Return the new value.")
    graph, new = fx.Graph(), {}
    for i, node in enumerate([argument, *outside]):
        new[node] = graph.placeholder(f"input_{i}")
        new[node].meta["val"] = node.meta["val"]
    for node in list(inside)[1:]:
        new[node] = graph.node_copy(node, new.__getitem__)
    graph.output([new[result]])
    return graph, outside
