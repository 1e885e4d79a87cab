"""Attention by chunks of queries."""

import pytest
import torch
import torch.nn.functional as F
from lines import NESTS, disagreements, scalar_line, smooth_line
from measure import matmul_flops, op_count, peak_bytes
from support import MIB, assert_equal, assert_exact, no_remat, rotated
from torch.nn.attention import SDPBackend, sdpa_kernel

import ftcheck as ft

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")


@pytest.fixture
def small_chunks(monkeypatch):
    for name, value in (("CHUNK_ON_A_CPU", 1), ("CHUNK_ELSEWHERE", 1), ("_FEWEST_QUERIES", 2), ("_SHORT", 0)):
        monkeypatch.setattr(f"ftcheck._rules.forms.attention.{name}", value)


def attend(mask=None, heads=2, keys=7, **options):
    other = lambda x: x[:, :heads].repeat(1, 1, 2, 1)[:, :, :keys]
    return lambda x: F.scaled_dot_product_attention(x, other(x.sin()), other(x.cos()), mask, **options)


CASES = {
    "plain": lambda: attend(),
    "causal": lambda: attend(is_causal=True),
    "causal, few keys": lambda: attend(keys=3, is_causal=True),
    "causal, many keys": lambda: attend(keys=11, is_causal=True, scale=0.3),
    "mask": lambda: attend(torch.rand(7, 7) * torch.arange(7)[:, None] > 0.5),
    "padding": lambda: attend(torch.arange(7).view(1, 1, 1, 7) < 5),
    "learned bias": lambda: lambda x: attend(x[..., :1] * x[..., 1:2].mT)(x),
    "grouped heads": lambda: attend(heads=1, enable_gqa=True),
}


@pytest.mark.parametrize("name", CASES)
def test_every_nest_matches_finite_differences(name, small_chunks, device, float64):
    fn, x = CASES[name](), torch.randn(1, 2, 7, 3)
    assert_equal(ft.jvp(fn, (x,), (x,))[0], fn(x), 1e-12)
    assert disagreements(*smooth_line(fn, [x]), NESTS) == {}


@pytest.mark.filterwarnings("ignore:jit.*mixed. must see each of its ops")
@rotated(wrap=[ft.jit, ft.remat], nest=["jvp grad", "grad grad", "backward grad", "grad mixed"])
def test_inside_remat_and_jit(wrap, nest, small_chunks, device, float64):
    fn, x = attend(is_causal=True), torch.randn(1, 2, 7, 3)
    assert disagreements(scalar_line(wrap(fn), [x]), smooth_line(fn, [x])[1], [nest]) == {}


@rotated(wrap=[ft.remat, no_remat], outside=[no_remat, ft.jit])
@pytest.mark.slow
def test_dropout_is_the_same_in_every_derivative(wrap, outside, small_chunks, float64):
    x, v = torch.randn(2, 1, 2, 7, 3)
    loss = lambda x: wrap(attend(is_causal=True, dropout_p=0.4))(x).sin().sum()
    seeded = lambda fn, *args: (torch.manual_seed(0), outside(fn)(*args))[1]
    want = (seeded(ft.grad(loss), x + 1e-6 * v) - seeded(ft.grad(loss), x - 1e-6 * v)) / 2e-6
    assert_equal(seeded(lambda x, v: ft.hvp(loss, x, v), x, v), want, 1e-6)
    assert_equal(seeded(ft.grad(lambda x, v: (ft.grad(loss)(x) * v).sum()), x, v), want, 1e-6)


@pytest.mark.parametrize("p", [0.1, 0.5, 1.0])
def test_dropout_drops_its_share_of_weights_independently(p, monkeypatch):
    monkeypatch.setattr("ftcheck._rules.forms.attention.CHUNK_ON_A_CPU", 2**15)
    zeros, eye = torch.zeros(1, 1, 512, 512), torch.eye(512)[None, None]
    fn = lambda q: F.scaled_dot_product_attention(q, zeros, eye, dropout_p=p)
    weights = ft.jvp(fn, (zeros,), (zeros,))[0][0, 0] * 512 * (1 - p)
    assert weights.round().mean() == pytest.approx(1 - p, abs=0.005)
    for each in (weights, weights.T) if p < 1 else ():
        assert (torch.corrcoef(each) - torch.eye(512)).std() == pytest.approx(512**-0.5, rel=0.1)


def test_jit_alone_leaves_the_dropout_of_long_attention_as_it_is(small_chunks):
    fn, x = attend(dropout_p=0.3), torch.randn(1, 2, 7, 3, requires_grad=True)
    assert_exact(lambda wrap: torch.autograd.grad(wrap(fn)(x).sum(), x), ft.jit, 1e-6)


def hvp(tokens, **options):
    x = torch.randn(1, 4, tokens, 16)
    return lambda: ft.hvp(lambda x: F.scaled_dot_product_attention(x, x, x, **options).sin().sum(), x, x)


@pytest.mark.parametrize("options", [{}, {"dropout_p": 0.1, "is_causal": True}], ids=str)
def test_memory_is_linear(options):
    short, long = (peak_bytes(hvp(tokens, **options)) for tokens in (1024, 2048))
    assert long < 80 * MIB and long < 2 * short


def test_causal_attention_skips_the_hidden_half(small_chunks):
    assert matmul_flops(hvp(32, is_causal=True)) < 0.6 * matmul_flops(hvp(32))


def test_a_query_that_the_heads_share_goes_by_chunks_too():
    query, keys = torch.randn(1, 1, 1024, 16), torch.randn(1, 16, 1024, 16)
    loss = lambda keys: F.scaled_dot_product_attention(query, keys, keys).sin().sum()
    assert peak_bytes(lambda: ft.hvp(loss, keys, keys)) < 80 * MIB


def test_examples_that_share_a_query_have_dropout_masks_of_their_own(small_chunks):
    query, keys, values = torch.zeros(1, 4, 8, 8), torch.zeros(2, 2, 8, 8), torch.eye(8).expand(2, 2, 8, 8)
    fn = lambda query: F.scaled_dot_product_attention(query, keys, values, dropout_p=0.5, enable_gqa=True)
    assert not torch.equal(*ft.vjp(fn, query)[0])


def test_half_precision_gradients_add_up_over_many_chunks(small_chunks):
    query, key = (torch.zeros(1, 1, length, 2, dtype=torch.bfloat16) for length in (1024, 1))
    total = lambda value: F.scaled_dot_product_attention(query, key, value).sum()
    gradient, _ = ft.jvp(ft.grad(total), (key,), (key,))
    assert gradient.flatten().tolist() == [1024, 1024]


@pytest.mark.parametrize("order", [1, -1])
def test_jitted_dropout_does_not_depend_on_earlier_calls(order, small_chunks):
    loss, x = lambda x: attend(dropout_p=0.3)(x).sin().sum(), torch.randn(1, 2, 7, 3)
    backward = lambda fn: torch.autograd.grad(fn(leaf := x.clone().requires_grad_()), leaf)[0]
    calls = [backward, lambda fn: ft.grad(fn)(x)][::order]
    assert_exact(lambda wrap: [call(fn) for fn in [wrap(loss)] for call in calls], ft.jit, 1e-5)


def left_padded(low, dtype, keys=5):
    """Causal, with three positions of padding in the first sequence."""
    is_seen = torch.ones(5, keys).tril().bool() & (torch.arange(keys) >= torch.tensor([3, 0]).view(2, 1, 1, 1))
    return torch.zeros(2, 1, 5, keys, dtype=dtype).masked_fill(~is_seen, low)


PADDED_NESTS = {
    "grad": ft.grad,
    "vmap(grad)": lambda f: lambda x: ft.vmap(ft.grad(f))(x[None])[0],
    "grad(vmap)": lambda f: ft.grad(lambda x: ft.vmap(f)(x[None]).sum()),
    "jit(grad)": lambda f: ft.jit(ft.grad(f)),
    "grad(jit)": lambda f: ft.grad(ft.jit(f)),
    "grad(remat)": lambda f: ft.grad(ft.remat(f)),
    "jacfwd": ft.jacfwd,
}


@pytest.mark.parametrize("nest", PADDED_NESTS)
@pytest.mark.parametrize("low", [torch.finfo(torch.float32).min, -1e9, -1e6, -float("inf")])
@pytest.mark.parametrize("heads", [(2,), ()], ids=["flash", "math"])
def test_a_left_padded_row_has_the_gradient_of_attention_written_out(nest, low, heads):
    x, mask = torch.randn(3, 2, *heads, 5, 4), left_padded(low, torch.float32).view(2, *(1,) * len(heads), 5, 5)
    loss = lambda x: F.scaled_dot_product_attention(*x, mask).sin().sum()
    with sdpa_kernel(SDPBackend.MATH):
        want = torch.func.grad(loss)(x)
    assert_equal(PADDED_NESTS[nest](loss)(x), want, 0.1 if low == -1e6 else 1e-5)  # that rounds scores to 1/16


@pytest.mark.parametrize("is_causal", [False, True])
def test_a_padded_row_keeps_the_fused_kernel(is_causal):
    if is_causal and torch.__version__ >= "2.14":
        pytest.skip("this torch refuses a mask beside is_causal")
    x, padding = torch.randn(3, 2, 2, 5, 4), left_padded(-1e30, torch.float32)[..., -1:, :].expand(2, 2, 5, 5)
    whole = padding.masked_fill(torch.ones(5, 5).triu(1).bool(), -torch.inf) if is_causal else padding
    gradient = lambda: ft.grad(lambda x: F.scaled_dot_product_attention(*x, padding, 0, is_causal).sin().sum())(
        x
    )
    want = torch.func.grad(lambda x: ((x[0] @ x[1].mT / 2 + whole).softmax(-1) @ x[2]).sin().sum())(x)
    assert_equal(gradient(), want, 1e-5)
    assert op_count(gradient, "_scaled_dot_product_flash_attention_for_cpu_backward") == 1
