"""State that moves between the two passes, and randomness."""

import random

import pytest
import torch
import torch.nn.functional as F
from measure import held_bytes
from support import MIB, assert_equal, assert_exact, big_leaf, curve, leaf, with_gradient
from torch import nn
from torch.autograd import grad
from torch.func import functional_call
from torch.utils._python_dispatch import TorchDispatchMode

import ftcheck as ft


def swapped_weights(remat):
    model = nn.Sequential(remat(nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 2))))
    params = {name: (3 * p.detach()).requires_grad_() for name, p in model.named_parameters()}
    return grad(functional_call(model, params, leaf()).sum(), list(params.values()))


def a_rebound_parameter(remat):
    shift, x = nn.Parameter(torch.randn(5)), leaf()
    y = remat(lambda x: (x + shift).sin())(x)
    shift.data = torch.zeros(5)
    return grad(y.sum(), x)


def a_loop_variable(remat):
    def fn(x):
        for k in range(1, 4):
            x = remat(lambda x: curve(x * k))(x)
        return x

    return with_gradient(fn)


def batch_statistics_over_two_calls(remat):
    model = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.ReLU(inplace=True), nn.Linear(5, 5))
    return with_gradient(lambda x: remat(model)(remat(model)(x)), 6, 5), list(model.buffers())


def spectral_norm_over_two_calls(remat):
    model = nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5))
    return grad(remat(model)(remat(model)(leaf()).sin()).sin().sum(), list(model.parameters()))


def a_growing_cache(remat):
    cache = []

    def attend(x):
        cache.append(x.sin())
        return (torch.stack(cache) * x).softmax(0).square().sum(0)

    return with_gradient(lambda x: remat(attend)(remat(attend)(remat(attend)(x))))


def a_preallocated_cache(remat):
    cache = torch.zeros(40, 5)

    def attend(x, position):
        cache[position] = x.detach()
        return (x + cache.sum(0)).sin()

    def fn(x):
        for position in range(3):
            x = remat(attend)(x, position)
        return x

    return with_gradient(fn), cache


def autocast_ends(remat):
    model, x = nn.Sequential(nn.Linear(5, 5), nn.GELU(), nn.LayerNorm(5)), leaf(3, 5)
    with torch.autocast(x.device.type):
        y = remat(model)(remat(model)(x))
    return grad(y.float().sin().sum(), [x, *model.parameters()])


def autocast_begins(remat):
    x = leaf(5, 5)
    y = remat(lambda x: (x @ x).sin())(x)
    with torch.autocast(x.device.type):
        return grad(y.sum(), x)


def the_default_dtype_changes(remat):
    x = leaf()
    y = remat(lambda x: (x * torch.linspace(0, 1, 5) * (torch.arange(5) / 3)).sin())(x)
    torch.set_default_dtype(torch.float64)
    try:
        return grad(y.sum(), x), torch.get_default_dtype()
    finally:
        torch.set_default_dtype(torch.float32)


def a_backend_flag_changes(remat):
    x, conv = leaf(2, 4, 5, 5, 5), nn.Conv3d(4, 4, 3)
    torch._C._set_mkldnn_enabled(False)
    try:
        y = remat(lambda x: conv(x.contiguous(memory_format=torch.channels_last_3d)).sin())(x)
    finally:
        torch._C._set_mkldnn_enabled(True)
    return grad(y[:, 0].sum(), conv.bias), torch.backends.mkldnn.enabled


def the_matmul_precision_changes(remat):
    x, before = leaf(64, 64), torch.backends.mkldnn.matmul.fp32_precision
    x = x.float()
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    try:
        y = remat(lambda x: (x @ x).sin())(x)
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = before
    return grad(y.sum(), x)


def a_kernel_asks_to_write_its_operand_in_a_parallel_loop(remat):
    def slope(x):
        given = x.detach().log_softmax(-1), torch.ones(1, 1, dtype=torch.long), [3], [1]
        loss, alpha = torch.ops.aten._ctc_loss(*given)
        return x * torch.ops.aten._ctc_loss_backward(torch.ones(1), *given, loss.clone(), alpha.clone(), 0)

    return with_gradient(remat(slope), 3, 1, 2)


def an_lstm_needs_grad_mode(remat):
    model = nn.LSTM(5, 4)
    return with_gradient(remat(lambda x: model(x)[0].sin()), 3, 2, 5)


class DoubleSums(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        return result * 2 if op is torch.ops.aten.add.Tensor else result


def a_mode_around_the_forward(remat):
    x = leaf()
    with DoubleSums():
        y = remat(lambda x: (x + 1).sin())(x)
    return grad(y.sum(), x)


def a_mode_around_the_backward(remat):
    x = leaf()
    y = remat(lambda x: (x + 1).sin())(x).sum()
    with DoubleSums():
        return grad(y, x)


def backward_in_inference_mode(remat):
    x = leaf()
    y = remat(curve)(x).sum()
    with torch.inference_mode():
        return grad(y, x)


def an_inference_tensor_is_overwritten(remat):
    with torch.inference_mode():
        shift = torch.ones(5)
    x = leaf()
    y = remat(lambda x: (x + shift).sin())(x)
    with torch.inference_mode():
        shift.mul_(2)
    return grad(y.sum(), x)


def lazy_conjugates(remat):
    fn = remat(lambda x: (torch.linalg.pinv(x).conj() * x.sin().mH * x.cos().conj().imag).sin())
    return with_gradient(fn, 3, 3, dtype=torch.complex64)


def every_kind_of_generator(remat):
    own, python = torch.Generator(torch.get_default_device()).manual_seed(1), random.Random(2)

    def fn(x):
        noise = torch.poisson(torch.full((5,), 4.0), own) + torch.randn(5, generator=own) + torch.randperm(5)
        fused, _ = torch.native_dropout(x, 0.5, True)
        return (F.dropout(x) + fused * noise * torch.rand_like(x) * python.random()).sin()

    return with_gradient(remat(fn)), own.get_state()


def the_seed_is_set_inside(remat):
    def fn(x):
        x = F.dropout(x)
        torch.manual_seed(7)
        return (x + F.dropout(x)).sin()

    return with_gradient(remat(fn))


def rrelu_saves_its_noise_before_drawing_it(remat):
    return [
        with_gradient(remat(lambda x, i=i: F.rrelu(-x.exp(), training=True, inplace=i).sin()))
        for i in (False, True)
    ]


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize(
    "program",
    [
        swapped_weights,
        a_rebound_parameter,
        a_loop_variable,
        batch_statistics_over_two_calls,
        spectral_norm_over_two_calls,
        a_growing_cache,
        a_preallocated_cache,
        autocast_ends,
        autocast_begins,
        the_default_dtype_changes,
        a_backend_flag_changes,
        the_matmul_precision_changes,
        a_kernel_asks_to_write_its_operand_in_a_parallel_loop,
        an_lstm_needs_grad_mode,
        a_mode_around_the_forward,
        a_mode_around_the_backward,
        backward_in_inference_mode,
        an_inference_tensor_is_overwritten,
        lazy_conjugates,
        every_kind_of_generator,
        the_seed_is_set_inside,
        rrelu_saves_its_noise_before_drawing_it,
    ],
)
def test_exact(program, verify, device):
    assert_exact(program, lambda fn: ft.remat(fn, verify=verify))


@pytest.mark.parametrize("randomness", ["same", "different"])
@pytest.mark.parametrize("order", ["vmap_outside", "vmap_inside"])
def test_randomness_under_vmap(randomness, order, device):
    noisy = lambda x: (F.dropout(x) + torch.randn(5)).sin().sum()

    def program(remat):
        if order == "vmap_outside":
            return ft.vmap(ft.grad(remat(noisy)), randomness=randomness)(torch.ones(3, 5))
        return with_gradient(remat(ft.vmap(noisy, randomness=randomness)), 3, 5)

    assert_exact(program)


def test_replayed_dropout_is_allowed_under_the_vmap_of_a_jacobian(device):
    assert_exact(lambda remat: ft.jacrev(remat(lambda x: F.dropout(x).sin()))(torch.ones(5)))


def test_random_numbers_are_drawn_again_rather_than_kept(device):
    x = big_leaf()
    assert (
        held_bytes(lambda: ft.remat(lambda x: (F.dropout(x) * torch.rand_like(x)).sum())(x), device) < 0.1 * MIB
    )


def test_verify_ignores_the_gaps_in_a_workspace():
    x, model = leaf(3, 2, 5, dtype=torch.float32), nn.LSTM(5, 4, dtype=torch.float32)
    y = ft.remat(lambda x: model(x)[0].sin(), verify=True)(x)
    for filler in range(8):
        [torch.full((size,), filler, dtype=torch.uint8) for size in range(4096, 2**16, 4096)]
        assert_equal(grad(y.sum(), x, retain_graph=True), grad(model(x)[0].sin().sum(), x))
