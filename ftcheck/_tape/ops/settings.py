"""The process-wide flags and the stream that a kernel reads, captured so that its replay sees the same."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Literal

import torch

from ftcheck._torch.backends import ACCELERATOR_SWITCHES, CPU_MATMUL_SWITCHES, CPU_SWITCHES, Switch

_DEFAULT_DTYPE = Switch(torch.get_default_dtype, torch.set_default_dtype)
_GRAD_MODE = Switch(torch.is_grad_enabled, torch.set_grad_enabled)  # an LSTM's workspace depends on it

# Which switches a kernel may read. Most of a tape reads few, and each costs time to ask.
Scope = Literal["dtype", "matmul", "any"]

_ON_CPU: dict[Scope, tuple[Switch, ...]] = {
    "dtype": (_DEFAULT_DTYPE,),
    "matmul": CPU_MATMUL_SWITCHES,
    "any": (_DEFAULT_DTYPE, _GRAD_MODE, *CPU_SWITCHES),
}
_ELSEWHERE: dict[Scope, tuple[Switch, ...]] = {
    "dtype": (_DEFAULT_DTYPE,),
    "matmul": ACCELERATOR_SWITCHES,
    "any": (_DEFAULT_DTYPE, _GRAD_MODE, *ACCELERATOR_SWITCHES),
}

_CPU = torch.device("cpu")
_lock = threading.RLock()


class KernelSettings:
    """The switches that one kernel may have read, with their values then."""

    __slots__ = ("stream", "switches", "values")

    def __init__(self, scope: Scope, on_cpu: bool, stream: torch.Stream | None, *values: Any) -> None:
        self.switches, self.stream, self.values = (_ON_CPU if on_cpu else _ELSEWHERE)[scope], stream, values

    def differences(self) -> list[tuple[Switch, Any, Any]]:
        """Each switch that has moved since, with its value then and now."""
        moved = []
        for i, switch in enumerate(self.switches):
            if (now := switch.get()) != self.values[i]:
                moved.append((switch, self.values[i], now))
        return moved


_shared = lru_cache(maxsize=64)(KernelSettings)  # thousands of nodes point to one object


def capture(device: torch.device, scope: Scope) -> KernelSettings:
    on_cpu = device == _CPU
    values = [switch.get() for switch in (_ON_CPU if on_cpu else _ELSEWHERE)[scope]]
    return _shared(scope, on_cpu, None if on_cpu else current_stream(device), *values)


def all_flags() -> list[Switch]:
    return [_DEFAULT_DTYPE, *CPU_SWITCHES, *ACCELERATOR_SWITCHES]


@contextmanager
def restored(differences: list[tuple[Switch, Any, Any]]) -> Iterator[None]:
    with _lock:
        try:
            for switch, then, _ in differences:
                switch.set(then)
            yield
        finally:
            for switch, _, now in differences:
                switch.set(now)


def current_stream(device: torch.device) -> torch.Stream | None:
    accelerator = None if device == _CPU else torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type != device.type or not torch.accelerator.is_available():
        return None
    return torch.accelerator.current_stream(device)


def wait_for(stream: torch.Stream) -> torch.Stream | None:
    """Order this thread's work after `stream`. Returns the current stream if it is another."""
    current = torch.accelerator.current_stream(stream.device)
    if current == stream:
        return None
    current.wait_stream(stream)
    return current
