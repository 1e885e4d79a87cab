"""A pytree as one real vector, and the vectors of a vmap's examples as one plain tensor."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ftcheck._program.program import merged
from ftcheck._torch import functorch
from ftcheck._util.trees import Flat, is_inexact


class VectorSpace:
    """That of the trees like `flat`. A complex number is two elements, and an integer tensor is a constant."""

    def __init__(self, flat: Flat, caller: str) -> None:
        self._flat, self._caller, self._mask = flat, caller, tuple(map(is_inexact, flat.tensors))
        self._indices = [index for index in flat.indices if is_inexact(flat.leaves[index])]
        if not self._indices:
            raise TypeError(
                f"{caller}: {flat.name} must be a floating-point tensor, or a pytree with one in it"
            )
        self.parts: list[Tensor] = [flat.leaves[index] for index in self._indices]
        dtypes = [part.dtype.to_real() for part in self.parts]
        self._dtype = functools.reduce(torch.promote_types, dtypes)
        self.coarsest = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)

    def _joined(self, parts: Sequence[Tensor]) -> Tensor:
        reals = (torch.view_as_real(part.resolve_conj()) if part.is_complex() else part for part in parts)
        return torch.cat([real.flatten() for real in reals]).to(self._dtype)

    def vector(self) -> Tensor:
        return self._joined(self.parts)

    def ravel(self, tree: Any, name: str) -> Tensor:
        """What the function `name` has returned."""
        try:
            leaves = self._flat.match(tree, f"{name}(...)")
        except ValueError as error:
            raise TypeError(f"{self._caller}: {error}") from None
        for index, part in zip(self._indices, self.parts, strict=True):
            leaf = leaves[index]
            if not is_inexact(leaf) or leaf.shape != part.shape or leaf.is_complex() != part.is_complex():
                raise TypeError(
                    f"{self._caller}: {name} must return a {'complex' if part.is_complex() else 'real'} tensor "
                    f"of shape {list(part.shape)} for {self._flat.path(index)}"
                )
        return self._joined([leaves[index] for index in self._indices])

    def unravel(self, vector: Tensor) -> Any:
        """Each tensor has memory of its own."""
        pieces = vector.split([part.numel() * (1 + part.is_complex()) for part in self.parts])
        parts = [
            torch.complex(*piece.to(part.dtype.to_real()).view(*part.shape, 2).unbind(-1))
            if part.is_complex()
            else piece.view(part.shape).to(part.dtype, copy=True)
            for piece, part in zip(pieces, self.parts, strict=True)
        ]
        return self._flat.rebuild(merged(self._flat.tensors, self._mask, parts))


def sizes_of_vmaps(*tensors: Tensor) -> dict[int, int]:
    """By the level of each vmap that maps one of them, the outermost first."""
    levels = set[int]().union(*map(functorch.vmaps_of, tensors))
    return {level: size for level, (size, _) in functorch.vmap_levels().items() if level in levels}


def stacked(vector: Tensor, vmaps: dict[int, int]) -> Tensor:
    """Its data, with a leading dimension for each of these vmaps."""
    with functorch.down_to(0):
        data, levels = functorch.batch_dims_first(vector)
        if levels == list(vmaps):
            return data
        return data[tuple(slice(None) if level in levels else None for level in vmaps)].expand(
            *vmaps.values(), -1
        )


def on_stacks(fn: Callable[[Tensor], Tensor], vmaps: dict[int, int]) -> Callable[[Tensor], Tensor]:
    """A function of one vector under the transforms that are active now, as one of plain tensors."""
    resumed, is_grad_enabled = functorch.suspended_levels(), torch.is_grad_enabled()

    def run(stack: Tensor) -> Tensor:
        with resumed(), torch.set_grad_enabled(is_grad_enabled):
            return stacked(fn(functorch.mapped_by(stack, list(vmaps))), vmaps)

    return run
