"""The two kinds of stack. Each knows the terms that an op's first derivative leaves out.

A stack has a row for each coefficient, along its first dimension.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import Any

import torch
from torch import Tensor

from ftcheck._transforms.batching.vmap import vmap
from ftcheck._transforms.jacobians import first_example
from ftcheck._transforms.jvp import jvp
from ftcheck._transforms.taylor.series import Series

Function = Callable[..., list[Tensor]]
Bilinear = Callable[[Tensor, Tensor], Tensor]


class StackKind(ABC):
    """`order` is the highest coefficient."""

    order: int

    @abstractmethod
    def pointwise(self, fn: Callable[[Series], Series], x: Tensor, stack: Tensor, is_a_power: bool) -> Tensor:
        """The stack of fn(x). The derivatives of a power or a logarithm go as powers of x."""

    @abstractmethod
    def cross_terms(self, product: Bilinear, left: Tensor, right: Tensor) -> Tensor:
        """What a bilinear op makes of two stacks, without its operands' values."""

    @abstractmethod
    def by_jvps(
        self, fn: Function, xs: Sequence[Tensor], stacks: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The results of one call of `fn`, and their stacks. Its work doubles with each order."""


class Coefficients(StackKind):
    """Row n - 1 is coefficient n along one curve.

    The curve is sped up until no coefficient is smaller than its derivative, so that none underflows before
    that does. The speed is a power of two, which changes no digit.
    """

    def __init__(self, order: int) -> None:
        self.order = order
        speed = 2 ** math.ceil(math.log2(math.factorial(order)) / order)
        self._divisors = [math.factorial(n) / speed**n for n in range(1, order + 1)]

    def stack_of(self, derivatives: Sequence[Tensor]) -> Tensor:
        return torch.stack([row / divisor for row, divisor in zip(derivatives, self._divisors, strict=True)])

    def derivatives_of(self, stack: Tensor) -> list[Tensor]:
        pairs = zip(stack.unbind(), self._divisors, strict=True)
        return [(row * divisor).to(row.dtype) for row, divisor in pairs]

    def pointwise(self, fn: Callable[[Series], Series], x: Tensor, stack: Tensor, is_a_power: bool) -> Tensor:
        return torch.stack(_coefficients(fn, [x, *stack.unbind()]))

    def cross_terms(self, product: Bilinear, left: Tensor, right: Tensor) -> Tensor:
        lefts, rights = left.unbind(), right.unbind()
        rows = [
            reduce(add, (product(lefts[j], rights[n - j]) for j in range(n + 1))) for n in range(self.order - 1)
        ]
        return torch.stack([torch.zeros_like(rows[0]), *rows])

    def by_jvps(
        self, fn: Function, xs: Sequence[Tensor], stacks: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        curves = [[x, *self.derivatives_of(stack)] for x, stack in zip(xs, stacks, strict=True)]
        values, *derivatives = _derivatives(fn, curves)
        return values, list(map(self.stack_of, zip(*derivatives, strict=True)))


class Collapsed(StackKind):
    """A row for the first coefficient along each of many lines, and a last row for the sum of the second ones.

    The second coefficients enter every op linearly, so their sum is enough (Dangel et al. 2025).
    """

    order = 2

    def pointwise(self, fn: Callable[[Series], Series], x: Tensor, stack: Tensor, is_a_power: bool) -> Tensor:
        # Near zero, the second derivative of such a function would overflow where the squares underflow.
        unit = x.detach().abs().masked_fill(x == 0, 1) if is_a_power else 1
        first, second = _coefficients(fn, [x, unit, 0])
        lines, last = (stack / unit if is_a_power else stack).split([len(stack) - 1, 1])
        return torch.cat([first * lines, first * last + second * (lines * lines).sum(0)])

    def cross_terms(self, product: Bilinear, left: Tensor, right: Tensor) -> Tensor:
        return _as_the_last_row(torch.vmap(product)(left[:-1], right[:-1]).sum(0), len(left))

    def by_jvps(
        self, fn: Function, xs: Sequence[Tensor], stacks: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        def along(rows: list[Tensor]) -> Any:
            values, *derivatives = _derivatives(
                fn, [[x, row, torch.zeros_like(row)] for x, row in zip(xs, rows, strict=True)]
            )
            return list(map(first_example, values)), *derivatives

        values, firsts, seconds = vmap(along, out_dims=(None, 0, 0), randomness="same")(list(stacks))
        pairs = zip(firsts, seconds, strict=True)
        return values, [first + _as_the_last_row(second[:-1].sum(0) / 2, len(first)) for first, second in pairs]


def _as_the_last_row(row: Tensor, count: int) -> Tensor:
    is_last = torch.arange(count, device=row.device) == count - 1
    return row.where(is_last.view(count, *[1] * row.dim()), 0)


def _coefficients(fn: Callable[[Series], Series], given: Sequence[Any]) -> list[Tensor]:
    y = fn(x := Series(given.__getitem__, []))
    found = [y[n] for n in range(1, len(given))]
    x.release()
    return [each if isinstance(each, Tensor) else torch.full_like(given[0], each) for each in found]


def _derivatives(fn: Function, curves: Sequence[Sequence[Any]]) -> list[list[Tensor]]:
    """Those of `fn` along curves with these derivatives, from order 0 on.

    The innermost jvp moves each x along its first derivative, the next moves both of those, and so on.
    """

    def level(n: int) -> Callable[..., list[list[Tensor]]]:
        """From the derivatives of the inputs up to order n, to those of the results."""
        if n == 0:
            return lambda xs: [fn(*xs)]

        def pushed(*orders: list[Tensor]) -> list[list[Tensor]]:
            lower, higher = jvp(level(n - 1), orders[:-1], orders[1:])
            return [*lower, higher[-1]]

        return pushed

    orders = list(map(list, zip(*curves, strict=True)))
    return level(len(orders) - 1)(*orders)
