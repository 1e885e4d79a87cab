"""The op by which a graph calls Python. No pass drops it, no region replays it, and no backward pass has it."""

import itertools
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from ftcheck._graph.passes import nodes
from ftcheck._graph.passes.simplify import simplify
from ftcheck._torch.compilers.tracing import graph_being_traced
from ftcheck._torch.dispatch import is_tracing, no_torch_function
from ftcheck._torch.functorch import down_to
from ftcheck._torch.ops import aten

_functions = weakref.WeakValueDictionary[int, Callable[[Sequence[Tensor]], None]]()
_keys, _tickets = itertools.count(), itertools.count(1)


def _effect(key: int, inputs: Sequence[Tensor]) -> Tensor:
    _functions[key](inputs)
    return torch.full((), next(_tickets), device="cpu")


_library = torch.library.Library("ftcheck", "FRAGMENT")
_library.define("effect(int key, Tensor[] inputs) -> Tensor")
_library.impl("effect", _effect, "CompositeExplicitAutograd")
torch.library.register_fake("ftcheck::effect", lambda *_: torch.full((), 0, device="cpu"), lib=_library)
EFFECT = torch.ops.ftcheck.effect.default


def call_python(fn: Callable[[Sequence[Tensor]], None], inputs: Sequence[Tensor]) -> Tensor:
    """Call `fn` on plain tensors, now or when the graph runs. Returns a ticket, which is new at each run."""
    _functions[key := next(_keys)] = fn
    with no_torch_function(), down_to(0):
        ticket: Tensor = EFFECT(key, list(inputs))
    if is_tracing():
        graph_being_traced().find_nodes(op="call_function", target=EFFECT)[-1].meta["ftcheck_callee"] = fn
    return ticket


def without_effects(graph: fx.Graph) -> fx.Graph:
    """For a graph that repeats a forward pass. Its tickets are 0."""
    if not any(node.target is EFFECT for node in graph.nodes):
        return graph
    graph = nodes.copied(graph)
    for node in (node for node in graph.nodes if node.target is EFFECT):
        node.target, node.args, node.kwargs = aten.zeros.default, ([],), {"dtype": torch.int64, "device": "cpu"}
    return simplify(graph)
