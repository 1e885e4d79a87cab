"""Find the wrong labels in a data set by meta-gradient.

Each training example gets a weight. A convnet trains on the weighted loss, and the validation loss
after training is differentiated, through every step, with respect to those weights. Examples that
hurt lose their weight. The data is scikit-learn's copy of the UCI handwritten digits (Alpaydin and
Kaynak, 1998), with some labels corrupted here.
"""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from measure import MIB, best_seconds, peak_bytes
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import trange

import ftcheck as ft

Params = dict[str, Tensor]


class Data(NamedTuple):
    images: Tensor
    labels: Tensor


def load(examples: int, corrupted_share: float) -> tuple[Data, Tensor, Data, Data]:
    """The noisy training set, which of its labels are wrong, and clean validation and test sets."""
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    images = (torch.tensor(digits.images, dtype=torch.float32)[order, None] - 5) / 6
    labels = torch.tensor(digits.target)[order]
    wrong = torch.randperm(examples) < corrupted_share * examples
    noisy = (labels[:examples] + wrong * torch.randint(1, 10, (examples,))) % 10
    clean = lambda start, stop: Data(images[start:stop], labels[start:stop])
    return Data(images[:examples], noisy), wrong, clean(1000, 1300), clean(1300, len(labels))


def convnet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 12, 3, padding=1), nn.Tanh()),
        *(nn.Conv2d(12, 24, 3, stride=2, padding=1), nn.Tanh()),
        *(nn.Flatten(), nn.Linear(24 * 4 * 4, 10)),
    )


def trainer(
    model: nn.Module, data: Data, steps: int, grad: Callable, wrap_step: Callable
) -> Callable[[Tensor], Params]:
    """A differentiable function from the examples' weights to the trained parameters."""

    apply, start, buffers = ft.as_function(model)
    sgd = ft.optim.sgd(0.15, momentum=0.8)

    def loss(params: Params, weights: Tensor) -> Tensor:
        losses = F.cross_entropy(apply(params, buffers, data.images)[0], data.labels, reduction="none")
        return (weights * losses).sum() / weights.sum()

    @wrap_step
    def step(params: Params, state: dict, weights: Tensor) -> tuple[Params, dict]:
        updates, state = sgd.update(grad(loss)(params, weights), state, params)
        return ft.optim.apply_updates(params, updates), state

    def train(weights: Tensor) -> Params:
        params, state = start, sgd.init(start)
        for _ in range(steps):
            params, state = step(params, state, weights)
        return params

    return train


def plot(weights: Tensor, wrong: Tensor, losses: list[float], path: str) -> None:
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    left.plot(range(len(losses)), losses, marker="o")
    left.set(xlabel="meta-step", ylabel="validation loss after training")
    right.hist(
        [weights[~wrong], weights[wrong]], bins=20, range=(0, 1), label=["right label", "corrupted label"]
    )
    right.set(xlabel="learned weight", ylabel="examples")
    right.legend()
    figure.savefig(path, dpi=120)
    plt.close(figure)


def main(examples: int = 1000, steps: int = 24, meta_steps: int = 10, output: str = "clean_labels.png") -> dict:
    torch.manual_seed(0)
    data, wrong, validation, test = load(examples, corrupted_share=0.4)
    apply, _, buffers = ft.as_function(model := convnet())

    def objective(grad: Callable, wrap_step: Callable) -> Callable[[Tensor], Tensor]:
        train = trainer(model, data, steps, grad, wrap_step)
        predict = lambda scores: apply(train(scores.sigmoid()), buffers, validation.images)[0]
        return lambda scores: F.cross_entropy(predict(scores), validation.labels)

    def accuracy(weights: Tensor) -> float:
        params = trainer(model, data, 4 * steps, ft.grad, lambda fn: fn)(weights)
        return (apply(params, buffers, test.images)[0].argmax(1) == test.labels).float().mean().item()

    ours = objective(ft.grad, lambda step: ft.jit(ft.remat(step)))
    scores, losses = torch.zeros(examples), []
    optimizer = torch.optim.Adam([scores], lr=0.4)
    for _ in (progress := trange(meta_steps, desc="meta-steps")):
        value, scores.grad = ft.value_and_grad(ours)(scores)
        optimizer.step()
        losses.append(value.item())
        progress.set_postfix(validation_loss=f"{value:.3f}")

    flagged = scores < 0
    found, before, after = (
        int((flagged & wrong).sum()),
        accuracy(torch.ones(examples)),
        accuracy(1.0 * ~flagged),
    )
    print(f"\nFound {found} of {int(wrong.sum())} corrupted labels, ", end="")
    print(f"and flagged {int((flagged & ~wrong).sum())} of {int((~wrong).sum())} right ones.")
    print(f"Test accuracy: {before:.1%} on the noisy set, {after:.1%} without the flagged examples.")

    print(f"\nOne meta-gradient through {steps} steps (measuring):")
    theirs = objective(torch.func.grad, lambda fn: fn)
    runs = {"ftcheck": lambda: ft.grad(ours)(scores), "torch.func": lambda: torch.func.grad(theirs)(scores)}
    seconds, peaks = best_seconds(runs, repeats=1), {name: peak_bytes(run) for name, run in runs.items()}
    for name in runs:
        print(f"  {name:11}{peaks[name] / MIB:7.0f} MiB {seconds[name]:6.2f} s")
    got, want = (run() for run in runs.values())
    difference = ((got - want).abs().max() / want.abs().max()).item()
    print(f"  The gradients differ by at most {difference:.1e} of their largest entry.")

    plot(scores.sigmoid(), wrong, losses, output)
    print(f"\nSaved {output}")
    return {"found": found / int(wrong.sum()), "peaks": peaks, "difference": difference}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="clean_labels.png", help="where to save the plot")
    main(output=parser.parse_args().output)
