"""Peak memory against time as the budget varies, beside torch's ways to trade one for the other."""

from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch._functorch.config
from measure import MIB, best_seconds, matmul_flops, peak_bytes

import ftcheck as ft
from benchmarks.tables import LARGE, markdown
from benchmarks.transformer import Size, autograd, checkpointed, loss, selective


def _compiled(ratio: float, args: tuple) -> partial:
    """Each ratio gets a backend of its own, so that Dynamo does not reuse another's graph."""
    aot_eager = torch._dynamo.lookup_backend("aot_eager")  # noqa: SLF001
    run = partial(autograd(torch.compile(loss(), backend=lambda *graph: aot_eager(*graph))), *args)
    with torch._functorch.config.patch(activation_memory_budget=ratio):  # noqa: SLF001
        run()
    return run


def budgets(
    plot: Path,
    size: Size = LARGE,
    limits: tuple = (26, 32, 48, 64, 85, 110, 200),
    ratios: tuple = (0.05, 0.2, 0.5),
) -> str:
    args = size.sample()
    within = lambda limit: ft.grad(ft.remat(loss(), policy=ft.memory_budget(limit * MIB)))
    series = {
        "ftcheck memory_budget": [partial(within(limit), *args) for limit in limits],
        "torch.autograd": [partial(autograd(loss()), *args)],
        "torch checkpoint on each block": [partial(autograd(loss(checkpointed)), *args)],
        "torch selective checkpoint": [partial(autograd(loss(selective)), *args)],
        "torch.compile activation_memory_budget (aot_eager)": [_compiled(ratio, args) for ratio in ratios],
    }
    ours, (plain,), *_ = series.values()
    first_peaks = [peak_bytes(run) for run in ours]
    peaks = {run: peak_bytes(run) / MIB for runs in series.values() for run in runs}
    seconds = best_seconds({run: run for run in peaks}, repeats=4)

    figure, ax = plt.subplots(figsize=(7, 4), layout="constrained")
    for (label, runs), marker in zip(series.items(), "os^vD", strict=True):
        ax.plot(
            [peaks[run] for run in runs],
            [seconds[run] / seconds[plain] for run in runs],
            marker=marker,
            label=label,
        )
    ax.set(
        xlabel="peak memory (MiB)", ylabel="time, relative to torch.autograd", title=f"Gradient, {size}", xlim=0
    )
    figure.legend(fontsize=8, loc="outside lower center", ncols=2)
    figure.savefig(plot, dpi=100)
    plt.close(figure)

    needed = matmul_flops(plain)
    extra = matmul_flops(partial(ft.grad(loss(ft.remat)), *args)) - needed
    rows = [
        [str(limit), f"{first / MIB:.1f}", f"{peaks[run]:.1f}", f"{(matmul_flops(run) - needed) / extra:.2f}"]
        for limit, first, run in zip(limits, first_peaks, ours, strict=True)
    ]
    header = ["budget, MiB", "first call's peak", "later peak", "matmuls repeated (1 is remat on each block)"]
    table = markdown(f"`memory_budget` on the whole model ({size})", header, rows)
    return f"{table}\n\n![Memory against time]({plot.name})"
