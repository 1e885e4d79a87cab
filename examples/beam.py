"""A physics-informed network for a beam that is clamped at both ends, whose equation is of fourth order.

The fourth derivative of the deflection equals the load. `jet` gives all four derivatives in one pass.
"""

import argparse
import math
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import Tensor, nn
from tqdm import trange

import ftcheck as ft

LARGEST_LOAD = 8 * math.pi**4


def exact(x: Tensor) -> Tensor:
    return torch.sin(math.pi * x).square()


def load(x: Tensor) -> Tensor:
    return -LARGEST_LOAD * torch.cos(2 * math.pi * x)


def plot(x: Tensor, deflection: Tensor, residuals: list[float], output: Path | str) -> None:
    figure, (shape, training) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    shape.plot(x, exact(x), linewidth=4, alpha=0.4, label="exact")
    shape.plot(x, deflection, "k--", label="learned")
    shape.set(title="The beam", xlabel="position", ylabel="deflection")
    shape.legend()
    training.semilogy(residuals)
    training.set(title="Training", xlabel="step", ylabel="mean squared residual")
    figure.savefig(output, dpi=120)
    plt.close(figure)


def main(steps: int = 1000, output: Path | str = "beam.png") -> float:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))

    def deflection(x: Tensor) -> Tensor:
        return 16 * (x * (1 - x)) ** 2 * model(2 * x - 1)  # clamped, whatever the network gives

    @ft.jit
    def residual(x: Tensor) -> Tensor:
        # Each point's deflection depends on that point alone, so all can move at once.
        _, (*_, fourth) = ft.jet(deflection, (x,), ([1, 0, 0, 0],))
        return ((fourth - load(x)) / LARGEST_LOAD).square().mean()

    x, residuals = torch.linspace(0, 1, 101)[:, None], []
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in trange(steps, desc="steps"):
        optimizer.zero_grad()
        (loss := residual(x)).backward()
        optimizer.step()
        schedule.step()
        residuals.append(loss.item())

    learned = deflection(x).detach()
    error = (learned - exact(x)).abs().max().item()
    print(f"Largest error against the exact deflection: {error:.1e}. Saved {output}")
    plot(x, learned, residuals, output)
    return error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="beam.png", help="where to save the plot")
    main(output=parser.parse_args().output)
