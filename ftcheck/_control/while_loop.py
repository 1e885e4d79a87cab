"""`while_loop`: a scan that ends on its data. Its first carry is the predicate."""

import numbers
import operator
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from ftcheck._control import structure
from ftcheck._control.capture import captured, function_for
from ftcheck._control.checkpoints import MOST_SWEEPS, usual_count, with_room_for
from ftcheck._control.predicates import checked_predicate, fed, is_mapped, select
from ftcheck._control.progress import Progress
from ftcheck._control.rolled.roller import Rollable, Roller, run_rolled
from ftcheck._control.span import Limit, Span
from ftcheck._control.unrolled import in_regions
from ftcheck._guard.failures import Mismatch
from ftcheck._jit.step import CapturedStep, StepFunction, outer_options
from ftcheck._plan.binomial import longest
from ftcheck._torch.autograd import next_sequence_number
from ftcheck._transforms.common import check_callable, check_count
from ftcheck._transforms.derived import Function
from ftcheck._transforms.rounding import widen_sums
from ftcheck._util.interrupts import entry_point
from ftcheck._util.sites import user_site
from ftcheck._util.trees import Flat, is_inexact

Carry = TypeVar("Carry")

_GUESS = 1024  # steps, for which the checkpoints are counted
_LONGEST = 2**17  # steps that one nest of regions takes. A longer loop holds a carry more for each such nest
_NO_XS = Flat(None, "xs")


@entry_point
def while_loop(
    cond_fn: Callable[[Carry], Any],
    body_fn: Callable[[Carry], Carry],
    init: Carry,
    *,
    max_steps: int | None = None,
    checkpoints: int | None = None,
) -> Carry:
    """Loop `carry = body_fn(carry)` for as long as `cond_fn(carry)` holds, with derivatives of any order.

    The two functions are captured once if the loop is inside `jit`, if `body_fn` is jitted, or if a `vmap` maps
    the predicate. A batch then runs as long as its slowest example. Otherwise they are called at each step.

    Args:
        cond_fn: Gives a bool, or a tensor with one in it.
        body_fn: Its carry must keep its structure, shapes and dtypes.
        init: The first carry. A Python number in it becomes a scalar tensor.
        max_steps: If the loop would take more steps than this, it raises `RematError`.
        checkpoints: The most carries to hold for the backward pass. The default is as many as fit in 52 MiB,
            from 15 to 61.

    Returns:
        The first carry for which `cond_fn` does not hold.

    Note:
        A number in the carry is float64 if a tensor there is, and takes any dtype that the body gives it. An
        error numbers the examples within their chunk, and may also name one that was given another's values.
        In a capture, a loop whose result is not used does not run, and so does not raise.

    >>> from ftcheck import grad
    >>> grad(lambda x: while_loop(lambda x: x > 1, lambda x: x / 2, x))(torch.tensor(7.0))
    tensor(0.1250)
    """
    check_callable(cond_fn, "while_loop", "cond_fn")
    check_callable(body_fn, "while_loop", "body_fn")
    check_count(max_steps, "while_loop: max_steps", 0)
    check_count(checkpoints, "while_loop: checkpoints", 1)
    loop = _While(cond_fn, body_fn, init, Limit(max_steps, user_site()), checkpoints)
    return loop.run(StepFunction.of(body_fn, allows_logs=True))  # type: ignore[no-any-return]


def on_plain_tensors(cond_fn: Callable[[Any], Any], body_fn: Callable[[Any], Any], init: Any) -> Any:
    """`while_loop`, for a program's `run`, which is below whatever transforms and modes are active."""
    function = outer_options() and StepFunction.in_a_capture(body_fn, allows_logs=False)
    return _While(cond_fn, body_fn, init, Limit(None, user_site()), 1).run(function)


class _WhileStep(CapturedStep):
    """Under a vmap that maps the predicate, the examples that have stopped keep their carries."""

    has_a_predicate = True

    def around(self, fn: Function) -> Function:
        step = super().around(fn)

        def where_it_holds(operands: Sequence[Tensor]) -> Any:
            if not is_mapped(goes_on := operands[0]):
                return step(operands)
            pairs = enumerate(
                zip(step(fed(goes_on, operands, self.captured.has_custom_backward)), operands, strict=False)
            )
            return [old if self.handed_on.get(i) == i else select(goes_on, new, old) for i, (new, old) in pairs]

        return where_it_holds

    @cached_property
    def reaches(self) -> list[set[int]]:
        """A carry may also come out as it went in."""
        return [
            reached | ({i} if self.operands[i].is_inexact else set())
            for i, reached in enumerate(super().reaches)
        ]


class _While:
    """The loop's state. No stack frame holds a carry, so only the checkpoints do."""

    def __init__(
        self,
        cond_fn: Callable[..., Any],
        body_fn: Callable[..., Any],
        init: Any,
        limit: Limit,
        checkpoints: int | None,
    ) -> None:
        self._cond_fn, self._body_fn, self._limit, self._checkpoints = cond_fn, body_fn, limit, checkpoints
        flat = Flat(init, "carry")
        self._numbers = tuple(i for i, leaf in enumerate(flat.leaves) if isinstance(leaf, numbers.Number))
        leaves = (
            structure.scalar(x, flat.tensors) if i in self._numbers else x for i, x in enumerate(flat.leaves)
        )
        self._carry, self._taken = flat.spec.unflatten(leaves), 0
        self._goes_on = _predicate(cond_fn, self._carry)

    def run(self, function: StepFunction | None) -> Any:
        if function is not None and self._roll(function):
            return self._carry
        if outer_options() is not None:
            function_for(self._body_fn, "while_loop")  # this says what is in the way
        start = next_sequence_number()
        self._unroll(lambda: not is_mapped(self._goes_on) and bool(self._goes_on))
        if is_mapped(self._goes_on) and not self._roll(function_for(self._body_fn, "while_loop")):
            self._unroll(lambda: bool(self._goes_on))  # which splits the batch
        widen_sums(self._carry, start, self._taken)
        return self._carry

    def _span(self) -> Span:
        length = min(_GUESS, max(self._limit.steps or _GUESS, 1))
        span = Span(0, length, self._checkpoints or usual_count(length), False, Progress(length, False))
        return span if self._checkpoints else with_room_for(Flat(self._carry, "carry"), span)

    def _unroll(self, goes_on: Callable[[], bool]) -> None:
        """As a scan that is far too long, whose binomial schedule begins with that of each shorter one."""
        while goes_on():
            if not torch.is_grad_enabled():
                self._advance()
                continue
            span = self._span()
            lengths = (longest(span.checkpoints, sweeps) for sweeps in range(1, MOST_SWEEPS // 4))
            length = max((length for length in lengths if length <= _LONGEST), default=span.checkpoints)
            in_regions(span._replace(length=length), self._advance, goes_on)

    def _advance(self) -> None:
        self._limit.check(self._taken)
        (self._goes_on, self._carry), _ = _step(
            self._cond_fn, self._body_fn, self._numbers, (None, self._carry)
        )
        self._taken += 1

    def _roll(self, function: StepFunction | None) -> bool:
        """Take all the steps that are left, if they can be captured."""
        if function is None:
            return False
        function = function._replace(
            fn=partial(_step, self._cond_fn, function.fn, self._numbers), kind=_WhileStep
        )
        if (rollable := captured(partial(self._capture, function), function, "while_loop")) is None:
            return False
        limit = self._limit._replace(taken=self._taken)
        (_, self._carry), _ = run_rolled(rollable, self._span()._replace(limit=limit))
        return True

    def _capture(self, function: StepFunction) -> Rollable | None:
        roller = Roller(function.fn, function)
        for _ in self._numbers:  # each may take its dtype from another
            carry = Flat((self._goes_on, self._carry), "carry")
            if (found := roller.find_steady(carry, _NO_XS)) is None:
                return None
            kinds = zip(carry.tensors, found[0].outputs, strict=False)
            cast = [tensor.to(meta.device, meta.dtype) for tensor, meta in kinds]
            if all(map(operator.is_, cast, carry.tensors)):
                break
            self._goes_on, self._carry = carry.rebuild(cast)
        return roller.capture(Flat((self._goes_on, self._carry), "carry"), _NO_XS)


def _predicate(cond_fn: Callable[..., Any], carry: Any) -> Tensor:
    return torch.as_tensor(checked_predicate(cond_fn(carry), "while_loop: the result of cond_fn"))


def _step(
    cond_fn: Callable[..., Any],
    body_fn: Callable[..., Any],
    were_numbers: Collection[int],
    carry: Any,
    _: None = None,
) -> tuple[Any, None]:
    """As a scan's, with the predicate in its carry. A leaf that began as a number may change its dtype."""
    before = Flat(carry[1], "carry")
    after = Flat(body_fn(before.rebuild(before.tensors)), "new_carry")
    rule = f"while_loop: {structure.KEEP_THE_CARRY}"
    structure.arrange_alike(before, after, rule)
    for i, (old, new) in enumerate(zip(before.leaves, after.leaves, strict=True)):
        if isinstance(new, int | float | complex) and isinstance(old, Tensor):
            after.leaves[i] = torch.tensor(new, dtype=torch.result_type(old, new), device=old.device)
        if i in were_numbers and isinstance(new, Tensor) and not new.dim():
            if not is_inexact(old) and new.dtype is torch.float32 and structure.is_double(before.tensors):
                raise Mismatch(
                    f"{rule}, but {before.path(i)} is an int and would become float32. Write a float."
                )
            before.leaves[i] = new  # so that any dtype passes
    structure.check_alike(before, after, rule)
    new = before.spec.unflatten(after.leaves)
    return (_predicate(cond_fn, new), new), None
