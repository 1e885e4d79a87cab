"""Iterative methods for a batch of linear systems. Vectors are plain tensors, with the examples first.

Each goes from a right-hand side to an approximate solution, and stops an example whose own estimate of its
residual is within the tolerance. It is given how many products it may take, and returns how many are left.
A NaN stops an example too, but first reaches its solution.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ftcheck._control.while_loop import on_plain_tensors

Matvec = Callable[[Tensor], Tensor]


class System(NamedTuple):
    """A matrix, and an approximation of its inverse."""

    matvec: Matvec
    precondition: Matvec


Method = Callable[[System, Tensor, float, Tensor], tuple[Tensor, Tensor]]


def norm(vectors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)  # type: ignore[no-any-return]


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1, keepdim=True)


def _over(top: Tensor, bottom: Tensor, is_active: Tensor) -> Tensor:
    return torch.where(is_active, top / bottom, 0)


def _while_active(step: Callable[[Any], Any], init: tuple[Tensor, ...]) -> Any:
    """The state begins with the examples that are active, and the products that are left."""
    return on_plain_tensors(lambda state: state[0].any() & (state[1] > 0), step, init)


def restarted(
    method: Method, system: System, b: Tensor, tolerance: float, left: Tensor
) -> tuple[Tensor, Tensor]:
    """Solve for the true residual again while that helps, since an estimate drifts. Returns its size too."""

    def restart(state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        is_active, left, x, residual = state
        change, left = method(system, residual.where(is_active, 0), tolerance / 2, left)
        new = b - system.matvec(x + change)
        is_better = is_active & ~(norm(new) >= norm(residual))
        x, residual = (x + change).where(is_better, x), new.where(is_better, residual)
        return is_better & (norm(new) > tolerance), left, x, residual

    init = norm(b) > tolerance, left, torch.zeros_like(b), b
    *_, x, residual = _while_active(restart, init)
    return x, norm(residual)


def cg(system: System, b: Tensor, tolerance: float, left: Tensor) -> tuple[Tensor, Tensor]:
    """Conjugate gradients."""

    def step(state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        is_active, left, x, residual, direction, before = state
        square = _dot(residual, turned := system.precondition(residual))
        direction = turned + _over(square, before, is_active) * direction
        image = system.matvec(direction)
        length = _over(square, _dot(direction, image), is_active)
        x, residual = x + length * direction, residual - length * image
        return is_active & (norm(residual) > tolerance), left - 1, x, residual, direction, square

    init = norm(b) > tolerance, left, torch.zeros_like(b), b, torch.zeros_like(b), torch.ones_like(norm(b))
    _, left, x, *_ = _while_active(step, init)
    return x, left


def neumann(rate: float, system: System, b: Tensor, tolerance: float, left: Tensor) -> tuple[Tensor, Tensor]:
    """A Neumann series, as Richardson's iteration."""

    def step(state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        is_active, left, x = state
        size = norm(residual := b - system.matvec(x))
        x = (x + rate * system.precondition(residual)).where(is_active & ~(size <= tolerance), x)
        return is_active & (size > tolerance), left - 1, x

    init = norm(b) > tolerance, left, rate * system.precondition(b)
    _, left, x = _while_active(step, init)
    return x, left


class _Arnoldi(NamedTuple):
    """An orthonormal basis of a Krylov space, with room for more vectors."""

    products: Tensor  # how many it has taken
    basis: Tensor
    newest: Tensor  # its last vector
    columns: Tensor  # row j has the product of vector j, in that basis. It is zero until then
    normal: Tensor  # the unit vector that is orthogonal to all columns, along which the best residual lies
    residual: Tensor  # its size

    def with_room(self, more: int) -> "_Arnoldi":
        return self._replace(
            basis=F.pad(self.basis, (0, 0, 0, more)),
            columns=F.pad(self.columns, (0, more, 0, more)),
            normal=F.pad(self.normal, (0, more)),
        )

    def extended(self, system: System, tolerance: float) -> "_Arnoldi":
        new, column = (
            system.matvec(system.precondition(self.newest))[..., None, :],
            torch.zeros_like(self.normal),
        )
        for _ in range(2):  # once is not orthogonal enough
            parts = new @ self.basis.mT
            new, column = new - parts @ self.basis, column + parts[..., 0, :]
        length, along = norm(new[..., 0, :]), _dot(self.normal, column)
        pivot = torch.hypot(along, length)
        is_active = (self.residual > tolerance) & (pivot != 0)
        cos, sin = _over(along, pivot, is_active), _over(length, pivot, is_active)  # of a Givens rotation
        newest = _over(new[..., 0, :], length, is_active & (length > 0))
        is_next = torch.arange(column.shape[-1], device=column.device) == self.products + 1
        column = torch.where(is_active, length.where(is_next, column), 0)
        return _Arnoldi(
            self.products + 1,
            newest[..., None, :].where(is_next[:, None], self.basis),
            newest,
            column[..., None, :].where(is_next[1:, None], self.columns),
            cos.where(is_next, -sin * self.normal),
            sin * self.residual,
        )

    def best(self) -> Tensor:
        """The vector of the space whose product is nearest to its first."""
        unused = torch.eye(self.columns.shape[-1], dtype=self.basis.dtype, device=self.basis.device)[1:]
        q, r = torch.linalg.qr(self.columns.where(self.columns.any(-1, keepdim=True), unused).mT)
        weights = torch.linalg.solve_triangular(r, q[..., 0, :, None], upper=True)
        return (weights.mT @ self.basis[..., :-1, :])[..., 0, :]  # type: ignore[no-any-return]


def gmres(
    sizes: Sequence[int], system: System, b: Tensor, tolerance: float, left: Tensor
) -> tuple[Tensor, Tensor]:
    """One cycle of GMRES (Saad and Schultz, 1986). A carry cannot grow, so it moves through these `sizes`."""
    goes_on = lambda space: (space.residual > tolerance).any() & (space.products < left)

    def finish(space: _Arnoldi, size: int, *larger: int) -> tuple[Tensor, Tensor]:
        space = on_plain_tensors(
            lambda space: goes_on(space) & (space.products < size),
            lambda space: space.extended(system, tolerance),
            space.with_room(size - space.columns.shape[-2]),
        )
        result: tuple[Tensor, Tensor] = space.best(), space.products
        if not larger:
            return result
        once_more = lambda state: (~state[0], finish(space, *larger))
        _, (best, products) = on_plain_tensors(lambda state: state[0], once_more, (goes_on(space), result))
        return best, products

    first = _over(b, size := norm(b), size > 0)
    no_columns = b.new_zeros(*b.shape[:-1], 0, 1)
    space = _Arnoldi(
        torch.zeros_like(left), first[..., None, :], first, no_columns, torch.ones_like(size), size
    )
    best, products = finish(space, *sizes)
    return system.precondition(best * size), left - products
