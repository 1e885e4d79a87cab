"""A program, and the programs that are derived from it."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ftcheck._program.meta import Meta, meta_of
from ftcheck._torch.compilers import tracing

Mask = tuple[bool, ...]
Results = list[Tensor | None]


def merged(values: Sequence[Any], mask: Mask, chosen: Sequence[Any]) -> list[Any]:
    """`values`, with `chosen` in place of those in `mask`."""
    remaining = iter(chosen)
    return [next(remaining) if is_chosen else value for value, is_chosen in zip(values, mask, strict=True)]


class VmapLevel(NamedTuple):
    """One vmap level, as a call meets it."""

    mask: Mask  # the inputs that have the batch, as their first dimension
    size: int
    randomness: str
    level: int


class GradLevel(NamedTuple):
    """One level of reverse mode, as a call meets it."""

    mask: Mask  # the inputs that need a gradient
    level: int  # 0 for plain autograd
    stops_tangents: bool = False  # see stops.py


class Effect(enum.Flag):
    """What a program does besides computing its results. A write is no effect, since it becomes a result."""

    NONE = 0
    DRAWS = enum.auto()  # random numbers, so it must be batched even where no input is


class Residuals(NamedTuple):
    """What a forward pass keeps beside its inputs, to spare its backward pass some work."""

    tensors: Sequence[Tensor] = ()
    purpose: Any = None  # which backward pass they are for, in the program's own terms


NO_RESIDUALS = Residuals()


class Outcome(NamedTuple):
    """What one run of a program gives. Each level takes its own part on the way back to the caller."""

    results: Results
    # For each vmap, innermost first: the indices of the results that lack its batch. Empty if none does.
    unbatched: Sequence[Container[int]] = ()
    constant: Sequence[int] = ()  # the indices of the results that need no gradient at the first grad level
    residuals: Residuals = NO_RESIDUALS  # for that level to save


class Program(ABC):
    """A pure function from tensors to a list of tensors, some of which may be None. It never changes.

    Each transform has one method, which gives the program to call on the level below. Those are programs in
    turn, so every order and nesting follows.
    """

    __slots__ = ()

    @abstractmethod
    def run(self, inputs: Sequence[Tensor], residuals: Residuals) -> Outcome:
        """Compute the results, with no transform left. `requires_grad` is as the caller had it."""

    @abstractmethod
    def batched(self, level: VmapLevel) -> "Program":
        """Its results have the batch as their first dimension, but for those that `run` says lack it."""

    @abstractmethod
    def tangent(self, mask: Mask) -> "Program":
        """From the inputs and the tangents of those in `mask`, to the results and then their tangents."""

    @abstractmethod
    def forward(self, level: GradLevel) -> "Program":
        """The same function, as the forward pass of this level."""

    @abstractmethod
    def transposed(self, level: GradLevel, used: Mask) -> "Program":
        """From the inputs and the cotangents of the `used` results, to the cotangents of the masked inputs."""

    # What is known before it runs.

    def result_metas(self, inputs: Sequence[Meta]) -> list[Meta | None]:
        """The shapes of its results, with any batch that they may have. None for one that is missing."""
        with tracing.fake_tensors():
            results = self.run([meta.empty() for meta in inputs], NO_RESIDUALS).results
        return [None if result is None else meta_of(result) for result in results]

    @property
    def effects(self) -> Effect:
        return Effect.NONE

    @property
    def saves_inputs(self) -> bool:
        """If not, `transposed` takes the cotangents alone."""
        return True

    @property
    def needs_every_cotangent(self) -> bool:
        """If so, `transposed` is given zeros for a result that needs a gradient and has got none."""
        return False

    @property
    def summed_groups(self) -> Container[str]:
        """The process groups over which a result may be a replicated sum."""
        return ()

    @property
    def keeps_residuals(self) -> bool:
        """Whether the next grad level is its first, which saves residuals. Any other saves the inputs alone."""
        return False

    def constant_results(self, mask: Mask) -> Sequence[int]:
        """The indices of results that are known to need no gradient when the inputs in `mask` do."""
        return ()

    def aliased_results(self) -> Sequence[int]:
        """The indices of the results that share memory with an input or each other, and so are read-only."""
        return ()

    def paths(self) -> Sequence[tuple[int, int]]:
        """Pairs of results that the caller sees, where the second may be computed from the first."""
        return ()

    def has_separate_results(self) -> bool:
        """Whether each result may get a backward pass of its own, without `retain_graph`."""
        return False
