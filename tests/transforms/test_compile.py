"""remat under torch.compile: tags for the partitioner where it can, and the tape where it cannot."""

import pytest
import torch
import torch.nn.functional as F
from measure import held_bytes, matmul_flops
from support import MIB, assert_equal, leaf, no_remat, slow
from torch import nn
from torch.func import functional_call

import ftcheck as ft

pytestmark = pytest.mark.filterwarnings("ignore")

aten = torch.ops.aten
WEIGHT = torch.randn(64, 64) / 8


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def block(x):
    for _ in range(4):
        x = ft.checkpoint_name(x @ WEIGHT, "product").sin()
    return x


def compiled(fn, **options):
    return torch.compile(fn, backend="aot_eager", **options)


def check(fn, plain, most_held):
    x = leaf(MIB // 256, 64)
    assert_equal(torch.autograd.grad(fn(x).sum(), x), torch.autograd.grad(plain(x).sum(), x), 1e-5)
    assert held_bytes(lambda: fn(x).sum()) <= (most_held + 0.1) * MIB
    return matmul_flops(lambda: fn(x).sum().backward()) / matmul_flops(lambda: plain(x).sum().backward())


@pytest.mark.slow
@pytest.mark.parametrize(
    "policy, held, work",
    [
        (ft.save_nothing, 1, 1.5),
        (ft.save_everything, 8, 1),
        (ft.save_matmuls, 8, 1),
        (ft.save_ops(aten.mm) & ~ft.save_ops(aten.sin), 8, 1),
        (ft.min_cut(), 8, 1),
        (ft.min_cut(recompute=[aten.mm, aten.sin]), 1, 1.5),
    ],
    ids=str,
)
@pytest.mark.parametrize("wrapped", ["outside", *slow("inside")])
def test_adjacent_regions_compile_without_a_break(wrapped, policy, held, work):
    region = ft.remat(block, policy=policy)
    fns = {
        "outside": lambda x: region(region(x)),
        "inside": lambda x: ft.remat(block, policy=policy)(ft.remat(policy=policy)(block)(x)),
    }
    assert check(compiled(fns[wrapped], fullgraph=True), lambda x: block(block(x)), held) == work


@pytest.mark.parametrize("policy", [ft.save_nothing, ft.save_matmuls], ids=str)
def test_nested_regions_compile_without_a_break(policy):
    nest = lambda remat: remat(lambda x: remat(block, policy=policy)(remat(block)(x).cos()))
    check(compiled(nest(ft.remat), fullgraph=True), nest(no_remat), 5)


@pytest.mark.slow
def test_modules_compile_without_a_break():
    make = lambda: nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())
    plain = nn.Sequential(make(), make())
    check(compiled(nn.Sequential(*map(ft.remat, plain)), fullgraph=True), plain, 1)
    check(compiled(ft.remat_sequential(plain, 2), fullgraph=True), plain, 1)
    ft.remat_modules(plain, lambda name, _: name in ("0", "1"))
    check(compiled(plain, fullgraph=True), plain, 1)


def test_dropout_is_the_same_in_both_passes():
    x = torch.ones(1000, requires_grad=True)
    y = compiled(ft.remat(F.dropout), fullgraph=True)(x)
    assert_equal(torch.autograd.grad(y.sum(), x)[0], y)


@pytest.mark.parametrize(
    "options, held",
    [
        ({"policy": ft.save_names("product")}, 4),
        ({"policy": lambda call: False}, 0),
        ({"policy": ft.memory_budget("1GiB")}, 4),
        ({"verify": True}, 0),
    ],
)
def test_other_policies_use_the_tape(options, held):
    check(compiled(ft.remat(block, **options)), block, held)


def test_a_graph_break_inside_a_region_falls_back_to_the_tape_and_not_to_torch():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.calls = nn.Parameter(torch.ones(())), 0

        def forward(self, x):
            return ft.remat(self.body)(x)

        def body(self, x):
            torch._dynamo.graph_break()
            self.calls += 1
            return block(x * self.scale)

    model, scale = Model(), torch.tensor(2.0)
    fn = compiled(lambda x: model(x))
    check(compiled(lambda x: functional_call(model, {"scale": scale}, x)), lambda x: block(2 * x), 0)
    before = model.calls
    fn(leaf(2, 64)).sum().backward()
    assert model.calls == before + 1


@pytest.mark.parametrize("grad", [ft.grad, torch.func.grad])
def test_compiling_a_gradient_is_exact(grad):
    x, loss = torch.randn(8, 64), lambda remat: lambda x: remat(block)(x).sum()
    assert_equal(compiled(grad(loss(ft.remat)))(x), torch.func.grad(loss(no_remat))(x), 1e-5)


@pytest.mark.parametrize("wrap", [no_remat, ft.jit])
@pytest.mark.slow
def test_a_test_time_training_layer_breaks_the_graph_and_runs(wrap):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.fast = nn.Parameter(torch.randn(4, 4))

        def forward(self, x):
            def step(w, token):
                w = w - 0.1 * ft.grad(lambda w: (token @ w - token).square().sum())(w)
                return w, token @ w

            return ft.vmap(lambda tokens: ft.scan(wrap(step), self.fast, tokens)[1])(x.sin()).cos()

    layer, x = Layer(), torch.randn(2, 5, 4)
    gradient = lambda f: torch.autograd.grad(f(x).sum(), layer.fast)
    assert_equal(gradient(torch.compile(layer, backend="aot_eager")), gradient(layer), 1e-5)
