"""What a capture has learnt that its function reads. A walk turns that into a guard."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ftcheck._guard.code.lines import Label
from ftcheck._guard.signature import atom_key

# Attributes that code reads which no trace follows. The last is the value of an enum's member.
_READ_UNSEEN = ("forward", "backward", "setup_context", "jvp", "vjp", "vmap", "__wrapped__", "_value_")


def is_same(left: Any, right: Any) -> bool:
    return left is right or ((key := atom_key(left)) is not None and key == atom_key(right))


def is_same_answer(left: Any, right: Any) -> bool:
    if type(left) is tuple is type(right):
        return len(left) == len(right) and all(map(is_same_answer, left, right))
    return is_same(left, right)


class Getter(NamedTuple):
    """A read of state that is in no box, such as a flag of torch's. It can be repeated, but not undone."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...] = ()

    def __call__(self) -> Any:
        try:
            return self.function(*self.args)
        except Exception as error:
            return type(error)


@dataclass
class Reads:
    """The names on the lines that a capture executed, and the getters that those called."""

    attributes: set[str] = field(default_factory=lambda: set(_READ_UNSEEN))
    globals: dict[int, tuple[dict[Any, Any], set[Any]]] = field(default_factory=dict)  # by the scope's id
    reflected: set[type] = field(default_factory=set)  # any attribute of their instances may have been read
    logs: set[Label] = field(default_factory=set)  # lists that were only appended to
    inspected: set[Label] = field(default_factory=set)  # what some line does more with than to append to it
    getters: dict[Hashable, Getter] = field(default_factory=dict)
    # Its graph calls Python that may close over the caller's objects, so no other caller may share it.
    is_personal: bool = False
    made: list[Any] = field(default_factory=list)  # objects that its derivatives must find again, in order

    def copy(self) -> "Reads":
        scopes = {key: (scope, set(names)) for key, (scope, names) in self.globals.items()}
        sets = {name: set(getattr(self, name)) for name in ("attributes", "reflected", "logs", "inspected")}
        return replace(self, globals=scopes, getters=dict(self.getters), made=list(self.made), **sets)  # type: ignore[arg-type]
