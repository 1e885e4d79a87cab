"""`scan(callback=)` sees each step once for each call."""

import io

import pytest
import torch
import tqdm
from control.training import NESTS, seeded, stacked, trained
from support import BACKENDS, assert_equal, rotated

import ftcheck as ft

pytestmark = pytest.mark.usefixtures("float64")

ALL_NESTS = NESTS | {"twice": lambda fn: ft.grad(lambda w: ft.grad(fn)(w).square().sum())}
WRAPS = {
    "unrolled": lambda nest, fn: nest(fn),
    "jit outside": lambda nest, fn: ft.jit(nest(fn), strict=True),
    "jit inside": lambda nest, fn: nest(ft.jit(fn, strict=True)),
    "budget": lambda nest, fn: ft.jit(nest(fn), budget="1MiB"),
}


@pytest.mark.slow
@rotated(nest=["value", "grad", "remat", "hvp", "twice"], wrap=WRAPS)
def test_it_sees_the_ys_once_and_changes_nothing(nest, wrap):
    seen, want = [], []
    seeded(trained(stacked(5), callback=lambda *step: want.append(step)))
    run = lambda **options: WRAPS[wrap](ALL_NESTS[nest], trained(stacked(5), **options))
    logging = run(callback=lambda i, y: seen.append((i, y + 0 * torch.rand(()))))
    assert_equal([seeded(logging), seeded(logging)], [seeded(run())] * 2, 1e-10)
    assert [i for i, _ in seen] == [*range(5)] * 2
    assert_equal([y for _, y in seen], [y for _, y in want] * 2, 1e-10)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_progress_bar_and_a_file_do_not_stop_a_capture(backend, tmp_path):
    with tqdm.tqdm(total=10, file=io.StringIO()) as bar, (tmp_path / "log").open("w") as log:
        callback = lambda i, _: (bar.update(), print(i, file=log))
        gradient = ft.jit(
            ft.grad(trained(stacked(5), callback=callback, reverse=True)), backend=backend, strict=True
        )
        seeded(gradient), seeded(gradient)
    assert bar.n == 10 and (tmp_path / "log").read_text().split() == [*"43210"] * 2


@pytest.mark.parametrize("wrap", [lambda fn: fn, ft.jit])
def test_under_vmap_it_is_given_the_whole_batch_and_cannot_spoil_it(wrap):
    seen, x = [], torch.randn(2, 3)
    ys = lambda x: ft.scan(lambda h, _: (2 * h, h), x, length=2, callback=lambda _, y: seen.append(y.neg_()))[1]
    assert_equal(wrap(ft.vmap(ys))(x), torch.stack([x, 2 * x], 1))
    assert_equal(seen, [-x, -2 * x])


def test_a_list_that_the_step_reads_stays_guarded_though_the_callback_names_it():
    rates, log = [0.5], []
    callback = lambda *_: log.append(rates[0])
    final = lambda w: ft.scan(lambda h, _: (h * rates[0] + w, h), w, length=4, callback=callback)[0]
    gradient = ft.jit(ft.grad(final), strict=True)
    for rates[0] in (0.5, 0.9):
        assert_equal(gradient(torch.ones(())), ft.grad(final)(torch.ones(())), 1e-12)


def test_a_scan_that_only_logs_is_not_dead_code():
    seen = []
    logs = lambda w: ft.scan(lambda h, _: (h * w, h), w, length=3, callback=lambda i, _: seen.append(i))
    ft.grad(ft.jit(lambda w: (logs(w), w.sin())[1], strict=True))(torch.ones(()))
    assert seen == [0, 1, 2]


@pytest.mark.parametrize("uses", ["an argument", "a tensor"])
def test_a_callback_that_uses_what_a_capture_makes_runs_uncaptured(uses):
    def final(w, log):
        callback = (lambda _, y: log.append(y)) if uses == "an argument" else lambda _, y: seen.append(y * w)
        return ft.scan(lambda h, _: (h * w, h), w, length=3, callback=callback)[0]

    seen = []
    with pytest.warns(UserWarning, match="a callback or a stream's source uses"):
        ft.jit(final)(torch.ones(()), seen if uses == "an argument" else None)
    assert seen == [1, 1, 1]
