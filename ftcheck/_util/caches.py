"""A bounded cache."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class LRUCache(Generic[K, V]):
    """Forgets the entry that was used longest ago."""

    def __init__(self, size: int) -> None:
        self._entries: OrderedDict[K, V] = OrderedDict()
        self._size, self._lock = size, threading.RLock()

    def get(self, key: K) -> V | None:
        with self._lock:
            if (value := self._entries.pop(key, None)) is not None:
                self._entries[key] = value
            return value

    def get_or_make(self, key: K, make: Callable[[], V]) -> V:
        with self._lock:
            if (value := self.get(key)) is None:
                value = self[key] = make()
            return value

    def discard(self, key: K) -> None:
        with self._lock:
            self._entries.pop(key, None)

    def __setitem__(self, key: K, value: V) -> None:
        with self._lock:
            self._entries[key] = value
            while len(self._entries) > self._size:
                self._entries.popitem(last=False)
