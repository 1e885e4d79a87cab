"""What a function may do with torch's generators while it is captured."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Generator

from ftcheck._guard.failures import Uncapturable
from ftcheck._tape.ops import rng
from ftcheck._tape.ops.opclass import classify
from ftcheck._tape.tape import tick
from ftcheck._torch.compilers.tracing import generator_id
from ftcheck._util.sites import user_site
from ftcheck._util.state import default_generator, rewound_to

_MARK = 0x5EED << 32  # far from any seed that a user would type


class _Marked:
    """A generator that has been lent a state with a seed of its own. It is not reseeded, as cuDNN would see."""

    def __init__(self, generator: Generator) -> None:
        self._generator, self._loan = generator, ExitStack()
        self.renew()

    def renew(self) -> None:
        self.restore()
        self._seed = _MARK + tick()
        marked = Generator(self._generator.device).manual_seed(self._seed)
        self._loan.enter_context(rewound_to(self._generator, marked))

    def is_intact(self) -> bool:
        return self._generator.initial_seed() == self._seed

    def restore(self) -> None:
        self._loan.close()


class GeneratorChecks:
    """Notices a generator being set during a capture. Fake draws do not move one, so each gives it a new seed.

    It must be told of each generator that the function may use, before it does.
    """

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._marked: dict[int, _Marked] = {}
        self._devices = {torch.device("cpu"), *devices}

    def add_device(self, device: torch.device) -> None:
        if (generator := default_generator(device)) is not None:
            self.add(generator)

    def add(self, generator: Generator) -> None:
        if generator_id(generator) not in self._marked:
            self._marked[generator_id(generator)] = _Marked(generator)

    def _check_seeds(self, given: Sequence[Generator] = ()) -> None:
        is_new = any(generator_id(generator) not in self._marked for generator in given)
        if is_new or not all(marked.is_intact() for marked in self._marked.values()):
            raise Uncapturable(
                f"before {user_site()}, fn makes, seeds or rewinds a generator, and a graph only draws afresh",
                'Seed outside the jit. With random ops, use ftcheck.remat and mode="reverse" in place of '
                'torch.utils.checkpoint and mode="mixed".',
            )

    def before_op(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if classify(op).random and rng.draws(op, args, kwargs):
            self._check_seeds([arg for arg in (*args, *kwargs.values()) if isinstance(arg, Generator)])
            for marked in self._marked.values():
                marked.renew()

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Afterwards, every generator is as it was before."""
        for device in self._devices:
            self.add_device(device)
        try:
            yield
            self._check_seeds()
        finally:
            for marked in self._marked.values():
                marked.restore()
