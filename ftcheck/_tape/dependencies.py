"""The one walk over the tape: from values back to what they are computed from."""

import math
from collections.abc import Callable, Iterable
from operator import attrgetter

from ftcheck._tape.memory.kept import Kept
from ftcheck._tape.tape import Node, Ref, Value


class Dependencies:
    """The nodes that some values depend on. The walk stops at sources.

    A source is a value that `is_source` accepts, or one that is kept for good.
    """

    def __init__(self, is_source: Callable[[Value], bool], wanted: Iterable[Value] = ()) -> None:
        self._is_source = is_source
        self._seen: set[Value] = set()
        self.nodes: dict[Node, list[Value]] = {}  # with the results that are needed of each
        self.sources: dict[Value, None] = {}  # an ordered set
        self.constants: list[Kept] = []  # operands that no node produced
        self.uses: dict[Value, int] = {}  # how many operands of `nodes` each value is
        self.oldest: float = math.inf  # the order of the first node
        for value in wanted:
            self.add(value)

    def add(self, wanted: Value) -> None:
        stack = [wanted]
        while stack:
            value = stack.pop()
            if value in self._seen:
                continue
            self._seen.add(value)
            node = value.node
            if self._is_source(value) or node is None:
                self.sources[value] = None
            elif node in self.nodes:
                self.nodes[node].append(value)
            else:
                self.nodes[node] = [value]
                self.oldest = min(self.oldest, node.order)
                for operand in node.operands:
                    if type(operand) is Ref:
                        self.uses[operand.value] = self.uses.get(operand.value, 0) + 1
                        stack.append(operand.value)
                    elif type(operand) is Kept:
                        self.constants.append(operand)

    def in_order(self) -> list[Node]:
        return sorted(self.nodes, key=attrgetter("order"))
