"""Split the joint graph of a forward and a backward pass, at the fewest bytes.

Only cheap ops may run again in the backward pass. Regions have already chosen by their policies: their replays
are in the joint graph, so whatever else the backward pass reads from them is kept.
"""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from torch import fx

from ftcheck._graph.passes import nodes
from ftcheck._graph.passes.simplify import simplify
from ftcheck._plan.cut import minimum_cut
from ftcheck._plan.graph import Dataflow, Item, Step
from ftcheck._torch import ops


def _may_run_again(node: fx.Node, written: set[Any]) -> bool:
    if node.op == "get_attr" or node.target is operator.getitem or nodes.is_view(node):
        return True
    if not isinstance(node.target, ops.Op) or nodes.IN_REGION in node.meta or nodes.has_effect(node):
        return False
    results = [user for user in node.users if user.target is operator.getitem]
    touched = {nodes.storage_of(source) for source in (node, *results, *node.all_input_nodes)} - {None}
    return ops.is_cheap(node.target) and touched.isdisjoint(written)


def _choose(
    forward: list[fx.Node], demanded: set[fx.Node], results: Sequence[Any], written: set[Any]
) -> set[fx.Node]:
    index, count = {node: i for i, node in enumerate(forward)}, len(forward)
    returned = set(map(nodes.storage_of, results))
    items, once, never, free = [], set(), set(), set()
    for i, node in enumerate(forward):
        storage = nodes.storage_of(node)
        # Of equal cuts the latest wins, as it leaves the least to run again.
        cost = (0 if storage is None else storage.nbytes()) * count + count - i
        items.append(Item(i, cost, i if node in demanded else None))
        if storage is None or nodes.is_view(node):
            never.add(i)
        elif node.op == "placeholder" or storage in returned:
            free.add(i)
        if not _may_run_again(node, written):
            once.add(i)
    steps = tuple(Step(0, tuple(index[source] for source in node.all_input_nodes)) for node in forward)
    cut = minimum_cut(Dataflow(steps, tuple(items)), frozenset(once), frozenset(never), frozenset(free))
    return {forward[i] for i in cut}


def _subgraph(inputs: Sequence[fx.Node], body: Iterable[fx.Node], outputs: Sequence[Any]) -> fx.Graph:
    graph, new = fx.Graph(), {}
    for node in inputs:
        new[node] = graph.placeholder(node.name)
        new[node].meta = dict(node.meta)
    for node in body:
        if node not in new:
            new[node] = graph.node_copy(node, new.__getitem__)
    graph.output([node and new[node] for node in outputs])
    return simplify(graph)


def partition(joint: fx.Graph, primal_count: int, result_count: int) -> tuple[fx.Graph, fx.Graph] | None:
    """`joint` goes from primals and cotangents to results and gradients.

    The first graph goes from the primals to the results and the residuals. The second goes from the primals,
    the cotangents and the residuals to the gradients. None if it cannot be split.
    """
    inputs, outputs = nodes.inputs_of(joint), nodes.outputs_of(joint)
    if nodes.reshapes_in_place(joint):  # a view could not be taken again
        return None
    results, gradients = outputs[:result_count], outputs[result_count:]
    body = [node for node in joint.nodes if node.op not in ("placeholder", "output")]
    early = nodes.ancestors([*results, *(node for node in body if nodes.AFTER_FORWARD not in node.meta)])
    forward = [*inputs[:primal_count], *(node for node in body if node in early)]
    late = [node for node in body if node not in early]
    demanded = {source for node in late for source in node.all_input_nodes}.union(gradients)
    kept = _choose(forward, demanded, results, nodes.written_storages(joint))
    needed = nodes.ancestors([*late, *gradients], stop=kept)
    residuals = [node for node in forward[primal_count:] if node in kept and node in needed]
    return (
        _subgraph(inputs[:primal_count], forward, [*results, *residuals]),
        _subgraph([*inputs, *residuals], (node for node in body if node in needed), gradients),
    )
