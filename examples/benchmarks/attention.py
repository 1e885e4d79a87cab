"""A Hessian-vector product through one long attention."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from measure import MIB, best_seconds, peak_bytes
from torch import Tensor

import ftcheck as ft
from benchmarks.tables import check_agree, markdown


def _written_out(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q * q.shape[-1] ** -0.5 @ k.mT).softmax(-1) @ v


def _product(attention: Callable, x: Tensor) -> Tensor:
    return ft.hvp(lambda x: attention(x, x.sin(), x.cos()).sin().sum(), x, x)


def long_attention(lengths: Sequence[int] = (256, 2048, 4096)) -> str:
    rows = []
    for length in lengths:
        x = torch.randn(1, 4, length, 32)
        whole, fused = runs = [
            partial(_product, attend, x) for attend in (_written_out, F.scaled_dot_product_attention)
        ]
        check_agree(fused(), whole())
        seconds = best_seconds({run: run for run in runs}, repeats=3)
        peaks = [f"{peak_bytes(run) / MIB:.1f}" for run in runs]
        rows.append([f"{length:,}", *peaks, f"{seconds[fused] / seconds[whole]:.2f}"])
    header = [
        "tokens",
        "written out, MiB",
        "`scaled_dot_product_attention`, MiB",
        "its time (1 is written out)",
    ]
    return markdown("`hvp` through one attention (4 heads of 32)", header, rows)
