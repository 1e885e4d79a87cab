"""Refuse what would need a sum over ranks outside `shard_map`, where nothing takes one.

That is a shard which is computed from a replicated tensor. Outside, a shard looks like any tensor. So a leaf
counts as one if it has been passed as one, or if it differs between the ranks.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from ftcheck._program.collective import Collective, compare
from ftcheck._program.send import computed_outside, sketch_of
from ftcheck._torch import functorch
from ftcheck._torch.compilers import tracing
from ftcheck._torch.dispatch import is_tracing, no_torch_function
from ftcheck._torch.distributed import is_dtensor
from ftcheck._torch.nodes import Edge, all_nodes, leaf_of, only_rearranges
from ftcheck._util.sites import user_site

_IN_A_TRACE = "ftcheck_shards"

_passed = WeakIdKeyDictionary()  # by leaf: the groups over which it is a shard


def check_shards(tensors: Iterable[Tensor], group: str, are_certain: bool = True) -> None:
    """Without `are_certain`, they only lead to a shard in some way, and may be replicated leaves."""
    edges = []
    with no_torch_function():
        for tensor in tensors:
            if is_tracing() and not tracing.is_real(data := functorch.data_of(tensor)):
                found = vars(tracing.graph_being_traced()).setdefault(_IN_A_TRACE, [])
                found.append((tracing.node_of(data), group, are_certain))
            for layer in functorch.tracked_layers(tensor) if torch.is_grad_enabled() else ():
                edge = layer.grad_fn and _past_views((layer.grad_fn, layer.output_nr), group)
                if (leaf := leaf_of(edge[0]) if edge else layer) is None:
                    edges.append(edge)
                elif are_certain:
                    _passed[leaf] = {*_passed.get(leaf, ()), group}
        leaves = [x for x in _leaves_below(edges, group) if not (group in _passed.get(x, ()) or is_dtensor(x))]
        if leaves:
            compare(list(map(sketch_of, leaves)), group, are_shards=True)


def shards_in(graph: fx.Graph) -> Sequence[tuple[fx.Node, str, bool]]:
    """The values that a trace has given to `check_shards`, each with its other arguments."""
    return list(vars(graph).get(_IN_A_TRACE, ()))


def collectives_behind(tensors: Iterable[Tensor], group: str) -> set[str | None]:
    """The kinds of the last collectives of a group that their gradients would pass."""
    is_one = lambda node: isinstance(program := _program_of(node), Collective) and program.group == group
    with no_torch_function():
        layers = [layer for tensor in tensors for layer in functorch.tracked_layers(tensor)]
        return {
            _program_of(node).kind for node in all_nodes(layers, lambda node: not is_one(node)) if is_one(node)
        }


def _program_of(node: Any) -> Any:
    return getattr(node, "program", None)


def _below(edge: Edge, group: str) -> Sequence[Edge]:
    """The edges that lead on from one result of a node. A shard that has left `shard_map` has none."""
    node, position = edge
    if (program := _program_of(node)) is not None and group in program.summed_groups:
        raise computed_outside(f" at {user_site()}")
    if not isinstance(program, Collective):
        return [edge for edge in node.next_functions if edge[0] is not None]
    term = program.terms[position]
    return (
        []
        if term is None or (program.kind, program.group) == ("shard", group)
        else [node.next_functions[term[0]]]
    )


def _past_views(edge: Edge, group: str) -> Edge:
    """And past casts, and the gates of another axis."""
    is_a_gate = lambda node: isinstance(program := _program_of(node), Collective) and program.aliased_results()
    while (only_rearranges(edge[0]) or is_a_gate(edge[0])) and (edges := _below(edge, group)):
        edge = edges[0]
    return edge


def _leaves_below(edges: Sequence[Any], group: str) -> Iterator[Tensor]:
    seen, stack = set[Edge](), list(edges)
    while stack:
        if (edge := stack.pop())[0] is not None and edge not in seen:
            seen.add(edge)
            if (leaf := leaf_of(edge[0])) is not None:
                yield leaf
            stack += _below(edge, group)
