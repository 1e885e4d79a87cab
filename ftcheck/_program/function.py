"""A Python function of tensors as a program. Each derivative calls it again, so only its inputs are saved."""

from collections.abc import Callable, Container, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ftcheck._program.call import unexpanded
from ftcheck._program.program import Batch, Mask, Program, Results, Reverse, merged
from ftcheck._torch import functorch
from ftcheck._torch.autograd import hooks_removed
from ftcheck._util.trees import is_inexact

Function = Callable[[Sequence[Tensor]], list[Tensor]]


class Recomputed(Program):
    """Its rules are torch.func's transforms. A subclass may take its derivatives in another way."""

    def __init__(self, fn: Function, unbatched: Container[int] = ()) -> None:
        self.fn, self._unbatched = fn, unbatched

    def run(self, inputs: Sequence[Tensor]) -> Results:
        with hooks_removed(), torch.no_grad():
            results = self.fn([each.detach() for each in inputs])
            return [each.detach() if each.requires_grad else each for each in results]

    def batched(self, batch: Batch) -> Program:
        shared = set[int]()  # under `jacfwd` only the tangents have the batch, and the results must not gain it

        def mapped(inputs: Sequence[Tensor]) -> list[Tensor]:
            results: list[Tensor] = []

            def body(examples: list[Tensor]) -> list[Tensor]:
                results.extend(self.fn(examples))
                level = functorch.current_level()
                shared.update(i for i, each in enumerate(results) if functorch.level_of(each) != level)
                stacked = [each for i, each in enumerate(results) if i not in shared]
                return stacked or list(compress(examples, batch.mask))

            stacked = torch.vmap(body, ([0 if each else None for each in batch.mask],))(list(inputs))
            return merged(results, tuple(i not in shared for i in range(len(results))), stacked)

        return type(self)(mapped, shared)

    def unbatched_results(self) -> Container[int]:
        return self._unbatched

    def tangent(self, mask: Mask) -> Program:
        def pushed(inputs: Sequence[Tensor]) -> list[Tensor]:
            results, tangents = self.push(inputs[: len(mask)], mask, list(inputs[len(mask) :]))
            return [*results, *merged(results, tuple(map(is_inexact, results)), tangents)]

        return type(self)(pushed)

    def forward(self, reverse: Reverse, residuals: list[Tensor]) -> Program:
        return self

    def transposed(self, reverse: Reverse, used: Mask, residuals: list[Tensor]) -> Program:
        count = len(reverse.mask)
        return type(self)(lambda given: self.vjp(self.fn, given[:count], reverse.mask, used)[1](given[count:]))

    def push(
        self, inputs: Sequence[Tensor], mask: Mask, tangents: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The results, and the tangents of those that can have one."""
        primals = tuple(map(unexpanded, compress(inputs, mask)))
        body = _picking(self.fn, inputs, mask, None)
        _, pushed, results = torch.func.jvp(body, primals, tuple(tangents), has_aux=True)  # type: ignore[misc]
        return results, pushed

    @staticmethod
    def vjp(
        fn: Function, inputs: Sequence[Tensor], mask: Mask, used: Mask | None
    ) -> tuple[list[Tensor], Function]:
        """The results, and the pullback from the `used` ones, which by default are all that can be."""
        body = _picking(fn, inputs, mask, used)
        _, pullback, results = torch.func.vjp(body, *compress(inputs, mask), has_aux=True)  # type: ignore[misc]
        return results, lambda cotangents: list(pullback(list(cotangents)))


def _picking(fn: Function, inputs: Sequence[Tensor], mask: Mask, used: Mask | None) -> Callable[..., Any]:
    def body(*chosen: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        results = fn(merged(inputs, mask, chosen))
        return list(compress(results, used or map(is_inexact, results))), results

    return body


class ByReverse(Recomputed):
    """Forward mode never sees the function, or its backward pass.

    A pullback is linear in its cotangent, so pulling back through it pushes a tangent forward.
    """

    def push(
        self, inputs: Sequence[Tensor], mask: Mask, tangents: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        with torch.enable_grad():
            results, pull = self.vjp(self.fn, inputs, mask, None)
            cotangents = [torch.ones_like(each) for each in results if is_inexact(each)]
            _, transposed = self.vjp(pull, cotangents, (True,) * len(cotangents), None)
        return results, transposed(tangents)
