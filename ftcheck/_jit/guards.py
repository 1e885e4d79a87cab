"""Notice when the Python state that a function can reach has changed since its capture."""

import random
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

from ftcheck._jit import sources
from ftcheck._jit.sources import KEY_COUNT, LENGTH, Read, Source, Sources

_SCALARS = (bool, int, float, complex, str, bytes, type(None), frozenset)
_MOST_SOURCES = 100_000  # nearest first; a data set in a list must not make each call slow


def _is_generator(value: Any) -> bool:
    return type(value) is random.Random or type(value).__module__.startswith("numpy.random")


def _same(now: Any, then: Any) -> bool:
    return now is then or (type(now) is type(then) and isinstance(now, _SCALARS) and now == then)


class Guard:
    """The closure variables, globals, attributes and container entries that some objects can reach."""

    def __init__(self, roots: list[Any]) -> None:
        self._roots = roots
        self._checks: dict[Source, tuple[Read, Any]] = {}
        self.generators: list[object] = []  # of Python and numpy, which a graph cannot draw from
        queue, seen = deque(roots), set()
        names: set[str] = set()
        modules: list[ModuleType] = []
        while queue and len(self._checks) < _MOST_SOURCES:
            value = queue.popleft()
            if not isinstance(value, _SCALARS) and id(value) not in seen:
                seen.add(id(value))
                if _is_generator(value):
                    self.generators.append(value)
                elif sources.is_users_module(value) and not sources.is_installed(vars(value)):
                    modules.append(value)
                names |= sources.names_used(value)
                queue += self._add(sources.sources_in(value))
            if not queue:  # any of the functions may be handed any of the modules, as with a config
                for scope in map(vars, modules):
                    queue += self._add(sources.entries(scope, names & scope.keys()))

    def _add(self, found: Sources) -> list[Any]:
        """Returns what the new ones among these sources hold."""
        held = []
        for source, read in found:
            with suppress(ValueError):  # a variable that is not bound yet
                if source not in self._checks:
                    self._checks[source] = read, (value := read())
                    held.append(value)
        return held

    def _changed(self) -> Iterator[Source]:
        for source, (read, then) in self._checks.items():
            try:
                if (now := read()) is not then and not _same(now, then):
                    yield source
            except (LookupError, ValueError, AttributeError):
                yield source

    def after_the_call(self) -> "Guard":
        """A guard on what the function has left, with the defaults that it filled in.

        What it updates, such as a log or a counter, is left out, or it would force a capture at each call.
        """
        updated = {
            source
            for source in self._changed()
            if self._checks[source][1] is not None and source[1] is not KEY_COUNT
        }
        logs = {owner for owner, key in updated if key is LENGTH}
        guard = Guard(self._roots)
        guard._checks = {
            source: check
            for source, check in guard._checks.items()
            if source not in updated and source[0] not in logs
        }
        return guard

    def holds(self) -> bool:
        return next(self._changed(), None) is None
