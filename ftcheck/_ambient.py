"""The state around a call that must be put back for the call to be made again."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Generator

from ftcheck._engine.rng import default_generator


class Precision:
    """Autocast and the default dtype, as they are now."""

    def __init__(self) -> None:
        accelerator = torch.accelerator.current_accelerator()
        devices = ["cpu", *([accelerator.type] if accelerator and torch.accelerator.is_available() else [])]
        self._autocast = {
            device: torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
            for device in devices
        }
        self._default_dtype = torch.get_default_dtype()

    @property
    def autocast_dtypes(self) -> list[torch.dtype]:
        return [dtype for dtype in self._autocast.values() if dtype is not None]

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as exits:
            for device, dtype in self._autocast.items():
                if dtype is not None or torch.is_autocast_enabled(device):
                    exits.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
            if (now := torch.get_default_dtype()) != self._default_dtype:
                exits.callback(torch.set_default_dtype, now)
                torch.set_default_dtype(self._default_dtype)
            yield


class RandomState:
    """The default generators of the CPU and of `devices`, as they are now."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._states: dict[int, tuple[Generator, Generator]] = {}
        for device in {torch.device("cpu"), *devices}:
            if (generator := default_generator(device)) is not None:
                self.add(generator)

    def add(self, generator: Generator) -> None:
        if id(generator) not in self._states:
            self._states[id(generator)] = generator, generator.clone_state()

    def rewind(self) -> None:
        for generator, then in self._states.values():
            generator.set_state(then.get_state())

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Rewind, and afterwards go on as if nothing had been drawn."""
        now = [(generator, generator.get_state()) for generator, _ in self._states.values()]
        self.rewind()
        try:
            yield
        finally:
            for generator, state in now:
                generator.set_state(state)
