"""Facts about the nodes of a captured graph, from their ops and their fake results."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, UntypedStorage, fx

from ftcheck._program.send import SEND
from ftcheck._tape.ops import rng
from ftcheck._tape.ops.opclass import classify
from ftcheck._torch import ops
from ftcheck._torch.compilers import tracing

# What a capture notes in `node.meta`.
SITE = "ftcheck_site"
REPLAY = tracing.REPLAY  # it repeats an op of a region on purpose
IN_REGION = "ftcheck_in_region"
IN_BACKWARD = "ftcheck_in_backward"  # which backward pass, counted from 1
AFTER_FORWARD = "ftcheck_after_forward"  # in a joint graph
EXACT_ZERO = "ftcheck_exact_zero"  # a missing tangent, which stays zero even times infinity

_HARMLESS = ("aten", "prim", "prims", "profiler")


def copied(graph: fx.Graph) -> fx.Graph:
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def newest(graph: fx.Graph) -> fx.Node:
    node: fx.Node = next(iter(reversed(graph.nodes)))
    return node


def traced_call(graph: fx.Graph, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """A new node, with its fake result."""
    node = graph.call_function(op, args, kwargs)
    node.meta["val"] = op(*fx.map_arg(args, lambda source: source.meta["val"]), **kwargs)
    return node


def inputs_of(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def outputs_of(graph: fx.Graph) -> list[Any]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def is_getitem(node: fx.Node) -> bool:
    """Whether it takes one result of an op that has several."""
    return node.target is operator.getitem


def op_of(node: fx.Node) -> ops.Op | None:
    """The op that made its value, which may be one result of several."""
    target = node.all_input_nodes[0].target if is_getitem(node) else node.target
    return target if isinstance(target, ops.Op) else None


def is_view(node: fx.Node) -> bool:
    return (op := op_of(node)) is not None and ops.is_view(op)


def maker_of(node: fx.Node) -> fx.Node:
    """The node whose memory it is a view of, or itself."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def storage_of(node: fx.Node | None) -> UntypedStorage | None:
    value = None if node is None else node.meta.get("val")
    return value.untyped_storage() if isinstance(value, Tensor) else None


def tensors_of(node: fx.Node) -> list[Tensor]:
    """Its fake results."""
    value = node.meta.get("val")
    return [
        part for part in (value if isinstance(value, tuple | list) else [value]) if isinstance(part, Tensor)
    ]


def results_of(node: fx.Node) -> list[fx.Node]:
    """Itself, or if it has several results, the nodes that pick them."""
    is_several = isinstance(node.meta.get("val"), tuple | list)
    return [user for user in node.users if user.target is operator.getitem] if is_several else [node]


def targets_of(node: fx.Node) -> list[fx.Node]:
    """The nodes whose memory it writes to."""
    if not isinstance(op := node.target, ops.Op) or not (written := classify(op).written):
        return []
    if (training := ops.parameter_named(op, "training")) and training.among(node.args, node.kwargs) is False:
        written = tuple(parameter for parameter in written if "running_" not in parameter.name)
    targets: list[fx.Node] = []
    fx.map_arg([parameter.among(node.args, node.kwargs) for parameter in written], targets.append)
    return targets


def written_storages(graph: fx.Graph) -> set[UntypedStorage | None]:
    return {storage_of(target) for node in graph.nodes for target in targets_of(node)}


def written_inputs(graph: fx.Graph) -> list[int]:
    written = written_storages(graph)
    return [i for i, node in enumerate(inputs_of(graph)) if storage_of(node) in written]


def storages_read_by(graph: fx.Graph, targets: Iterable[ops.Op]) -> set[UntypedStorage | None]:
    return {storage_of(node.all_input_nodes[0]) for node in graph.nodes if node.target in targets}


def aliased(results: Sequence[fx.Node | None], inputs: Sequence[fx.Node]) -> list[int]:
    """The results that share their storage with another, or with an input."""
    storages = [id(storage_of(node)) for node in (*results, *inputs)]
    return [i for i, node in enumerate(results) if node is not None and storages.count(storages[i]) > 1]


def draws(node: fx.Node) -> bool:
    op = node.target
    return isinstance(op, ops.Op) and classify(op).random and rng.draws(op, node.args, node.kwargs)


def reshapes_in_place(graph: fx.Graph) -> bool:
    return any(is_view(node) and targets_of(node) for node in graph.nodes)


def is_opaque(node: fx.Node) -> bool:
    """Whether it is a custom op that may have any effect, or give another result the next time."""
    if node.op != "call_function" or node.target is operator.getitem:
        return False
    op = node.target
    return not isinstance(op, ops.Op) or not (op.namespace in _HARMLESS or classify(op).replayable)


def has_effect(node: fx.Node) -> bool:
    """Other than on memory that the graph has made."""
    op = node.target
    is_a_check = isinstance(op, ops.Op) and ops.has_effect(op) and not classify(op).written
    # A loop that takes a ticket calls a callback.
    sources = filter(None, map(op_of, node.all_input_nodes))
    has_a_ticket = any(source.name() == "ftcheck::effect" for source in sources)
    is_a_check |= op is SEND and node.args[1] == "compare"
    return is_a_check or has_a_ticket or is_opaque(node) or draws(node)


def ancestors(roots: Iterable[fx.Node | None], stop: Iterable[fx.Node] = ()) -> set[fx.Node]:
    """The roots and all that they are computed from, as far back as `stop`."""
    found, stack, stop = set(), [root for root in roots if root is not None], set(stop)
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += () if node in stop else node.all_input_nodes
    return found
