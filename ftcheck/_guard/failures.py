"""Why a function cannot be captured, and the one message that says so."""

import inspect
import traceback
import warnings
from collections.abc import Callable
from typing import TypeVar

from ftcheck._guard.code.frames import traced_by
from ftcheck._torch.dispatch import no_torch_function
from ftcheck._util.sites import Site, is_library, own_site
from ftcheck.errors import RematError

T = TypeVar("T")


class Uncapturable(BaseException):
    """No graph can do what the function does. It is no `Exception`, so that the function cannot catch it."""

    def __init__(self, cause: str, advice: str, *, may_pass: bool = False, quiet: bool = False) -> None:
        self.cause, self.advice, self.site = cause, advice, own_site()
        self.may_pass = may_pass  # the next call deserves another try
        self.quiet = quiet  # and no warning is due unless that one fails too
        self.error: Exception | None = None  # what the capture raised, if that may be the function's own fault
        self.confirm: Callable[[], None] = lambda: None  # to call once the function has run without an error

    @classmethod
    def because_of(cls, error: Exception) -> "Uncapturable":
        words = str(error).strip().rstrip(".")
        failure = cls(f"its capture raised {type(error).__name__}: {words}", "Move that line out of the jit.")
        failure.site, failure.error = own_site(error), error
        return failure

    def at(self, site: Site) -> "Uncapturable":
        self.site = site
        return self

    @property
    def where(self) -> str:
        """The user's line, unless the cause names it."""
        return "" if f"{self.site.file}:{self.site.line}" in self.cause else f" at {self.site}"

    def message(self, subject: str) -> str:
        return (
            f"jit: {subject}{self.where}, because {self.cause}. {self.advice} "
            "Such a call runs as it is, or raises with strict=True or a budget."
        )


class Mismatch(TypeError):
    """Two trees that must be alike are not. A capture passes it on, since a plain call might not meet it."""


def attempt(prepare: Callable[[], T], *errors: type[Exception]) -> tuple[T | None, Uncapturable | None]:
    """The result of `prepare`, or else why the function must run as it is. No trace or mode sees this."""
    try:
        with traced_by(None), no_torch_function():
            return prepare(), None
    except Uncapturable as caught:
        failure = caught
    except Mismatch:
        raise
    except errors as error:
        failure = Uncapturable.because_of(error)
    # The function is about to run, and the frames of the traceback hold tensors.
    failure.__context__ = failure.__cause__ = None
    return None, failure.with_traceback(None)


def warn(message: str) -> None:
    """At the user's line."""
    modules = (
        frame.f_globals.get("__name__") or "" for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    warnings.warn(
        message, stacklevel=next((i for i, module in enumerate(modules, 1) if not is_library(module)), 1)
    )


class Fallback:
    """The one rule for what cannot be captured: it runs as it is and warns once, unless that is forbidden."""

    def __init__(self, is_forbidden: bool) -> None:
        self.is_forbidden, self._causes = is_forbidden, set[str]()

    def run(self, fn: Callable[[], T], failure: Uncapturable, subject: str) -> T:
        """`subject` says what cannot be done. The warning waits until it is sure that `fn` itself is sound."""
        error, failure.error = failure.error, None
        if self.is_forbidden:
            if isinstance(error, RematError):
                raise error
            raise RematError(failure.message(subject)) from error
        del error
        result = fn()
        failure.confirm()
        if not failure.quiet and failure.cause not in self._causes:
            self._causes.add(failure.cause)
            warn(failure.message(subject))
        return result
