"""What a stream and a folder cost a meta-gradient through a training run."""

import tempfile
from collections.abc import Callable
from functools import partial

import torch
from measure import MIB, best_seconds, peak_bytes

import ftcheck as ft
from benchmarks.loops import adam_problem, after_adam
from benchmarks.tables import check_agree, markdown


def _gradient(steps: int, width: int, batch: int, folder: str | None) -> Callable[[], torch.Tensor]:
    """With a folder, the batches are streamed too."""
    torch.manual_seed(0)
    weights, params, x, y, rows = adam_problem(steps, width, batch)
    batches = rows if folder is None else ft.stream(lambda i: rows[i], steps)
    gradient = ft.jit(ft.grad(partial(after_adam, partial(ft.scan, offload=folder))), strict=True)
    return partial(gradient, weights, params, x, y, batches)


def overhead(steps: int = 100, width: int = 512, batch: int = 1024) -> str:
    with tempfile.TemporaryDirectory() as folder:
        runs = {
            "stacked batches, checkpoints in memory": _gradient(steps, width, batch, None),
            "a stream and a folder": _gradient(steps, width, batch, folder),
        }
        check_agree(*(run() for run in runs.values()))
        peaks, seconds = {name: peak_bytes(run) for name, run in runs.items()}, best_seconds(runs, 3)
    base = next(iter(seconds.values()))
    rows = [[name, f"{peaks[name] / MIB:.1f}", f"{seconds[name] / base:.2f}"] for name in runs]
    header = ["", "peak MiB", f"time (1 is {1000 * base / steps:.0f} ms for each step, in all passes)"]
    return markdown(
        f"Meta-gradient through {steps} Adam steps (width {width}, batches of {batch})", header, rows
    )


def memory(lengths: tuple[int, ...] = (500, 5000), width: int = 128) -> str:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for steps in lengths:
            (run := _gradient(steps, width, 32, folder))()
            rows.append([f"{steps:,}", f"{peak_bytes(run) / MIB:.2f}"])
    return markdown(
        f"The same with a stream and a folder, by length (width {width})", ["steps", "peak MiB"], rows
    )
