"""Learn a weight decay for each weight of a classifier, by the implicit function theorem.

The unrolled gradient holds every training step. The implicit one holds none, and tends to the same numbers.
"""

import torch
import torch.nn.functional as F
from measure import MIB, peak_bytes
from sklearn.datasets import load_digits
from torch import Tensor
from tqdm import trange

import ftcheck as ft


def main(steps: int = 600, meta_steps: int = 40) -> dict[str, float]:
    digits = load_digits()
    x, y = torch.tensor(digits.data) / 16, torch.tensor(digits.target)
    training, validation = slice(0, 200), slice(200, 1000)

    def objective(weights: Tensor, log_decay: Tensor) -> Tensor:
        return F.cross_entropy(x[training] @ weights, y[training]) + (log_decay.exp() * weights.square()).sum()

    def train(weights: Tensor, log_decay: Tensor) -> Tensor:
        sgd = ft.optim.sgd(0.5, momentum=0.9)
        state = sgd.init(weights)
        for _ in range(steps):
            updates, state = sgd.update(ft.grad(objective)(weights, log_decay), state)
            weights = ft.optim.apply_updates(weights, updates)
        return weights

    implicit = ft.custom_root(ft.grad(objective), solve=ft.LinearSolver("cg", tolerance=1e-6))(train)
    start = x.new_zeros(64, 10)
    held_out = lambda log_decay, solver: F.cross_entropy(
        x[validation] @ solver(start, log_decay), y[validation]
    )

    log_decay = torch.full_like(start, -6.0)
    gradients = []
    peaks = [
        peak_bytes(lambda solver=solver: gradients.append(ft.grad(held_out)(log_decay, solver)))
        for solver in (implicit, train)
    ]
    difference = float((gradients[0] - gradients[1]).norm() / gradients[1].norm())
    print(f"One gradient: {peaks[0] / MIB:.1f} MiB implicit, {peaks[1] / MIB:.1f} MiB unrolled.")
    print(f"They differ by {difference:.1e} of their size.")

    optimizer, losses = torch.optim.Adam([log_decay], lr=0.05), []
    for _ in trange(meta_steps, desc="learning the decays"):
        loss, log_decay.grad = ft.value_and_grad(held_out)(log_decay, implicit)
        optimizer.step()
        losses.append(float(loss))
    print(f"Validation loss: {losses[0]:.3f} before, {losses[-1]:.3f} after.")
    return {"saving": peaks[1] / peaks[0], "difference": difference, "gain": losses[0] - losses[-1]}


if __name__ == "__main__":
    main()
