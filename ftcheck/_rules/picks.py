"""`tensor[index]` with a scalar tensor is a view in torch, and a copy where its value cannot be read.

Such a copy is a *pick*. It equals the view until either side is written to, so the other must not be used then.
"""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

import optree
from torch import Tensor, UntypedStorage

from ftcheck._rules.forms import indexing
from ftcheck._torch.dispatch import Bare, no_torch_function
from ftcheck._torch.functorch import data_of, down_to, version_of
from ftcheck._torch.tensors import counter_of, kind_of, version
from ftcheck._util.sites import Site, user_site

ADVICE = "Assign to it, as in table[t] = value, or take a clone()."


class _Side:
    """A pick or its base. It holds none of that memory."""

    def __init__(self, tensor: Tensor) -> None:
        data = data_of(tensor)
        with down_to(0), Bare():
            self.storage, self._counter = weakref.ref(data.untyped_storage()), counter_of(data)
        self.accept()

    def accept(self) -> None:
        """Count it as unwritten from here on."""
        self.version = version(self._counter)

    @property
    def is_written(self) -> bool:
        return version(self._counter) != self.version


@dataclass
class _Pick:
    """One copy, and where it came from."""

    copy: _Side
    base: _Side
    index: Any
    place: Any  # as `_place_of` gives it
    result: weakref.ref[Tensor]
    site: Site


def _place_of(tensor: Tensor, index: Any) -> Any:
    """Equal for two that name the same elements, while the tensors among the index are alive."""
    data, parts = data_of(tensor), index if type(index) is tuple else (index,)
    describe = lambda part: (id(part), version_of(part)) if isinstance(part, Tensor) else repr(part)
    return data.storage_offset(), data.shape, data.stride(), *map(describe, parts)


class Picks:
    """Those of one call. It is true while there is any to watch."""

    def __init__(self, refuse: Callable[[str], NoReturn]) -> None:
        self._refuse, self._picks = refuse, list[_Pick]()

    def __bool__(self) -> bool:
        return bool(self._picks)

    def getitem(self, tensor: Tensor, index: Any) -> Tensor:
        result = indexing.getitem(tensor, index)
        with no_torch_function():
            if all(kind_of(data_of(side)).versioned for side in (tensor, result)) and not indexing.copies(
                index
            ):
                pick = _Pick(
                    _Side(result),
                    _Side(tensor),
                    index,
                    _place_of(tensor, index),
                    weakref.ref(result),
                    user_site(),
                )
                self._picks.append(pick)
        return result

    def setitem(self, tensor: Tensor, index: Any, value: Any) -> None:
        """`tensor[index] += other` writes to a pick, and then puts that back."""
        with no_torch_function():
            for pick in self._picks:
                is_its_base = (
                    pick.base.storage() is data_of(tensor).untyped_storage() and not pick.base.is_written
                )
                if is_its_base and pick.result() is value and pick.place == _place_of(tensor, index):
                    pick.copy.accept()
        self.check_uses((tensor, index, value))
        indexing.setitem(tensor, index, value)

    def check_uses(self, arguments: Any) -> None:
        with no_torch_function():
            self._check(set(_storages_in(arguments)).__contains__)

    def check_at_the_end(self, results: Any) -> None:
        """Whatever base is still alive may be used later."""
        self.check_uses(results)
        with no_torch_function():
            bases = {pick.base.storage() for pick in self._picks if pick.copy.is_written}
            self._check(lambda storage: storage is not None and storage in bases)

    def _check(self, is_used: Callable[[Any], bool]) -> None:
        for pick in self._picks:
            for written, other in ((pick.copy, pick.base), (pick.base, pick.copy)):
                if written.is_written and is_used(other.storage()):
                    self._refuse(
                        f"{pick.site} indexes by a scalar tensor, which gives a copy, and a write needs a view"
                    )
        self._picks = [pick for pick in self._picks if pick.copy.storage() is not None or pick.copy.is_written]

    def base_of(self, tensor: Tensor) -> UntypedStorage | None:
        """The storage of its base, if it is a pick or a view of one."""
        storage = data_of(tensor).untyped_storage()
        return next((pick.base.storage() for pick in self._picks if pick.copy.storage() is storage), None)


def _storages_in(tree: Any) -> Iterable[UntypedStorage]:
    found = (data_of(leaf) for leaf in optree.tree_leaves(tree) if isinstance(leaf, Tensor))
    return (data.untyped_storage() for data in found if kind_of(data).dense)
