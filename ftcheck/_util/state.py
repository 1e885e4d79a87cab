"""The state around a call that must be put back for the call to be made again."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor
from torch.overrides import TorchFunctionMode

from ftcheck._torch.backends import mps_generator


def default_generator(device: torch.device) -> Generator | None:
    if device.type == "cpu":
        return torch.default_generator
    if device.type == "mps":
        return mps_generator()
    module: Any = getattr(torch, device.type, None)
    if not hasattr(module, "default_generators"):
        return None
    index = module.current_device() if device.index is None else device.index
    module.init()
    generator: Generator = module.default_generators[index]
    return generator


def is_capturing(device: torch.device) -> bool:
    """In a CUDA graph's capture, a generator can be neither copied nor rewound."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@contextmanager
def rewound_to(generator: Generator, then: Generator) -> Iterator[None]:
    """Draw as `then` would, and afterwards go on as if nothing had been drawn.

    On CUDA the state is swapped and not set, since setting it makes cuDNN's RNNs reseed their dropout.
    """
    with ExitStack() as exits:
        if generator.device.type == "cuda" and _can_swap(generator):
            exits.callback(generator.graphsafe_set_state, generator.graphsafe_get_state())
            generator.graphsafe_set_state(then.clone_state())
        elif generator.device.type == "cuda" and generator.initial_seed() == then.initial_seed():
            exits.callback(generator.set_offset, generator.get_offset())
            generator.set_offset(then.get_offset())
        else:
            exits.callback(generator.set_state, generator.get_state())
            generator.set_state(then.get_state())
        yield


def _can_swap(generator: Generator) -> bool:
    """A device that poses as CUDA may not."""
    try:
        return generator.graphsafe_get_state() is not None
    except NotImplementedError:
        return False


def is_under_autocast(tensor: Tensor) -> bool:
    device = tensor.device.type
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def device_types() -> tuple[str, ...]:
    accelerator = torch.accelerator.current_accelerator()
    return ("cpu", accelerator.type) if accelerator and torch.accelerator.is_available() else ("cpu",)


class Precision(NamedTuple):
    """Autocast and the default dtype."""

    default_dtype: torch.dtype
    # For each type of device. The dtype matters while autocast is off too, as `torch.autocast`'s default.
    autocast: tuple[tuple[str, bool, torch.dtype], ...]

    @classmethod
    def now(cls) -> "Precision":
        is_enabled, dtype_of = torch.is_autocast_enabled, torch.get_autocast_dtype
        autocast = [(device, is_enabled(device), dtype_of(device)) for device in device_types()]
        return cls(torch.get_default_dtype(), tuple(autocast))

    def without_autocast(self) -> "Precision":
        return self._replace(autocast=tuple((device, False, dtype) for device, _, dtype in self.autocast))

    @property
    def autocast_dtypes(self) -> list[torch.dtype]:
        return [dtype for _, is_enabled, dtype in self.autocast if is_enabled]

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as exits:
            for device, is_enabled, dtype in self.autocast:
                if is_enabled or torch.is_autocast_enabled(device) or dtype != torch.get_autocast_dtype(device):
                    exits.enter_context(torch.autocast(device, dtype, enabled=is_enabled))
            if (now := torch.get_default_dtype()) != self.default_dtype:
                exits.callback(torch.set_default_dtype, now)
                torch.set_default_dtype(self.default_dtype)
            yield


class RandomState:
    """The default generators of the CPU and of `devices`, as they are now."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._states: dict[int, tuple[Generator, Generator]] = {}
        for device in sorted({torch.device("cpu"), *devices}, key=str):
            self.add_from([default_generator(device)])

    def add_from(self, arguments: Iterable[object]) -> None:
        """Take in the generators among the arguments of a call that is about to be made."""
        for argument in arguments:
            if isinstance(argument, Generator) and id(argument) not in self._states:
                self._states[id(argument)] = argument, argument.clone_state()

    def __eq__(self, other: object) -> bool:
        assert isinstance(other, RandomState)
        pairs = zip(self._states.values(), other._states.values(), strict=True)
        return all(torch.equal(ours.get_state(), theirs.get_state()) for (_, ours), (_, theirs) in pairs)

    def packed(self) -> Tensor:
        return torch.cat([then.get_state() for _, then in self._states.values()])

    def unpack(self, packed: Tensor) -> None:
        """Take on the states that `packed` gave for the same generators."""
        sizes = [len(then.get_state()) for _, then in self._states.values()]
        for (_, then), state in zip(self._states.values(), packed.split(sizes), strict=True):
            then.set_state(state.clone())

    def rewind(self) -> None:
        for generator, then in self._states.values():
            if generator.device.type == "cuda" and generator.initial_seed() == then.initial_seed():
                generator.set_offset(then.get_offset())
            else:
                generator.set_state(then.get_state())

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Rewind, and afterwards go on as if nothing had been drawn."""
        with ExitStack() as exits:
            for generator, then in self._states.values():
                exits.enter_context(rewound_to(generator, then))
            yield


class CollectGenerators(TorchFunctionMode):
    """Adds the generators that ops are given to a `RandomState`, before they draw."""

    def __init__(self, state: RandomState) -> None:
        super().__init__()
        self._state = state

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._state.add_from((*args, *(kwargs or {}).values()))
        return func(*args, **(kwargs or {}))


@contextmanager
def no_collections() -> Iterator[None]:
    """Turn off the garbage collector. It runs other people's Python, and takes long among many new objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
