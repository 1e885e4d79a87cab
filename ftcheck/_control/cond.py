"""`cond`: a branch on data.

Where Python cannot take it, each branch is a program that gives zeros unless some example takes it, and a
select picks between their results. A derivative of such a program is one too, on that derivative of its branch.
"""

import numbers
from collections.abc import Callable, Container, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ftcheck._control import structure
from ftcheck._control.capture import captured, function_for
from ftcheck._control.op import run_as_one_op
from ftcheck._control.predicates import checked_predicate, fed, for_any_example, is_mapped, select
from ftcheck._control.rolled import checks
from ftcheck._control.rolled.roller import example
from ftcheck._guard.failures import Mismatch, Uncapturable, attempt
from ftcheck._guard.signature import is_plain
from ftcheck._jit.step import CapturedStep, StepFunction, code_of, outer_options
from ftcheck._program.call import call
from ftcheck._program.draws import Draws
from ftcheck._program.meta import meta_of, packed
from ftcheck._program.nests import Nested
from ftcheck._program.paths import with_paths
from ftcheck._program.program import Effect, Outcome, Residuals
from ftcheck._program.writes import watch_inputs
from ftcheck._torch.dispatch import Bare, is_tracing, no_torch_function, without_transforms
from ftcheck._torch.functorch import down_to
from ftcheck._transforms.common import check_callable
from ftcheck._util.caches import LRUCache
from ftcheck._util.interrupts import entry_point
from ftcheck._util.trees import Flat

R = TypeVar("R")

_NAMES = "true_fn(...)", "false_fn(...)"
_RULE = "cond: the branches must return the same structure, shapes and dtypes"

_compared = LRUCache[Hashable, bool](1024)  # the pairs of branches that are known to agree, by code and shapes


@entry_point
def cond(pred: Any, true_fn: Callable[..., R], false_fn: Callable[..., R], *operands: Any) -> R:
    """`true_fn(*operands) if pred else false_fn(*operands)`, in a capture and under `vmap` too.

    Only the branch that is taken runs. If the examples of a `vmap` disagree, both run on the whole batch, but
    never on the values of an example that does not take them. So a NaN there reaches no result or gradient.

    Args:
        pred: A bool, or a tensor with one in it.
        true_fn: It may close over tensors, which get gradients.
        false_fn: It must return the same structure, shapes and dtypes as `true_fn`.
        *operands: Any pytrees.

    Returns:
        The result of the branch that is taken.

    Note:
        Outside `jit` and `vmap`, the other branch is captured once, to compare its shapes. A Python number
        agrees with any scalar. A captured call returns new tensors. Under `vmap`, a branch with a custom
        backward gets a copy of each shared weight for each example.

    >>> from ftcheck import grad, vmap
    >>> vmap(grad(lambda x: cond(x > 0, torch.sqrt, torch.neg, x)))(torch.tensor([-1.0, 4.0]))
    tensor([-1.0000,  0.2500])
    """
    check_callable(true_fn, "cond", "true_fn")
    check_callable(false_fn, "cond", "false_fn")
    predicate, fns, flat = (
        checked_predicate(pred, "cond: pred"),
        (true_fn, false_fn),
        Flat(operands, "operands"),
    )
    if isinstance(predicate, Tensor) and (is_mapped(predicate) or outer_options() is not None):
        branches = [_branch(fn, flat) for fn in fns]
        if branches[0] and branches[1]:
            return _both(predicate, branches[0], branches[1])  # type: ignore[no-any-return]
    taken = 0 if predicate else 1  # under vmap, this splits the batch
    result = fns[taken](*operands)
    if isinstance(predicate, Tensor) and not is_tracing():
        _compare_once(fns, taken, result, flat)
    return result


class _Branch(NamedTuple):
    """A captured branch, as the step of a loop with no carry of the user's."""

    step: CapturedStep
    tensors: list[Tensor]  # the operands, and the hidden inputs

    def output(self, name: str) -> Flat:
        """With tensors that have only shapes and dtypes."""
        with down_to(0), Bare():
            metas = (
                meta._replace(device=torch.device("meta")) for meta in self.step.outputs[self.step.carried :]
            )
            return Flat(self.step.captured.output.rebuild(meta.empty() for meta in metas), name)

    def where(self, predicate: Tensor) -> list[Tensor]:
        """Its results, which mean nothing for an example that does not take it. It makes its writes."""
        step, is_taken = self.step, for_any_example(predicate)
        with no_torch_function():
            inputs = fed(predicate, step.to_save(self.tensors), step.captured.has_custom_backward)
            results: list[Any] = call(_When(_WhenCall(step, is_taken, step.new_draws())), inputs)
        watch_inputs(zip(inputs, step.is_saved, strict=True), results)
        for tensor, value in zip(step.operands_among(self.tensors), results[: step.carried], strict=False):
            tensor.copy_(select(predicate, value, tensor))
        return results[step.carried :]


def _as_a_step(fn: Callable[..., Any], _: None, operands: Sequence[Any]) -> Any:
    return fn(*operands)


def _capture(function: StepFunction, operands: Flat) -> _Branch | None:
    if not all(map(is_plain, operands.tensors)):
        return None
    with down_to(0), Bare():
        examples = [example(meta_of(tensor), tensor.requires_grad) for tensor in operands.tensors]
    function = function._replace(fn=partial(_as_a_step, function.fn))
    if (found := function.capture(None, operands.rebuild(examples), 0, len(examples))) is None:
        return None
    step, tensors = found[0], [*operands.tensors, *found[1]]
    checks.writes(step, tensors)
    checks.inner_gradients(step, tensors)
    checks.draws(step, tensors)
    return _Branch(step, tensors) if all(map(is_plain, tensors)) else None


def _branch(fn: Callable[..., Any], operands: Flat) -> _Branch | None:
    function = function_for(fn, "cond")
    return None if function is None else captured(partial(_capture, function, operands), function, "cond")


def _both(predicate: Tensor, *branches: _Branch) -> Any:
    first, second = (branch.output(name) for branch, name in zip(branches, _NAMES, strict=True))
    _check_agree(first, second)
    outputs = [
        Flat(branch.step.captured.output.rebuild(branch.where(holds)), name)
        for branch, holds, name in zip(branches, (predicate, ~predicate), _NAMES, strict=True)
    ]
    pairs = zip(outputs[0].leaves, outputs[1].arrange_like(outputs[0]).leaves, strict=True)
    is_the_same = lambda a, b: not (isinstance(a, Tensor) or isinstance(b, Tensor)) and (a is b or a == b)
    beside = [tensor for branch in branches for tensor in branch.tensors]
    as_a_tensor = lambda a, b: (
        a if isinstance(a, Tensor) or isinstance(b, Tensor) else structure.scalar(a, beside)
    )
    leaves = [a if is_the_same(a, b) else select(predicate, as_a_tensor(a, b), b) for a, b in pairs]
    linked: list[Any] = with_paths(leaves, sorted({*_paths(branches[0], first), *_paths(branches[1], first)}))
    return outputs[0].spec.unflatten(linked)


def _paths(branch: _Branch, like: Flat) -> list[tuple[int, int]]:
    """As `Program.paths`, by the indices of the leaves of a tree like its output."""
    step, own = branch.step, branch.output("")
    numbered = Flat(own.spec.unflatten(range(len(own.leaves))), "").arrange_like(like).leaves
    leaf_of = dict(zip(step.result_indices[step.carried :], map(numbered.index, own.indices), strict=True))
    return [(leaf_of[i], leaf_of[j]) for i, j in step.captured.paths]


def _check_agree(first: Flat, second: Flat) -> None:
    """A number agrees with any scalar. A leaf of another kind must be equal, since no select could pick it."""
    structure.arrange_alike(first, second, _RULE)
    is_scalar = lambda leaf: isinstance(leaf, numbers.Number) or (isinstance(leaf, Tensor) and not leaf.dim())
    for index, (a, b) in enumerate(zip(first.leaves, second.leaves, strict=True)):
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            agree = (a.shape, a.dtype) == (b.shape, b.dtype)
        else:
            agree = (is_scalar(a) and is_scalar(b)) or (type(a) is type(b) and (a is b or a == b))
        if not agree:
            got, other = (repr(x) if isinstance(x, str) else structure.summary(x) for x in (a, b))
            raise Mismatch(f"{_RULE}, but {first.path(index)} is {got} and {second.path(index)} is {other}")


def _compare_once(fns: Sequence[Callable[..., Any]], taken: int, result: Any, operands: Flat) -> None:
    """Capture the other branch to learn its shapes, so that a mistake does not wait for a `jit` or a `vmap`."""
    outputs = {taken: Flat(result, _NAMES[taken])}
    with no_torch_function():
        key = *map(code_of, fns), *map(structure.summary, (*operands.leaves, *outputs[taken].leaves))
    if _compared.get(key) or (function := StepFunction.outside_jit(fns[1 - taken], allows_logs=False)) is None:
        return
    if other := attempt(partial(_capture, function, operands), Exception)[0]:
        outputs[1 - taken] = other.output(_NAMES[1 - taken])
        _check_agree(outputs[0], outputs[1])
    _compared[key] = True


class _WhenCall(NamedTuple):
    """What all derivatives of one call of a branch share."""

    step: CapturedStep
    is_taken: Tensor  # a plain scalar
    draws: Draws


class _When(Nested[_WhenCall]):
    """A branch under the transforms that have been peeled so far."""

    __slots__ = ()

    @property
    def summed_groups(self) -> Container[str]:
        graph = self.source.step.graph
        return graph.groups if self.is_backward else graph.summed_groups

    @property
    def effects(self) -> Effect:
        return Effect.DRAWS if self.source.step.graph.draws else Effect.NONE

    def run(self, inputs: Sequence[Tensor], residuals: Residuals) -> Outcome:
        step, is_taken, draws = self.source
        nest = self.essential_nest(step.depends_on_tracking)
        with without_transforms():
            inputs = [packed(tensor.detach()) for tensor in inputs]
        traced = step.traced(nest, [meta_of(tensor).packed() for tensor in inputs])
        if traced is None:
            raise Uncapturable("a derivative of a branch of cond cannot be captured", "Use torch.where.")
        executable = traced.executable
        promised = iter(executable.op_results)
        metas = [meta and next(promised) for meta in traced.graph.results]

        def run(given: Sequence[Tensor], part: float) -> Outcome:
            if not given[0]:
                return Outcome([meta and meta.empty().zero_() for meta in metas])
            results = iter(executable.aiming_at(part).as_an_op(given[1:]))
            return Outcome([meta and next(results) for meta in metas])

        memory = lambda share: (executable.aiming_at(share.part * share.growth).peak, 0)
        outcome = run_as_one_op(step, draws, nest, run, [is_taken, *inputs], lambda: ([*metas], memory))
        return Outcome(outcome.results, traced.unbatched, traced.constant)
