"""A neural ODE that untangles two rings, with an adaptive step for each point of the batch.

The solver is a `while_loop`, so the whole training step is one capture, however many steps each point takes.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

import ftcheck as ft

TOLERANCE = 1e-3


def solve(field: Callable[[Tensor], Tensor], start: Tensor) -> tuple[Tensor, Tensor]:
    """The point at time 1 and the number of attempts, by Bogacki and Shampine's pair of orders 3 and 2."""

    def attempt(state: tuple) -> tuple:
        time, y, slope, size, count = state
        size = size.minimum(1 - time)
        second = field(y + size / 2 * slope)
        third = field(y + 3 * size / 4 * second)
        new = y + size * (2 * slope + 3 * second + 4 * third) / 9
        last = field(new)
        error = size * (-5 * slope / 72 + second / 12 + third / 9 - last / 8)
        ratio = error.detach().abs().max() / TOLERANCE  # the choice of steps is no part of the model
        kept = ft.cond(ratio <= 1, lambda: (time + size, new, last), lambda: (time, y, slope))
        return *kept, size * (0.9 * (ratio + 1e-9) ** (-1 / 3)).clamp(0.2, 5), count + 1

    init = 0.0, start, field(start), 0.1, 0
    _, end, _, _, count = ft.while_loop(lambda state: state[0] < 1, attempt, init, max_steps=1000)
    return end, count


def rings(count: int) -> tuple[Tensor, Tensor]:
    """The points have a third coordinate of zero, since no flow in the plane can pull the rings apart."""
    labels, angles = (torch.arange(count) % 2).float(), 2 * torch.pi * torch.rand(count)
    radii = 0.5 + labels + 0.1 * torch.randn(count)
    return torch.stack([radii * angles.cos(), radii * angles.sin(), 0 * radii], 1), labels


def plot(starts: Tensor, ends: Tensor, labels: Tensor, counts: Tensor, output: Path | str) -> None:
    figure, (before, after, work) = plt.subplots(1, 3, figsize=(12, 3.6), layout="constrained")
    before.scatter(*starts.T[:2], c=labels, s=9, cmap="coolwarm")
    before.set(title="At time 0", xlabel="first coordinate", ylabel="second coordinate", aspect="equal")
    after.scatter(*ends.T[::2], c=labels, s=9, cmap="coolwarm")
    after.set(title="At time 1", xlabel="first coordinate", ylabel="third coordinate")
    figure.colorbar(work.scatter(*starts.T[:2], c=counts, s=9), label="attempted steps")
    work.set(title="The solver's work for each point", aspect="equal")
    figure.savefig(output, dpi=120)
    plt.close(figure)


def main(points: int = 256, steps: int = 150, output: Path | str = "neural_ode.png") -> tuple[float, Tensor]:
    torch.manual_seed(0)
    starts, labels = rings(points)
    field = nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 3))
    flow = ft.jit(ft.vmap(lambda start: solve(field, start)), strict=True)
    optimizer = torch.optim.Adam(field.parameters(), lr=0.05)
    for _ in (progress := trange(steps, desc="steps")):
        optimizer.zero_grad()
        ends, counts = flow(starts)
        (loss := F.binary_cross_entropy_with_logits(ends[:, 2], labels)).backward()
        optimizer.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", slowest=int(counts.max()), refresh=False)

    accuracy = ((ends[:, 2] > 0) == labels).float().mean().item()
    print(f"Accuracy {accuracy:.1%}, in {counts.min()} to {counts.max()} steps for each point. Saved {output}")
    plot(starts, ends.detach(), labels, counts, output)
    return accuracy, counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="neural_ode.png", help="where to save the plot")
    main(output=parser.parse_args().output)
