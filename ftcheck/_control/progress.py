"""The line on stderr that shows how far a scan has come."""

import sys
import time
from collections.abc import Iterable
from functools import partial

from torch import Tensor

from ftcheck._torch import functorch
from ftcheck._torch.dispatch import is_tracing

_INTERVAL = 0.2  # seconds between two updates


class Progress:
    """Of one scan. Steps are counted in the order of the forward pass."""

    def __init__(self, length: int, is_shown: bool) -> None:
        self.length, self.is_shown = length, is_shown
        self._last: tuple[str, int] = "", 0
        self._started = self._written = 0.0
        self._first = 0

    def forward(self, step: int) -> None:
        self._show("forward", step + 1)

    def backward(self, step: int) -> None:
        self._show("backward", self.length - (step if step > self._first else 0))

    def skip_the_first(self) -> None:
        """That step is taken outside the loop, and will not report."""
        self._first = 1

    def follow(self, step: int, results: Iterable[Tensor]) -> None:
        """Count the step when a gradient arrives at one of its results."""
        if self.is_shown and not is_tracing():
            for tracked in (layer for tensor in results for layer in functorch.layers(tensor) if layer.grad_fn):
                tracked.grad_fn.register_prehook(partial(self._on_gradient, step))  # type: ignore[union-attr]

    def _on_gradient(self, step: int, _: object) -> None:
        self.backward(step)

    def _show(self, name: str, done: int) -> None:
        if not self.is_shown or (name, done) == self._last or is_tracing():
            return
        now, is_new = time.monotonic(), name != self._last[0] or self._last[1] == self.length
        self._last, self._started = (name, done), now if is_new else self._started
        if is_new or done == self.length or now - self._written > _INTERVAL:
            self._written, bar = now, "#" * (20 * done // self.length)
            line = f"\rscan {name:8} [{bar:20}] {done}/{self.length} steps, {now - self._started:.0f} s"
            print(line, end="\n" * (done == self.length), file=sys.stderr, flush=True)
