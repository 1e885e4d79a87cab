"""A recorded region as the planners see it."""

from typing import NamedTuple

FLOPS_PER_BYTE = 4  # what moving a byte costs, so that elementwise ops are not free


class Step(NamedTuple):
    """An op."""

    cost: int
    reads: tuple[int, ...]  # the region's inputs are free, and left out
    workspace: int = 0  # what its kernel takes for itself, and that of its backward too


class Item(NamedTuple):
    """A value. Each comes after the values that it depends on."""

    step: int
    nbytes: int
    demanded_at: int | None  # the last step at which autograd saved it


class Graph(NamedTuple):
    """The ops in the order in which they ran, and the values that they made."""

    steps: tuple[Step, ...]
    items: tuple[Item, ...]
