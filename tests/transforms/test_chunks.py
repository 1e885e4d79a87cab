"""Sums over examples, and Jacobians by chunks."""

import optree
import pytest
import torch
from lines import NESTS, disagreements, smooth_line
from measure import peak_bytes
from support import MIB, assert_equal, leaf, no_remat, sines

import ftcheck as ft


@pytest.mark.parametrize("reduce", ["sum", "mean"])
@pytest.mark.parametrize("chunk_size", [None, 1, 3])
@pytest.mark.parametrize("wrap", [no_remat, ft.jit])
def test_a_reduction_equals_that_of_the_stack(reduce, chunk_size, wrap, device):
    fn = lambda x, w: {"y": (x * w).sin(), "count": x.sum() > 0, "shared": w, "name": "n"}
    xs, w, dims = torch.randn(2, 7), torch.randn(2), {"y": 0, "count": 0, "shared": None, "name": None}
    stacked = ft.vmap(fn, (1, None), dims)(xs, w)
    want = stacked | {
        name: stacked[name].sum(0) / 7 if reduce == "mean" else stacked[name].sum(0) for name in ("y", "count")
    }
    assert_equal(wrap(ft.vmap(fn, (1, None), dims, chunk_size=chunk_size, reduce=reduce))(xs, w), want, 1e-6)


def test_its_derivatives_reach_closures(device, float64):
    fn = lambda w, xs: ft.vmap(lambda x: (w * x).sin(), chunk_size=2, reduce="mean")(xs)
    assert disagreements(*smooth_line(fn, [torch.randn(3), torch.randn(5, 3)]), NESTS) == {}


def test_half_precision_adds_up_in_float32():
    total = ft.vmap(torch.abs, chunk_size=1, reduce="sum")(torch.ones(300, dtype=torch.bfloat16))
    assert (total.item(), total.dtype) == (300, torch.bfloat16)


def test_chunks_draw_the_same_numbers_in_the_backward_pass():
    xs = leaf(5, 4)
    total = ft.vmap(lambda x: x * torch.rand(4), randomness="same", chunk_size=2, reduce="sum")(xs)
    (gradient,) = torch.autograd.grad(total.sum(), xs)
    assert_equal(total, xs.sum(0) * gradient[4], 1e-6)


DERIVATIVES = {
    "value": lambda f, w: f(w),
    "grad": lambda f, w: ft.grad(f)(w),
    "backward": lambda f, w: f(w.clone().requires_grad_()).backward(),
    "hvp": lambda f, w: ft.hvp(f, w, w),
    "grad of grad, with jit": lambda f, w: ft.grad(lambda w: ft.grad(f)(w).square().sum())(w),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DERIVATIVES)
def test_memory_does_not_grow_with_the_examples(name):
    w = torch.randn(MIB // 16)
    one, xs = (ft.jit if "jit" in name else no_remat)(lambda w, x: sines(w * x, 3).sum()), torch.randn(32)
    total = lambda count: lambda w: ft.vmap(one, (None, 0), chunk_size=2, reduce="sum")(w, xs[:count])
    few, many = (peak_bytes(lambda: DERIVATIVES[name](total(count), w)) for count in (8, 32))
    assert many < 1.2 * few


def test_a_bad_reduction_is_named():
    with pytest.raises(ValueError, match="reduce must be"):
        ft.vmap(torch.sin, reduce="max")


@pytest.mark.parametrize("transform", [ft.jacfwd, ft.hessian])
@pytest.mark.parametrize("chunk_size", [1, 4, 100])
def test_jacobians_by_chunks_with_aux(transform, chunk_size, device):
    fn = lambda p, k: ((p["a"].sum() * p["b"] * k).sin(), {"aux": p["b"] * 2})
    p, k = {"a": torch.randn(2, 2), "b": torch.randn(3)}, torch.tensor(0.5)
    got, aux = transform(fn, (0, 1), has_aux=True, chunk_size=chunk_size)(p, k)
    want = getattr(torch.func, transform.__name__)(lambda *args: fn(*args)[0], (0, 1))(p, k)
    assert_equal((optree.tree_leaves(got), aux), (optree.tree_leaves(want), fn(p, k)[1]), 1e-5)


def test_a_hessian_holds_one_chunk():
    fn, x = lambda x: (x[:, None] * x).sin().sum(), torch.randn(64)
    assert peak_bytes(lambda: ft.hessian(fn, chunk_size=4)(x)) < peak_bytes(lambda: ft.hessian(fn)(x)) / 8


def test_jacfwd_of_nothing_and_with_aux_from_a_rolled_loop():
    assert ft.jacfwd(torch.sin)(torch.ones(0)).shape == (0, 0)
    fn = lambda x: (ft.scan(lambda c, a: ((c * a).sin(), None), x, torch.ones(4, 3))[0],) * 2
    assert_equal(*(wrap(ft.jacfwd(fn, has_aux=True))(torch.ones(3)) for wrap in (ft.jit, no_remat)), 1e-6)


def weight_gradient(weight, wrap=no_remat, **options):
    xs = torch.ones(600, 2, dtype=weight.dtype)
    return wrap(ft.grad(lambda w: ft.vmap(lambda x: (x @ w).float().sum(), **options)(xs).sum()))(weight)


@pytest.mark.parametrize("wrap", [no_remat, ft.remat])
@pytest.mark.slow
def test_a_weight_under_autocast_gets_the_gradient_of_every_chunk(wrap, device):
    with torch.autocast(device, torch.bfloat16):
        gradient = weight_gradient(torch.ones(2, 2), wrap, chunk_size=1, reduce="sum")
        assert torch.is_autocast_cache_enabled()
    assert gradient.unique().tolist() == [600]
