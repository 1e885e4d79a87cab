"""A tensor that leaves `from_autograd` in a list or an attribute has no derivative, and is one example's.

No mode is active under torch.func's transforms, so the tensor itself refuses, for as long as they run.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import optree
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ftcheck._torch import functorch
from ftcheck._torch.autograd import graph_task_id
from ftcheck._torch.dispatch import no_subclass_functions, no_torch_function
from ftcheck._transforms.mixed.calls import name_of_call
from ftcheck._transforms.refusals import refuse_stand_in
from ftcheck._util.sites import user_site
from ftcheck._util.trees import is_inexact
from ftcheck.errors import RematError

_HARMLESS = {"shape", "dtype", "device", "requires_grad", "grad_fn", "__repr__", "__format__", "__hash__"}
_NOTHING = torch.empty(0, device="cpu")
_states = WeakTensorKeyDictionary()  # whether its transforms are still running, and whether it is one example's


class Escaped(Tensor):
    """Outside a transform it acts as a plain tensor. It turns back into one when a later transform uses it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        arguments: Any = args, kwargs
        is_mapped = is_tracked = False
        if graph_task_id() < 0 and functorch.current_level():  # its own graph may use it
            for escaped in (leaf for leaf in optree.tree_leaves(arguments) if type(leaf) is cls):
                is_running, is_one_examples = _states[escaped]
                if not is_running():
                    escaped.__class__ = Tensor  # type: ignore[assignment]
                else:
                    is_mapped, is_tracked = is_mapped or is_one_examples, True
        if is_mapped and name_of_call(func) not in _HARMLESS:
            raise RematError(
                f"the tensor at {user_site()} was computed inside from_autograd and has left it through a "
                "list or an attribute, so it is that of one example of the vmap. Return that tensor from the "
                "function."
            )
        with no_subclass_functions():
            result = func(*args, **(kwargs or {}))
            is_recorded = torch.is_grad_enabled() and name_of_call(func) not in ("detach", "data", "grad")
            if is_tracked and is_recorded and any(map(is_inexact, optree.tree_leaves(result))):
                refuse_stand_in()
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self.as_subclass(Tensor), memo)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))


def _while_these_levels_run() -> Callable[[], bool]:
    """A vmap leaves no sign of its end, so a later one of the same size passes for it."""
    levels, vmaps = functorch.active_levels(), functorch.vmap_levels()
    with no_torch_function():
        witnesses = [functorch.wrap_tracking(_NOTHING, number) for kind, number in levels[:1] if kind != "Vmap"]

    def is_running() -> bool:
        is_same = functorch.active_levels()[:1] == levels[:1] and functorch.vmap_levels().get(1) == vmaps.get(1)
        return is_same and not any(map(functorch.is_dead, witnesses))

    return is_running


def mark_escapes(tracked: Iterable[Tensor], mapped: Iterable[Tensor]) -> None:
    """These were made inside and are still alive. Most are only saved by the graph, which never asks them."""
    is_running = _while_these_levels_run()
    for tensors, is_mapped in ((tracked, False), (mapped, True)):
        for output in (tensor for tensor in tensors if type(tensor) in (Tensor, Escaped)):
            output.__class__, _states[output] = Escaped, (is_running, is_mapped)
