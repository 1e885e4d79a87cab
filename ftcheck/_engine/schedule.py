"""Decide what to recompute when the backward pass asks for a value that is gone.

One replay serves the claim that was asked for, and every older claim that could share a node with
it. So no op runs twice for one backward, and parts of a region that a policy has cut apart are
recomputed apart, unless the whole region is so small that this would cost time and save nothing.
"""

import weakref
from bisect import bisect_right
from contextlib import nullcontext

from torch import Tensor

from ftcheck._engine.regions import NO_TASK, Claim, Ledger, SavedClaim
from ftcheck._engine.replay import Plan
from ftcheck._engine.storages import Slot, Storages, guard_lowered
from ftcheck._engine.tape import Value
from ftcheck._engine.tasks import Replayed, Task
from ftcheck._torch.dispatch import Bare
from ftcheck.errors import RematError


def provide(claim: Claim, task: Task, storages: Storages | None) -> Replayed:
    """The value of `claim`. It stays with `task` until the claim is released."""
    if (ready := task.ready_for(claim)) is None:
        if not (claim.ledger.region.replays_whole and _replay_everything(claim, task, storages)):
            _Replay(claim, task, storages).run()
        ready = task.ready_for(claim)
        assert ready is not None
    return ready


def _replay_everything(asked: Claim, task: Task, storages: Storages | None) -> bool:
    """False if some part cannot be recomputed. That is no error until the backward pass reaches it."""
    replay = _Replay(asked, task, storages, whole=True)
    try:
        replay.run()
    except RematError:
        asked.ledger.region.replays_whole = False
        for claim, _ in replay.wanted:
            claim.task = NO_TASK
        return False
    return True


class _Replay:
    def __init__(self, asked: Claim, task: Task, storages: Storages | None, whole: bool = False) -> None:
        self.asked, self.task, self.storages = asked, task, storages
        # It serves claims this old, related or not.
        self.reach = asked.ledger.region.start if whole else asked.order
        self.ledger: Ledger = asked.ledger
        self.wanted: list[tuple[Claim, Value]] = []
        self.values: dict[Value, Tensor] = {}
        self.borrowed: dict[Value, Slot] = {}

    def run(self) -> None:
        plan = Plan(self._is_source)
        with Bare() if self.storages else nullcontext():
            newest, finishes_ledger = self._choose(plan)
        self.task.release_after(newest)
        self._gather(plan)
        if finishes_ledger:
            for claim in self.ledger.inputs.values():
                self.task.release(claim)
        with Bare(), guard_lowered(self.borrowed.values()) if self.borrowed else nullcontext():
            plan.load_kept(self.values, self.task.loaded)
            if plan.nodes:
                plan.run(self.values, {value for _, value in self.wanted}, self.task.loaded)
        if (observer := self.ledger.region.observer) is not None:
            observer.replayed(self.ledger.region, list(plan.nodes))
        self._publish()

    def _choose(self, plan: Plan) -> tuple[Claim, bool]:
        """Fill the plan. Returns the newest claim in it, and whether it leaves none for later."""
        asked, claims, orders = self.asked, self.ledger.claims, self.ledger.orders
        again = asked.task == self.task.id
        self._want(asked, plan)
        if again:  # a formula reads its saved tensors twice
            return asked, False
        newest, boundaries = asked, self.ledger.region.boundaries
        segment = bisect_right(boundaries, asked.order)
        floor = boundaries[segment - 1] if segment else 0
        for index in range(asked.index + 1, len(claims)):
            # One node may unpack its older tensor first. Under a transform, positions do not show that.
            claim = claims[index]()
            if claim is None or claim.task == self.task.id:
                break
            if claim.position != asked.position and (self.ledger.level == 0 or segment < len(boundaries)):
                break
            self._want(newest := claim, plan)
        index = asked.index - 1
        while index >= 0 and orders[index] >= max(min(plan.oldest, self.reach), floor):
            if (claim := claims[index]()) is not None and claim.task != self.task.id:
                self._want(claim, plan)
            index -= 1
        if not self.ledger.inputs:
            return newest, False
        older = (claims[i]() for i in range(index + 1))
        return newest, not any(claim is not None and claim.task != self.task.id for claim in older)

    def _want(self, claim: Claim, plan: Plan) -> None:
        claim.task = self.task.id
        anchor = claim.anchor() if isinstance(claim, SavedClaim) else None
        if anchor is not None and claim is not self.asked:
            self.task.hold(claim, anchor)  # still alive: see that it stays so
        elif (value := claim.value) is not None:
            self.wanted.append((claim, value))
            plan.add(value)

    def _is_source(self, value: Value) -> bool:
        if self.storages is not None and (found := self.storages.borrow(value)) is not None:
            self.values[value], self.borrowed[value] = found
        elif (copy := self.task.copy_of(value)) is not None:
            self.values[value] = copy.use()
        else:
            return value.kept is not None or value in self.ledger.inputs
        return True

    def _gather(self, plan: Plan) -> None:
        """Get the sources that others hold. They may replay, or run the user's hooks, to provide them."""
        for kept in plan.constants:
            kept.bring_back(self.task.loaded)
        inputs = []
        for value in plan.sources:
            if value in self.values:
                continue
            if value.kept is not None:
                value.kept.bring_back(self.task.loaded)
            else:
                inputs.append((self.ledger.inputs[value], value))
        for claim, value in sorted(inputs, key=lambda pair: -pair[0].index):
            self.values[value] = provide(claim, self.task, self.storages).use()

    def _publish(self) -> None:
        for claim, value in self.wanted:
            base = self.values[value]
            copy = self.task.copy_of(value)
            if copy is None or copy.base is not base:
                is_private = value.kept is None and value not in self.borrowed
                copy = Replayed(base, self.task.id, is_private)
                if value not in self.borrowed:  # live memory may yet be overwritten
                    value.replayed = weakref.ref(copy)
            self.task.hold(claim, copy)
