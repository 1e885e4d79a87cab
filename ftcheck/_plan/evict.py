"""Run a straight line of ops within a limit, by evicting values and computing them again.

It knows nothing of forward and backward passes, so it serves every order of derivative. When the next result
will not fit, it evicts the value that saves the least work for each byte and each step until it is wanted.
"""

import heapq
import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

_SMALL = 4096  # bytes. Such values are never evicted, since a statistic or a scalar may be costly to get back
_SIGHT = 96  # how many values a score looks at, which keeps planning linear
_TRIES = 8  # how many stale scores one eviction may correct
_REFRESH = 2  # all scores are renewed whenever one in this many candidates has been evicted
_MOST_RUNS = 5  # for each op, on average. Beyond that, the limit counts as too small


class Op(NamedTuple):
    """Values are numbered. One that no op makes is an input, and is not counted."""

    cost: float
    reads: tuple[int, ...]
    makes: tuple[int, ...]
    overwrites: tuple[
        tuple[int, int], ...
    ] = ()  # each is a value that it reads, and the one in its place after
    workspace: int = 0
    repeatable: bool = True


class Problem(NamedTuple):
    """The ops in their order, and the values."""

    ops: Sequence[Op]
    sizes: Sequence[int]
    outside: frozenset[int]  # the inputs, and what their memory holds after a write
    results: frozenset[int]


class Run(NamedTuple):
    """One entry of a schedule."""

    op: int
    copies: tuple[int, ...]  # the values that it overwrites, and of which a copy must stay
    held: int  # bytes, just before it


class _DoesNotFit(Exception):
    """Nothing more can be evicted."""


class _Machine:
    """Simulates the memory while it schedules the ops."""

    def __init__(self, problem: Problem, limit: float) -> None:
        self.ops, self.sizes, self.outside, self.results = problem
        self.limit, self.now, self.used, self.peak = limit, 0, 0, 0
        count = len(self.sizes)
        self.users: list[list[int]] = [[] for _ in range(count)]
        self.maker, self.locks, self.stamps = [-1] * count, [0] * count, [0] * count
        self.made = [(*op.makes, *(new for _, new in op.overwrites)) for op in self.ops]
        for at, op in enumerate(self.ops):
            for value in op.reads:
                self.users[value].append(at)
            for value in self.made[at]:
                self.maker[value] = at
        self.held = {value: 0 for value in self.outside if self.maker[value] < 0}  # with the bytes that count
        self.unique = [
            value in self.outside or not self.ops[at].repeatable for value, at in enumerate(self.maker)
        ]
        self.candidates: list[tuple[float, int, int]] = []  # a heap by score, which may be stale
        self.touched: set[int] = set()  # since they were last scored
        self.evictions = 0  # since all were
        self.schedule: list[Run] = []

    def next_use(self, value: int) -> float:
        users = self.users[value]
        return users[at] if (at := bisect_left(users, self.now)) < len(users) else math.inf

    def wanted_at(self, value: int, sight: float) -> float:
        """When it is next read, directly or to bring back something that has been evicted."""
        soonest, stack, seen = math.inf, [value], {value}
        while stack:
            for at in self.users[stack.pop()]:
                if at >= self.now:
                    soonest = min(soonest, at)
                    break
                for made in self.made[at]:
                    if made not in seen and made not in self.held:
                        seen.add(made)
                        stack.append(made)
            if len(seen) > sight:
                return min(soonest, len(self.ops))
        return soonest

    def score(self, value: int) -> float:
        """The work that holding it saves, for each byte and each step."""
        wanted = self.wanted_at(value, math.inf if self.unique[value] else _SIGHT)
        if wanted == math.inf or self.unique[value]:
            return 0 if wanted == math.inf else math.inf
        work, stack, seen = 0.0, [self.maker[value]], {self.maker[value]}
        while stack and len(seen) < _SIGHT:
            op = self.ops[stack.pop()]
            work += op.cost
            for read in op.reads:
                if read not in self.held and (at := self.maker[read]) not in seen:
                    seen.add(at)
                    stack.append(at)
        return work * (4 if stack else 1) / self.held[value] / (wanted - self.now + 1)

    def can_go(self, value: int) -> bool:
        size = self.held.get(value, 0)
        return size > 0 and not self.locks[value] and value not in self.results

    def drop(self, value: int) -> None:
        self.used -= self.held.pop(value)
        stack = [value] if self.unique[value] else []
        while stack:  # it is gone for good, so what was made from it can no longer be made again
            for made in (made for at in self.users[stack.pop()] for made in self.made[at]):
                if not self.unique[made]:
                    self.unique[made] = True
                    stack += () if made in self.held else (made,)

    def rescore(self, values: Sequence[int] | set[int], smallest: int = _SMALL) -> None:
        for value in values:
            self.stamps[value] += 1
            if self.can_go(value) and self.held[value] >= smallest and (score := self.score(value)) < math.inf:
                heapq.heappush(self.candidates, (score, value, self.stamps[value]))

    def cheapest(self) -> int | None:
        """The best of a few whose last scores were low. Scores mostly rise with time."""
        tried: list[tuple[float, int, int]] = []
        while self.candidates and len(tried) < _TRIES and not (tried and min(tried) <= self.candidates[0]):
            _, value, stamp = heapq.heappop(self.candidates)
            if stamp == self.stamps[value] and self.can_go(value) and (score := self.score(value)) < math.inf:
                tried.append((score, value, stamp))
        for entry in sorted(tried)[1:]:
            heapq.heappush(self.candidates, entry)
        return min(tried)[1] if tried else None

    def make_room(self, size: int) -> None:
        while self.used + size > self.limit:
            self.evictions += 1
            if self.evictions * _REFRESH > len(self.candidates):  # so each eviction pays for a few scores
                self.candidates, self.touched, self.evictions = [], set(self.held), 0
            self.rescore(self.touched)
            self.touched.clear()
            if (value := self.cheapest()) is None:
                self.rescore(list(self.held), 0)
                if (value := self.cheapest()) is None:
                    raise _DoesNotFit
            self.drop(value)
        self.peak = max(self.peak, self.used + size)

    def must_stay(self, value: int, is_repeat: bool) -> bool:
        """Whether a value that is about to be overwritten is worth a copy, or cannot do without."""
        if self.locks[value] > 1 or (is_repeat and self.next_use(value) < math.inf):
            return True
        if not self.unique[value] or self.limit == math.inf:
            return False
        if is_repeat or self.sizes[value] < _SMALL:
            return True
        self.now += 1
        is_wanted = any(
            made not in self.held and self.wanted_at(made, math.inf) < math.inf
            for at in self.users[value][:-1]
            for made in self.made[at]
        )
        self.now -= 1
        return is_wanted

    def execute(self, at: int) -> None:
        op, is_repeat = self.ops[at], at < self.now
        copies = tuple(old for old, _ in op.overwrites if self.must_stay(old, is_repeat))
        self.make_room(sum(self.sizes[value] for value in (*op.makes, *copies)) + op.workspace)
        self.schedule.append(Run(at, copies, self.used))
        for old in copies:  # a copy of an input counts
            self.used += self.sizes[old] - self.held[old]
            self.held[old] = self.sizes[old]
        for value in self.made[at]:
            if value not in self.held and not (is_repeat and value in self.outside):
                self.held[value] = 0 if value in self.outside else self.sizes[value]
                self.used += self.held[value]
        for old, _ in op.overwrites:
            if old not in copies:
                self.drop(old)
        for value in op.reads:
            self.locks[value] -= 1
        self.touched.update(op.reads, self.made[at])
        if len(self.schedule) > _MOST_RUNS * len(self.ops) + 64:
            raise _DoesNotFit

    def provide(self, at: int) -> None:
        """Run an op, after whatever brings back its operands."""
        stack = [(at, self.lock_held(self.ops[at].reads))]
        while stack:
            at, missing = stack[-1]
            if not missing:
                self.execute(stack.pop()[0])
            elif missing[-1] in self.held:
                self.locks[missing.pop()] += 1
            else:
                stack.append((maker := self.maker[missing[-1]], self.lock_held(self.ops[maker].reads)))

    def lock_held(self, values: Sequence[int]) -> list[int]:
        """Returns the others, the newest last: the way to it often passes the older ones."""
        for value in values:
            self.locks[value] += value in self.held
        return sorted(value for value in values if value not in self.held)

    def run(self) -> list[Run]:
        for now in range(len(self.ops)):
            self.now = now
            self.provide(now)
            for value in (*self.ops[self.now].reads, *self.made[self.now]) if self.limit == math.inf else ():
                if self.can_go(value) and (self.users[value] or [0])[-1] <= self.now:
                    self.used -= self.held.pop(value)
        return self.schedule


def unplanned(problem: Problem) -> tuple[list[Run], int]:
    """Each op once, and the peak of that."""
    machine = _Machine(problem, math.inf)
    return machine.run(), machine.peak


def schedule(problem: Problem, limit: int) -> list[Run] | None:
    """None if this planner finds no way."""
    once, peak = unplanned(problem)
    if peak <= limit:
        return once
    try:
        return _Machine(problem, limit).run() if floor(problem) <= limit else None
    except _DoesNotFit:
        return None


def floor(problem: Problem) -> int:
    """No schedule can have a lower peak."""
    size = lambda values: sum(problem.sizes[value] for value in values if value not in problem.outside)
    return max(size(problem.results), *(size((*op.reads, *op.makes)) + op.workspace for op in problem.ops))
