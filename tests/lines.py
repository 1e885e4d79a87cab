"""A function of one number, differentiated in every nest and compared with finite differences."""

import math
from functools import partial
from typing import NamedTuple

import optree
import torch

import ftcheck as ft


def forward(fn):
    return lambda t: ft.jvp(fn, (t,), (torch.ones_like(t),))[1]


def mapped(fn):
    return lambda t: ft.vmap(fn, randomness="same")(torch.stack([t, t])).mean()


def backward(fn):
    def derivative(t):
        t = t.clone().requires_grad_()
        return torch.autograd.grad(fn(t) + 0 * t, t)[0]

    return derivative


def pushed(fn):
    """The tangent of a pullback, as in a Gauss-Newton product."""
    return lambda t: forward(_pullback(fn, t))(t + 1)


def _pullback(fn, t):
    _, pull = ft.vjp(fn, t)
    return lambda cotangent: pull(cotangent)[0]


TRANSFORMS = {
    "pushed": pushed,
    "jvp": forward,
    "grad": ft.grad,
    "mixed": lambda fn: ft.grad(fn, mode="mixed"),
    "vmap": mapped,
    "backward": backward,
}
# Outermost first.
NESTS = [
    *("jvp", "grad"),
    *("jvp jvp", "jvp grad", "grad jvp", "grad grad", "grad mixed"),
    *("backward grad", "backward jvp", "pushed", "grad pushed"),
    *("vmap jvp", "vmap grad", "vmap jvp vmap grad", "grad vmap grad"),
]
THIRD_ORDER = ["grad grad grad", "grad jvp grad", "jvp jvp grad", "jvp jvp jvp"]


def differentiate(fn, nest):
    for word in reversed(nest.split()):
        fn = TRANSFORMS[word](fn)
    return fn(torch.zeros((), dtype=torch.float64))


def order(nest):
    return sum(word != "vmap" for word in nest.split())


class Estimate(NamedTuple):
    value: float
    tolerance: float


def finite_differences(fn, step=2e-4):
    """The first and second derivative at 0, or None unless both exist and can be estimated well."""
    f = {k: float(fn(torch.tensor(k * step, dtype=torch.float64))) for k in range(-3, 4)}
    if not all(map(math.isfinite, f.values())):
        return None
    first = (8 * (f[1] - f[-1]) - f[2] + f[-2]) / (12 * step)
    second = (16 * (f[1] + f[-1]) - 30 * f[0] - f[2] - f[-2]) / (12 * step**2)
    scale = 1 + abs(first) + abs(second)
    sides = [(2 * f[0] - 5 * f[s] + 4 * f[2 * s] - f[3 * s]) / step**2 for s in (1, -1)]
    if max(abs(each - second) for each in sides) > 1e-4 * scale:
        return None
    return {1: Estimate(first, 1e-6 * scale), 2: Estimate(second, 2e-4 * scale)}


def disagreements(fn, estimates, nests=NESTS):
    """For each nest that does not give the estimate, what it gave or raised."""
    found = {}
    for nest in nests:
        want = estimates[order(nest)]
        try:
            got = float(differentiate(fn, nest))
        except Exception as error:
            found[nest] = error
            continue
        if not abs(got - want.value) <= want.tolerance:
            found[nest] = f"{got:.6g}, not {want.value:.6g}"
    return found


def _noise(like, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(like.shape, dtype=like.dtype, device="cpu", generator=generator).to(like.device)


def scalar_line(fn, points, seeds=(0,)):
    """`fn(*points)` along a random line, with its results summed so that every cotangent moves too.

    A third of the cotangents start at zero, as at the minimum of a loss. With a second number `u`, the points
    after the first move by that.
    """
    directions = [sum(_noise(each, 10 * seed + i) for seed in seeds) for i, each in enumerate(points)]

    def results(t, u):
        steps = [t, *[u] * (len(points) - 1)]
        output = fn(*(point + step * direction for point, step, direction in zip(points, steps, directions)))
        tensors = [each.to_dense() for each in optree.tree_leaves(output) if isinstance(each, torch.Tensor)]
        parts = [part for x in tensors for part in ((x.real, (x * -1j).real) if x.is_complex() else (x,))]
        return [each for each in parts if each.is_floating_point()]

    start = results(*torch.zeros(2, dtype=torch.float64))
    weights = [_noise(x, 100 + i) / (1 + x.abs()) / max(x.numel(), 1) ** 0.5 for i, x in enumerate(start)]
    slopes = [_noise(x, 200 + i) > -0.43 for i, x in enumerate(start)]

    def line(t, u=None):
        moves = [(x - x0) * weight for x, x0, weight in zip(results(t, t if u is None else u), start, weights)]
        return sum(((each * (slope + each)).sum() for each, slope in zip(moves, slopes)), 0 * t)

    return line


def nested_vmap_disagreements(line, size):
    """Against loops. A batch of `size` points lies around Jacobians' own vmaps, which map only the tangents."""
    vmap, jacfwd = partial(ft.vmap, randomness="same"), partial(ft.jacfwd, randomness="same")
    by_rows, fn = partial(ft.jacrev, chunk_size=1), lambda v: line(v[0], v[1] - v[2])
    vs = 1e-3 * _noise(torch.empty(size, 3, dtype=torch.float64), 3)
    ts, us = vs[:, 0], vs[:2, 1]
    slopes = lambda t, u: torch.stack(ft.grad(line, (0, 1))(t, u))
    first, second = (torch.stack([each(v) for v in vs]) for each in (by_rows(fn), by_rows(by_rows(fn))))
    table = torch.stack([torch.stack([slopes(t, u) for u in us]) for t in ts])
    total = lambda ts, us: vmap(vmap(line, (None, 0)), (0, None))(ts, us).sum()
    nests = {
        "jacrev jacrev": (lambda: ft.jacrev(ft.jacrev(fn))(vs[0]), second[0]),
        "vmap jacfwd": (lambda: vmap(jacfwd(fn))(vs), first),
        "vmap jacrev": (lambda: vmap(ft.jacrev(fn))(vs), first),
        "vmap jacrev, no_grad": (torch.no_grad()(lambda: vmap(ft.jacrev(fn))(vs)), first),
        "vmap jacfwd jacrev": (lambda: vmap(jacfwd(ft.jacrev(fn)))(vs), second),
        "vmap jacrev jacrev": (lambda: vmap(ft.jacrev(ft.jacrev(fn)))(vs), second),
        "vmap jacfwd jacfwd": (lambda: vmap(jacfwd(jacfwd(fn)))(vs), second),
        "vmap jacrev jacfwd": (lambda: vmap(ft.jacrev(jacfwd(fn)))(vs), second),
        "vmap vmap grad": (lambda: vmap(vmap(slopes, (None, 0)), (0, None))(ts, us), table),
        "vmap vmap grad, swapped": (lambda: vmap(vmap(slopes, (0, None)), (None, 0), 1)(ts, us), table),
        "grad vmap vmap": (lambda: ft.grad(total)(ts, us), table[..., 0].sum(1)),
    }
    found = {}
    for nest, (run, want) in nests.items() if second.isfinite().all() else ():
        try:
            error = float((run() - want).abs().max())
        except Exception as error:
            found[nest] = error
            continue
        if not error <= 1e-7 * (1 + float(want.abs().max())):
            found[nest] = f"off by {error:.3g}"
    return found


def smooth_line(fn, points):
    """A line through `points` and the derivatives along it, or None if `fn` is not smooth there.

    A median of ties is linear along each line, so the slopes along two lines must add up too.
    """
    lines = [scalar_line(fn, points, seeds) for seeds in ((0,), (1,), (0, 1))]
    first, second, both = estimates = [finite_differences(line) for line in lines]
    if None in estimates or abs(first[1].value + second[1].value - both[1].value) > both[1].tolerance:
        return None
    return lines[0], first


def third_order_disagreements(line):
    """Against the finite differences of the second derivative, once that has been found right."""
    estimates = finite_differences(lambda t: ft.grad(ft.grad(line))(t))
    if estimates is None:
        return {}
    return disagreements(line, {3: Estimate(estimates[1].value, 100 * estimates[1].tolerance)}, THIRD_ORDER)


def special_points(points):
    """Each kind of point, in all arguments and then in the first and the last alone."""
    masks = {"": range(len(points))} | ({" first": [0], " last": [len(points) - 1]} if len(points) > 1 else {})
    for name, change in POINTS.items():
        for suffix, chosen in masks.items():
            changed = [change(x) if i in chosen else x for i, x in enumerate(points)]
            if not all(map(torch.equal, changed, points)):
                yield name + suffix, changed


def _identity(x):
    return torch.eye(*x.shape[-2:], dtype=x.dtype).expand_as(x) if x.dim() > 1 else x


def _singular(x):
    return x * (torch.arange(x.shape[-1]) > 0) if x.dim() > 1 else x


POINTS = {
    "some zeros": lambda x: x * (_noise(x, 1).real > -0.3),
    "zeros": torch.zeros_like,
    "ties": torch.ones_like,
    "identity": _identity,  # repeated eigenvalues and singular values
    "singular": _singular,
    "wide": lambda x: 400 * _noise(x, 2),
}
