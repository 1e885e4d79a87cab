"""Jobs of tiny ops, where the time goes to whatever lies between the kernels."""

import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
from measure import MIB, best_seconds, peak_bytes
from torch import Tensor

import ftcheck as ft
from benchmarks.loops import BACKENDS
from benchmarks.steps import adapted_loss, regression_loss, sgd
from benchmarks.tables import check_agree, markdown

_loss = partial(regression_loss, tanh=torch.tanh)


def _network(*widths: int) -> list[tuple[Tensor, Tensor]]:
    return [
        (torch.randn(rows, columns) / rows**0.5, torch.zeros(columns)) for rows, columns in pairwise(widths)
    ]


def _after_maml(params: list, x: Tensor, y: Tensor) -> Tensor:
    return ft.vmap(partial(adapted_loss, _loss, ft.grad, params))(x, y).mean()


def _after_rates(rates: Tensor, params: list, x: Tensor, y: Tensor) -> Tensor:
    step = lambda params, rate: (sgd(params, ft.grad(_loss)(params, x, y), rate), None)
    return _loss(ft.scan(step, params, rates)[0], x, y)


def compare_jitted(
    title: str, job: str, objective: Callable, args: tuple, backends: Sequence[str], repeats: int
) -> str:
    runs = {
        f'`jit`, backend="{backend}"': partial(ft.jit(ft.grad(objective), backend=backend), *args)
        for backend in backends
    }
    want, *results = (run() for run in runs.values())
    peaks = {name: peak_bytes(run) for name, run in runs.items()}
    if importlib.util.find_spec("jax"):
        from benchmarks import jax_peer

        runs["JAX"], peaks["JAX"], result = jax_peer.prepare_loop(job, *args)
        results.append(result)
    for result in results:
        check_agree(result, want, 1e-2)
    seconds = best_seconds(runs, repeats)
    base = next(iter(seconds.values()))
    rows = [[name, f"{peaks[name] / MIB:.2f}", f"{seconds[name] / base:.3f}"] for name in runs]
    return markdown(title, ["", "peak MiB", f"time (1 is {1000 * base:.1f} ms)"], rows)


def maml(backends: Sequence[str] = BACKENDS) -> str:
    args = _network(1, 40, 40, 1), (x := torch.randn(4, 2, 10, 1)), x.sin()
    return compare_jitted(
        "MAML on sine waves (4 tasks, 2 steps, width 40)", "maml", _after_maml, args, backends, 300
    )


def learned_rates(steps: int = 1024, backends: Sequence[str] = BACKENDS) -> str:
    args = torch.full((steps,), 0.01), _network(8, 32, 32, 1), (x := torch.randn(32, 8)), x[:, :1].sin()
    title = f"A rate for each of {steps:,} steps of SGD (width 32, 32 points)"
    return compare_jitted(title, "rates", _after_rates, args, backends, 5)
