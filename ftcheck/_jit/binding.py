"""A capture as one caller uses it, with the graphs of its derivatives."""

from collections.abc import Callable, Container, Hashable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import UntypedStorage

from ftcheck._graph.executable import Executable
from ftcheck._graph.graph import Graph
from ftcheck._graph.lock import LOCK
from ftcheck._guard.code.frames import traced_by
from ftcheck._guard.failures import Fallback, Uncapturable
from ftcheck._guard.guard import Guard
from ftcheck._guard.reads import Reads
from ftcheck._guard.signature import is_plain
from ftcheck._guard.writes import Fill
from ftcheck._jit.arguments import Arguments
from ftcheck._jit.capture.first import Captured
from ftcheck._jit.capture.watch import current_watch
from ftcheck._program.nests import Forward, Transform, Transposed
from ftcheck._torch.functorch import data_of
from ftcheck._transforms.remat import InRegion
from ftcheck._util.interrupts import clean_interrupts
from ftcheck.errors import RematError

_NOTHING = torch.empty(0, device="meta")
_BYTES_OF_A_CAPTURE, _BYTES_OF_A_NODE = 2**18, 2**11  # a little more than a small Llama was measured to take


@dataclass(eq=False)
class Derivative:
    """One nest of transforms over a captured function, in the tree of all that have been met."""

    nest: tuple[Transform, ...] = ()
    children: dict[tuple[type, Transform], "Derivative"] = field(default_factory=dict)
    traced: dict[Hashable, "Traced | Uncapturable"] = field(default_factory=dict)  # by the layout of the inputs
    guarded: dict[Hashable, "_Guarded"] = field(default_factory=dict)  # the same, for those with a guard
    last_backward: dict[Forward, Transposed] = field(default_factory=dict)  # the best guess at the next one

    def then(self, *nest: Transform) -> "Derivative":
        return reduce(Derivative._child, nest, self)

    def node_count(self) -> int:
        """Of its graphs, and of those of all that derive from it."""
        found = [traced for traced in self.traced.values() if isinstance(traced, Traced)]
        found += [traced.backward for traced in found if traced.backward]
        own = sum(len(traced.graph.module.graph.nodes) for traced in found)
        return own + sum(child.node_count() for child in self.children.values())

    def _child(self, transform: Transform) -> "Derivative":
        key = type(transform), transform
        return self.children.get(key) or self.children.setdefault(key, Derivative((*self.nest, transform)))


class Traced(NamedTuple):
    """The graph of one derivative. `unbatched` and `constant` are as in an `Outcome`."""

    executable: Executable
    unbatched: Sequence[Container[int]] = ()
    constant: Sequence[int] = ()
    guard: Guard | None = None  # on what only the backward pass reads, if there is any such state
    backward: "Traced | None" = None  # if it returns residuals, the backward pass that starts from them

    @property
    def graph(self) -> Graph:
        return self.executable.graph

    def is_current(self) -> bool:
        if self.guard is not None and (watch := current_watch()) is not None:
            watch.absorb(self.guard.reads)
        return self.guard is None or self.guard.holds(())

    def with_guard(self, guard: Guard | None) -> "Traced":
        return self._replace(guard=guard, backward=self.backward and self.backward.with_guard(guard))


class _Guarded(NamedTuple):
    """A derivative that reads more than its function does, without the objects of any one caller."""

    traced: Traced
    reads: Reads
    fingerprint: list[Hashable]
    by_identity: list[Any]  # keeps the ids in the fingerprint taken


@dataclass(eq=False)
class Binding:
    """A capture, with the objects of one caller. Blocks that are alike have a binding each, to one capture."""

    captured: Captured
    root: Derivative
    guard: Guard
    arguments: Arguments
    region: InRegion | None
    name: str
    fallback: Fallback
    _own: dict[Hashable, Traced] = field(default_factory=dict)  # those with a guard, which is on its objects
    after: Guard | None = None  # on the state that its call leaves, if that has filled a memo

    def fill(self, fills: Sequence[Fill]) -> None:
        """Its own guard stays on the state from before, in which its derivatives are traced."""
        for box, entries in fills:
            box.update(entries)
        self.after = Guard(self.guard.reads, self.guard.roots)

    @property
    def nbytes(self) -> int:
        """About how much its graphs and its guard take, as Python objects."""
        nodes = len(self.captured.graph.module.graph.nodes) + self.root.node_count()
        return _BYTES_OF_A_CAPTURE + _BYTES_OF_A_NODE * (nodes + len(self.guard.visits))

    def storages(self) -> list[UntypedStorage]:
        """Those of the hidden inputs outside modules, which its guard may be the last to keep alive."""
        tensors = self.guard.loose_tensors()
        return [data_of(tensor).untyped_storage() for tensor in tensors if is_plain(tensor)]

    def check_answers(self) -> None:
        """Before the function is called again. A guard can put back all other state, but not this."""
        with self.captured.settings.restored():
            changed = self.guard.new_answer()
        if changed is not None:
            raise RematError(
                f"jit: `{changed}` has changed since {self.name} was called, and its derivative must call it "
                "again. Change that after the backward pass, or pass the value in as an argument."
            )

    def as_at_the_call(self) -> AbstractContextManager[None]:
        """Its state, with no tensors in it."""
        return self.guard.reinstated([_NOTHING] * len(self.guard.sources))

    def _borrow(self, derivative: Derivative, key: Hashable) -> bool:
        """Take on another caller's graph, if the objects are alike in all that it read."""
        if (other := derivative.guarded.get(key)) is None or current_watch() is not None:
            return False
        with LOCK, traced_by(None), suppress(Uncapturable), self.as_at_the_call():
            if (
                more := Guard(other.reads, self.guard.roots, beyond=self.guard)
            ).fingerprint == other.fingerprint:
                self._own[derivative, key] = other.traced.with_guard(more)
        return (derivative, key) in self._own

    def cached(
        self,
        derivative: Derivative,
        key: Hashable,
        offset_of: Callable[[int], int],
        make: Callable[[], Traced | Uncapturable],
    ) -> Traced | Uncapturable:
        """What `make` gives. A failure is remembered too.

        `key` has the layouts of the inputs, but for their storage offsets, on which few graphs depend.
        """
        while (derivative, key) in self._own or key in derivative.traced or self._borrow(derivative, key):
            traced = self._own.get((derivative, key)) or derivative.traced[key]
            if isinstance(traced, Uncapturable):
                return traced
            if not traced.is_current():
                break
            if all(offset_of(i) == offset for i, offset in traced.graph.offsets.items()):
                return traced
            key = key, *map(offset_of, traced.graph.offsets)
        self.check_answers()
        with clean_interrupts(), LOCK, traced_by(None):
            traced = make()
        self._own.pop((derivative, key), None)
        if isinstance(traced, Traced) and traced.guard is not None and traced.is_current():
            self._own[derivative, key], more = traced, traced.guard
            derivative.guarded[key] = _Guarded(
                traced.with_guard(None), more.reads, more.fingerprint, more.by_identity
            )
        else:
            derivative.traced[key] = traced
        return traced
