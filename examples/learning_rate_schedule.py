"""Learn a learning-rate schedule by differentiating through 10,000 steps of SGD, in a rolled `scan`."""

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import trange

import ftcheck as ft


def regression(
    steps: int, features: int = 30, batch: int = 4
) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """A batch for each step, and a test set. It is ill-conditioned and noisy, so no constant rate suits it."""
    scales, truth = torch.logspace(0, -1, features), torch.randn(features)
    x, test = torch.randn(steps, batch, features) * scales, torch.randn(2000, features) * scales
    return (x, x @ truth + 0.5 * torch.randn(steps, batch)), (test, test @ truth)


def loss(weights: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return (x @ weights - y).square().mean()


def main(steps: int = 10_000, meta_steps: int = 12) -> tuple[float, float]:
    torch.manual_seed(0)
    batches, test = regression(steps)

    @ft.jit
    def step(weights: Tensor, inputs: tuple[Tensor, tuple[Tensor, Tensor]]) -> tuple[Tensor, None]:
        rate, batch = inputs
        sgd = ft.optim.sgd(rate)  # without momentum, it needs no state from the last step
        updates, _ = sgd.update(ft.grad(loss)(weights, *batch), sgd.init(weights))
        return ft.optim.apply_updates(weights, updates), None

    def final_loss(knots: Tensor) -> Tensor:
        rates = F.interpolate(knots[None, None], steps, mode="linear", align_corners=True)[0, 0].exp()
        weights, _ = ft.scan(step, torch.zeros(test[0].shape[1]), (rates, batches))
        return loss(weights, *test)

    knots = torch.full((6,), 0.01).log()
    optimizer, before = torch.optim.Adam([knots], lr=0.15), final_loss(knots).item()
    for _ in (progress := trange(meta_steps, desc="meta-steps")):
        value, knots.grad = ft.value_and_grad(lambda knots: final_loss(knots).log())(knots)
        optimizer.step()
        progress.set_postfix(test_loss=f"{value.exp():.4f}")
    after = final_loss(knots).item()
    print(f"Test loss after {steps} steps: {before:.4f} at a constant rate, {after:.4f} as learned.")
    print("Rates from first step to last:", ", ".join(f"{rate:.3f}" for rate in knots.exp()))
    return before, after


if __name__ == "__main__":
    main()
