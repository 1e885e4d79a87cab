"""Random numbers: what a capture may do with generators, and how a derivative draws the forward's again."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Generator, Tensor

from ftcheck._guard.failures import Uncapturable
from ftcheck._guard.generators import PythonGenerators
from ftcheck._tape.ops import rng
from ftcheck._tape.ops.opclass import classify
from ftcheck._tape.tape import tick
from ftcheck._torch.compilers.tracing import generator_id, outside_everything
from ftcheck._util.sites import user_site
from ftcheck._util.state import RandomState, default_generator
from ftcheck.errors import RematError

_MARK = 0x5EED << 32  # far from any seed that a user would type


class GeneratorChecks:
    """Notices a generator being set during a capture. Fake draws do not move one, so each gives it a new seed.

    It must be told of each generator that the function may use, before it does.
    """

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._marked: dict[int, tuple[Generator, Generator, int]] = {}  # with its state before, and its seed
        self._others = PythonGenerators()
        self._devices = {torch.device("cpu"), *devices}

    def add_device(self, device: torch.device) -> None:
        if (generator := default_generator(device)) is not None:
            self.add(generator)

    def add(self, generator: Any) -> None:
        if not isinstance(generator, Generator):
            self._others.add(generator)
        elif generator_id(generator) not in self._marked:
            self._mark(generator, generator.clone_state())

    def _mark(self, generator: Generator, before: Generator) -> None:
        seed = generator.manual_seed(_MARK + tick()).initial_seed()
        self._marked[generator_id(generator)] = generator, before, seed

    def _check_seeds(self, given: Sequence[Generator] = ()) -> None:
        is_new = any(generator_id(each) not in self._marked for each in given)
        if is_new or any(generator.initial_seed() != seed for generator, _, seed in self._marked.values()):
            raise Uncapturable(
                f"before {user_site()}, fn makes, seeds or rewinds a generator, and a graph only draws afresh",
                'Seed outside the jit. With random ops, use ftcheck.remat and mode="reverse" in place of '
                'torch.utils.checkpoint and mode="mixed".',
            )

    def before_op(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if classify(op).random and rng.draws(op, args, kwargs):
            self._check_seeds([each for each in (*args, *kwargs.values()) if isinstance(each, Generator)])
            for generator, before, _ in list(self._marked.values()):
                self._mark(generator, before)

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Afterwards, every generator is as it was before."""
        for device in self._devices:
            self.add_device(device)
        try:
            yield
            self._check_seeds()
        finally:
            for generator, before, _ in self._marked.values():
                generator.set_state(before.get_state())
            moved = self._others.rewind()
        if moved:
            cause = "fn draws from Python's or numpy's generator, and a graph would repeat those numbers"
            raise Uncapturable(cause, "Draw them with torch, or pass them in as tensors.")


class Draws:
    """The random numbers of one call. The first run that draws takes new ones, and later runs the same."""

    def __init__(self, devices: Iterable[torch.device], generators: Sequence[Any]) -> None:
        self._devices, self._generators = devices, generators
        self._start: RandomState | None = None
        self._signature: Hashable | None = None

    def now(self) -> RandomState:
        state = RandomState(self._devices)
        state.add_from(self._generators)
        return state

    def packed(self) -> Tensor:
        """The states before and after the first run, in a form that a graph can carry."""
        assert self._start is not None
        return torch.stack([self._start.packed(), self._end.packed()])

    def unpack(self, packed: Tensor) -> None:
        self._start, self._end = self.now(), self.now()
        self._start.unpack(packed[0])
        self._end.unpack(packed[1])

    @contextmanager
    def around(self, signature: Hashable | None) -> Iterator[None]:
        """`signature` describes the draws of the run, if they are known."""
        if self._start is None:
            start = self.now()
            yield
            self._start, self._end, self._signature = start, self.now(), signature
            return
        with self._start.rewound():
            yield
            with outside_everything():
                ends_alike = self.now() == self._end
        if not ends_alike or (None not in (signature, self._signature) and signature != self._signature):
            raise draws_differ()


def draws_differ() -> RematError:
    return RematError(
        "jit: a derivative of fn draws other random numbers than its forward pass did, so it would be "
        "wrong. This happens if a backward formula draws, if another thread draws meanwhile, or if a "
        "higher order needs another kernel. Use ftcheck.remat without jit there."
    )
