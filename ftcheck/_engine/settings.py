"""The ambient state that a kernel reads, captured so that its replay sees the same."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from ftcheck._torch.backends import ACCELERATOR_SWITCHES, CPU_SWITCHES, Switch

_DEFAULT_DTYPE = Switch(torch.get_default_dtype, torch.set_default_dtype)
_GRAD_MODE = Switch(torch.is_grad_enabled, torch.set_grad_enabled)  # an LSTM's workspace depends on it

# Elementwise kernels read no backend flag, and they are most of a tape.
_SWITCHES = {
    "elementwise": (_DEFAULT_DTYPE,),
    "cpu": (_DEFAULT_DTYPE, _GRAD_MODE, *CPU_SWITCHES),
    "accelerator": (_DEFAULT_DTYPE, _GRAD_MODE, *ACCELERATOR_SWITCHES),
}

_CPU = torch.device("cpu")
_lock = threading.RLock()


class Settings(NamedTuple):
    scope: str
    values: tuple[Any, ...]
    stream: torch.Stream | None

    def differences(self) -> list[tuple[Switch, Any, Any]]:
        """Each switch that has moved since, with its value then and now."""
        switches = _SWITCHES[self.scope]
        if (values := tuple([switch.get() for switch in switches])) == self.values:
            return []
        return [
            (each, then, now)
            for each, then, now in zip(switches, self.values, values, strict=True)
            if now != then
        ]


_shared = lru_cache(maxsize=64)(Settings)  # thousands of nodes point to one object


def capture(device: torch.device, elementwise: bool) -> Settings:
    on_cpu = device == _CPU
    scope = "elementwise" if elementwise else "cpu" if on_cpu else "accelerator"
    values = tuple([switch.get() for switch in _SWITCHES[scope]])
    return _shared(scope, values, None if on_cpu else current_stream(device))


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
