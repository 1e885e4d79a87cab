"""Call a program: peel the innermost transform, and call a derived program on the level below.

| level                   | rule                                                                        |
|-------------------------|-----------------------------------------------------------------------------|
| vmap                    | Unwrap, call `batched`, wrap.                                               |
| jvp                     | Split off the tangents, call `tangent`, make duals.                         |
| grad, or plain autograd | One autograd node that saves the inputs. Its backward calls `transposed`.   |
| none                    | `run`.                                                                      |

They are written by hand because `autograd.Function` repeats the primal under jvp, and gives zero under two.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ftcheck._program.program import Batch, Program, Results, Reverse
from ftcheck._torch import functorch
from ftcheck._torch.autograd import graph_is_retained, in_dual_level, set_forward_grad_enabled
from ftcheck._torch.compiler import never_compile
from ftcheck._torch.dispatch import no_torch_function
from ftcheck._torch.functorch import Level, SingleLevelFunction, single_level_functions
from ftcheck.errors import RematError


def call(program: Program, inputs: Sequence[Tensor]) -> Results:
    inputs = [functorch.unwrap_dead(each) for each in inputs]
    level = functorch.innermost_level()
    with no_torch_function():
        if level is None or level.kind == "Grad":
            return _reverse(program, inputs, level)
        return _vmap(program, inputs, level) if level.kind == "Vmap" else _jvp(program, inputs, level)


def _vmap(program: Program, inputs: list[Tensor], level: Level) -> Results:
    pairs = [level.unwrap_batched(each) for each in inputs]
    mask = tuple([dim is not None for _, dim in pairs])
    size, randomness = level.batch()
    with level.lower():
        if not any(mask) and not (program.draws and randomness != "same"):
            return call(program, inputs)
        below = [each.movedim(dim, 0) if dim else each for each, dim in pairs]
        results = call(batched := program.batched(Batch(mask, size, randomness, level.number)), below)
    shared = batched.unbatched_results()
    return [
        each if each is None or i in shared else functorch.wrap_batched(each, 0, level.number)
        for i, each in enumerate(results)
    ]


def _jvp(program: Program, inputs: list[Tensor], level: Level) -> Results:
    duals = [forward_ad.unpack_dual(level.lift(each)) for each in inputs]
    mask = tuple([each.tangent is not None for each in duals])
    given = [*(each.primal for each in duals), *(each.tangent for each in compress(duals, mask))]
    if not any(mask):
        return _below(program, given, level)
    results = _below(program.tangent(mask), given, level)
    half = len(results) // 2
    return [
        primal if primal is None or tangent is None else forward_ad.make_dual(_unexpanded(primal), tangent)
        for primal, tangent in zip(results[:half], results[half:], strict=True)
    ]


def _unexpanded(primal: Tensor) -> Tensor:
    """A tangent takes its primal's layout, which it cannot if elements overlap."""
    return primal.contiguous() if 0 in primal.stride() else primal


def _below(program: Program, inputs: Sequence[Any], level: Level | None) -> Results:
    """Call it under a level of differentiation that has been dealt with."""
    if level is None:
        return program.run(inputs)
    unwrapped = [level.unwrap(each) for each in inputs]
    with level.lower():
        results = call(program, unwrapped)
    return [None if each is None else functorch.wrap_tracking(each, level.number) for each in results]


def _reverse(program: Program, inputs: list[Tensor], level: Level | None) -> Results:
    if level is not None:
        inputs = [level.lift(each) for each in inputs]
    mask = tuple([each.requires_grad for each in inputs])
    if not (any(mask) and torch.is_grad_enabled()):
        return _below(program, inputs, level)
    with single_level_functions():
        return list(_Node.apply(program, Reverse(mask, level.number if level else 0), level, *inputs))


class _Node(SingleLevelFunction):  # type: ignore[misc]
    """The autograd node of one call, at one level."""

    @staticmethod
    @never_compile
    def forward(ctx: Any, program: Program, reverse: Reverse, level: Level | None, *inputs: Tensor) -> Any:
        residuals: list[Tensor] = []
        forward = program.forward(reverse, residuals)
        with torch.enable_grad(), set_forward_grad_enabled(True):  # for the levels below
            results = _below(forward, inputs, level)
            aliased, constant = forward.aliased_results(), forward.constant_results()
            # Autograd refuses writes to a view that was made in here. That is right only if it has an alias.
            for i, each in enumerate(results):
                if each is not None:
                    own = each if level else each.detach()
                    results[i] = own.view_as(own) if i in aliased else own
        ctx.program, ctx.reverse = program, reverse
        ctx.save_for_backward(*inputs, *residuals)
        ctx.set_materialize_grads(False)
        residuals.clear()
        ctx.mark_non_differentiable(*(results[i] for i in constant if results[i] is not None))
        return tuple(results)

    @staticmethod
    @never_compile
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        saved, program, reverse = list(ctx.saved_tensors), ctx.program, ctx.reverse
        if program is None:
            raise RematError("backward through a graph a second time: pass retain_graph=True the first time")
        if in_dual_level() and not functorch.jvp_levels():
            raise RematError(
                "a backward pass under forward_ad has reached a function that was called outside it, and would "
                "lose the tangents there. Call the function inside the dual level, or use ftcheck.jvp."
            )
        if not graph_is_retained():
            ctx.program = None  # its function's closure may lead back to this node
        used, count = tuple([each is not None for each in cotangents]), len(reverse.mask)
        if not any(used):
            return (None,) * (3 + count)
        given: list[Any] = [*saved[:count], *compress(cotangents, used)]
        gradients = iter(call(program.transposed(reverse, used, saved[count:]), given))
        return None, None, None, *[next(gradients) if wanted else None for wanted in reverse.mask]
