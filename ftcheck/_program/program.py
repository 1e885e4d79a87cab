"""A program, and the programs that are derived from it."""

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from torch import Tensor

Mask = tuple[bool, ...]
Results = list[Tensor | None]


def merged(values: Sequence[Any], mask: Mask, chosen: Sequence[Any]) -> list[Any]:
    """`values`, with `chosen` in place of those in `mask`."""
    remaining = iter(chosen)
    return [next(remaining) if is_chosen else each for each, is_chosen in zip(values, mask, strict=True)]


class Batch(NamedTuple):
    """One vmap level, as a call meets it."""

    mask: Mask  # the inputs that have the batch, as their first dimension
    size: int
    randomness: str
    level: int


class Reverse(NamedTuple):
    """One level of reverse mode, as a call meets it."""

    mask: Mask  # the inputs that need a gradient
    level: int  # 0 for plain autograd
    stops_tangents: bool = False  # see stops.py


class Program(ABC):
    """A pure function from tensors to a list of tensors, some of which may be None.

    Each transform has one method, which gives the program to call on the level below. Those are programs in
    turn, so every order and nesting follows.
    """

    @property
    def draws(self) -> bool:
        """Whether it draws random numbers, and so must be batched even where no input is."""
        return False

    @abstractmethod
    def run(self, inputs: Sequence[Tensor]) -> Results:
        """Compute the results, with no transform left. `requires_grad` is as the caller had it."""

    @abstractmethod
    def batched(self, batch: Batch) -> "Program":
        """Its results have the batch as their first dimension, but for `unbatched_results`."""

    @abstractmethod
    def tangent(self, mask: Mask) -> "Program":
        """From the inputs and the tangents of those in `mask`, to the results and then their tangents."""

    @abstractmethod
    def forward(self, reverse: Reverse, residuals: list[Tensor]) -> "Program":
        """The same function, as a forward pass. It may fill `residuals` with what spares the backward work."""

    @abstractmethod
    def transposed(self, reverse: Reverse, used: Mask, residuals: list[Tensor]) -> "Program":
        """From the inputs and the cotangents of the `used` results, to the cotangents of the masked inputs."""

    def constant_results(self) -> Sequence[int]:
        """Once a forward pass has been called: results that have no derivative, whatever their dtype."""
        return ()

    def unbatched_results(self) -> Container[int]:
        """Once a batched program has been called: results that are the same for all examples."""
        return ()

    def aliased_results(self) -> Sequence[int]:
        """Results that share memory with an input or with each other, and so must not be written to."""
        return ()

    def paths(self) -> Sequence[tuple[int, int]]:
        """Pairs of results that the caller sees, where the second may be computed from the first."""
        return ()

    def has_separate_results(self) -> bool:
        """Whether each result may get a backward pass of its own, without `retain_graph`."""
        return False
