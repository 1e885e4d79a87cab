"""A small training run with dropout, for the tests of streams, stores and resuming."""

import torch

import ftcheck as ft

STEPS = 24


def batch_at(i):
    generator = torch.Generator().manual_seed(i)
    options = {"generator": generator, "device": "cpu"}
    return {"rows": torch.randint(20, (4,), **options), "x": torch.randn(4, 3, **options)}


def stacked(steps=STEPS):
    return {name: torch.stack([batch_at(i)[name] for i in range(steps)]) for name in ("rows", "x")}


def trained(xs, rate=0.1, **options):
    """From the weights of the examples to a loss that reads the last carry and every y."""

    def final(weights):
        def step(w, batch):
            x, rows = batch["x"].to(w.device), batch["rows"].to(w.device)
            loss = lambda w: (torch.dropout(x @ w, 0.2, True).sub(1).square().mean(1) * weights[rows]).mean()
            value, gradient = ft.value_and_grad(loss)(w)
            return w - rate * gradient, value

        w, losses = ft.scan(step, torch.eye(3), xs, **options)
        return w.sin().sum() + losses.cos().cumsum(0).sum()

    return final


def by_autograd(fn):
    return lambda x: torch.autograd.grad(fn(x := x.detach().requires_grad_()), x)[0]


NESTS = {
    "value": lambda fn: fn,
    "grad": ft.grad,
    "autograd": by_autograd,
    "remat": lambda fn: ft.grad(ft.remat(fn)),
    "hvp": lambda fn: lambda w: ft.hvp(fn, w, w.cos()),
    "vmap": lambda fn: lambda w: ft.vmap(ft.grad(fn), randomness="same")(torch.stack([w, w / 2])),
}


def seeded(fn, weights=None):
    """With the next random number, which shows where the generator was left."""
    torch.manual_seed(0)
    return fn(torch.ones(20) if weights is None else weights), torch.rand(())
