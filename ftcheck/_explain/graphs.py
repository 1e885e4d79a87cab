"""What a captured graph keeps and recomputes within itself, from the notes on its nodes."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx

from ftcheck._graph.passes import nodes
from ftcheck._torch import ops
from ftcheck._util.opcall import OpCall


def kept_within(graph: fx.Graph) -> list[fx.Node]:
    """The nodes that made the memory which a backward pass inside the graph reads from its forward pass."""
    makers: dict[object, fx.Node] = {}
    kept: dict[fx.Node, None] = {}
    for node in graph.nodes:
        if node.op == "call_function" and (nodes.REPLAY in node.meta or nodes.IN_BACKWARD in node.meta):
            read = (makers.get(nodes.storage_of(source)) for source in node.all_input_nodes)
            kept |= dict.fromkeys(maker for maker in read if maker is not None and maker.meta["val"].dim())
        elif nodes.storage_of(node) is not None and not nodes.is_view(node):
            makers.setdefault(nodes.storage_of(node), node)
    return list(kept)


def recomputed(graph: fx.Graph, is_backward: bool) -> Iterator[OpCall]:
    """The replays, and in the graph of a backward pass, whatever it repeats of the forward pass."""
    for node in graph.nodes:
        if not isinstance(node.target, ops.Op) or nodes.is_view(node) or ops.is_uninitialized(node.target):
            continue
        if nodes.REPLAY in node.meta or (is_backward and nodes.IN_BACKWARD not in node.meta):
            results = nodes.tensors_of(node)
            shapes, size = tuple(result.shape for result in results), sum(result.nbytes for result in results)
            yield OpCall(node.target, shapes, size, frozenset(), lambda node=node: _arguments(node), None)  # type: ignore[misc]


def _arguments(node: fx.Node) -> tuple[list[Any], dict[str, Any]]:
    shape_of = lambda source: value.shape if isinstance(value := source.meta.get("val"), Tensor) else None
    args, kwargs = fx.map_arg((node.args, node.kwargs), shape_of)
    return [list(arg) if isinstance(arg, list) else arg for arg in args], dict(kwargs)


def as_text(name: str, module: fx.GraphModule) -> str:
    """Python code, with each tensor's dtype and shape."""
    code = module.graph.python_code("self", verbose=True).src.strip()
    return f"# {name}\n" + "\n".join(
        line for line in code.splitlines() if line.strip() and "# " not in line[:8]
    )
