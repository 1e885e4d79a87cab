"""Refuse a shard that is computed outside `shard_map` from a replicated tensor.

The gradient of that tensor is a sum over the ranks, and outside `shard_map` nothing would add it up. Outside, a
shard looks like any tensor. So a differentiated leaf counts as one only if it has been passed as one.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from ftcheck._program.collective import Collective
from ftcheck._torch import functorch
from ftcheck._torch.compilers import tracing
from ftcheck._torch.dispatch import is_tracing, no_torch_function
from ftcheck._torch.nodes import Edge, cotangent_elements, leaf_of
from ftcheck._util.sites import user_site
from ftcheck.errors import RematError

_IN_A_TRACE = "ftcheck_shards"

_passed = WeakIdKeyDictionary()  # by leaf: the groups over which it is a shard


def check_shards(tensors: Iterable[Tensor], group: str, are_certain: bool = True) -> None:
    """Without `are_certain`, they only lead to a shard in some way, and may be replicated leaves."""
    with no_torch_function():
        for tensor in tensors:
            if is_tracing() and not tracing.is_real(data := functorch.data_of(tensor)):
                vars(tracing.graph_being_traced()).setdefault(_IN_A_TRACE, []).append(
                    (tracing.node_of(data), group)
                )
            for layer in functorch.tracked_layers(tensor) if torch.is_grad_enabled() else ():
                if layer.grad_fn is not None:
                    _check(layer.grad_fn, layer.output_nr, group, are_certain)
                elif are_certain:
                    _passed[layer] = {*_passed.get(layer, ()), group}


def shards_in(graph: fx.Graph) -> Sequence[tuple[fx.Node, str]]:
    """The values that a trace has passed as shards, each with its group."""
    return list(vars(graph).get(_IN_A_TRACE, ()))


def _below(node: Any, position: int, group: str) -> Sequence[Edge]:
    """The edges that lead on from one result of a node. A shard that has left `shard_map` has none."""
    if not isinstance(program := getattr(node, "program", None), Collective):
        return [*node.next_functions]
    term = program.terms[position]
    return (
        []
        if term is None or (program.kind, program.group) == ("shard", group)
        else [node.next_functions[term[0]]]
    )


def _check(node: Any, position: int, group: str, are_certain: bool) -> None:
    size = cotangent_elements(node, position)
    while (
        len(edges := _below(node, position, group)) == 1 and edges[0][0] is not None
    ):  # such as a cast or a view
        if cotangent_elements(*edges[0]) != size:
            break
        node, position = edges[0]
    if (leaf := leaf_of(node)) is not None:
        if are_certain:
            _passed[leaf] = {*_passed.get(leaf, ()), group}
        return
    seen, stack = set[Edge](), [(node, position)]
    while stack:
        if (edge := stack.pop())[0] is None or edge in seen:
            continue
        seen.add(edge)
        if (leaf := leaf_of(edge[0])) is not None and group not in _passed.get(leaf, ()):
            raise RematError(
                f"shard_map: at {user_site()}, a sharded argument is computed from a differentiated tensor of "
                f"shape {list(leaf.shape)}. If that is replicated, its gradient would lack the other ranks' "
                "parts. Pass it to shard_map, and compute the shard inside."
            )
        stack += _below(*edge, group)
