"""Nothing is left behind, with the garbage collector off, and enclosing hooks get what is kept."""

import contextlib

import pytest
import torch
from measure import held_bytes, op_count, peak_bytes
from support import MIB, assert_equal, assert_exact, big_leaf, curve, leaf, sines, with_gradient
from torch.autograd import grad
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import ftcheck as ft


class Fails(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())

    @staticmethod
    def backward(ctx, g):
        raise KeyError("on purpose")


def repeated(remat, x):
    y = remat(sines)(x).sum()
    for _ in range(2):
        grad(y, x, retain_graph=True)
    return y


def partial(remat, x):
    def fn(x):
        shared = x.cos()
        return sines(shared * 2).sum(), sines(shared * 3).sum()

    first, second = remat(fn)(x)
    grad(second, x, retain_graph=True)
    return first, second


def failed(remat, x):
    y = remat(lambda x: sines(Fails.apply(sines(x))))(x).sum()
    with contextlib.suppress(KeyError):
        grad(y, x, retain_graph=True)
    return y


def read_outside_a_backward(remat, x):
    y = remat(lambda x: sines(x).sum())(x)
    assert y.grad_fn.next_functions[0][0]._saved_self.shape == x.shape
    return y


@pytest.mark.parametrize("remat", [ft.remat, lambda fn: ft.remat(ft.remat(fn))], ids=["flat", "nested"])
@pytest.mark.parametrize("program", [repeated, partial, failed, read_outside_a_backward])
def test_a_live_graph_holds_nothing_recomputed(program, remat, device):
    x = big_leaf()
    assert held_bytes(lambda: program(remat, x), device) < 0.1 * MIB


def abandoned(remat):
    remat(sines)(big_leaf())


def failed_in_the_forward_pass(remat):
    with contextlib.suppress(IndexError):
        remat(lambda x: remat(sines)(sines(x))[MIB])(big_leaf())


def closed_over(remat):
    weight = big_leaf()
    ft.vmap(ft.grad(remat(lambda x: sines(x * weight).sum())))(torch.ones(1))


def second_order(remat):
    ft.grad(remat(lambda x: ft.grad(remat(lambda x: sines(x).sum()))(x).sum()))(big_leaf())


def forward_over_reverse(remat):
    ft.hvp(remat(lambda x: sines(x).sum()), big_leaf(), big_leaf())


def scanned(remat):
    ft.scan(remat(lambda c, _: (c.sin(), None)), big_leaf(), length=9)[0].sum().backward()


@pytest.mark.parametrize("policy", [ft.save_nothing, ft.save_everything], ids=str)
@pytest.mark.parametrize(
    "program",
    [abandoned, failed_in_the_forward_pass, closed_over, second_order, forward_over_reverse, scanned],
)
def test_a_dead_graph_holds_nothing(program, policy, device):
    run = lambda: program(lambda fn: ft.remat(fn, policy=policy))
    run()  # torch's lazy imports hold on to the frames that caused them
    assert held_bytes(run, device) < 1024


def test_a_recomputed_tensor_goes_at_its_unpack(device):
    x, block = big_leaf(), ft.remat(sines)
    y = block(block(block(x))).sum()
    assert peak_bytes(lambda: grad(y, x, retain_graph=True), device) < 10.1 * MIB


def test_branches_that_backward_skips_do_not_pile_up(device):
    def block(x):
        shared = x.cos()
        return sines(shared * 2).sum(), shared.sin()

    x, unused = big_leaf(), []
    y = x
    for _ in range(8):
        side, y = ft.remat(block)(y)
        unused.append(side)
    assert peak_bytes(lambda: grad(y.sum(), x), device) < 14 * MIB


def test_saved_tensors_that_are_read_twice_cost_linear_work():
    class Erf(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.erf()

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensors[0] * ctx.saved_tensors[0]

    def fn(x):
        for _ in range(20):
            x = Erf.apply(x)
        return x

    assert_exact(lambda remat: with_gradient(remat(fn)))
    assert op_count(lambda: with_gradient(ft.remat(fn)), "erf") <= 3 * 20


def as_lists(seen):
    """Hooks that really let go of the tensor, and give back another layout."""

    def pack(tensor):
        seen.append(tuple(tensor.shape))
        return tensor.tolist(), tensor.dtype, tensor.device

    return saved_tensors_hooks(pack, lambda packed: torch.tensor(packed[0], dtype=packed[1], device=packed[2]))


def test_hooks_get_each_kept_tensor_once_and_nothing_else(device):
    seen, weight = [], leaf(3, 4)
    fn = ft.remat(lambda x: ft.remat(curve)((x * x) @ weight), policy=ft.save_matmuls)
    with as_lists(seen):
        fn(leaf(2, 3))
    assert sorted(seen) == [(2, 3), (2, 4), (3, 4)]


def test_hooks_take_the_memory(device):
    def run():
        with as_lists([]):
            return ft.remat(lambda x: sines(x, 2).sum(), policy=ft.save_everything)(x.cos())

    x = big_leaf()
    assert held_bytes(run, device) < 0.1 * MIB


@pytest.mark.parametrize("hooks", [save_on_cpu, lambda: as_lists([])])
@pytest.mark.parametrize("policy", [ft.save_nothing, ft.save_everything], ids=str)
def test_exact_under_hooks(hooks, policy, device):
    def program(remat):
        fn = remat(lambda x: curve(x.T.sin() @ x[:, 1:]).sum(), policy=policy)
        with hooks():
            return with_gradient(fn, 3, 4), ft.grad(lambda x: ft.grad(fn)(x).sin().sum())(torch.ones(3, 4))

    assert_exact(program, tolerance=1e-6)


@pytest.mark.parametrize("policy", [ft.save_nothing, ft.save_everything], ids=str)
def test_between_and_inside_torch_checkpoints(policy, device):
    def program(remat):
        inner = remat(lambda x: curve(x * x), policy=policy)
        return with_gradient(
            remat(lambda x: checkpoint(lambda x: inner(x.sin()).sin(), x.cos(), use_reentrant=False))
        )

    assert_exact(program)


def test_a_reentrant_checkpoint_inside(device):
    assert_exact(
        lambda remat: (
            remat(lambda x: checkpoint(remat(curve), x.sin(), use_reentrant=True))(x := leaf())
            .sum()
            .backward(),
            x.grad,
        )
    )


@pytest.mark.parametrize("remat", [lambda fn: fn, ft.remat])
def test_hooks_inside_a_gradient_transform_are_refused(remat):
    fn = remat(lambda x: checkpoint(curve, x, use_reentrant=False))
    with pytest.raises(ft.RematError, match=r"replace torch.utils.checkpoint with ftcheck.remat"):
        ft.grad(fn)(torch.tensor(1.0))
    assert_equal(ft.grad(ft.remat(torch.sin))(torch.tensor(0.0)), torch.tensor(1.0))
