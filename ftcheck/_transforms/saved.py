"""What the graph of a pullback has saved, for as long as the user keeps that pullback."""

from collections.abc import Sequence

from torch import Tensor

from ftcheck._torch import functorch
from ftcheck._torch.compilers.tracing import OnRealTensors
from ftcheck._torch.dispatch import innermost_mode, no_torch_function
from ftcheck._torch.nodes import all_nodes, saved_by
from ftcheck._torch.tensors import kind_of, version
from ftcheck._util.sites import user_site
from ftcheck._util.sizes import describe
from ftcheck.errors import RematError


class Saved:
    """A level's wrappers have version counters of their own, which miss any write. So it reads the data's.

    A capture that calls the pullback finds `hidden_inputs`, and swaps them for its fakes.
    """

    guarded_attributes = ("hidden_inputs", "is_intact")

    def __init__(self, outputs: Sequence[Tensor], transform: str) -> None:
        with no_torch_function():
            level = functorch.current_level()
            nodes = all_nodes(output for output in outputs if functorch.level_of(output) == level)
            saved = (functorch.data_of(tensor) for node in nodes for tensor in saved_by(node))
            self._versions = [(data, version(data)) for data in saved if kind_of(data).versioned]
        self._transform, self._site = transform, user_site()
        self.hidden_inputs = [data for data, _ in self._versions]
        self._tracer = innermost_mode(OnRealTensors)

    def _modified(self) -> list[Tensor]:
        with no_torch_function():
            return [data for data, then in self._versions if version(data) != then]

    @property
    def is_intact(self) -> bool:
        return not self._modified()

    def check(self) -> None:
        for data in self._modified():
            raise RematError(
                f"{self._transform}: a {describe(data)} that the derivative needs has been modified in "
                f"place since the call at {self._site}. Use the derivative before that write, or pass a "
                "clone()."
            )

    def enter_a_capture(self) -> bool:
        """If one has begun since the forward pass, have it take its fakes for what was saved. Says if so."""
        if (tracer := innermost_mode(OnRealTensors)) is None or tracer is self._tracer:
            return False
        for (data, _), fake in zip(self._versions, self.hidden_inputs, strict=True):
            tracer.stand_ins[id(data)] = functorch.data_of(fake)
        return True
