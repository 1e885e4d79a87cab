"""Let each replicated tensor enter `shard_map`, those that its function closes over too.

One that slipped in would get only this rank's part of its gradient. So a mode swaps each differentiated tensor
from outside as it is used, and at the end the graphs of the results are searched for any that it has missed.
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import optree
import torch
from torch import Tensor, UntypedStorage

from ftcheck._distributed.dtensors import is_dtensor
from ftcheck._program.call import SwapsInputs
from ftcheck._program.collective import collective, new_tag
from ftcheck._program.send import SEND
from ftcheck._rules.forms.precision import wide
from ftcheck._torch import functorch
from ftcheck._torch.autograd import next_sequence_number
from ftcheck._torch.dispatch import no_torch_function
from ftcheck._torch.nodes import all_nodes, leaf_of, sequence_number
from ftcheck._torch.overrides import innermost_function_mode, no_function_modes
from ftcheck._torch.tensors import kind_of
from ftcheck._transforms.mixed.calls import SwapsTensors, name_of_call
from ftcheck.errors import RematError

# These ask about the tensor itself, or change it, and so must be given the original.
_ON_ITSELF = {"grad", "grad_fn", "is_leaf", "data", "requires_grad", "requires_grad_", "detach", "retain_grad"}
_ON_ITSELF |= {
    "register_hook",
    "shape",
    "dtype",
    "device",
    "size",
    "dim",
    "__set__",
    "__hash__",
    "__deepcopy__",
}


class Boundary(SwapsInputs, SwapsTensors):
    """That of one call. It is active while the function runs."""

    keeps_mixed_mode = True

    def __init__(self, group: str) -> None:
        super().__init__()
        self.group, self.outer = group, innermost_function_mode(Boundary)
        self._level, self._start = functorch.current_level(), next_sequence_number()
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}  # by id: the tensor, and what it has entered as
        self._gates: set[Any] = set()  # the autograd nodes by which tensors have entered
        self._sketches: list[Tensor] = []
        self._leaves = weakref.WeakValueDictionary[int, Tensor]()  # these two have been made inside
        self._storages = weakref.WeakSet[UntypedStorage]()

    def enter(self, kind: str, tensors: Sequence[Tensor]) -> list[Tensor]:
        """As `collective`. Only a tensor that is differentiated has any use for a node."""
        with no_torch_function():
            self._sketches += map(_sketch, tensors if kind == "enter" else ())
            chosen = [
                i for i, tensor in enumerate(tensors) if any(True for _ in functorch.tracked_layers(tensor))
            ]
            entered = dict(zip(chosen, collective(kind, [tensors[i] for i in chosen], self.group), strict=True))
            self._gates.update(layer.grad_fn for x in entered.values() for layer in functorch.tracked_layers(x))
        return [entered.get(i, tensor) for i, tensor in enumerate(tensors)]

    def swap(self, tensor: Any) -> Any:
        if not (isinstance(tensor, Tensor) and torch.is_grad_enabled()):
            return tensor
        if id(tensor) in self._stand_ins:
            return self._stand_ins[id(tensor)][1]
        with no_torch_function():
            if functorch.level_of(live := functorch.unwrap_dead(tensor)) > self._level:
                return tensor
            if not any(map(self._is_from_outside, functorch.tracked_layers(live))) or is_dtensor(live):
                return tensor
        with no_function_modes(), functorch.down_to(self._level), torch.enable_grad():
            (stand_in,) = self.enter("enter", [live if self.outer is None else self.outer.swap(live)])
        self._stand_ins[id(tensor)] = tensor, stand_in
        return stand_in

    def _is_from_outside(self, layer: Tensor) -> bool:
        return not (self._is_made_inside(layer) if layer.grad_fn is None else self._is_inside(layer.grad_fn))

    def _is_made_inside(self, leaf: Tensor) -> bool:
        is_plain = functorch.level_of(leaf) < 0 and kind_of(leaf).dense
        return id(leaf) in self._leaves or (is_plain and leaf.untyped_storage() in self._storages)

    def _is_inside(self, node: Any) -> bool:
        return self._start <= sequence_number(node) <= next_sequence_number()

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        arguments: Any = tuple(args), kwargs or {}
        name = name_of_call(func)
        if name in ("requires_grad_", "__set__"):
            with no_torch_function():
                self._leaves |= {} if args[0].requires_grad else {id(args[0]): args[0]}
        if name not in _ON_ITSELF:
            arguments = optree.tree_map(self.swap, arguments)
        result = func(*arguments[0], **arguments[1])
        if isinstance(result, Tensor) and not functorch.current_level():
            self._note(result, optree.tree_leaves(arguments))
        return result

    def _note(self, result: Tensor, given: Iterable[Any]) -> None:
        """New memory may become a leaf unseen, by `nn.Parameter`."""
        with no_torch_function():
            if kind_of(result).dense:
                old = (x.untyped_storage() for x in given if isinstance(x, Tensor) and kind_of(x).dense)
                if not any(storage is result.untyped_storage() for storage in old):
                    self._storages.add(result.untyped_storage())

    def close(self, results: Iterable[Tensor]) -> None:
        """Check that nothing has slipped in, and that all ranks have had the same replicated tensors."""
        with no_torch_function():
            layers = [layer for result in results for layer in functorch.tracked_layers(result)]
            for node in all_nodes(layers, lambda node: node not in self._gates and self._is_inside(node)):
                if not (
                    self._is_inside(node) if (leaf := leaf_of(node)) is None else self._is_made_inside(leaf)
                ):
                    raise RematError(
                        "shard_map: fn uses a differentiated tensor from outside where ftcheck cannot see it, "
                        "as in a torch.func transform, a custom Function or TorchScript. Its gradient would "
                        'lack the other ranks\' parts. Pass it as a "replicated" argument.'
                    )
            with functorch.down_to(0):
                SEND(
                    self._sketches or [torch.zeros(3, device="cpu")],
                    "compare",
                    [],
                    self.group,
                    new_tag(self.group),
                )


def _sketch(tensor: Tensor) -> Tensor:
    """Its sum, its norm, and how far rounding may move those on another rank."""
    with functorch.down_to(0), torch.no_grad():
        data = functorch.data_of(tensor).detach()
        data = data if data.is_floating_point() or data.is_complex() else data.double()
        dtype = wide(data.new_empty(0)).dtype
        total, norm = data.sum(dtype=dtype).real, torch.linalg.vector_norm(data, dtype=dtype)
        return torch.stack([total, norm, torch.full_like(norm, min(torch.finfo(data.dtype).eps ** 0.5, 0.01))])
