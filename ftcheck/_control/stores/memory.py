"""The stores that keep checkpoints in memory."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ftcheck._util.state import RandomState


class Checkpoint(NamedTuple):
    """All that it takes to go on from a step."""

    t: int  # how many steps have been taken
    carry: dict[int, Tensor | None]  # None where it is still the first carry, which a backward pass has anyway
    random: RandomState | None
    residuals: Sequence[Tensor] = ()  # of this step, where there is room for them

    def mapped(self, fn: Callable[[int, Tensor], Tensor]) -> "Checkpoint":
        carry = {place: None if tensor is None else fn(place, tensor) for place, tensor in self.carry.items()}
        return self._replace(carry=carry)


class Store:
    """A stack of checkpoints, with the earliest step at the bottom. This one leaves them where they are."""

    is_closed = False

    def __init__(self) -> None:
        self._stack: list[Checkpoint] = []

    def __len__(self) -> int:
        return len(self._stack)

    def push(self, checkpoint: Checkpoint) -> None:
        self._stack.append(checkpoint)

    def top(self) -> Checkpoint:
        return self._stack[-1]

    def drop(self) -> None:
        """The top one."""
        self._stack.pop()

    def read_ahead(self) -> None:
        """The top one will be wanted next."""

    def drop_every_other(self) -> None:
        del self._stack[1::2]

    def tensors(self) -> list[Tensor]:
        """Those that take memory beside the model."""
        return [
            tensor for checkpoint in self._stack for tensor in checkpoint.carry.values() if tensor is not None
        ]

    def settle(self, unshared: Callable[[Iterable[Tensor | None]], list[Tensor | None]]) -> None:
        """After a forward pass, whose inputs and results may then be overwritten."""
        for checkpoint in self._stack:
            checkpoint.carry.update(zip(checkpoint.carry, unshared(checkpoint.carry.values()), strict=True))

    def close(self, has_failed: bool) -> None:
        self._stack.clear()


class HostStore(Store):
    """Its copies are queued on the device's stream, so the host never waits for one."""

    def __init__(self) -> None:
        super().__init__()
        self._devices: dict[int, torch.device] = {}

    def push(self, checkpoint: Checkpoint) -> None:
        self._devices |= {place: x.device for place, x in checkpoint.carry.items() if x is not None}
        super().push(checkpoint.mapped(lambda _, tensor: on_the_host(tensor)))

    def top(self) -> Checkpoint:
        return super().top().mapped(lambda place, tensor: tensor.to(self._devices[place], non_blocking=True))

    def tensors(self) -> list[Tensor]:
        return []

    def settle(self, unshared: Callable[[Iterable[Tensor | None]], list[Tensor | None]]) -> None: ...


def on_the_host(tensor: Tensor) -> Tensor:
    """A copy, which is ready once the device's stream has come this far."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    return copy.copy_(tensor, non_blocking=tensor.is_cuda)
