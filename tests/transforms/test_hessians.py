"""`hvp` and `hessian` stop where the gradient does, as double backward does. `jvp` goes on, as in torch."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, no_remat, rotated

import ftcheck as ft

pytestmark = pytest.mark.usefixtures("float64")


def target(x):
    with torch.no_grad():
        goal = x.flip(0).sin()
    return (x - goal).pow(4).sum()


def view(x):
    with torch.no_grad():
        goal = x[1:]
    return (x[:-1] * goal).sin().sum()


def written(x):
    goal = torch.zeros_like(x)
    with torch.no_grad():
        goal.add_(x.flip(0))
    return (x * goal).sin().sum()


def padding(x):
    ids = torch.tensor([0, 2, 2])
    return (F.embedding(ids, x[:, None], padding_idx=-3) + torch.embedding(x[:, None], ids, 2)).sum().sin()


def inner_gradient(x):
    with torch.no_grad():
        value, slope = ft.value_and_grad(torch.prod)(x)
    return (x * slope + value).sin().sum()


def unrecorded_pullback(x):
    (slope,) = ft.vjp(torch.prod, x)[1](x[0], create_graph=False)
    return (x * slope).sin().sum()


def inner_tangent(x):
    with torch.no_grad():
        _, slope = ft.jvp(lambda y: (y * x).sin(), (x,), (x.cos(),))
    return (x * slope).sin().sum()


teacher, jitted_loss = ft.jit(lambda x: x.flip(0).sin()), ft.jit(target)


def jitted_target(x):
    with torch.no_grad():
        goal = teacher(x)
    return (x - goal).pow(4).sum()


def meta_loss(x):
    return target(x - 0.1 * ft.grad(jitted_loss)(x))


def rolled(fn):
    step = ft.jit(lambda x, _: (x + 0.01 * fn(x), None))
    return lambda x: ft.scan(step, x, length=5)[0].prod()


LOSSES = [
    target,
    view,
    written,
    padding,
    inner_gradient,
    unrecorded_pullback,
    inner_tangent,
    jitted_target,
    meta_loss,
]
WRAPS = {
    "jit": ft.jit,
    "remat": ft.remat,
    "rolled": rolled,
    "rolled in a region": lambda fn: ft.remat(rolled(fn)),
    "plain": no_remat,
    "vmap": lambda fn: lambda x: ft.vmap(fn)(x[None]).sum(),
}


@pytest.mark.slow
@rotated(loss=LOSSES, wrap=WRAPS)
def test_a_hessian_is_that_of_double_backward(loss, wrap, device):
    fn, (x, v) = WRAPS[wrap](loss), torch.rand(2, 3)
    want = ft.jacrev(ft.jacrev(fn), chunk_size=1)(x)
    assert_equal((ft.hessian(fn)(x), ft.hvp(fn, x, v), want.T), (want, want @ v, want), 1e-10)
    with torch.no_grad():
        assert_equal(ft.hvp(fn, x, v), want @ v, 1e-10)


@pytest.mark.parametrize("loss", LOSSES)
def test_inside_jit(loss):
    x, v = torch.rand(2, 3)
    want = ft.grad(lambda x: ft.grad(loss)(x) @ v)(x)
    assert_equal((ft.hvp(loss, x, v), ft.jit(ft.hvp)(loss, x, v)), (want, want), 1e-10)


def test_jvp_keeps_the_convention_of_torch():
    x, v = torch.rand(2, 3)
    assert_equal(
        ft.jvp(ft.grad(target), (x,), (v,)), torch.func.jvp(torch.func.grad(target), (x,), (v,)), 1e-12
    )


def test_no_grad_inside_an_inner_jvp_is_refused():
    with pytest.raises(ft.RematError, match=r"must stop at the no_grad.*test_hessians.*detach"):
        ft.hessian(lambda x: ft.jvp(target, (x,), (x,))[1])(torch.rand(3))
