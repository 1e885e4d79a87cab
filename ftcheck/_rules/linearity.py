"""A `custom_jvp` rule is differentiated at tangents of zero. That is exact only if it never looks at them."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import optree
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ftcheck._util.sites import Site, user_site
from ftcheck.errors import RematError

_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "equal", "isclose", "allclose"}
_CONVERSIONS = {"bool", "__bool__", "__float__", "item", "tolist", "numpy"}
_READS = {*_COMPARISONS, *(f"__{each}__" for each in _COMPARISONS), *_CONVERSIONS, "any", "all", "nonzero"}


class Linear(TorchFunctionMode):
    """Follows what a rule computes from its tangents. `moves` tells whether a tensor has their derivative."""

    def __init__(self, tangents: Iterable[Any], moves: Callable[[Tensor], bool], name: str) -> None:
        super().__init__()
        self._moves, self._name, self._is_grad_enabled = moves, name, torch.is_grad_enabled()
        self._tangents = weakref.WeakValueDictionary[int, Tensor]()
        self._cut: Site | None = None
        self._follow(tangents)

    def _follow(self, leaves: Iterable[Any]) -> None:
        self._tangents.update({id(x): x for x in leaves if isinstance(x, Tensor) and self._moves(x)})

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        arguments: Any = args, kwargs
        if not any(id(each) in self._tangents for each in optree.tree_leaves(arguments)):
            return func(*args, **(kwargs or {}))
        is_off = torch.is_grad_enabled() < self._is_grad_enabled  # as in a custom Function, which may look
        if (name := getattr(func, "__name__", "")) in _READS and not is_off:
            self._refuse(f"looks at the value of a tangent at {user_site()}")
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and (is_off or name == "detach"):
            self._cut = self._cut or user_site()
        self._follow(optree.tree_leaves(args[0] if result is None else result))
        return result

    def check(self, results: Sequence[Tensor | None]) -> None:
        if self._cut and not any(each is not None and self._moves(each) for each in results):
            self._refuse(f"uses a tangent under no_grad or detach at {self._cut}")

    def _refuse(self, what: str) -> NoReturn:
        raise RematError(
            f"the rule of {self._name} {what}, but it must be linear in its tangents, in ops that can be "
            "differentiated. For an iterative solver, use ftcheck.custom_root."
        )
