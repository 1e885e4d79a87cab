import gc

import matplotlib
import pytest
import torch
from measure import matmul_flops, peak_bytes
from support import assert_equal, no_remat

import ftcheck as ft

matplotlib.use("agg")


@torch.library.custom_op("ftcheck_tests::shift", mutates_args=())
def shift(x: torch.Tensor) -> torch.Tensor:
    return x + 1


def block(x, weight):
    hidden = ft.checkpoint_name(x @ weight, "<b>product</b>")
    return (hidden.sin() + shift(x.detach())).tanh() @ weight


def loss(remat):
    def fn(weight, x):
        for _ in range(5):
            x = remat(block)(x, weight)
        return x.sum()

    return fn


@pytest.fixture
def args(device):
    return torch.randn(32, 32), torch.randn(512, 32)


def test_rows_say_what_why_and_where(args):
    report = ft.explain(ft.grad(loss(ft.remat(policy=ft.save_names("<b>product</b>")))), *args)
    rows = {(row.why, row.op, row.name): row for row in report.rows if row.op and "block" in row.region}
    assert {key: row.count for key, row in rows.items()} == {
        ("policy", "mm", "<b>product</b>"): 5,
        ("cannot be replayed", "ftcheck_tests.shift", ""): 5,
        ("input", "mm", ""): 4,
    }
    row = rows["policy", "mm", "<b>product</b>"]
    assert (row.shape, row.bytes, row.file, row.line) == (
        (512, 32),
        65536,
        __file__,
        block.__code__.co_firstlineno + 1,
    )
    assert "5 calls" in str(report) and "test_explain.py" in str(report)
    assert "&lt;b&gt;product" in report._repr_html_() and "<b>product" not in report._repr_html_()


@pytest.mark.parametrize("remat", [no_remat, ft.remat])
def test_peak_and_flops_agree_with_the_profiler(remat, args, device):
    gradient = ft.grad(loss(remat))
    report = ft.explain(gradient, *args)
    assert_equal(report.result, gradient(*args))
    assert report.peak_bytes == pytest.approx(peak_bytes(lambda: gradient(*args), device), rel=0.1)
    repeated = matmul_flops(lambda: gradient(*args)) - matmul_flops(lambda: ft.grad(loss(no_remat))(*args))
    assert sum(each.flops for each in report.recomputed if each.op == "mm") == repeated


def test_older_garbage_does_not_lower_the_peak():
    def litter():
        cycle = [torch.ones(2**16)]
        cycle.append(cycle)
        return cycle

    ft.explain(litter)
    assert ft.explain(lambda: (gc.collect(), torch.ones(2**18))).peak_bytes == 2**20


@pytest.mark.parametrize("wrap", [torch.func.grad, ft.grad, lambda fn: lambda w, x: fn(w.requires_grad_(), x)])
def test_without_remat_it_lists_what_autograd_keeps(wrap, args):
    fn = lambda weight, x: (x @ weight).sin().tanh().sum()
    report = ft.explain(wrap(fn), *args)
    assert sorted((row.why, row.op) for row in report.rows) == [("autograd", "mm"), ("autograd", "tanh")]
    assert "Nothing recomputed" in str(report)


def test_the_function_runs_once_with_any_keywords():
    calls = []
    report = ft.explain(lambda fn: calls.append(fn), fn=3)
    assert (calls, report.peak_bytes, report.rows) == ([3], 0, [])


def test_the_plot_reaches_the_peak(args):
    report = ft.explain(ft.grad(loss(ft.remat)), *args)
    assert max(report.plot().lines[0].get_ydata()) == report.peak_bytes / 2**20


@pytest.mark.slow
@pytest.mark.parametrize("place", ["around", "step", "autograd"])
def test_a_long_scan_has_its_peak_in_a_record_that_does_not_grow(place):
    step, x = lambda h, _: ((h.sin() * h).cos(), None), torch.randn(4096)

    def gradient(length):
        final = lambda x: ft.scan(ft.jit(step) if place != "around" else step, x, None, length, checkpoints=30)[
            0
        ].sum()
        if place == "autograd":
            return lambda x: torch.autograd.grad(final(x := x.detach().requires_grad_()), x)
        return ft.jit(ft.grad(final)) if place == "around" else ft.grad(final)

    runs = [gradient(length) for length in (300, 900)]
    want, reports = [run(x) for run in runs], [ft.explain(run, x) for run in runs]
    assert_equal([report.result for report in reports], want)
    assert len(reports[0]._timeline) == len(reports[1]._timeline)
    assert reports[0].peak_bytes == pytest.approx(peak_bytes(lambda: runs[0](x)), abs=2 * x.nbytes)
    assert reports[0]._timeline[-1][1] == x.nbytes
