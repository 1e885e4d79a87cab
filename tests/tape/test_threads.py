import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, assert_exact, curve, leaf, no_remat, with_gradient
from torch.autograd import grad

import ftcheck as ft


@pytest.fixture(autouse=True)
def _switching_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def in_parallel(fn, count):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(fn, range(count)))


def test_backwards_share_one_graph(device):
    def program(remat):
        x, inner = leaf(2000), remat(lambda x: curve(torch.native_dropout(F.dropout(x), 0.2, True)[0]))
        y = remat(lambda x: inner(inner(curve(x))))(x).sum()
        return in_parallel(lambda _: grad(y, x, retain_graph=True), 60)

    assert_exact(program)


def test_independent_graphs_share_an_input(device):
    weight = torch.randn(5)

    def program(remat):
        slope = remat(lambda x: ft.grad(remat(lambda x: curve(x * weight).sum()))(x).sum())
        return in_parallel(lambda i: ft.grad(slope)(weight * i), 24)

    assert_exact(program)


def test_another_thread_drawing_numbers_cannot_change_a_replay():
    stop = threading.Event()

    def draw():
        while not stop.is_set():
            torch.rand(100)

    def agrees(_):
        x = torch.ones(20_000, requires_grad=True)
        y = ft.remat(F.dropout)(x)
        return torch.equal(grad(y.sum(), x)[0], y)

    thread = threading.Thread(target=draw)
    thread.start()
    try:
        assert all(in_parallel(agrees, 40))
    finally:
        stop.set()
        thread.join()


def test_a_region_hands_work_to_another_thread():
    def fn(x):
        hidden, shift = x.sin(), torch.ones(5)
        before = (hidden + shift).sin()
        in_parallel(lambda _: shift.mul_(2), 1)
        return before * in_parallel(lambda _: curve(hidden + shift), 1)[0] * (x + shift).sin()

    assert_exact(lambda remat: with_gradient(remat(fn)))


def on_an_engine_thread(fn):
    """Deep enough in reentrant backwards, the engine moves to a pool thread, as on a GPU it always does."""
    results = []

    class Recurse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, remaining):
            ctx.remaining = remaining
            return x.clone()

        @staticmethod
        def backward(ctx, g):
            with torch.enable_grad():
                if ctx.remaining:
                    Recurse.apply(leaf(1), ctx.remaining - 1).backward()
                else:
                    results.extend((fn(), threading.get_ident()))
            return g, None

    Recurse.apply(leaf(1), 70).backward()
    assert results[1] != threading.get_ident()
    return results[0]


def test_a_backward_inside_a_region_runs_on_an_engine_thread():
    def fn(remat, x):
        loss = remat(curve)(x.sin()).sum()
        return on_an_engine_thread(lambda: grad(loss, x, create_graph=True)[0]).sin()

    assert_exact(lambda remat: with_gradient(remat(lambda x: fn(remat, x))))


def test_transforms_run_on_an_engine_thread():
    second = lambda remat: ft.grad(remat(ft.grad(remat(curve))))(torch.tensor(0.3))
    assert_equal(on_an_engine_thread(lambda: second(ft.remat)), second(no_remat))
