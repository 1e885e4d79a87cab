"""Turn a captured graph into something to call."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ftcheck._tape.memory.layout import Layout
from ftcheck._torch import ops, tracing
from ftcheck._torch.ops import aten
from ftcheck.errors import RematError

Run = Callable[..., Sequence[Tensor]]

_IDENTITIES = (aten.detach.default, aten.alias.default)


def _has_effect(node: fx.Node) -> bool:
    op = node.target
    if isinstance(op, ops.Op) and (op.namespace not in ("aten", "prims") or ops.has_effect(op)):
        return True
    return node.is_impure()


def _simplify(graph: fx.Graph) -> None:
    """Drop what only autograd cared about, and what no output depends on."""
    reshapes_in_place = any(torch.Tag.inplace_view in getattr(node.target, "tags", ()) for node in graph.nodes)
    for node in graph.nodes:
        if node.target in _IDENTITIES and not reshapes_in_place:
            node.replace_all_uses_with(node.args[0])
    graph.eliminate_dead_code(_has_effect)


def _laid_out(tensor: Tensor, stride: tuple[int, ...]) -> Tensor:
    return (
        tensor if tensor.stride() == stride else Layout(tensor.dtype, tensor.shape, stride, 0).conform(tensor)
    )


def _pin_layouts(graph: fx.Graph) -> None:
    """Replayed views are strides over a storage, and a kernel may not lay it out as its fake form did."""
    for node in list(graph.nodes):
        op = node.args[0].target if node.target is operator.getitem else node.target
        if not isinstance(op, ops.Op) or ops.is_view(op) or ops.written_parameters(op):
            continue
        value = node.meta.get("val")
        if isinstance(value, Tensor) and value.dim() > 1 and _feeds_strides(node):
            with graph.inserting_after(node):
                pinned = graph.call_function(_laid_out, (node, value.stride()))
            node.replace_all_uses_with(pinned, lambda user, pinned=pinned: user is not pinned)


def _feeds_strides(node: fx.Node) -> bool:
    is_alias = lambda user: (
        isinstance(user.target, ops.Op) and (ops.is_view(user.target) or ops.written_parameters(user.target))
    )
    return any(
        user.target is aten.as_strided.default or (is_alias(user) and _feeds_strides(user))
        for user in node.users
    )


def offset_inputs(graph: fx.Graph) -> list[int]:
    """The inputs that the graph reads by absolute offset."""
    inputs = (node for node in graph.nodes if node.op == "placeholder")
    return [i for i, node in enumerate(inputs) if _feeds_strides(node)]


def eager(module: fx.GraphModule, tensors: Sequence[Tensor]) -> Run:
    _simplify(module.graph)
    _pin_layouts(module.graph)
    module.recompile()
    return module.forward


def inductor(module: fx.GraphModule, tensors: Sequence[Tensor]) -> Run:
    _simplify(module.graph)
    module.recompile()
    try:
        return tracing.inductor(module, tensors)
    except FileNotFoundError as error:
        raise RematError(
            'jit: backend="inductor" needs a C++ compiler, and found none that works. Install g++, point '
            'the CXX environment variable at one, or use backend="eager".'
        ) from error


BACKENDS: dict[str, Callable[[fx.GraphModule, Sequence[Tensor]], Any]] = {
    "eager": eager,
    "inductor": inductor,
}
