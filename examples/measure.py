"""Memory, work and time, measured from outside ftcheck. The examples and the tests share these."""

import gc
import itertools
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop

MIB = 2**20
Run = Callable[[], Any]


@contextmanager
def no_garbage_collector() -> Iterator[None]:
    """Memory must come back by reference counting alone."""
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _peak_and_held(run: Run, device: str) -> tuple[int, int]:
    with no_garbage_collector():
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            _result = run()
            return torch.cuda.max_memory_allocated() - before, torch.cuda.memory_allocated() - before
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
            _result = run()
    events = [event for event in recorded.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(itertools.accumulate(changes, initial=0)), sum(changes)


def peak_bytes(run: Run, device: str = "cpu") -> int:
    """The most tensor memory that `run` has allocated at once, its result included."""
    return _peak_and_held(run, device)[0]


def held_bytes(run: Run, device: str = "cpu") -> int:
    """The tensor memory that is still allocated when `run` returns, while its result is alive."""
    return _peak_and_held(run, device)[1]


def _kernels(run: Run, names: set[str]) -> list[Any]:
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as recorded:
        run()
    calls = [event for event in recorded.profiler.kineto_results.events() if event.name() in names]
    calls.sort(key=lambda call: (call.name(), call.start_thread_id(), call.start_ns()))
    # Each level of dispatch reports the op again, around the next. Only the innermost is the kernel.
    is_around = lambda call, after: (
        (call.name(), call.start_thread_id()) == (after.name(), after.start_thread_id())
        and after.start_ns() < call.end_ns()
    )
    return [call for call, after in itertools.pairwise(calls) if not is_around(call, after)] + calls[-1:]


def op_count(run: Run, name: str) -> int:
    """How many times `run` executes the kernel of an aten op."""
    return len(_kernels(run, {f"aten::{name}"}))


def matmul_flops(run: Run) -> int:
    shapes = [call.shapes() for call in _kernels(run, {"aten::mm", "aten::bmm"})]
    return sum(2 * math.prod(left) * right[-1] for left, right, *_ in shapes)


def best_seconds(runs: dict[str, Run], repeats: int = 5, device: str = "cpu") -> dict[str, float]:
    """The fastest time of each run after a warm-up. Runs take turns, so drift hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(repeats + 1):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            if device == "cuda":
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
    return {name: min(seconds[1:]) for name, seconds in times.items()}
