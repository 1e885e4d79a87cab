"""Which value each live storage holds, and whether anything wrote to it behind the recorder's back.

numpy, DLPack and raw kernels bypass the dispatcher. On the CPU and on CUDA they cannot bypass the
request for a writable pointer, so each storage made in a region is left copy-on-write between ops, as
a tripwire. Elsewhere, the only sign is a version counter that moved further than the recorder saw.

CUDA's allocator ignores `record_stream` on such a storage, and autograd calls that behind the dispatcher.
So once a second stream is in use, the recorder records each armed operand on the stream that reads it.
"""

import enum
import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, UntypedStorage

from ftcheck._tape.memory.checksums import Checksum
from ftcheck._tape.memory.kept import Kept
from ftcheck._tape.memory.layout import Layout, flat_layout
from ftcheck._tape.memory.writes import is_small_write
from ftcheck._tape.tape import Node, Value
from ftcheck._torch.dispatch import alias, is_tracing
from ftcheck._torch.tensors import (
    TensorKind,
    arm,
    can_arm_cuda,
    disarm,
    is_armed,
    kind_of,
    record_stream,
    version,
)
from ftcheck._util.sites import UNKNOWN


def has_tripwire(kind: TensorKind) -> bool:
    return kind.cpu or (kind.cuda and can_arm_cuda())


class State(enum.Enum):
    """Of a `Slot`. It starts as TRACKED, and `Storages` moves it to one of the others, once."""

    TRACKED = enum.auto()  # it holds `value`, and a recorder sees every write to it
    RELEASED = enum.auto()  # the recorder has ended, so only a replay of `value` can be trusted
    LOST = enum.auto()  # a write missed the tape: `value` is None, and `kept` holds it if it was saved


class Slot(weakref.ref[UntypedStorage]):
    """A storage that a node made. A claim points here, so like a saved tensor it sees later writes."""

    __slots__ = ("address", "armed", "kept", "nbytes", "saved", "state", "traced", "value", "writes")

    address: int
    nbytes: int
    state: State
    value: Value | None
    kept: Kept | None
    saved: bool  # some claim points here
    armed: bool  # it has a tripwire
    writes: int  # without one: the highest version that the recorder can account for
    traced: "weakref.ref[Tensor] | None"  # a tracer follows tensors, and cannot make one from a storage

    def tensor(self, dtype: torch.dtype) -> Tensor | None:
        """A tensor on this storage, if it is alive."""
        if self.traced is not None:
            return self.traced()
        return None if (storage := self()) is None else whole(storage, dtype)

    def memory(self) -> Tensor | UntypedStorage | None:
        """Holding this keeps `tensor` available."""
        return self() if self.traced is None else self.traced()


class Input(weakref.ref[UntypedStorage]):
    """What is known of a storage that no node can recompute. To the ops that read it, it is a constant."""

    address: int
    nbytes: int = 0  # 0 unless it was once a slot's
    exposed = False  # it may change at any time, so a read needs a copy
    snapshot: "weakref.ref[Kept] | None" = None  # the last such copy
    armed: Layout | None = None  # off the CPU: what was copied, for as long as a tripwire shows it unchanged
    checksum: tuple[Layout, Checksum] | None = None  # which reads of that layout share, until it is written
    rewritten = False  # the region has overwritten most of it
    counters: tuple[Tensor, ...] = ()  # of aliases that do not share a version counter


def whole(storage: UntypedStorage, dtype: torch.dtype = torch.uint8) -> Tensor:
    return flat_layout(dtype, storage.nbytes()).on(storage)


def _part(tensor: Tensor, storage: UntypedStorage) -> object:
    """None for all of the storage. It is the same for a tensor and its transpose."""
    is_whole = tensor.nbytes == storage.nbytes() and 0 not in tensor.stride()
    return (
        None
        if is_whole
        else (tensor.storage_offset(), *sorted(zip(tensor.stride(), tensor.shape, strict=True)))
    )


class Storages:
    """The live storages that one recorder has met, by id: the TRACKED slots, and the inputs."""

    def __init__(self, all_kept: list["weakref.ref[Kept]"]) -> None:
        self._table: dict[int, Slot | Input] = {}
        self._saved: dict[
            tuple[int, object], weakref.ref[UntypedStorage]
        ] = {}  # by the storage's id and `_part`
        self._all_kept = all_kept
        self._streams: set[torch.Stream] = set()
        table, self._live_bytes = self._table, (live_bytes := [0])

        def on_free(entry: Slot | Input) -> None:  # not a method, as entries would keep `self` in a cycle
            if table.get(entry.address) is entry:
                del table[entry.address]
                live_bytes[0] -= entry.nbytes

        self._on_free = on_free

    @property
    def live_bytes(self) -> int:
        """The size of all live storages that were made in a region."""
        return self._live_bytes[0]

    def peek(self, storage: UntypedStorage) -> Slot | Input | None:
        return self._table.get(id(storage))

    def input_for(self, tensor: Tensor) -> Input | None:
        """None if `tensor` has a slot, or is not of a kind that is kept by reference."""
        if not ((kind := kind_of(tensor)).dense and kind.versioned):
            return None
        entry = self.peek(storage := tensor.untyped_storage()) or self._add_input(storage)
        return entry if type(entry) is Input else None

    def _add_input(self, storage: UntypedStorage) -> Input:
        entry = self._table[id(storage)] = Input(storage, self._on_free)
        entry.address = id(storage)
        return entry

    def find(self, tensor: Tensor, storage: UntypedStorage) -> Slot | None:
        """The slot of `storage`, after checking that it still holds its value."""
        slot = self._table.get(id(storage))
        if type(slot) is not Slot:
            return None
        if is_armed(tensor) if slot.armed else version(tensor) <= slot.writes:
            return slot
        assert slot.value is not None
        slot.value.drop()  # what was kept or replayed is the spoiled memory
        slot.value.replayed = None
        self._lose(slot).exposed = True
        return None

    def track(self, tensor: Tensor, storage: UntypedStorage, kind: TensorKind, value: Value) -> None:
        """Note that a new storage holds `value`."""
        traced = is_tracing()
        armed = has_tripwire(kind) and value.nbytes > 0 and not traced and (kind.cpu or can_arm_cuda(tensor))
        if armed and not arm(tensor):
            return
        slot = self._table[id(storage)] = Slot(storage, self._on_free)
        slot.address = value.address = id(storage)
        slot.state, slot.value, slot.kept, slot.saved = State.TRACKED, value, None, False
        slot.armed, slot.writes, slot.nbytes = armed, version(tensor), value.nbytes
        slot.traced = weakref.ref(tensor) if traced else None
        self._live_bytes[0] += value.nbytes

    def overwrite(self, slot: Slot, node: Node, position: int, layout: Layout) -> None:
        """Note that `node` has written to its operand at `position`."""
        if slot.state is State.TRACKED:
            slot.value = Value(node, ~position, layout, slot.nbytes, slot.address)
            slot.writes += 1

    def claim(self, tensor: Tensor) -> Slot | None:
        """As `find`, for a tensor that autograd saves."""
        if (slot := self.find(tensor, storage := tensor.untyped_storage())) is not None:
            slot.saved = True
        else:
            self._saved[id(storage), _part(tensor, storage)] = weakref.ref(storage)
        return slot

    def is_saved(self, tensor: Tensor, storage: UntypedStorage) -> bool:
        """Whether autograd has saved this input, and so would see a write to it without a region too."""
        found = self._saved.get((id(storage), None)) or self._saved.get((id(storage), _part(tensor, storage)))
        return found is not None and found() is storage

    def mark_rewritten(self, targets: Iterable[Tensor]) -> None:
        for target in targets:
            if entry := self.input_for(target):
                entry.checksum, entry.rewritten = None, entry.rewritten or not is_small_write(target)

    def lose(self, tensors: Iterable[Tensor]) -> None:
        """Give up on recomputing what these hold now."""
        for tensor in tensors:
            if type(entry := self.peek(tensor.untyped_storage())) is Slot:
                self._lose(entry)
            elif type(entry) is Input:
                entry.checksum = None

    def _lose(self, slot: Slot) -> Input:
        storage, value = slot(), slot.value
        assert storage is not None and value is not None
        disarm_all([slot])
        if slot.saved:
            base = slot.tensor(value.layout.dtype)
            slot.kept = Kept(whole(storage) if base is None else alias(base), UNKNOWN, counter=None)
            self._all_kept.append(weakref.ref(slot.kept))
        slot.state, slot.value = State.LOST, None
        successor = self._add_input(storage)
        successor.nbytes = slot.nbytes
        return successor

    def home_of(self, value: Value) -> Slot | None:
        """The slot whose storage holds `value` now."""
        slot = self._table.get(value.address)
        return slot if type(slot) is Slot and slot.value is value else None

    def borrow(self, value: Value) -> tuple[Tensor, Slot] | None:
        """A tensor on the live storage that still holds `value`, if there is one."""
        slot = self.home_of(value)
        if slot is None or (tensor := slot.tensor(value.layout.dtype)) is None:
            return None
        if slot.armed and self.find(tensor, tensor.untyped_storage()) is None:
            return None
        return tensor, slot

    def read_on(self, stream: torch.Stream, tensors: Iterable[Tensor]) -> None:
        """An op on `stream` reads these."""
        self._streams.add(stream)
        for tensor in tensors if len(self._streams) > 1 else ():
            if (
                kind_of(tensor).cuda
                and (entry := self.peek(tensor.untyped_storage())) is not None
                and entry.armed
            ):
                record_stream(tensor, stream)

    def check_and_disarm(self) -> None:
        """Take every tripwire off, since no recorder will see the ops that follow."""
        for slot in list(self._table.values()):
            if type(slot) is Slot and slot.armed and slot.value and (storage := slot()) is not None:
                kept = slot.value.kept
                self.find(kept.tensor if kept and kept.address == slot.address else whole(storage), storage)
                disarm(storage)
            elif type(slot) is Input and slot.armed and (storage := slot()) is not None:
                disarm(storage)

    def release(self) -> dict[int, tuple[Tensor, ...]]:
        """Empty the table. Returns the extra version counters of each storage, by its id."""
        entries = list(self._table.values())
        self._table.clear()
        self._saved.clear()
        for entry in entries:
            if type(entry) is Slot:
                entry.state = State.RELEASED
        return {entry.address: entry.counters for entry in entries if type(entry) is Input and entry.counters}


def disarm_all(slots: Iterable[Slot | None]) -> None:
    """Let a real kernel at these storages. It may ask for writable pointers, even in a parallel loop."""
    for slot in slots:
        if slot is not None and slot.armed and (storage := slot()) is not None:
            disarm(storage)


def rearm_all(slots: Iterable[Slot | None], tensors: Sequence[Tensor] = ()) -> None:
    """`tensors`, if given, are on those storages. Otherwise some of the storages may have died."""
    for i, slot in enumerate(slots):
        if slot is not None and slot.armed and slot.state is not State.LOST:
            tensor = tensors[i] if tensors else slot.tensor(torch.uint8)
            if tensor is not None and not is_armed(tensor):
                arm(tensor)
