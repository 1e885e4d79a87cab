"""The backward pass of one step, as graphs to call directly.

A zero in place of a missing cotangent could turn into NaN, so each pattern of missing ones has its own.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

from torch import Tensor

from ftcheck._jit.graph import Graph
from ftcheck._jit.nests import Transposed
from ftcheck._program.program import Mask, Results
from ftcheck._scan import flow
from ftcheck._scan.body import Body


class Pullback(NamedTuple):
    """For one pattern of missing cotangents."""

    results: list[int]  # those that have a cotangent, among the operands and results
    graph: Graph | None = None  # None if there is nothing to differentiate
    operands: Sequence[int] = ()  # that the graph's results are the gradients of
    forward: Graph | None = None  # if the graph starts from residuals, the step that returns them
    recurs: bool = False  # or else it runs once, which is not worth a compilation


def pullbacks(
    body: Body, transposed: Transposed, operands: Sequence[Tensor], length: int, with_residuals: bool
) -> dict[Mask, Pullback] | None:
    """One for each pattern that a pass will meet, or None if one cannot be captured."""
    tracked, used, found = flow.tracked(body, transposed.mask)[0], transposed.used, dict[Mask, Pullback]()
    mask = tuple(tracked[at] for at in body.sources)
    derivatives = {}
    while used not in found and len(found) < length:
        present = set(compress(body.outputs, used))
        pullback = Pullback(sorted(at for at in present if at >= body.count))
        if pullback.results and any(mask):
            of_a_step = transposed._replace(
                mask=mask, used=tuple(body.count + i in present for i in range(body.result_count))
            )
            derivatives[used] = of_a_step
            if (graph := body.graph([of_a_step], operands)) is None:
                return None
            pullback = pullback._replace(
                graph=graph, operands=list(compress(compress(body.sources, mask), graph.results))
            )
        carried = [tracked[at] and (at in present or at in pullback.operands) for at in range(body.carried)]
        found[used], used = pullback, (*carried, *used[body.carried :])
    recurring = list(found)[list(found).index(used) :] if used in found else []
    found |= {each: found[each]._replace(recurs=True) for each in recurring}
    is_worth_it = with_residuals and recurring == [used] and used in derivatives
    if is_worth_it and (halves := body.halves(derivatives[used], operands)):
        found[used] = found[used]._replace(forward=halves[0], graph=halves[1])
    return found


def add_at(pool: list[Any], places: Sequence[int], terms: Results) -> None:
    for at, term in zip(places, terms, strict=True):
        if term is not None:
            pool[at] = term if pool[at] is None else pool[at] + term
