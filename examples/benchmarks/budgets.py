"""Peak memory against time as the budget varies, beside torch's ways to trade one for the other."""

import importlib.util
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch._functorch.config
from measure import MIB, best_seconds, matmul_flops, peak_bytes

import ftcheck as ft
from benchmarks.tables import HVP, LARGE, META, check_agree, markdown
from benchmarks.transformer import Size, after_sgd, autograd, checkpointed, loss, selective

Points = dict[str, list[tuple[float, float]]]  # MiB and relative time, by their label

STEPS = {
    "hvp": ("Hessian-vector product", lambda p, x: ft.hvp(lambda p: loss()(p, x), p, p[::-1])),
    "meta": ("Meta-gradient, 4 steps", ft.grad(after_sgd(ft.grad))),
}


def under_jit(job: str, size: Size, limits: tuple) -> tuple[tuple[str, Points], str]:
    """A step with no `remat` anywhere, under several budgets. Returns a panel of the plot, and a table."""
    (title, step), args = STEPS[job], size.sample()
    runs = {"no jit": partial(step, *args)}
    runs |= {f"budget {limit} MiB": partial(ft.jit(step, budget=limit * MIB), *args) for limit in limits}
    want, *others = (run() for run in runs.values())
    peaks = {name: peak_bytes(run) for name, run in runs.items()}
    work = {name: f"{matmul_flops(run) / matmul_flops(runs['no jit']):.2f}" for name, run in runs.items()}
    if importlib.util.find_spec("jax"):
        from benchmarks import jax_peer

        runs["JAX"], peaks["JAX"], _ = jax_peer.prepare(job, *args)
    for result in others:
        check_agree(result, want)
    seconds, points = best_seconds(runs, repeats=2), defaultdict(list)
    for name in runs:
        label = {"no jit": "no recomputation", "JAX": "JAX: checkpoint, scan, jit"}.get(
            name, "ftcheck jit(budget)"
        )
        points[label].append((peaks[name] / MIB, seconds[name] / seconds["no jit"]))
    rows = [
        [name, f"{peaks[name] / MIB:.1f}", work.get(name, ""), f"{seconds[name] / seconds['no jit']:.2f}"]
        for name in runs
    ]
    table = markdown(
        f"`jit(step, budget=...)`: {title} ({size})", ["", "peak MiB", "matmul work", "time"], rows
    )
    return (title, dict(points)), table


def _draw(panels: dict[str, Points], plot: Path) -> None:
    figure, axes = plt.subplots(
        1, len(panels), figsize=(5 * len(panels), 4.5), layout="constrained", squeeze=False
    )
    for ax, (title, points) in zip(axes[0], panels.items(), strict=True):
        for (label, curve), marker in zip(points.items(), "os^vD", strict=False):
            ax.plot(*zip(*curve, strict=True), marker=marker, label=label)
        ax.set(xlabel="peak memory (MiB)", ylabel="time, relative to no recomputation", title=title, xlim=0)
        ax.legend(fontsize=7, loc="upper center", bbox_to_anchor=(0.5, -0.17))
    figure.savefig(plot, dpi=90)
    plt.close(figure)


def at_every_order(plot: Path) -> str:
    jobs = ("hvp", HVP, (16, 20, 32, 64)), ("meta", META, (80, 128, 256))
    panels, tables = zip(*(under_jit(*job) for job in jobs), strict=True)
    return "\n\n".join([*tables, budgets(plot, panels=panels)])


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
    panels: Iterable[tuple[str, Points]] = (),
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

    points = {
        label: [(peaks[run], seconds[run] / seconds[plain]) for run in runs] for label, runs in series.items()
    }
    _draw({f"Gradient, {size}": points} | dict(panels), plot)

    needed = matmul_flops(plain)
    extra = matmul_flops(partial(ft.grad(loss(ft.remat)), *args)) - needed
    rows = [
        [str(limit), f"{first / MIB:.1f}", f"{peaks[run]:.1f}", f"{(matmul_flops(run) - needed) / extra:.2f}"]
        for limit, first, run in zip(limits, first_peaks, ours, strict=True)
    ]
    header = ["budget, MiB", "first call's peak", "later peak", "matmuls repeated (1 is remat on each block)"]
    table = markdown(f"`memory_budget` on the whole model ({size})", header, rows)
    return f"{table}\n\n![Memory against time]({plot.name})"
