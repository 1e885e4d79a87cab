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
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from ftcheck._program.meta import meta_of
from ftcheck._program.paths import with_paths
from ftcheck._program.program import (
    NO_RESIDUALS,
    Effect,
    GradLevel,
    Outcome,
    Program,
    Residuals,
    Results,
    VmapLevel,
)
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
from ftcheck._torch.overrides import innermost_function_mode
from ftcheck._torch.tensors import version
from ftcheck._util.trees import is_inexact
from ftcheck.errors import RematError


class _Context(NamedTuple):
    """What passes through all levels of a call unchanged."""

    stops: Sequence[int]  # the grad levels that stop tangents, whose modes a backward pass cannot see
    residuals: Residuals = NO_RESIDUALS


class SwapsInputs(TorchFunctionMode):
    """A mode that must see the inputs of programs too."""

    def swap(self, tensor: Tensor) -> Tensor:
        raise NotImplementedError


def swapped(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """As an autograd node of ftcheck's must take them."""
    return inputs if (mode := innermost_function_mode(SwapsInputs)) is None else list(map(mode.swap, inputs))


def call(program: Program, inputs: Sequence[Tensor]) -> Results:
    inputs = swapped(inputs)
    return _call(program, inputs, _Context([mode.level for mode in active_stops()])).results


def _call(program: Program, inputs: Sequence[Tensor], context: _Context) -> Outcome:
    inputs = [functorch.unwrap_dead(tensor) for tensor in inputs]
    level = functorch.innermost_level()
    with no_torch_function():
        if level is None or level.kind == "Grad":
            return _reverse(program, inputs, level, context)
        return (_vmap if level.kind == "Vmap" else _jvp)(program, inputs, level, context)


def _vmap(program: Program, inputs: list[Tensor], level: Level, context: _Context) -> Outcome:
    pairs = [level.unwrap_batched(tensor) for tensor in inputs]
    mask = tuple([dim is not None for _, dim in pairs])
    size, randomness = level.batch()
    with level.lower():
        if not any(mask) and not (Effect.DRAWS in program.effects and randomness != "same"):
            return _call(program, inputs, context)
        below = [tensor.movedim(dim, 0) if dim else tensor for tensor, dim in pairs]
        outcome = _call(program.batched(VmapLevel(mask, size, randomness, level.number)), below, context)
    *inner, unbatched = outcome.unbatched or [()]
    results = [
        result if result is None or i in unbatched else functorch.wrap_batched(result, 0, level.number)
        for i, result in enumerate(outcome.results)
    ]
    return outcome._replace(results=results, unbatched=inner)


def _jvp(program: Program, inputs: list[Tensor], level: Level, context: _Context) -> Outcome:
    duals = [forward_ad.unpack_dual(level.lift(tensor)) for tensor in inputs]
    mask = tuple([dual.tangent is not None for dual in duals])
    given = [*(dual.primal for dual in duals), *(dual.tangent for dual in compress(duals, mask))]
    if not any(mask):
        return _below(program, given, level, context)
    outcome = _below(program.tangent(mask), given, level, context)
    half = len(outcome.results) // 2
    results = [
        primal
        if primal is None or tangent is None or not is_inexact(tangent)
        else forward_ad.make_dual(unexpanded(primal), tangent)
        for primal, tangent in zip(outcome.results[:half], outcome.results[half:], strict=True)
    ]
    return outcome._replace(results=results)


def unexpanded(primal: Tensor) -> Tensor:
    """A tangent takes its primal's layout, which it cannot if elements overlap."""
    return primal.contiguous() if primal.layout is torch.strided and 0 in primal.stride() else primal


def _below(program: Program, inputs: Sequence[Any], level: Level | None, context: _Context) -> Outcome:
    """Call it under a level of differentiation that has been dealt with."""
    if level is None:
        return program.run(inputs, context.residuals)
    unwrapped = [level.unwrap(tensor) for tensor in inputs]
    with level.lower():
        results, *rest = _call(program, unwrapped, context)
    wrapped = [None if result is None else functorch.wrap_tracking(result, level.number) for result in results]
    return Outcome(wrapped, *rest)  # type: ignore[arg-type]


def _reverse(program: Program, inputs: list[Tensor], level: Level | None, context: _Context) -> Outcome:
    if level is not None:
        inputs = [level.lift(tensor) for tensor in inputs]
    mask, number = tuple([tensor.requires_grad for tensor in inputs]), level.number if level else 0
    if number in context.stops and not torch.is_grad_enabled():
        inputs = [tensor.detach() for tensor in inputs]
    if not (any(mask) and torch.is_grad_enabled()):
        return _below(program, inputs, level, context)
    reverse = GradLevel(mask, number, number in context.stops)
    outer = _Context([stop for stop in context.stops if stop < number], context.residuals)
    with single_level_functions():
        *results, rest = _ProgramNode.apply(program, reverse, (level, outer, forward_grad_enabled()), *inputs)
    return Outcome(with_paths(results, paths) if (paths := program.paths()) else results, *rest)


class _ProgramNode(SingleLevelFunction):  # type: ignore[misc]
    """The autograd node of one call, at one level. Its last output is the rest of the `Outcome`."""

    @staticmethod
    @never_compile
    def forward(ctx: Any, program: Program, reverse: GradLevel, below: Any, *inputs: Tensor) -> Any:
        level, context, has_tangents = below
        with torch.enable_grad(), set_forward_grad_enabled(has_tangents):  # for the levels below
            outcome = _below(program.forward(reverse), inputs, level, context)
            results, aliased = list(outcome.results), program.aliased_results()
            # Autograd refuses writes to a view that was made in here. That is right only if it has an alias.
            for i, result in enumerate(results):
                if result is not None:
                    own = result if level else result.detach()
                    results[i] = own.view_as(own) if i in aliased else own
        first = outcome if program.keeps_residuals else Outcome([])
        constant = {*program.constant_results(reverse.mask), *first.constant}
        ctx.program, ctx.reverse, ctx.stops, ctx.held = program, reverse, context.stops, None
        is_separate = level is None and program.has_separate_results()
        ctx.waiting = set(range(len(results))) - constant if is_separate else set()
        ctx.purpose = first.residuals.purpose
        wanted = enumerate(results) if program.needs_every_cotangent else ()
        ctx.metas = {i: meta_of(x).packed() for i, x in wanted if x is not None and i not in constant}
        ctx.save_for_backward(*(inputs if program.saves_inputs else ()), *first.residuals.tensors)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(results[i] for i in constant if results[i] is not None))
        return *results, outcome[1:]

    @staticmethod
    @never_compile
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        saved, program, reverse, cotangents = _saved(ctx), ctx.program, ctx.reverse, cotangents[:-1]
        is_bare = in_dual_level() and not functorch.jvp_levels()
        if is_bare and any(x is not None and functorch.has_bare_tangent(x) for x in (*saved, *cotangents)):
            raise RematError(
                "a backward pass under forward_ad has reached a function that was called outside it, and would "
                "lose the tangents there. Call the function inside the dual level, or use ftcheck.jvp."
            )
        if ctx.metas:
            zeros = lambda i: ctx.metas[i].empty().zero_() if i in ctx.metas else None
            cotangents = tuple(zeros(i) if given is None else given for i, given in enumerate(cotangents))
        used = tuple([cotangent is not None for cotangent in cotangents])
        count = len(reverse.mask) if program.saves_inputs else 0
        if not graph_is_retained():
            ctx.waiting -= {i for i, is_used in enumerate(used) if is_used}
            ctx.held = [(tensor, version(tensor)) for tensor in saved[:count]] if ctx.waiting else None
            ctx.program = program if ctx.waiting else None  # its function's closure may lead back to this node
        if not any(used):
            return (None,) * (3 + len(reverse.mask))
        given: list[Any] = [*saved[:count], *compress(cotangents, used)]
        transposed = program.transposed(reverse, used)
        context = _Context(ctx.stops, Residuals(saved[count:], ctx.purpose))
        run = _call_under_legacy_vmap if any(map(functorch.is_legacy_batched, given[count:])) else _call
        gradients = iter(run(transposed, given, context).results)
        return None, None, None, *[next(gradients) if wanted else None for wanted in reverse.mask]


def _saved(ctx: Any) -> list[Tensor]:
    if ctx.program is None:
        raise RematError("backward through a graph a second time: pass retain_graph=True the first time")
    try:
        if ctx.held is None:
            return list(ctx.saved_tensors)
        if all(version(tensor) == then for tensor, then in ctx.held):
            return [tensor for tensor, _ in ctx.held]
        details = ""
    except RuntimeError as error:
        if MODIFIED_IN_PLACE not in str(error) or isinstance(error, RematError):
            raise
        details = f" torch says: {error}"
    raise RematError(
        "jit: an input of a call, or a result that its backward pass needs, has been modified by an inplace "
        f"operation since. Write `h = h + f(h)` in place of `h += f(h)`, or pass a clone().{details}"
    )


def _call_under_legacy_vmap(program: Program, inputs: Sequence[Tensor], context: _Context) -> Outcome:
    """`is_grads_batched` and `vectorize=True` map a backward pass with the vmap from before torch.func."""
    level = next(functorch.legacy_level(tensor) for tensor in inputs if functorch.is_legacy_batched(tensor))
    dims = tuple([0 if functorch.is_legacy_batched(tensor) else None for tensor in inputs])
    results: Results = []

    def body(*examples: Tensor) -> list[Tensor]:
        results.extend(_call(program, examples, context).results)
        return [result for result in results if result is not None]

    given = [
        x if dim is None else functorch.unwrap_legacy(x, level) for x, dim in zip(inputs, dims, strict=True)
    ]
    batches = iter(torch.vmap(body, dims, randomness="same")(*given))
    return Outcome(
        [None if result is None else functorch.wrap_legacy(next(batches), level) for result in results]
    )
