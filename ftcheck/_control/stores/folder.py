"""The store that keeps checkpoints in files."""

import secrets
import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ftcheck._control.stores.files import Files, Record, cannot_write
from ftcheck._control.stores.memory import Checkpoint, Store
from ftcheck._util.state import RandomState


class Naming(NamedTuple):
    """How the tensors of one sweep are called in a file, and how they come back."""

    names: dict[int, str]  # by place
    devices: dict[int, torch.device]
    random: Callable[[], RandomState]  # a state of the right generators

    def named(self, tensors: Mapping[int, Tensor | None], prefix: str = "") -> dict[str, Tensor]:
        return {prefix + self.names[place]: tensor for place, tensor in tensors.items() if tensor is not None}

    def placed(self, record: Record, prefix: str = "") -> dict[int, Tensor]:
        found = {place: record.tensors.get(prefix + name) for place, name in self.names.items()}
        return {place: tensor.to(self.devices[place]) for place, tensor in found.items() if tensor is not None}

    def state_in(self, record: Record) -> RandomState | None:
        if "random" not in record.tensors:
            return None
        (state := self.random()).unpack(record.tensors["random"])
        return state


class FolderStore(Store):
    """It holds one checkpoint in memory: the one that it is writing, or the next, which it reads ahead.

    The bottom one is the first carry, and needs no file. So a damaged file costs only some steps.
    """

    def __init__(self, folder: Path, naming: Naming, is_kept: bool = False) -> None:
        """`folder` is its own. With `is_kept`, the files stay unless the run succeeds."""
        super().__init__()
        self.files, self.naming, self.steps = Files(folder), naming, list[int]()
        self.run = secrets.token_hex(8)  # in every record, so that no other run's is taken for one of them
        self._is_kept = is_kept
        self._finalizer = weakref.finalize(self, _close, self.files, not is_kept)

    @classmethod
    def within(cls, parent: Path, naming: Naming) -> "FolderStore":
        try:
            parent.mkdir(parents=True, exist_ok=True)
            return cls(Path(tempfile.mkdtemp(prefix="scan-", dir=parent)), naming)
        except OSError as error:
            raise cannot_write(parent, error) from error

    def write(
        self, name: str, tensors: dict[str, Tensor], random: RandomState | None = None, **facts: Any
    ) -> None:
        states = {} if random is None else {"random": random.packed()}
        self.files.write(name, {"run": self.run, "name": name, **facts}, tensors | states)

    def read(self, name: str) -> Record | None:
        record = self.files.read(name)
        return (
            record
            if record and (record.facts.get("run"), record.facts.get("name")) == (self.run, name)
            else None
        )

    def __len__(self) -> int:
        return len(self._stack) + len(self.steps)

    def push(self, checkpoint: Checkpoint) -> None:
        if not checkpoint.t:
            return super().push(checkpoint)
        first = [self.naming.names[place] for place, tensor in checkpoint.carry.items() if tensor is None]
        self.write(f"carry-{checkpoint.t}", self.naming.named(checkpoint.carry), checkpoint.random, first=first)
        self.steps.append(checkpoint.t)

    def top(self) -> Checkpoint:
        while self.steps and (record := self.read(f"carry-{self.steps[-1]}")) is None:
            self.drop()
        if not self.steps:
            return super().top()
        assert record is not None
        first = {place: None for place, name in self.naming.names.items() if name in record.facts["first"]}
        return Checkpoint(self.steps[-1], first | self.naming.placed(record), self.naming.state_in(record))

    def drop(self) -> None:
        if not self.steps:
            return super().drop()
        self.files.remove(f"carry-{self.steps.pop()}")

    def read_ahead(self) -> None:
        if self.steps:
            self.files.start_reading(f"carry-{self.steps[-1]}")

    def settle(self, unshared: Callable[[Iterable[Tensor | None]], list[Tensor | None]]) -> None:
        self.files.wait()

    def close(self, has_failed: bool) -> None:
        self.is_closed = True
        if self._finalizer.detach():
            _close(self.files, not (has_failed and self._is_kept))


def _close(files: Files, removes: bool) -> None:
    files.close()
    if removes:
        files.clear()
        with suppress(OSError):  # someone else has put a file there
            files.folder.rmdir()
