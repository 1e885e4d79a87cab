"""The store of a run that can be resumed. Beside its checkpoints it keeps the ys and the running cotangents."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import filelock
from torch import Tensor

from ftcheck._control.stores.files import VERSION, Files, Record, cannot_write
from ftcheck._control.stores.folder import FolderStore, Naming
from ftcheck._control.stores.memory import Checkpoint
from ftcheck._util.state import RandomState
from ftcheck.errors import RematError

SAVES = 25  # of the cotangents in one backward pass, and of the list of batches

_open = weakref.WeakValueDictionary[Path, "RunStore"]()  # the runs that this process is in


class StepDigest(NamedTuple):
    """How a step is known again. Another release may write its graphs otherwise, and goes by the probe."""

    release: str
    graphs: str
    probe: str

    def is_like(self, other: "StepDigest") -> bool:
        return self.graphs == other.graphs or (self.release != other.release and self.probe == other.probe)


class RunStore(FolderStore):
    """It has its folder to itself, for as long as it is open. `first` is the checkpoint of step 0."""

    def __init__(self, parent: Path, inputs: str, step: StepDigest, naming: Naming, first: Checkpoint) -> None:
        found = (folder for folder in sorted(parent.glob(f"scan-{inputs}-*")) if _has_step(folder, step))
        folder = next(found, parent / f"scan-{inputs}-{step.graphs[:8]}")
        if (earlier := _open.get(folder)) is not None:  # an equal call, whose graph or traceback is still held
            earlier.close(has_failed=True)
        self._lock, self._step = _locked(folder), step
        super().__init__(folder, naming, is_kept=True)
        _open[folder] = self
        self._batches: list[str] = []  # a digest for each step
        self._saved = 0  # the steps whose ys are in files
        self.push(first)
        if (record := self.files.read("run")) is not None and _has_step(folder, step):
            self.run, self._batches = record.facts["run"], record.facts["batches"]
            self.steps = self.files.names("carry")
        else:
            self.files.clear()
            self._write_what_it_is()

    def close(self, has_failed: bool) -> None:
        if _open.get(self.files.folder) is not self:
            return
        del _open[self.files.folder]
        super().close(has_failed)
        self._lock.release()
        if not has_failed:
            with suppress(OSError):
                Path(self._lock.lock_file).unlink(missing_ok=True)
                self.files.folder.rmdir()

    def _write_what_it_is(self) -> None:
        self.write("run", {}, batches=self._batches, step=self._step._asdict())

    # Its batches.

    def list_batches(self, length: int, digest_at: Callable[[int], str]) -> None:
        """Before the first step, so that a batch of the wrong shape does not wait for hours."""
        while (listed := len(self._batches)) < length:
            self._batches += map(digest_at, range(listed, min(listed + length // SAVES + 1, length)))
            self._write_what_it_is()
        self.files.wait()

    def other_batch(self, steps: Iterable[int], digest_at: Callable[[int], str]) -> int | None:
        """The first of these steps whose batch is not the one that was listed."""
        return next((t for t in steps if digest_at(t) != self._batches[t]), None) if self._batches else None

    # Its forward pass. `part` gives the ys of the steps from one to another, by place.

    def load_ys(self, part: Callable[[int, int], Mapping[int, Tensor]]) -> None:
        """Fill in the ys that it has, and drop the checkpoints that lie beyond them."""
        for end in self.files.names("ys"):
            record = self.read(f"ys-{end}")
            if record is not None and record.facts["start"] <= self._saved < end:
                stacked = part(record.facts["start"], end)
                for place, ys in self.naming.placed(record).items():
                    stacked[place].copy_(ys)
                self._saved = end
        self.drop_from(self._saved + 1)

    def go_on_from(self, t: int) -> None:
        self._saved = t

    def unsaved(self, t: int) -> range:
        """Which of the first `t` steps have no file for their ys."""
        return range(self._saved, t)

    def save_forward(self, checkpoint: Checkpoint, part: Callable[[int, int], Mapping[int, Tensor]]) -> None:
        self.write(f"ys-{checkpoint.t}", self.naming.named(part(self._saved, checkpoint.t)), start=self._saved)
        self._saved = checkpoint.t
        self.push(checkpoint)

    def set_aside(self, t: int) -> None:
        """Take the last carry of the loop off the stack. Its file stays, for the next start."""
        self.steps = [step for step in self.steps if step != t]

    def drop_from(self, t: int) -> None:
        while self.steps and self.steps[-1] >= t:
            self.drop()

    # Its backward pass, which is known by a digest of its inputs and by its step.

    def steps_left(self) -> int | None:
        """Of any backward pass that has begun."""
        return None if (record := self.read("backward")) is None else int(record.facts["left"])

    def load_backward(self, inputs: str, step: StepDigest) -> Record | None:
        if (record := self.read("backward")) is None or record.facts["backward"] != inputs:
            return None
        return record if step.is_like(StepDigest(**record.facts["step"])) else None

    def save_backward(
        self, inputs: str, step: StepDigest, left: int, tensors: dict[str, Tensor], random: RandomState | None
    ) -> None:
        self.write("backward", tensors, random, left=left, backward=inputs, step=step._asdict())
        self.files.wait()  # the next step adds to the totals


def _locked(folder: Path) -> filelock.BaseFileLock:
    lock = filelock.FileLock(folder / "lock", thread_local=False)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise RematError(
            f"scan: another process is in the middle of this very run, in {folder}. Wait for it, or give each "
            "process a folder of its own."
        ) from None
    except OSError as error:
        raise cannot_write(folder, error) from error
    return lock


def _has_step(folder: Path, step: StepDigest) -> bool:
    with closing(Files(folder)) as files:
        if (version := files.version_of("run")) is not None and version > VERSION:
            raise RematError(
                f"scan: the files in {folder} have version {version}, and this ftcheck reads up to {VERSION}. "
                "Upgrade it, or choose another folder as offload."
            )
        return (record := files.read("run")) is not None and step.is_like(StepDigest(**record.facts["step"]))
