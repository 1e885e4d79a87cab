"""`remat_sequential`: a chain of functions, cut into regions."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from ftcheck._transforms.common import check_callable, is_int
from ftcheck._transforms.remat import rematerialize
from ftcheck._util.modules import with_caller
from ftcheck.policies import Policy, Predicate, as_policy, save_nothing

Function = Callable[..., Any]

_PLAIN_FORWARDS = nn.Sequential.forward, nn.Module.forward


class _Segment:
    """A run of functions, as one function with a name for `explain` to show."""

    __name__ = "segment"

    def __init__(self, functions: list[Function]) -> None:
        self.functions = functions

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self.functions[0](*args, **kwargs)
        for fn in self.functions[1:]:
            result = fn(result)
        return result


class InSegments(NamedTuple):
    """How `remat_sequential` calls its functions. Stored models name this class."""

    segments: int | None
    policy: Policy

    def __call__(self, _: object, args: Any, kwargs: Any) -> Any:
        functions, args = list(args[0]), args[1:]
        count = min(self.segments or round(math.sqrt(len(functions))), len(functions))
        # Earlier segments are the longer ones, since fewer inputs are held when their turn comes.
        stops = [(len(functions) * i + count - 1) // count for i in range(count + 1)]
        for i in range(count):
            segment = _Segment(functions[stops[i] : stops[i + 1]])
            args, kwargs = (rematerialize(segment, self.policy, False, args, kwargs),), {}
        return args[0]


def remat_sequential(
    functions: Iterable[Function], segments: int | None = None, *, policy: Predicate = save_nothing
) -> Function:
    """Chain `functions`, with `remat` on each of `segments` runs of them.

    The first function takes the arguments, and each other takes the result of the one before, which may
    be any pytree. An `nn.Sequential` or `nn.ModuleList` gives a module with the same parameters.

    Args:
        functions: An `nn.Sequential`, or any sequence of callables.
        segments: How many regions. The default, the square root of the length, needs the least memory.
        policy: The policy of each region.

    Returns:
        The chain as one function, or as a module.

    >>> remat_sequential([torch.cos, torch.sin, torch.neg], 2)(torch.tensor(0.0))
    tensor(-0.8415)
    """
    checked = as_policy(policy)
    if not isinstance(functions, Iterable):
        raise TypeError(f"remat_sequential: functions must be a sequence, got {type(functions).__name__}")
    chain = list(functions)
    for i, fn in enumerate(chain):
        check_callable(fn, "remat_sequential", f"functions[{i}]")
    if not chain:
        raise ValueError("remat_sequential: functions is empty")
    if segments is not None and not is_int(segments):
        raise TypeError(f"remat_sequential: segments must be an int or None, got {segments!r}")
    if segments is not None and not 1 <= segments <= len(chain):
        raise ValueError(f"remat_sequential: segments must be from 1 to {len(chain)}, got {segments}")
    if isinstance(functions, nn.Module) and type(functions).forward not in _PLAIN_FORWARDS:
        raise ValueError(
            f"remat_sequential: {type(functions).__name__} has a forward of its own, which a chain would skip. "
            "Call remat_sequential(list(self)) inside that forward."
        )
    caller = InSegments(segments, checked)
    if isinstance(functions, nn.Module) and not torch.compiler.is_dynamo_compiling():
        return with_caller(functions, caller)
    return lambda *args, **kwargs: caller(None, (chain, *args), kwargs)
