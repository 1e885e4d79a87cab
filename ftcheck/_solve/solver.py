"""`LinearSolver`: solve `matvec(x) = b` by products alone, for all examples of a batch together."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args

import torch
from torch import Tensor

from ftcheck._graph.closures import converted
from ftcheck._jit.step import outer_options
from ftcheck._rules.forms.precision import wide, without_autocast
from ftcheck._solve import methods
from ftcheck._solve.implicit import Equation, Stacks, with_derivatives
from ftcheck._solve.methods import Matvec, System, norm
from ftcheck._solve.vectors import VectorSpace, on_stacks, sizes_of_vmaps, stacked
from ftcheck._torch import functorch
from ftcheck._torch.autograd import set_forward_grad_enabled
from ftcheck._torch.backends import may_use_tf32
from ftcheck._torch.dispatch import WithoutModes, is_tracing
from ftcheck._transforms.common import check_callable, is_int
from ftcheck._transforms.custom.levels import refuse_mixed_mode
from ftcheck._transforms.mixed.calls import shown
from ftcheck._util.interrupts import entry_point
from ftcheck._util.refuse import refusing_if
from ftcheck._util.trees import Flat

Tree = TypeVar("Tree")
Name = Literal["gmres", "cg", "neumann"]

_BASIS, _FEWEST_VECTORS = 2**22, 50  # GMRES restarts when it holds this many elements, and vectors
_ROOM = 24, 96, 384  # the vectors that it makes room for on the way there


@dataclass(frozen=True)
class LinearSolver:
    """A solver of linear systems on pytrees. Call it as `solver(matvec, b)`, or give it to `custom_root`.

    Its result has derivatives for `b`, and for whatever `matvec` closes over.

    Args:
        method: "gmres" needs no symmetry. "cg", conjugate gradient, holds fewer vectors, and
            needs a symmetric and definite matrix. "neumann" repeats `x += step * (b - A x)`.
        tolerance: The residual to reach, relative to the right-hand side. The default is 1e-10 in float64 and
            1e-5 in float32, or as near to that as rounding allows.
        max_iterations: If it takes more products than this, `RematError` gives the residual.
        iterations: Take this many, and accept the result, which is then an approximation.
        step: For "neumann". Use the inner learning rate for a gradient, and -1 for a fixed point `f(z) - z`.
        preconditioner: A linear function in torch ops, from a tree like `b` to roughly the solution for it.

    Note:
        GMRES restarts once it holds 50 vectors and 4 million elements. Under the default tolerance, a
        residual of up to 1e-2 is accepted if rounding allows no better. One that you pass must be met, or if
        it is finer than the default, the default. A derivative raises if autograd cannot follow all of
        `matvec`.

    >>> LinearSolver("cg")(lambda x: 2 * x, torch.ones(2))
    tensor([0.5000, 0.5000])
    """

    guarded_attributes = ("method", "tolerance", "max_iterations", "iterations", "step", "preconditioner")

    method: Name = "gmres"
    tolerance: float | None = None
    max_iterations: int = 1000
    iterations: int | None = None
    step: float = 1.0
    preconditioner: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        if self.method not in get_args(Name):
            raise ValueError(f"LinearSolver: method must be 'gmres', 'cg' or 'neumann', got {self.method!r}")
        for name, count in (("max_iterations", self.max_iterations), ("iterations", self.iterations)):
            if count is not None and not (is_int(count) and count > 0):
                raise ValueError(f"LinearSolver: {name} must be a positive int, got {count!r}")
        if self.tolerance is not None and not self.tolerance > 0:
            raise ValueError(f"LinearSolver: tolerance must be positive, got {self.tolerance!r}")
        if self.preconditioner is not None:
            check_callable(self.preconditioner, "LinearSolver", "preconditioner")

    @entry_point
    def __call__(self, matvec: Callable[[Tree], Tree], b: Tree) -> Tree:
        """The `x` for which `matvec(x)` is `b`. Both are pytrees of the same shapes."""
        check_callable(matvec, "LinearSolver", "matvec")
        refuse_mixed_mode("LinearSolver")
        space = VectorSpace(shown(Flat(b, "b")), "LinearSolver")
        product, precondition = (
            lambda x: space.ravel(matvec(space.unravel(x)), "matvec"),
            preconditioner_of(self, space),
        )
        target, solve = space.vector(), functools.partial(solve_stacks, self, space.coarsest)
        # A product may call `torch.autograd.grad`. Under a transform it would only be recorded for nothing.
        with torch.set_grad_enabled(torch.is_grad_enabled() and not functorch.derivative_count()):
            x = _constant_solution(solve, product, precondition, target.detach())
        equation = Equation(lambda x: product(x) - target, solve, precondition, "LinearSolver", product)
        return space.unravel(with_derivatives(x, equation))  # type: ignore[no-any-return]


def _constant_solution(
    solve: Callable[[Stacks], Tensor], product: Matvec, precondition: Matvec | None, b: Tensor
) -> Tensor:
    with set_forward_grad_enabled(False):
        vmaps = sizes_of_vmaps(b, *(fn(b) for fn in (product, precondition) if fn and functorch.vmap_levels()))
        stacks = Stacks(
            on_stacks(product, vmaps), precondition and on_stacks(precondition, vmaps), stacked(b, vmaps)
        )
        with functorch.down_to(0), torch.no_grad():
            x = solve(stacks)
            with WithoutModes():  # so that a region keeps it, and does not solve again
                return functorch.mapped_by(x.clone(), list(vmaps))


def preconditioner_of(solver: LinearSolver, space: VectorSpace) -> Matvec | None:
    fn = solver.preconditioner
    return None if fn is None else lambda x: space.ravel(fn(space.unravel(x)), "preconditioner")


def for_a_loop(matvec: Matvec, example: Tensor) -> Matvec:
    """In a form that the step of a loop can call."""
    return matvec if (options := outer_options()) is None else converted(matvec, example, options)


def solve_stacks(solver: LinearSolver, coarsest: torch.dtype, stacks: Stacks) -> Tensor:
    """`coarsest` is the least precise of the dtypes that a vector is made of."""
    matvec, precondition, b, _ = stacks
    if not b.numel():
        return b.clone()
    with without_autocast(b):  # its rounding would keep a solve from converging
        dtype, largest = b.dtype, wide(b).abs().amax(-1, keepdim=True)
        is_usual = (largest > 0) & largest.isfinite()
        size = norm(scaled := torch.where(is_usual, b / largest, 0))
        unit = torch.where(is_usual, scaled / size, 0)
        widened = lambda fn: for_a_loop(lambda x: wide(fn(x.to(dtype))).detach(), unit)
        system = System(widened(matvec), widened(precondition) if precondition else _identity)
        x = _solve_unit(solver, system, unit, coarsest)
        return torch.where(is_usual, x * size * largest, b * largest).to(dtype)


def _identity(x: Tensor) -> Tensor:
    return x


def _default_tolerance(dtype: torch.dtype) -> float:
    return 1e-10 if dtype is torch.float64 else max(1e-5, torch.finfo(dtype).eps)


def _solve_unit(solver: LinearSolver, system: System, b: Tensor, dtype: torch.dtype) -> Tensor:
    count, tolerance = (
        int(solver.iterations or solver.max_iterations),
        solver.tolerance or _default_tolerance(dtype),
    )
    most = min(max(_FEWEST_VECTORS, _BASIS // b.shape[-1]), b.shape[-1], count)
    method: Any = {
        "gmres": functools.partial(methods.gmres, [*(size for size in _ROOM if 1.5 * size < most), most]),
        "cg": methods.cg,
        "neumann": functools.partial(methods.neumann, solver.step),
    }[solver.method]
    left = torch.full((), count, device=b.device)
    if solver.iterations and (solver.method != "gmres" or most in (count, b.shape[-1])):
        return method(system, b, tolerance, left)[0]  # type: ignore[no-any-return]
    x, residual = methods.restarted(method, system, b, tolerance, left)
    if solver.iterations or (not is_tracing() and (residual <= tolerance).all()):
        return x
    # The default is only an aim. A tolerance of the user's is a demand, unless it is finer than the default.
    largest = _default_tolerance(dtype) if solver.tolerance else max(1e-2, 10 * torch.finfo(dtype).eps)
    allowed = _rounding(system, b, x, dtype).clamp(max=largest).clamp(min=tolerance)
    message = (
        f"LinearSolver: {solver.method} stopped at a relative residual of {{values}}, with a tolerance of "
        f"{tolerance:.2g} and at most {count} iterations. The system may be singular, random or too "
        f"ill-conditioned for {dtype}. Otherwise allow more iterations, or add a preconditioner."
    )
    return refusing_if(~(residual <= allowed)[..., 0], message, residual[..., 0])(x)


def _rounding(system: System, b: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """The residual that rounding alone may leave."""
    rounding = torch.finfo(dtype).eps * norm(system.matvec(b)) * norm(x)
    if dtype is torch.float32 and may_use_tf32(b.device):
        rounding = rounding.maximum(norm(system.matvec(0.7 * x) / 0.7 - system.matvec(x)))  # as it really is
    return 10 * rounding
