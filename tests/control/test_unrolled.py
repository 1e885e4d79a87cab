"""A plain step, and the checks that every scan makes."""

import math

import pytest
import torch
import torch.nn.functional as F
from measure import op_count, peak_bytes
from support import assert_equal, assert_is_gradient

import ftcheck as ft


def loop(step, carry, xs, reverse=False, checkpoints=None):
    ys = {}
    for i in range(len(xs["x"]))[:: -1 if reverse else 1]:
        carry, ys[i] = step(carry, {"x": xs["x"][i], "none": None})
    return carry, {"y": torch.stack([ys[i]["y"] for i in sorted(ys)]), "none": None}


def recurrence(scan, weight, xs, **options):
    def step(carry, x):
        pull = ft.grad(lambda h: (h @ weight).sin().sum())(carry["h"])
        h = F.dropout(carry["h"] - 0.1 * pull + x["x"], 0.2).tanh()
        return {"t": carry["t"] + 1, "h": h}, {"y": h.sum() * carry["t"], "none": None}

    carry, ys = scan(step, {"h": torch.ones(3), "t": 0}, {"x": xs, "none": None}, **options)
    return carry["h"].sum() + (ys["y"] * torch.arange(len(xs))).sin().sum()


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length, checkpoints", [(1, None), (2, 1), (5, 1), (9, 2), (20, None), (6, 50)])
def test_equals_the_loop_at_second_order_under_vmap(length, checkpoints, reverse, device, float64):
    weight, xs = torch.randn(3, 3), torch.randn(2, length, 3)

    def run(scan):
        torch.manual_seed(1)
        fn = lambda weight, xs: recurrence(scan, weight, xs, reverse=reverse, checkpoints=checkpoints)
        slope = lambda weight, xs: ft.grad(fn)(weight, xs).sin().sum()
        return ft.vmap(ft.value_and_grad(slope, (0, 1)), (None, 0), randomness="different")(weight, xs)

    assert_equal(run(ft.scan), run(loop), 1e-9)


def test_hvp_against_finite_differences(device, float64):
    fn = lambda k: ft.scan(lambda c, _: ((c * k).sin() + k, None), torch.ones(3), length=12, checkpoints=2)[
        0
    ].sum()
    k, v = torch.randn(2, 3)
    assert_is_gradient(ft.hvp(fn, k, v), lambda k: (ft.grad(fn)(k) * v).sum(), k)


def descend(update, length, checkpoints):
    step = lambda c, _: (c - 0.01 * update(c), None)
    return ft.grad(lambda c: ft.scan(step, c, length=length, checkpoints=checkpoints)[0].sum())


@pytest.mark.parametrize("checkpoints, bound", [(2, 2), (5, 5), (None, 12)])
def test_checkpoints_bound_the_carries(checkpoints, bound, device):
    carry = torch.randn(2**14)
    one_step = peak_bytes(lambda: descend(torch.sin, 1, 1)(carry), device)
    extra = (peak_bytes(lambda: descend(torch.sin, 200, checkpoints)(carry), device) - one_step) / carry.nbytes
    assert round(extra) <= bound + 1  # and the carry's gradient


@pytest.mark.parametrize("length, slots", [(10, 1), (30, 2), (64, 3), (200, 7)])
def test_steps_follow_the_binomial_optimum(length, slots):
    sweeps = next(r for r in range(length) if math.comb(slots + r, slots) >= length)
    advances = sweeps * length - math.comb(slots + sweeps, slots + 1)
    step = lambda c, _: (
        c.erf(),
        None,
    )  # its backward needs only its input, so no step is run for its own sake
    fn = lambda c: ft.scan(step, c, length=length, checkpoints=slots)[0].sum()
    assert op_count(lambda: ft.grad(fn)(torch.ones(2)), "erf") == advances + 1


def test_length_zero_gives_empty_ys_and_draws_nothing():
    init, state = torch.ones(2), torch.get_rng_state()
    carry, ys = ft.scan(lambda c, x: (c.add_(1), {"y": torch.rand(3) + x, "n": None}), init, torch.ones(0, 3))
    assert carry is init and init.tolist() == [1, 1]
    assert ys["y"].shape == (0, 3) and ys["n"] is None
    assert torch.equal(torch.get_rng_state(), state)


def test_python_numbers_start_a_carry_and_stack():
    carry, ys = ft.scan(lambda c, x: (c + x, (c, 2, "label")), 0.0, torch.tensor([1.0, 2.0]))
    assert_equal((carry, ys), (torch.tensor(3.0), (torch.tensor([0.0, 1.0]), torch.tensor([2, 2]), "label")))


ONES = torch.ones(3)
KEEP = lambda c, x: (c, None)


@pytest.mark.parametrize(
    "call, error, words",
    [
        (
            lambda: ft.scan(lambda c, x: ({"a": c["a"][:1]}, x), {"a": ONES}, ONES),
            TypeError,
            r"carry\['a'\] is float32\[3\]",
        ),
        (lambda: ft.scan(lambda c, x: ({"a": c["a"].double()}, x), {"a": ONES}, ONES), TypeError, "float64"),
        (
            lambda: ft.scan(lambda c, x: ({"a": [c["a"]]}, x), {"a": ONES}, ONES),
            TypeError,
            r"new_carry\['a'\] is a list",
        ),
        (lambda: ft.scan(lambda c, x: ({"a": None}, x), {"a": ONES}, ONES), TypeError, r"\['a'\]"),
        (lambda: ft.scan(lambda c, x: (c + 1, ONES[: int(c)]), 0, ONES), TypeError, "same kind of y"),
        (lambda: ft.scan(lambda c, x: c, ONES, ONES), TypeError, "pair"),
        (lambda: ft.scan(KEEP, ONES, {"a": ONES, "b": ONES[:2]}), ValueError, r"xs\['b'\] is 2"),
        (lambda: ft.scan(KEEP, ONES, ONES, length=4), ValueError, "length is 4"),
        (lambda: ft.scan(KEEP, ONES, [ONES[0]]), ValueError, r"xs\[0\] is a scalar"),
        (lambda: ft.scan(KEEP, ONES, [1, 2]), TypeError, r"xs\[0\] must be a tensor"),
        (lambda: ft.scan(KEEP, ONES), ValueError, "pass length"),
        (lambda: ft.scan(KEEP, ONES, length=-1), ValueError, "length"),
        (lambda: ft.scan(KEEP, ONES, ONES, checkpoints=0), ValueError, "checkpoints"),
        (lambda: ft.scan(KEEP, ONES, ONES, checkpoints=2.0), TypeError, "checkpoints"),
        (lambda: ft.scan(KEEP, ONES, length=500, checkpoints=1), ValueError, "at least 2"),
        (lambda: ft.scan(3, ONES, ONES), TypeError, "step must be callable"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_length_zero_has_no_side_effects():
    norm = torch.nn.BatchNorm1d(3)
    _, ys = ft.scan(lambda c, x: (c, torch.linalg.cholesky(norm(x))), 0, torch.zeros(0, 3, 3))
    assert ys.shape == (0, 3, 3) and norm.num_batches_tracked == 0 and norm.running_var.tolist() == [1] * 3


def test_ys_neither_hold_the_carry_nor_follow_it(device):
    assert ft.scan(lambda c, x: (c.add_(x), c), torch.zeros(()), torch.ones(3))[1].tolist() == [1, 2, 3]
    carry = torch.ones(2**14)
    first = ft.grad(lambda c: ft.scan(lambda c, _: (c.sin(), c[0]), c, length=64, checkpoints=4)[1].sum())
    assert peak_bytes(lambda: first(carry), device) < 10 * carry.nbytes
