"""Find the line of the user's code on whose behalf an op runs."""

import linecache
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable
from functools import cache, lru_cache
from types import FrameType
from typing import NamedTuple

import torch

from ftcheck._torch.compilers.dynamo import INDUCTOR_MODULES


class Site(NamedTuple):
    """A line of source, which prints with its text."""

    file: str
    line: int

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}" + (f" ({source})" if source else "")


COMPILED = Site("<compiled code>", 0)
UNKNOWN = Site("<the autograd engine>", 0)

_INSTALLED = re.compile(rf"[/\\](site|dist)-packages[/\\]|^<frozen |^{re.escape(sysconfig.get_path('stdlib'))}")
_shared = lru_cache(maxsize=4096)(Site)


@cache
def is_library(module: str) -> bool:
    return module.partition(".")[0] in ("torch", "ftcheck", "optree", "contextlib")


def user_site(skip: int = 2) -> Site:
    """The innermost frame outside torch and ftcheck, or `COMPILED` if Inductor's code comes first.

    The first `skip` frames, this one included, are known to be ftcheck's.
    """
    try:
        frame: FrameType | None = sys._getframe(skip)  # noqa: SLF001
    except ValueError:  # on one of the engine's own threads
        return UNKNOWN
    while frame is not None:
        module = frame.f_globals.get("__name__") or ""
        if not is_library(module):
            return _shared(frame.f_code.co_filename, frame.f_lineno)
        if module.startswith(INDUCTOR_MODULES):
            return COMPILED
        frame = frame.f_back
    return UNKNOWN


def own_site(error: BaseException | None = None) -> Site:
    """The innermost line outside all installed packages, on the stack or on the way to where `error` arose."""
    raised = reversed(list(traceback.walk_tb(error.__traceback__))) if error else ()
    for frame, line in (*raised, *traceback.walk_stack(sys._getframe())):  # noqa: SLF001
        file = frame.f_code.co_filename
        if not (is_library(frame.f_globals.get("__name__") or "ftcheck") or _INSTALLED.search(file)):
            return Site(file, line)
    return user_site()


def is_called_by(fn: Callable[..., object]) -> bool:
    frames = traceback.walk_stack(sys._getframe())  # noqa: SLF001
    return any(frame.f_code is fn.__code__ for frame, _ in frames)


_GRAD_MODES = torch.no_grad.__module__, torch.no_grad.__call__.__module__  # as a context and as a decorator


def is_called_by_the_user() -> bool:
    """Whether the torch call that the function modes are handling came from outside torch and ftcheck."""
    on_the_way = (
        "is_called_by_the_user",
        "check",
        "without_tangents",
        "_follow_grad_mode",
        "__torch_function__",
        "handle_torch_function",
    )
    in_python = ("__dlpack__", "__format__", "__repr__", "storage", "register_hook", "grad")
    for frame, _ in traceback.walk_stack(sys._getframe()):  # noqa: SLF001
        name, module = frame.f_code.co_name, frame.f_globals.get("__name__") or "ftcheck"
        is_torchs = module in _GRAD_MODES or (name in in_python and module.startswith("torch."))
        if not (name in on_the_way or is_torchs):
            return not is_library(module)
    return False
