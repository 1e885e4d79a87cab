"""Make fewer passes over a matmul's result where it is much larger than its operands, as attention scores are.

These rewrites change rounding, so only a compiled graph gets them.
"""

from typing import Any

import torch
from torch import fx

from ftcheck._jit.passes import nodes
from ftcheck._jit.passes.simplify import simplify
from ftcheck._torch.ops import RESHAPES, aten

_PRODUCTS = (aten.mm.default, aten.bmm.default)
_WIDE = 4  # how many times larger than its operands a result must be


def rewrite_products(graph: fx.Graph) -> fx.Graph:
    """`(a @ b) * s` becomes `(a * s) @ b`, and `a @ b + c @ d`, as in a tangent, becomes `[a c] @ [b; d]`."""
    graph = nodes.copied(graph)
    written = nodes.written_storages(graph)
    for node in list(graph.nodes):
        if node.target not in (aten.add.Tensor, aten.mul.Tensor) or node.kwargs:
            continue
        left, right = node.args
        first, second = (_wide_product(each, node, written) for each in node.args)
        if first and node.target is aten.mul.Tensor and type(right) is float and 1e-6 < abs(right) < 1:
            first.update_arg(0, _call(first, aten.mul.Tensor, first.args[0], right))
            node.replace_all_uses_with(node.all_input_nodes[0])
        elif first and second and node.target is aten.add.Tensor and (left, right) == (first, second):
            pairs = zip(first.args, second.args, (-1, -2), strict=True)
            joined = [_call(node, aten.cat.default, [a, b], dim) for a, b, dim in pairs]
            node.replace_all_uses_with(_call(node, first.target, *joined))
    return simplify(graph)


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
    is_unchanged = written.isdisjoint(map(nodes.storage_of, (user, arg, *arg.args)))
    return arg if is_wide and is_precise and is_unchanged else None


def _call(before: fx.Node, op: Any, *args: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args)
    node.meta["val"] = op(*fx.map_arg(args, lambda each: each.meta["val"]))
    return node
