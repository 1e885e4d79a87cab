"""Keep Dynamo out of code that it must not trace."""

from collections.abc import Callable
from typing import Any, TypeVar

from ftcheck._torch.lookup import private

F = TypeVar("F", bound=Callable[..., Any])

_disable = private("torch:_disable_dynamo")
_set_strategy = private("torch._C:_dynamo.eval_frame.set_code_exec_strategy")
_Strategy = private("torch._C:_dynamo.eval_frame._FrameExecStrategy")
_SKIP = private("torch._C:_dynamo.eval_frame._FrameAction.SKIP")

INDUCTOR_MODULES = "torch._inductor"  # also the prefix of the modules that Inductor generates


def graph_break(fn: F) -> F:
    """`fn` runs eagerly, even when its caller is being compiled."""
    disabled: F = _disable(fn)
    return disabled


def never_compile(fn: F) -> F:
    """Dynamo skips `fn` and its callees when torch calls it back from inside a compiled function."""
    _set_strategy(fn.__code__, _Strategy(_SKIP, _SKIP))
    return fn
