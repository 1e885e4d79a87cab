"""A rule computes its function's output too, and must give it the same structure and shapes."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

import torch

from ftcheck._guard.repeats import Repeat
from ftcheck._torch.dispatch import below_user_modes, no_torch_function
from ftcheck._transforms.effects import Repeatable
from ftcheck._util.caches import LRUCache
from ftcheck._util.trees import Flat
from ftcheck.errors import RematError

T = TypeVar("T")
_ByPath = dict[tuple[Any, ...], torch.Size]


def _shapes_of(flat: Flat) -> _ByPath:
    paths = flat.spec.paths()
    with no_torch_function():
        return {paths[index]: flat.leaves[index].shape for index in flat.indices}


def _key(args: Flat) -> Hashable:
    with no_torch_function():
        return tuple([tensor.shape for tensor in args.tensors])


def _give_up(what: str, advice: str) -> NoReturn:
    raise RematError(what)


class Shapes:
    """Those that a function has returned, by the shapes of its arguments. Most rules call it themselves."""

    def __init__(self, name: str) -> None:
        self._name, self._known = name, LRUCache[Hashable, _ByPath](16)

    def __reduce__(self) -> tuple[Any, ...]:
        return Shapes, (self._name,)

    def noted(self, args: Flat, output: T) -> T:
        self._known[_key(args)] = _shapes_of(Flat(output, "output"))
        return output

    def check(self, fn: Callable[..., Any], args: Flat, output: Flat) -> None:
        """Unless these shapes are known to be right, it calls `fn` for as long as that has no effect."""
        want = got = _shapes_of(output)
        if got == self._known.get(_key(args)):
            return
        given = args.rebuild(tensor.detach() for tensor in args.tensors)
        with suppress(Exception), torch.no_grad(), below_user_modes(Repeatable(_give_up)):
            with Repeat((fn, given), _give_up).undone():
                trial = fn(*given)
            want = _shapes_of(Flat(trial, "output"))
        self._known[_key(args)] = want
        for path in (path for path in want | got if want.get(path) != got.get(path)):
            theirs, ours = (f"has shape {list(x[path])}" if path in x else "is no tensor" for x in (got, want))
            where = "output" + "".join(f"[{key!r}]" for key in path)
            raise TypeError(f"{self._name}: its rule's {where} {theirs}, but the function's {ours}")
