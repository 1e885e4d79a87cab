"""Run a random op so that it can draw the same numbers again, and leave the user's stream alone."""

import threading
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from ftcheck._torch.ops import (
    Op,
    generator_parameter,
    is_attention_backward,
    overload_with_generator,
    parameter_named,
)
from ftcheck._util.state import default_generator, is_capturing, rewound_to
from ftcheck.errors import RematError

_lock = threading.RLock()
_with_generator = cache(overload_with_generator)
_generator_parameter = cache(generator_parameter)
_parameter_named = cache(parameter_named)


def _call_with(generator: Generator, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    parameter = _generator_parameter(op)
    assert parameter is not None
    if parameter.position < len(args):
        return op(*args[: parameter.position], generator, *args[parameter.position + 1 :], **kwargs)
    return op(*args, **{**kwargs, parameter.name: generator})


class PrivateDraw(NamedTuple):
    """For an op that takes a generator: give it a copy."""

    op: Op
    start: Generator
    end: Generator | None = None  # if the first draw was from the shared generator

    def repeat(self, /, *args: Any, **kwargs: Any) -> Any:
        result = _call_with(private := self.start.clone_state(), self.op, args, kwargs)
        if self.end is not None and not _same_state(private, self.end):
            raise _disturbed(self.op)
        return result


class SharedDraw(NamedTuple):
    """For an op that takes none, such as fused dropout: rewind the default generator for a moment."""

    op: Op
    generator: Generator
    start: Generator
    end: Generator

    def repeat(self, /, *args: Any, **kwargs: Any) -> Any:
        with _lock, rewound_to(self.generator, self.start):
            result = self.op(*args, **kwargs)
            undisturbed = _same_state(self.generator, self.end)
        if not undisturbed:
            raise _disturbed(self.op)
        return result


Draw = PrivateDraw | SharedDraw


def _disturbed(op: Op) -> RematError:
    return RematError(
        f"another thread drew from the default generator while {op} ran, so its random numbers "
        "cannot be drawn again. Give that thread a torch.Generator of its own, or keep the op's "
        f"result with policy=save_ops(torch.ops.{op})."
    )


def _same_state(left: Generator, right: Generator) -> bool:
    states: tuple[Tensor, Tensor] = left.get_state(), right.get_state()
    return torch.equal(*states)


def draws(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Some ops are tagged as random and draw nothing.

    They are `rrelu` outside training, fused attention without dropout, and its backward, which is given a seed.
    """
    dropout = _parameter_named(op, "training" if op.name().startswith("aten::rrelu") else "dropout_p")
    return dropout is None or (bool(dropout.among(args, kwargs)) and not is_attention_backward(op))


def run(op: Op, args: Sequence[Any], kwargs: dict[str, Any], device: torch.device) -> tuple[Any, Draw | None]:
    """The result of a random op, and the means to repeat it if there are any."""
    shared = ((parameter := _generator_parameter(op)) and parameter.among(args, kwargs)) or default_generator(
        device
    )
    if shared is None or is_capturing(device):
        return op(*args, **kwargs), None
    with _lock:
        start, seeded = shared.clone_state(), _with_generator(op)
        if seeded is None:
            return op(*args, **kwargs), SharedDraw(op, shared, start, shared.clone_state())
        if device.type == "cuda":  # writing the state back would make cuDNN's RNNs reseed their dropout
            return op(*args, **kwargs), PrivateDraw(seeded, start, shared.clone_state())
        # Drawing from a copy means that no other thread can get between `start` and the op.
        private = start.clone_state()
        result = _call_with(private, seeded, args, kwargs)
        if _same_state(shared, start):
            shared.set_state(private.get_state())
            return result, PrivateDraw(seeded, start)
    return op(*args, **kwargs), None  # another thread took those numbers meanwhile
