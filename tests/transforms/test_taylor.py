"""`jet` and `laplacian` give what nested jvps give, by their rules wherever they have one."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from measure import held_bytes, matmul_flops, no_garbage_collector, op_count, peak_bytes
from support import BACKENDS, assert_equal, assert_is_gradient, rotated
from torch import nn

import ftcheck as ft
from ftcheck._transforms.taylor import series, stacks

pytestmark = pytest.mark.usefixtures("float64")


def by_nested_jvps(fn, x, terms):
    along, found = lambda t: fn(sum((v * t**n / math.factorial(n) for n, v in enumerate(terms, 1)), x)), []
    for _ in terms:
        along = (lambda f: lambda t: ft.jvp(f, (t,), (torch.ones(()),))[1])(along)
        torch.manual_seed(0)
        found.append(along(torch.zeros(())))
    return found


@pytest.fixture
def slow_calls(monkeypatch):
    """An entry for each op or function that has taken nested jvps."""
    calls, derivatives = [], stacks._derivatives
    monkeypatch.setattr(stacks, "_derivatives", lambda *args: calls.append(0) or derivatives(*args))
    return calls


def assert_right(fn, x, order=3):
    terms = list(torch.randn(order, *x.shape, dtype=x.dtype))
    want = by_nested_jvps(fn, x, terms)
    torch.manual_seed(0)
    value, got = ft.jet(fn, (x,), (terms,))
    torch.manual_seed(0)
    assert_equal((value, got), (fn(x), want), 1e-9)
    if not x.is_complex():
        along = lambda v: by_nested_jvps(fn, x, [v, 0 * v])[1]
        want = ft.vmap(along, randomness="same")(torch.eye(x.numel()).view(-1, *x.shape)).sum(0)
        torch.manual_seed(0)
        assert_equal(ft.laplacian(fn)(x), want, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*series.HOLOMORPHIC, *series.REAL])
def test_each_pointwise_rule(name, slow_calls, device):
    fn = F.logsigmoid if name == "log_sigmoid" else getattr(torch, name, None) or getattr(F, name)
    is_positive = name.startswith("log") or "sqrt" in name
    assert_right(fn, torch.tensor([1.3, 1.7] if name == "acosh" else [0.3, 0.7 if is_positive else -0.7]), 4)
    if name in series.HOLOMORPHIC:
        assert_right(fn, torch.tensor([0.3 + 0.4j, -0.7 - 0.1j]))
    assert not slow_calls


def with_writes(x):
    out = torch.zeros(3, 4)
    row = out[0]
    row += x[1].sin()
    out[1:] = x[1:] ** 2
    out[2] *= x[0]
    row.exp_()
    return F.silu(out / (1 + x * x), inplace=True).div_(x.cosh())


def with_aliases(x):
    y = x * 1
    torch.as_tensor(y).mul_(2)
    torch.ops.aten.select.int(y, 0, 1).sin_()
    torch.conj_physical(y)[2] = 0
    return y * y


def in_aten_ops(x):
    aten = torch.ops.aten
    y = aten.mul_.Tensor(aten.sin_.default(x * 1), x)
    return aten.silu_.default(aten.add_.Tensor(y, aten.softmax.int(x, 1)))


def with_loops(x):
    x = ft.scan(ft.jit(lambda h, row: ((h * row).sin(), None)), x, x)[0]
    x = ft.while_loop(lambda carry: carry[0] < 2, lambda carry: (carry[0] + 1, carry[1].tanh()), (0, x))[1]
    return ft.cond(True, torch.cos, torch.sin, x)


MASK = torch.ones(3, 3, dtype=torch.bool).tril(-1)
BY_RULES = {
    "arithmetic": lambda x: (
        (2 / (x * x + 1) - x / x.exp() + 2**x * (1 - x) ** 3) * x.abs() ** 2.5 + (x + 9) ** -1.5
    ),
    "powers of zero": lambda x: (x - x.detach()) ** 2 + (x - x.detach()) ** 5,
    "products": lambda x: torch.einsum("ij,kj,k->ik", x, x.sin(), torch.ones(3)) @ F.linear(x, x, x[:, 0]),
    "convolution": lambda x: F.conv1d(x[None], x[None, :, :2].cos(), x[0, :1]),
    "kinks": lambda x: torch.where(x > 0, x.square(), x.relu().exp()).amax(0) * x.clamp(-0.5, 0.5).sort(0)[0],
    "far out": lambda x: F.softplus(30 * x) + F.elu(900 * x, 0.5) + F.gelu(x, approximate="tanh"),
    "softmax": lambda x: (
        x.softmax(-1) * F.log_softmax(x + torch.tensor([0, 0, 0, -math.inf]), 1).exp() + x.logsumexp(0)
    ),
    "norms": lambda x: (
        F.layer_norm(x, (4,), x[0]) * F.rms_norm(x, (4,))
        + F.group_norm(x, 2)
        + F.batch_norm(x, None, None, training=True)
    ),
    "statistics": lambda x: x.norm(dim=1) * x.std(1) + F.normalize(x).var() + x.prod(1),
    "attention": lambda x: F.scaled_dot_product_attention(x[None], x.sin()[None], x[None], MASK.to(x.device)),
    "a loss": lambda x: F.mse_loss(x, x.cos()),
    "slogdet": lambda x: (
        torch.linalg.slogdet(x[:, :3].sin())[1] + torch.slogdet(torch.complex(x[:, 1:], x[:, :3])).sign.real
    ),
    "dropout": lambda x: F.dropout(x.exp()).sin(),
    "writes": with_writes,
    "aliases": with_aliases,
    "aten ops": in_aten_ops,
    "keywords": lambda x: (
        torch.mul(torch.sin(input=x), other=x).pow(exponent=2).softmax(axis=0) + torch.randn_like(x)
    ),
    "elu at zero": lambda x: F.elu(x - x.detach(), 0.5) + F.elu_(x.masked_fill(x > 0, -math.inf)),
    "logdet": lambda x: (x @ x.T).fill_diagonal_(9).logdet(),
    "a branch": lambda x: x.exp() if x.sum() > 0 else x.cos(),
    "vmap": lambda x: ft.vmap(lambda row, k: ft.vmap(lambda a: (a * row * x[0]).sin() * k)(row), (0, 0))(
        x, torch.arange(3)
    ),
    "remat and jit": lambda x: ft.remat(ft.jit(lambda x: x.tanh() * x, strict=True))(x),
    "loops": with_loops,
}


@pytest.mark.parametrize("name", BY_RULES)
def test_by_its_rules(name, slow_calls, device):
    assert_right(BY_RULES[name], torch.randn(3, 4))
    assert not slow_calls


class Cube(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x**3)
    setup_context = staticmethod(lambda ctx, inputs, _: ctx.save_for_forward(*inputs))
    jvp = staticmethod(lambda ctx, tangent: 3 * ctx.saved_tensors[0] ** 2 * tangent)


def straight_through(x):
    rounded = ft.custom_jvp(torch.round)
    rounded.defjvp(lambda primals, tangents: (rounded(*primals), tangents[0]))
    return rounded(3 * x).sin()


def scripted(x):
    return torch.jit.CompilationUnit("def f(x):\n    return x.sin() * x\n").f(x).exp()


BY_JVPS = {
    "no rule": lambda x: torch.atan2(x, x.exp()).lgamma_() * torch.linalg.inv(x[:, :3])[0, 0],
    "grad": lambda x: ft.grad(lambda y: (y * x).sin().sum())(x.cos()),
    "jvp": lambda x: torch.func.jvp(torch.sin, (torch.ones(3, 4),), (x.exp(),))[1] * x,
    "laplacian": ft.laplacian(lambda x: x.sin().sum(0).exp()),
    "custom_jvp": straight_through,
    "a Function": Cube.apply,
    "TorchScript": scripted,
    "a draw before": lambda x: ft.grad(lambda y: (y**3).sum())(F.dropout(x.exp())),
    "a budget": ft.jit(lambda x: x.tanh() * x, budget="1MiB"),
    "a long scan": lambda x: ft.scan(ft.jit(lambda h, _: (h.sin(), None)), x, length=33)[0],
    "a mapped loop": ft.vmap(lambda x: ft.while_loop(lambda h: h.abs().sum() > 1, lambda h: h.sin() / 2, x)),
    "a solve": lambda x: ft.LinearSolver(tolerance=1e-13)(lambda v: (2 + x.sin()) * v, x),
}
SLOW = {"a long scan", "a mapped loop", "a solve", "a budget"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in BY_JVPS]
)
def test_by_nested_jvps(name, slow_calls):
    assert_right(BY_JVPS[name], torch.randn(3, 4), 2 if name in SLOW else 3)
    assert slow_calls


def test_a_function_that_writes_to_its_argument_and_then_gives_way_starts_afresh():
    fn, x = lambda x: ft.grad(lambda y: (y**4).sum())(x.mul_(2)), torch.ones(1)
    assert (ft.jet(fn, (x,), ([1, 0],))[1][1], ft.laplacian(fn)(x), x) == (192, 192, 1)


def test_a_tiny_wave_function_has_a_laplacian_in_float32_and_an_order_may_be_high():
    psi, x = lambda x: (-50 * x * x).exp(), torch.ones((), dtype=torch.float32)
    assert ft.laplacian(lambda x: psi(x).log())(x).item() == pytest.approx(-100, rel=1e-3)
    assert ft.laplacian(lambda x: psi(x) * x * x / psi(x))(x).item() == pytest.approx(2, abs=0.1)
    assert highest(torch.exp, torch.zeros(()), 25).item() == pytest.approx(1)


def network(params, x):
    for w in params[:-1]:
        x = F.linear(x, w).tanh()
    return x @ params[-1]


def highest(fn, x, order):
    return ft.jet(fn, (x,), ([1, *[0] * (order - 1)],))[1][-1]


DERIVATIVES = {"jet": partial(highest, order=4), "laplacian": lambda fn, x: ft.laplacian(fn)(x)}
WRAPS = {"plain": lambda fn: fn, "remat": ft.remat, "jit": ft.jit, "budget": partial(ft.jit, budget="1MiB")}


@rotated(derivative=DERIVATIVES, wrap=WRAPS, outside=[False, True])
def test_a_loss_on_it_trains(derivative, wrap, outside, slow_calls):
    rest, xs, wrap = [torch.randn(4, 4) / 2, torch.randn(4)], torch.randn(3, 2), WRAPS[wrap]
    loss = lambda w: ft.vmap(partial(DERIVATIVES[derivative], partial(network, [w, *rest])))(xs).square().mean()
    gradient, w = wrap(ft.grad(loss)) if outside else ft.grad(wrap(loss)), torch.randn(4, 2) / 2
    assert_is_gradient(gradient(w), loss, w)
    assert not slow_calls


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_a_module_gets_its_gradients_from_backward(derivative, backend):
    model, x = nn.Sequential(nn.Linear(1, 4), nn.GELU(), nn.Linear(4, 1, bias=False)), torch.randn(1)
    gradients = lambda y: torch.autograd.grad(y.square().sum(), list(model.parameters()))
    want = by_nested_jvps(model, x, [torch.ones(1), *torch.zeros(3 if derivative == "jet" else 1, 1)])[-1]
    got = ft.jit(partial(DERIVATIVES[derivative], model), backend=backend, strict=True)(x)
    assert_equal(gradients(got), gradients(want), 1e-9)


def test_a_linear_op_is_one_kernel_and_the_rest_grows_with_the_square():
    params, x = [torch.randn(8, 8), torch.randn(8, 8), torch.randn(8, 8)], torch.randn(5, 8)
    run = lambda order: lambda: highest(partial(network, params), x, order)
    assert op_count(run(16), "mm") == 2 * len(params)
    assert matmul_flops(run(16)) == 17 * matmul_flops(lambda: network(params, x))
    assert op_count(run(16), "mul") <= 4 * op_count(run(8), "mul")


def test_no_coefficient_waits_for_the_garbage_collector():
    x = torch.randn(1024)
    with no_garbage_collector():
        assert held_bytes(lambda: highest(lambda x: x.sin().tanh().sqrt(), x, 6)) == x.nbytes


def test_a_laplacian_trains_in_half_the_memory_of_a_hessian():
    params, xs = [torch.randn(32, 100) / 10, *torch.randn(2, 32, 32) / 6, torch.randn(32)], torch.rand(64, 100)
    step = lambda one: lambda: ft.grad(lambda p: ft.vmap(one(partial(network, p)))(xs).square().mean())(params)
    assert peak_bytes(step(ft.laplacian)) <= 0.5 * peak_bytes(
        step(lambda f: lambda x: ft.hessian(f)(x).trace())
    )


def test_pytrees_several_arguments_and_constant_results():
    a, b, (s, t) = torch.tensor(2.0), torch.tensor([3.0]), torch.randn(2, 2)
    fn = lambda tree, b: {"y": tree["a"] * b, "n": torch.tensor(7.0), "name": "y"}
    value, (first, second) = ft.jet(fn, ({"a": a}, b), ([{"a": s[0]}, {"a": s[1]}], t[:, None]))
    assert value["name"] == first["name"] == "y" and value["n"] == 7 and second["n"] == 0
    assert_equal([first["y"], second["y"]], [s[0] * b + a * t[0], s[1] * b + 2 * s[0] * t[0] + a * t[1]], 1e-12)
    assert_equal(
        ft.laplacian(lambda tree, b, k: k * tree["a"] ** 2 * b**3, (0, 1))({"a": a}, b, k=2),
        4 * b**3 + 12 * a**2 * b,
    )
    assert ft.jet(torch.sin, (a,), ([],))[1] == [] and ft.jet(torch.exp, (0 * a,), ([3],))[1] == [3]


@pytest.mark.parametrize(
    ("terms", "words"),
    [
        (([1, 0], [1]), r"series\[1\] has 1 terms, but series\[0\] has 2"),
        (([{"a": torch.ones(3)}], [1]), r"series\[0\]\[0\]\['a'\] has shape \[3\]"),
        (([{"b": torch.ones(2)}], [1]), r"series\[0\]\[0\] is a dict"),
        (([1],), "each of the 2 primals"),
        ((1, 1), "a list of terms"),
    ],
)
def test_a_series_that_does_not_fit_is_a_type_error(terms, words):
    with pytest.raises(TypeError, match=words):
        ft.jet(lambda tree, b: b, ({"a": torch.ones(2)}, torch.ones(2)), terms)


@pytest.mark.parametrize(
    ("dtype", "rate", "order"), [(torch.float16, 0.25, 7), (torch.float32, 0.01, 16), (torch.float32, 1, 40)]
)
def test_a_derivative_that_its_dtype_can_hold_does_not_underflow(dtype, rate, order):
    _, got = ft.jet(lambda x: (x * rate).exp(), (torch.zeros((), dtype=dtype),), ([1, *[0] * (order - 1)],))
    want = rate ** torch.arange(1, order + 1, dtype=torch.float64)
    torch.testing.assert_close(torch.stack(got).double(), want, rtol=order * torch.finfo(dtype).eps, atol=0)
