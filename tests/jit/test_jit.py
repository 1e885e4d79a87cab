"""A whole step under `jit`, and the arguments that make it capture again."""

import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from measure import op_count, peak_bytes
from support import BACKENDS, MIB, assert_equal, curve, no_remat, sines
from torch import nn

import ftcheck as ft


def loss(params, x, remat=ft.remat):
    def block(x):
        a, b = F.layer_norm(x @ params["w"], (4,)).chunk(2, -1)
        return torch.cat([a.T.sin().T, b.relu()], -1).mul_(2) + x

    return remat(block)(remat(block, policy=ft.save_matmuls)(x)).square().mean()


def meta(params, x, mode="reverse"):
    step = ft.remat(lambda p: {"w": p["w"] - 0.1 * ft.grad(loss, mode=mode)(p, x)["w"]})
    return loss(step(step(params)), x)


STEPS = {
    "grad": ft.value_and_grad(loss),
    "hvp": lambda p, x: ft.hvp(lambda p: loss(p, x), p, p),
    "per_sample": ft.vmap(ft.grad(lambda p, x: loss(p, x[None])), (None, 0)),
    "meta": ft.grad(meta),
    "mixed": ft.grad(lambda p, x: meta(p, x, "mixed")),
    "scan": ft.grad(lambda p, x: ft.scan(lambda c, row: ((c @ p["w"] + row).sin(), c), x[0], x)[1].sum()),
    "min_cut": ft.grad(ft.remat(lambda p, x: loss(p, x, no_remat), policy=ft.min_cut())),
    "budget": ft.grad(ft.remat(lambda p, x: loss(p, x, no_remat), policy=ft.memory_budget("1MiB"))),
}


@pytest.mark.parametrize("step", STEPS)
def test_a_captured_step_equals_the_eager_one_on_new_data(step, device, float64):
    jitted = ft.jit(STEPS[step])
    for _ in range(2):
        args = {"w": torch.randn(4, 4)}, torch.randn(5, 4)
        assert_equal(jitted(*args), STEPS[step](*args), 1e-10)


def test_a_finalizer_is_not_taken_for_the_function():
    class Garbage:
        def __del__(self):
            ended[0] += 1

    def fn(x):
        return x + len([[] for _ in range(5000)])  # enough objects to start a collection

    ended, jitted, garbage = [0], ft.jit(fn), Garbage()
    gc.disable()
    garbage.cycle = garbage
    del garbage
    threshold = gc.get_threshold()
    gc.set_threshold(gc.get_count()[0] + 4000, 1, 1)
    gc.enable()
    try:
        assert jitted(torch.zeros(())) == 5000
    finally:
        gc.set_threshold(*threshold)
    gc.collect()
    assert ended == [1]


def test_replayed_views_survive_another_layout(device):
    weight, x = torch.randn(4, 3, 3, 3), torch.randn(2, 3, 6, 6).contiguous(memory_format=torch.channels_last)
    step = ft.grad(ft.remat(lambda x, w: F.group_norm(F.conv2d(x, w), 2)[:, 1:].mT.sin().sum()))
    assert_equal(ft.jit(step)(x, weight), step(x, weight), 1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_saving_and_the_dropout_mask_survive(backend):
    weight, x = torch.eye(64), torch.ones(MIB // 256, 64)
    block = lambda x, w: sines(sines(sines(x @ w, 1) @ w, 1) @ w, 1)

    def total(remat, x, w):
        for _ in range(6):
            x = remat(block)(x, w)
        return x.sum()

    def step(x, w):
        kept, slope = ft.value_and_grad(ft.remat(lambda row: F.dropout(row).sum()))(x[0])
        return ft.grad(total, 1)(ft.remat, x, w), kept, slope

    jitted = ft.jit(step, backend=backend)
    (gradient, kept, slope), (_, _, other) = jitted(x, weight), jitted(x, weight)
    assert_equal(gradient, ft.grad(total, 1)(no_remat, x, weight), 1e-5)
    assert kept == slope.sum() and not torch.equal(slope, other)
    assert peak_bytes(lambda: jitted(x, weight)) < 0.6 * peak_bytes(
        lambda: ft.grad(total, 1)(no_remat, x, weight)
    )


def test_dead_code_is_dropped_and_effects_are_not():
    def fn(x, counter):
        x.erf(), counter.add_(1)
        return x.sin()

    jitted, counter = ft.jit(fn), torch.zeros(())
    jitted(torch.ones(2), counter)
    assert op_count(lambda: jitted(torch.ones(2), counter), "erf") == 0 and counter == 2


X = torch.arange(4.0)


@pytest.mark.parametrize(
    "first, second",
    [
        ((X, 2), (X[:3], 2)),
        ((X, 2), (X.double(), 2)),
        ((X, 2), (X, 3)),
        ((X, 2), (X, 2.0)),
        ((X[:2], 2), (X[::2], 2)),
        ((X, X), (X, X + 1)),
        (({"a": X, "b": -X}, 2), ({"b": -X, "a": X}, 2)),
    ],
)
def test_each_kind_of_change_captures_once_more(first, second):
    captures = []

    def fn(tree, factor):
        captures.append(1)
        return (next(iter(tree.values())) if isinstance(tree, dict) else tree) * factor, type(factor) is int

    want, jitted = [fn(*first), fn(*second)], ft.jit(fn)
    assert_equal([jitted(*args) for args in (first, second, first, second)], want * 2)
    assert len(captures) == 2 + 2


def test_autocast_is_part_of_the_key():
    jitted, x = ft.jit(lambda x: x @ x), torch.ones(2, 2)
    with torch.autocast("cpu"):
        assert jitted(x).dtype is torch.bfloat16
    assert jitted(x).dtype is torch.float32


def test_the_cache_is_bounded_and_warns(monkeypatch):
    monkeypatch.setattr("ftcheck._jit.cache._BYTES", 2**21)  # a capture counts for at least 2**18
    captures = []
    jitted = ft.jit(lambda x, k: captures.append(k) or x * k)
    with pytest.warns(UserWarning, match="captured <lambda> 8 times") as caught:
        for k in (*range(20), 19, 18, 0):
            jitted(X, k)
    assert captures == [*range(20), 0] and caught[0].filename == __file__


def test_batches_of_many_lengths_are_captured_once_each():
    captures = []
    jitted = ft.jit(lambda x: captures.append(None) or x.sin().sum())
    for length in [*range(2, 42)] * 2:
        assert_equal(jitted(torch.ones(length)), torch.ones(length).sin().sum())
    assert len(captures) == 40
    with pytest.warns(UserWarning, match="for 64 sets of shapes"):
        for length in range(42, 70):
            jitted(torch.ones(length))


def test_the_tensors_that_old_captures_keep_alive_count_towards_the_bound(monkeypatch):
    monkeypatch.setattr("ftcheck._jit.cache._BYTES", 2**23)
    state, tables = {}, []
    jitted = ft.jit(lambda x: x * state["batch"]["table"][0])
    for length in range(1, 8):
        state["batch"] = {"table": torch.ones(2**20 + length)}
        tables.append(weakref.ref(state["batch"]["table"]))
        jitted(torch.ones(length))
    gc.collect()
    assert sum(table() is not None for table in tables) <= 2  # the newest, and 8 MiB


def test_bad_input():
    with pytest.raises(TypeError, match="strict must be a bool"):
        ft.jit(curve, strict="no")
    with pytest.raises(ValueError, match="backend"):
        ft.jit(curve, backend="xla")
    with pytest.raises(ft.RematError, match=r"args\[1\]\['a'\].*hashable"):
        ft.jit(curve, strict=True)(X, {"a": np.ones(2)})


@pytest.mark.slow
def test_a_missing_compiler_is_named(tmp_path):
    code = "import torch, ftcheck; ftcheck.jit(torch.sin, backend='inductor')(torch.ones(2))"
    environment = os.environ | {"CXX": str(tmp_path / "none"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert 'RematError: jit: backend="inductor" needs a C++ compiler' in done.stderr


def test_slices_of_one_data_set_share_a_capture():
    captures, data = [], torch.randn(12, 3)
    step = ft.grad(ft.remat(lambda x: captures.append(1) or x.T.cos().sin().sum()))
    got = list(map(ft.jit(step), data.split(2)))
    assert len(captures) == 1
    assert_equal(torch.cat(got), step(data))


def test_the_random_stream_is_the_eager_one_and_detach_holds():
    fn, p = lambda x: (F.dropout(x), x.detach()), torch.ones(50, requires_grad=True)
    with torch.no_grad():
        want, _ = fn(p)
        torch.manual_seed(0)
        got, detached = ft.jit(fn)(p)
    assert torch.equal(got, want) and not detached.requires_grad


FORMULAS = {
    "conjugate": lambda x: torch.fft.irfft(torch.fft.rfft(x) * torch.fft.rfft(x.sin()).conj()).square().sum(),
    "parts": lambda x: (torch.fft.rfft(x).conj().imag.sin() * torch.fft.rfft(x).real.cos()).sum(),
    "closure": lambda x: (x * X).sin().sum() * X[1],
    "laplacian": lambda x: ft.vmap(ft.hessian(lambda row: (row.tanh() @ x[:2]).sin()))(x.view(2, 2)).sum(),
    "inner gradient": lambda x: (x - ft.grad(lambda y: ft.remat(curve)(y * x).sum())(x)).sin().sum(),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMULAS)
def test_what_fake_tensors_make_hard(name):
    x = torch.randn(4)
    for step in (ft.grad(ft.remat(FORMULAS[name])), lambda x: ft.hvp(ft.remat(FORMULAS[name]), x, x)):
        assert_equal(ft.jit(step)(x), step(x), 1e-5)


def test_a_long_chain_of_writes():
    def fn(x):
        total = torch.zeros_like(x)
        for _ in range(1100):
            total += x
        return total

    assert_equal(ft.jit(fn)(X), 1100 * X)


def test_threads_capture_and_call_at_once():
    model, barrier = nn.Linear(2, 2), threading.Barrier(3)
    jitted = ft.jit(ft.remat(model))

    def work(rows):
        barrier.wait()
        return [torch.autograd.grad(jitted(torch.ones(n, 2)).sum(), bias)[0] for n in (rows, 1, rows + 3)]

    bias = model.bias
    with ThreadPoolExecutor(3) as pool:
        got = list(pool.map(work, (1, 2, 3)))
    assert_equal(got, [[torch.full((2,), float(n)) for n in (rows, 1, rows + 3)] for rows in (1, 2, 3)])


def test_an_explicit_offset_is_into_the_caller_s_storage():
    fn, data = lambda x: x.as_strided((2,), (1,), 1) * 2, torch.arange(8.0)
    jitted = ft.jit(fn)
    assert_equal([jitted(data[:4]), jitted(data[1:5])], [fn(data[:4]), fn(data[1:5])])


def test_identity_of_arguments():
    jitted = ft.jit(lambda a, b: a * (1 + (a is b)))
    assert_equal([jitted(X, X), jitted(X, X + 0)], [2 * X, X])


def test_explain_shows_what_is_kept_and_the_graphs():
    block, weight = lambda x: (x @ weight).sin().exp().sum(), torch.randn(4, 4)
    step = ft.grad(ft.remat(block, policy=ft.save_matmuls))
    for fn in (ft.jit(step), ft.grad(ft.jit(ft.remat(block, policy=ft.save_matmuls)))):
        report = ft.explain(fn, X.view(1, 4))
        (kept,) = (row for row in report.rows if row.why != "input")
        assert (kept.why, kept.op, kept.bytes, kept.file) == ("policy", "mm", 16, __file__)
        assert sorted(each.op for each in report.recomputed) == ["exp", "sin"] and report.peak_bytes >= 48
        assert '"f32[1, 4]" = torch.ops.aten.cos.default' in report.graphs[-1]


def test_a_default_device_reaches_the_capture():
    with torch.device("meta"):
        assert ft.jit(lambda x: x * torch.arange(3.0))(torch.ones(3)).is_meta


def test_a_plain_backward_over_the_gradient_of_fused_attention():
    fn, x = (
        lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x).sin().sum(),
        torch.randn(1, 2, 4, 4, requires_grad=True),
    )
    assert_equal(*(torch.autograd.grad(ft.grad(each)(x).sum(), x) for each in (ft.jit(fn), fn)), 1e-5)
