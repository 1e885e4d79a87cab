"""A transform calls a function once more than its user did. That call must not advance their Python state."""

import numbers
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

from torch import Generator, Tensor

from ftcheck._guard.code.frames import traced_by
from ftcheck._guard.code.lines import Line
from ftcheck._guard.failures import Uncapturable
from ftcheck._guard.generators import PythonGenerators
from ftcheck._guard.reads import Reads
from ftcheck._guard.walk import Walk
from ftcheck._guard.watch import Watch
from ftcheck._guard.writes import Write, is_fill, undo
from ftcheck._torch.dispatch import is_tracing
from ftcheck._util.state import no_collections

Refuse = Callable[[str, str], NoReturn]  # from what the function does, and what to do about it


class Repeat(Watch):
    """Follows one such call. An iterator cannot be put back, so to reach one is refused before it advances."""

    def __init__(self, roots: Sequence[Any], refuse: Refuse) -> None:
        self._roots, self._refuse, self._generators = roots, refuse, PythonGenerators.of_the_process()
        self._is_read_first: dict[str, bool] = {}  # by name: whether the first line that has it reads it
        add = lambda generator, add=self._generators.add: (
            None if isinstance(generator, Generator) else add(generator)
        )
        super().__init__(Walk(Reads(), None, add))

    def _add(self, line: Line, frame: FrameType, is_torchs: bool) -> None:
        super()._add(line, frame, is_torchs)
        for name in (*(name for _, name in line.inspected), *line.stored):
            self._is_read_first.setdefault(name, not is_torchs and any(name == x for _, x in line.inspected))

    @contextmanager
    def _following(self) -> Iterator[None]:
        try:
            self.walk.start(self._roots)
            with no_collections(), traced_by(self._on_call):
                yield
        except Uncapturable as failure:
            if failure is not self.walk.failure:
                raise
        if self.walk.failure is not None:
            self._refuse(self.walk.failure.cause.removeprefix("fn "), self.walk.failure.advice)

    def _put_back(self) -> None:
        self._generators.rewind()
        undo(self.walk)

    @contextmanager
    def undone(self) -> Iterator[None]:
        """For a call that is handed all that it reads. Whatever it writes is put back."""
        if is_tracing():  # a capture refuses any such write itself
            yield
            return
        try:
            with self._following():
                yield
        finally:
            self._put_back()

    @contextmanager
    def without_progress(self) -> Iterator[None]:
        """For a call that must read what the first one did. It may log, fill a cache or store a result."""
        with self._following():
            yield
        for write in filter(self._is_progress, self.writes()):
            self._put_back()
            self._refuse(f"changes {write.where}", "Change that outside the function, and pass its value in.")
        if self._generators.rewind():
            self._refuse("draws from Python's or numpy's generator", "Draw outside, and pass the numbers in.")

    def _is_progress(self, write: Write) -> bool:
        if write.is_a_list:
            return not write.is_a_log
        visit, changes, now = write.visit, write.changes, write.visit.box.read()
        advanced = {
            key: x
            for key, x in changes.items()
            if key not in now
            or isinstance(x, numbers.Number | str | bytes)
            or (isinstance(x, Tensor) and self._is_read_first.get(visit.label_of(key)[1]))
        }
        return not is_fill(advanced)
