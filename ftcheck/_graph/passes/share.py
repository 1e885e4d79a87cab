"""Compute equal ops once, as common subexpression elimination does. Nested derivatives repeat many.

Some repeats are meant, to save memory. So a replay is a barrier, as under JAX's `prevent_cse`, an op is shared
only within one pass, and no sharing may raise the peak.
"""

from collections.abc import Hashable
from itertools import accumulate

from torch import UntypedStorage, fx

from ftcheck._graph.passes import nodes
from ftcheck._torch.ops import aten

_COMMUTATIVE = (aten.add.Tensor, aten.mul.Tensor)
_PASSES = (nodes.IN_REGION, nodes.IN_BACKWARD, nodes.AFTER_FORWARD)


def share(graph: fx.Graph) -> fx.Graph:
    if nodes.reshapes_in_place(graph):
        return graph
    everywhere = _shared(graph, only_while_alive=False)
    return everywhere if _peak(everywhere) <= _peak(graph) else _shared(graph, only_while_alive=True)


def _storages(node: fx.Node) -> set[UntypedStorage]:
    return {value.untyped_storage() for value in nodes.tensors_of(node)}


def _key(node: fx.Node) -> Hashable:
    """`repr` tells 1 from 1.0 and 0.0 from -0.0, and gives a node's name."""
    args = [repr(arg) for arg in node.args]
    kinds = {
        (value.dtype, value.device) for source in node.all_input_nodes for value in nodes.tensors_of(source)
    }
    # A kernel rounds a wider scalar if it comes first, and not otherwise.
    if node.target in _COMMUTATIVE and len(node.all_input_nodes) == 2 and len(kinds) == 1 and not node.kwargs:
        args.sort()
    layouts = [(value.dtype, value.stride()) for value in nodes.tensors_of(node)]
    return node.target, *args, repr(node.kwargs), *layouts, *map(node.meta.get, _PASSES)


def _last_reads(graph: fx.Graph) -> dict[UntypedStorage, int]:
    return {
        storage: at
        for at, node in enumerate(graph.nodes)
        for source in (node, *node.all_input_nodes)
        for storage in _storages(source)
    }


def _shared(graph: fx.Graph, only_while_alive: bool) -> fx.Graph:
    graph = nodes.copied(graph)
    written, returned = nodes.written_storages(graph), set(map(nodes.storage_of, nodes.outputs_of(graph)))
    last_reads, found, moved = _last_reads(graph), dict[Hashable, fx.Node](), set[UntypedStorage]()
    for at, node in enumerate(list(graph.nodes)):
        if nodes.op_of(node) is None or nodes.has_effect(node):
            continue
        if nodes.is_view(node) and not moved.isdisjoint(_storages(node)):  # its base is now another tensor
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
            node.meta["val"] = node.target(*args, **kwargs)
        own, read = _storages(node), (_storages(source) for source in node.all_input_nodes)
        if (
            nodes.REPLAY in node.meta
            or not own
            or not (written.isdisjoint(own.union(*read)) and returned.isdisjoint(own))
        ):
            continue
        first = found.setdefault(key := _key(node), node)
        if only_while_alive and any(last_reads.get(storage, at) < at for storage in _storages(first)):
            found[key] = node
        elif first is not node:
            moved |= own - _storages(first)
            for kept, dropped in zip(nodes.tensors_of(first), nodes.tensors_of(node), strict=True):
                reads = (last_reads.get(value.untyped_storage(), at) for value in (kept, dropped))
                last_reads[kept.untyped_storage()] = max(reads)
            node.replace_all_uses_with(first)
            graph.erase_node(node)
    return graph


def _peak(graph: fx.Graph) -> int:
    changes, seen, last_reads = [0] * (len(graph.nodes) + 1), set[UntypedStorage](), _last_reads(graph)
    for at, node in enumerate(graph.nodes):
        for storage in _storages(node) - seen:
            seen.add(storage)
            size = 0 if node.op == "placeholder" else storage.nbytes()
            changes[at] += size
            changes[last_reads[storage] + 1] -= size
    return max(accumulate(changes))
