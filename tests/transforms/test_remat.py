"""remat as an interface: what it wraps, how it nests, and what it saves."""

import copy
import inspect
import io

import pytest
import torch
from measure import held_bytes, op_count, peak_bytes
from support import MIB, assert_equal, assert_exact, big_leaf, curve, leaf, no_remat, sines, with_gradient
from torch import nn
from torch.func import functional_call

import ftcheck as ft


def test_grad_and_remat_alternate(device, float64):
    x = torch.tensor(0.4)
    third = ft.grad(ft.remat(ft.grad(ft.remat(ft.grad(ft.remat(curve))))))
    assert_equal(third(x), torch.func.grad(torch.func.grad(torch.func.grad(curve)))(x), 1e-12)


@pytest.mark.parametrize("name", ["grad", "jacrev", "jacfwd", "hessian"])
def test_under_stock_torch_func(name, device):
    weight = torch.randn(3)
    assert_exact(
        lambda remat: getattr(torch.func, name)(remat(lambda x: curve(x * weight).sum()))(torch.ones(3))
    )


def test_under_plain_forward_mode(device):
    def program(remat):
        x = leaf()
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(x, torch.ones(5))
            (plain,) = torch.autograd.grad(remat(curve)(dual).sum(), dual)
            return torch.autograd.forward_ad.unpack_dual(plain).tangent

    assert_exact(program)


def test_batched_cotangents(device):
    def program(remat):
        x = leaf()
        return torch.autograd.grad(remat(curve)(x), x, torch.eye(5), is_grads_batched=True)

    assert_exact(program)


def test_stock_grad_inside_names_the_replacement():
    with pytest.raises(ft.RematError, match=r"ftcheck\.grad"):
        ft.remat(torch.func.grad(curve))(torch.tensor(1.0))


def test_backward_inside_a_region(device):
    def program(remat):
        weight = leaf()

        def fn(x):
            curve(weight * x.detach()).sum().backward()
            return curve(x * weight.grad)

        return with_gradient(remat(fn)), weight.grad

    assert_exact(program)


def test_a_pullback_can_leave_its_region(device):
    assert_exact(lambda remat: with_gradient(lambda x: remat(lambda x: ft.vjp(curve, x.sin())[1])(x)(x)[0]))


class Scaler(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.norm = nn.Parameter(torch.randn(5)), nn.BatchNorm1d(5)

    @ft.remat(policy=ft.save_matmuls)
    def forward(self, x: torch.Tensor, power: int = 2) -> torch.Tensor:
        """Scale and raise."""
        return sines(x * self.weight) ** power

    @ft.remat
    @staticmethod
    def helper(x):
        return sines(x)


def test_decorates_methods_and_keeps_their_metadata():
    model, x = Scaler(), leaf(MIB // 20, 5)
    assert held_bytes(lambda: model(x, power=3).sum() + model.helper(x).sum()) < 0.1 * MIB
    assert (model.forward.__name__, model.forward.__doc__) == ("forward", "Scale and raise.")
    assert list(inspect.signature(model.forward).parameters) == ["x", "power"]


def test_a_wrapped_module_is_a_module_with_the_same_state():
    inner = Scaler()
    outer = nn.Sequential(ft.remat(inner))
    assert list(outer.state_dict()) == list(nn.Sequential(inner).state_dict())
    assert [id(p) for p in outer.parameters()] == [id(p) for p in inner.parameters()]
    outer.eval().double().load_state_dict({**outer.state_dict(), "0.weight": torch.ones(5)})
    assert not inner.training and not outer[0].training and inner.weight.dtype is torch.float64
    assert outer[0].weight.tolist() == [1] * 5
    x, weight = torch.randn(2, 5), torch.randn(5)
    got = ft.grad(lambda w: functional_call(outer, {"0.weight": w}, x).sum())(weight)
    assert_equal(got, torch.func.grad(lambda w: (sines(x * w) ** 2).sum())(weight))


def test_a_wrapped_module_has_the_originals_class_and_attributes():
    dropout, chain = ft.remat(nn.Dropout()), ft.remat(nn.Sequential(nn.LazyLinear(2), nn.Tanh()))
    dropout.p = 0.0
    assert isinstance(dropout, nn.Dropout) and dropout(torch.ones(9)).tolist() == [1] * 9
    chain(leaf()).sum().backward()
    assert len(chain) == 2 and chain[0].weight.grad.shape == (2, 5)


def test_a_wrapped_module_copies_and_pickles():
    model, buffer = ft.remat(nn.Linear(5, 5), policy=ft.save_ops(torch.ops.aten.mm)), io.BytesIO()
    torch.save(model, buffer)
    for copied in (copy.deepcopy(model), torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)):
        copied(torch.ones(5)).sum().backward()
        assert copied.weight.grad is not None and model.weight.grad is None


def test_the_python_runs_once():
    calls = []
    ft.grad(ft.remat(ft.grad(ft.remat(lambda x: calls.append(1) or curve(x)))))(torch.tensor(1.0))
    assert calls == [1]


def test_ops_that_backward_does_not_need_run_once():
    fn = ft.remat(lambda x: (x.erf().sin() + torch.ones_like(x.tan()) * x).sum().neg())
    for op, count in {"erf": 2, "tan": 1, "sum": 1}.items():
        assert op_count(lambda: ft.grad(fn)(torch.ones(3)), op) == count


@pytest.mark.parametrize("used, skipped", [(0, "tan"), (1, "erf")])
def test_a_branch_that_backward_skips_is_not_recomputed(used, skipped):
    x = leaf()
    outputs = ft.remat(lambda x: (x.erf().sin().sum(), x.tan().sin().sum()))(x)
    assert op_count(outputs[used].backward, skipped) == 0


def test_a_shared_ancestor_is_recomputed_once():
    def fn(x):
        total = 0
        for _ in range(20):
            x = x.neg()  # saved by nobody, and needed by every side branch
            total = total + (x * 2).sin().sum()
        return total

    y = ft.remat(fn)(leaf())
    assert op_count(y.backward, "neg") == 20 + 20  # the replay, and the derivative


@pytest.mark.parametrize("kind", ["ftcheck", "autograd"])
def test_gradient_steps_in_one_region_cost_linear_work(kind):
    by_autograd = lambda x: torch.autograd.grad(curve(x).sum(), x, create_graph=True)[0]
    slope = by_autograd if kind == "autograd" else ft.grad(lambda x: curve(x).sum())

    def descend(x, steps):
        for _ in range(steps):
            x = x - 0.01 * slope(x)
        return x

    work = lambda steps: op_count(lambda: with_gradient(ft.remat(lambda x: descend(x, steps))), "exp")
    assert work(32) <= 2.1 * work(16)


def test_an_inner_gradient_does_not_recompute_its_own_forward_pass():
    assert op_count(lambda: ft.remat(ft.grad(lambda x: x.erf().sin()))(leaf(1)[0]), "erf") == 1


def stack_of(block, count=8):
    def loss(x):
        for _ in range(count):
            x = block(x)
        return x.sum()

    return loss


def test_first_order_peaks_at_the_inputs_and_one_block(device):
    x = big_leaf().detach()
    assert peak_bytes(lambda: ft.grad(stack_of(ft.remat(sines)))(x), device) <= (7 + 7 + 3.1) * MIB


def test_the_backward_of_a_region_is_a_region(device):
    x = big_leaf()
    held = lambda remat: held_bytes(lambda: ft.grad(stack_of(remat(sines)))(x), device)
    assert held(ft.remat) <= 17 * MIB < 128 * MIB <= held(no_remat)


def test_tangents_are_recomputed_too(device):
    x = big_leaf().detach()
    peak = lambda remat: peak_bytes(lambda: ft.hvp(stack_of(remat(sines)), x, x), device)
    assert peak(ft.remat) <= 0.3 * peak(no_remat)


def test_an_outer_region_recomputes_what_inner_ones_would_hold(device):
    x, inner = big_leaf(), ft.remat(lambda tree: {"x": sines(tree["x"])}, policy=ft.save_everything)
    assert held_bytes(lambda: ft.remat(lambda: inner(inner({"x": x}))["x"].sum())(), device) < 0.1 * MIB


def test_an_outer_policy_leaves_inner_regions_alone(device):
    x, fn = big_leaf(), ft.remat(stack_of(ft.remat(sines), 4), policy=ft.save_everything)
    assert 3 * MIB <= held_bytes(lambda: fn(x), device) < 3.1 * MIB


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_nothing_is_recorded_without_gradients(context):
    with context():
        assert ft.remat(lambda: torch._C._len_torch_dispatch_stack())() == 0


def nested(depth):
    fn = torch.sin
    for _ in range(depth):
        fn = ft.remat(lambda x, fn=fn: fn(x.sin()).sin())
    return fn


def test_deep_nests_work_up_to_the_limit_and_are_refused_past_it():
    x = leaf()
    assert_equal(torch.autograd.grad(nested(128)(x).sum(), x), torch.autograd.grad(sines(x, 257).sum(), x))
    with pytest.raises(ft.RematError, match="nested more than 128"):
        nested(2000)(x)


def test_a_long_tape_is_built_and_freed_without_recursion():
    assert_exact(lambda remat: with_gradient(remat(lambda x: sines(x, 12_000))))


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda: ft.remat(3), "fn must be callable"),
        (lambda: ft.remat(None), "fn must be callable"),
        (lambda: ft.remat(nn.Linear), "class Linear"),
        (lambda: ft.remat(ft.save_matmuls), "by keyword"),
        (lambda: ft.remat(curve, verify="yes"), "verify"),
        (lambda: ft.checkpoint_name(torch.ones(1), 3), "name must be a str"),
        (lambda: ft.declare_pure(curve), "custom_op"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(TypeError, match=words):
        call()
