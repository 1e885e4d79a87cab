"""The random numbers of one call of a program, which all its derivatives must see again."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Generator, Tensor

from ftcheck._program.nests import Nest, is_outside_torch_func
from ftcheck._torch.compilers.tracing import outside_everything
from ftcheck._util.state import RandomState
from ftcheck.errors import RematError


class Draws:
    """The first run that draws takes new numbers, and later runs the same, by rewinding the generators.

    With `depend_on_level`, the function may draw otherwise under torch.func, whose masks are contiguous.
    """

    def __init__(
        self, devices: Iterable[torch.device], generators: Sequence[Generator], depend_on_level: bool
    ) -> None:
        self._devices, self._generators, self._depend_on_level = devices, generators, depend_on_level
        self._span: tuple[RandomState, RandomState] | None = None  # before and after the first run
        self._signature: Hashable | None = None
        self._was_outside_torch_func: bool | None = None
        self.states_of_an_op: Tensor | None = None  # `states`, for a program that runs as an op of a graph

    def now(self) -> RandomState:
        state = RandomState(self._devices)
        state.add_from(self._generators)
        return state

    def note(self, nest: Nest) -> None:
        """Before each run. The first decides how the masks are laid out."""
        if self._was_outside_torch_func is None:
            self._was_outside_torch_func = is_outside_torch_func(nest)

    def is_laid_out_alike(self, nest: Nest) -> bool:
        """Whether a run under this nest would lay out its masks as the first did."""
        return not self._depend_on_level or self._was_outside_torch_func == is_outside_torch_func(nest)

    def states(self) -> Tensor:
        """Those of the generators before and after the first run, as a graph can carry them."""
        assert self._span is not None
        return torch.stack([state.packed() for state in self._span])

    def resumed(self, states: Tensor | None) -> "Draws":
        """Those of one run of an op. It repeats the run that `states` are from, or else draws afresh."""
        draws = Draws(self._devices, self._generators, self._depend_on_level)
        if states is not None:
            draws._span = self.now(), self.now()
            for state, row in zip(draws._span, states, strict=True):
                state.unpack(row)
        return draws

    @contextmanager
    def around(self, signature: Hashable | None) -> Iterator[None]:
        """Around a run. `signature` describes its draws, if they are known."""
        if self._span is None:
            start = self.now()
            yield
            self._span, self._signature = (start, self.now()), signature
            return
        with self._span[0].rewound():
            yield
            with outside_everything():
                ends_alike = self.now() == self._span[1]
        if not ends_alike or (None not in (signature, self._signature) and signature != self._signature):
            raise draws_differ()


def draws_differ() -> RematError:
    return RematError(
        "jit: a derivative of fn draws other random numbers than its forward pass did, so it would be "
        "wrong. This happens if a backward formula draws, if another thread draws meanwhile, or if a "
        "higher order needs another kernel. Use ftcheck.remat without jit there."
    )
