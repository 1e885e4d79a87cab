"""One plan for all the ranks that run a graph, since they must repeat the same collectives in the same order.

Their batches may differ in size, so they plan for the largest size that any of them has for each value.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from ftcheck._graph.graph import digest_of
from ftcheck._graph.options import GraphBudget, Share
from ftcheck._graph.passes.values import Values
from ftcheck._program.send import SEND
from ftcheck._util.ranks import agreed

ValuesFor = Callable[[Share], Values]


def in_common(
    groups: Sequence[str], budget: GraphBudget, own: ValuesFor, is_compiled: bool
) -> tuple[GraphBudget, ValuesFor]:
    """If the graphs differ in more than their sizes, each rank plans for itself, and repeats no collective."""
    what = f"is planning for a budget, {'with' if is_compiled else 'without'} a compiler"
    problem = own(Share()).problem
    outline = digest_of([op._replace(cost=0, workspace=0) for op in problem.ops], sorted(problem.results))
    if agreed(groups, what, outline, lambda found: found[0] if len(set(found)) == 1 else "") == "":
        return budget, cache(lambda share: _with_collectives_once(own(share)))
    least: Any = agreed(groups, what, list(budget), min)
    return GraphBudget(*least), cache(lambda share: _largest(groups, what, own(share)))


def _with_collectives_once(values: Values) -> Values:
    ops = zip(values.problem.ops, values.calls, strict=True)
    once = [op._replace(repeatable=op.repeatable and node.target is not SEND) for op, node in ops]
    values.problem = values.problem._replace(ops=once)
    return values


def _largest(groups: Sequence[str], what: str, values: Values) -> Values:
    ops, sizes = values.problem.ops, values.problem.sizes
    numbers = [*(op.cost for op in ops), *(op.workspace for op in ops), *sizes]
    largest: Any = agreed(groups, what, numbers, lambda found: [*map(max, zip(*found, strict=True))])
    count = len(ops)
    ops = [op._replace(cost=largest[i], workspace=largest[count + i]) for i, op in enumerate(ops)]
    values.problem = values.problem._replace(ops=ops, sizes=largest[2 * count :])
    return values
