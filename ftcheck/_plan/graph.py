"""A recorded region as the planners see it."""

from typing import NamedTuple

_FLOPS_PER_BYTE = 4  # what moving a byte costs, so that elementwise ops are not free


def cost_of(flops: int, nbytes: int) -> int:
    """That of an op which reads and writes this many bytes. Only the FLOPs of a matmul are worth counting."""
    return flops + _FLOPS_PER_BYTE * nbytes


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


class Dataflow(NamedTuple):
    """The ops in the order in which they ran, and the values that they made."""

    steps: tuple[Step, ...]
    items: tuple[Item, ...]
