"""Make fewer passes over a matmul's result where it is much larger than its operands, as attention scores are.

These rewrites change rounding, so only a compiled graph gets them.
"""

from typing import Any

import torch
from torch import fx

from ftcheck._jit.passes import nodes
from ftcheck._torch.ops import RESHAPES, aten

_PRODUCTS = (aten.mm.default, aten.bmm.default)
_WIDE = 4  # how many times larger than its operands a result must be


def rewrite_products(graph: fx.Graph) -> fx.Graph:
    """`a @ b + c @ d` becomes `[a c] @ [b; d]`, which every tangent of a product is, and `a @ b * s` `a * s @ b`."""
    graph = nodes.copied(graph)
    written = nodes.written_storages(graph)
    for node in list(graph.nodes):
        if (
            node.kwargs
            or node.target not in (aten.add.Tensor, aten.mul.Tensor)
            or nodes.storage_of(node) in written
        ):
            continue
        left, right = node.args
        first = _wide_product(left, node, written)
        if first and node.target is aten.mul.Tensor and type(right) is float:
            first.update_arg(0, _call(first, aten.mul.Tensor, first.args[0], right))
        elif first and node.target is aten.add.Tensor and (second := _wide_product(right, node, written)):
            if not (left is first and right is second and first is not second):
                continue
            (a, b), (c, d) = first.args, second.args
            left = _call(
                node,
                first.target,
                _call(node, aten.cat.default, [a, c], -1),
                _call(node, aten.cat.default, [b, d], -2),
            )
        else:
            continue
        node.replace_all_uses_with(left)
        graph.erase_node(node)
    return graph


def _wide_product(arg: Any, user: fx.Node, written: set[Any]) -> fx.Node | None:
    """The product that `arg` is a reshape of, if nothing else reads it."""
    if (
        not isinstance(arg, fx.Node)
        or nodes.storage_of(arg) is None
        or arg.meta["val"].shape != user.meta["val"].shape
    ):
        return None
    while len(arg.users) == 1 and arg.target in RESHAPES:
        arg = arg.args[0]
    if len(arg.users) != 1 or arg.target not in _PRODUCTS:
        return None
    result, operands = arg.meta["val"], [each.meta["val"] for each in arg.args]
    is_wide = result.numel() >= _WIDE * sum(each.numel() for each in operands)
    is_precise = result.dtype is user.meta["val"].dtype and result.dtype in (torch.float32, torch.float64)
    is_unchanged = written.isdisjoint(map(nodes.storage_of, (arg, *arg.args)))
    return arg if is_wide and is_precise and is_unchanged else None


def _call(before: fx.Node, op: Any, *args: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args)
    node.meta["val"] = op(*fx.map_arg(args, lambda each: each.meta["val"]))
    return node
