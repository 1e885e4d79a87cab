"""`custom_root`: differentiate a solver's result through the condition that it satisfies."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ftcheck._rules.forms.precision import without_autocast
from ftcheck._solve.implicit import Equation, Stacks, with_derivatives
from ftcheck._solve.jacobians import Dims, PerExample
from ftcheck._solve.methods import Matvec
from ftcheck._solve.solver import LinearSolver, for_a_loop, preconditioner_of, solve_stacks
from ftcheck._solve.vectors import VectorSpace
from ftcheck._torch.autograd import set_forward_grad_enabled
from ftcheck._torch.dispatch import WithoutModes, is_tracing, no_torch_function
from ftcheck._transforms.common import check_callable, split_aux, wraps
from ftcheck._transforms.copies import copyable
from ftcheck._transforms.custom import levels
from ftcheck._transforms.custom.examples import Examples
from ftcheck._transforms.custom.stand_ins import Example
from ftcheck._transforms.mixed.calls import shown
from ftcheck._util.trees import Flat

F = TypeVar("F", bound=Callable[..., Any])
Solve = Callable[[Matvec, Tensor], Tensor]

_DEFAULT = LinearSolver()


def custom_root(
    optimality: Callable[..., Any], *, solve: Solve = _DEFAULT, has_aux: bool = False
) -> Callable[[F], F]:
    """Differentiate a solver by the implicit function theorem, and not through its iterations.

    Args:
        optimality: `optimality(solution, *args)` is zero at a solution, and has the solution's structure. The
            derivative reaches `args`, and whatever this function closes over. It runs several times, so it
            must have no side effects or random numbers.
        solve: A `LinearSolver`, or your own `solve(matvec, b)` on flat real tensors.
        has_aux: Whether the solver returns `(solution, aux)`, as to report its steps. `aux` is a constant.

    Returns:
        A decorator for `solver(init, *args)`, which returns a pytree of tensors and may be any code.

    Note:
        The solver first runs under the active transforms. If that raises a `RuntimeError`, as `.numpy()`
        does, it runs again on plain tensors, once for each example. Your own `solve` likewise, and its result
        is not checked. Under `remat` the solution is kept, so the solver runs only once.

    >>> from ftcheck import grad
    >>> @custom_root(lambda y, a: y * y - a)
    ... def square_root(init, a):
    ...     return torch.tensor(a.item() ** 0.5)
    >>> grad(square_root, 1)(None, torch.tensor(4.0))
    tensor(0.2500)
    """
    check_callable(optimality, "custom_root", "optimality")
    check_callable(solve, "custom_root", "solve")

    return lambda solver: with_root(solver, optimality, solve, bool(has_aux))


@copyable
def with_root(solver: Any, optimality: Callable[..., Any], solve: Solve, has_aux: bool = False) -> Any:
    """Stored models name this function."""
    check_callable(solver, "custom_root", "solver")

    @wraps(solver)
    def solved(init: Any, *args: Any, **kwargs: Any) -> Any:
        levels.refuse_mixed_mode("custom_root")
        arguments = shown(Flat((args, kwargs), "arguments"))
        args, kwargs = arguments.rebuild(arguments.tensors)
        output = _run(solver, shown(Flat((init, args, kwargs), "arguments")))
        found, aux = split_aux(output.rebuild(output.tensors), has_aux, "custom_root")
        space = VectorSpace(Flat(found, "solution"), "custom_root")
        with WithoutModes():  # so that a region keeps it, and does not run the solver again
            vector = space.vector()
        condition = lambda y: space.ravel(optimality(space.unravel(y), *args, **kwargs), "optimality")
        if isinstance(solve, LinearSolver):
            inner = functools.partial(solve_stacks, solve, space.coarsest)
            equation = Equation(condition, inner, preconditioner_of(solve, space), "custom_root")
        else:
            equation = Equation(condition, functools.partial(_by_the_users, solve), None, "custom_root")
        solution = space.unravel(with_derivatives(vector, equation))
        return (solution, aux) if has_aux else solution

    return solved


def _run(solver: Callable[..., Any], arguments: Flat) -> Flat:
    """Under the active vmaps if it can, and otherwise on plain tensors, for one example at a time."""

    def on(tensors: Sequence[Tensor]) -> Flat:
        init, args, kwargs = arguments.rebuild(tensors)
        start = Flat(init, "init")
        solution = Flat(solver(start.rebuild(x.clone() for x in start.tensors), *args, **kwargs), "solution")
        return Flat(solution.rebuild(tensor.detach() for tensor in solution.tensors), "solution")

    try:
        with torch.no_grad(), set_forward_grad_enabled(False):
            return on([tensor.detach() for tensor in arguments.tensors])
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or is_tracing():
            raise

    def run(example: Example) -> Flat:
        with torch.enable_grad():
            solution = on(list(map(example.plain, arguments.tensors)))
        with no_torch_function():
            for leaf, gradient in example.gradients.values():
                leaf.grad = gradient  # an inner `.backward()` is no part of the outer one
        return solution

    examples = Examples(run, [tensor.device for tensor in arguments.tensors], tracks=False)
    columns = zip(*(solution.tensors for _, solution in examples.runs), strict=True)
    return Flat(examples.output().rebuild(map(examples.gathered, columns)), "solution")


def _by_the_users(solve: Solve, stacks: Stacks) -> Tensor:
    """Their solver takes one system. It runs under vmaps if it can, and otherwise once for each."""
    matvec, _, b, dims = stacks
    if dims:
        try:
            return _mapped(solve, matvec, b, dims)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or is_tracing():
                raise
    elif is_tracing():
        return _checked(solve, for_a_loop(matvec, b), b)
    x = torch.zeros_like(b)
    for index in filter(lambda index: b[index].any(), itertools.product(*map(range, b.shape[:-1]))):
        x[index] = _checked(solve, functools.partial(_of_one_example, matvec, b, index), b[index])
    return x


def _of_one_example(matvec: Matvec, like: Tensor, index: tuple[int, ...], vector: Tensor) -> Tensor:
    (is_its := torch.zeros_like(like, dtype=torch.bool))[index] = True
    return matvec(vector.to(like).where(is_its, 0))[index]


def _mapped(solve: Solve, matvec: Matvec, b: Tensor, dims: Dims) -> Tensor:
    def run(stack: Tensor, its_dims: Dims, is_transposed: bool) -> Tensor:
        if is_transposed or not all(its_dims):
            raise RuntimeError("only plain products are batched")
        return matvec(stack.to(b))

    product = PerExample(run, frozenset(range(1, len(dims) + 1)))
    mapped = functools.partial(_checked, solve, product.of)
    for _ in dims:
        mapped = torch.vmap(mapped)  # type: ignore[assignment]
    return mapped(b)


def _checked(solve: Solve, matvec: Matvec, b: Tensor) -> Tensor:
    with without_autocast(b):
        x = solve(matvec, b)
    if not isinstance(x, Tensor) or x.shape != b.shape:
        raise TypeError(f"custom_root: solve must return a tensor of shape {list(b.shape)}")
    return x.to(b).where(b.any(), 0)  # few solvers take a right-hand side of zeros
