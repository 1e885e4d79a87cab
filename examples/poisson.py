"""A physics-informed network for Poisson's equation on the unit square, with chunked `vmap(remat(...))`.

The loss holds a Laplacian at every point. With `remat` inside the chunks, the backward pass
recomputes one chunk at a time, so memory follows the chunk size and not the number of points.
"""

import math
from collections.abc import Callable

import torch
from measure import MIB, peak_bytes
from torch import Tensor, nn
from tqdm import trange

import ftcheck as ft


def exact(point: Tensor) -> Tensor:
    return torch.sin(math.pi * point).prod(-1)


def main(points: int = 4096, chunk_size: int = 512, steps: int = 150) -> tuple[float, dict[str, int]]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))

    def solution(point: Tensor) -> Tensor:
        x, y = point
        return 16 * x * (1 - x) * y * (1 - y) * model(2 * point - 1)[0]  # zero on the boundary

    def residual(point: Tensor) -> Tensor:
        return ft.laplacian(solution)(point) + 2 * math.pi**2 * exact(point)

    def loss(remat: Callable = ft.remat) -> Tensor:
        return ft.vmap(remat(residual), chunk_size=chunk_size)(torch.rand(points, 2)).square().mean()

    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in (progress := trange(steps, desc="steps")):
        optimizer.zero_grad()
        (value := loss()).backward()
        optimizer.step()
        progress.set_postfix(residual=f"{value.item():.3f}", refresh=False)

    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 41)] * 2)
    error = (ft.vmap(solution)(grid) - exact(grid)).abs().max().item()
    peaks = {
        "with": peak_bytes(lambda: loss().backward()),
        "without": peak_bytes(lambda: loss(lambda f: f).backward()),
    }
    print(f"Largest error against the exact solution: {error:.1e}")
    print(f"Peak memory of a step: {peaks['with'] / MIB:.0f} MiB, {peaks['without'] / MIB:.0f} without remat.")
    return error, peaks


if __name__ == "__main__":
    main()
