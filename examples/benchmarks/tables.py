"""Each function measures one comparison, and returns it as Markdown."""

import importlib.util
import math
import time
from collections.abc import Callable
from functools import partial

import optree
import torch
from measure import MIB, best_seconds, op_count, peak_bytes

import ftcheck as ft
from benchmarks.transformer import Size, after_sgd, autograd, checkpointed, loss, selective

LARGE, TINY = Size(12, 128, 4, 256), Size(12, 16, 1, 8)
PER_SAMPLE, HVP, META = Size(12, 64, 4, 256), Size(12, 64, 2, 256), Size(8, 64, 2, 256)


def markdown(title: str, header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return f"### {title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def check_agree(got: object, want: object) -> None:
    for a, b in zip(optree.tree_leaves(got), optree.tree_leaves(want), strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=1e-3 * b.abs().max().item())


def compare(
    title: str, size: Size, ways: dict[str, Callable], jax_job: str | None = None, repeats: int = 5
) -> str:
    """Times are relative to the first way, whose result all others must match."""
    args = size.sample()
    runs = {name: partial(way, *args) for name, way in ways.items()}
    want, *others = (run() for run in runs.values())
    peaks = {name: peak_bytes(run) for name, run in runs.items()}
    if jax_job and importlib.util.find_spec("jax"):
        from benchmarks import jax_peer

        name = "JAX: checkpoint, scan, jit"
        runs[name], peaks[name], result = jax_peer.prepare(jax_job, *args)
        others.append(result)
    for result in others:
        check_agree(result, want)
    seconds = best_seconds(runs, repeats)
    base = next(iter(seconds.values()))
    rows = [
        [name, f"{peaks[name] / MIB:.{1 if size.tokens > 8 else 2}f}", f"{seconds[name] / base:.2f}"]
        for name in runs
    ]
    return markdown(f"{title} ({size})", ["", "peak MiB", f"time (1 is {1000 * base:.0f} ms)"], rows)


def gradient(size: Size = LARGE) -> str:
    ways = {
        "torch.autograd": autograd(loss()),
        "torch.func.grad": torch.func.grad(loss()),
        "torch checkpoint": autograd(loss(checkpointed)),
        "torch selective checkpoint": autograd(loss(selective)),
        "`grad`": ft.grad(loss()),
        "`remat` under torch.autograd": autograd(loss(ft.remat)),
        "`save_matmuls` under torch.autograd": autograd(loss(ft.remat(policy=ft.save_matmuls))),
        "`grad` over `remat`": ft.grad(loss(ft.remat)),
        "`grad` over `remat`, `min_cut()`": ft.grad(loss(ft.remat(policy=ft.min_cut()))),
        "`jit` of `grad` over `remat`": ft.jit(ft.grad(loss(ft.remat))),
    }
    return compare("Gradient", size, ways, "gradient", repeats=5 if size.tokens > 8 else 30)


def per_sample(size: Size = PER_SAMPLE) -> str:
    ways = {
        "torch.func": torch.vmap(torch.func.grad(loss()), (None, 0)),
        "`vmap` of `grad` over `remat`": ft.vmap(ft.grad(loss(ft.remat)), (None, 0)),
    }
    return compare("Per-sample gradients", size, ways, "per sample")


def _hvp(params: object, x: torch.Tensor) -> object:
    return ft.hvp(lambda p: loss(ft.remat)(p, x), params, params)


def _stock_hvp(params: object, x: torch.Tensor) -> object:
    return torch.func.jvp(torch.func.grad(lambda p: loss()(p, x)), (params,), (params,))[1]


def hvp(size: Size = HVP) -> str:
    def along(params: object, x: torch.Tensor) -> torch.Tensor:
        slopes = autograd(loss(checkpointed), create_graph=True)(params, x)
        return sum(optree.tree_leaves(optree.tree_map(lambda g, v: (g * v.detach()).sum(), slopes, params)))

    ways = {
        "torch.func": _stock_hvp,
        "torch checkpoint, double backward": autograd(along),
        "`hvp` over `remat`": _hvp,
        "`jit` of that": ft.jit(_hvp),
    }
    return compare("Hessian-vector product", size, ways, "hvp")


def meta_gradient(size: Size = META) -> str:
    ways = {
        "torch checkpoint, nested": autograd(
            after_sgd(partial(autograd, create_graph=True), checkpointed, checkpointed)
        ),
        "torch.func": torch.func.grad(after_sgd(torch.func.grad)),
        "`remat` on blocks and steps": ft.grad(after_sgd(ft.grad, ft.remat, ft.remat)),
        '`remat` on blocks, `mode="mixed"`': ft.grad(after_sgd(partial(ft.grad, mode="mixed"), ft.remat)),
    }
    return compare("Meta-gradient through 4 steps", size, ways, "meta", repeats=3)


def jit(
    sizes: tuple[Size, ...] = (Size(4, 16, 1, 8), Size(4, 64, 2, 256)), backends: tuple = ("eager", "inductor")
) -> str:
    rows = []
    for size in sizes:
        args = size.sample()
        stock = partial(_stock_hvp, *args)
        for backend in backends:
            ours, start = partial(ft.jit(_hvp, backend=backend), *args), time.perf_counter()
            result, first_call = ours(), time.perf_counter() - start
            check_agree(result, stock())
            seconds = best_seconds({"ours": ours, "stock": stock}, repeats=10)
            ratios = seconds["ours"] / seconds["stock"], peak_bytes(ours) / peak_bytes(stock)
            rows.append([f"{backend}; {size}", *(f"{ratio:.2f}" for ratio in ratios), f"{first_call:.0f} s"])
    return markdown(
        "`jit` of `hvp` over `remat`, relative to torch.func", ["", "time", "memory", "first call"], rows
    )


def scan(length: int = 1024, checkpoints: int = 16) -> str:
    carry, step = torch.randn(2**14), lambda c, _: (c - 0.01 * c.erf(), None)
    run = lambda: ft.grad(lambda c: ft.scan(step, c, length=length, checkpoints=checkpoints)[0].sum())(carry)
    sweeps = next(r for r in range(length) if math.comb(checkpoints + r, r) >= length)
    optimum = (sweeps + 1) * length - math.comb(checkpoints + sweeps, checkpoints + 1)
    row = [str(checkpoints), f"{peak_bytes(run) / carry.nbytes:.1f}", str(op_count(run, "erf")), str(optimum)]
    header = ["checkpoints", "peak, in carries", "steps run", "binomial schedule, with a rerun of each step"]
    return markdown(f"`scan` over {length} steps", header, [row])
