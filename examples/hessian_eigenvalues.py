"""The largest eigenvalues of a trained network's Hessian, by `hvp` and scipy's Lanczos solver."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse.linalg import LinearOperator, eigsh
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.func import functional_call
from tqdm import tqdm, trange

import ftcheck as ft


def top_eigenvalues(
    loss: Callable[[dict[str, Tensor]], Tensor], params: dict[str, Tensor], count: int
) -> np.ndarray:
    sizes = [p.numel() for p in params.values()]
    with tqdm(desc="Hessian-vector products") as progress:

        def product(vector: np.ndarray) -> np.ndarray:
            parts = torch.tensor(vector).flatten().split(sizes)
            v = {name: part.view_as(p).to(p) for (name, p), part in zip(params.items(), parts, strict=True)}
            progress.update()
            return torch.cat([each.flatten() for each in ft.hvp(loss, params, v).values()]).numpy()

        hessian = LinearOperator((sum(sizes),) * 2, product, dtype=np.float64)
        return eigsh(hessian, count, which="LA", tol=1e-4, return_eigenvectors=False)[::-1]


def main(width: int = 256, depth: int = 6, epochs: int = 100) -> np.ndarray:
    torch.manual_seed(0)
    digits = load_digits()
    x, y = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)
    blocks = [
        ft.remat(nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU())) for _ in range(depth)
    ]
    model = nn.Sequential(nn.Linear(64, width), *blocks, nn.Linear(width, 10))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in trange(epochs, desc="training"):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    params = {name: p.detach() for name, p in model.named_parameters()}
    values = top_eigenvalues(lambda p: F.cross_entropy(functional_call(model, p, x), y), params, count=5)
    print(f"Top eigenvalues of the Hessian over {sum(map(torch.numel, params.values())):,} parameters:")
    print(", ".join(f"{value:.4g}" for value in values))
    return values


if __name__ == "__main__":
    main()
