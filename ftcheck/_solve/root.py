"""`custom_root`: differentiate a solver's result through the condition that it satisfies.

With `A` the Jacobian of the condition `F` at the solution, a step `y - inverse(A) F(y)` leaves the value of `y`
alone, and makes one more order of its derivatives right. `A` is a constant, so each level takes one step.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ftcheck._program.call import call
from ftcheck._program.program import Mask, merged
from ftcheck._rules.forms.precision import without_autocast
from ftcheck._solve.solver import LinearSolver, Matvec
from ftcheck._tape.scopes import CannotTrace, replaying_once
from ftcheck._torch.autograd import set_forward_grad_enabled
from ftcheck._torch.dispatch import WithoutModes, below_user_modes, is_tracing, no_torch_function
from ftcheck._transforms.common import check_callable, wraps
from ftcheck._transforms.copies import copyable
from ftcheck._transforms.custom import levels
from ftcheck._transforms.custom.examples import Examples
from ftcheck._transforms.custom.graphs import ByAutograd, gradients_of, opaque_backwards, refuse_opaque
from ftcheck._transforms.custom.levels import DerivativeLevel
from ftcheck._transforms.custom.plain import second_if_recorded
from ftcheck._transforms.custom.stand_ins import Example
from ftcheck._transforms.effects import NotesDraws
from ftcheck._transforms.mixed.calls import shown
from ftcheck._util.trees import Flat, is_inexact
from ftcheck.errors import RematError

F = TypeVar("F", bound=Callable[..., Any])
Solve = Callable[[Matvec, Tensor], Tensor]

_DEFAULT = LinearSolver()


def custom_root(optimality: Callable[..., Any], *, solve: Solve = _DEFAULT) -> Callable[[F], F]:
    """Differentiate a solver by the implicit function theorem, and not through its iterations.

    Args:
        optimality: `optimality(solution, *args)` is zero at a solution, and has the solution's structure. The
            derivative reaches `args`, and whatever this function closes over. It runs several times, so it
            must have no side effects or random numbers.
        solve: A `LinearSolver`, or your own `solve(matvec, b)` on flat tensors.

    Returns:
        A decorator for `solver(init, *args)`, which returns a pytree of real tensors and may be any code.

    >>> from ftcheck import grad
    >>> @custom_root(lambda y, a: y * y - a)
    ... def square_root(init, a):
    ...     return torch.tensor(a.item() ** 0.5)
    >>> grad(square_root, 1)(None, torch.tensor(4.0))
    tensor(0.2500)
    """
    check_callable(optimality, "custom_root", "optimality")
    check_callable(solve, "custom_root", "solve")

    return lambda solver: with_root(solver, optimality, solve)


@copyable
def with_root(solver: Any, optimality: Callable[..., Any], solve: Solve) -> Any:
    check_callable(solver, "custom_root", "solver")

    @wraps(solver)
    def solved(init: Any, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            raise CannotTrace("custom_root iterates until it converges", "Put the jit inside the solver.")
        levels.refuse_mixed_mode("custom_root")
        arguments = shown(Flat((args, kwargs), "arguments"))
        solution = _run(solver, shown(Flat((init, args, kwargs), "arguments")))
        return _Root(optimality, solution, arguments).with_derivatives(solve)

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
        if isinstance(error, torch.OutOfMemoryError):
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


class _Root:
    """A solution, as one flat vector."""

    def __init__(self, optimality: Callable[..., Any], solution: Flat, arguments: Flat) -> None:
        self._optimality, self._solution, self._arguments = optimality, solution, arguments
        self._mask = tuple(tensor.is_floating_point() for tensor in solution.tensors)
        self._parts = [tensor for tensor in solution.tensors if tensor.is_floating_point()]
        if not self._parts or any(tensor.is_complex() for tensor in solution.tensors):
            raise TypeError(
                "custom_root: the solver must return real floating-point tensors, or a pytree of them"
            )

    def _tree(self, vector: Tensor, tensors: Sequence[Tensor]) -> Any:
        pieces = zip(vector.split([part.numel() for part in self._parts]), self._parts, strict=True)
        return self._solution.rebuild(
            merged(tensors, self._mask, [x.view(y.shape).to(y.dtype) for x, y in pieces])
        )

    def _residual(self, vector: Tensor, swap: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        args, kwargs = self._arguments.rebuild(map(swap, self._arguments.tensors))
        solution = self._solution
        tree = self._optimality(self._tree(vector, list(map(swap, solution.tensors))), *args, **kwargs)
        try:
            leaves = solution.match(tree, "optimality(...)")
        except ValueError as error:
            raise TypeError(f"custom_root: {error}") from None
        indices = [i for i, is_float in zip(solution.indices, self._mask, strict=True) if is_float]
        for index, part in zip(indices, self._parts, strict=True):
            if not is_inexact(leaves[index]) or leaves[index].shape != part.shape:
                path, shape = solution.path(index), list(part.shape)
                raise TypeError(f"custom_root: optimality must return a tensor of shape {shape} for {path}")
        return torch.cat([leaves[index].flatten() for index in indices]).to(vector.dtype)

    def with_derivatives(self, solve: Solve) -> Any:
        with WithoutModes():  # so that a region keeps it, and does not run the solver again
            vector = torch.cat([part.flatten() for part in self._parts])
        with below_user_modes(draws := NotesDraws()):
            residual = self._residual(vector)
        if not (found := levels.levels_of(residual)):
            return self._solution.rebuild(self._solution.tensors)
        if draws.site is not None:
            raise RematError(
                f"custom_root: optimality draws random numbers at {draws.site}, so the solution does not "
                "satisfy the condition that is differentiated. Draw them once outside, and pass them as an "
                "argument. For dropout, pass the mask, or call eval()."
            )

        def linearized(example: Example) -> _Jacobian:
            loaded: dict[object, Tensor] = {}
            with torch.enable_grad(), replaying_once(loaded), without_autocast(vector):
                point = example.plain(vector).detach().requires_grad_()
                return _Jacobian(point, self._residual(point, example.plain), solve, loaded)

        examples = Examples(linearized, [vector.device], tracks=False)
        jacobians, numbers = [jacobian for _, jacobian in examples.runs], examples.numbers()
        program = _LinearProgram(lambda given: [_Solve.apply(jacobians[int(given[0])], False, given[1])])

        def step(vector: Tensor, residual: Tensor) -> Tensor:
            return vector - call(program, [numbers, levels.zeroed(residual)])[0]  # type: ignore[operator]

        vector = step(vector, residual)
        for _ in found[1:]:
            vector = step(vector, self._residual(vector))
        if DerivativeLevel(0, False) in found:
            vector = second_if_recorded(vector, lambda y: step(y, self._residual(y)), "custom_root")
        levels.note_first_order([vector], "custom_root")
        tree = Flat(self._tree(vector, self._solution.tensors), "solution")
        return tree.rebuild(tensor.clone() for tensor in tree.tensors)


class _Jacobian:
    """That of the optimality condition at one example's solution, from a graph of plain autograd."""

    def __init__(self, point: Tensor, residual: Tensor, solve: Solve, loaded: dict[object, Tensor]) -> None:
        self._point, self._residual, self._solve, self._loaded = point, residual, solve, loaded

    @functools.cached_property
    def _pullback(self) -> tuple[Tensor, Tensor]:
        with torch.enable_grad(), opaque_backwards([self._residual]) as opaque:
            cotangent = torch.ones_like(self._residual, requires_grad=True)
            (gradient,) = gradients_of([self._residual], [self._point], [cotangent])
        if opaque:
            raise refuse_opaque(opaque[0], "custom_root")
        return gradient, cotangent

    def solve(self, b: Tensor, is_transposed: bool) -> Tensor:
        if not b.any():
            return torch.zeros_like(b)
        output, leaf = (self._residual, self._point) if is_transposed else self._pullback
        with without_autocast(b):  # its rounding would keep a solve from converging
            x = self._solve(lambda v: gradients_of([output], [leaf], [v.to(b)])[0], b.detach())
        self._loaded.clear()
        if not isinstance(x, Tensor) or x.shape != b.shape:
            raise TypeError(f"custom_root: solve must return a tensor of shape {list(b.shape)}")
        return x.to(b)


class _Solve(torch.autograd.Function):
    """Multiplies by the inverse of a Jacobian, or of its transpose."""

    @staticmethod
    def forward(ctx: Any, jacobian: _Jacobian, is_transposed: bool, b: Tensor) -> Tensor:
        ctx.jacobian, ctx.is_transposed = jacobian, is_transposed
        return jacobian.solve(b, is_transposed)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[None, None, Tensor]:
        return None, None, _Solve.apply(ctx.jacobian, not ctx.is_transposed, cotangent)


class _LinearProgram(ByAutograd):
    """A function that is linear in its floating-point inputs is its own tangent."""

    def push(
        self, inputs: Sequence[Tensor], mask: Mask, tangents: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        still = [torch.zeros_like(tensor) if is_inexact(tensor) else tensor for tensor in inputs]
        return self.fn(inputs), self.fn(merged(still, mask, tangents))
