"""DP-SGD: clip each example's gradient, add them up chunk by chunk, and add noise.

It shows the mechanism and its memory. It does no privacy accounting.
"""

import optree
import torch
import torch.nn.functional as F
from measure import MIB, peak_bytes
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import trange

import ftcheck as ft

Params = dict[str, Tensor]


def main(width: int = 256, steps: int = 150, batch: int = 256, noise: float = 1.0) -> tuple[float, list[int]]:
    torch.manual_seed(0)
    digits = load_digits()
    x, y = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)
    model = nn.Sequential(
        nn.Linear(64, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 10)
    )
    apply, params, buffers = ft.as_function(model)
    clip, sgd = ft.optim.clip_by_global_norm(1.0), ft.optim.sgd(1.0)

    def clipped(params: Params, x: Tensor, y: Tensor) -> Params:
        gradients = ft.grad(lambda params: F.cross_entropy(apply(params, buffers, x)[0], y))(params)
        return clip.update(gradients, clip.init(params))[0]

    average, state = ft.vmap(clipped, (None, 0, 0), chunk_size=16, reduce="mean"), sgd.init(params)
    with_noise = lambda gradient: gradient + noise / batch * torch.randn_like(gradient)
    for _ in trange(steps, desc="training"):
        rows = torch.randint(1500, (batch,))
        updates, state = sgd.update(optree.tree_map(with_noise, average(params, x[rows], y[rows])), state)
        params = ft.optim.apply_updates(params, updates)

    accuracy = float((apply(params, buffers, x[1500:])[0].argmax(1) == y[1500:]).float().mean())
    ways = average, ft.vmap(clipped, (None, 0, 0))
    peaks = [peak_bytes(lambda way=way: way(params, x[:batch], y[:batch])) for way in ways]
    summed, stacked = (f"{peak / MIB:.0f} MiB" for peak in peaks)
    print(f"Test accuracy {accuracy:.1%}. A step takes {summed}, or {stacked} with the gradients stacked.")
    return accuracy, peaks


if __name__ == "__main__":
    main()
