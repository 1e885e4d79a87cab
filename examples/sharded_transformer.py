"""A meta-gradient through Adam on a transformer whose weights, moments and batches are split over the ranks.

    torchrun --standalone --nproc-per-node 2 examples/sharded_transformer.py

It learns how the loss after training depends on each layer's learning rate. At the end, the first rank does the
same alone, to compare the result and the memory. It uses NCCL if there is a GPU for each rank.
"""

import argparse
import os
from collections.abc import Callable
from functools import partial

import optree
import torch
import torch.distributed as dist
import torch.nn.functional as F
from measure import MIB, peak_bytes
from torch import Tensor

import ftcheck as ft

WIDTH, HEADS = 128, 4
Layer = dict[str, Tensor]


def new_layer() -> Layer:
    shapes = {"qkv": (3, 1), "out": (1, 1), "up": (4, 1), "down": (1, 4)}
    return {name: torch.randn(WIDTH * rows, WIDTH * columns) / 32 for name, (rows, columns) in shapes.items()}


def block(gather: Callable, shards: Layer, x: Tensor) -> Tensor:
    """Under `remat`, the whole weights live only while it runs, and its backward pass gathers them again."""
    weights, norm = gather(shards), partial(F.layer_norm, normalized_shape=(WIDTH,))
    heads = F.linear(norm(x), weights["qkv"]).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
    attended = F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
    x = x + F.linear(attended, weights["out"])
    return x + F.linear(F.gelu(F.linear(norm(x), weights["up"])), weights["down"])


def after_training(gather: Callable, rates: Tensor, layers: list[Layer], batches: Tensor) -> Tensor:
    """This rank's share of the loss on the last batch, after a step on each of the others."""

    def loss(layers: list[Layer], batch: Tensor) -> Tensor:
        x = batch[:, :-1]
        for layer in layers:
            x = ft.remat(block)(gather, layer, x)
        return (x - batch[:, 1:]).square().mean((1, 2)).sum()

    adam = ft.optim.adam(
        [dict.fromkeys(layer, rate) for layer, rate in zip(layers, rates, strict=True)], eps_root=1e-6
    )

    def step(state: tuple, batch: Tensor) -> tuple[tuple, None]:
        layers, moments = state
        updates, moments = adam.update(ft.grad(loss)(layers, batch), moments, layers)
        return (ft.optim.apply_updates(layers, updates), moments), None

    (layers, _), _ = ft.scan(step, (layers, adam.init(layers)), batches[:-1])
    return loss(layers, batches[-1])


def measured(gradient: Callable[[], Tensor], device: str) -> tuple[Tensor, float]:
    results = []
    peak = peak_bytes(lambda: results.append(gradient()), device)
    return results[0], peak / MIB


def main(layers: int, steps: int) -> None:
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if has_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_gpus else "gloo")
    torch.set_default_device(device := "cuda" if has_gpus else "cpu")
    torch.set_default_dtype(torch.float64)  # so that the order of the sums does not show
    torch.manual_seed(0)
    rank, size = dist.get_rank(), dist.get_world_size()
    rates, weights = torch.full((layers,), 1e-3), [new_layer() for _ in range(layers)]
    batches = torch.randn(steps + 1, 2 * size, 17, WIDTH).cumsum(2) / 4  # random walks

    shards = (
        optree.tree_map(lambda weight: weight.chunk(size)[rank].clone(), weights),
        batches.chunk(size, 1)[rank],
    )
    spread = ft.shard_map(partial(after_training, ft.all_gather), ("replicated", "sharded", "sharded"), "sum")
    gradient, peak = measured(lambda: ft.grad(spread)(rates, *shards), device)
    peaks = ft.all_gather(torch.tensor([peak])).tolist()
    dist.destroy_process_group()

    if rank == 0:
        whole = partial(after_training, lambda weights: weights)
        want, alone = measured(lambda: ft.grad(whole)(rates, weights, batches), device)
        print(f"One process peaks at {alone:.0f} MiB.")
        for index, peak in enumerate(peaks):
            print(f"Rank {index} peaks at {peak:.0f} MiB, {peak / alone:.2f} of one process.")
        print(f"Relative difference of the meta-gradients: {(gradient - want).norm() / want.norm():.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--steps", type=int, default=4)
    main(**vars(parser.parse_args()))
