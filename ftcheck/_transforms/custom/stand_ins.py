"""Hand code that runs outside all transforms a plain tensor for each of theirs."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import optree
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from ftcheck._torch import functorch
from ftcheck._torch.autograd import forward_grad_enabled, hooks_of, next_sequence_number
from ftcheck._torch.dispatch import (
    Mode,
    WithoutModes,
    below_user_modes,
    no_torch_function,
    restore_math_bits,
)
from ftcheck._torch.nodes import sequence_number
from ftcheck._torch.overrides import set_hooks
from ftcheck._transforms.mixed.calls import SwapsTensors, name_of_call, show_before_wrapping
from ftcheck._util.sites import is_called_by, user_site
from ftcheck._util.trees import is_inexact
from ftcheck.errors import RematError

_STEPS = {"sign", "sgn", "round", "floor", "ceil", "trunc", "heaviside"}  # their derivative is zero


class _Made(Mode):
    """Sees the results that a torch function mode does not, such as TorchScript's."""

    def __init__(self, note: Callable[[Any, Any], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        restore_math_bits()
        self._note(result := op(*args, **(kwargs or {})), (args, kwargs))
        return result


class SameStandIns(TorchFunctionMode):
    """Gives a custom backward that closes over a tensor the stand-in that the forward pass had for it."""

    def __init__(self, example: "Example") -> None:
        super().__init__()
        self._swap = example.used_for

    def around(self, node: Any) -> None:
        def enter(*_: object) -> None:
            self.__enter__()

        node.register_prehook(enter)
        node.register_hook(lambda *_: self.__exit__(None, None, None))

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        swapped: Any = optree.tree_map(self._swap, (tuple(args), kwargs or {}))  # type: ignore[arg-type]
        return func(*swapped[0], **swapped[1])


def _renamed(tensor: Tensor) -> Tensor:
    """Another object, since a suspended level may have wrapped this one too."""
    with functorch.down_to(0):
        return tensor.view_as(tensor) if tensor.layout == torch.strided else tensor.clone()


class Example(SwapsTensors):
    """Swaps each tensor of a transform for this example's part of it, as a leaf of plain autograd.

    Arguments are swapped beforehand, and what the code closes over is swapped as it is used. A transform
    that starts inside reuses the numbers of the suspended levels, so its wrappers are known by their data.
    """

    def __init__(
        self,
        index: dict[int, int],
        moving: Callable[[Tensor], bool],
        sizes: dict[int, int],
        outer: "Example | None",
    ) -> None:
        super().__init__()
        self._index, self._moving, self._outer, self._start = index, moving, outer, next_sequence_number()
        self._sizes = sizes  # of the suspended vmaps
        self.stand_ins: dict[int, tuple[Tensor, Tensor]] = {}  # by id: the tensor, and its stand-in
        self.private = weakref.WeakValueDictionary[int, Tensor]()  # by id: what was made in here
        self.gradients: dict[int, tuple[Tensor, Tensor | None]] = {}  # by id: an outer leaf, and its `.grad`
        self._own: set[int] = set()  # the ids of the stand-ins
        self.mapped: set[int] = set()  # the vmap levels that it has met
        self.varying = weakref.WeakValueDictionary[int, Tensor]()  # by id: what differs between the examples
        # By id: what a custom Function's forward has computed from a tracked tensor, unseen by autograd.
        self.unrecorded = weakref.WeakValueDictionary[int, Tensor]()

    @contextmanager
    def entered(self) -> Iterator["Example"]:
        with below_user_modes(_Made(self._note)), self:
            yield self

    def plain(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self.stand_ins:
            with no_torch_function(), functorch.down_to(0), WithoutModes():
                layers = list(functorch.layers(tensor))
                data = layers[-1].detach()
                for layer in reversed([layer for layer in layers if functorch.is_batched(layer)]):
                    self.mapped.add(level := functorch.level_of(layer))
                    data = data.select(functorch.batch_dim(layer), self._index.get(level, 0))
                self.stand_ins[id(tensor)] = tensor, data.detach().requires_grad_(self._moving(tensor))
            self._own.add(id(stand_in := self.stand_ins[id(tensor)][1]))
            if any(map(functorch.is_batched, layers)):
                self.varying[id(stand_in)] = stand_in
        return self.stand_ins[id(tensor)][1]

    def used_for(self, leaf: Any) -> Any:
        """Its stand-in, if it has got one."""
        return self.stand_ins.get(id(leaf), (leaf, leaf))[1]

    def swap(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        with no_torch_function():
            if functorch.level_of(leaf) != -1 and self._is_made_here(leaf):
                return leaf
            if self._outer is not None:
                leaf = self._outer.swap(leaf)
            if functorch.level_of(leaf) != -1:
                is_theirs = self._fits_the_vmaps(leaf)
            elif leaf.grad_fn is not None:
                is_theirs = sequence_number(leaf.grad_fn) < self._start
            else:  # its hooks would run once for the graph in here, and once more outside
                is_outer = leaf.requires_grad and id(leaf) not in self.private and id(leaf) not in self._own
                is_theirs = is_outer and (bool(hooks_of(leaf)) or id(leaf) in self.stand_ins)
                if is_outer and id(leaf) not in self.gradients:
                    self.gradients[id(leaf)] = leaf, None if leaf.grad is None else leaf.grad.clone()
        return self.plain(leaf) if is_theirs and id(leaf) not in self._own else leaf

    def _is_made_here(self, wrapper: Tensor) -> bool:
        return any(id(layer) in self.private or id(layer) in self._own for layer in functorch.layers(wrapper))

    def _fits_the_vmaps(self, wrapper: Tensor) -> bool:
        """One that does not was made in here, by torch.vmap from a constant."""
        batched = filter(functorch.is_batched, functorch.layers(wrapper))
        size = lambda layer: functorch.unwrap(layer).shape[functorch.batch_dim(layer)]
        return all(self._sizes.get(functorch.level_of(tensor)) == size(tensor) for tensor in batched)

    def _note(self, result: Any, arguments: Any) -> None:
        given = {id(leaf) for leaf in optree.tree_leaves(arguments)}
        varies = any(tensor in self.varying for tensor in given)
        for leaf in optree.tree_leaves(result):
            if isinstance(leaf, Tensor):
                data = functorch.data_of(leaf)
                if id(leaf) not in given:
                    self.private[id(data)] = data
                if varies and id(data) in self.private:
                    self.varying[id(data)] = data

    def _in_a_custom_forward(self, func: Any, arguments: Any, result: Any) -> None:
        with no_torch_function():
            floats = list(filter(is_inexact, optree.tree_leaves(arguments)))
            if any(id(x) in self._own and x.requires_grad for x in floats) and is_called_by(
                CheckpointFunction.forward
            ):
                raise RematError(
                    f"at {user_site()}, torch's reentrant checkpoint would hide a tensor from from_autograd. "
                    "Use ftcheck.remat in its place."
                )
            name = name_of_call(func)
            is_flat = name in _STEPS or name.endswith("_like") or name.startswith("new_")
            if not is_flat and any(tensor.requires_grad or id(tensor) in self.unrecorded for tensor in floats):
                self.unrecorded.update({id(x): x for x in optree.tree_leaves(result) if is_inexact(x)})

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func == set_hooks:  # a view is rebuilding its grad_fn, and asking for that now would deadlock
            return func(*args)
        if func is Tensor.requires_grad_ and functorch.current_level():  # torch.func's, on a new wrapper
            self.private[id(args[0])] = args[0]
        arguments: Any = tuple(args), kwargs or {}
        swapped: Any = optree.tree_map(self.swap, arguments)
        result = func(*swapped[0], **swapped[1])
        if func is show_before_wrapping:
            result = [tensor if functorch.level_of(tensor) != -1 else _renamed(tensor) for tensor in result]
        self._note(result, swapped)
        if not (forward_grad_enabled() or torch.is_grad_enabled()):
            self._in_a_custom_forward(func, swapped, result)
        return result
