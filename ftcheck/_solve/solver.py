"""Matrix-free solvers of `matvec(x) = b`, for `custom_root`. Vectors are flat tensors."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from ftcheck._rules.forms.precision import wide
from ftcheck._torch.backends import may_use_tf32
from ftcheck._transforms.common import is_int
from ftcheck.errors import RematError

Matvec = Callable[[Tensor], Tensor]
Method = Literal["gmres", "cg", "neumann"]

_BASIS, _FEWEST_VECTORS = 2**22, 50  # GMRES restarts when it holds this many elements, and vectors


@dataclass(frozen=True)
class LinearSolver:
    """How `custom_root` solves its linear systems.

    Args:
        method: "gmres" needs no symmetry. "cg", conjugate gradient, holds fewer vectors, and
            needs a symmetric and definite one. "neumann" repeats `x += step * (b - A x)`.
        tolerance: The residual to reach, relative to the right-hand side. The default is 1e-10 in float64,
            1e-5 in float32, and the rounding error in half precision.
        max_iterations: If it takes more products than this, `RematError` gives the residual.
        iterations: Take this many, and accept the result. The derivative is then an approximation.
        step: For "neumann". Use the inner learning rate for a gradient, and -1 for a fixed point `f(z) - z`.

    >>> LinearSolver("cg")(lambda x: 2 * x, torch.ones(2))
    tensor([0.5000, 0.5000])
    """

    method: Method = "gmres"
    tolerance: float | None = None
    max_iterations: int = 1000
    iterations: int | None = None
    step: float = 1.0

    def __post_init__(self) -> None:
        if self.method not in get_args(Method):
            raise ValueError(f"LinearSolver: method must be 'gmres', 'cg' or 'neumann', got {self.method!r}")
        for name, count in (("max_iterations", self.max_iterations), ("iterations", self.iterations)):
            if count is not None and not (is_int(count) and count > 0):
                raise ValueError(f"LinearSolver: {name} must be a positive int, got {count!r}")
        if self.tolerance is not None and not self.tolerance > 0:
            raise ValueError(f"LinearSolver: tolerance must be positive, got {self.tolerance!r}")

    def __call__(self, matvec: Matvec, b: Tensor) -> Tensor:
        if (largest := float(b.abs().max())) == 0 or not math.isfinite(largest):
            return b * largest
        dtype, eps, scaled = b.dtype, torch.finfo(b.dtype).eps, wide(b / largest)
        size, count = scaled.norm(), self.iterations or self.max_iterations
        unit, product = scaled / size, lambda x: wide(matvec(x.to(dtype)))
        tolerance = self.tolerance or (1e-10 if dtype is torch.float64 else max(1e-5, eps))
        x: Tensor = getattr(self, f"_{self.method}")(product, unit, tolerance, count)
        if self.iterations is None:
            # A recurrence's own residual drifts from the true one, which rounding keeps somewhat higher.
            residual = float((unit - product(x)).norm())
            rounding = eps * float(product(unit).norm() * x.norm())
            if residual > 10 * tolerance and dtype is torch.float32 and may_use_tf32(b.device):
                rounding = max(rounding, float((product(0.7 * x) / 0.7 - product(x)).norm()))  # as it really is
            if not residual <= 10 * tolerance + min(10 * rounding, 1e-2):
                raise RematError(
                    f"custom_root: {self.method} stopped at a relative residual of {residual:.2g}, with a "
                    f"tolerance of {tolerance:.2g} and at most {count} iterations. The optimality condition "
                    "may be singular or random. Otherwise pass solve=LinearSolver(...) with other settings."
                )
        return x.mul(size).mul(largest).to(dtype)

    def _gmres(self, matvec: Matvec, b: Tensor, tolerance: float, count: int) -> Tensor:
        x, residual, before = torch.zeros_like(b), b, math.inf
        restart = min(max(_FEWEST_VECTORS, _BASIS // len(b)), len(b))
        while count > 0 and tolerance < (size := float(residual.norm())) < before:
            step, steps = _arnoldi(matvec, residual / size, tolerance / size, min(restart, count))
            x, count, before = x + size * step, count - steps, size
            residual = b - matvec(x) if count else residual
        return x

    def _cg(self, matvec: Matvec, b: Tensor, tolerance: float, count: int) -> Tensor:
        x, residual, direction, square = torch.zeros_like(b), b, b, b @ b
        for _ in range(count):
            image = matvec(direction)
            length = square / (direction @ image)
            x, residual = x + length * direction, residual - length * image
            square, before = residual @ residual, square
            if not square > tolerance**2:
                break
            direction = residual + square / before * direction
        return x

    def _neumann(self, matvec: Matvec, b: Tensor, tolerance: float, count: int) -> Tensor:
        x = self.step * b
        for _ in range(count):
            if not (residual := b - matvec(x)).norm() > tolerance:
                break
            x = x + self.step * residual
        return x


def _arnoldi(matvec: Matvec, b: Tensor, tolerance: float, most: int) -> tuple[Tensor, int]:
    """The best solution in the Krylov space of a unit `b`, and its dimension, by Givens rotations."""
    basis, target = b[None], [1.0]
    columns: list[list[float]] = []
    rotations: list[tuple[float, float]] = []
    while len(columns) < most and abs(target[-1]) > tolerance:
        new = matvec(basis[-1])
        new = new - (first := basis @ new) @ basis
        new = new - (second := basis @ new) @ basis  # once is not orthogonal enough
        column, length = (first + second).tolist(), float(new.norm())
        for i, (cos, sin) in enumerate(rotations):
            column[i : i + 2] = cos * column[i] + sin * column[i + 1], cos * column[i + 1] - sin * column[i]
        if not (pivot := math.hypot(column[-1], length)) > 0:
            break
        rotations.append((column[-1] / pivot, length / pivot))
        target[-1:] = rotations[-1][0] * target[-1], -rotations[-1][1] * target[-1]
        columns.append([*column[:-1], pivot])
        basis = torch.cat([basis, new[None] / (length or 1)])
    weights = target[:-1]
    for i in reversed(range(len(columns))):
        weights[i] /= columns[i][i]
        weights[:i] = [
            weight - weights[i] * above for weight, above in zip(weights[:i], columns[i], strict=False)
        ]
    return b.new_tensor(weights) @ basis[: len(weights)], max(len(weights), 1)
