"""The largest eigenvalues of a network's Hessian and Gauss-Newton matrix, by `linearize` and Lanczos."""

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

Params = dict[str, Tensor]
Product = Callable[[Params], Params]


def hessian(loss: Callable[[Params], Tensor], params: Params) -> Product:
    """The forward and backward passes run once, however many products follow."""
    return ft.linearize(ft.grad(loss), params)[1]


def gauss_newton(
    model: Callable[[Params], Tensor], loss: Callable[[Tensor], Tensor], params: Params
) -> Product:
    """The Jacobian's transpose, times the loss's Hessian in the outputs, times the Jacobian."""
    outputs, push = ft.linearize(model, params)
    _, pull = ft.vjp(model, params)
    _, curvature = ft.linearize(ft.grad(loss), outputs)
    return lambda v: pull(curvature(push(v)))[0]


def top_eigenvalues(multiply: Product, params: Params, count: int) -> np.ndarray:
    sizes = [p.numel() for p in params.values()]
    with tqdm(desc="products") as progress:

        def product(vector: np.ndarray) -> np.ndarray:
            parts = torch.tensor(vector).flatten().split(sizes)
            v = {name: part.view_as(p).to(p) for (name, p), part in zip(params.items(), parts, strict=True)}
            progress.update()
            return torch.cat([product.flatten() for product in multiply(v).values()]).numpy()

        matrix = LinearOperator((sum(sizes),) * 2, product, dtype=np.float64)
        return eigsh(matrix, count, which="LA", tol=1e-4, return_eigenvectors=False)[::-1]


def main(width: int = 256, depth: int = 6, epochs: int = 100) -> np.ndarray:
    torch.manual_seed(0)
    digits = load_digits()
    x, y = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)
    blocks = [nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU()) for _ in range(depth)]
    model = nn.Sequential(nn.Linear(64, width), *blocks, nn.Linear(width, 10))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in trange(epochs, desc="training"):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    params = {name: p.detach() for name, p in model.named_parameters()}
    logits, loss = lambda p: functional_call(model, p, x), lambda logits: F.cross_entropy(logits, y)
    matrices = {
        "Hessian": hessian(lambda p: loss(logits(p)), params),
        "Gauss-Newton": gauss_newton(logits, loss, params),
    }
    values = {name: top_eigenvalues(multiply, params, count=5) for name, multiply in matrices.items()}
    print(f"Top eigenvalues over {sum(map(torch.numel, params.values())):,} parameters:")
    for name, spectrum in values.items():
        print(f"{name}:", ", ".join(f"{value:.4g}" for value in spectrum))
    return values["Hessian"]


if __name__ == "__main__":
    main()
