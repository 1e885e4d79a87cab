"""Tensors that are held rather than recomputed, and their defence against later writes.

Saved-tensor hooks turn off autograd's version check, so it is done here. A write that a recorder
sees coming costs a copy. One that it does not see is an error when the tensor is next needed.
"""

import threading
import weakref
from collections.abc import Iterable, MutableMapping
from contextlib import suppress
from typing import Any, NoReturn

from torch import Tensor, UntypedStorage

from ftcheck._engine.layout import Layout, copy_storage, copy_view, layout_of
from ftcheck._engine.sites import Site
from ftcheck._torch.autograd import Hooks
from ftcheck._torch.dispatch import Bare, WithoutModes
from ftcheck._torch.functorch import down_to
from ftcheck._torch.tensors import counter_of, kind_of, version
from ftcheck.errors import RematError

Patch = tuple[Layout, Tensor]  # a slice of a storage, and what it held before a write


def describe(layout: Layout | Tensor) -> str:
    return f"{str(layout.dtype).removeprefix('torch.')} tensor of shape {list(layout.shape)}"


def raise_modified(what: str, site: Site) -> NoReturn:
    raise RematError(
        f"a {what} that the backward pass needs was modified by an inplace operation after its use at "
        f"{site}. Make that write out of place, write to a clone(), or move it after the backward pass."
    )


class Offloaded:
    """A tensor in the hands of the user's saved-tensor hooks."""

    __slots__ = ("__weakref__", "packed", "unpack")

    def __init__(self, tensor: Tensor, hooks: Hooks) -> None:
        pack, self.unpack = hooks
        self.packed = pack(tensor)


# What one backward has brought back. torch's checkpoint allows just one unpack of each tensor.
Loaded = MutableMapping[Offloaded, Tensor]


class Kept:
    """A tensor held by reference, as autograd would hold it."""

    __slots__ = ("__weakref__", "address", "checksum", "data", "layout", "patches", "site", "size", "watches")

    def __init__(self, tensor: Tensor, site: Site, watch: Tensor | None) -> None:
        self.data: Tensor | Offloaded = tensor
        self.site = site
        self.watches: list[tuple[Tensor, int | None]] = [] if watch is None else [(watch, version(watch))]
        self.patches: tuple[Patch, ...] = ()
        self.address = 0  # the id of its storage, while it is shielded
        self.layout: Layout | None = None  # set once `data` is out of reach
        self.size = 0
        self.checksum: int | None = None

    @property
    def tensor(self) -> Tensor:
        assert isinstance(self.data, Tensor)
        return self.data

    @property
    def shape(self) -> Any:
        return (self.layout or self.tensor).shape

    @property
    def is_offloaded(self) -> bool:
        return type(self.data) is Offloaded

    @property
    def is_shielded(self) -> bool:
        return self.address != 0

    @property
    def is_expecting(self) -> bool:
        return bool(self.watches) and self.watches[0][1] is None

    def describe(self) -> str:
        return describe(self.layout or self.tensor)

    def shield(self, storage: UntypedStorage) -> None:
        """Have every recorder preserve the present contents before it lets an op write to `storage`."""
        self.address, self.size = id(storage), storage.nbytes()
        _unsorted.add(weakref.ref(self, _unsorted.discard))

    def _unshield(self) -> None:
        self.address = self.size = 0

    def watch(self, alias: Tensor) -> None:
        if self.is_shielded:
            self.watches.append((alias, version(alias)))

    def is_stale(self) -> bool:
        for watch, seen in self.watches:  # noqa: SIM110, as a generator costs more than the test
            if seen is not None and version(watch) != seen:
                return True
        return False

    def is_freed(self) -> bool:
        return self.size > 0 and self.tensor.untyped_storage().nbytes() < self.size

    def check_not_freed(self) -> None:
        if self.is_freed():
            raise RematError(
                f"the memory of a {self.describe()}, used at {self.site}, was freed, so the backward pass "
                "cannot recompute from it. If FSDP shards it, put remat inside each FSDP unit and not around "
                "any, as ftcheck.remat_modules does."
            )

    def contents(self) -> Tensor:
        """The tensor as it was when it was kept."""
        if not self.patches:
            return self.tensor
        storage = copy_storage(self.tensor)
        for layout, before in reversed(self.patches):
            layout.view(storage).copy_(before)
        return layout_of(self.tensor, kind_of(self.tensor)).view(storage)

    def replace(self, copy: Tensor) -> None:
        """Hold a private copy from now on."""
        self._unshield()
        self.data, self.patches, self.watches = copy, (), [(copy, version(copy))]

    def snapshot(self) -> None:
        self.replace(copy_view(self.contents()))

    def expect_write(self, patch: Patch | None) -> None:
        """Outlast a write by remembering what it overwrites. `stamp` must follow."""
        self.patches += (patch,) if patch else ()
        self.watches = [(watch, None) for watch, _ in self.watches]

    def stamp(self, counters: Iterable[Tensor]) -> None:
        """Start to watch for writes that no recorder sees, through these other counters too."""
        watches = [*self.watches, *((counter, None) for counter in counters)]
        self.watches = [(watch, version(watch) if seen is None else seen) for watch, seen in watches]

    def offload(self, hooks: Hooks, done: dict[object, Offloaded]) -> None:
        """Hand the tensor to the user's hooks, unless `done` shows that they have it already."""
        tensor, key = self.tensor, None
        if (kind := kind_of(tensor)).dense:
            with Bare():
                tensor = self.contents()
                self.watches = [(counter_of(watch), seen) for watch, seen in self.watches]
            self.layout = layout_of(tensor, kind)
            key = weakref.ref(tensor.untyped_storage()), self.layout
        else:
            self.watches = []
        self._unshield()
        self.data, self.patches = done.get(key) or Offloaded(tensor, hooks), ()
        if key is not None:
            done[key] = self.data

    def bring_back(self, loaded: Loaded) -> None:
        """Run the user's unpack hook, if there is one. It may use autograd, so this cannot be `Bare`."""
        if isinstance(self.data, Offloaded) and self.data not in loaded:
            with down_to(0), WithoutModes():
                loaded[self.data] = self.data.unpack(self.data.packed).detach()

    def load(self, loaded: Loaded) -> Tensor:
        if self.is_stale():
            raise_modified(self.describe(), self.site)
        if isinstance(self.data, Offloaded):
            return loaded[self.data]
        self.check_not_freed()
        return self.contents()

    def load_storage(self, loaded: Loaded) -> Tensor:
        """As `load`, for a tensor that stands for its whole storage. Hooks may have laid it out anew."""
        tensor = self.load(loaded)
        return tensor if self.layout is None else self.layout.conform(tensor)


class _Reader(weakref.ref[Kept]):
    __slots__ = ("address",)
    address: int


# All that is shielded. Shared by all recorders, since one region may write to what an earlier one keeps.
_readers: dict[int, set[_Reader]] = {}  # by the id of a storage
_unsorted: set[weakref.ref[Kept]] = set()  # since the last write, as most programs make none
_lock = threading.RLock()


def _forget(reader: _Reader) -> None:
    with _lock:
        if (readers := _readers.get(reader.address)) is not None:
            readers.discard(reader)
            if not readers:
                _readers.pop(reader.address, None)


def _sort_readers() -> None:
    with suppress(KeyError):  # a finalizer on another thread may take the last one
        while _unsorted:
            if (kept := _unsorted.pop()()) is not None and kept.is_shielded:
                reader = _Reader(kept, _forget)
                reader.address = kept.address
                _readers.setdefault(kept.address, set()).add(reader)


def readers_of(storage: UntypedStorage) -> list[Kept]:
    """The shielded tensors that a write to `storage` would spoil."""
    with _lock:
        _sort_readers()
        readers = [reader() for reader in list(_readers.get(id(storage), ()))]
    return [kept for kept in readers if kept and kept.is_shielded and not (kept.is_stale() or kept.is_freed())]
