"""The shorter way to softmax's forward derivative gives what the long one does."""

import pytest
import torch
import torch.nn.functional as F
from measure import op_count, peak_bytes
from support import assert_equal, no_remat

import ftcheck as ft

HIDDEN = torch.tensor([False, True, False, False])


@pytest.fixture(autouse=True)
def every_softmax_is_large(monkeypatch, float64):
    monkeypatch.setattr("ftcheck._rules.softmax._LARGE", 0)


def slope_by_autograd(x):
    return torch.autograd.grad(x.softmax(0).sin().sum(), x, create_graph=True)[0]


FORMS = {
    "method": lambda x: x.softmax(0),
    "function": lambda x: torch.softmax(input=x, dim=-1),
    "functional": lambda x: F.softmax(x, dim=1),
    "masked": lambda x: x.masked_fill(HIDDEN.to(x.device), -torch.inf).softmax(-1),
    "transposed": lambda x: x.T.softmax(-1).T,
    "with_dtype": lambda x: x.softmax(0, torch.float64),
    "of_a_constant": lambda x: x * torch.arange(4.0).softmax(0),
    "of_a_scalar": lambda x: x * x.sum().softmax(0),
    "attention": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True),
    "differentiated_inside": slope_by_autograd,
    "scaled": lambda x: 3 * x * 0.5 / 7 + torch.div(torch.mul(x, 2), 0.3),
    "rounded": lambda x: x * torch.div(x, 0.37, rounding_mode="floor"),
    "integers": lambda x: x * (torch.arange(4) * 2 / 3),
}


def loss_of(form, remat=ft.remat):
    return remat(lambda x: (form(x.sin()) * x.cos()).square().sum())


def difference(fn, x, v, step=1e-5):
    return (fn(x + step * v) - fn(x - step * v)) / (2 * step)


@pytest.mark.parametrize("remat", [no_remat, ft.remat])
@pytest.mark.parametrize("name", FORMS)
def test_hvp_agrees_with_finite_differences(name, remat):
    x, v = torch.randn(2, 3, 4)
    want = difference(ft.grad(loss_of(FORMS[name], no_remat)), x, v)
    assert_equal(ft.hvp(loss_of(FORMS[name], remat), x, v), want, 1e-6)


@pytest.mark.parametrize("argument", ["point", "direction"])
@pytest.mark.parametrize("outer", ["grad", "jvp", "autograd"])
def test_an_hvp_can_be_differentiated(outer, argument):
    x, v, direction = torch.randn(3, 3, 4)
    loss = loss_of(lambda x: (x * 2).softmax(0))
    size = lambda at: ft.hvp(loss, *((at, v) if argument == "point" else (x, at))).square().sum()
    at = x.clone()
    if outer == "jvp":
        got = ft.jvp(size, (at,), (direction,))[1]
    elif outer == "grad":
        got = (ft.grad(size)(at) * direction).sum()
    else:
        got = (torch.autograd.grad(size(at.requires_grad_()), at)[0] * direction).sum()
    assert_equal(got, difference(size, x, direction), 1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_values_and_dtypes_are_unchanged(dtype):
    x, v = torch.randn(2, 3, 4, dtype=dtype)
    fn = lambda x: (x * 0.3 / 7).softmax(0)[0].sum()
    got = ft.jvp(ft.value_and_grad(fn), (x,), (v,))
    assert_equal(got[0][0], fn(x))
    assert {each.dtype for pair in got for each in pair} == {dtype}


@pytest.mark.parametrize("order", [2, 3])
def test_shapes_can_be_found_on_the_meta_device(order):
    x = torch.empty(3, 4, device="meta")
    loss = lambda x: F.layer_norm(x, (4,)).softmax(0).sin().sum()
    fn = loss if order == 2 else lambda x: ft.grad(loss)(x).sum()
    assert ft.hvp(fn, x, x).shape == x.shape


def test_a_compiled_function_stays_in_one_graph():
    x, v = torch.randn(2, 3, 4)
    loss = lambda x: (x * 2).softmax(0).sin().sum()
    assert_equal(ft.hvp(torch.compile(loss, backend="eager", fullgraph=True), x, v), ft.hvp(loss, x, v), 1e-12)


def test_a_compiled_function_stops_at_no_grad_too():
    def loss(x):
        with torch.no_grad():
            target = x.cos()
        return (x - target).square().sum()

    x, v = torch.randn(2, 3)
    assert_equal(ft.hvp(torch.compile(loss, backend="eager", fullgraph=True), x, v), 2 * v)


def test_a_policy_sees_the_same_op_in_forward_mode():
    x, v = torch.randn(2, 3)
    seen = set()
    loss = ft.remat(lambda x: (x * 2).sin().sum(), policy=lambda call: bool(seen.add(call.op)))
    ft.hvp(loss, x, v)
    assert torch.ops.aten.mul.Tensor in seen and torch.ops.aten.mul.Scalar not in seen


def test_the_tangent_of_softmax_takes_no_second_exponential():
    x, v = torch.randn(2, 3, 4)
    loss = lambda x: x.softmax(0).sin().sum()
    theirs = lambda: torch.func.jvp(torch.func.grad(loss), (x,), (v,))
    assert op_count(lambda: ft.hvp(loss, x, v), "exp") == 0 < op_count(theirs, "exp")


def test_softmax_is_recomputed_where_there_is_no_tripwire(no_tripwire, device):
    x, v = torch.randn(2, 256, 256)

    def peak(depth):
        def loss(x):
            for _ in range(depth):
                x = ft.remat(lambda x: (x * x.T).softmax(0).sum(0, keepdim=True).sin())(x)
            return x.sum()

        return peak_bytes(lambda: ft.hvp(loss, x[:1], v[:1]), device)

    assert peak(8) < 1.1 * peak(2)
