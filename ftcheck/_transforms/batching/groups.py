"""Where examples take different branches, map each group of them apart. That calls the function again."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ftcheck._guard.repeats import Repeat
from ftcheck._rules.branches import Split
from ftcheck._rules.routing import exact_layers
from ftcheck._torch.dispatch import Bare, below_user_modes
from ftcheck._transforms.effects import Repeatable, refuse_draw
from ftcheck._util.sites import Site
from ftcheck._util.state import RandomState
from ftcheck.errors import RematError

T = TypeVar("T")


class _NoGenerators(TorchFunctionMode):
    """Only the default generators can be rewound. A dispatch mode would also see the copies that remat uses."""

    def __init__(self, branch: Site) -> None:
        super().__init__()
        self._branch = branch

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if any(isinstance(arg, torch.Generator) for arg in (*args, *(kwargs or {}).values())):
            refuse_draw(partial(_refuse, self._branch))
        return func(*args, **(kwargs or {}))


def _refuse(branch: Site, what: str, advice: str) -> NoReturn:
    raise RematError(
        f"vmap: the examples take different branches at {branch}, so fn must run again for each group. That "
        f"is not exact, since it {what}. {advice} Or use torch.where, or chunk_size=1."
    )


def by_groups(
    run: Callable[[Sequence[Tensor]], T],
    tensors: Sequence[Tensor],
    dims: Sequence[int],
    level: int,
    start: RandomState | None,
    roots: Sequence[Any],
) -> tuple[list[T], Tensor | None]:
    """The result of each group, and where each example is among theirs. `start` is for `randomness="same"`.

    The function's Python state is found from `roots`.
    """
    with exact_layers() as routing:
        asked, writes = routing.questions, routing.written.count
        try:
            return [run(tensors)], None
        except Split as split:
            if split.level != level:
                raise
            first, size = split.site, len(split.outcomes)
            pending = _groups(torch.arange(size, device="cpu"), split, routing.questions - asked)
        if routing.written.any_since(writes):
            _refuse(first, "writes to an argument or to a tensor from outside", "Return the new value.")
        results, done = [], []
        with Repeat(roots, partial(_refuse, first)).without_progress():
            while pending:
                indices, site, prefix = pending.pop()
                group = [
                    x.index_select(dim, indices.to(x.device)) for x, dim in zip(tensors, dims, strict=True)
                ]
                asked = routing.questions
                # Before the branch, new numbers could lead to another outcome, and the same ones need a rewind.
                may_draw = lambda end=asked + prefix: start is not None or routing.questions >= end
                if start is not None:
                    start.rewind()
                try:
                    with (
                        below_user_modes(Repeatable(partial(_refuse, site), may_draw)),
                        _NoGenerators(site) if start else nullcontext(),
                    ):
                        results.append(run(group))
                    done.append(indices)
                except Split as split:
                    if split.level != level:
                        raise
                    pending += _groups(indices, split, routing.questions - asked)
    if size >= 4 and 2 * len(done) > size:
        warnings.warn(
            f"vmap: branches such as the one at {first} split {size} examples into {len(done)} groups, "
            "which is no quicker than a loop. Use torch.where, or a fixed number of iterations.",
            stacklevel=1,
        )
    return results, torch.cat(done).argsort()


def _groups(indices: Tensor, split: Split, prefix: int) -> list[tuple[Tensor, Site, int]]:
    with Bare():
        return [(indices[split.outcomes == outcome], split.site, prefix) for outcome in split.outcomes.unique()]
