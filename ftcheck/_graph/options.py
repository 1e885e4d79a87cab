"""What the user has chosen for a graph."""

from typing import NamedTuple

BACKENDS = ("eager", "inductor")


class GraphBudget(NamedTuple):
    """The limit on one graph. That of a loop's step is a part of the user's."""

    limit: int
    whole: int
    is_firm: bool = True  # or else a graph that does not fit takes the least that it can

    def part(self, share: float) -> "GraphBudget":
        return self._replace(limit=int(self.limit * share))


class Share(NamedTuple):
    """How much of a graph's budget its loops take, for their steps and their checkpoints."""

    part: float = 1  # of what they usually do. At 0 they take the least that they can
    growth: float = 1  # of the budget, while a refusal looks for one that would do


class Options(NamedTuple):
    """How a function is captured and run."""

    backend: str
    budget: GraphBudget | None = None
    allows_logs: bool = True  # a list that it appends to then has an entry for each capture, not for each call
