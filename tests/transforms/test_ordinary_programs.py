"""Ordinary programs on which torch's own transforms raise or warn."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from measure import op_count
from support import assert_equal, assert_is_gradient, no_remat, rotated
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import ftcheck as ft

WRAPS = {"plain": no_remat, "jit": partial(ft.jit, strict=True), "remat": ft.remat}


def by_autograd(f, x):
    return torch.autograd.grad(f(x := x.clone().requires_grad_()), x)[0]


def assert_every_derivative(f, x, plain=None):
    """`plain` is what plain autograd is given in place of `f`."""
    gradient, v = partial(by_autograd, plain or f), torch.randn_like(x)
    assert_equal(ft.grad(f)(x), gradient(x), 1e-9)
    assert_equal(ft.jvp(f, (x,), (v,))[1], (gradient(x) * v).sum(), 1e-9)
    assert_equal(ft.vmap(ft.grad(f))(torch.stack([x, v])), torch.stack([gradient(x), gradient(v)]), 1e-9)
    assert_is_gradient(product := ft.hvp(f, x, v), lambda x: (gradient(x) * v).sum(), x)
    assert_equal(ft.grad(lambda x: (ft.grad(f)(x) * v).sum())(x), product, 1e-9)
    assert_equal(ft.grad(lambda x: ft.jvp(f, (x,), (v,))[1])(x), product, 1e-9)


# Layers.


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("side", ["input", "output"])
def test_group_norm_with_channels_last(wrap, side, device, float64):
    norm, tokens = nn.GroupNorm(2, 4).requires_grad_(False), torch.randn(2, 9, 4)
    norm.weight.normal_(), norm.bias.normal_()
    image = lambda tokens: tokens.mT.reshape(2, 4, 3, 3)
    if side == "input":
        f = lambda tokens: norm(image(tokens)).sin().sum()
    else:
        f = lambda tokens: (norm(image(tokens).contiguous()).flatten(2).mT.contiguous() * tokens).sin().sum()
    assert_every_derivative(WRAPS[wrap](f), tokens, f)


NORMS = {
    "layer": lambda: nn.LayerNorm(4),
    "rms": lambda: nn.RMSNorm(4),
    "group": lambda: nn.GroupNorm(2, 4),
    "batch": lambda: nn.BatchNorm1d(4, track_running_stats=False),
    "instance": lambda: nn.InstanceNorm1d(4, affine=True),
}


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("norm", NORMS)
def test_a_jacobian_through_a_norm_under_autocast(norm, wrap):
    net, x = nn.Sequential(nn.Linear(4, 4), NORMS[norm](), nn.Linear(4, 2)), torch.randn(2, 4, 4) * 3
    want = torch.autograd.functional.jacobian(net, x)
    got = ft.jacrev(WRAPS[wrap](torch.autocast("cpu")(net.forward)))(x)
    torch.testing.assert_close(got, want, rtol=0, atol=0.1 * want.abs().max().item())


@rotated(kind=["LSTM", "GRU", "RNN"], batch_first=[False, True], is_sorted=[False, True])
def test_packed_sequences(kind, batch_first, is_sorted, float64):
    layer = getattr(nn, kind)(3, 2, num_layers=2, bidirectional=True)
    lengths = torch.tensor([4, 3, 1] if is_sorted else [1, 4, 3])

    def f(x):
        outputs, last = layer(pack_padded_sequence(x, lengths, batch_first, enforce_sorted=is_sorted))
        padded, found = pad_packed_sequence(outputs, batch_first, padding_value=0.5, total_length=5)
        return padded.sin().sum() + (last[0] * found[:, None]).sum()

    assert_every_derivative(f, torch.randn((3, 4, 3) if batch_first else (4, 3, 3)))


def test_mapped_lengths_are_refused():
    with pytest.raises(ft.RematError, match="padded batch with a mask"):
        ft.vmap(lambda x, n: pack_padded_sequence(x, n).data)(torch.ones(2, 3, 1), torch.tensor([[3], [2]]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("nest", [lambda f, x: ft.hvp(f, x, x), lambda f, x: ft.jvp(f, (x,), (x,))])
def test_flex_attention_is_refused_by_name(nest):
    with pytest.raises(ft.RematError, match=r"flex_attention at .*test_ordinary.*scaled_dot_product_attention"):
        nest(lambda x: flex_attention(x, x, x).sum(), torch.randn(1, 1, 4, 16))


MASKS = {
    "none": lambda x: {},
    "causal": lambda x: {"is_causal": True, "scale": 0.3},
    "shared": lambda x: {"attn_mask": torch.ones(5, 5, dtype=torch.bool).tril()},
    "mapped": lambda x: {"attn_mask": (x[:, :1, None, :, 0] > -1) | (torch.arange(5) == 0)},
    "bias": lambda x: {"attn_mask": x[:1, :, :, :5].detach()},
}


@rotated(mask=MASKS, wrap=WRAPS, shared_keys=[False, True])
def test_mapped_attention_is_one_kernel_with_no_warning(mask, wrap, shared_keys, float64):
    xs, keys = torch.randn(2, 3, 2, 4, 5, 8), torch.randn(2, 2, 5, 8)

    def f(x):
        key = keys if shared_keys else x[:, :2].cos()
        return F.scaled_dot_product_attention(x, key, key.sin(), enable_gqa=True, **MASKS[mask](x)).sin().sum()

    want = torch.stack([by_autograd(f, x) for x in xs.flatten(0, 1)]).view_as(xs)
    per_example = ft.vmap(ft.vmap(ft.grad(WRAPS[wrap](f))), 1, 1)
    assert_equal(per_example(xs), want, 1e-9)
    assert_equal(by_autograd(lambda xs: ft.vmap(WRAPS[wrap](f))(xs).sum(), xs[0]), want[0], 1e-9)
    assert op_count(lambda: per_example(xs), "_scaled_dot_product_flash_attention_for_cpu_backward") == 1


@pytest.mark.parametrize("wrap", WRAPS)
def test_a_grouped_matmul_has_every_derivative(wrap, float64):
    ends, experts = torch.tensor([2, 2, 6], dtype=torch.int32), torch.tensor([0, 0, 2, 2, 2, 2])
    weights = lambda x: torch.stack([x[:4], x[1:5].sin(), x[2:].cos()])
    f = WRAPS[wrap](lambda x: F.grouped_mm(x, weights(x), offs=ends).sin().sum())
    plain = lambda x: (x[:, None] @ weights(x)[experts]).sin().sum()
    x = torch.randn(6, 4)
    assert_equal(ft.vmap(ft.grad(f))(x[None])[0], by_autograd(plain, x), 1e-9)
    assert_equal(ft.hessian(f)(x), ft.hessian(plain)(x), 1e-9)
    third = lambda f: ft.grad(lambda x: ft.grad(lambda x: ft.grad(f)(x).sin().sum())(x).sin().sum())(x)
    assert_equal(third(f), third(plain), 1e-9)


# A mapped function that fills what it has made.


def slices(x):
    out = torch.zeros(2, 3)
    out[0], out[1, :2] = x, x[1:].sin()
    return out


def through_a_view(x):
    out = torch.eye(3).double()
    row = out[1]
    row.add_(x)
    return out @ x


def two_of_them(x):
    total, counts = torch.tensor(0.5), torch.zeros(4)
    total += x.square().sum()
    return counts.index_add_(0, torch.tensor([3, 0, 3]), x * total)


def a_copy_of_a_weight(x, weight=torch.arange(3.0)):  # noqa: B008
    return weight.to(x.dtype).clone().mul_(x)


@rotated(fn=[slices, through_a_view, two_of_them, a_copy_of_a_weight], wrap=WRAPS)
def test_a_mapped_function_may_fill_what_it_has_made(fn, wrap, float64):
    xs, f = torch.randn(2, 4, 3), lambda x: fn(x).sin().sum()
    looped = lambda f: torch.stack([torch.stack([f(x) for x in row]) for row in xs])
    assert_equal(WRAPS[wrap](ft.vmap(ft.vmap(fn)))(xs), looped(fn), 1e-12)
    assert_equal(ft.vmap(ft.vmap(WRAPS[wrap](fn)), chunk_size=1)(xs), looped(fn), 1e-12)
    want = looped(partial(by_autograd, f))
    assert_equal(ft.vmap(ft.grad(WRAPS[wrap](f)))(xs[0]), want[0], 1e-12)
    assert_equal(ft.grad(lambda xs: ft.vmap(WRAPS[wrap](f))(xs).sum())(xs[0]), want[0], 1e-12)


def test_each_example_may_fill_a_tensor_with_its_own_noise():
    noise = ft.vmap(lambda x: torch.empty(3).normal_(), randomness="different")(torch.ones(4))
    assert len(noise.unique()) == 12


def test_a_tensor_from_outside_is_not_filled():
    shared = torch.zeros(3)
    with pytest.raises(ft.RematError, match="all examples share"):
        ft.vmap(shared.add_)(torch.ones(2, 3))
    assert not shared.any()


def test_a_counter_does_not_advance_twice_for_a_fill():
    state = {"calls": 0}

    def fn(x):
        state["calls"] += 1
        return slices(x) * state["calls"]

    with pytest.raises(ft.RematError, match=r"fills a tensor that has no batch.*changes"):
        ft.vmap(fn)(torch.ones(2, 3))


# An empty batch.


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_an_empty_batch_gives_no_examples_and_a_zero_sum(wrap, chunk_size):
    w, batch = torch.randn(3, 2), (torch.zeros(0, 3), torch.zeros(0, dtype=torch.long))
    loss = lambda w, x, label: F.cross_entropy((x.reshape(-1) @ w)[None], label[None])
    unit = lambda w, x, label: (gradient := ft.grad(loss)(w, x, label)) / gradient.norm()  # NaN at zero
    mapped = lambda **options: WRAPS[wrap](ft.vmap(unit, (None, 0, 0), chunk_size=chunk_size, **options))
    assert mapped()(w, *batch).shape == (0, 3, 2)
    assert_equal(mapped(reduce="sum")(w, *batch), 0 * w)
    assert_equal(ft.grad(lambda w: mapped(reduce="sum")(w, *batch).sum())(w), 0 * w)
    assert_equal(ft.jvp(lambda w: mapped(reduce="sum")(w, *batch), (w,), (w,))[1], 0 * w)


def test_an_empty_batch_gives_each_weight_a_gradient_of_zeros():
    layer = nn.Sequential(nn.Conv1d(1, 1, 1), nn.Flatten(0))
    attend = lambda x: F.scaled_dot_product_attention(*[x.view(1, 1, -1, 1)] * 3)
    ft.vmap(lambda x: attend(layer(x)).sum())(torch.ones(0, 1, 3)).sum().backward()
    assert [weight.grad.abs().sum() for weight in layer.parameters()] == [0, 0]


# Arguments as users write them.


def test_numpy_integers_and_jaxs_spellings():
    x, y, two = torch.randn(3), torch.randn(3), np.int64(2)
    for transform in (ft.vmap, ft.jacrev, ft.jacfwd):
        assert_equal(transform(torch.sin, chunk_size=two)(x), transform(torch.sin)(x))
    assert_equal(ft.hessian(torch.prod, chunk_size=two)(x), ft.hessian(torch.prod)(x))
    for transform in (ft.grad, ft.value_and_grad, ft.jacrev, ft.jacfwd, ft.hessian):
        assert_equal(transform(torch.dot, [0, np.int32(1)])(x, y), transform(torch.dot, (0, 1))(x, y))
    step = lambda h, _: (h + 1, h)
    for wrap in (no_remat, ft.jit):
        got = ft.scan(wrap(step), x, None, two, True, checkpoints=two)
        assert_equal(got, ft.scan(step, x, length=2, reverse=True))
