"""What one backward pass has recomputed and not yet used.

Each thread of each backward has its own `Task`, so backwards that share a graph share no state.
The engine holds the only reference, and so drops it however the backward ends.
"""

import heapq
import threading
import weakref
from collections import defaultdict

from torch import Tensor

from ftcheck._tape.memory.kept import Loaded
from ftcheck._tape.ops import settings
from ftcheck._tape.regions import Claim
from ftcheck._tape.tape import Value, tick
from ftcheck._torch.autograd import after_backward, graph_task_id
from ftcheck._torch.tensors import record_stream, version


class Replayed:
    """A tensor on the storage of a value. It lives for as long as a claim waits for it."""

    __slots__ = ("__weakref__", "base", "is_private", "stream", "task", "version")

    def __init__(self, base: Tensor, task: int, is_private: bool) -> None:
        self.base, self.task, self.is_private = base, task, is_private
        self.version = version(base)
        self.stream = None if base.is_cpu else settings.current_stream(base.device)

    def is_intact(self) -> bool:
        """False once a backward formula has written to it."""
        return version(self.base) == self.version

    def use(self) -> Tensor:
        if self.stream is not None and (other := settings.wait_for(self.stream)) is not None:
            record_stream(self.base, other)
        return self.base


class Task:
    """The copies that one thread of one backward has made, each held until its claims are released."""

    def __init__(self) -> None:
        self.id, self.has_warned = tick(), False
        self.loaded: Loaded = weakref.WeakKeyDictionary()
        self._ready: dict[int, object] = {}  # by the claim's serial number
        self._newest: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # a heap for each thread

    def hold(self, claim: Claim, held: object) -> None:
        self._ready[claim.serial] = held
        heapq.heappush(self._newest[claim.claim_list.region.thread], (-claim.order, claim.serial))

    def ready_for(self, claim: Claim) -> Replayed | None:
        held = self._ready.get(claim.serial)
        return held if isinstance(held, Replayed) and held.is_intact() else None

    def copy_of(self, value: Value) -> Replayed | None:
        copy: Replayed | None = value.replayed() if value.replayed else None
        return copy if copy is not None and copy.task == self.id and copy.is_intact() else None

    def release(self, claim: Claim) -> None:
        self._ready.pop(claim.serial, None)
        claim.task = self.id

    def release_after(self, claim: Claim) -> None:
        """The engine runs one thread's nodes newest first, so it has skipped any that are newer."""
        newest = self._newest[claim.claim_list.region.thread]
        while newest and -newest[0][0] > claim.order:
            self._ready.pop(heapq.heappop(newest)[1], None)

    def finish(self) -> None:
        self._ready.clear()
        self.loaded.clear()


_tasks: weakref.WeakValueDictionary[tuple[int, int], Task] = weakref.WeakValueDictionary()


def current_task() -> Task:
    """Outside a backward, as for `grad_fn._saved_self`, a task that ends with its last reference."""
    key = graph_task_id(), threading.get_ident()
    task = _tasks.get(key)
    if task is None:
        task = Task()
        if key[0] >= 0:
            _tasks[key] = task
            after_backward(task.finish)
    return task
