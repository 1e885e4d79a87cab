"""The Jacobians of a whole batch, as constants that outlive the transforms under which they were taken."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ftcheck._program.call import call
from ftcheck._program.linear import Diagonal, LinearMap
from ftcheck._program.program import GradLevel, VmapLevel
from ftcheck._rules.forms.precision import wide, without_autocast
from ftcheck._rules.routing import exact_layers
from ftcheck._solve.methods import Matvec
from ftcheck._solve.vectors import stacked
from ftcheck._tape.scopes import replaying_once
from ftcheck._torch import functorch
from ftcheck._torch.autograd import set_forward_grad_enabled
from ftcheck._torch.dispatch import is_tracing
from ftcheck._transforms.custom.graphs import gradients_of, opaque_backwards, refuse_opaque
from ftcheck._transforms.rounding import HALF
from ftcheck._util.refuse import refusing_if
from ftcheck.errors import RematError

# For each leading dimension of a stack of vectors: whether the matrix differs along it.
Dims = tuple[bool, ...]


class Jacobian:
    """That of a function of a vector, at a point, for each example of some vmaps.

    It is a graph of plain autograd on the data below the transforms, so one backward pass serves all examples.
    """

    def __init__(self, fn: Matvec, point: Tensor, vmaps: dict[int, int], caller: str) -> None:
        self._caller, self._loaded = caller, dict[object, Tensor]()
        with functorch.down_to(0):
            self._point = stacked(point, vmaps).detach().requires_grad_()
        with (
            torch.enable_grad(),
            set_forward_grad_enabled(False),
            functorch.restarted_levels(),
            exact_layers(),
            replaying_once(self._loaded),
            nullcontext() if point.dtype in HALF else without_autocast(point),  # or a solve may not converge
        ):
            self._value = stacked(fn(functorch.mapped_by(self._point, list(vmaps))), vmaps)

    @functools.cached_property
    def _pullback(self) -> tuple[Tensor, Tensor]:
        """A pullback is linear in its cotangent, so pulling back through it pushes a tangent forward."""
        with torch.enable_grad(), opaque_backwards([self._value]) as opaque:
            cotangent = torch.ones_like(self._value, requires_grad=True)
            (gradient,) = gradients_of([self._value], [self._point], [cotangent])
        if opaque:
            raise refuse_opaque(opaque[0], self._caller)
        return gradient, cotangent

    def product(self, dims: Dims, is_transposed: bool) -> Matvec:
        output, leaf = (self._value, self._point) if is_transposed else self._pullback
        product: Matvec = lambda vectors: gradients_of([output], [leaf], [vectors])[0]
        for dim in reversed([dim for dim, differs in enumerate(dims) if not differs]):
            product = functools.partial(_along, product, sum(dims[:dim]))
        return product

    def check_is_linear(self) -> Callable[[Tensor], Tensor]:
        """That the function is its own Jacobian, as it is not if autograd misses a part. As `refusing_if`."""
        value, point = self._value.detach(), self._point.detach()
        pulled = wide(self.product((), is_transposed=True)(value))
        error = ((pulled * point).sum(-1) - wide(value).square().sum(-1)).abs()
        size = torch.linalg.vector_norm(pulled, dim=-1) * torch.linalg.vector_norm(wide(point), dim=-1)
        message = (
            f"{self._caller}: a derivative needs the transpose of matvec, and autograd's is not right. "
            "matvec must be linear, in ops that can be differentiated. For a Hessian, use ftcheck.hvp or "
            "create_graph=True."
        )
        return refusing_if(error > torch.finfo(value.dtype).eps ** (1 / 3) * size, message)

    def release(self) -> None:
        """Drop what a region has recomputed for the products so far."""
        self._loaded.clear()


def _along(product: Matvec, dim: int, vectors: Tensor) -> Tensor:
    """One by one if the backward pass cannot be mapped, as that of a sparse matrix cannot."""
    try:
        return torch.vmap(product, dim, dim)(vectors)
    except RuntimeError as error:
        if isinstance(error, RematError | torch.OutOfMemoryError) or is_tracing():
            raise
    return torch.stack(list(map(product, vectors.unbind(dim))), dim)


@dataclass(frozen=True)
class PerExample(LinearMap):
    """A map that differs between the examples of some vmaps, and is applied to all of them at once."""

    run: Callable[[Tensor, Dims, bool], Tensor]  # its last argument says whether to apply the transpose
    levels: frozenset[int]  # of those vmaps, until they are peeled
    gets_zeros: bool = False  # as it is known to, though its derivatives do not
    dims: Dims = ()
    is_transposed: bool = False

    def __call__(self, tensor: Tensor) -> Tensor:
        return torch.zeros_like(tensor) if self.gets_zeros else self.run(tensor, self.dims, self.is_transposed)

    def transposed(self, level: GradLevel) -> LinearMap:
        return replace(self, gets_zeros=False, is_transposed=not self.is_transposed)

    def batched(self, level: VmapLevel) -> LinearMap:
        return replace(self, levels=self.levels - {level.level}, dims=(level.level in self.levels, *self.dims))

    def tangent(self) -> LinearMap:
        return replace(self, gets_zeros=False)

    def of(self, vector: Tensor) -> Tensor:
        """Apply it under the active transforms. The ones give each tangent and cotangent all of its batches."""
        if not self.levels:
            return call(Diagonal([(0, self)]), [vector])[0]  # type: ignore[return-value]
        vmaps = {level: size for level, (size, _) in functorch.vmap_levels().items() if level in self.levels}
        with functorch.down_to(0):
            ones = torch.ones(*vmaps.values(), dtype=vector.dtype, device=vector.device)
        ones = functorch.mapped_by(ones, list(vmaps))
        return call(Diagonal([(0, self)]), [vector * ones])[0] * ones  # type: ignore[operator]
