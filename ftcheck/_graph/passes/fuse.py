"""Give a compiler only runs of pointwise ops from a fitted graph. Given all, it would move memory about."""

import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from ftcheck._graph.passes import nodes
from ftcheck._graph.passes.fit import ROOM
from ftcheck._torch import ops

_WORTH_IT = 2**18  # bytes that a run need not write

Compile = Callable[[fx.Graph], Callable[[Sequence[Tensor]], Sequence[Tensor]]]


def _is_pointwise(node: fx.Node) -> bool:
    op = node.target
    is_pure = isinstance(op, ops.Op) and not (nodes.targets_of(node) or nodes.has_effect(node))
    return is_pure and torch.Tag.pointwise in op.tags and nodes.storage_of(node) is not None  # type: ignore[union-attr]


def fuse(graph: fx.Graph, compile: Compile) -> fx.Graph:
    graph, run = nodes.copied(graph), list[fx.Node]()
    for node in list(graph.nodes):
        joins = _is_pointwise(node) and (not run or _fits([*run, node]))
        is_aside = nodes.is_view(node) and not any(source in run for source in node.all_input_nodes)
        if not (joins or is_aside):
            if _is_worth_it(run):
                outline(graph, run, node, compile)
            run = []
        run += [node] if _is_pointwise(node) else []
    return graph


def _results(run: list[fx.Node]) -> list[fx.Node]:
    inside = set(run)
    return [node for node in run if not inside.issuperset(node.users)]


def _fits(run: list[fx.Node]) -> bool:
    """One kernel holds all its operands and results at once."""
    is_alike = run[-1].meta["val"].shape == run[0].meta["val"].shape
    return bool(is_alike and sum(node.meta["val"].nbytes for node in _results(run)) <= run[0].meta[ROOM])


def _is_worth_it(run: list[fx.Node]) -> bool:
    results = _results(run)
    return bool(results) and sum(node.meta["val"].nbytes for node in run if node not in results) >= _WORTH_IT


def outline(graph: fx.Graph, run: list[fx.Node], before: fx.Node, compile: Compile) -> None:
    """Replace these nodes by one call of what `compile` makes of them."""

    def call(part: fx.Graph, inputs: list[fx.Node]) -> fx.Node:
        kernel = compile(part)
        return graph.call_function(lambda *tensors: kernel(tensors), tuple(inputs))

    replace_by_a_call(graph, run, before, call)


def replace_by_a_call(
    graph: fx.Graph, run: list[fx.Node], before: fx.Node, call: Callable[[fx.Graph, list[fx.Node]], fx.Node]
) -> None:
    """`call` is given these nodes as a graph of their own, and adds a node that runs it on some inputs."""
    results, inside = _results(run), set(run)
    inputs = list(
        dict.fromkeys(source for node in run for source in node.all_input_nodes if source not in inside)
    )
    part, new = fx.Graph(), {}
    for i, node in enumerate(inputs):
        new[node] = part.placeholder(f"input_{i}")
        new[node].meta["val"] = node.meta["val"]
    for node in run:  # with fresh names, so that equal runs compile once
        new[node] = part.call_function(node.target, *fx.map_arg((node.args, node.kwargs), new.__getitem__))  # type: ignore[arg-type]
        new[node].meta["val"] = node.meta.get("val")
    part.output([new[node] for node in results])
    with graph.inserting_before(before):
        called = call(part, inputs)
        for i, node in enumerate(results):
            node.replace_all_uses_with(graph.call_function(operator.getitem, (called, i)), propagate_meta=True)
    for node in reversed(run):
        graph.erase_node(node)
