"""Linear maps as a program. Their derivatives are themselves and their transposes, so it saves nothing."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import torch
from torch import Tensor

from ftcheck._program.program import GradLevel, Mask, Outcome, Program, Residuals, VmapLevel


class LinearMap(ABC):
    """From one tensor to another."""

    @abstractmethod
    def __call__(self, tensor: Tensor) -> Tensor: ...

    @abstractmethod
    def transposed(self, level: GradLevel) -> "LinearMap": ...

    @abstractmethod
    def batched(self, level: VmapLevel) -> "LinearMap":
        """Its input and its result have the batch as their first dimension."""

    def tangent(self) -> "LinearMap":
        return self


@dataclass(frozen=True)
class Adjoints(LinearMap):
    """A function and its transpose, which are the same for all examples."""

    apply: Callable[[Tensor], Tensor]
    transpose: Callable[[Tensor], Tensor]

    def __call__(self, tensor: Tensor) -> Tensor:
        return self.apply(tensor)

    def transposed(self, level: GradLevel) -> LinearMap:
        return Adjoints(self.transpose, self.apply)

    def batched(self, level: VmapLevel) -> LinearMap:
        return Adjoints(torch.vmap(self.apply), torch.vmap(self.transpose))


@dataclass(frozen=True, slots=True, eq=False)
class Diagonal(Program):
    """Each result is one input under one map, and no input is used twice."""

    terms: Sequence[tuple[int, LinearMap] | None]  # for each result: which input, and which map. None for none
    unbatched: Sequence[set[int]] = ()  # as in an `Outcome`

    @property
    def saves_inputs(self) -> bool:
        return False

    def run(self, inputs: Sequence[Tensor], residuals: Residuals) -> Outcome:
        with torch.no_grad():
            results = [None if term is None else term[1](inputs[term[0]].detach()) for term in self.terms]
        return Outcome(results, self.unbatched)

    def batched(self, level: VmapLevel) -> Program:
        shared = {i for i, term in enumerate(self.terms) if term is None or not level.mask[term[0]]}
        terms = [
            term if term is None or i in shared else (term[0], term[1].batched(level))
            for i, term in enumerate(self.terms)
        ]
        return replace(self, terms=terms, unbatched=[*self.unbatched, shared])

    def tangent(self, mask: Mask) -> Program:
        tangent_of = {at: len(mask) + i for i, at in enumerate(compress(range(len(mask)), mask))}
        pushed = [
            (tangent_of[term[0]], term[1].tangent()) if term and mask[term[0]] else None for term in self.terms
        ]
        unbatched = [shared | {i + len(self.terms) for i in shared} for shared in self.unbatched]
        return replace(self, terms=[*self.terms, *pushed], unbatched=unbatched)

    def forward(self, level: GradLevel) -> Program:
        return self

    def transposed(self, level: GradLevel, used: Mask) -> Program:
        pulled = {
            term[0]: (i, term[1].transposed(level))
            for i, term in enumerate(compress(self.terms, used))
            if term is not None
        }
        terms = [pulled.get(at) for at in compress(range(len(level.mask)), level.mask)]
        return replace(self, terms=terms, unbatched=())

    def constant_results(self, mask: Mask) -> Sequence[int]:
        return [i for i, term in enumerate(self.terms) if term is None or not mask[term[0]]]
