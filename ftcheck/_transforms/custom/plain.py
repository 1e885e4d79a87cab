"""Plain autograd is one level that may take any number of derivatives, and a rule is applied for one.

So if a backward pass is recorded, the rule is applied again there, to tensors that autograd follows.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NoReturn

import torch
from torch import Tensor

from ftcheck._program.program import merged
from ftcheck._torch import functorch
from ftcheck._torch.autograd import graph_task_id
from ftcheck._torch.dispatch import is_tracing
from ftcheck._transforms.grad import vjp
from ftcheck._util.trees import is_inexact
from ftcheck.errors import RematError

Again = Callable[[Sequence[Tensor]], list[Tensor]]


def refuse_more_orders(name: str) -> NoReturn:
    raise RematError(
        f"{name} cannot give this many derivatives to torch.autograd with create_graph=True. Take all but the "
        "outermost with ftcheck.grad or ftcheck.vjp."
    )


class _Again(torch.autograd.Function):
    """The identity on some results. If its backward is recorded, it replaces the gradients of their inputs."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: "_Call", *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(each.clone() for each in tensors[: call.count])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> tuple[Tensor, ...]:
        return tuple(each.clone() for each in tangents[: ctx.call.count])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        if not (torch.is_grad_enabled() and any(ctx.needs_input_grad[call.count + 1 :])):
            return None, *cotangents, *[None] * (len(ctx.needs_input_grad) - call.count - 1)
        call.replaced_in = graph_task_id()
        return None, *cotangents, *call.gradients(ctx.saved_tensors, cotangents)


class _Call:
    """One application of a rule. It holds no tensor."""

    def __init__(self, again: Again, count: int, name: str, can_repeat: bool) -> None:
        self.again, self.count, self.name = again, count, name
        self.replaced_in = -1  # a backward pass
        # What the rule closes over may go with the levels that are active now.
        self.can_repeat = can_repeat and not functorch.current_level()

    def gradients(self, saved: Sequence[Tensor], cotangents: Sequence[Tensor]) -> list[Any]:
        if not self.can_repeat:
            refuse_more_orders(self.name)
        before, inputs = saved[: self.count], saved[self.count :]
        mask = tuple(each.requires_grad for each in inputs)
        fn = lambda *chosen: list(filter(is_inexact, self.again(merged(inputs, mask, chosen))))
        results, pullback = vjp(fn, *compress(inputs, mask))
        is_alike = lambda a, b: torch.allclose(a, b, 64 * torch.finfo(a.dtype).eps, equal_nan=True)
        if not (is_tracing() or all(map(is_alike, before, results))):
            raise RematError(
                f"{self.name} gave another result in the backward pass. Pass its state as arguments."
            )
        return merged([None] * len(inputs), mask, pullback(list(cotangents)))


def at_every_plain_order(
    results: list[Tensor],
    inputs: Sequence[Tensor],
    changes: Sequence[Tensor | None],
    again: Again,
    name: str,
    can_repeat: bool,
) -> list[Tensor]:
    """`results` depend on `inputs` through `changes`. `again` computes them from other inputs."""
    inexact = tuple(map(is_inexact, results))
    call = _Call(again, sum(inexact), name, can_repeat)
    for change in (functorch.data_of(each) for each in changes if each is not None):
        if change.grad_fn is not None:
            change.grad_fn.register_hook(
                lambda gradients, _: (None,) if call.replaced_in == graph_task_id() else gradients
            )
    return (
        merged(results, inexact, _Again.apply(call, *compress(results, inexact), *inputs))
        if any(inexact)
        else results
    )


class _Switch(torch.autograd.Function):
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
    result: Tensor = _Switch.apply(value, refine(entrance))
    return result
