"""The allocator's own record of memory, by way of torch's profiler."""

import ctypes
import gc
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.profiler import ProfilerActivity, profile

from ftcheck._torch import private

_is_profiling = private("torch._C:_autograd._profiler_enabled")
_toggle = private("torch._C:_autograd._toggle_collection_dynamic")
_library = ctypes.PyDLL(private("torch._C:__file__"))
# Only C++ can take the profiler off a thread and put it back. To stop it inside a backward pass would lose it.
_take_off = getattr(_library, "_ZN5torch8autograd8profiler28disableProfilerInChildThreadEv", None)
_put_back = getattr(_library, "_ZN5torch8autograd8profiler27enableProfilerInChildThreadEv", None)

Change = tuple[str, int, int]  # the device, the time in nanoseconds, and the bytes allocated or freed

_running: list["Recording"] = []  # a process has one profiler


class Recording:
    """`changes` is complete, and in order, once the record has ended."""

    def __init__(self) -> None:
        self.changes, self._paused_at = list[Change](), 0

    def leave_out_ops(self) -> None:
        """The GPUs' ops are not recorded anyway, but torch prints a warning unless they are named."""
        kinds = ProfilerActivity.CPU, ProfilerActivity.CUDA, ProfilerActivity.XPU
        _toggle(False, set(kinds))

    def _switch(self, on: bool) -> None:
        assert _put_back and _take_off and _is_profiling() != on  # C++ would throw, and end the process
        if on:
            _put_back()
            self.leave_out_ops()
        else:
            _take_off()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """What is allocated inside must be freed inside."""
        self._paused_at = time.time_ns()
        self._switch(False)
        try:
            yield
        finally:
            self._switch(True)

    @contextmanager
    def resumed(self) -> Iterator[None]:
        self._switch(True)
        try:
            yield
        finally:
            self._switch(False)

    def add(self, device: torch.device, *changes: int) -> None:
        """During a pause: what stands for it. Its middle is safe from any difference between the clocks."""
        middle = (self._paused_at + time.time_ns()) // 2
        self.changes += [(device.type, middle, change) for change in changes]


def current_recording() -> Recording | None:
    """That of this thread, if it can be paused."""
    return _running[0] if _running and _take_off and _is_profiling() else None


@contextmanager
def allocations() -> Iterator[list[Change]]:
    """The list is filled, in order, on exit."""
    if _is_profiling():
        raise RuntimeError("explain uses torch's profiler, so it cannot run inside another profile")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler reports each start and stop
    gc.collect()  # or older garbage, freed meanwhile, would be taken off the peak
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as recorded:
        _running.append(record := Recording())
        try:
            record.leave_out_ops()
            yield record.changes
        finally:
            _running.clear()
    assert recorded.profiler is not None
    events = (event for event in recorded.profiler.kineto_results.events() if event.name() == "[memory]")
    record.changes += [(event.device_type().name.lower(), event.start_ns(), event.nbytes()) for event in events]
    record.changes.sort(key=lambda change: change[1])
