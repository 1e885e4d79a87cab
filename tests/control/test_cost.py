"""What a rolled scan holds and repeats, in bytes and op counts."""

import gc
import math
from functools import partial

import pytest
import torch
from measure import held_bytes, op_count, peak_bytes
from support import assert_equal, leaf, no_remat

import ftcheck as ft

STEP = ft.jit(lambda h, _: (h.erf(), None))  # its backward needs only its input


def total(h, length, checkpoints=None, step=STEP):
    return ft.scan(step, h, length=length, checkpoints=checkpoints)[0].sum()


@pytest.mark.parametrize("length, slots", [(10, 1), (30, 2), (64, 3), (200, 7)])
def test_steps_follow_the_binomial_optimum(length, slots):
    sweeps = next(r for r in range(length) if math.comb(slots + r, slots) >= length)
    run = lambda: ft.grad(total)(torch.ones(2), length, slots)
    run()
    assert op_count(run, "erf") == sweeps * length - math.comb(slots + sweeps, slots + 1) + 1


def test_small_carries_are_repeated_once_at_most():
    run = lambda: ft.grad(total)(torch.ones(2), 2000)
    run()
    assert op_count(run, "erf") < 2 * 2000


@pytest.mark.parametrize(
    "nest, bound",
    [
        (ft.grad, 9),
        (lambda f: ft.jit(ft.grad(f)), 9),
        (lambda f: ft.grad(ft.jit(f)), 9),
        (lambda f: lambda x: ft.vmap(ft.grad(f))(x[None]), 9),
        (lambda f: lambda x: ft.hvp(f, x, x), 2 * 9 + 4),  # the tangent of a step has more temporaries
        pytest.param(lambda f: ft.grad(lambda x: ft.grad(f)(x).sum()), 64, marks=pytest.mark.slow),
    ],
)
def test_checkpoints_bound_the_carries_in_every_nest(nest, bound, device):
    carry, run = torch.randn(2**14), nest(partial(total, length=200, checkpoints=5))
    run(carry)
    assert peak_bytes(lambda: run(carry), device) <= (bound + 0.5) * carry.nbytes


def test_a_closed_over_tensor_is_not_copied(device):
    weight = leaf(256, 256)
    step = ft.jit(lambda h, _: ((h @ weight).tanh(), None))
    run = lambda: torch.autograd.grad(total(torch.ones(256), 50, step=step), weight)
    run()
    assert peak_bytes(run, device) < 2.5 * weight.nbytes


def test_a_region_drops_the_checkpoints(device):
    x = leaf(2**14)
    held = [
        held_bytes(partial(wrap(total), x, 50, 5), device) // x.nbytes
        for wrap in (no_remat, no_remat, ft.remat)
    ]
    assert held[1:] == [5, 0]  # four checkpoints beside x, and the last carry


def test_the_loop_is_one_node():
    h, _ = ft.scan(STEP, x := leaf(), length=500)
    assert [node.variable for node, _ in h.grad_fn.next_functions] == [x]


@pytest.mark.parametrize("nest", [ft.grad, lambda f: ft.vmap(ft.grad(f)), ft.hessian])
def test_the_captured_graph_does_not_grow(nest):
    def size(length):
        f = partial(
            total, length=length, step=lambda h, _: (torch.dropout(h, 0.5, nest is ft.grad).sin(), None)
        )
        return "".join(ft.explain(ft.jit(nest(f)), torch.ones(2, 2)).graphs).count("\n")

    assert size(5) == size(50)


def test_python_objects_do_not_grow():
    def objects(length):
        gc.collect()
        before, y = len(gc.get_objects()), ft.remat(total)(leaf(), length)
        gc.collect()
        return len(gc.get_objects()) - before, y

    objects(10)
    assert objects(2000)[0] < objects(20)[0] + 100


@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_room_to_spare_goes_to_residuals_unless_the_step_has_remat(dropout, device, float64):
    weight, h = leaf(32, 32), torch.randn(64, 32)
    step = lambda h, _: (h + 0.1 * torch.dropout(h @ weight, dropout, True).tanh(), None)

    def gradient(step):
        torch.manual_seed(1)
        return torch.autograd.grad(total(h, 100, 20, step), weight), torch.rand(1)

    runs = [partial(gradient, ft.jit(each)) for each in (step, ft.remat(step))]
    assert_equal([run() for run in runs], [gradient(step)] * 2, 1e-9)
    with_residuals, without = (op_count(run, "mm") for run in runs)
    assert with_residuals <= without - (50 if dropout else 75)  # a mask takes room too
    assert peak_bytes(runs[0], device) <= (20 + 10) * h.nbytes
