"""Give a compiler only runs of pointwise ops from a fitted graph. Given all, it would move memory about."""

import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from ftcheck._jit.passes import nodes
from ftcheck._jit.passes.fit import ROOM
from ftcheck._torch import ops

_WORTH_IT = 2**18  # bytes that a run need not write

Compile = Callable[[fx.Graph], Callable[[Sequence[Tensor]], list[Tensor]]]


def _is_pointwise(node: fx.Node) -> bool:
    op = node.target
    is_pure = isinstance(op, ops.Op) and not (nodes.targets_of(node) or nodes.has_effect(node))
    return is_pure and torch.Tag.pointwise in op.tags and nodes.storage_of(node) is not None  # type: ignore[union-attr]


def fuse(graph: fx.Graph, compile: Compile) -> fx.Graph:
    graph, run = nodes.copied(graph), list[fx.Node]()
    for node in list(graph.nodes):
        joins = _is_pointwise(node) and (not run or _fits([*run, node]))
        is_aside = nodes.is_view(node) and not any(each in run for each in node.all_input_nodes)
        if not (joins or is_aside):
            _replace(graph, run, node, compile)
            run = []
        run += [node] if _is_pointwise(node) else []
    return graph


def _results(run: list[fx.Node]) -> list[fx.Node]:
    return [node for node in run if not all(user in run for user in node.users)]


def _fits(run: list[fx.Node]) -> bool:
    """One kernel holds all its operands and results at once."""
    is_alike = run[-1].meta["val"].shape == run[0].meta["val"].shape
    return bool(is_alike and sum(node.meta["val"].nbytes for node in _results(run)) <= run[0].meta[ROOM])


def _replace(graph: fx.Graph, run: list[fx.Node], before: fx.Node, compile: Compile) -> None:
    results = _results(run)
    if sum(node.meta["val"].nbytes for node in run if node not in results) < _WORTH_IT or not results:
        return
    inputs = list(dict.fromkeys(each for node in run for each in node.all_input_nodes if each not in run))
    part, new = fx.Graph(), {}
    for i, node in enumerate(inputs):
        new[node] = part.placeholder(f"input_{i}")
        new[node].meta["val"] = node.meta["val"]
    for node in run:  # with fresh names, so that equal runs compile once
        new[node] = part.call_function(node.target, *fx.map_arg((node.args, node.kwargs), new.__getitem__))  # type: ignore[arg-type]
        new[node].meta["val"] = node.meta["val"]
    part.output([new[node] for node in results])
    kernel = compile(part)
    with graph.inserting_before(before):
        call = graph.call_function(lambda *tensors: kernel(tensors), tuple(inputs))
        for i, node in enumerate(results):
            node.replace_all_uses_with(graph.call_function(operator.getitem, (call, i)), propagate_meta=True)
    for node in reversed(run):
        graph.erase_node(node)
