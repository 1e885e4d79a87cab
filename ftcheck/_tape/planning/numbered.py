"""A region's tape as the graph of plain numbers that a planner takes."""

from bisect import bisect_right
from collections.abc import Sequence

from ftcheck._plan.graph import Dataflow, Item, Step
from ftcheck._tape.regions import Region
from ftcheck._tape.tape import Node, Ref, Value


class NumberedTape:
    """A region's tape as a `Dataflow`, and the way back from its numbers."""

    def __init__(self, region: Region, nodes: Sequence[Node]) -> None:
        self._region, self._forwards = region, {*region.with_forwards()} - {region}
        self.orders = [node.order for node in nodes]
        self._steps = {node: at for at, node in enumerate(nodes)}
        self._born: dict[Value, int] = {}
        reads = [
            [
                operand.value
                for operand in node.operands
                if type(operand) is Ref and self._admit(operand.value, at)
            ]
            for at, node in enumerate(nodes)
        ]
        demands: dict[Value, int] = {}
        for claim in region.live_claims():
            at = max(bisect_right(self.orders, claim.order) - 1, 0)
            if nodes and (value := claim.value) is not None and self._admit(value, at):
                demands[value] = max(at, demands.get(value, 0))
        self.values = sorted(self._born, key=lambda value: (self._born[value], value.node in self._steps))
        number = {value: i for i, value in enumerate(self.values)}
        self.reads = tuple([tuple([number[value] for value in its_reads]) for its_reads in reads])
        self.items = tuple([Item(self._born[value], value.nbytes, demands.get(value)) for value in self.values])

    def _admit(self, value: Value, at: int) -> bool:
        """Whether `value` is this region's to keep or recompute."""
        if value.node in self._steps:
            self._born[value] = self._steps[value.node]
            return True
        if value.node is None or not self._forwards or not self._region.ran(value.node):
            return False
        if value.kept is not None or not self._forwards.isdisjoint(value.chosen_by):
            return False
        self._born[value] = min(at, self._born.get(value, at))  # from the tape of the forward region
        return True

    def is_own(self, index: int) -> bool:
        return self.values[index].node in self._steps

    def graph(self, costs: Sequence[int], workspaces: Sequence[int]) -> Dataflow:
        return Dataflow(tuple(map(Step, costs, self.reads, workspaces)), self.items)
