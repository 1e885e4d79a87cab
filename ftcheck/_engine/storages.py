"""Which value each live storage holds, and whether anything wrote to it behind the recorder's back.

numpy, DLPack and raw kernels bypass the dispatcher. On the CPU they cannot bypass the request for
a writable pointer, so each storage made in a region is left copy-on-write between ops, as a
tripwire. Elsewhere, the only sign is a version counter that moved further than the recorder saw.
"""

import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, UntypedStorage

from ftcheck._engine.kept import Kept
from ftcheck._engine.layout import flat_layout
from ftcheck._engine.sites import UNKNOWN
from ftcheck._engine.tape import Value
from ftcheck._torch.dispatch import alias, is_tracing
from ftcheck._torch.tensors import Kind, arm, disarm, is_armed, version


def has_tripwire(kind: Kind) -> bool:
    return kind.cpu


class Slot(weakref.ref[UntypedStorage]):
    """One storage. A saved tensor points here, so like autograd's own it sees later writes."""

    __slots__ = (
        *("address", "armed", "counters", "exposed", "kept", "nbytes"),
        *("rewritten", "saved", "snapshot", "traced", "value", "watched", "writes"),
    )

    address: int
    nbytes: int  # 0 unless it was made in a region
    value: Value | None  # None if the contents cannot be recomputed
    watched: bool  # a recorder is still running
    armed: bool
    writes: int  # the highest version that the recorder can account for
    exposed: bool  # it may change at any time, so a read needs a copy
    snapshot: "weakref.ref[Kept] | None"  # the last such copy
    rewritten: bool  # it came from outside, and the region overwrote most of it
    counters: tuple[Tensor, ...]  # of aliases that do not share a version counter
    saved: bool
    kept: Kept | None  # holds the storage for its saved tensors, once `value` is lost
    traced: "weakref.ref[Tensor] | None"  # a tracer follows tensors, and cannot make one from a storage

    def tensor(self, dtype: torch.dtype) -> Tensor | None:
        """A tensor on this storage, if it is alive."""
        if self.traced is not None:
            return self.traced()
        return None if (storage := self()) is None else whole(storage, dtype)

    def anchor(self) -> Tensor | UntypedStorage | None:
        """Holding this keeps `tensor` available."""
        return self() if self.traced is None else self.traced()


def whole(storage: UntypedStorage, dtype: torch.dtype = torch.uint8) -> Tensor:
    return flat_layout(dtype, storage.nbytes()).on(storage)


class Storages:
    def __init__(self, inventory: list["weakref.ref[Kept]"]) -> None:
        self._slots: dict[int, Slot] = {}
        self._inventory = inventory
        self.made_bytes = 0  # the size of all storages that were made in a region, dead or alive
        slots, self._live_bytes = self._slots, (live_bytes := [0])

        def on_free(slot: Slot) -> None:  # not a method, as the slots would then keep `self` in a cycle
            if slots.get(slot.address) is slot:
                del slots[slot.address]
                live_bytes[0] -= slot.nbytes

        self._on_free = on_free

    @property
    def live_bytes(self) -> int:
        """The size of all live storages that were made in a region."""
        return self._live_bytes[0]

    def peek(self, storage: UntypedStorage) -> Slot | None:
        return self._slots.get(id(storage))

    def add(self, storage: UntypedStorage) -> Slot:
        slot = Slot(storage, self._on_free)
        slot.address, slot.watched, slot.writes, slot.counters = id(storage), True, 0, ()
        slot.nbytes = 0
        slot.value = slot.kept = slot.snapshot = slot.traced = None
        slot.armed = slot.exposed = slot.rewritten = slot.saved = False
        self._slots[slot.address] = slot
        return slot

    def find(self, tensor: Tensor, storage: UntypedStorage) -> Slot | None:
        """The slot of `storage`, after checking that it still holds its value."""
        slot = self._slots.get(id(storage))
        if slot is None or slot.value is None:
            return slot
        if is_armed(tensor) if slot.armed else version(tensor) <= slot.writes:
            return slot
        slot.value.kept = slot.value.replayed = None  # these point at the spoiled memory
        slot = self.abandon(slot)
        slot.exposed = True
        return slot

    def track(self, tensor: Tensor, storage: UntypedStorage, kind: Kind, value: Value) -> None:
        """Note that a new storage holds `value`."""
        traced = is_tracing()
        armed = has_tripwire(kind) and value.nbytes > 0 and not traced
        if armed and not arm(tensor):
            return
        slot = self.add(storage)
        slot.value, slot.armed, slot.writes = value, armed, version(tensor)
        slot.traced = weakref.ref(tensor) if traced else None
        value.address, slot.nbytes = slot.address, value.nbytes
        self._live_bytes[0] += value.nbytes
        self.made_bytes += value.nbytes

    def abandon(self, slot: Slot) -> Slot:
        """Give up on recomputing what a storage holds now. Returns its new slot."""
        storage, value = slot(), slot.value
        assert storage is not None and value is not None
        if slot.armed:
            disarm(storage)
        if slot.saved:
            base = slot.tensor(value.layout.dtype)
            slot.kept = Kept(whole(storage) if base is None else alias(base), UNKNOWN, watch=None)
            self._inventory.append(weakref.ref(slot.kept))
        slot.value, slot.watched = None, False
        successor = self.add(storage)  # the table must not keep `slot.kept` alive
        successor.counters, successor.nbytes = slot.counters, slot.nbytes
        return successor

    def home_of(self, value: Value) -> Slot | None:
        """The slot whose storage holds `value` now."""
        slot = self._slots.get(value.address)
        return slot if slot is not None and slot.value is value else None

    def borrow(self, value: Value) -> tuple[Tensor, Slot] | None:
        """A tensor on the live storage that still holds `value`, if there is one."""
        slot = self.home_of(value)
        if slot is None or (tensor := slot.tensor(value.layout.dtype)) is None:
            return None
        if slot.armed and self.find(tensor, tensor.untyped_storage()) is not slot:
            return None
        return tensor, slot

    def check_and_disarm(self) -> None:
        """Take every tripwire off, since from now on ops run unwatched."""
        for slot in list(self._slots.values()):
            if slot.armed and slot.value is not None and (storage := slot()) is not None:
                kept = slot.value.kept
                self.find(kept.tensor if kept and kept.address == slot.address else whole(storage), storage)
                disarm(storage)

    def forget(self) -> dict[int, tuple[Tensor, ...]]:
        """Empty the table. Returns the extra version counters of each storage, by its id."""
        slots = list(self._slots.values())
        self._slots.clear()
        for slot in slots:
            slot.watched = False
        return {slot.address: slot.counters for slot in slots if slot.counters}


def lower_guard(slots: Sequence[Slot | None]) -> None:
    """Let a real kernel at these storages. It may ask for writable pointers, even in a parallel loop."""
    for slot in slots:
        if slot is not None and slot.armed and (storage := slot()) is not None:
            disarm(storage)


def raise_guard(slots: Sequence[Slot | None], tensors: Sequence[Tensor]) -> None:
    for i, slot in enumerate(slots):
        if slot is not None and slot.armed and slot.value is not None and not is_armed(tensor := tensors[i]):
            arm(tensor)


@contextmanager
def guard_lowered(slots: Collection[Slot]) -> Iterator[None]:
    """Around a replay that reads live storages. Some may die in the course of it."""
    lower_guard(list(slots))
    try:
        yield
    finally:
        for slot in slots:
            if slot.armed and slot.value is not None and (storage := slot()) is not None:
                arm(whole(storage))
