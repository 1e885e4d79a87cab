"""grad(mode="mixed") equals reverse over reverse, or says why it cannot."""

import queue
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from measure import held_bytes, peak_bytes
from support import MIB, assert_equal, assert_is_gradient, big_leaf, no_remat, sines
from torch import nn
from torch.func import functional_call

import ftcheck as ft

pytestmark = pytest.mark.usefixtures("float64")

mixed = partial(ft.grad, mode="mixed")


def assert_same_as_reverse(program):
    results = []
    for mode in ("reverse", "mixed"):
        torch.manual_seed(1)
        results.append((program(partial(ft.grad, mode=mode)), torch.rand(1)))
    assert_equal(results[1], results[0], 1e-9)


def weighted_loss(p, x, weights):
    return (F.dropout(p * x, 0.3).sin() * weights).sum() ** 2


def step(grad, p, weights, remat=no_remat):
    return (p - 0.1 * grad(remat(weighted_loss))(p, torch.linspace(0, 2, 5), weights)).sin().sum()


def by_backward(fn):
    def gradient(*args):
        args = [arg.detach().requires_grad_() for arg in args]
        fn(*args).backward()
        return [arg.grad for arg in args]

    return gradient


def stacked(fn, randomness):
    return lambda p, w: ft.vmap(fn, (None, 0), randomness=randomness)(p, torch.stack([w, 2 * w]))


BOTH = (0, 1)
OUTER = {
    "grad": lambda f: ft.grad(f, BOTH),
    "stock_grad": lambda f: torch.func.grad(f, BOTH),
    "backward": by_backward,
    "jacrev": lambda f: ft.jacrev(f, BOTH),
    "grad_of_remat": lambda f: ft.grad(ft.remat(f), BOTH),
    "vmap_of_grad": lambda f: stacked(ft.grad(f, BOTH), "different"),
    "grad_of_vmap": lambda f: ft.grad(lambda p, w: stacked(f, "different")(p, w).sum(), BOTH),
    "backward_of_vmap": lambda f: by_backward(lambda p, w: stacked(f, "same")(p, w).sum()),
    "jvp": lambda f: lambda p, w: ft.jvp(f, (p, w), (w, p)),
    "hvp": lambda f: lambda p, w: ft.hvp(lambda both: f(*both), (p, w), (w, p)),
    "third_order": lambda f: ft.grad(lambda p, w: ft.grad(f, 1)(p, w).sin().sum(), BOTH),
    "mixed_over_mixed": lambda f: by_backward(lambda p, w: mixed(f)(p, w).sin().sum()),
}


@pytest.mark.parametrize("remat", [no_remat, ft.remat])
@pytest.mark.parametrize("outer", OUTER)
def test_under_every_outer_derivative(outer, remat, device):
    p, weights = torch.randn(2, 5)
    if outer == "jacrev":  # its backward pass is under a vmap that allows no random op
        loss = lambda p, w: (p.sin() * w).sum() ** 2
        assert_same_as_reverse(lambda grad: OUTER[outer](lambda p, w: grad(remat(loss))(p, w))(p, weights))
    else:
        assert_same_as_reverse(lambda grad: OUTER[outer](partial(step, grad, remat=remat))(p, weights))


def test_dropout_under_an_outer_jacobian(device):
    p, weights = torch.randn(2, 5)
    with pytest.raises(ft.RematError, match="chunk_size=1"):
        ft.jacrev(partial(step, mixed))(p, weights)
    assert_same_as_reverse(lambda grad: ft.jacrev(partial(step, grad), chunk_size=1)(p, weights))


def test_against_finite_differences(device):
    x = torch.randn(3, 4)
    loss = lambda p: F.layer_norm(x * p, (4,)).sin().sum()
    fn = lambda p: mixed(loss)(p).cos().sum()
    p = torch.randn(4)
    assert_is_gradient(ft.grad(fn)(p), fn, p)


def test_value_aux_and_several_arguments_all_carry_gradients(device):
    def program(grad):
        def loss(a, tree, *, shift):
            hidden = (a * tree["b"] + shift).tanh()
            return hidden.square().sum(), {"hidden": hidden, "best": hidden.argmax(), "note": "text"}

        def outer(a, b, shift):
            both = ft.value_and_grad(loss, (1, 0), has_aux=True, mode=grad.keywords["mode"])
            (value, aux), (of_tree, of_a) = both(a, {"b": b, "unused": a * 2}, shift=shift)
            return value.sin() + aux["hidden"].cos().sum() + (of_tree["b"] * of_a).sum(), aux

        return ft.grad(outer, (0, 1, 2), has_aux=True)(*torch.randn(3, 4))

    assert_same_as_reverse(program)


def test_only_the_value_is_used():
    fn = lambda p: ft.value_and_grad(lambda p: p.sin().sum(), mode="mixed")(p)[0]
    p = torch.randn(3)
    assert_equal(ft.grad(fn)(p), p.cos())


def closes_over_weights(grad):
    return ft.grad(lambda w: grad(lambda p: (p * w).sin().sum())(w.cos()).square().sum())(torch.randn(3))


def closes_over_loop_variables(grad):
    def outer(p, weights):
        for k, weight in enumerate(weights.unbind()):
            p = p - 0.1 * grad(ft.remat(lambda q: (q * weight * (k + 1) - p).sin().sum()))(p)
        return p.square().sum()

    return ft.grad(outer, (0, 1))(torch.randn(3), torch.randn(4, 3))


def closes_over_a_mapped_task(grad):
    adapt = lambda p, task: grad(lambda p: (p * task).sin().sum())(p).cos().sum()
    return ft.grad(lambda *args: ft.vmap(adapt, (None, 0))(*args).sum(), (0, 1))(
        torch.randn(3), torch.randn(2, 3)
    )


def maps_over_closed_over_weights(grad):
    def outer(weights):
        loss = lambda p: ft.vmap(lambda w: (p * w).sin().sum())(weights).sum()
        return grad(loss)(torch.ones(3)).cos().sum()

    return ft.grad(outer)(torch.randn(4))


def uses_a_module_under_functional_call(grad):
    class Inner(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(3, 3)

        def forward(self, x):
            return grad(lambda x: self.linear(x).tanh().sum())(x)

    model = Inner()
    params = {name: p.detach() * 2 for name, p in model.named_parameters()}
    return ft.grad(lambda p: functional_call(model, p, torch.ones(3)).sin().sum())(params)


def has_stopped_gradients(grad):
    def loss(p):
        with torch.no_grad():
            target = p.cos() + ft.value_and_grad(lambda q: q.sin().sum())(p)[0]
        return ((p.sin() - target) * p.detach()).square().sum()

    return ft.grad(lambda p: grad(loss)(p).sin().sum())(torch.randn(3))


def has_its_own_generator(grad):
    generator = torch.Generator().manual_seed(3)
    loss = lambda p: (p * torch.rand(3, generator=generator, device="cpu").to(p.device)).sin().sum()
    return ft.grad(lambda p: grad(loss)(p).sin().sum())(torch.randn(3)), generator.get_state()


def updates_batch_statistics(grad):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), torch.randn(6, 3)
    params, buffers = dict(model.named_parameters()), dict(model.named_buffers())
    loss = lambda p, buffers: functional_call(model, (p, buffers), x).sin().sum()
    total = sum(g.sin().sum() for g in grad(loss)(params, buffers).values())
    return torch.autograd.grad(total, list(params.values())), buffers


def has_a_gradient_inside(grad):
    loss = lambda p: grad(lambda q: (q * p).sin().sum())(p.cos()).square().sum()
    return ft.grad(lambda p: grad(loss)(p).sin().sum())(torch.randn(3))


def gets_its_own_closure_back(grad):
    def outer(w):
        loss = lambda p: ((p * w.contiguous() * F.dropout(w, 0.5, False)).sin().sum(), w)
        slope, same = grad(loss, has_aux=True)(torch.ones(3))
        return (slope * same).sum()

    return ft.grad(outer)(torch.randn(3))


def is_switched_to_eval_at_zero_weights(grad):
    dropout, python = nn.Dropout(), random.Random(0)

    def outer(weights):
        slope = grad(lambda p: (weights * dropout(p.exp()) * python.random()).sum())(torch.ones(8))
        dropout.eval()
        return slope.sum()

    return ft.grad(outer)(torch.zeros(8))


def takes_a_view_under_no_grad(grad):
    def loss(p):
        with torch.no_grad():
            head = p[:2]
        return (head * p[1:]).sin().sum()

    return ft.grad(lambda p: grad(loss)(p).square().sum())(torch.randn(3))


def has_a_padding_row(grad):
    loss = lambda table: F.embedding(torch.tensor([0, 1]), table, padding_idx=0).sum().sin()
    return ft.grad(lambda table: grad(loss)(table).sum())(torch.randn(2, 1))


def starts_from_an_expanded_tensor(grad):
    return ft.grad(lambda s: grad(lambda t: t.sin().sum())(s.expand(3)).square().sum())(torch.ones(1))


def is_complex(grad):
    loss = lambda z: (z.sin() * z.conj()).abs().sum()
    return ft.grad(lambda z: grad(loss)(z).exp().real.sum())(torch.randn(3, dtype=torch.complex128))


@pytest.mark.parametrize(
    "program",
    [
        closes_over_weights,
        closes_over_loop_variables,
        closes_over_a_mapped_task,
        maps_over_closed_over_weights,
        uses_a_module_under_functional_call,
        has_stopped_gradients,
        has_its_own_generator,
        updates_batch_statistics,
        has_a_gradient_inside,
        gets_its_own_closure_back,
        is_switched_to_eval_at_zero_weights,
        takes_a_view_under_no_grad,
        has_a_padding_row,
        starts_from_an_expanded_tensor,
        is_complex,
    ],
)
def test_exact(program, device):
    assert_same_as_reverse(program)


def test_autocast_is_restored_for_the_second_call(capsys):
    weight, p = torch.randn(3, 3).float(), torch.randn(2, 3).float().requires_grad_()

    def loss(p):
        print((p @ weight).dtype)
        return (p @ weight).float().sin().sum()

    with torch.autocast("cpu"):
        total = mixed(loss)(p).sum()
    total.backward()
    assert capsys.readouterr().out.split() == ["torch.bfloat16"] * 2


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda x: x.clone())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, g: -g)


def hooked(p):
    hidden = p.sin()
    hidden.register_hook(lambda g: g.flip(0))
    return hidden.square().sum()


def changing(values):
    """The state is in C, where nothing can put it back."""
    waiting = queue.SimpleQueue()
    for each in values:
        waiting.put(each)
    return lambda p: (p * waiting.get()).sin().sum()


@pytest.mark.parametrize(
    "loss, cause",
    [
        (lambda w: lambda p: Reversal.apply(p).sin().sum(), "custom Function Reversal at .*test_mixed"),
        (lambda w: lambda p: (p * p.data.roll(1)).sin().sum(), r"use of \.data"),
        (lambda w: lambda p: p.sin().grad_fn.register_prehook(id), r"use of \.grad_fn"),
        (lambda w: hooked, "tensor hook at .*test_mixed"),
        (lambda w: lambda p: (p * torch.from_numpy(np.random.rand(3))).sin().sum(), "state that has changed"),
        (lambda w: changing([2.0, torch.ones(3)]), "another path"),
        (lambda w: lambda p: torch.vmap(lambda each: (p * each).sin().sum())(w).sum(), "as an argument"),
    ],
)
def test_refused_with_the_cause_and_the_fix(loss, cause):
    with pytest.raises(ft.RematError, match=f'{cause}.*mode="reverse"'):
        ft.grad(lambda w: mixed(loss(w))(w.cos()).sum())(torch.tensor([0.3, 0.5, 0.9]))


def test_overwriting_a_large_argument_is_refused():
    loss = lambda p, state: (p * state.add_(1).mean()).sin().sum()
    with pytest.raises(ft.RematError, match="overwrote"):
        mixed(loss)(torch.ones(2, requires_grad=True), torch.ones(2**17))


def test_only_the_inputs_are_saved(device):
    x, loss = big_leaf(), lambda x: sines(x).sum()
    assert held_bytes(lambda: mixed(loss)(x).sum(), device) < 0.1 * MIB
    assert held_bytes(lambda: ft.grad(loss)(x).sum(), device) > 8 * MIB


def test_no_cotangents_pile_up(device):
    x, block = big_leaf(), ft.remat(sines)
    loss = lambda x: block(block(block(block(block(block(x)))))).sum()
    peak = lambda grad: peak_bytes(lambda: ft.grad(lambda x: grad(loss)(x).sum())(x.detach()), device)
    assert peak(mixed) < 0.7 * peak(ft.grad)


def test_a_closure_that_leads_back_to_the_graph_does_not_leak():
    def run():
        state = {"p": big_leaf()}
        for _ in range(3):
            state["p"] = state["p"] - mixed(lambda q: (q * state["p"]).sin().sum())(state["p"])
        state["p"].sum().backward()

    assert held_bytes(run) < 0.1 * MIB


def test_an_outer_region_drops_closed_over_inputs(device):
    def step(x):
        scale = x.cos()
        return mixed(lambda q: (q * scale).sin().sum())(x).sum()

    x = big_leaf()
    assert held_bytes(lambda: ft.remat(step)(x), device) < 0.1 * MIB


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("by_autograd", [False, True])
def test_an_inner_gradient_is_a_constant_unless_it_builds_a_graph(create_graph, by_autograd, float64):
    def loss(w):
        x, fn = 1 + 0 * w, lambda x: (w * x).sin().sum()
        if by_autograd:
            (push,) = torch.autograd.grad(fn(x), x, create_graph=create_graph)
        else:
            (push,) = ft.vjp(fn, x)[1](torch.ones(()), create_graph=create_graph)
        return (w * (1 + push)).sin().sum()

    w = torch.randn(3)
    got, want = (ft.grad(lambda w: ft.grad(loss, mode=mode)(w).sum())(w) for mode in ("mixed", "reverse"))
    assert_equal(got, want, 1e-12)


def after_an_array_changes(size, dtype, mode):
    scale, w = np.ones(size), torch.full((3,), 0.1, dtype=dtype, requires_grad=True)
    loss = lambda p: (p * w * torch.as_tensor(scale * 1)[0].to(dtype)).square().sum()
    gradient = ft.grad(loss, mode=mode)(torch.ones_like(w))
    scale[0] = 2
    return torch.autograd.grad(gradient.sum(), w)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_small_array_is_handed_to_the_second_call_and_a_large_one_is_checked(dtype):
    assert_equal(after_an_array_changes(1, dtype, "mixed"), after_an_array_changes(1, dtype, "reverse"), 0.02)
    with pytest.raises(ft.RematError, match="had other contents"):
        after_an_array_changes(2**17, dtype, "mixed")
