"""A container or an array that is too large to compare at each call. Only the entries that were read are."""

import copy
import operator
import sys
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from ftcheck._guard.boxes import is_array
from ftcheck._guard.reads import Getter

LONGEST = 10_000  # entries
LARGEST = 2**20  # bytes of an array

_CONTAINERS: tuple[Any, ...] = (list, tuple, deque, dict, set, frozenset)
_PLAIN = (*_CONTAINERS, OrderedDict, defaultdict, Counter)  # whose lookups run no code of the user's
_OF_AN_ARRAY = ("shape", "ndim", "size", "dtype", "nbytes", "itemsize")
_UNARY = "iter reversed array neg pos abs invert int float index repr str format setitem delitem reduce_ex"
_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor"
_OTHER_USES = [
    *f"{_UNARY} eq ne lt le gt ge".split(),
    *(side + name for name in _BINARY.split() for side in ("", "r")),
]


def is_large(value: Any) -> bool:
    cls = type(value)
    if issubclass(cls, _CONTAINERS):
        return any(issubclass(cls, base) and base.__len__(value) > LONGEST for base in _CONTAINERS)
    return is_array(cls) and value.nbytes > LARGEST


def can_be_replaced(value: Any, has_a_name: bool) -> bool:
    """Without a name it may reach a library inside its container. To a pytree, only an array is a leaf."""
    return (has_a_name and type(value) in _PLAIN) or (
        is_array(type(value)) and type(value).__module__ == "numpy"
    )


def real_of(value: Any) -> Any:
    return value._real if type(value) is Lookups else value  # noqa: SLF001


def _entry(container: Any, key: Any) -> Any:
    """As a value that a guard can compare. It adds no default to a dict."""
    if issubclass(type(container), dict):
        return key in container, container.get(key)
    found = container[key]
    if is_array(type(container)):
        return found.dtype.str, found.shape, found.tobytes()
    return tuple(found) if type(key) is slice else found


class Capture(Protocol):
    """The capture that a `Lookups` reports to."""

    def add_getter(self, getter: Getter) -> None: ...

    def refuse(self, cause: str, advice: str) -> NoReturn: ...


class Lookups:
    """Takes the place of a large container during a capture. It notes each lookup, and refuses any other use.

    It cannot hide from `type` or `match`, so the capture also refuses a line that does more than look into it.
    For other threads, and once the capture has ended, it passes everything on.
    """

    __slots__ = ("_capture", "_count", "_name", "_real", "_thread")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, real: Any, name: str, capture: Capture) -> None:
        self._real, self._name, self._count = real, name, 0
        self._capture: Capture | None = capture
        self._thread = threading.get_ident()

    def close(self) -> None:
        self._capture = None

    def _note(self, function: Callable[..., Any], *args: Any, count: int = 1) -> None:
        self._count += count
        if self._count > LONGEST:
            self.refuse()
        if self._capture is not None and self._thread == threading.get_ident():
            self._capture.add_getter(Getter(self._name, function, (self._real, *args)))

    def refuse(self) -> None:
        if self._capture is not None and self._thread == threading.get_ident():
            self._capture.refuse(
                f"fn does more than look up a few entries in `{self._name}`, which is too large to compare at "
                "each call",
                "Make it a tensor, or pass in what fn needs of it.",
            )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def __len__(self) -> int:
        self._note(len)
        return len(self._real)

    def __contains__(self, key: Any) -> bool:
        if not issubclass(type(self._real), dict | set | frozenset):
            self.refuse()
        self._note(operator.contains, key)
        return key in self._real

    def __getitem__(self, key: Any) -> Any:
        is_a_dict = issubclass(type(self._real), dict)
        if type(self._real) is defaultdict and key not in self._real:
            self.refuse()
        noted = copy.deepcopy(key) if is_array(type(self._real)) else key  # an index array may be written to
        self._note(_entry, noted, count=1 if is_a_dict else _size_of(self._real, key))
        return _read_only(self._real[key]) if is_array(type(self._real)) else self._real[key]

    def __getattr__(self, name: str) -> Any:
        if name == "get" and issubclass(type(self._real), dict):
            return lambda key, default=None: self[key] if key in self else default  # noqa: SIM401
        if name in _OF_AN_ARRAY:
            self._note(getattr, name)
        elif hasattr(self._real, name):
            self.refuse()
        return getattr(self._real, name)


def _size_of(sequence: Any, key: Any) -> int:
    """How much of the limit a lookup takes."""
    try:
        found = sequence[key]
    except IndexError:
        return 1
    if is_array(type(sequence)):
        return 1 + int(found.nbytes) * LONGEST // LARGEST
    return len(found) if type(key) is slice else 1


def _read_only(part: Any) -> Any:
    """A write through a view of an array would happen at captures only."""
    if type(part) is sys.modules["numpy"].ndarray:
        part.flags.writeable = False
    return part


def _refusing(name: str) -> Callable[..., Any]:
    def method(self: Lookups, *args: Any, **kwargs: Any) -> Any:
        return self.__getattr__(name)(*args, **kwargs) if hasattr(self._real, name) else NotImplemented

    return method


for _name in _OTHER_USES:
    setattr(Lookups, f"__{_name}__", _refusing(f"__{_name}__"))
