"""Let each replicated tensor enter `shard_map`, those that its function closes over too.

One that slipped in would get only this rank's part of its gradient. So a mode swaps each differentiated tensor
from outside as it is used, and at the end the graphs of the results are searched for any that it has missed.
"""

import gc
import inspect
import itertools
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import optree
import torch
from torch import Tensor, UntypedStorage, nn

from ftcheck._guard.code.frames import traced_by
from ftcheck._program.call import SwapsInputs
from ftcheck._program.collective import collective, compare
from ftcheck._program.send import sketch_of
from ftcheck._program.shards import collectives_behind
from ftcheck._torch import functorch
from ftcheck._torch.autograd import next_sequence_number
from ftcheck._torch.compilers.dynamo import never_compile
from ftcheck._torch.compilers.tracing import is_real
from ftcheck._torch.dispatch import is_tracing, no_torch_function
from ftcheck._torch.distributed import is_dtensor
from ftcheck._torch.nodes import all_nodes, is_reentrant, leaf_of, sequence_number
from ftcheck._torch.overrides import function_modes, innermost_function_mode, no_function_modes
from ftcheck._torch.tensors import kind_of
from ftcheck._transforms.mixed.calls import SwapsTensors, name_of_call
from ftcheck._util.ranks import channel_of
from ftcheck.errors import RematError

_VIEWS = {"T", "mT", "H", "mH", "real", "imag"}  # the attributes that are computed from a tensor
_ABOUT_THE_OBJECT = re.compile(
    r"register_\w+|is_\w+|requires_grad_|retain_grad|detach|size|dim|numel|stride|storage_offset|data_ptr"
    r"|untyped_storage|__(set|hash|deepcopy|len|repr)__"
)
_DEEPEST = 4  # closures and containers between a function and a module


class Boundary(SwapsInputs, SwapsTensors):
    """That of one call. It is active while the function runs."""

    keeps_mixed_mode = True

    def __init__(self, group: str, fn: Callable[..., Any]) -> None:
        super().__init__()
        self._fn = fn
        self.group, self.outer = group, innermost_function_mode(Boundary)
        self._level, self._start = functorch.current_level(), next_sequence_number()
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}  # by id: the tensor, and what it has entered as
        self._gates: set[Any] = set()  # the autograd nodes by which tensors have entered
        self._sketches: list[Tensor] = []
        self._closed_over: list[Tensor] = []
        self._leaves = weakref.WeakValueDictionary[int, Tensor]()  # these two have been made inside
        self._storages = weakref.WeakSet[UntypedStorage]()

    def enter(self, kind: str, tensors: Sequence[Tensor]) -> list[Tensor]:
        """As `collective`. Only a tensor that is differentiated has any use for a node."""
        with no_torch_function():
            if kind == "enter" and channel_of(self.group).has_sent_outside:
                _refuse_collectives_behind(tensors, self.group)
            self._sketches += map(sketch_of, tensors if kind == "enter" else ())
            chosen = [
                i for i, tensor in enumerate(tensors) if any(True for _ in functorch.tracked_layers(tensor))
            ]
            entered = dict(zip(chosen, collective(kind, [tensors[i] for i in chosen], self.group), strict=True))
            self._gates.update(layer.grad_fn for x in entered.values() for layer in functorch.tracked_layers(x))
        return [entered.get(i, tensor) for i, tensor in enumerate(tensors)]

    def swap(self, tensor: Any) -> Any:
        if not (isinstance(tensor, Tensor) and torch.is_grad_enabled()):
            return tensor
        if id(tensor) not in self._stand_ins and self._must_enter(tensor):
            self.let_in([tensor])
            self._closed_over.append(tensor)
        return self._stand_ins.get(id(tensor), (tensor, tensor))[1]

    def let_in(self, tensors: Sequence[Tensor]) -> None:
        """From now on, these are swapped for what they enter as."""
        with no_function_modes(), functorch.down_to(self._level), torch.enable_grad():
            live = map(functorch.unwrap_dead, tensors)
            entered = self.enter("enter", list(live if self.outer is None else map(self.outer.swap, live)))
        self._stand_ins |= {id(x): (x, stand_in) for x, stand_in in zip(tensors, entered, strict=True)}

    def _must_enter(self, tensor: Tensor) -> bool:
        with no_torch_function():
            if functorch.level_of(live := functorch.unwrap_dead(tensor)) > self._level or is_dtensor(live):
                return False
            is_outside = any(map(self._is_from_outside, functorch.tracked_layers(live)))
            # A capture reads a real tensor only to make a fake of it.
            return is_outside and not (is_tracing() and is_real(functorch.data_of(live)))

    def _is_from_outside(self, layer: Tensor) -> bool:
        return not (self._is_made_inside(layer) if layer.grad_fn is None else self._is_inside(layer.grad_fn))

    def _is_made_inside(self, leaf: Tensor) -> bool:
        is_plain = functorch.level_of(leaf) < 0 and kind_of(leaf).dense
        return id(leaf) in self._leaves or (is_plain and leaf.untyped_storage() in self._storages)

    def _is_inside(self, node: Any) -> bool:
        return self._start <= sequence_number(node) <= next_sequence_number()

    @never_compile
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        arguments: Any = tuple(args), kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # the graph's calls come here again when it runs
            return func(*arguments[0], **arguments[1])
        if (name := getattr(func, "__name__", "")) in ("requires_grad_", "__set__"):
            with no_torch_function():
                if not args[0].requires_grad:
                    self._leaves[id(args[0])] = args[0]
        if name_of_call(func) in _VIEWS if name == "__get__" else not _ABOUT_THE_OBJECT.fullmatch(name):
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

    def close(self, results: Sequence[Tensor]) -> None:
        """Check that nothing has slipped in, and that the ranks agree on what is replicated and tracked."""
        with no_torch_function(), traced_by(None):
            layers = [list(functorch.tracked_layers(result)) for result in results]
            goes_on = lambda node: node not in self._gates and self._is_inside(node)
            for node in all_nodes(itertools.chain(*layers), goes_on):
                is_inside = (
                    self._is_inside(node) if (leaf := leaf_of(node)) is None else self._is_made_inside(leaf)
                )
                if is_reentrant(node) or not is_inside:
                    raise RematError(
                        "shard_map: fn may use a differentiated tensor from outside where ftcheck cannot see "
                        "it, as in a torch.func transform, a custom Function, compiled code or a reentrant "
                        "checkpoint. Its gradient would lack the other ranks' parts. Pass it as a "
                        '"replicated" argument, and use remat as the checkpoint.'
                    )
            # Each has entered by a collective of its own, and must be the same parameter on all ranks.
            known = (
                (x for module in modules_of(self._fn) for x in module.parameters()) if self._closed_over else ()
            )
            numbers = {id(parameter): i for i, parameter in enumerate(known)}
            used = f" using parameters {[numbers.get(id(x)) for x in self._closed_over]}," * bool(numbers)
            compare(self._sketches, self.group, what=f"with derivatives of {[*map(len, layers)]},{used} ")


def is_inside(group: str) -> bool:
    return any(isinstance(mode, Boundary) and mode.group == group for mode in function_modes())


def modules_of(value: Any, depth: int = _DEEPEST) -> Iterator[nn.Module]:
    """Those that a function plainly closes over or names, in an order that all ranks have."""
    parts: Iterable[Any] = ()
    if isinstance(value, nn.Module):
        yield value
    elif isinstance(value, partial):
        parts = value.func, value.args, value.keywords
    elif inspect.ismethod(value):
        parts = value.__self__, *getattr(value.__self__, "__dict__", {}).values()
    elif inspect.isfunction(value):
        names = value.__code__.co_names
        parts = *gc.get_referents(*value.__closure__ or ()), *map(value.__globals__.get, names)
    elif isinstance(value, list | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
    for part in parts if depth else ():
        yield from modules_of(part, depth - 1)


def _refuse_collectives_behind(tensors: Sequence[Tensor], group: str) -> None:
    if kinds := collectives_behind(tensors, group) - {"enter", "leave", "shard"}:
        raise RematError(
            f"shard_map: a replicated tensor comes from {kinds.pop()} outside, whose backward pass would count "
            "each rank's copy of its gradient. Pass the shard, and call the collective inside."
        )
