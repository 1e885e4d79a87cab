"""The grouped matmul of a mixture of experts, with derivatives of any order and a rule for vmap.

Consecutive rows form a group, and `ends` says where each stops. Two products are each other's derivatives:

    rows:   [..., rows, k] by [..., groups, k, n] gives [..., rows, n]
    outer:  [..., rows, k] by [..., rows, n] gives [..., groups, k, n]

Only their kernels read `ends`, so a graph can hold them, and each row meets one expert's weights.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from typing import Any

import torch
from torch import Tensor

from ftcheck._program.call import call
from ftcheck._program.function import FunctionProgram
from ftcheck._program.program import GradLevel, Mask, Program, VmapLevel
from ftcheck._tape.ops.opclass import declare_pure
from ftcheck._torch.ops import Op

_library = torch.library.Library("ftcheck", "FRAGMENT")


def _groups(ends: Tensor) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...]]]:
    """For each, the index of its rows and that of its matrix."""
    ends = ends.cpu()
    for example in product(*map(range, ends.shape[:-1])):
        for group, span in enumerate(pairwise([0, *ends[example].tolist()])):
            yield (*example, slice(*span)), (*example, group)


def _no_rows(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    return x.new_zeros(*x.shape[:-1], weights.shape[-1])


def _no_outer(x: Tensor, y: Tensor, ends: Tensor) -> Tensor:
    return x.new_zeros(*ends.shape, x.shape[-1], y.shape[-1])


def _rows(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    result = _no_rows(x, weights, ends)
    for rows, matrix in _groups(ends):
        torch.mm(x[rows], weights[matrix], out=result[rows])
    return result


def _outer(x: Tensor, y: Tensor, ends: Tensor) -> Tensor:
    result = _no_outer(x, y, ends)
    for rows, matrix in _groups(ends):
        torch.mm(x[rows].mT, y[rows], out=result[matrix])
    return result


def _define(name: str, kernel: Any, fake: Any) -> Op:
    _library.define(f"{name}(Tensor left, Tensor right, Tensor ends) -> Tensor")
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ftcheck::{name}", fake, lib=_library)
    op: Op = getattr(torch.ops.ftcheck, name).default
    declare_pure(op)
    return op


_ROWS, _OUTER = _define("grouped_rows", _rows, _no_rows), _define("grouped_outer", _outer, _no_outer)


def _product(op: Op, *inputs: Tensor) -> Any:
    return call(_GroupedProduct(op), inputs)[0]


class _GroupedProduct(FunctionProgram):
    """One of the two. It is linear in each factor, so each rule calls them again."""

    def __init__(self, op: Op) -> None:
        super().__init__(lambda inputs: [op(*inputs)])
        self._op = op

    def batched(self, level: VmapLevel) -> Program:
        def mapped(inputs: Sequence[Tensor]) -> list[Tensor]:
            pairs = zip(inputs, level.mask, strict=True)
            return [_product(self._op, *(x if has else x.expand(level.size, *x.shape) for x, has in pairs))]

        return FunctionProgram(mapped)

    def tangent(self, mask: Mask) -> Program:
        def pushed(inputs: Sequence[Tensor]) -> list[Tensor]:
            left, right, ends, *tangents = inputs
            factors = [(tangents[0], right)] * mask[0] + [(left, tangents[-1])] * mask[1]
            first, *others = (_product(self._op, *pair, ends) for pair in factors)
            return [_product(self._op, left, right, ends), sum(others, first)]

        return FunctionProgram(pushed)

    def transposed(self, level: GradLevel, used: Mask) -> Program:
        def pulled(inputs: Sequence[Tensor]) -> list[Tensor]:
            left, right, ends, cotangent = inputs
            if self._op is _ROWS:
                products = (_ROWS, cotangent, right.mT), (_OUTER, left, cotangent)
            else:
                products = (_ROWS, right, cotangent.mT), (_ROWS, left, cotangent)
            return [
                _product(*its, ends) for its, is_wanted in zip(products, level.mask, strict=False) if is_wanted
            ]

        return FunctionProgram(pulled)


def grouped_mm(
    input: Tensor,
    mat2: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    if offs is None or bias is not None or out_dtype not in (None, input.dtype) or input.dim() != 2:
        return NotImplemented
    return _product(_ROWS, input, mat2, offs) if mat2.dim() == 3 else _product(_OUTER, input.mT, mat2, offs)
