"""Run code that no transform can enter: on plain tensors, for one example of the active vmaps at a time."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

import torch
from torch import Tensor

from ftcheck._rules.routing import exact_layers
from ftcheck._tape.scopes import CannotTrace, any_hooks_allowed
from ftcheck._torch import functorch
from ftcheck._torch.autograd import set_forward_grad_enabled
from ftcheck._torch.dispatch import is_tracing
from ftcheck._torch.overrides import default_device, find_mode, no_function_modes
from ftcheck._transforms.custom.levels import levels_of
from ftcheck._transforms.custom.stand_ins import Example
from ftcheck._util.state import RandomState
from ftcheck._util.trees import Flat
from ftcheck.errors import RematError

T = TypeVar("T")


@contextmanager
def outside_all_transforms() -> Iterator[None]:
    device = default_device()
    with functorch.down_to(0), no_function_modes(), any_hooks_allowed(), set_forward_grad_enabled(True):
        if device.type == "cpu":
            yield
        else:
            with device:
                yield


class Examples(Generic[T]):
    """`run(example)` for each example. Only the vmaps whose tensors it uses, or that want its draws, count."""

    def __init__(self, run: Callable[[Example], T], devices: Sequence[torch.device], *, tracks: bool) -> None:
        if (vmaps := functorch.vmap_levels()) and is_tracing():
            raise CannotTrace("from_autograd takes a vmap's examples one by one", "Put the jit inside it.")
        sizes = {level: size for level, (size, _) in vmaps.items()}
        outer = find_mode(Example)
        stack, is_grad_enabled = functorch.suspended_levels(), torch.is_grad_enabled()

        def moving(tensor: Tensor) -> bool:
            with stack(), torch.set_grad_enabled(is_grad_enabled):
                return tracks and bool(levels_of(tensor))

        def one(index: dict[int, int]) -> tuple[Example, T]:
            with exact_layers(), Example(index, moving, sizes, outer).entered() as example:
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
        if not all(other.is_like(first) for other in others):
            raise RematError(
                "under vmap, a function must return the same structure and constants for every example"
            )
        return first

    def gathered(self, tensors: Sequence[Tensor]) -> Tensor:
        """One tensor under the vmaps, from one for each example."""
        with outside_all_transforms():
            if len({tensor.shape for tensor in tensors}) > 1:
                raise RematError("under vmap, a function must return the same shapes for every example")
            result = (
                torch.stack(list(tensors)).reshape(*self._shape, *tensors[0].shape)
                if self.levels
                else tensors[0]
            )
        return functorch.mapped_by(result, self.levels)

    def numbers(self) -> Tensor:
        """Each example's place in `runs`."""
        with outside_all_transforms():
            numbers = [torch.full((), i, device="cpu") for i in range(len(self.runs))]
        return self.gathered(numbers)
