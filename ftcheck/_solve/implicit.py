"""Give a solution its derivatives, by the implicit function theorem.

With `A` the Jacobian of the condition `F` at the solution, a step `y - inverse(A) F(y)` leaves the value of `y`
alone, and makes one more order of its derivatives right. `A` is a constant, so each level takes one step.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ftcheck._solve.jacobians import Dims, Jacobian, PerExample
from ftcheck._solve.methods import Matvec
from ftcheck._solve.vectors import sizes_of_vmaps
from ftcheck._torch.dispatch import below_user_modes
from ftcheck._transforms.custom import levels
from ftcheck._transforms.custom.levels import DerivativeLevel
from ftcheck._transforms.custom.plain import second_if_recorded
from ftcheck._transforms.effects import NotesDraws
from ftcheck.errors import RematError


class Stacks(NamedTuple):
    """The linear systems of all examples, on plain tensors."""

    matvec: Matvec
    precondition: Matvec | None
    b: Tensor
    dims: Dims = ()


class Equation(NamedTuple):
    """What a solution satisfies, and how to solve for its derivatives."""

    condition: Matvec  # it is zero at the solution
    solve: Callable[[Stacks], Tensor]
    precondition: Matvec | None
    caller: str
    linear_part: Matvec | None = None  # if the condition is that and a constant


def with_derivatives(solution: Tensor, equation: Equation) -> Tensor:
    condition, _, precondition, caller, linear_part = equation
    with below_user_modes(draws := NotesDraws()):
        residual = condition(solution)
    if not (found := levels.levels_of(residual)):
        return solution
    if DerivativeLevel(0, True) in found:
        raise RematError(f"{caller} has no tangent under torch.autograd.forward_ad. Use ftcheck.jvp.")
    if draws.site is not None:
        raise RematError(
            f"{caller}: {'matvec' if linear_part else 'optimality'} draws random numbers at {draws.site}, so "
            "the solution does not satisfy the condition that is differentiated. Draw them once outside, and "
            "pass them as an argument. For dropout, pass the mask, or call eval()."
        )
    inverse = _inverse(
        solution,
        equation,
        sizes_of_vmaps(solution, residual, *([precondition(solution)] if precondition else [])),
    )
    step = lambda y, residual: y - inverse.of(levels.zeroed(residual))
    solution = step(solution, residual)
    for _ in found[1:]:
        solution = step(solution, condition(solution))
    if DerivativeLevel(0, False) in found:
        solution = second_if_recorded(solution, lambda y: step(y, condition(y)), caller)
    levels.note_first_order([solution], caller)
    return solution


def _inverse(solution: Tensor, equation: Equation, vmaps: dict[int, int]) -> PerExample:
    condition, solve, precondition, caller, linear_part = equation
    # Any point will do for a linear function, and one with no structure shows whether it is.
    point = (
        torch.arange(len(solution), device=solution.device).cos().to(solution.dtype)
        if linear_part
        else solution
    )
    jacobian, is_linear = Jacobian(linear_part or condition, point, vmaps, caller), linear_part is not None
    approximate = Jacobian(precondition, solution, vmaps, caller) if precondition else None

    def run(b: Tensor, dims: Dims, is_transposed: bool) -> Tensor:
        b = jacobian.check_is_linear()(b) if is_linear else b
        its_inverse = approximate.product(dims, is_transposed) if approximate else None
        x = solve(Stacks(jacobian.product(dims, is_transposed), its_inverse, b, dims))
        jacobian.release()
        return x

    return PerExample(run, frozenset(vmaps), gets_zeros=True)
