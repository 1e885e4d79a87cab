"""How `explain` hears of the graphs that run."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ftcheck._graph.graph import Graph
from ftcheck._tape.regions import Observer


class GraphRun(NamedTuple):
    """One run of a graph."""

    name: str  # such as "vjp(block)"
    graph: Graph
    results: Sequence[Tensor | None]  # none for the step of a loop, which is reported once for each pass
    is_backward: bool = False
    inputs_kept: Sequence[Tensor] = ()
    residuals: Sequence[Tensor] = ()


class GraphObserver(Observer):
    """Is told what jitted functions do too, while it is on the mode stack."""

    def graph_ran(self, run: GraphRun) -> None: ...
