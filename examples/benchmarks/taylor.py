"""Training on high derivatives of a network's input, beside JAX's `jet` and folx."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

import ftcheck as ft
from benchmarks.loops import BACKENDS
from benchmarks.steps import field
from benchmarks.tiny import compare_jitted


def _network(inputs: int, width: int) -> list:
    sizes = pairwise((inputs, width, width, width))
    hidden = [(torch.randn(rows, columns) / rows**0.5, torch.randn(columns) / 10) for rows, columns in sizes]
    return [*hidden, torch.randn(width, 1) / width**0.5]


def _eighth(params: list, x: Tensor) -> Tensor:
    return ft.jet(partial(field, torch.tanh, params), (x,), ([1, *[0] * 7],))[1][-1].square().mean()


def _laplacian(params: list, x: Tensor) -> Tensor:
    return ft.vmap(ft.laplacian(lambda x: field(torch.tanh, params, x)[0]))(x).square().mean()


def eighth_derivative(points: int = 1024, width: int = 64, backends: Sequence[str] = BACKENDS) -> str:
    title = f"Gradient of a loss on an eighth derivative, by `jet` (3 layers, width {width}, {points:,} points)"
    return compare_jitted(title, "eighth", _eighth, (_network(1, width), torch.rand(points, 1)), backends, 20)


def laplacian(points: int = 128, width: int = 64, backends: Sequence[str] = BACKENDS) -> str:
    title = f"The same on a Laplacian in 100 dimensions, where JAX uses folx (width {width}, {points} points)"
    args = _network(100, width), torch.rand(points, 100)
    return compare_jitted(title, "laplacian", _laplacian, args, backends, 20)
