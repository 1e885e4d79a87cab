"""The ways from a graph to a function of its inputs. None of them keeps anything."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from ftcheck._graph.callees import CALL, DRAW, by_digest
from ftcheck._graph.graph import Graph
from ftcheck._graph.options import GraphBudget
from ftcheck._graph.passes.draws import Outline, isolate_draws
from ftcheck._graph.passes.fit import fit
from ftcheck._graph.passes.hazards import avoid_hazards
from ftcheck._graph.passes.layouts import pin_layouts
from ftcheck._graph.passes.products import rewrite_products
from ftcheck._graph.passes.values import Values
from ftcheck._plan import evict
from ftcheck._torch.compilers import tracing
from ftcheck._torch.tensors import with_counter

Lowered = Callable[..., Sequence[Tensor]]

_SLACK = 1 / 32  # of a budget that has been planned in full, for the copies that a check makes


def as_python(graph: Graph, rewritten: fx.Graph) -> Lowered:
    """Call torch's kernels one by one, as `rewritten` lists them."""
    forward: Lowered = fx.GraphModule(graph.module, pin_layouts(rewritten)).forward
    forward.__globals__["__name__"] = __name__  # so that its lines are not taken for the user's
    return torch.enable_grad()(forward) if graph.has_workspace else forward


def by_inductor(graph: Graph, outline: Outline) -> Lowered:
    """`outline` turns a part that Inductor must not see into a call."""
    rewritten = avoid_hazards(rewrite_products(graph.module.graph), outline)
    rewritten = isolate_draws(rewritten, outline) if graph.draws else rewritten
    run = tracing.inductor(
        fx.GraphModule(graph.module, rewritten), lambda: [meta.empty() for meta in graph.inputs]
    )
    count, pairs = len(graph.outputs), [(i, first) for i, first in graph.aliases.items() if i != first]

    def with_shared_counters(*inputs: Tensor) -> list[Tensor]:
        outputs = list(run(*inputs)[:count])
        for i, first in pairs:  # or autograd would miss a write to a result that is also a residual
            outputs[i] = with_counter(outputs[i], outputs[first])
        return outputs

    return with_shared_counters if pairs or graph.draws else run


def peak_of(graph: Graph) -> int:
    """In bytes, when it runs op by op with nothing repeated."""
    return evict.unplanned(_values(graph, 1).problem)[1]


def within(graph: Graph, budget: GraphBudget | None, margin: int) -> tuple[fx.Graph | None, float]:
    """The graph with repeats, if `margin` times its peak exceeds the budget, and the bytes left for a check."""
    if budget is None:
        return None, math.inf
    values = _values(graph, 1)
    spare = budget.limit - margin * evict.unplanned(values.problem)[1]
    fitted = fit(values, graph.module.graph, budget, partial(_values, graph)) if spare < 0 else None
    return fitted, max(spare, _SLACK * budget.limit)


def _values(graph: Graph, growth: float) -> Values:
    """Under a budget that is `growth` times as large, of which a loop takes a share."""

    def of_a_callee(node: Any) -> tuple[int, int] | None:
        return by_digest[node.args[0]].memory(growth) if node.target in (CALL, DRAW) else None

    return Values(graph.module.graph, of_a_callee)
