"""Plain autograd is one level that may take any number of derivatives, and a rule is applied for one.

So if a backward pass is recorded, the rule is applied again there, to tensors that autograd follows.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, NoReturn

import torch
from torch import Tensor

from ftcheck._program.program import merged
from ftcheck._torch import functorch
from ftcheck._torch.autograd import graph_task_id, next_sequence_number
from ftcheck._torch.dispatch import is_tracing
from ftcheck._torch.nodes import all_nodes, leaf_of, sequence_number
from ftcheck._transforms.grad import vjp
from ftcheck._util.state import Precision
from ftcheck._util.trees import is_inexact
from ftcheck.errors import RematError

Again = Callable[[Sequence[Tensor]], list[Tensor]]


def refuse_more_orders(name: str) -> NoReturn:
    raise RematError(
        f"{name} cannot give this many derivatives to torch.autograd with create_graph=True. Take all but the "
        "outermost with ftcheck.grad or ftcheck.vjp."
    )


def _is_alike(a: Tensor, b: Tensor) -> bool:
    return is_tracing() or bool(
        (a - b).norm() <= torch.finfo(a.dtype).eps ** 0.5 * b.norm() or not b.isfinite().all()
    )


def _sources(tensors: Sequence[Tensor], start: int) -> set[Any]:
    """The autograd nodes from before `start` that they were computed from."""
    is_a_source = lambda node: leaf_of(node) is not None or sequence_number(node) < start
    return set(filter(is_a_source, all_nodes(tensors, lambda node: not is_a_source(node))))


def _refuse_changed(name: str) -> NoReturn:
    raise RematError(
        f"with create_graph=True, {name} runs again in the backward pass, and there it found other state or "
        "other random numbers. Pass those as arguments, or take this derivative with ftcheck.grad."
    )


class _Again(torch.autograd.Function):
    """The identity on some results. If its backward is recorded, it replaces the gradients of their inputs."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: "_RuleCall", *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.clone() for tensor in tensors[: call.count])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> tuple[Tensor, ...]:
        return tuple(tangent.clone() for tangent in tangents[: ctx.call.count])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        call: _RuleCall = ctx.call
        if not (torch.is_grad_enabled() and any(ctx.needs_input_grad[call.count + 1 :])):
            return None, *cotangents, *[None] * (len(ctx.needs_input_grad) - call.count - 1)
        call.replaced_in = graph_task_id()
        return None, *cotangents, *call.gradients(ctx.saved_tensors, cotangents)


class _RuleCall:
    """One application of a rule."""

    def __init__(self, again: Again, count: int, name: str, start: int | None) -> None:
        self.again, self.count, self.name, self.start = again, count, name, start or 0
        self.expected: dict[int, Tensor] = {}
        self.precision = Precision.now()
        self.replaced_in = -1  # a backward pass
        # What the rule closes over may go with the levels that are active now.
        self.can_repeat = start is not None and not functorch.current_level()

    def gradients(self, saved: Sequence[Tensor], cotangents: Sequence[Tensor]) -> list[Any]:
        if not self.can_repeat:
            refuse_more_orders(self.name)
        before, inputs = saved[: self.count], saved[self.count :]
        mask = tuple(tensor.requires_grad for tensor in inputs)
        fn = lambda *chosen: list(filter(is_inexact, self.again(merged(inputs, mask, chosen))))
        start = next_sequence_number()
        with self.precision.restored():
            results, pullback = vjp(fn, *compress(inputs, mask))
        is_same = _sources(before, self.start) <= _sources(results, start) and all(
            map(_is_alike, before, results)
        )
        if not is_same:
            _refuse_changed(self.name)
        gradients = merged([None] * len(inputs), mask, pullback(list(cotangents)))
        self.expected = {i: gradient.detach() for i, gradient in enumerate(gradients) if gradient is not None}
        return gradients

    def replace(self, position: int, gradients: Sequence[Tensor | None], _: object) -> Any:
        """A hook on the first application's gradient for one input, which the second must have matched."""
        if self.replaced_in != graph_task_id():
            return gradients
        first, second = gradients[0], self.expected.pop(position, None)
        if first is not None and second is not None and not _is_alike(first, second):
            _refuse_changed(self.name)
        return (None,)


def at_every_plain_order(
    results: list[Tensor],
    inputs: Sequence[Tensor],
    changes: Sequence[Tensor | None],
    again: Again,
    name: str,
    start: int | None,
) -> list[Tensor]:
    """`results` depend on `inputs` through `changes`. `again` computes them from other inputs.

    `start` is the sequence number before the rule ran, or None if a second derivative would not be exact.
    """
    inexact = tuple(map(is_inexact, results))
    call = _RuleCall(again, sum(inexact), name, start)
    for position, change in enumerate(changes):
        if change is not None and (node := functorch.data_of(change).grad_fn) is not None:
            node.register_hook(partial(call.replace, position))
    return (
        merged(results, inexact, _Again.apply(call, *compress(results, inexact), *inputs))
        if any(inexact)
        else results
    )


class _SecondIfRecorded(torch.autograd.Function):
    """Of two equal tensors, the second gets the cotangent if the backward pass is recorded."""

    generate_vmap_rule = True

    @staticmethod
    def forward(first: Tensor, second: Tensor) -> Tensor:
        return first.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None: ...

    @staticmethod
    def jvp(ctx: Any, first: Tensor, second: Tensor) -> Tensor:
        return second.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, Tensor | None]:
        return (None, cotangent) if torch.is_grad_enabled() else (cotangent, None)


def second_if_recorded(value: Tensor, refine: Callable[[Tensor], Tensor], name: str) -> Tensor:
    """`value` is right for one plain derivative, and `refine(value)` for two. A third is refused."""

    def guard(gradient: Tensor | None) -> None:
        if gradient is not None and gradient.grad_fn is not None:
            gradient.grad_fn.register_prehook(
                lambda _: refuse_more_orders(name) if torch.is_grad_enabled() else None
            )

    functorch.data_of(entrance := value.clone()).register_hook(guard)
    result: Tensor = _SecondIfRecorded.apply(value, refine(entrance))
    return result
