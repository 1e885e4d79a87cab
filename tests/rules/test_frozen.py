"""In forward mode, a product with a frozen weight costs no more than it must."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from measure import peak_bytes
from support import assert_equal, no_remat, rotated
from torch.utils.flop_counter import FlopCounterMode

import ftcheck as ft

# Each has the shape of the input and of the weight.
PRODUCTS = {
    "linear": (lambda x, w: F.linear(x, w, x[0, 0, :1].expand(512)), (2, 3, 256), (512, 256)),
    "of a vector": (F.linear, (256,), (512, 256)),
    "addmm": (lambda x, w: torch.addmm(w[0], x, w), (4, 256), (256, 512)),
    "on the left": (lambda x, w: w @ x, (256,), (512, 256)),
    "bmm": (torch.bmm, (2, 3, 256), (2, 256, 256)),
    "broadcast": (torch.matmul, (1, 3, 256), (2, 256, 256)),
    "conv1d": (partial(F.conv1d, stride=2, groups=2), (1, 256, 6), (512, 128, 2)),
    "conv2d": (lambda x, w: F.conv2d(x, w, w[:, 0, 0, 0], padding=1), (1, 128, 2, 2), (128, 128, 3, 3)),
}


def reverse_twice(mode, f, x):
    return ft.grad(lambda y: (ft.grad(f, mode=mode)(y) * x).sum())(x)


pair = lambda x: torch.stack([x, x.cos()])
NESTS = {
    "jvp": lambda f, x: ft.jvp(f, (x,), (x,))[1],
    "hvp": lambda f, x: ft.hvp(f, x, x),
    "mixed": partial(reverse_twice, "mixed"),
    "grad(jvp)": lambda f, x: ft.grad(lambda y: ft.jvp(f, (y,), (x,))[1])(x),
    "jvp(jvp)": lambda f, x: ft.jvp(lambda y: ft.jvp(f, (y,), (y,))[1], (x,), (x,))[1],
    "vmap(hvp)": lambda f, x: ft.vmap(partial(ft.hvp, f, x))(pair(x)),
    "hvp(vmap)": lambda f, x: ft.hvp(lambda xs: ft.vmap(f)(xs).sum(), pair(x), pair(x)),
    "grad(hvp)": lambda f, x: ft.grad(lambda y: ft.hvp(f, y, x).sin().sum())(x),
}


def problem(name):
    product, *shapes = PRODUCTS[name]
    x, weight = map(torch.randn, shapes)
    return partial(lambda weight, x: product(x.sin(), weight).sin().sum(), weight / 16), x, weight


@rotated(name=PRODUCTS, nest=NESTS, wrap=[no_remat, ft.remat])
def test_it_equals_torchs_own_rule_and_makes_no_zeros(name, nest, wrap, device, float64, monkeypatch):
    f, x, weight = problem(name)
    run = partial(NESTS[nest], wrap(f), x)
    got, peak = run(), peak_bytes(run, device)
    monkeypatch.setattr("ftcheck._rules.frozen.PRODUCTS", {})
    assert_equal(got, run(), 1e-9)
    assert peak < weight.nbytes or weight.dim() > 2  # torch's kernels copy a larger one, in any mode


@pytest.mark.parametrize("wrap", [no_remat, ft.jit])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_tangent_takes_one_more_product(name, wrap):
    f, x, _ = problem(name)

    def flops(run):
        run()
        with FlopCounterMode(display=False) as counter:
            run()
        return counter.get_total_flops()

    for nest, plain in (("jvp", f), ("hvp", ft.grad(f))):
        assert flops(partial(wrap(partial(NESTS[nest], f)), x)) == 2 * flops(partial(plain, x))


def test_under_autocast(monkeypatch):
    f, x, _ = problem("linear")
    run = partial(ft.hvp, torch.autocast("cpu")(lambda x: f(x).float()), x, x)
    got = run()
    monkeypatch.setattr("ftcheck._rules.frozen.PRODUCTS", {})
    torch.testing.assert_close(got, want := run(), rtol=0, atol=0.03 * want.abs().max().item())


def test_a_weight_that_plain_autograd_follows_is_not_frozen(float64):
    weight, x = torch.randn(512, 256, requires_grad=True), torch.randn(256)
    tangent = ft.jvp(lambda x: F.linear(x, weight), (x,), (x,))[1]
    assert_equal(torch.autograd.grad(tangent.sum(), weight)[0], x.expand(512, 256), 1e-12)


def test_a_write_to_the_weight_before_the_backward_pass_is_an_error():
    weight, x = torch.randn(512, 256), torch.randn(256, requires_grad=True)
    tangent = ft.jvp(lambda x: F.linear(x, weight), (x,), (x,))[1]
    weight.mul_(2)
    with pytest.raises(ft.RematError, match="modified by an inplace"):
        tangent.sum().backward()


@pytest.mark.parametrize(
    "f",
    [
        lambda x: F.linear(x, torch.ones(64, 64), torch.ones(64).double()),
        lambda x: torch.addmm(torch.ones(2, 32, 64), x, torch.ones(64, 64)),
        lambda x: F.conv1d(x[None], torch.ones(64, 32, 1), torch.ones(1)),
    ],
)
def test_a_bias_that_torch_refuses_is_refused(f):
    with pytest.raises(RuntimeError):
        ft.jvp(f, (torch.ones(32, 64),), (torch.ones(32, 64),))
