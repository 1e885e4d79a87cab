"""Choose the training data that a target task needs, by a meta-gradient through a whole run of Adam.

The pool has all ten handwritten digits of the UCI data set by Alpaydin and Kaynak, which scikit-learn ships.
The target is to tell four of them apart. Kill the script whenever you like: started again, it goes on.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import tqdm

import ftcheck as ft

TARGET, BATCH, KEPT = torch.tensor([3, 5, 8, 9]), 64, 100
Data = tuple[Tensor, Tensor]


def load() -> tuple[Data, Data, Data]:
    """The pool, and the target's validation and test sets."""
    images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    pool, *others = torch.randperm(len(labels)).split([1000, 400, len(labels) - 1400])
    parts = pool, *(rows[torch.isin(labels[rows], TARGET)] for rows in others)
    return tuple((images[rows].float() / 16, labels[rows]) for rows in parts)


def batches(pool: Data, steps: int):
    """Batch `i` has a seed of its own, so the backward pass gets the same one again."""

    def batch_at(i: int) -> tuple[Tensor, Tensor, Tensor]:
        generator = torch.Generator().manual_seed(i)
        rows = torch.randint(len(pool[0]), (BATCH,), generator=generator)
        return rows, pool[0][rows] + 0.1 * torch.randn(BATCH, 64, generator=generator), pool[1][rows]

    return ft.stream(batch_at, steps)


def train(model: nn.Module, weights: Tensor, xs, held_out: Data, **options) -> tuple[Tensor, Tensor]:
    """The loss and the accuracy on `held_out`, after a run in which each example has a weight."""
    (apply, params, buffers), adam = ft.as_function(model), ft.optim.adam(3e-3, eps_root=1e-8)

    def step(state: tuple, batch: tuple) -> tuple[tuple, Tensor]:
        (params, moments), (rows, images, labels) = state, batch
        losses = lambda params: F.cross_entropy(apply(params, buffers, images)[0], labels, reduction="none")
        loss, gradients = ft.value_and_grad(lambda params: (weights[rows] * losses(params)).mean())(params)
        updates, moments = adam.update(gradients, moments, params)
        return (ft.optim.apply_updates(params, updates), moments), loss

    (params, _), _ = ft.scan(step, (params, adam.init(params)), xs, **options)
    logits = apply(params, buffers, held_out[0])[0]
    return F.cross_entropy(logits, held_out[1]), (logits.argmax(1) == held_out[1]).float().mean()


def plot(scores: Tensor, labels: Tensor, accuracies: dict[str, float], output: Path | str) -> None:
    figure, (by_digit, result) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    by_digit.scatter(labels + 0.12 * torch.randn(len(labels)), scores, c=torch.isin(labels, TARGET), s=6)
    by_digit.set(title="What each example is worth", xlabel="digit", ylabel="score", xticks=range(10))
    result.bar_label(result.bar(list(accuracies), list(accuracies.values())), fmt="{:.1%}")
    result.set(title=f"Trained on {KEPT} examples", ylabel="accuracy on the target")
    figure.savefig(output, dpi=120)
    plt.close(figure)


def main(
    folder: Path | str = "data_selection",
    steps: int = 400,
    rounds: int = 4,
    output: Path | str = "data_selection.png",
) -> dict[str, float]:
    torch.manual_seed(0)
    pool, validation, test = load()
    model, xs = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 10)), batches(pool, steps)

    # `scan` resumes the round that was cut short, and this file has the rounds before it.
    saved = Path(folder, f"scores-{steps}.pt")
    scores, done = torch.load(saved) if saved.exists() else (torch.zeros(len(pool[0])), 0)
    options = {"offload": folder, "resume": True, "progress": True}
    slope = ft.jit(ft.grad(lambda scores: train(model, 2 * scores.sigmoid(), xs, validation, **options)[0]))
    for index in range(done, rounds):
        print(f"Round {index + 1} of {rounds}")
        gradient = slope(scores)
        scores = scores - gradient / gradient.std()
        torch.save((scores, index + 1), unfinished := saved.with_suffix(".part"))
        unfinished.replace(saved)

    accuracies = {}
    for name, rows in {"chosen": scores.topk(KEPT).indices, "at random": torch.arange(KEPT)}.items():
        subset = batches((pool[0][rows], pool[1][rows]), steps)
        with tqdm(total=steps, desc=name) as bar, torch.no_grad():
            accuracy = train(model, torch.ones(KEPT), subset, test, callback=lambda *_: bar.update())[1]
        accuracies[name] = accuracy.item()
    print(
        *(f"{accuracy:.1%} with {KEPT} examples {name}." for name, accuracy in accuracies.items()),
        f"Saved {output}",
    )
    plot(scores, pool[1], accuracies, output)
    return accuracies


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default="data_selection", help="where to keep the files of a run")
    parser.add_argument("--output", default="data_selection.png", help="where to save the plot")
    main(**vars(parser.parse_args()))
