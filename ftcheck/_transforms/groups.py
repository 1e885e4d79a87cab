"""Where examples take different branches, map each group of them apart. That calls the function again."""

import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from ftcheck._rules.branches import Split
from ftcheck._rules.routing import exact_layers
from ftcheck._tape.ops import rng
from ftcheck._tape.ops.opclass import classify, targets_of
from ftcheck._torch import ops
from ftcheck._torch.dispatch import Bare, Mode, below_user_modes, no_torch_function, restore_math_bits
from ftcheck._torch.ops import aten
from ftcheck._torch.tensors import dense_tensors
from ftcheck._util.sites import Site, user_site
from ftcheck._util.state import RandomState
from ftcheck.errors import RematError

T = TypeVar("T")


class _Repeatable(Mode):
    """Refuses, before it happens, whatever a second call would do differently or twice."""

    def __init__(self, branch: Site, may_draw: Callable[[], bool]) -> None:
        super().__init__()
        self._branch, self._may_draw, self._own = branch, may_draw, weakref.WeakSet[UntypedStorage]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        restore_math_bits()
        op_class, kwargs = classify(op), kwargs or {}
        with no_torch_function():
            targets = dense_tensors(targets_of(op_class, args, kwargs)) if not op_class.view else ()
            if targets and ops.named_arguments(op, args, kwargs).get("training") is False:
                targets = []  # a norm's statistics
            if any(each.untyped_storage() not in self._own for each in targets):
                _refuse(
                    self._branch,
                    f"writes to an argument or to a tensor from outside at {user_site()}",
                    "Return the new value instead.",
                )
            if op_class.random and rng.draws(op, args, kwargs) and not self._may_draw():
                _refuse_draw(self._branch)
            output = op(*args, **kwargs)
            given = (
                ()
                if op is aten.lift_fresh.default
                else [x.untyped_storage() for x in dense_tensors((args, kwargs))]
            )
            self._own.update(
                x.untyped_storage() for x in dense_tensors(output) if x.untyped_storage() not in given
            )
        return output


class _NoGenerators(TorchFunctionMode):
    """Only the default generators can be rewound. A dispatch mode would also see the copies that remat uses."""

    def __init__(self, branch: Site) -> None:
        super().__init__()
        self._branch = branch

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if any(isinstance(each, torch.Generator) for each in (*args, *(kwargs or {}).values())):
            _refuse_draw(self._branch)
        return func(*args, **(kwargs or {}))


def _refuse_draw(branch: Site) -> NoReturn:
    _refuse(branch, f"draws random numbers at {user_site()}", "Draw them outside the vmap, and pass them in.")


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
) -> tuple[list[T], Tensor | None]:
    """The result of each group, and where each example is among theirs. `start` is for `randomness="same"`."""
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
        while pending:
            indices, site, prefix = pending.pop()
            group = [x.index_select(dim, indices.to(x.device)) for x, dim in zip(tensors, dims, strict=True)]
            asked = routing.questions
            # Before the branch, new numbers could lead to another outcome, and the same ones need a rewind.
            may_draw = lambda end=asked + prefix: start is not None or routing.questions >= end
            if start is not None:
                start.rewind()
            try:
                with (
                    below_user_modes(_Repeatable(site, may_draw)),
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
        return [(indices[split.outcomes == each], split.site, prefix) for each in split.outcomes.unique()]
