"""Under any vmaps and jvps, with one pass of reverse mode at most, a rolled loop is another rolled loop."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from measure import op_count, peak_bytes
from support import BACKENDS, assert_equal, assert_is_gradient, no_remat, rotated

import ftcheck as ft


@pytest.fixture(autouse=True)
def _with_no_rows(monkeypatch, float64):
    monkeypatch.setattr("ftcheck._control.rolled.program._row", lambda *_: pytest.fail("it has fallen to rows"))


pair = lambda x: torch.stack([x, x.cos()])
vmap = partial(ft.vmap, randomness="different")
mapped = lambda f: lambda x: vmap(f)(pair(x)).sin().sum(0)
pushed = lambda f: lambda x: ft.jvp(f, (x,), (x.cos(),))[1]


def by_autograd(f):
    return lambda x: torch.autograd.grad(f(x := x.clone().requires_grad_()), x)[0]


NESTS = {
    "vmap": mapped,
    "jvp": pushed,
    "jacfwd": partial(ft.jacfwd, randomness="same"),
    "jacrev": lambda f: ft.jacrev(lambda x: f(x) * x),
    "hvp": lambda f: lambda x: ft.hvp(f, x, x.cos()),
    "hessian": lambda f: ft.jacfwd(ft.jacrev(f), randomness="same"),
    "vmap(grad)": lambda f: mapped(ft.grad(f)),
    "grad(vmap)": lambda f: ft.grad(mapped(f)),
    "backward(vmap)": lambda f: by_autograd(mapped(f)),
    "grad(jvp)": lambda f: ft.grad(pushed(f)),
    "vmap(grad(vmap))": lambda f: mapped(ft.grad(mapped(f))),
    "jvp(vmap(grad))": lambda f: pushed(mapped(ft.grad(f))),
    "jvp(grad(jvp))": lambda f: pushed(ft.grad(pushed(f))),
    "grad(jvp(vmap))": lambda f: ft.grad(pushed(mapped(f))),
    "grad(jacfwd)": lambda f: ft.grad(lambda x: ft.jacfwd(f, randomness="same")(x).sin().sum()),
    "jvp of a pullback": lambda f: lambda x: pushed(lambda g: ft.vjp(f, x)[1](g.sum())[0])(x),
}


def waking(wrap, a):
    """Its carries gain a batch, a tangent and a gradient one after another, and one never does."""

    def step(carry, _):
        p, q, r, time = carry
        return (q.sin(), r * p.cos(), F.dropout(r + a, 0.3).tanh(), time + 1), (p * time, time)

    ones = torch.ones(3)
    carry, ys = ft.scan(wrap(step), (ones, ones, ones, torch.zeros(())), length=6, checkpoints=2)
    return (carry[0] * carry[3]).sum() + (ys[0].sin() * ys[1][:, None]).sum()


def circling(wrap, a):
    """What depends on `a` goes round the carry, so no two steps in a row are alike."""
    step = lambda c, x: ((c[1], c[2].cos(), (c[0] * x).sin()), c[0])
    xs, ones = torch.arange(15.0).view(5, 3) / 9, torch.ones(3)
    first = a, ones + 0 * a.detach(), ones + 0 * a.detach()  # all have the batch, if there is one
    carry, ys = ft.scan(wrap(step), first, xs, reverse=True, checkpoints=2)
    return sum(carry).prod() + ys.sin().sum()


def driven(wrap, a):
    step = lambda h, x: ((h @ x["matrix"]).tanh(), x["matrix"][0] * h)
    last, ys = ft.scan(wrap(step), torch.ones(3), {"matrix": (torch.arange(36.0).view(4, 3, 3) * a).sin()})
    return last.sum() + ys.sin().sum()


@pytest.mark.slow
@rotated(nest=NESTS, program=[waking, circling, driven], around=[False, True])
def test_it_equals_the_unrolled_loop(nest, program, around, device):
    x, outcomes = torch.randn(3), []
    rolled = (
        ft.jit(NESTS[nest](partial(program, no_remat))) if around else NESTS[nest](partial(program, ft.jit))
    )
    if around and nest == "backward(vmap)":
        rolled = NESTS[nest](ft.jit(partial(program, no_remat)))
    for fn in (NESTS[nest](partial(program, no_remat)), rolled):
        torch.manual_seed(1)
        outcomes.append((fn(x), torch.rand(2)))
    assert_equal(outcomes[1], outcomes[0], 1e-9)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_hessian_vector_product_against_finite_differences(backend):
    f, (x, v) = partial(circling, partial(ft.jit, backend=backend)), torch.randn(2, 3)
    assert_is_gradient(ft.hvp(f, x, v), lambda x: ft.grad(partial(circling, no_remat))(x) @ v, x)


@pytest.mark.parametrize("nest", ["jvp", "hvp", "grad(jvp)"])
def test_a_carry_with_no_tangent_yet_gives_no_nan(nest):
    f = lambda wrap, a: ft.scan(wrap(lambda v, _: (v.sqrt() + a * a, None)), torch.zeros(3), length=4)[0].sum()
    x = torch.rand(3) + 1
    got, want = (NESTS[nest](partial(f, wrap))(x) for wrap in (ft.jit, no_remat))
    assert_equal(got, want, 1e-9)
    assert got.isfinite().all()


def test_what_all_examples_share_gains_no_batch():
    step = ft.jit(lambda c, _: ((c[0].sin(), c[1] + 1), c[1]))

    def count(x):
        (_, steps), ys = ft.scan(step, (x, torch.tensor(0)), length=4)
        return x * steps.item() * ys[-1].item()

    assert_equal(ft.vmap(count)(torch.ones(2, 3)), torch.full((2, 3), 12.0))


@pytest.mark.parametrize("nest, width", [("hvp", 2), ("grad(jvp)", 2), ("vmap(grad)", 2), ("grad(vmap)", 2)])
def test_it_holds_and_repeats_what_a_gradient_of_the_wider_loop_does(nest, width, device):
    step, x = ft.jit(lambda h, _: (h.erf(), None)), torch.randn(2**14)
    f = lambda h: ft.scan(step, h, length=100, checkpoints=20)[0].sum()
    ours, gradient = NESTS[nest](f), ft.grad(f)
    ours(x), gradient(x)
    assert peak_bytes(lambda: ours(x), device) <= width * (20 + 10) * x.nbytes  # the rest is one step's own
    assert op_count(lambda: ours(x), "erf") <= op_count(lambda: gradient(x), "erf")


@pytest.mark.parametrize("nest", ["hvp", "vmap(grad)", "grad(vmap)"])
def test_a_module_with_dropout_may_have_trainable_weights(nest):
    layer, x, outcomes = torch.nn.Linear(3, 3), torch.randn(3), []
    step = lambda h, _: (F.dropout(layer(h).tanh(), 0.2), None)
    for wrap in (no_remat, ft.jit):
        torch.manual_seed(1)
        outcomes.append(NESTS[nest](lambda h: ft.scan(wrap(step), h, length=5)[0].sum())(x))
    assert_equal(*outcomes, 1e-9)
