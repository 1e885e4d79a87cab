"""A run of consecutive steps, and how it divides into shorter ones."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from ftcheck._control.callbacks import Callback
from ftcheck._control.progress import Progress
from ftcheck._plan.binomial import segments
from ftcheck._util.refuse import name_examples
from ftcheck._util.sites import Site
from ftcheck._util.trees import Flat
from ftcheck.errors import RematError


class Limit(NamedTuple):
    """The most steps that a `while_loop` may take."""

    steps: int | None
    site: Site
    taken: int = 0  # before this span

    def check(self, taken: int, goes_on: Tensor | None = None) -> None:
        """Before a step. `goes_on` says which examples would take it, if there are several."""
        if self.taken + taken == self.steps:
            raise RematError(
                f"while_loop: the loop at {self.site} has not stopped after max_steps={self.steps}"
                f"{'' if goes_on is None else name_examples(goes_on)}. Raise max_steps, or count the steps in "
                "the carry and stop in cond_fn."
            )


class Offload(NamedTuple):
    """Where the checkpoints of a sweep go, and how many."""

    folder: Path | None  # None for the host's memory
    checkpoints: int
    resumes: bool
    is_under_grad: bool  # so a backward pass will follow


class Span(NamedTuple):
    """Some steps of a loop. It is given just its own part of the xs."""

    start: int  # how many steps come before it
    length: int
    checkpoints: int  # its first carry is one of them
    reverse: bool
    progress: Progress
    is_replay: bool = False
    grown: Callable[[float], int] | None = None  # the checkpoints under so many times its share of a budget
    limit: Limit | None = None  # set if it ends by a predicate. Its length is then a guess, to plan memory by
    offload: Offload | None = None
    callback: Callback | None = None
    y: Flat | None = None  # the structure of a rolled step's y, for the callback

    @property
    def is_last(self) -> bool:
        """Whether the carry that it ends with is the one that the caller of the scan gets."""
        return not self.is_replay and self.start + self.length == self.progress.length

    def within(self, scale: float) -> "Span":
        """With the checkpoints that fit in so many times its share of a budget."""
        return self if self.grown is None or scale == 1 else self._replace(checkpoints=self.grown(scale))

    def index_of(self, step: int) -> int:
        """Where the x and the y of one of its steps are."""
        return self.length - 1 - step if self.reverse else step

    def report(self, step: int, y: Sequence[Tensor], tree: Flat | None = None) -> None:
        """After a step of the forward pass. Only a callback needs the tensors of its y."""
        if not self.is_replay:
            self.progress.forward(self.start + step)
            if self.callback is not None and (tree := tree or self.y) is not None:
                self.callback(tree, self.start + step, y)

    def split(self, lengths: Iterable[int] | None = None) -> list["Span"]:
        """Into these lengths, or at the checkpoints of the binomial schedule."""
        parts, start = [], self.start
        for i, length in enumerate(lengths or segments(self.length, self.checkpoints)):
            parts.append(self._replace(start=start, length=length, checkpoints=max(1, self.checkpoints - i)))
            start += length
        return parts

    def split_xs(self, xs: Sequence[Tensor], parts: Sequence["Span"]) -> list[list[Tensor]]:
        """The xs of each part. Slicing would make the backward pass quadratic."""
        order = -1 if self.reverse else 1
        pieces = [x.split([part.length for part in parts[::order]])[::order] for x in xs]
        return [[piece[i] for piece in pieces] for i in range(len(parts))]
