"""Keep Ctrl-C out of the code where it would leave state behind, or where torch cannot survive an exception.

Python can raise `KeyboardInterrupt` between any two instructions, so no `finally` is safe from it, and torch
ends the process on an exception in some of its handlers. Each entry point therefore installs a handler for
the signal that puts it off while such code is on the stack.
"""

import _signal  # type: ignore[import-not-found]  # `signal` takes seven times as long to convert its enums
import _thread
import functools
import inspect
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, TypeVar, cast

from ftcheck._torch.compilers.dynamo import graph_break
from ftcheck._torch.dispatch import aborts_on_errors
from ftcheck._util import ranks
from ftcheck._util.sites import is_library

F = TypeVar("F", bound=Callable[..., Any])

_FINALIZERS = ("__del__", "on_free")  # the second is the tape's
_WEAK_TABLES = ("weakref", "_weakrefset", "torch.utils.weak")
_RETRY_AFTER = 0.005  # seconds


class clean_interrupts:
    """Inside, Ctrl-C waits for a moment when no context is half entered, and torch's tracer is in no op."""

    __slots__ = ("_handler", "_waiting")

    def __enter__(self) -> None:
        self._handler = handler = _signal.getsignal(_signal.SIGINT)
        self._waiting: list[int] = []  # whoever pops a signal from here raises it
        if callable(handler) and type(handler) is not clean_interrupts:
            try:
                _signal.signal(_signal.SIGINT, self)
                return
            except ValueError:  # only the main thread is interrupted
                pass
        self._handler = None

    def __exit__(self, *_: object) -> None:
        if self._handler is not None:
            if _signal.getsignal(_signal.SIGINT) is self:
                _signal.signal(_signal.SIGINT, self._handler)
            if self._waiting:
                self._retry()

    def _retry(self) -> None:
        with suppress(IndexError):
            _thread.interrupt_main(self._waiting.pop())  # type: ignore[arg-type]

    def __call__(self, number: int, frame: FrameType | None) -> None:
        callers = [caller for caller, _ in traceback.walk_stack(frame)] if frame else []
        if any(map(_must_finish, callers)):
            self._waiting[:] = [number]
            threading.Timer(_RETRY_AFTER, self._retry).start()
        else:
            self._handler(number, frame)


def _must_finish(frame: FrameType) -> bool:
    module, name = frame.f_globals.get("__name__") or "", frame.f_code.co_name
    if name in _FINALIZERS or module in _WEAK_TABLES:  # Python would drop the interrupt there
        return True
    if name in ("__enter__", "__exit__"):
        return is_library(module)
    return (module == "contextlib" and name in ("enter_context", "callback")) or aborts_on_errors(module, name)


def entry_point(fn: F) -> F:
    """For a function that users call. Dynamo stays out of it, and an interrupt leaves nothing behind.

    Any ranks that it has worked with learn how it has ended.
    """

    @functools.wraps(fn)
    def entered(*args: Any, **kwargs: Any) -> Any:
        try:
            with clean_interrupts():
                result = fn(*args, **kwargs)
        except BaseException as error:
            if ranks.calls:
                ranks.end_call(inspect.currentframe(), error)
            raise
        if ranks.calls:
            ranks.end_call(inspect.currentframe(), None)
        return result

    ranks.entry_points.add(cast(Any, entered).__code__)
    return graph_break(cast(F, entered))
