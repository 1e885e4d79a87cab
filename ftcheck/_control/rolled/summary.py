"""Keep a long sweep out of the record that `explain` makes, which would grow with each of its steps."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ftcheck._control.rolled.sweeps import Sweeps
from ftcheck._control.stores.memory import Store
from ftcheck._program.program import Outcome, Results
from ftcheck._torch import profiler
from ftcheck._torch.dispatch import no_modes


def in_short(sweeps: Sweeps, store: Store, run: Callable[[], Outcome]) -> Outcome:
    """The record gets the peak that the sweep's graphs add up to, and copies of all that it leaves behind."""
    if not sweeps.is_long or (record := profiler.current_recording()) is None:
        return run()

    def recorded(tensors: Iterable[Tensor | None]) -> Results:
        with record.resumed():
            return [None if tensor is None else tensor.clone() for tensor in tensors]

    given, working = _size(store.tensors()), sweeps.working_memory(has_checkpoints=bool(store))
    with record.paused(), no_modes():
        outcome = run()
        made = _size([*store.tensors(), *outcome.results])
        record.add(sweeps.device, working + made, -working - made - given)
        store.settle(recorded)
        outcome.results[:] = recorded(outcome.results)
    return outcome


def _size(tensors: Iterable[Tensor | None]) -> int:
    return sum(tensor.nbytes for tensor in tensors if tensor is not None and tensor.layout is torch.strided)
