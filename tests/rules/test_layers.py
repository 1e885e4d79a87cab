"""Layers under the transforms, against finite differences and against torch's own values."""

import pytest
import torch
import torch.nn.functional as F
from layer_cases import CASES, nestings, ramp
from measure import op_count, peak_bytes
from support import assert_equal, assert_is_gradient, no_remat, rotated
from torch import nn
from torch.func import functional_call

import ftcheck as ft

# torch.vmap's own notices, that it loops over an op and that a loss's backward resizes a buffer.
pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:An output with one")

NESTINGS = ["maml", "grad_of_hessian", "third_order", "grad_of_jvp"]
SUSPECTS = [
    name
    for name in CASES
    if any(word in name for word in ("_norm", "attention", "bag", "grid_sample", "dist", "ctc", "hardsigmoid"))
]


def problem(name, remat=no_remat):
    loss = remat(lambda p, x: CASES[name]((x * p[:4]).sin() * 2, p[4]).sin().mean())
    return loss, torch.randn(2, 4, 6), torch.randn(5, 6), torch.randn(5, 6)


@rotated(name=CASES, nesting=NESTINGS)
def test_every_nesting_matches_finite_differences_with_and_without_remat(name, nesting, device, float64):
    loss, tasks, p, v = problem(name)
    fn, with_remat = (nestings(ft, each, tasks, v)[nesting] for each in (loss, ft.remat(loss)))
    gradient = ft.grad(fn)(p)
    assert_is_gradient(gradient, fn, p)
    assert_equal(ft.grad(with_remat)(p), gradient, 1e-9)


@pytest.mark.parametrize("name", CASES)
def test_the_elementary_form_has_the_fused_value(name, device, float64):
    loss, tasks, p, v = problem(name)
    twice_forward = lambda p: ft.jvp(lambda p: loss(p, tasks[0]), (p,), (v,))
    (value, _), _ = ft.jvp(twice_forward, (p,), (v,))
    assert_equal(value, loss(p, tasks[0]), 1e-10)


@pytest.mark.parametrize("name", SUSPECTS)
def test_plain_autograd_can_differentiate_the_transforms_twice(name, device, float64):
    loss, tasks, p, _ = problem(name, ft.remat)
    inner = lambda p: ft.vmap(ft.grad(loss), in_dims=(None, 0))(p, tasks).sin().sum()

    def slope(p, create_graph=False):
        p = p if p.requires_grad else p.detach().requires_grad_()
        return torch.autograd.grad(inner(p), p, create_graph=create_graph)[0]

    assert_is_gradient(slope(p), inner, p)
    tracked = p.clone().requires_grad_()
    (third,) = torch.autograd.grad(slope(tracked, create_graph=True).square().sum(), tracked)
    assert_is_gradient(third, lambda p: slope(p).square().sum(), p)


@pytest.mark.parametrize("name", SUSPECTS)
def test_second_order_shortcuts_are_right(name, device, float64):
    loss, tasks, p, v = problem(name)
    fn = lambda p: loss(p, tasks[0])
    along_v = lambda p: (ft.grad(fn)(p) * v).sum()
    for product in (
        ft.grad(along_v)(p),
        ft.hvp(fn, p, v),
        ft.vmap(lambda v: ft.hvp(fn, p, v))(v[None])[0],
        ft.vmap(ft.grad(along_v))(p[None])[0],
        (ft.hessian(fn)(p) * v).sum((2, 3)),
        (ft.jacrev(ft.jacrev(fn))(p) * v).sum((2, 3)),
        (ft.jacrev(ft.grad(fn))(p) * v).sum((2, 3)),
    ):
        assert_is_gradient(product, along_v, p)


@pytest.mark.parametrize("name", ["attention", "layer_norm", "embedding_bag"])
def test_only_the_cotangent_needs_a_derivative(name, device, float64):
    loss, tasks, p, _ = problem(name)
    fn = lambda weight: ft.grad(lambda p: weight * loss(p, tasks[0]))(p).sin().sum()
    weight = torch.tensor(0.7, requires_grad=True)
    for got in (torch.autograd.grad(fn(weight), weight)[0], ft.grad(fn)(weight), ft.jacfwd(fn)(weight)):
        assert_is_gradient(got, fn, weight.detach())


@pytest.mark.parametrize("name", ["layer_norm", "batch_norm", "instance_norm"])
def test_torch_still_gets_the_norms_wrong(name, float64):
    """The reason for all this. When it fails, the layer can leave the table."""
    loss, tasks, p, v = problem(name)
    fn = nestings(torch.func, loss, tasks, v)["third_order"]
    with pytest.raises(AssertionError):
        assert_is_gradient(torch.func.grad(fn)(p), fn, p)


def encoder():
    model = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    return model, {name: p.detach() for name, p in model.named_parameters()}


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("training", [True, False])
def test_inside_a_stock_module(nesting, training, device, float64):
    model, params = encoder()
    model.train(training)
    loss = lambda w, x: functional_call(model, {**params, "self_attn.in_proj_weight": w}, x).sin().mean()
    w = params["self_attn.in_proj_weight"]
    fn = nestings(ft, ft.remat(loss), torch.randn(2, 1, 3, 4), torch.randn_like(w))[nesting]
    assert_is_gradient(ft.grad(fn)(w), fn, w)


@pytest.mark.parametrize("detached", [True, False])
@pytest.mark.parametrize(
    "kernel", ["native_layer_norm_backward", "_scaled_dot_product_flash_attention_for_cpu_backward"]
)
def test_first_order_keeps_the_fused_kernels(kernel, detached):
    model, params = encoder()
    params, x = params if detached else dict(model.named_parameters()), torch.randn(1, 3, 4)
    loss = lambda p: functional_call(model, p, x).sin().mean()
    assert (
        op_count(lambda: ft.grad(loss)(params), kernel)
        >= op_count(lambda: loss(dict(model.named_parameters())).backward(), kernel)
        > 0
    )
    assert op_count(lambda: ft.grad(loss)(params), "_softmax") == 0
    assert_equal(ft.grad(loss)(params), torch.func.grad(loss)(params), 1e-6)


def test_first_order_attention_never_forms_its_matrix():
    q = torch.randn(1, 1, 1024, 8, requires_grad=True)
    loss = lambda q: F.scaled_dot_product_attention(q, q, q).sum()
    assert peak_bytes(lambda: ft.grad(loss)(q)) < 1024 * 1024 * 4 / 2


@pytest.mark.parametrize("norm", [F.batch_norm, F.instance_norm])
@pytest.mark.parametrize("order", [1, 2, 3])
def test_running_statistics_move_once(norm, order, device, float64):
    x, stats, want = torch.randn(5, 3, 2, requires_grad=True), [ramp(3), ramp(3)], [ramp(3), ramp(3)]
    norm(x, *want, None, None, True)
    fn = lambda x, stats: norm(x, *stats, None, None, True).sin().sum()
    for _ in range(order):
        fn = lambda x, stats, fn=fn: ft.grad(fn)(x, stats).sin().sum()
    fn(x, stats).backward()
    assert_equal(stats, want, 1e-12)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 4, 2, bidirectional=True, batch_first=True, proj_size=2),
        lambda: nn.RNN(3, 4, nonlinearity="relu"),
        lambda: nn.GRU(3, 4, 2, bias=False, bidirectional=True),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_networks_run_under_vmap(make):
    model, xs = make(), torch.randn(2, 5, 2, 3)
    assert_equal(ft.vmap(lambda x: model(x)[0])(xs), torch.stack([model(x)[0] for x in xs]), 1e-5)


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_recurrent_cells_run_under_vmap(cell):
    model, xs = cell(3, 4), torch.randn(2, 5, 3)
    assert_equal(ft.vmap(lambda x: model(x)[0])(xs), torch.stack([model(x)[0] for x in xs]), 1e-5)


def test_a_shape_mistake_is_still_torchs_error():
    with pytest.raises(RuntimeError, match="normalized_shape"):
        ft.hessian(lambda x: F.layer_norm(x, (3,)).sum())(torch.ones(2, 4))


def test_torch_autograd_inside_a_transform_is_right_or_refused(float64):
    scale, x = torch.randn(2, 4)
    fn = lambda x: (F.layer_norm(x, (4,)) * scale).sin().sum()
    by_autograd = lambda fn: lambda x: torch.autograd.grad(fn(x), x, create_graph=True)[0][1]
    by_ftcheck = lambda fn: lambda x: ft.grad(fn)(x)[1]
    assert_is_gradient(ft.grad(by_autograd(fn))(x), by_ftcheck(fn), x)
    for inner in (by_autograd, by_ftcheck):
        with pytest.raises(ft.RematError, match=r"third order.*ftcheck\.grad"):
            ft.grad(by_autograd(inner(fn)))(x)


@pytest.mark.parametrize("norm", [F.layer_norm, torch.ops.aten.layer_norm])
def test_other_spellings_and_plain_subclasses(norm, float64):
    class Marked(torch.Tensor):
        pass

    gain, v, x = torch.randn(3, 4)
    fn = lambda x: ft.jvp(lambda x: norm(x, (4,), gain.as_subclass(Marked)).sin().sum(), (x,), (v,))[1]
    assert_is_gradient(ft.grad(fn)(x), fn, x)
