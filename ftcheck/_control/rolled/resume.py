"""Sweeps that leave enough in their files to go on after the process has been killed.

Files are believed only if all that decides their contents is the same:

1. The bytes of the loop's inputs, the first batch of each stream and the generators name the folder.
2. The step is known by its graphs. Another release may write those otherwise, so for files from one, it is
   known by what it computes from the first carry.
3. Each batch is known by its checksum. Those that a backward pass is still to fetch are compared at its end.
4. A backward pass is known by the bytes of its cotangents, and by its graphs.
"""

import functools
import hashlib
import json
import weakref
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import filelock
import torch
from torch import Tensor

from ftcheck._control.rolled.plan import StepGraph
from ftcheck._control.rolled.sweeps import ByPlace, Sweeps, Totals
from ftcheck._control.stores.files import VERSION, Files, buffer_of, cannot_write
from ftcheck._control.stores.folder import FolderStore, Naming
from ftcheck._control.stores.memory import Checkpoint, Store
from ftcheck._control.stream import FETCH, Stream, stream_of
from ftcheck._graph.passes import nodes
from ftcheck._tape.memory.layout import bytes_of
from ftcheck.errors import RematError

_SAVES = 25  # of the cotangents in one backward pass, and of the list of batches
_PIECE = 2**20  # bytes that are hashed at a time

_open = weakref.WeakValueDictionary[Path, "_RunStore"]()  # the runs that this process is in


def _digest(*contents: object) -> str:
    return hashlib.sha256(json.dumps(contents).encode()).hexdigest()


def _digest_of(tensor: Tensor) -> str:
    found = hashlib.sha256(json.dumps([str(tensor.dtype), tensor.shape]).encode())
    for piece in bytes_of(tensor).split(_PIECE):
        copy = piece.to("cpu", copy=True)  # a pointer into the original would spring its tripwire
        found.update(buffer_of(copy))
    return found.hexdigest()


@functools.cache
def _release() -> str:
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    return _digest(torch.__version__, *(hashlib.sha256(path.read_bytes()).hexdigest() for path in sources))


def _digest_of_graphs(graphs: Iterable[StepGraph]) -> str:
    return _digest(*(graph.executable and graph.executable.graph.digest for graph in dict.fromkeys(graphs)))


class _StepDigest(NamedTuple):
    """How a step is known again, by rule 2."""

    release: str
    graphs: str
    probe: str = ""

    def is_like(self, other: "_StepDigest") -> bool:
        return self.graphs == other.graphs or (self.release != other.release and self.probe == other.probe)


class _RunStore(FolderStore):
    """It has its folder to itself, for as long as it is open."""

    def __init__(self, folder: Path, naming: Naming) -> None:
        self._lock = filelock.FileLock(folder / "lock", thread_local=False)
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise RematError(
                f"scan: another process is in the middle of this very run, in {folder}. Wait for it, or give "
                "each process a folder of its own."
            ) from None
        except OSError as error:
            raise cannot_write(folder, error) from error
        super().__init__(folder, naming, is_kept=True)
        _open[folder], self.batches, self.backward, self.saved_ys = self, list[str](), "", 0

    def close(self, has_failed: bool) -> None:
        _open.pop(self.files.folder, None)
        super().close(has_failed)
        self._lock.release()
        if not has_failed:
            with suppress(OSError):
                Path(self._lock.lock_file).unlink(missing_ok=True)
                self.files.folder.rmdir()


class ResumableSweeps(Sweeps):
    """Each rule above is marked where it applies."""

    @functools.cached_property
    def _streams(self) -> dict[int, tuple[Stream, list[int]]]:
        """By the place of its handle: each stream, and its index at each step."""
        inputs, found = nodes.inputs_of(self._step.graph.module.graph), {}
        for node in (node for node in self._step.graph.nodes if node.target is FETCH):
            if all(source in inputs for source in node.all_input_nodes):
                handle, index = (self._step.operand_of(inputs.index(source)) for source in node.all_input_nodes)
                if handle in self._shared and index in self._xs:
                    indices = self._xs[index].tolist()
                    found[handle] = (
                        stream_of(self._shared[handle]),
                        indices[::-1] if self._span.reverse else indices,
                    )
        return found

    def _batches(self, steps: Iterable[int]) -> list[str]:
        streams = self._streams.values()
        return [_digest(*sorted(f"{stream.checksum(at[t]):x}" for stream, at in streams))[:16] for t in steps]

    def new_store(self) -> Store:
        span, draws = self._span, self._step.graph.draws
        assert span.offload is not None and span.offload.folder is not None
        is_input = lambda place: self._places.is_operand(place) and place not in self._streams
        operands = [_digest_of(tensor) for place, tensor in self._given.items() if is_input(place)]
        random = _digest_of(self._step.new_draws().now().packed()) if draws else None
        inputs = _digest(span.length, span.reverse, sorted(operands), self._batches([0]), random)[:24]  # rule 1
        step = _StepDigest(_release(), _digest(operands, _digest_of_graphs(self._plan.forward)), self._probe())
        parent = span.offload.folder.expanduser().absolute()
        found = (folder for folder in sorted(parent.glob(f"scan-{inputs}-*")) if _has_step(folder, step))
        if (folder := next(found, parent / f"scan-{inputs}-{step.graphs[:8]}")) in _open:
            return super().new_store()  # the first of two equal calls is the one that can be resumed
        store = _RunStore(folder, self._naming())
        try:
            if (record := store.files.read("run")) is not None and _has_step(folder, step):
                store.run, store.batches = record.facts["run"], record.facts["batches"]
                store.push(self._checkpoint(0, self._init))
                store.steps = store.files.names("carry")
            else:
                store.files.clear()
                store.write("run", {}, batches=[], step=step._asdict())
            self._list_batches(store, step)
        except BaseException:
            store.close(has_failed=True)
            raise
        return store

    def _list_batches(self, store: _RunStore, step: _StepDigest) -> None:
        """Before the first step, so that a batch of the wrong shape does not wait for hours."""
        length = self._span.length if self._streams else 0
        while (listed := len(store.batches)) < length:
            store.batches += self._batches(range(listed, min(listed + length // _SAVES + 1, length)))
            store.write("run", {}, batches=store.batches, step=step._asdict())
        store.files.wait()

    def _probe(self) -> str:
        """What the first, a middle and the last step compute in a row."""
        carry, results, length = self._init, list[str](), self._span.length
        with self._step.new_draws().now().rewound():
            for graph, t in zip(self._plan.forward, (0, length // 2, length - 1), strict=False):
                outputs = (caller := self._callers[graph])(carry, t)
                results += map(_digest_of, outputs)
                carry = {place: outputs[i].contiguous() for i, place in caller.handed_on}
        return _digest(sorted(results))

    def _check_batches(self, store: _RunStore, steps: Iterable[int]) -> None:
        """Rule 3."""
        for t in steps if self._streams else ():
            if self._batches([t]) != [store.batches[t]]:
                raise RematError(
                    f"scan: the files in {store.files.folder} are those of a run with another batch at step "
                    f"{self._span.index_of(t)} of its stream. Delete that folder, or choose another as offload."
                )

    def _start_forward(self, store: Store | None, ys: ByPlace) -> tuple[int, ByPlace]:
        if not (isinstance(store, _RunStore) and store):
            return super()._start_forward(store, ys)
        for end in store.files.names("ys"):
            record = store.read(f"ys-{end}")
            if record is not None and record.facts["start"] <= store.saved_ys < end:
                for place, part in store.naming.placed(record).items():
                    self._part_of(ys[place], record.facts["start"], end).copy_(part)
                store.saved_ys = end
        while store.steps and store.steps[-1] > store.saved_ys:
            store.drop()
        first, carry = (top := store.top()).t, self._carry_at(top)
        begun = store.read("backward") if first == self._span.length else None
        self._check_batches(store, range(begun.facts["left"] if begun else 0, first))
        if first == self._span.length:
            store.steps.pop()  # its file stays
        else:
            store.saved_ys = first
        return first, carry

    def _part_of(self, stacked: Tensor, start: int, end: int) -> Tensor:
        return stacked[len(stacked) - end : len(stacked) - start] if self._span.reverse else stacked[start:end]

    def _lay_down(self, store: Store, t: int, carry: ByPlace, ys: ByPlace) -> None:
        if isinstance(store, _RunStore) and store:
            if t <= store.saved_ys:
                return
            self._check_batches(store, range(store.saved_ys, t))
            parts = {place: self._part_of(stacked, store.saved_ys, t) for place, stacked in ys.items()}
            store.write(f"ys-{t}", store.naming.named(parts), start=store.saved_ys)
            store.saved_ys = t
        super()._lay_down(store, t, carry, ys)

    def _end_forward(self, store: Store | None, carry: ByPlace, ys: ByPlace) -> None:
        if isinstance(store, _RunStore) and store.saved_ys < self._span.length:
            self._lay_down(store, self._span.length, carry, ys)
            store.steps.pop()  # its file stays

    def _start_backward(
        self, store: Store, graphs: Sequence[StepGraph], flowing: ByPlace, totals: Totals
    ) -> tuple[int, ByPlace, Checkpoint | None]:
        left, end = self._span.length, None
        if isinstance(store, _RunStore):
            given = [_digest_of(tensor) for place, tensor in self._given.items() if place not in self._streams]
            store.backward = _digest(given, sorted(self._places.results))  # rule 4
            record, self._step_back = store.read("backward"), _StepDigest(_release(), _digest_of_graphs(graphs))
            is_ours = record is not None and record.facts["backward"] == store.backward
            if record is not None and is_ours and self._step_back.is_like(_StepDigest(**record.facts["step"])):
                left, flowing = record.facts["left"], store.naming.placed(record, "cotangent ")
                end = Checkpoint(self._span.length, {}, store.naming.state_in(record))
                for place, total in store.naming.placed(record, "total ").items():
                    totals.resume(place, total, self._places.meta_of(place, ()).dtype)
            store.steps = [t for t in store.steps if t < self._span.length]
            while store.steps and store.steps[-1] >= left:
                store.drop()
        return left, flowing, end

    def _after_backward(self, store: Store, t: int, flowing: ByPlace, totals: Totals, end: Checkpoint) -> None:
        super()._after_backward(store, t, flowing, totals, end)
        if not isinstance(store, _RunStore):
            return
        if not t:
            self._check_batches(store, range(self._span.length))
        elif t % max(self._span.length // _SAVES, 1) == 0:
            tensors = store.naming.named(flowing, "cotangent ") | store.naming.named(totals.found, "total ")
            facts = {"left": t, "backward": store.backward, "step": self._step_back._asdict()}
            store.write("backward", tensors, end.random, **facts)
            store.files.wait()  # the next step adds to the totals


def _has_step(folder: Path, step: _StepDigest) -> bool:
    with closing(Files(folder)) as files:
        if (version := files.version_of("run")) is not None and version > VERSION:
            raise RematError(
                f"scan: the files in {folder} have version {version}, and this ftcheck reads up to {VERSION}. "
                "Upgrade it, or choose another folder as offload."
            )
        return (record := files.read("run")) is not None and step.is_like(_StepDigest(**record.facts["step"]))
