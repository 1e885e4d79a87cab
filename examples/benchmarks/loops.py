"""Gradients through long loops: a plain loop, `scan` unrolled and rolled, and JAX."""

import importlib.util
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from measure import MIB, best_seconds, op_count, peak_bytes
from torch import Tensor

import ftcheck as ft
from benchmarks.steps import adam, burgers
from benchmarks.tables import check_agree, markdown

BACKENDS = "eager", "inductor"


def python_loop(step: Callable, init: Any, xs: Tensor) -> tuple[Any, None]:
    return reduce(lambda carry, x: step(carry, x)[0], xs, init), None


def adam_problem(steps: int, width: int = 256, batch: int = 128) -> tuple:
    """The examples' weights, a classifier's parameters, a data set, and the rows of each batch."""
    params = [
        torch.randn(rows, columns) / rows**0.5 for rows, columns in ((32, width), (width, width), (width, 10))
    ]
    return (
        torch.ones(512),
        params,
        torch.randn(512, 32),
        torch.randint(10, (512,)),
        torch.randint(512, (steps, batch)),
    )


def _classifier_loss(params: list[Tensor], x: Tensor, y: Tensor, weights: Tensor | float) -> Tensor:
    logits = ((x @ params[0]).tanh() @ params[1]).tanh() @ params[2]
    return (F.cross_entropy(logits, y, reduction="none") * weights).mean()


def after_adam(
    loop: Callable, weights: Tensor, params: list[Tensor], x: Tensor, y: Tensor, batches: Tensor
) -> Tensor:
    def step(state: Any, rows: Tensor) -> tuple[Any, None]:
        return adam(
            state, ft.grad(_classifier_loss)(state[0], x[rows], y[rows], weights[rows]), torch.sqrt
        ), None

    zeros = [torch.zeros_like(weight) for weight in params]
    return _classifier_loss(loop(step, (params, zeros, zeros), batches)[0][0], x, y, 1.0)


def _after_adamw(
    loop: Callable, weights: Tensor, params: list[Tensor], x: Tensor, y: Tensor, batches: Tensor
) -> Tensor:
    """As `after_adam`, with the correction for bias and a weight decay."""
    adamw = ft.optim.adamw(1e-4, betas=(0.9, 0.99), eps=0, eps_root=1e-6)

    def step(carry: Any, rows: Tensor) -> tuple[Any, None]:
        params, state = carry
        gradients = ft.grad(_classifier_loss)(params, x[rows], y[rows], weights[rows])
        updates, state = adamw.update(gradients, state, params)
        return (ft.optim.apply_updates(params, updates), state), None

    return _classifier_loss(loop(step, (params, adamw.init(params)), batches)[0][0], x, y, 1.0)


def _after_burgers(loop: Callable, u: Tensor, times: Tensor) -> Tensor:
    return loop(lambda u, _: (burgers(u, torch.roll), None), u, times)[0].square().sum()


def rolled(objective: Callable, backend: str) -> Callable:
    return ft.jit(ft.grad(partial(objective, ft.scan)), backend=backend)


def _compare(
    title: str, job: str, objective: Callable, args: tuple, backends: Sequence[str], others: dict[str, Callable]
) -> str:
    """`others` are measured beside it, and compute something else."""
    ways = {
        "a plain loop": ft.grad(partial(objective, python_loop)),
        "`scan`, unrolled": ft.grad(partial(objective, ft.scan)),
        **{f'`scan` in `jit`, backend="{backend}"': rolled(objective, backend) for backend in backends},
    }
    runs = {name: partial(way, *args) for name, way in ways.items()}
    want, *results = (run() for run in runs.values())
    for name, way in others.items():
        (runs := runs | {name: partial(way, *args)})[name]()
    peaks = {name: peak_bytes(run) for name, run in runs.items()}
    if importlib.util.find_spec("jax"):
        from benchmarks import jax_peer

        name = "JAX: two levels of checkpoints"
        runs[name], peaks[name], result = jax_peer.prepare_loop(job, *args)
        results.append(result)
    for result in results:
        check_agree(result, want, 1e-2)  # rounding grows along the run
    seconds = best_seconds(runs, repeats=2)
    base = next(iter(seconds.values()))
    rows = [[name, f"{peaks[name] / MIB:.1f}", f"{seconds[name] / base:.2f}"] for name in runs]
    return markdown(title, ["", "peak MiB", f"time (1 is {1000 * base:.0f} ms)"], rows)


def adam_steps(steps: int = 1024, width: int = 256, backends: Sequence[str] = BACKENDS) -> str:
    title = f"Meta-gradient through {steps:,} Adam steps (a classifier of width {width}, batches of 128)"
    ours = {
        f'the same with `optim.adamw`, backend="{backend}"': rolled(_after_adamw, backend)
        for backend in backends
    }
    return _compare(title, "adam", after_adam, adam_problem(steps, width), backends, ours)


def burgers_steps(steps: int = 2000, backends: Sequence[str] = BACKENDS) -> str:
    args = torch.linspace(0, 16 * math.pi, 4096).sin(), torch.arange(steps)
    title = f"Gradient through {steps:,} steps of Burgers' equation (4,096 points)"
    return _compare(title, "burgers", _after_burgers, args, backends, {})


def schedule(length: int = 1024, checkpoints: int = 16) -> str:
    carry, step = torch.randn(2**14), lambda c, _: (c - 0.01 * c.erf(), None)
    sweeps = next(r for r in range(length) if math.comb(checkpoints + r, r) >= length)
    optimum, rows = (sweeps + 1) * length - math.comb(checkpoints + sweeps, checkpoints + 1), []
    for name, body in {"unrolled": step, "rolled": ft.jit(step)}.items():
        gradient = ft.grad(lambda c, step: ft.scan(step, c, length=length, checkpoints=checkpoints)[0].sum())
        (run := partial(gradient, carry, body))()
        figures = checkpoints, f"{peak_bytes(run) / carry.nbytes:.1f}", op_count(run, "erf"), optimum
        rows.append([name, *map(str, figures)])
    header = [
        "",
        "checkpoints",
        "peak, in carries",
        "steps run",
        "binomial schedule, with a rerun of each step",
    ]
    return markdown(f"`scan` over {length:,} steps", header, rows)
