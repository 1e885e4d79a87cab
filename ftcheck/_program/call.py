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

from ftcheck._program.paths import with_paths
from ftcheck._program.program import Batch, Program, Results, Reverse
from ftcheck._program.stops import active_stops
from ftcheck._torch import functorch
from ftcheck._torch.autograd import (
    forward_grad_enabled,
    graph_is_retained,
    in_dual_level,
    set_forward_grad_enabled,
)
from ftcheck._torch.compilers.dynamo import never_compile
from ftcheck._torch.dispatch import no_torch_function
from ftcheck._torch.functorch import Level, SingleLevelFunction, single_level_functions
from ftcheck._torch.messages import MODIFIED_IN_PLACE
from ftcheck._torch.tensors import version
from ftcheck._util.trees import is_inexact
from ftcheck.errors import RematError


def call(program: Program, inputs: Sequence[Tensor]) -> Results:
    return _call(program, inputs, [each.level for each in active_stops()])


def _call(program: Program, inputs: Sequence[Tensor], stops: Sequence[int]) -> Results:
    """`stops` are the grad levels that stop tangents. A backward pass cannot see their modes."""
    inputs = [functorch.unwrap_dead(each) for each in inputs]
    level = functorch.innermost_level()
    with no_torch_function():
        if level is None or level.kind == "Grad":
            return _reverse(program, inputs, level, stops)
        return (_vmap if level.kind == "Vmap" else _jvp)(program, inputs, level, stops)


def _vmap(program: Program, inputs: list[Tensor], level: Level, stops: Sequence[int]) -> Results:
    pairs = [level.unwrap_batched(each) for each in inputs]
    mask = tuple([dim is not None for _, dim in pairs])
    size, randomness = level.batch()
    with level.lower():
        if not any(mask) and not (program.draws and randomness != "same"):
            return _call(program, inputs, stops)
        below = [each.movedim(dim, 0) if dim else each for each, dim in pairs]
        batched = program.batched(Batch(mask, size, randomness, level.number))
        results = _call(batched, below, stops)
    shared = batched.unbatched_results()
    return [
        each if each is None or i in shared else functorch.wrap_batched(each, 0, level.number)
        for i, each in enumerate(results)
    ]


def _jvp(program: Program, inputs: list[Tensor], level: Level, stops: Sequence[int]) -> Results:
    duals = [forward_ad.unpack_dual(level.lift(each)) for each in inputs]
    mask = tuple([each.tangent is not None for each in duals])
    given = [*(each.primal for each in duals), *(each.tangent for each in compress(duals, mask))]
    if not any(mask):
        return _below(program, given, level, stops)
    results = _below(program.tangent(mask), given, level, stops)
    half = len(results) // 2
    return [
        primal
        if primal is None or tangent is None or not is_inexact(tangent)
        else forward_ad.make_dual(unexpanded(primal), tangent)
        for primal, tangent in zip(results[:half], results[half:], strict=True)
    ]


def unexpanded(primal: Tensor) -> Tensor:
    """A tangent takes its primal's layout, which it cannot if elements overlap."""
    return primal.contiguous() if primal.layout is torch.strided and 0 in primal.stride() else primal


def _below(program: Program, inputs: Sequence[Any], level: Level | None, stops: Sequence[int]) -> Results:
    """Call it under a level of differentiation that has been dealt with."""
    if level is None:
        return program.run(inputs)
    unwrapped = [level.unwrap(each) for each in inputs]
    with level.lower():
        results = _call(program, unwrapped, stops)
    return [None if each is None else functorch.wrap_tracking(each, level.number) for each in results]


def _reverse(program: Program, inputs: list[Tensor], level: Level | None, stops: Sequence[int]) -> Results:
    if level is not None:
        inputs = [level.lift(each) for each in inputs]
    mask, number = tuple([each.requires_grad for each in inputs]), level.number if level else 0
    if number in stops and not torch.is_grad_enabled():
        inputs = [each.detach() for each in inputs]
    if not (any(mask) and torch.is_grad_enabled()):
        return _below(program, inputs, level, stops)
    reverse, outer = Reverse(mask, number, number in stops), [each for each in stops if each < number]
    with single_level_functions():
        results = list(_Node.apply(program, reverse, (level, outer, forward_grad_enabled()), *inputs))
    return with_paths(results, paths) if (paths := program.paths()) else results


class _Node(SingleLevelFunction):  # type: ignore[misc]
    """The autograd node of one call, at one level."""

    @staticmethod
    @never_compile
    def forward(ctx: Any, program: Program, reverse: Reverse, below: Any, *inputs: Tensor) -> Any:
        level, ctx.stops, has_tangents = below
        residuals: list[Tensor] = []
        forward = program.forward(reverse, residuals)
        with torch.enable_grad(), set_forward_grad_enabled(has_tangents):  # for the levels below
            results = _below(forward, inputs, level, ctx.stops)
            aliased, constant = forward.aliased_results(), forward.constant_results()
            # Autograd refuses writes to a view that was made in here. That is right only if it has an alias.
            for i, each in enumerate(results):
                if each is not None:
                    own = each if level else each.detach()
                    results[i] = own.view_as(own) if i in aliased else own
        ctx.program, ctx.reverse, ctx.held = program, reverse, None
        is_separate = level is None and program.has_separate_results()
        ctx.waiting = set(range(len(results))).difference(constant) if is_separate else set()
        ctx.save_for_backward(*inputs, *residuals)
        ctx.set_materialize_grads(False)
        residuals.clear()
        ctx.mark_non_differentiable(*(results[i] for i in constant if results[i] is not None))
        return tuple(results)

    @staticmethod
    @never_compile
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        saved, program, reverse = _saved(ctx), ctx.program, ctx.reverse
        is_bare = in_dual_level() and not functorch.jvp_levels()
        if is_bare and any(x is not None and functorch.has_bare_tangent(x) for x in (*saved, *cotangents)):
            raise RematError(
                "a backward pass under forward_ad has reached a function that was called outside it, and would "
                "lose the tangents there. Call the function inside the dual level, or use ftcheck.jvp."
            )
        used, count = tuple([each is not None for each in cotangents]), len(reverse.mask)
        if not graph_is_retained():
            ctx.waiting -= {i for i, is_used in enumerate(used) if is_used}
            ctx.held = [(each, version(each)) for each in saved[:count]] if ctx.waiting else None
            ctx.program = program if ctx.waiting else None  # its function's closure may lead back to this node
        if not any(used):
            return (None,) * (3 + count)
        given: list[Any] = [*saved[:count], *compress(cotangents, used)]
        transposed = program.transposed(reverse, used, saved[count:])
        is_legacy = any(map(functorch.is_legacy_batched, given[count:]))
        gradients = iter(
            _call_under_legacy_vmap(transposed, given) if is_legacy else _call(transposed, given, ctx.stops)
        )
        return None, None, None, *[next(gradients) if wanted else None for wanted in reverse.mask]


def _saved(ctx: Any) -> list[Tensor]:
    if ctx.program is None:
        raise RematError("backward through a graph a second time: pass retain_graph=True the first time")
    try:
        if ctx.held is None:
            return list(ctx.saved_tensors)
        if all(version(each) == then for each, then in ctx.held):
            return [each for each, _ in ctx.held]
        details = ""
    except RuntimeError as error:
        if MODIFIED_IN_PLACE not in str(error) or isinstance(error, RematError):
            raise
        details = f" torch says: {error}"
    raise RematError(
        "jit: an input of a call, or a result that its backward pass needs, has been modified by an inplace "
        f"operation since. Write `h = h + f(h)` in place of `h += f(h)`, or pass a clone().{details}"
    )


def _call_under_legacy_vmap(program: Program, inputs: list[Tensor]) -> Results:
    """`is_grads_batched` and `vectorize=True` map a backward pass with the vmap from before torch.func."""
    level = next(functorch.legacy_level(each) for each in inputs if functorch.is_legacy_batched(each))
    dims = tuple([0 if functorch.is_legacy_batched(each) else None for each in inputs])
    results: Results = []

    def body(*examples: Tensor) -> list[Tensor]:
        results.extend(call(program, examples))
        return [each for each in results if each is not None]

    given = [
        x if dim is None else functorch.unwrap_legacy(x, level) for x, dim in zip(inputs, dims, strict=True)
    ]
    batches = iter(torch.vmap(body, dims, randomness="same")(*given))
    return [None if each is None else functorch.wrap_legacy(next(batches), level) for each in results]
