"""MAML with its tasks split over processes.

    torchrun --standalone --nproc-per-node 2 examples/distributed_maml.py

Each process takes its share of every batch of tasks, and the meta-gradients are summed. At the end,
the first process repeats the training alone, to show that the result is the same.
"""

import argparse

import maml
import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import trange

import ftcheck as ft


def train(meta_steps: int, tasks: int, rank: int, processes: int) -> Tensor:
    torch.manual_seed(0)  # all draw the same tasks
    model = maml.network()
    params = {name: p.detach() for name, p in model.named_parameters()}
    optimizer = torch.optim.Adam(params.values(), lr=3e-3)
    for _ in trange(meta_steps, desc=f"{processes} process(es)", disable=rank > 0):
        x, y = (batch[rank::processes] for batch in maml.sample_tasks(tasks))
        gradients = ft.grad(maml.meta_loss, argnums=1)(model, params, x, y)
        for name, p in params.items():
            p.grad = gradients[name] * len(x) / tasks
            if processes > 1:
                dist.all_reduce(p.grad)
        optimizer.step()
    return torch.cat([p.flatten() for p in params.values()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--meta-steps", type=int, default=100)
    parser.add_argument("--tasks", type=int, default=25)
    options = parser.parse_args()
    torch.set_default_dtype(torch.float64)  # so that the order of the sum does not show
    dist.init_process_group("gloo")
    rank, processes = dist.get_rank(), dist.get_world_size()
    together = train(options.meta_steps, options.tasks, rank, processes)
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        difference = (together - train(options.meta_steps, options.tasks, 0, 1)).abs().max()
        print(f"Largest difference from the single-process parameters: {difference:.1e}")


if __name__ == "__main__":
    main()
