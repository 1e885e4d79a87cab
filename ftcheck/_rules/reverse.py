"""Forward mode from reverse mode, for the ops whose forward formulas in torch are wrong or missing.

A pullback is linear in its cotangent, so pulling back through it pushes a tangent forward. As a program, the op
is one node at every level and in every derivative, so torch's forward mode never sees it or its backward pass.
"""

from collections.abc import Callable, Container, Sequence
from itertools import compress
from typing import Any

import optree
import torch
from torch import Tensor

from ftcheck._program.call import call
from ftcheck._program.program import Batch, Mask, Program, Results, Reverse, merged
from ftcheck._torch import functorch
from ftcheck._torch.autograd import hooks_removed
from ftcheck._util.state import Precision
from ftcheck._util.trees import is_inexact

Function = Callable[[Sequence[Tensor]], list[Tensor]]


def _vjp(
    fn: Function, inputs: Sequence[Tensor], mask: Mask, used: Mask | None
) -> tuple[list[Tensor], Callable[[list[Tensor]], list[Tensor]]]:
    """The results, and the pullback from the `used` ones, which by default are all that can be."""

    def body(*chosen: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        results = fn(merged(inputs, mask, chosen))
        return list(compress(results, used or map(is_inexact, results))), results

    _, pullback, results = torch.func.vjp(body, *compress(inputs, mask), has_aux=True)  # type: ignore[misc]
    return results, lambda cotangents: list(pullback(cotangents))


class ByReverse(Program):
    """A function of tensors whose every derivative is taken in reverse mode."""

    def __init__(self, fn: Function) -> None:
        self._fn = fn

    def run(self, inputs: Sequence[Tensor]) -> Results:
        with hooks_removed(), torch.no_grad():
            return list(self._fn([each.detach() for each in inputs]))

    def batched(self, batch: Batch) -> Program:
        return _Batched(self._fn, batch.mask)

    def tangent(self, mask: Mask) -> Program:
        def push(inputs: Sequence[Tensor]) -> list[Tensor]:
            with torch.enable_grad():
                results, pull = _vjp(self._fn, inputs[: len(mask)], mask, None)
                cotangents = [torch.ones_like(each) for each in results if is_inexact(each)]
                _, transposed = _vjp(pull, cotangents, (True,) * len(cotangents), None)  # type: ignore[arg-type]
            tangents = transposed(list(inputs[len(mask) :]))
            return [*results, *merged(results, tuple(map(is_inexact, results)), tangents)]

        return ByReverse(push)

    def forward(self, reverse: Reverse, residuals: list[Tensor]) -> Program:
        return self

    def transposed(self, reverse: Reverse, used: Mask, residuals: list[Tensor]) -> Program:
        count = len(reverse.mask)
        return ByReverse(
            lambda inputs: _vjp(self._fn, inputs[:count], reverse.mask, used)[1](list(inputs[count:]))
        )


class _Batched(ByReverse):
    """Under `jacfwd` only the tangents have the batch, and the results must not gain it."""

    def __init__(self, fn: Function, mask: Mask) -> None:
        self._shared = shared = set[int]()

        def mapped(inputs: Sequence[Tensor]) -> list[Tensor]:
            results: list[Tensor] = []

            def body(examples: list[Tensor]) -> list[Tensor]:
                results.extend(fn(examples))
                level = functorch.current_level()
                shared.update(i for i, each in enumerate(results) if functorch.level_of(each) != level)
                return [*(each for i, each in enumerate(results) if i not in shared), *compress(examples, mask)]

            stacked = torch.vmap(body, ([0 if each else None for each in mask],))(list(inputs))
            return merged(results, tuple(i not in shared for i in range(len(results))), stacked)

        super().__init__(mapped)

    def unbatched_results(self) -> Container[int]:
        return self._shared


def by_reverse(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `op` as a `ByReverse` program of the tensors among its arguments."""
    arguments: Any = args, kwargs
    leaves, spec = optree.tree_flatten(arguments)
    mask, precision = tuple([isinstance(leaf, Tensor) for leaf in leaves]), Precision()
    constants = [None if is_tensor else leaf for leaf, is_tensor in zip(leaves, mask, strict=True)]
    output_spec = optree.treespec_leaf()

    def fn(tensors: Sequence[Tensor]) -> list[Tensor]:
        nonlocal output_spec
        filled: Any = spec.unflatten(merged(constants, mask, tensors))
        with precision.restored():
            results, output_spec = optree.tree_flatten(op(*filled[0], **filled[1]))
        return results

    results = call(ByReverse(fn), list(compress(leaves, mask)))
    return output_spec.unflatten(results)
