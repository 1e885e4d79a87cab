"""Matrix-free solvers of `matvec(x) = b`, for `custom_root`. Vectors are flat tensors."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from ftcheck._transforms.common import is_int
from ftcheck.errors import RematError

Matvec = Callable[[Tensor], Tensor]
Method = Literal["gmres", "cg", "neumann"]

_RESTART = 50  # GMRES holds this many vectors


@dataclass(frozen=True)
class LinearSolver:
    """How `custom_root` solves its linear systems.

    Args:
        method: "gmres" is right for any invertible system. "cg", conjugate gradient, holds fewer vectors, and
            needs a symmetric and definite one. "neumann" repeats `x += step * (b - A x)`.
        tolerance: The residual to reach, relative to the right-hand side. The default is 1e-10 in float64, and
            1e-5 otherwise.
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
        size = float(b.norm())
        if size == 0 or not math.isfinite(size):
            return b * size
        b, count = b / size, self.iterations or self.max_iterations
        tolerance = self.tolerance or (1e-10 if b.dtype is torch.float64 else 1e-5)
        x = getattr(self, f"_{self.method}")(matvec, b, tolerance, count)
        # A recurrence's own residual drifts from the true one, which rounding keeps somewhat higher.
        if self.iterations is None and not (residual := float((b - matvec(x)).norm())) <= 10 * tolerance:
            raise RematError(
                f"custom_root: {self.method} left a relative residual of {residual:.2g}, above {tolerance:.2g}, "
                f"within {count} iterations. The Jacobian of the optimality condition may be singular at "
                "this solution. Otherwise pass solve=LinearSolver(...) with another method or limit."
            )
        return x * size  # type: ignore[no-any-return]

    def _gmres(self, matvec: Matvec, b: Tensor, tolerance: float, count: int) -> Tensor:
        x, residual, before = torch.zeros_like(b), b, math.inf
        while count > 0 and tolerance < (size := float(residual.norm())) < before:
            steps = min(_RESTART, count, len(b))
            basis, hessenberg = b.new_zeros(steps + 1, len(b)), torch.zeros(steps + 1, steps, **_ON_THE_HOST)
            basis[0], target = residual / size, size * torch.eye(steps + 1, 1, **_ON_THE_HOST)
            for k in range(1, steps + 1):
                new = matvec(basis[k - 1])
                for _ in range(2):  # once is not orthogonal enough
                    new = new - (overlaps := basis[:k] @ new) @ basis[:k]
                    hessenberg[:k, k - 1] += overlaps.cpu()
                hessenberg[k, k - 1] = length = float(new.norm())
                if not math.isfinite(length):
                    return b * math.nan
                weights = torch.linalg.lstsq(hessenberg[: k + 1, :k], target[: k + 1], driver="gelsd")[0]
                if length == 0 or (hessenberg[: k + 1, :k] @ weights - target[: k + 1]).norm() <= tolerance:
                    break
                basis[k] = new / length
            x, count, before = x + weights[:, 0].to(b) @ basis[:k], count - k, size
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


_ON_THE_HOST: dict = {"dtype": torch.float64, "device": "cpu"}  # type: ignore[type-arg]
