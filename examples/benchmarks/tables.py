"""Each function measures one comparison, and returns it as Markdown."""

import importlib.util
from collections.abc import Callable
from functools import cache, partial

import optree
import torch
from measure import MIB, best_seconds, peak_bytes

import ftcheck as ft
from benchmarks.transformer import Params, Size, after_sgd, autograd, checkpointed, loss, selective

LARGE, TINY = Size(12, 128, 4, 256), Size(12, 16, 1, 8)
PER_SAMPLE, HVP, META = Size(12, 64, 4, 256), Size(12, 64, 2, 256), Size(8, 64, 2, 256)


COMPILED = "`jit` on each block, with Inductor"


def compiled() -> Callable:
    """It gives the same jitted block each time, so that a loss may be built anew in each call."""
    return cache(lambda fn: ft.jit(ft.remat(fn), backend="inductor"))


def markdown(title: str, header: list[str], rows: list[list[str]]) -> str:
    first, *others = (f"| {' | '.join(line)} |" for line in (header, *rows))
    return "\n".join([f"### {title}\n", first, "|---|" + "---:|" * (len(header) - 1), *others])


def check_agree(got: object, want: object, tolerance: float = 1e-3) -> None:
    for a, b in zip(optree.tree_leaves(got), optree.tree_leaves(want), strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=tolerance * b.abs().max().item())


def compare(
    title: str, size: Size, ways: dict[str, Callable], job: str, compiles: bool, repeats: int = 5
) -> str:
    """Times are relative to the first way, whose result all others must match."""
    args, ways = size.sample(), ways | ({COMPILED: JOBS[job][1]} if compiles else {})
    runs = {name: partial(way, *args) for name, way in ways.items()}
    want, *others = (run() for run in runs.values())
    peaks = {name: peak_bytes(run, size.device) for name, run in runs.items()}
    if size.device == "cpu" and importlib.util.find_spec("jax"):
        from benchmarks import jax_peer

        name = "JAX: checkpoint, scan, jit"
        runs[name], peaks[name], result = jax_peer.prepare(job, *args)
        others.append(result)
    for result in others:
        check_agree(result, want)
    seconds = best_seconds(runs, repeats, size.device)
    base = next(iter(seconds.values()))
    rows = [
        [name, f"{peaks[name] / MIB:.{1 if size.tokens > 8 else 2}f}", f"{seconds[name] / base:.2f}"]
        for name in runs
    ]
    return markdown(f"{title} ({size})", ["", "peak MiB", f"time (1 is {1000 * base:.0f} ms)"], rows)


def gradient(size: Size = LARGE, compiles: bool = True) -> str:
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
    return compare("Gradient", size, ways, "gradient", compiles, repeats=5 if size.tokens > 8 else 30)


def per_sample(size: Size = PER_SAMPLE, compiles: bool = True) -> str:
    ways = {
        "torch.func": torch.vmap(torch.func.grad(loss()), (None, 0)),
        "`vmap` of `grad` over `remat`": ft.vmap(ft.grad(loss(ft.remat)), (None, 0)),
    }
    return compare("Per-sample gradients", size, ways, "per sample", compiles)


def _hvp(params: Params, x: torch.Tensor, wrap: Callable = ft.remat) -> object:
    return ft.hvp(lambda p: loss(wrap)(p, x), params, params[::-1])


def _stock_hvp(params: Params, x: torch.Tensor) -> object:
    return torch.func.jvp(torch.func.grad(lambda p: loss()(p, x)), (params,), (params[::-1],))[1]


JOBS = {
    "gradient": (LARGE, ft.grad(loss(compiled()))),
    "per sample": (PER_SAMPLE, ft.vmap(ft.grad(loss(compiled())), (None, 0))),
    "hvp": (HVP, partial(_hvp, wrap=compiled())),
    "meta": (META, ft.grad(after_sgd(ft.grad, compiled()))),
}


def hvp(size: Size = HVP, compiles: bool = True) -> str:
    def along(params: Params, x: torch.Tensor) -> torch.Tensor:
        slopes = autograd(loss(checkpointed), create_graph=True)(params, x)
        return sum(
            optree.tree_leaves(optree.tree_map(lambda g, v: (g * v.detach()).sum(), slopes, params[::-1]))
        )

    ways = {
        "torch.func": _stock_hvp,
        "torch checkpoint, double backward": autograd(along),
        "`hvp` over `remat`": _hvp,
        "`jit` of that": ft.jit(_hvp),
    }
    return compare("Hessian-vector product", size, ways, "hvp", compiles)


def meta_gradient(size: Size = META, compiles: bool = True) -> str:
    ways = {
        "torch checkpoint, nested": autograd(
            after_sgd(partial(autograd, create_graph=True), checkpointed, checkpointed)
        ),
        "torch.func": torch.func.grad(after_sgd(torch.func.grad)),
        "`remat` on blocks and steps": ft.grad(after_sgd(ft.grad, ft.remat, ft.remat)),
        '`remat` on blocks, `mode="mixed"`': ft.grad(after_sgd(partial(ft.grad, mode="mixed"), ft.remat)),
    }
    return compare("Meta-gradient through 4 steps", size, ways, "meta", compiles, repeats=3)


def on_a_gpu() -> list[Callable[[], str]]:
    """The same comparisons, on larger models. The largest peak should be a few GiB."""
    jobs = {gradient: LARGE, per_sample: PER_SAMPLE, hvp: HVP, meta_gradient: META}
    larger = lambda size: size._replace(width=4 * size.width, tokens=2 * size.tokens, device="cuda")
    return [partial(job, larger(size)) for job, size in jobs.items()]
