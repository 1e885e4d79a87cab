"""When the functions of a `while_loop` or a `cond` are captured, and what happens if they cannot be."""

from collections.abc import Callable
from typing import Any, TypeVar

from ftcheck._guard.failures import Uncapturable, attempt
from ftcheck._jit.step import StepFunction, outer_options, who_must_see_each_op
from ftcheck._transforms.taylor.yielding import leave_taylor_mode

T = TypeVar("T")


def function_for(fn: Callable[..., Any], name: str) -> StepFunction | None:
    """For a predicate that Python cannot branch on. None if the ops of `fn` must be seen even so."""
    leave_taylor_mode()
    function = StepFunction.of(fn, allows_logs=True)
    if outer_options() is None:
        return function or StepFunction.outside_jit(fn)
    if function is None:
        observer = who_must_see_each_op() or "verify=True"
        raise Uncapturable(f"{observer} must see each op of a {name}", "Move one of them out of the jit.")
    return function


def captured(capture: Callable[[], T | None], function: StepFunction, name: str) -> T | None:
    """What `capture` gives. On failure Python must take the branches, which a capture around it cannot."""
    found, failure = attempt(capture, Exception)
    if found is not None:
        return found
    if outer_options() is not None:
        cause = f"a tensor of a {name} is sparse, nested or lazily conjugated, or a subclass"
        raise failure or Uncapturable(cause, "Use a plain one.")
    if failure is not None and function.fallback is not None:
        function.fallback.run(lambda: None, failure, f"a {name} cannot be captured")
    return None
