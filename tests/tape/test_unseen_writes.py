"""A write between the passes that bumps no version counter gives plain autograd's gradient, or is refused."""

import pytest
import torch
import torch.nn.functional as F
from measure import held_bytes, op_count
from support import MIB, assert_equal, no_remat, rotated
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

import ftcheck as ft

REFUSED = r"has changed since the forward pass.*Move that write"


def fused_step(tensor):
    tensor.grad = torch.ones_like(tensor)
    torch.optim.SGD([tensor], lr=0.5, fused=True).step()


def with_hooks(fn):
    def run(x):
        with saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
            return ft.remat(fn)(x)

    return run


WRITES = {
    "add": lambda tensor: tensor.data.add_(0.5),
    "negate": lambda tensor: tensor.data.neg_(),
    "reverse": lambda tensor: tensor.data.copy_(tensor.data.flip(0)),
    "last": lambda tensor: tensor.data[-1].add_(1),
    "fused": fused_step,
}
WRAPS = {
    "remat": ft.remat,
    "nested": lambda fn: ft.remat(ft.remat(fn), policy=ft.save_matmuls),
    "hooks": with_hooks,
    "jit": ft.jit,
    "jit(remat)": lambda fn: ft.jit(ft.remat(fn)),
    "remat(jit)": lambda fn: ft.remat(ft.jit(fn)),
    "vmap(jit)": lambda fn: lambda x: ft.vmap(ft.jit(fn))(x[None])[0],
    "unrolled": lambda fn: lambda x: ft.scan(lambda x, _: (fn(x), None), x, length=3)[0],
    "rolled": lambda fn: lambda x: ft.scan(ft.jit(lambda x, _: (fn(x), None)), x, length=3)[0],
}


def gradient(wrap, write, width, layer=lambda x, bias: (x + bias).tanh()):
    bias, x = nn.Parameter(torch.linspace(-1, 2, width)), torch.linspace(0, 1, width).requires_grad_()
    loss = wrap(lambda x: layer(x, bias))(x).square().sum()
    write(bias)
    return torch.autograd.grad(loss, x)


@rotated(wrap=WRAPS, write=WRITES, width=[127 * 64, 2**14 + 3])
def test_a_write_to_a_large_addend_is_refused(wrap, write, width, device, float64):
    gradient(WRAPS[wrap], id, width)
    with pytest.raises(ft.RematError, match=REFUSED):
        gradient(WRAPS[wrap], WRITES[write], width)


@pytest.mark.parametrize("write", [*WRITES.values(), lambda tensor: tensor.detach().add_(1)])
def test_a_region_copies_a_small_addend(write, device):
    assert_equal(gradient(ft.remat, write, 8), gradient(no_remat, write, 8))


@pytest.mark.parametrize("wrap", ["remat", "jit(remat)"])
def test_the_bias_of_a_layer_norm_counts_although_autograd_saves_it(wrap, device):
    with pytest.raises(ft.RematError, match=REFUSED):
        gradient(WRAPS[wrap], WRITES["add"], 8, lambda x, bias: F.layer_norm(x, (8,), None, bias).sin())


def test_swapping_the_data_of_a_bias():
    swap = lambda bias: setattr(bias, "data", bias.data + 1)
    assert_equal(gradient(ft.remat, swap, 2**14), gradient(no_remat, swap, 2**14))
    with pytest.raises(ft.RematError, match=REFUSED):
        gradient(WRAPS["jit(remat)"], swap, 8)


def test_only_the_rows_that_a_lookup_has_read_count(device):
    table, x = torch.randn(4096, 8), torch.randn(8, requires_grad=True)
    fn = lambda: (F.embedding(torch.tensor([3, 5]), table) + x).sin().sum()
    want, loss = torch.autograd.grad(fn(), x), ft.remat(fn)()
    table.data[4] += 1
    assert_equal(torch.autograd.grad(loss, x, retain_graph=True), want)
    table.data[5] += 1
    with pytest.raises(ft.RematError, match=REFUSED):
        loss.backward()


def test_a_kept_result_that_has_left_its_region(device):
    x, w = torch.randn(2, 64, 64, requires_grad=True)
    hidden, loss = ft.remat(lambda: (h := x @ w, (h + 1).sin().sum()), policy=ft.save_matmuls)()
    hidden.data.zero_()
    with pytest.raises(ft.RematError, match=REFUSED):
        loss.backward()


def test_mixed_mode_notices_a_small_change_to_a_large_tensor(device):
    p, shift = torch.ones(2**17, requires_grad=True), torch.ones(2**17)
    gradient = ft.grad(lambda p: (p + shift).sin().sum(), mode="mixed")(p)
    shift.data[0] += 1
    with pytest.raises(ft.RematError, match=REFUSED):
        gradient.square().sum().backward()


@pytest.mark.parametrize("wrap", ["remat", "nested", "jit(remat)"])
def test_what_autograd_saves_and_what_only_a_region_holds_cost_nothing(wrap):
    x, w = torch.randn(2, 512, 512).unbind()
    fn = WRAPS[wrap](lambda x: ((x.sin() @ w.T + 1).sin() @ w + x).sin())
    step = lambda: torch.autograd.grad(fn(x.requires_grad_()), x, x)
    step()
    assert op_count(step, "sum") == op_count(step, "equal") == 0


def test_a_checksum_is_taken_once_for_each_pass_and_is_small():
    x, shift = torch.randn(MIB // 4, requires_grad=True), torch.randn(MIB // 4)
    fn = ft.remat(lambda: (((x.sin() + shift).sin() + shift).sin() + shift).sin()[0].clone())
    assert op_count(lambda: fn().backward(), "sum") == 2
    assert held_bytes(fn) < 8 * 1024
