"""Keep Dynamo out of code that it must not trace."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from ftcheck._torch import private

F = TypeVar("F", bound=Callable[..., Any])

_disable = private("torch:_disable_dynamo")
_set_strategy = private("torch._C:_dynamo.eval_frame.set_code_exec_strategy")
_frame_callback = private("torch._C:_dynamo.eval_frame.get_eval_frame_callback")
_Strategy = private("torch._C:_dynamo.eval_frame._FrameExecStrategy")
_SKIP = private("torch._C:_dynamo.eval_frame._FrameAction.SKIP")

transforms_are_active: Callable[[], bool] = private("torch._C:_are_functorch_transforms_active")

INDUCTOR_MODULES = "torch._inductor"  # also the prefix of the modules that Inductor generates


def _call(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return fn(*args, **kwargs)


# One for all: disabling a function makes a reference cycle, which would hold its closure's tensors.
_call_eagerly = _disable(_call)


def graph_break(fn: F) -> F:
    """`fn` runs eagerly, even when its caller is being compiled."""

    @functools.wraps(fn)
    def eager(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or _frame_callback() is not None:
            return _call_eagerly(fn, args, kwargs)
        return fn(*args, **kwargs)

    return cast(F, eager)


def never_compile(fn: F) -> F:
    """Dynamo skips `fn` and its callees when torch calls it back from inside a compiled function."""
    _set_strategy(fn.__code__, _Strategy(_SKIP, _SKIP))
    return fn
