"""`linearize`."""

import pytest
import torch
import torch.nn.functional as F
from measure import held_bytes, matmul_flops
from support import MIB, assert_equal, big_leaf, leaf, logged, no_remat, sines

import ftcheck as ft

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")


def block(p, x):
    heads = F.layer_norm(x @ p["w"], (4,)).view(1, 1, 3, 4)
    return {"y": F.scaled_dot_product_attention(heads, heads, heads).tanh(), "constant": torch.ones(2)}


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [no_remat, ft.remat, ft.jit])
@pytest.mark.parametrize("of_a_gradient", [False, True])
def test_it_is_jvp_at_any_tangent(wrap, of_a_gradient, device, float64):
    fn = ft.grad(lambda p, x: wrap(block)(p, x)["y"].sin().sum()) if of_a_gradient else wrap(block)
    primals, *tangents = [({"w": torch.randn(4, 4)}, torch.randn(3, 4)) for _ in range(3)]
    output, push = ft.linearize(fn, *primals)
    for each in tangents:
        assert_equal((output, push(*each)), ft.jvp(fn, primals, each), 1e-9)
    batch = torch.randn(2, 3, 4)
    want = ft.vmap(lambda v: ft.jvp(fn, primals, (primals[0], v))[1])(batch)
    assert_equal(ft.vmap(lambda v: push(primals[0], v))(batch), want, 1e-9)


def test_it_nests_and_reaches_closures(float64):
    w, xs = leaf(3), torch.randn(2, 3)
    by_jvp = lambda f, x: ft.jvp(f, (x,), (x.cos(),))[1]
    by_linearize = lambda f, x: ft.linearize(f, x)[1](x.cos())

    def outcome(push):
        fn = lambda x: push(lambda x: (w * x).sin().cumsum(0), x).sum()
        return ft.vmap(ft.hessian(fn))(xs), torch.autograd.grad(ft.vmap(fn)(xs).sum(), w)

    assert_equal(outcome(by_linearize), outcome(by_jvp), 1e-10)


def test_the_function_runs_once_and_a_product_is_cheaper_than_hvp():
    x, w = torch.randn(32, 16), torch.randn(16, 16)
    loss = logged(lambda w: ((x @ w).tanh() @ w).square().sum())
    _, push, aux = ft.linearize(ft.grad(lambda w: (loss(w), "aux"), has_aux=True), w, has_aux=True)
    ours = matmul_flops(lambda: push(w))
    assert aux == "aux" and len(loss.log) == 1 and ours <= 0.75 * matmul_flops(lambda: ft.hvp(loss, w, w))


@pytest.mark.parametrize("transform", [no_remat, ft.grad])
def test_remat_bounds_what_it_holds(transform):
    x = big_leaf().detach()
    held = lambda wrap: held_bytes(lambda: ft.linearize(transform(lambda x: wrap(sines)(x, 16).sum()), x))
    assert held(ft.remat) < 4 * MIB < 14 * MIB < held(no_remat)


def test_a_wrong_tangent_is_named():
    with pytest.raises(ValueError, match=r"tangents\[0\] has shape \[3\]"):
        ft.linearize(torch.sin, torch.ones(2))[1](torch.ones(3))


class Opaque(torch.autograd.Function):
    forward = staticmethod(lambda x: x * 2)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, g: g.detach() * 2)


opaque_rule = ft.custom_vjp(lambda x: x * 2)
opaque_rule.defvjp(lambda x: (x * 2, None), lambda _, g: (g.detach() * 2,))


@pytest.mark.parametrize("opaque", [Opaque.apply, opaque_rule])
@pytest.mark.parametrize("rolled", [False, True])
@pytest.mark.filterwarnings("ignore:jit", "ignore:scan")
def test_a_graph_does_not_hide_a_backward_that_cannot_be_transposed(opaque, rolled):
    step = ft.jit(lambda x, _: (opaque(x) + x, None))
    fn = lambda x: (ft.scan(step, x, length=1) if rolled else step(x, None))[0]
    assert ft.grad(fn)(torch.tensor(1.0)) == 3
    with pytest.raises(ft.RematError, match=r"cannot be differentiated|no forward derivative"):
        ft.linearize(fn, torch.tensor(1.0))


def test_a_hook_that_clips_is_refused():
    def fn(x):
        (y := x * 1).register_hook(lambda g: g.clamp(-1, 1))
        return 5 * y

    product = lambda x: ft.linearize(fn, x)[1](x)
    for each in (product, ft.jit(product)):
        with pytest.raises(ft.RematError, match="not linear"):
            each(torch.ones(2))
