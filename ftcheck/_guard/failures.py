"""The two ways in which a capture fails, and the warning when the function then runs as it is."""

import inspect
import traceback
import warnings
from collections.abc import Callable
from typing import TypeVar

from ftcheck._guard.code.frames import traced_by
from ftcheck._torch.dispatch import no_torch_function
from ftcheck._util.sites import is_library, user_site
from ftcheck.errors import RematError

T = TypeVar("T")


class Uncapturable(RematError):
    """No graph can do what the function does. Under a transform it runs as it is. Elsewhere this is raised."""

    def __init__(self, cause: str, advice: str) -> None:
        super().__init__(f"jit: {cause}. {advice}")
        self.cause, self.advice = cause, advice

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.cause, self.advice)


class RunAsIs(BaseException):
    """The function must run as it is, anywhere. It is no `Exception`, so that the function cannot catch it."""

    def __init__(self, cause: str, advice: str, *, may_pass: bool = False, quiet: bool = False) -> None:
        self.cause, self.advice = cause, advice
        self.may_pass = may_pass  # the next call deserves another try
        self.quiet = quiet  # and no warning is due unless that one fails too
        self.confirm: Callable[[], None] = lambda: None  # to call once the function has run without an error

    @classmethod
    def because_of(cls, error: BaseException, confirm: Callable[[], None] = lambda: None) -> "RunAsIs":
        if isinstance(error, Uncapturable | RunAsIs):
            failure = cls(error.cause, error.advice)
        else:
            failure = cls(f"its capture at {user_site()} raised {type(error).__name__}", str(error))
        failure.confirm = confirm
        return failure


def attempt(prepare: Callable[[], T], *errors: type[Exception]) -> tuple[T | None, RunAsIs | None]:
    """The result of `prepare`, or else why the function must run as it is. No trace or mode sees this."""
    try:
        with traced_by(None), no_torch_function():
            return prepare(), None
    except RunAsIs as failure:  # a copy, without the frames and fake tensors of its traceback
        copy = RunAsIs(failure.cause, failure.advice, quiet=failure.quiet)
        copy.confirm = failure.confirm
        return None, copy
    except errors as error:
        return None, RunAsIs.because_of(error)


def warn(message: str) -> None:
    """At the user's line."""
    modules = (
        frame.f_globals.get("__name__") or "" for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    warnings.warn(
        message, stacklevel=next((i for i, module in enumerate(modules, 1) if not is_library(module)), 1)
    )


class Warnings:
    """One warning for each cause."""

    def __init__(self) -> None:
        self._causes: set[str] = set()

    def once(self, name: str, error: BaseException, outcome: str = "runs as it is, with no speed-up") -> None:
        if (failure := RunAsIs.because_of(error)).cause not in self._causes:
            self._causes.add(failure.cause)
            warn(f"jit: {name} {outcome}, because {failure.cause}. {failure.advice}")
