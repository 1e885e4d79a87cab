"""Fit the peak of a forward and a backward pass under a limit, at little recomputation.

First the tape is cut at narrow points into segments that replay separately, at the segment size that
gives the lowest peak. What is left of the limit then goes to the values that save most work per byte.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from ftcheck._plan.graph import Dataflow


class Schedule(NamedTuple):
    """Which items to keep and where to cut the tape, with the peak that this gives."""

    keep: frozenset[int]
    starts: tuple[int, ...]  # the first step of each segment
    peak: int


def _running_total(spans: Iterable[tuple[int, int, int]], length: int) -> list[int]:
    """At each step, the sum of the sizes whose (first, last, size) spans it."""
    changes = [0] * (length + 1)
    for first, last, size in spans:
        changes[first] += size
        changes[last + 1] -= size
    return list(accumulate(changes))[:length]


class _Model:
    """Predicts the peak of a graph's two passes under a schedule."""

    def __init__(self, graph: Dataflow, backward: Sequence[int]) -> None:
        self.graph, self.backward, self.length = graph, backward, len(graph.steps)
        self.made: list[list[int]] = [[] for _ in graph.steps]
        self.readers = [0] * len(graph.items)
        self.last_use = [max(item.step, item.demanded_at or 0) for item in graph.items]
        for index, item in enumerate(graph.items):
            self.made[item.step].append(index)
        for at, step in enumerate(graph.steps):
            for read in step.reads:
                self.readers[read] += 1
                self.last_use[read] = max(self.last_use[read], at)
        uses = list(zip(graph.items, self.last_use, strict=True))
        self.forward = _running_total(((item.step, last, item.nbytes) for item, last in uses), self.length)
        self.width = _running_total(((item.step + 1, last, item.nbytes) for item, last in uses), self.length)
        self.demanded = frozenset(i for i, item in enumerate(graph.items) if item.demanded_at is not None)
        # Bytes demanded of the steps before each step.
        self.before = _running_total(
            ((graph.items[i].step + 1, self.length, graph.items[i].nbytes) for i in self.demanded),
            self.length + 1,
        )

    def segments(self, size: float) -> tuple[int, ...]:
        """Cut where the tape is narrowest, after between half of `size` and all of it."""
        starts = [0]
        while self.before[-1] - (done := self.before[starts[-1]]) > size:
            last = max(bisect_right(self.before, done + size) - 1, starts[-1] + 1)
            first = min(max(bisect_left(self.before, done + size / 2), starts[-1] + 1), last)
            if last >= self.length:
                break
            starts.append(min(range(last, first - 1, -1), key=self.width.__getitem__))
        return tuple(starts)

    def crossing(self, starts: Sequence[int]) -> frozenset[int]:
        """What the segments need in order to replay apart, and all that the last one would replay at once."""
        segment = lambda step: bisect_right(starts, step)
        pairs = enumerate(zip(self.graph.items, self.last_use, strict=True))
        return frozenset(
            i
            for i, (item, last) in pairs
            if segment(item.step) < segment(last) or (item.step >= starts[-1] and i in self.demanded)
        )

    def by_worth(self) -> list[int]:
        """The items by work saved per byte. Of equals the latest is first, as backward frees it first."""
        items, saved = self.graph.items, [0.0] * len(self.graph.items)
        for step, made in zip(self.graph.steps, self.made, strict=True):
            only_for_this = (r for r in step.reads if self.readers[r] == 1 and r not in self.demanded)
            work, size = step.cost + sum(saved[r] for r in only_for_this), sum(items[i].nbytes for i in made)
            for i in made:  # a step is spared only if all its results are kept
                saved[i] = work * items[i].nbytes / (size or 1)
        return sorted(
            range(len(items)), key=lambda i: (round(saved[i] / (items[i].nbytes or 1), 6), i), reverse=True
        )

    def simulate(self, keep: frozenset[int], starts: tuple[int, ...]) -> Schedule:
        steps, items, length = self.graph.steps, self.graph.items, self.length
        needed = dict.fromkeys(self.demanded, length)  # until which step a replay holds each item
        kept_at, cached_at, passing = [0] * length, [0] * length, []
        for at in reversed(range(length)):
            runs = False
            for index in self.made[at]:
                if index not in needed:
                    continue
                if index in keep:
                    kept_at[at] += items[index].nbytes
                    continue
                runs = True
                if index in self.demanded:
                    cached_at[at] += items[index].nbytes
                else:
                    passing.append((at, needed[index], items[index].nbytes))
            if runs:
                for read in steps[at].reads:
                    needed.setdefault(read, at)
        kept, temporary, peak = list(accumulate(kept_at)), _running_total(passing, length), 0
        for start, stop in zip(starts, (*starts[1:], length), strict=True):
            cached, waiting = 0, kept[stop - 1] + self.backward[stop - 1]
            for at in range(start, stop):
                cached += cached_at[at]
                in_forward = kept[at] - kept_at[at] + self.forward[at]
                in_replay = waiting + cached + temporary[at]
                in_backward = kept[at] + cached + self.backward[at]
                peak = max(peak, max(in_forward, in_replay, in_backward) + steps[at].workspace)
        return Schedule(frozenset(keep & needed.keys()), starts, peak)


def fit(graph: Dataflow, backward: Sequence[int], limit: int) -> Schedule:
    """The schedule for `limit`, or the one with the lowest peak if none fits.

    `backward` is what the backward pass needs at each step, apart from its saved tensors.
    """
    model = _Model(graph, backward)
    best = model.simulate(model.demanded, (0,))
    if best.peak <= limit:
        return best
    size, tried = float(model.before[-1]), {best.starts}
    while (size := size / 1.5) >= max(model.before[-1] / model.length / 2, 1):
        if (starts := model.segments(size)) not in tried:
            tried.add(starts)
            candidate = model.simulate(model.crossing(starts), starts)
            best = min(best, candidate, key=lambda schedule: schedule.peak)
    if best.peak > limit:
        return best
    required, order = model.crossing(best.starts), model.by_worth()
    low, high = 0, len(order)
    while high - low > 1:
        middle = (low + high) // 2
        candidate = model.simulate(required.union(order[:middle]), best.starts)
        if candidate.peak <= limit:
            low, best = middle, candidate
        else:
            high = middle
    return best
