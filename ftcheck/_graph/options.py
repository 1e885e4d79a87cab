"""What the user has chosen for a graph."""

from typing import NamedTuple

BACKENDS = ("eager", "inductor")


class GraphBudget(NamedTuple):
    """The limit on one graph. That of a loop's step is a part of the user's."""

    limit: int
    whole: int

    def part(self, share: float) -> "GraphBudget":
        return GraphBudget(int(self.limit * share), self.whole)


class Options(NamedTuple):
    """How a function is captured and run."""

    backend: str
    budget: GraphBudget | None = None
    allows_logs: bool = True  # a list that it appends to then has an entry for each capture, not for each call
