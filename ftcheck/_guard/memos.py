"""Functions under `functools.cache` or `lru_cache`, whose hits run no Python for a trace to see."""

import functools
import gc
from collections.abc import Sequence
from typing import Any

from ftcheck._guard.boxes import MISSING
from ftcheck._guard.reads import Getter

CACHED_FUNCTION = type(functools.cache(id))


def _table_of(function: Any) -> dict[Any, Any]:
    """Of an unbounded cache. Only the garbage collector is told what a cache holds, after its type."""
    table: dict[Any, Any] = gc.get_referents(function)[1]
    return table


def _entries_of(function: Any) -> list[tuple[Any, Any]]:
    """The keys and results. A bounded cache lists the least recently used first."""
    if (info := function.cache_info()).maxsize is None:
        return list(_table_of(function).items())
    links = gc.get_referents(function)[1 : 1 + 3 * info.currsize]  # each is a key, a result and a type
    return list(zip(links[::3], links[1::3], strict=True))


def _in_a_table(table: dict[Any, Any], keys: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([table.get(key, MISSING) for key in keys])


def _in_links(function: Any, keys: Sequence[Any]) -> tuple[Any, ...]:
    results = {id(key): result for key, result in _entries_of(function)}
    return tuple([results.get(id(key), MISSING) for key in keys])


class Memo:
    """A cached function that a capture has reached, and may go on to call."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self._calls = self._count()

    def _count(self) -> int:
        info = self.function.cache_info()
        return int(info.hits + info.misses)

    def results(self) -> tuple[Any, ...]:
        return tuple(result for _, result in _entries_of(self.function))

    def getter(self) -> Getter | None:
        """For the results that calls have had since it was reached. An unbounded cache cannot tell which."""
        function, calls = self.function, self._count() - self._calls
        keys, name = [key for key, _ in _entries_of(function)], f"{function.__name__}()"
        if not calls:
            return None
        if function.cache_info().maxsize is None:
            return Getter(name, _in_a_table, (_table_of(function), keys))
        return Getter(name, _in_links, (function, keys[-max(calls, 0) :]))
