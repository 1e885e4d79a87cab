"""Ops that get their stacks directly: pointwise functions, products, `slogdet`, and any op by nested jvps."""

import inspect
import math
import numbers
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import optree
import torch
from torch import Tensor

from ftcheck._program.program import merged
from ftcheck._rules.forms.precision import wide
from ftcheck._torch import functorch
from ftcheck._torch.dispatch import no_torch_function
from ftcheck._torch.tensors import kind_of
from ftcheck._transforms.taylor import duals, rules, series
from ftcheck._transforms.taylor.stacks import StackKind
from ftcheck._transforms.taylor.yielding import YieldingMode
from ftcheck._util.trees import is_inexact

Function = Callable[..., Any]

_LARGEST_EXPONENT = 64  # one that is no integer takes a series for each lower one


class Primitives(YieldingMode):
    """Make it just inside its jvp. `rows` is the length of each stack.

    Each rule takes a call, and gives NotImplemented for arguments that it does not cover.
    """

    def __init__(self, stacks: StackKind, rows: int) -> None:
        super().__init__()
        self._stacks, self._rows, self._level = stacks, rows, functorch.current_level()

    def _by_a_rule(self, name: str, func: Function, args: Any, kwargs: Any) -> Any:
        if form := series.HOLOMORPHIC.get(name) or (is_real(args) and series.REAL.get(name)):
            return self._pointwise(func, form, args, kwargs, name in series.POWERS)
        others = {"einsum": self._einsum, "div": self._div, "pow": self._pow, "slogdet": self._slogdet}
        rule = self._product if name in rules.BILINEAR else others.get(name)
        return NotImplemented if rule is None else rule(func, args, kwargs)

    def _has_a_stack(self, leaf: Any) -> bool:
        with no_torch_function():
            return is_inexact(leaf) and duals.has_a_stack(leaf, self._level)

    def _split(self, tensor: Any) -> tuple[Any, Any]:
        with no_torch_function():
            return (
                duals.split(tensor, self._level, self._rows) if isinstance(tensor, Tensor) else (tensor, None)
            )

    def _join(self, value: Tensor, stack: Tensor) -> Tensor:
        with no_torch_function():
            return duals.join(value, stack.to(value.dtype), self._level)

    def _pointwise(self, func: Function, form: Function, args: Any, kwargs: Any, is_a_power: bool) -> Any:
        if not accepts(form, args, kwargs) or any(isinstance(x, Tensor) for x in (*args[1:], *kwargs.values())):
            return NotImplemented
        x, stack = self._split(args[0])
        value = func(x, *args[1:], **kwargs)
        if stack is None:
            return value
        fn = lambda x: form(x, *args[1:], **kwargs)
        return self._join(value, self._stacks.pointwise(fn, wide(x), wide(stack), is_a_power))

    def _product(self, func: Function, args: Any, kwargs: Any) -> Any:
        if len(args) < 2:
            return NotImplemented
        rest = [None if is_inexact(arg) else arg for arg in args[2:]]  # without a bias
        options = {name: None if is_inexact(arg) else arg for name, arg in kwargs.items()}
        product = lambda a, b: func(a, b, *rest, **options)
        (a, left), (b, right) = map(self._split, args[:2])
        if (left is None) == (right is None) or any(map(self._has_a_stack, (*args[2:], *kwargs.values()))):
            return self._with_cross_terms(func(*args, **kwargs), product, *args[:2])
        # torch would give the other operand a tangent of zeros, and multiply by that too.
        stack = (
            torch.vmap(product, (None, 0))(a, right)
            if left is None
            else torch.vmap(product, (0, None))(left, b)
        )
        return self._join(func(a, b, *args[2:], **kwargs), stack)

    def _with_cross_terms(self, result: Tensor, product: Function, a: Tensor, b: Tensor) -> Tensor:
        (_, left), (_, right), (value, stack) = map(self._split, (a, b, result))
        if left is None or right is None:
            return result
        return self._join(value, stack + self._stacks.cross_terms(product, left, right))

    def _einsum(self, func: Function, args: Any, kwargs: Any) -> Any:
        if not isinstance(args[0], str):
            return NotImplemented
        operands = list(args[1] if isinstance(args[1], list | tuple) else args[1:])
        if len(moving := [i for i, operand in enumerate(operands) if self._has_a_stack(operand)]) != 2:
            return func(*args) if len(moving) == 1 else NotImplemented
        product = lambda *pair: func(
            args[0], *merged(operands, tuple(i in moving for i in range(len(operands))), pair)
        )
        return self._with_cross_terms(func(*args), product, *(operands[i] for i in moving))

    def _div(self, func: Function, args: Any, kwargs: Any) -> Any:
        if len(args) != 2 or any(kwargs.values()):
            return NotImplemented
        if not self._has_a_stack(args[1]):
            return func(*args)
        with self:
            quotient = args[0] * args[1].reciprocal()
        return self._with_the_value_of(func, args, quotient)

    def _pow(self, func: Function, args: Any, kwargs: Any) -> Any:
        if len(args) == 2 and isinstance(args[1], numbers.Real) and abs(float(args[1])) < _LARGEST_EXPONENT:
            return self._pointwise(func, series.power, args, kwargs, float(args[1]) < 1)
        if len(args) == 2 and isinstance(args[0], numbers.Real) and float(args[0]) > 0:
            with self:
                return self._with_the_value_of(func, args, (args[1] * math.log(args[0])).exp())
        return NotImplemented

    def _with_the_value_of(self, func: Function, args: Sequence[Any], result: Tensor) -> Tensor:
        """Another formula may round otherwise, and a branch on the value must go the same way."""
        value, stack = func(*(self._split(arg)[0] for arg in args)), self._split(result)[1]
        return value if stack is None else self._join(value, stack)

    def _slogdet(self, func: Function, args: Any, kwargs: Any) -> Any:
        """log det (A + D) = log det A + the trace of log (I + M), where M = inv(A) D has the value zero."""
        a, stack = self._split(args[0] if len(args) == 1 else None)
        if stack is None or len(result := func(a)) != 2:
            return NotImplemented
        sign, logarithm = result
        trace = lambda matrix: matrix.diagonal(0, -2, -1).sum(-1)
        power = m = self._join(torch.zeros_like(a), torch.linalg.inv_ex(a)[0] @ stack)
        with self:
            change = trace(m)
            for n in range(2, self._stacks.order + 1):
                change = change - (-1) ** n / n * (power * m.mT).sum((-2, -1))
                power = power @ m if n < self._stacks.order else power
            if a.is_complex():
                return type(result)((sign * (1j * change.imag).exp(), logarithm + change.real))
            return type(result)((sign, logarithm + change))

    def _by_jvps(self, func: Function, args: Any, kwargs: Any) -> Any:
        given: Any = args, kwargs
        leaves, arguments = optree.tree_flatten(given)
        with no_torch_function():
            tensors = [functorch.data_of(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
            versions = list(map(functorch.version_of, tensors))
        results, output = optree.tree_flatten(result := func(*args, **kwargs))
        with no_torch_function():
            if versions != list(map(functorch.version_of, tensors)):  # it must not write a second time
                self.give_way()
            # A view is linear, and must go on sharing its stack.
            moved = [i for i, y in enumerate(results) if self._has_a_stack(y) and not _is_a_view(y, tensors)]
        if not moved:
            return result
        values, stacks = zip(*map(self._split, leaves), strict=True)
        if not any(mask := tuple(stack is not None for stack in stacks)):
            return result

        def of_the_moving(*tensors: Tensor) -> list[Tensor]:
            args, kwargs = arguments.unflatten(merged(values, mask, tensors))
            found = optree.tree_leaves(func(*args, **kwargs))
            return [found[i] for i in moved]

        found = self._stacks.by_jvps(of_the_moving, [*compress(values, mask)], [*compress(stacks, mask)])[1]
        for i, stack in zip(moved, found, strict=True):
            results[i] = self._join(self._split(results[i])[0], stack)
        return output.unflatten(results)


def _is_a_view(result: Tensor, tensors: Sequence[Tensor]) -> bool:
    storages = [x.untyped_storage() for x in (functorch.data_of(result), *tensors) if kind_of(x).dense]
    return any(storage is storages[0] for storage in storages[1:]) and result.layout is torch.strided


def is_real(args: Sequence[Any]) -> bool:
    return not any(isinstance(arg, complex) or (isinstance(arg, Tensor) and arg.is_complex()) for arg in args)


def accepts(form: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(form).bind(*args, **kwargs)
    except TypeError:
        return False
    return True
