"""The allocator's own record of memory, by way of torch's profiler."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

from torch.profiler import ProfilerActivity, profile

from ftcheck._torch import private

_is_profiling = private("torch._C:_autograd._profiler_enabled")

Change = tuple[str, int, int]  # the device, the time in nanoseconds, and the bytes allocated or freed


@contextmanager
def allocations() -> Iterator[list[Change]]:
    """The list is filled, in order, on exit."""
    if _is_profiling():
        raise RuntimeError("explain uses torch's profiler, so it cannot run inside another profile")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler reports each start and stop
    gc.collect()  # or older garbage, freed meanwhile, would be taken off the peak
    changes: list[Change] = []
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as recorded:
        yield changes
    assert recorded.profiler is not None
    events = (event for event in recorded.profiler.kineto_results.events() if event.name() == "[memory]")
    found = [(event.device_type().name.lower(), event.start_ns(), event.nbytes()) for event in events]
    changes += sorted(found, key=lambda change: change[1])
