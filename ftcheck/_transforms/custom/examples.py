"""Run code that no transform can enter: on plain tensors, for one example of the active vmaps at a time."""

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import optree
import torch
from torch import Tensor

from ftcheck._tape.scopes import CannotTrace
from ftcheck._torch import functorch
from ftcheck._torch.autograd import ban_lifted, hooks_of, next_sequence_number, set_forward_grad_enabled
from ftcheck._torch.dispatch import is_tracing, no_torch_function
from ftcheck._torch.nodes import sequence_number
from ftcheck._torch.overrides import default_device, no_function_modes
from ftcheck._transforms.custom.levels import levels_of
from ftcheck._transforms.mixed.calls import SwapsTensors, show_before_wrapping
from ftcheck._util.state import RandomState
from ftcheck._util.trees import Flat
from ftcheck.errors import RematError

T = TypeVar("T")


@contextmanager
def outside_all_transforms() -> Iterator[None]:
    device = default_device()
    with functorch.down_to(0), no_function_modes(), ban_lifted(), set_forward_grad_enabled(True):
        if device.type == "cpu":
            yield
        else:
            with device:
                yield


def _renamed(tensor: Tensor) -> Tensor:
    """Another object, since a suspended level may have wrapped this one too."""
    with functorch.down_to(0):
        return tensor.view_as(tensor) if tensor.layout == torch.strided else tensor.clone()


class Example(SwapsTensors):
    """Swaps each tensor of a transform for this example's part of it, as a leaf of plain autograd.

    Arguments are swapped beforehand, and what the code closes over is swapped as it is used. A transform
    that starts inside reuses the numbers of the suspended levels, so its wrappers are known by their data.
    """

    def __init__(self, index: dict[int, int], moving: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self._index, self._moving, self._start = index, moving, next_sequence_number()
        self.stand_ins: dict[int, tuple[Tensor, Tensor]] = {}  # by id: the tensor, and its stand-in
        self.private = weakref.WeakValueDictionary[int, Tensor]()  # by id: what was made in here
        self.gradients: dict[int, tuple[Tensor, Tensor | None]] = {}  # by id: an outer leaf, and its `.grad`
        self._own: set[int] = set()  # the ids of the stand-ins
        self.mapped: set[int] = set()  # the vmap levels that it has met

    def plain(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self.stand_ins:
            with no_torch_function(), functorch.down_to(0):
                layers = list(functorch.layers(tensor))
                data = layers[-1].detach()
                for layer in reversed([each for each in layers if functorch.is_batched(each)]):
                    self.mapped.add(level := functorch.level_of(layer))
                    data = data.select(functorch.batch_dim(layer), self._index.get(level, 0))
                self.stand_ins[id(tensor)] = tensor, data.detach().requires_grad_(self._moving(tensor))
            self._own.add(id(self.stand_ins[id(tensor)][1]))
        return self.stand_ins[id(tensor)][1]

    def swap(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        with no_torch_function():
            if functorch.level_of(leaf) != -1:
                data = functorch.data_of(leaf)
                is_theirs = id(data) not in self.private and id(data) not in self._own
            elif leaf.grad_fn is not None:
                is_theirs = sequence_number(leaf.grad_fn) < self._start
            else:  # its hooks would run once for the graph in here, and once more outside
                is_theirs = leaf.requires_grad and bool(hooks_of(leaf)) and id(leaf) not in self.private
                if leaf.requires_grad and id(leaf) not in self.private and id(leaf) not in self.gradients:
                    self.gradients[id(leaf)] = leaf, None if leaf.grad is None else leaf.grad.clone()
        return self.plain(leaf) if is_theirs and id(leaf) not in self._own else leaf

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        arguments: Any = tuple(args), kwargs or {}
        swapped: Any = optree.tree_map(self.swap, arguments)
        result = func(*swapped[0], **swapped[1])
        if func is show_before_wrapping:
            result = [each if functorch.level_of(each) != -1 else _renamed(each) for each in result]
        given = {id(each) for each in optree.tree_leaves(swapped)}
        for each in optree.tree_leaves(result):
            if isinstance(each, Tensor) and id(each) not in given:
                data = functorch.data_of(each)
                self.private[id(data)] = data
        return result


class Examples(Generic[T]):
    """`run(example)` for each example. Only the vmaps whose tensors it uses, or that want its draws, count."""

    def __init__(self, run: Callable[[Example], T], devices: Sequence[torch.device], *, tracks: bool) -> None:
        if (vmaps := functorch.vmap_levels()) and is_tracing():
            raise CannotTrace("from_autograd takes a vmap's examples one by one", "Put the jit inside it.")
        sizes = {level: size for level, (size, _) in vmaps.items()}
        stack, is_grad_enabled = functorch.suspended_levels(), torch.is_grad_enabled()

        def moving(tensor: Tensor) -> bool:
            with stack(), torch.set_grad_enabled(is_grad_enabled):
                return tracks and bool(levels_of(tensor))

        def one(index: dict[int, int]) -> tuple[Example, T]:
            with Example(index, moving) as example:
                return example, run(example)

        with outside_all_transforms():
            start = RandomState(devices) if vmaps else None
            first = one({})
            draws = start is not None and start != RandomState(devices)
            ways = {way for _, way in vmaps.values()} if draws else set()
            if "error" in ways or len(ways) > 1:
                raise RematError('random numbers were drawn under vmap: pass randomness="different" or "same"')
            mapped = set(vmaps) if "different" in ways else first[0].mapped
            while True:
                self.levels, self.runs = sorted(mapped), [first]
                for index in list(itertools.product(*(range(sizes[level]) for level in self.levels)))[1:]:
                    if start is not None and "same" in ways:
                        start.rewind()
                    self.runs.append(one(dict(zip(self.levels, index, strict=True))))
                if (met := set().union(*(example.mapped for example, _ in self.runs))) <= mapped:
                    break
                mapped = mapped | met  # a later example took a branch to another vmap's tensor
        self._shape = [sizes[level] for level in self.levels]

    def output(self: "Examples[Flat]") -> Flat:
        """The structure that all examples have returned."""
        first, *others = (flat for _, flat in self.runs)
        if not all(map(first.is_like, others)):
            raise RematError(
                "under vmap, a function must return the same structure and constants for every example"
            )
        return first

    def gathered(self, tensors: Sequence[Tensor]) -> Tensor:
        """One tensor under the vmaps, from one for each example."""
        with outside_all_transforms():
            if len({each.shape for each in tensors}) > 1:
                raise RematError("under vmap, a function must return the same shapes for every example")
            result = (
                torch.stack(list(tensors)).reshape(*self._shape, *tensors[0].shape)
                if self.levels
                else tensors[0]
            )
        for level in self.levels:
            result = functorch.wrap_batched(result, 0, level)
        return result

    def numbers(self) -> Tensor:
        """Each example's place in `runs`."""
        with outside_all_transforms():
            numbers = [torch.full((), i, device="cpu") for i in range(len(self.runs))]
        return self.gathered(numbers)
