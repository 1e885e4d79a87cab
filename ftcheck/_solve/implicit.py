"""Give a solution its derivatives, by the implicit function theorem.

With `A` the Jacobian of the condition `F` at the solution, a step `y - inverse(A) F(y)` leaves the value of `y`
alone, and makes one more order of its derivatives right. `A` is a constant, so each level takes one step.
"""

from collections.abc import Callable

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

# From a matrix, any preconditioner, a stack of right-hand sides and its dimensions, to the solutions.
SolveStack = Callable[[Matvec, Matvec | None, Tensor, Dims], Tensor]


def with_derivatives(
    solution: Tensor, condition: Matvec, solve: SolveStack, precondition: Matvec | None, names: tuple[str, str]
) -> Tensor:
    """`condition` is zero at the constant `solution`. The names are the caller's and the user's function's."""
    caller, name = names
    with below_user_modes(draws := NotesDraws()):
        residual = condition(solution)
    if not (found := levels.levels_of(residual)):
        return solution
    if draws.site is not None:
        raise RematError(
            f"{caller}: {name} draws random numbers at {draws.site}, so the solution does not satisfy the "
            "condition that is differentiated. Draw them once outside, and pass them as an argument. For "
            "dropout, pass the mask, or call eval()."
        )
    vmaps = sizes_of_vmaps(solution, residual, *([precondition(solution)] if precondition else []))
    jacobian = Jacobian(condition, solution, vmaps, caller)
    approximate = Jacobian(precondition, solution, vmaps, caller) if precondition else None

    def run(b: Tensor, dims: Dims, is_transposed: bool) -> Tensor:
        matvec = jacobian.product(dims, is_transposed)
        x = solve(matvec, approximate.product(dims, is_transposed) if approximate else None, b, dims)
        jacobian.release()
        return x

    inverse = PerExample(run, frozenset(vmaps), gets_zeros=True)
    step = lambda y, residual: y - inverse.of(levels.zeroed(residual))
    solution = step(solution, residual)
    for _ in found[1:]:
        solution = step(solution, condition(solution))
    if DerivativeLevel(0, False) in found:
        solution = second_if_recorded(solution, lambda y: step(y, condition(y)), caller)
    levels.note_first_order([solution], caller)
    return solution
