"""Cut a graph at the ops that must not run twice, so that each part between them can be checked alone."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from torch import Tensor, fx

from ftcheck._graph.passes import nodes
from ftcheck._graph.passes.fuse import outline

_FEWEST_OPS = 8  # that are worth a call of the compiler


def between(
    graph: fx.Graph,
    is_a_cut: Callable[[fx.Node], bool],
    compile: Callable[[fx.Graph], Callable[..., Sequence[Tensor]]],
) -> fx.Graph:
    graph, written = nodes.copied(graph), nodes.written_storages(graph)
    cuts = {*nodes.inputs_of(graph), graph.output_node(), *filter(is_a_cut, graph.nodes)}
    cuts |= {user for node in cuts for user in node.users if nodes.is_getitem(user)}
    # The iterator of a graph's nodes starts again once it has ended, so `groupby` gets a list.
    for is_cut, group in groupby(list(graph.nodes), cuts.__contains__):
        run = [node for node in group if node.op != "get_attr"]
        is_long = sum(not nodes.is_view(node) for node in run) >= _FEWEST_OPS
        if not is_cut and is_long and _is_separable(run, written):
            outline(graph, run, run[-1].next, compile)
    return graph


def _is_separable(run: list[fx.Node], written: set[Any]) -> bool:
    """A part takes and returns tensors, and must not lose track of memory that two of them share."""
    inside = set(run)
    inputs = {source for node in run for source in node.all_input_nodes if source not in inside}
    results = [node for node in run if not inside.issuperset(node.users)]
    storages = [nodes.storage_of(node) for node in (*inputs, *results)]
    return (
        bool(results) and None not in storages and all(storages.count(x) == 1 for x in written & set(storages))
    )
