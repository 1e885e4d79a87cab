"""A Python function of tensors as a program. Each derivative calls it again, so only its inputs are saved."""

from collections.abc import Callable, Container, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ftcheck._program.call import unexpanded
from ftcheck._program.program import GradLevel, Mask, Outcome, Program, Residuals, VmapLevel, merged
from ftcheck._torch import functorch
from ftcheck._torch.autograd import hooks_removed
from ftcheck._util.trees import is_inexact

Function = Callable[[Sequence[Tensor]], list[Tensor]]


class FunctionProgram(Program):
    """Its rules are torch.func's transforms. A subclass may take its derivatives in another way."""

    def __init__(self, fn: Function, unbatched: Sequence[Container[int]] = ()) -> None:
        """`unbatched` is as in an `Outcome`, once `fn` has run."""
        self.fn, self.unbatched = fn, unbatched

    def run(self, inputs: Sequence[Tensor], residuals: Residuals) -> Outcome:
        with hooks_removed(), torch.no_grad():
            results = self.fn([tensor.detach() for tensor in inputs])
            return Outcome([x.detach() if x.requires_grad else x for x in results], self.unbatched)

    def batched(self, level: VmapLevel) -> Program:
        shared = set[int]()  # under `jacfwd` only the tangents have the batch, and the results must not gain it

        def mapped(inputs: Sequence[Tensor]) -> list[Tensor]:
            results: list[Tensor] = []

            def body(examples: list[Tensor]) -> list[Tensor]:
                results.extend(self.fn(examples))
                number = functorch.current_level()
                shared.update(i for i, result in enumerate(results) if functorch.level_of(result) != number)
                stacked = [result for i, result in enumerate(results) if i not in shared]
                return stacked or list(compress(examples, level.mask))

            stacked = torch.vmap(body, ([0 if is_mapped else None for is_mapped in level.mask],))(list(inputs))
            return merged(results, tuple(i not in shared for i in range(len(results))), stacked)

        return type(self)(mapped, [*self.unbatched, shared])

    def tangent(self, mask: Mask) -> Program:
        def pushed(inputs: Sequence[Tensor]) -> list[Tensor]:
            results, tangents = self.push(inputs[: len(mask)], mask, list(inputs[len(mask) :]))
            return [*results, *merged(results, tuple(map(is_inexact, results)), tangents)]

        return type(self)(pushed, self.unbatched)

    def forward(self, level: GradLevel) -> Program:
        return self

    def transposed(self, level: GradLevel, used: Mask) -> Program:
        count = len(level.mask)
        return type(self)(lambda given: self.vjp(self.fn, given[:count], level.mask, used)[1](given[count:]))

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


class ByReverse(FunctionProgram):
    """Forward mode never sees the function, or its backward pass.

    A pullback is linear in its cotangent, so pulling back through it pushes a tangent forward.
    """

    def push(
        self, inputs: Sequence[Tensor], mask: Mask, tangents: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        with torch.enable_grad():
            results, pull = self.vjp(self.fn, inputs, mask, None)
            cotangents = [torch.ones_like(result) for result in results if is_inexact(result)]
            _, transposed = self.vjp(pull, cotangents, (True,) * len(cotangents), None)
        return results, transposed(tangents)
