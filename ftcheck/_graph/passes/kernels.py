"""Write some ops in the form for which Inductor makes its quickest code on the CPU."""

import math
from typing import Any

import torch
from torch import fx

from ftcheck._graph.passes import nodes
from ftcheck._torch.ops import aten

_TINY = 2**15  # multiplications, which a fused loop finishes in the time that it takes to call a matmul
_NARROW = 16  # columns, which fill one vector register


def rewrite_for_the_cpu(graph: fx.Graph) -> fx.Graph:
    graph = nodes.copied(graph)
    for node in list(graph.nodes):
        value = node.meta.get("val")
        if not (isinstance(value, torch.Tensor) and value.is_cpu and value.is_contiguous() and value.numel()):
            continue
        with graph.inserting_before(node):
            new = _rewritten(node)
        if new is not None:
            node.replace_all_uses_with(new)
            graph.erase_node(node)
    return graph


def _rewritten(node: fx.Node) -> fx.Node | None:
    if node.target is aten.roll.default:
        return _rolled(node)
    return _looped(node) if is_tiny(node) else _transposed(node) if _is_narrow(node) else None


def _rolled(node: Any) -> fx.Node | None:
    """Inductor would gather each element by its index modulo the length, and not vectorize."""
    source, shifts, dims = (*node.args, node.kwargs.get("dims", []))[:3]
    shape = node.meta["val"].shape
    if len(shifts) != 1 or not (dims or len(shape) == 1):
        return None
    dim = dims[0] if dims else 0
    if not (cut := -shifts[0] % shape[dim]):
        return None
    parts = [
        nodes.traced_call(node.graph, aten.slice.Tensor, source, dim, *ends) for ends in ((cut, None), (0, cut))
    ]
    joined = nodes.traced_call(node.graph, aten.cat.default, parts, dim)
    return joined if joined.meta["val"].stride() == node.meta["val"].stride() else None


def is_tiny(node: Any) -> bool:
    """Whether it is a matmul that is best as a fused loop, on the CPU."""
    if node.target not in (aten.mm.default, aten.bmm.default) or node.meta["val"].element_size() < 4:
        return False
    work = math.prod(node.meta["val"].shape) * node.args[0].meta["val"].shape[-1]
    return bool(node.meta["val"].is_cpu and node.meta["val"].is_floating_point() and 0 < work <= _TINY)


def _looped(node: Any) -> fx.Node:
    left, right = (
        nodes.traced_call(node.graph, aten.unsqueeze.default, factor, dim)
        for factor, dim in zip(node.args, (-1, -3), strict=True)
    )
    products = nodes.traced_call(node.graph, aten.mul.Tensor, left, right)
    total = nodes.traced_call(node.graph, aten.sum.dim_IntList, products, [-2])
    return nodes.traced_call(node.graph, aten.clone.default, total, memory_format=torch.contiguous_format)


def _is_narrow(node: Any) -> bool:
    """As a classifier's logits are. BLAS vectorizes along a row of the result, so it is slow on short ones."""
    if node.target is not aten.mm.default or node.meta["val"].dtype not in (torch.float32, torch.float64):
        return False
    rows, columns = node.meta["val"].shape
    return bool(
        1 < columns < _NARROW and rows >= 4 * _NARROW and node.args[0].meta["val"].shape[1] >= 4 * _NARROW
    )


def _transposed(node: Any) -> fx.Node:
    left, right = (nodes.traced_call(node.graph, aten.t.default, factor) for factor in node.args)
    product = nodes.traced_call(
        node.graph, aten.t.default, nodes.traced_call(node.graph, aten.mm.default, right, left)
    )
    return nodes.traced_call(node.graph, aten.clone.default, product, memory_format=torch.contiguous_format)
