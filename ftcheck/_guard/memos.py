"""Functions under `functools.cache` or `lru_cache`, whose hits run no Python for a trace to see."""

import functools
import gc
from collections.abc import Sequence
from typing import Any

from ftcheck._guard.boxes import MISSING
from ftcheck._guard.reads import Getter
from ftcheck._guard.signature import atom_key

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


def _is_plain_data(value: Any) -> bool:
    return all(map(_is_plain_data, value)) if type(value) is tuple else atom_key(value) is not None


def _computed_again(function: Any, key: Any, before: Any) -> Any:
    """For an entry that has left the cache. If that was more than plain data, a capture must call it."""
    args = key if type(key) is tuple else (key,)
    if not _is_plain_data(before) or function.cache_parameters()["typed"]:
        return MISSING
    end = next((i for i, arg in enumerate(args) if type(arg) is object), len(args))  # it marks the keywords
    return function(*args[:end], **dict(zip(args[end + 1 :: 2], args[end + 2 :: 2], strict=True)))


def _results(
    function: Any, table: dict[Any, Any] | None, entries: Sequence[tuple[Any, Any]]
) -> tuple[Any, ...]:
    now = dict(_entries_of(function)) if table is None else table
    return tuple([now[key] if key in now else _computed_again(function, key, then) for key, then in entries])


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
        if not calls:
            return None
        name, entries = f"{function.__name__}()", _entries_of(function)
        if function.cache_info().maxsize is None:
            return Getter(name, _results, (function, _table_of(function), entries))
        return Getter(name, _results, (function, None, entries[-max(calls, 0) :]))
