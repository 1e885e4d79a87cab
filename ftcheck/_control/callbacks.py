"""Call the user's Python in the middle of a loop, and leave the loop as it would have been."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ftcheck._graph.effects import call_python
from ftcheck._guard.code.frames import traced_by
from ftcheck._torch import functorch
from ftcheck._torch.autograd import graph_task_id
from ftcheck._torch.compilers.tracing import outside_everything
from ftcheck._torch.dispatch import is_tracing, no_torch_function
from ftcheck._util.caches import LRUCache
from ftcheck._util.state import RandomState
from ftcheck._util.trees import Flat


@contextmanager
def apart() -> Iterator[None]:
    """No transform, region or capture sees what runs inside, and the default generators do not move."""
    with traced_by(None), outside_everything():
        count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
        with RandomState(torch.device("cuda", index) for index in range(count)).rewound():
            yield


class Callback:
    """That of one scan. It is never called in a backward pass, which can only be repeating a step."""

    def __init__(self, fn: Callable[[int, Any], object], length: int, reverse: bool) -> None:
        self._fn, self._length, self._reverse = fn, length, reverse
        self._used = LRUCache[int, bool](1024)

    def __call__(self, y: Flat, step: int, tensors: Sequence[Tensor]) -> None:
        """`y` is a tree for these tensors, which may be under any transforms."""
        with no_torch_function(), functorch.down_to(0):
            plain = [functorch.batch_dims_first(tensor)[0].detach() for tensor in tensors]
        if is_tracing():
            call_python(partial(self._call, _without_tensors(y), step), plain)
        else:
            self._call(y, step, plain)

    def _call(self, y: Flat, step: int, tensors: Sequence[Tensor]) -> None:
        if graph_task_id() < 0:
            with apart():
                self._fn(
                    self._length - 1 - step if self._reverse else step, y.rebuild(map(torch.clone, tensors))
                )

    @staticmethod
    def new_ticket() -> Tensor:
        """For an op to take. A replay of that op gets the same one again."""
        return call_python(_nothing, [])

    def is_due(self, ticket: Tensor) -> bool:
        is_new = bool(number := int(ticket)) and not self._used.get(number)
        self._used[number] = True
        return is_new


def _nothing(_: Sequence[Tensor]) -> None: ...


def _without_tensors(tree: Flat) -> Flat:
    (bare := copy.copy(tree)).leaves = list(tree.leaves)
    return bare.drop_tensors()
