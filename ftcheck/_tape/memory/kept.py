"""Tensors that are held rather than recomputed, and their defence against later writes.

Saved-tensor hooks turn off autograd's version check, so it is done here. A write that a recorder
sees coming costs a copy. One that it does not see is an error when the tensor is next needed, by its version
counter or its checksum.
"""

import threading
import weakref
from collections.abc import Iterable, MutableMapping
from contextlib import suppress
from typing import Any, NoReturn

from torch import Tensor, UntypedStorage

from ftcheck._tape.memory.checksums import Checksum, needs_a_checksum, raise_overwritten
from ftcheck._tape.memory.layout import Layout, copy_storage, copy_view, layout_of
from ftcheck._torch.autograd import Hooks
from ftcheck._torch.dispatch import Bare, WithoutModes
from ftcheck._torch.functorch import down_to
from ftcheck._torch.tensors import counter_of, kind_of, owner_count, version
from ftcheck._util.sites import Site
from ftcheck._util.sizes import describe
from ftcheck.errors import RematError

Patch = tuple[Layout, Tensor]  # a slice of a storage, and what it held before a write


def raise_modified(what: str, site: Site) -> NoReturn:
    raise RematError(
        f"a {what} that the backward pass needs was modified by an inplace operation after its use at "
        f"{site}. Make that write out of place, write to a clone(), or move it after the backward pass."
    )


class Offloaded:
    """A tensor in the hands of the user's saved-tensor hooks."""

    __slots__ = ("__weakref__", "packed", "storage", "unpack")

    def __init__(self, tensor: Tensor, hooks: Hooks) -> None:
        pack, self.unpack = hooks
        self.packed = pack(tensor)
        self.storage = weakref.ref(tensor.untyped_storage()) if kind_of(tensor).dense else lambda: None


# What one backward has brought back. torch's checkpoint allows just one unpack of each tensor.
Loaded = MutableMapping[Offloaded, Tensor]


class Kept:
    """A tensor held by reference, as autograd would hold it."""

    __slots__ = (
        "__weakref__",
        "address",
        "checksum",
        "counters",
        "crc",
        "data",
        "layout",
        "patches",
        "site",
        "size",
    )

    def __init__(self, tensor: Tensor, site: Site, counter: Tensor | None) -> None:
        self.data: Tensor | Offloaded = tensor
        self.site = site
        # Tensors that share a version counter with it, each with the version to expect, once that is known.
        self.counters: list[tuple[Tensor, int | None]] = []
        if counter is not None:
            self.counters.append((counter, version(counter)))
        self.patches: tuple[Patch, ...] = ()
        self.address = 0  # the id of its storage, while it is protected
        self.layout: Layout | None = None  # set once `data` is out of reach
        self.size = 0
        self.crc: int | None = None
        self.checksum: Checksum | None = None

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
    def is_protected(self) -> bool:
        return self.address != 0

    @property
    def awaits_versions(self) -> bool:
        return bool(self.counters) and self.counters[0][1] is None

    def describe(self) -> str:
        return describe(self.layout or self.tensor)

    def protect(self, storage: UntypedStorage) -> None:
        """Have every recorder preserve the present contents before it lets an op write to `storage`."""
        self.address, self.size = id(storage), storage.nbytes()
        _unsorted.add(weakref.ref(self, _unsorted.discard))

    def _unprotect(self) -> None:
        self.address = self.size = 0

    def expect_other_owners(self) -> None:
        """For a result that has left its region, whose caller may then write to it unseen."""
        own = {id(tensor) for tensor in (self.tensor, *(counter for counter, _ in self.counters))}
        if self.is_protected and owner_count(self.tensor) > len(own) and needs_a_checksum(self.tensor, False):
            self.checksum = Checksum(self.contents())

    def add_counter(self, alias: Tensor) -> None:
        if self.is_protected:
            self.counters.append((alias, version(alias)))

    def is_stale(self) -> bool:
        return any(seen is not None and version(counter) != seen for counter, seen in self.counters)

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
        self._unprotect()
        self.data, self.patches, self.counters = copy, (), [(copy, version(copy))]

    def snapshot(self) -> None:
        self.replace(copy_view(self.contents()))

    def expect_write(self, patch: Patch | None) -> None:
        """Outlast a write by remembering what it overwrites. `read_versions` must follow."""
        self.patches += (patch,) if patch else ()
        self.counters = [(counter, None) for counter, _ in self.counters]

    def read_versions(self, others: Iterable[Tensor]) -> None:
        """From now on a write that no recorder sees is an error, through these other counters too."""
        counters = [*self.counters, *((counter, None) for counter in others)]
        self.counters = [(counter, version(counter) if seen is None else seen) for counter, seen in counters]

    def offload(self, hooks: Hooks, done: dict[object, Offloaded]) -> None:
        """Hand the tensor to the user's hooks, unless `done` shows that they have it already."""
        tensor, key = self.tensor, None
        if (kind := kind_of(tensor)).dense:
            with Bare():
                tensor = self.contents()
                self.counters = [(counter_of(counter), seen) for counter, seen in self.counters]
            self.layout = layout_of(tensor, kind)
            key = weakref.ref(tensor.untyped_storage()), self.layout
        else:
            self.counters = []
        self._unprotect()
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
            tensor = loaded[self.data]
            # Only a hook that has kept the very memory leaves it open to writes.
            if self.checksum is None or self.data.storage() is not tensor.untyped_storage():
                return tensor
        else:
            self.check_not_freed()
            tensor = self.contents()
        if self.checksum is not None and not self.checksum.matches(tensor):
            raise_overwritten(f"the {self.describe()} that is used at {self.site}")
        return tensor

    def load_storage(self, loaded: Loaded) -> Tensor:
        """As `load`, for a tensor that stands for its whole storage. Hooks may have laid it out anew."""
        tensor = self.load(loaded)
        return tensor if self.layout is None else self.layout.conform(tensor)


# All that is protected. Shared by all recorders, since one region may write to what an earlier one keeps.
_readers: weakref.WeakKeyDictionary[UntypedStorage, weakref.WeakSet[Kept]] = weakref.WeakKeyDictionary()
_unsorted: set[weakref.ref[Kept]] = set()  # since the last write, as most programs make none
_lock = threading.RLock()


def readers_of(storage: UntypedStorage) -> list[Kept]:
    """The protected tensors that a write to `storage` would spoil."""
    with _lock:
        with suppress(KeyError):  # a finalizer on another thread may take the last one
            while _unsorted:
                if (new := _unsorted.pop()()) is not None and new.is_protected:
                    _readers.setdefault(new.tensor.untyped_storage(), weakref.WeakSet()).add(new)
        readers = list(_readers.get(storage, ()))  # a weak set puts off removals while it is read
    return [kept for kept in readers if kept.is_protected and not (kept.is_stale() or kept.is_freed())]
