"""A meta-gradient through Adam, in one process or spread over ranks."""

from functools import partial

import torch
from optree import tree_map

import ftcheck as ft


def same(x):
    return x


def problem(layers=2, width=4, batch=8):
    weights = [torch.randn(width, width) / width**0.5 for _ in range(layers)]
    return weights, torch.tensor(0.05), torch.randn(batch, width)


def loss(weights, x, gather=same, on_layer=same):
    layer = on_layer(lambda w, h: (h @ gather(w)).tanh())
    for w in weights:
        x = layer(w, x)
    return (x - 0.3).square().sum() / 8


def after_adam(gather=same, total=same, on_layer=same, on_step=same, steps=3, mode="reverse", **options):
    """Each rank returns its share of the loss. Any options make the loop a scan."""
    of_a_batch = partial(loss, gather=gather, on_layer=on_layer)

    def final(weights, rate, x, xs=None):
        adam = ft.optim.adam(rate, eps_root=1e-4)

        def step(state, noise):
            batch = x if noise is None else x + noise
            updates, moments = adam.update(total(ft.grad(of_a_batch, mode=mode)(state[0], batch)), *state[::-1])
            return (tree_map(torch.add, state[0], updates), moments), None

        state = weights, adam.init(weights)
        if options:
            return of_a_batch(ft.scan(on_step(step), state, xs, steps, **options)[0][0], x.cos())
        for _ in range(steps):
            state, _ = on_step(step)(state, None)
        return of_a_batch(state[0], x.cos())

    return final


def spread(layout, **form):
    if layout == "data":
        return ft.shard_map(after_adam(total=ft.psum, **form), ("replicated", "replicated", "sharded"), "sum")
    return ft.shard_map(after_adam(gather=ft.all_gather, **form), ("sharded", "replicated", "sharded"), "sum")
