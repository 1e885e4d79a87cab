"""What a first call waits for. `explain` lists it, and a terminal shows a wait that grows long."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Literal, NamedTuple

Work = Literal["capture", "plan", "compile", "load", "check"]

_QUIET, _INTERVAL = 3.0, 1.0  # seconds before a wait is shown, and between two updates


class Wait(NamedTuple):
    """The time that one graph took for one kind of work, less that of any others meanwhile."""

    graph: str
    work: Work
    seconds: float


_waits = ContextVar[list[Wait] | None]("waits", default=None)


@contextmanager
def collecting_waits() -> Iterator[list[Wait]]:
    token = _waits.set(waits := list[Wait]())
    try:
        yield waits
    finally:
        _waits.reset(token)


@contextmanager
def waiting(work: Work, graph: str) -> Iterator[None]:
    waits, start = _waits.get(), time.perf_counter()
    count, is_shown = len(waits or ()), work == "compile" and sys.stderr is not None and sys.stderr.isatty()
    try:
        with _showing(f"jit: compiling {graph}") if is_shown else nullcontext():
            yield
    finally:
        if waits is not None:
            inner = sum(wait.seconds for wait in waits[count:])
            waits.append(Wait(graph, work, time.perf_counter() - start - inner))


@contextmanager
def _showing(words: str) -> Iterator[None]:
    """The compiler does not report, so a thread counts the seconds."""
    start, is_done = time.monotonic(), threading.Event()

    def count() -> None:
        if is_done.wait(_QUIET):
            return
        while True:
            has_ended = is_done.is_set()
            print(
                f"\r{words}, {time.monotonic() - start:.0f} s",
                end="\n" * has_ended,
                file=sys.stderr,
                flush=True,
            )
            if has_ended:
                return
            is_done.wait(_INTERVAL)

    (thread := threading.Thread(target=count, daemon=True)).start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()
