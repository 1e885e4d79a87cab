"""Make fewer passes over a matmul's result, above all a wide one that is much larger than its operands.

These rewrites change rounding, so only a compiled graph gets them.
"""

from typing import Any

import torch
from torch import fx

from ftcheck._graph.passes import nodes
from ftcheck._graph.passes.simplify import simplify
from ftcheck._torch.ops import RESHAPES, aten

_PRODUCTS = (aten.mm.default, aten.bmm.default)
_WIDE = 4  # how many times larger than its operands a result must be


def rewrite_products(graph: fx.Graph) -> fx.Graph:
    """A wide `(a @ b) * s` becomes `(a * s) @ b`, and `a @ b + c @ d`, as in a tangent, `[a c] @ [b; d]`.

    A narrow sum of two products becomes one `addmm`.
    """
    graph = nodes.copied(graph)
    written = nodes.written_storages(graph)
    for node in list(graph.nodes):
        if node.target not in (aten.add.Tensor, aten.mul.Tensor) or node.kwargs:
            continue
        left, right = node.args
        first, second = (_product(arg, node, written) for arg in node.args)
        is_a_scale = node.target is aten.mul.Tensor and type(right) is float and 1e-6 < abs(right) < 1
        if first and is_a_scale and _is_wide(first):
            first.update_arg(0, _call(first, aten.mul.Tensor, first.args[0], right))
            node.replace_all_uses_with(node.all_input_nodes[0])
        elif first and second and node.target is aten.add.Tensor and (left, right) == (first, second):
            if _is_wide(first) and _is_wide(second):
                pairs = zip(first.args, second.args, (-1, -2), strict=True)
                joined = [_call(node, aten.cat.default, [a, b], dim) for a, b, dim in pairs]
                node.replace_all_uses_with(_call(node, first.target, *joined))
            elif first.target is aten.mm.default and first is not second:
                node.replace_all_uses_with(_call(node, aten.addmm.default, second, *first.args))
    return simplify(graph)


def _product(arg: Any, user: fx.Node, written: set[Any]) -> fx.Node | None:
    """The product that `arg` is a reshape of, if nothing else reads it."""
    if nodes.storage_of(arg if isinstance(arg, fx.Node) else None) is None:
        return None
    if arg.meta["val"].shape != user.meta["val"].shape:
        return None
    while len(arg.users) == 1 and arg.target in RESHAPES:
        arg = arg.args[0]
    if len(arg.users) != 1 or arg.target not in _PRODUCTS:
        return None
    dtype = arg.meta["val"].dtype
    is_precise = dtype is user.meta["val"].dtype and dtype in (torch.float32, torch.float64)
    is_unchanged = written.isdisjoint(map(nodes.storage_of, (user, arg, *arg.args)))
    return arg if is_precise and is_unchanged else None


def _is_wide(product: Any) -> bool:
    return bool(product.meta["val"].numel() >= _WIDE * sum(arg.meta["val"].numel() for arg in product.args))


def _call(before: fx.Node, op: Any, *args: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        return nodes.traced_call(before.graph, op, *args)
