"""Decide what to recompute when the backward pass asks for a value that is gone.

One replay serves several claims of one list, so that no op runs twice for one backward:

1. It serves the claim that was asked for. If this backward has had that one before, because a formula
   reads its saved tensors twice, it serves no other.
2. It serves newer claims of the same autograd node, which may unpack its older tensor first.
3. It serves each older claim that was made after its first op, and so could share one. Hence the parts
   of a region that a policy has cut apart are recomputed apart.
4. It serves none across a boundary that `memory_budget` has set.
5. A claim whose memory is still alive is served by holding on to that memory.
6. If it leaves no claim for later, the region's inputs are released.
"""

import weakref
from bisect import bisect_right
from contextlib import nullcontext

from torch import Tensor

from ftcheck._tape.regions import Claim, SavedClaim
from ftcheck._tape.replay import Replay
from ftcheck._tape.storages import Storages
from ftcheck._tape.tape import Value
from ftcheck._tape.tasks import Replayed, Task
from ftcheck._torch.dispatch import Bare


def provide(claim: Claim, task: Task, storages: Storages | None) -> Replayed:
    """The value of `claim`. It stays with `task` until the claim is released."""
    if (ready := task.ready_for(claim)) is None:
        _Request(claim, task, storages).serve()
        ready = task.ready_for(claim)
        assert ready is not None
    return ready


class _Request:
    """One claim that was asked for, and the others that its replay serves."""

    def __init__(self, asked: Claim, task: Task, storages: Storages | None) -> None:
        self.asked, self.task, self.storages, self.claims = asked, task, storages, asked.claim_list
        self.wanted: list[tuple[Claim, Value]] = []
        self.values: dict[Value, Tensor] = {}

    def serve(self) -> None:
        replay = Replay(self.storages, self.values, self._is_source)
        with Bare() if self.storages else nullcontext():
            newest, is_last = self._choose(replay)
        self.task.release_after(newest)
        replay.bring_back(self.task.loaded)
        if self.claims.inputs:
            self._get_inputs(replay)
        if is_last:  # rule 6
            for claim in self.claims.inputs.values():
                self.task.release(claim)
        with Bare():
            replay.load_kept(self.task.loaded)
            replay.run({value for _, value in self.wanted}, self.task.loaded)
        if (observer := self.claims.region.observer) is not None:
            observer.replayed(self.claims.region, list(replay.nodes))
        self._publish(replay)

    def _choose(self, replay: Replay) -> tuple[Claim, bool]:
        """Fill the replay. Returns the newest claim in it, and whether it leaves none for later."""
        asked, claims, orders = self.asked, self.claims.claims, self.claims.orders
        again = asked.task == self.task.id
        self._want(asked, replay)
        if again:  # rule 1
            return asked, False
        newest, boundaries = asked, self.claims.region.boundaries
        segment = bisect_right(boundaries, asked.order)
        floor = boundaries[segment - 1] if segment else 0  # rule 4
        # Under a transform, positions do not show which claims share a node, so rule 2 takes them all.
        by_position = self.claims.level == 0 or segment < len(boundaries)
        for index in range(asked.index + 1, len(claims)):
            if (claim := self._unserved(index)) is None or (by_position and claim.position != asked.position):
                break
            self._want(newest := claim, replay)
        index = asked.index - 1
        while index >= 0 and orders[index] >= max(min(replay.oldest, asked.order), floor):  # rule 3
            if (claim := self._unserved(index)) is not None:
                self._want(claim, replay)
            index -= 1
        return newest, bool(self.claims.inputs) and not any(map(self._unserved, range(index + 1)))

    def _unserved(self, index: int) -> Claim | None:
        claim = self.claims.claims[index]()
        return claim if claim is not None and claim.task != self.task.id else None

    def _want(self, claim: Claim, replay: Replay) -> None:
        claim.task = self.task.id
        memory = claim.live_memory() if isinstance(claim, SavedClaim) else None
        if memory is not None and claim is not self.asked:
            self.task.hold(claim, memory)  # rule 5
        elif (value := claim.value) is not None:
            self.wanted.append((claim, value))
            replay.add(value)

    def _is_source(self, value: Value) -> bool:
        if (copy := self.task.copy_of(value)) is not None:
            self.values[value] = copy.use()
        return copy is not None or value.kept is not None or value in self.claims.inputs

    def _get_inputs(self, replay: Replay) -> None:
        """Ask the region around this one, newest claim first. It may replay in turn."""
        missing = [value for value in replay.sources if value not in self.values and value.kept is None]
        for value in sorted(missing, key=lambda value: -self.claims.inputs[value].index):
            self.values[value] = provide(self.claims.inputs[value], self.task, self.storages).use()

    def _publish(self, replay: Replay) -> None:
        for claim, value in self.wanted:
            base = self.values[value]
            copy = self.task.copy_of(value)
            if copy is None or copy.base is not base:
                is_private = value.kept is None and value not in replay.borrowed
                copy = Replayed(base, self.task.id, is_private)
                if value not in replay.borrowed:  # live memory may yet be overwritten
                    value.replayed = weakref.ref(copy)
            self.task.hold(claim, copy)
