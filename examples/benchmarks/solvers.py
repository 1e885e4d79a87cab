"""Gradients through loops that stop on data, for a batch of examples."""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace

import torch

import ftcheck as ft
from benchmarks.loops import BACKENDS
from benchmarks.steps import equilibrium_loss, flow_loss
from benchmarks.tiny import compare_jitted

_LIB = SimpleNamespace(
    **{name: getattr(torch, name) for name in ("abs", "clip", "minimum", "tanh", "where")},
    stop_gradient=torch.detach,
    vmap=ft.vmap,
    while_loop=ft.while_loop,
    iterate=ft.while_loop,
    root=lambda condition, solver, start: ft.custom_root(condition)(solver)(start),
)


def adaptive(examples: int = 64, width: int = 64, backends: Sequence[str] = BACKENDS) -> str:
    params = [
        torch.randn(rows, columns) / rows**0.5 for rows, columns in ((8, width), (width, width), (width, 8))
    ]
    title = f"Gradient through an adaptive ODE solver ({examples} examples, width {width})"
    return compare_jitted(
        title, "flow", partial(flow_loss, _LIB), (params, torch.randn(examples, 8)), backends, 30
    )


def equilibrium(examples: int = 64, width: int = 64, backends: Sequence[str] = BACKENDS) -> str:
    args = 0.8 * torch.randn(width, width) / width**0.5, torch.randn(examples, width)
    title = f"Gradient of a fixed point by `custom_root` ({examples} examples, width {width})"
    return compare_jitted(title, "equilibrium", partial(equilibrium_loss, _LIB), args, backends, 30)
