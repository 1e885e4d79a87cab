"""How time and the tape's own memory grow with the length of a program."""

import time
import tracemalloc
from collections.abc import Callable

import torch
from measure import best_seconds

import ftcheck as ft
from benchmarks.tables import markdown


def _chain(step: Callable, count: int) -> Callable[[torch.Tensor], torch.Tensor]:
    def run(x: torch.Tensor) -> torch.Tensor:
        for _ in range(count):
            x = step(x)
        return x.sum()

    return run


def _row(name: str, fn: Callable, count: int) -> list[str]:
    x = torch.ones(4, requires_grad=True)
    seconds = best_seconds({name: lambda: fn(x).backward()}, repeats=2)[name]
    tracemalloc.start()
    _graph = fn(x)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return [f"{count:,} {name}", f"{1e6 * seconds / count:.0f}", f"{held / count / 1000:.1f}"]


def _planning_seconds(count: int) -> float:
    """From the function's return to the region's exit, which includes recomputing what the plan keeps."""
    returned = []

    def fn(x: torch.Tensor) -> torch.Tensor:
        result = _chain(torch.sin, count)(x)
        returned.append(time.perf_counter())
        return result

    ft.remat(fn, policy=ft.memory_budget(count * 1024 // 4))(torch.ones(256, requires_grad=True))
    return time.perf_counter() - returned[0]


def scale(
    ops: tuple[int, ...] = (4000, 40_000), regions: tuple[int, ...] = (800, 8000), planned: int = 10_000
) -> str:
    rows = [_row("ops in one region", ft.remat(_chain(torch.sin, count)), count) for count in ops]
    rows += [_row("regions of two ops", _chain(ft.remat(lambda x: x.sin().sin()), n), n) for n in regions]
    table = markdown("Scale", ["", "µs each, both passes", "KB of Python objects each"], rows)
    return f"{table}\n\nPlanning a `memory_budget` for {planned:,} ops took {_planning_seconds(planned):.2f} s."
