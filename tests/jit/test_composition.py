"""A jitted function is one node under every transform, and means there what the function means."""

import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from measure import held_bytes, op_count, peak_bytes
from support import (
    BACKENDS,
    INDUCTOR,
    MIB,
    assert_equal,
    assert_is_gradient,
    big_leaf,
    leaf,
    logged,
    no_remat,
    rotated,
    sines,
)
from torch import nn
from torch.autograd import forward_ad

import ftcheck as ft
from ftcheck._torch.compilers import inductor


def by_autograd(f, x, orders):
    y = f(x := x.clone().requires_grad_())
    for order in range(orders):
        (gradient,) = torch.autograd.grad(y, x, create_graph=order < orders - 1)
        y = gradient.sin().sum()
    return gradient


def pulled_later(f, x, transform):
    y = f(x := x.clone().requires_grad_())
    return transform(lambda c: torch.autograd.grad(y, x, c, create_graph=True)[0])


slope = lambda f: lambda x: ft.jvp(f, (x,), (x.cos(),))[1]
penalty = lambda f: lambda x: ft.grad(f)(x).sin().sum()
pair = lambda x: torch.stack([x, x / 2], -1)
NESTS = {
    "value": lambda f, x: f(x),
    "grad": lambda f, x: ft.value_and_grad(f)(x),
    "jvp": lambda f, x: slope(f)(x),
    "hvp": lambda f, x: ft.hvp(f, x, x.cos()),
    "grad(grad)": lambda f, x: ft.grad(penalty(f))(x),
    "grad(jvp)": lambda f, x: ft.grad(slope(f))(x),
    "jvp(jvp)": lambda f, x: slope(slope(f))(x),
    "vmap(grad)": lambda f, x: ft.vmap(ft.grad(f), -1)(pair(x)),
    "grad(vmap)": lambda f, x: ft.grad(lambda x: ft.vmap(f, -1)(pair(x)).sum())(x),
    "hessian": lambda f, x: ft.hessian(f)(x),
    "jacrev(jacrev)": lambda f, x: ft.jacrev(ft.jacrev(f))(x),
    "in remat": lambda f, x: ft.grad(ft.remat(penalty(ft.remat(f, policy=ft.save_matmuls))))(x),
    "in jit": lambda f, x: ft.grad(ft.jit(penalty(f)))(x),
    "mixed": lambda f, x: ft.grad(lambda x: ft.grad(f, mode="mixed")(x).sin().sum())(x),
    "torch.func": lambda f, x: torch.func.grad(lambda x: torch.func.grad(f)(x).sin().sum())(x),
    "backward": lambda f, x: by_autograd(f, x, 1),
    "double backward": lambda f, x: by_autograd(f, x, 2),
    "vmap(backward)": lambda f, x: pulled_later(f, x, torch.vmap)(x.flatten()),
}
WRAPPERS = {
    "plain": ft.jit,
    "remat": lambda f: ft.jit(ft.remat(f)),
    "policy": lambda f: ft.jit(ft.remat(f, policy=ft.save_matmuls)),
}


@rotated(nest=NESTS, wrapper=WRAPPERS)
def test_every_nest_equals_the_function(nest, wrapper, device, float64):
    weight = torch.randn(3, 3)

    def layer(x):
        with torch.no_grad():
            scale = weight.exp().mean()
        return F.layer_norm(x @ weight, (3,), eps=0.1).sin() * scale + x * x.detach()

    chain = lambda layer: lambda x: layer(layer(x)).cos().sum()
    jitted, x = WRAPPERS[wrapper](layer), torch.randn(2, 3) / 2
    with pytest.warns(UserWarning, match='mode="mixed" must see') if nest == "mixed" else nullcontext():
        for _ in range(2):
            weight = torch.randn(3, 3)
            assert_equal(NESTS[nest](chain(jitted), x), NESTS[nest](chain(layer), x), 1e-8)


@rotated(nest=["grad", "hvp", "grad(grad)", "vmap(grad)", "double backward"], outer=[no_remat, ft.jit])
def test_captures_grow_neither_with_depth_nor_with_calls(nest, outer):
    def captures(depth):
        layer = logged(lambda x: x.sin() * x)
        jitted = ft.jit(ft.remat(layer))

        def loss(x):
            for _ in range(depth):
                x = jitted(x)
            return x.sum()

        for _ in range(depth):
            outer(lambda x: NESTS[nest](loss, x))(torch.ones(3))
        return len(layer.log)

    assert captures(3) == captures(6)


def test_each_derivative_compiles_once_for_all_layers(monkeypatch):
    compiled = []
    monkeypatch.setattr(inductor, "compile_graph", lambda graph, *_: compiled.append(1) or graph)
    layers = [ft.jit(ft.remat(lambda x: x.erf() * x), backend="inductor") for _ in range(3)]
    ft.grad(lambda x: layers[0](layers[1](layers[2](x))).sum())(torch.ones(3))
    assert len(compiled) == 2


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", INDUCTOR])
def test_remat_saves_only_the_inputs_and_an_outer_region_drops_those(backend):
    jitted, x = ft.jit(ft.remat(sines), backend=backend), big_leaf()
    three = lambda x: jitted(jitted(jitted(x))).sum()
    assert_equal(torch.autograd.grad(ft.remat(three)(x), x), torch.autograd.grad(sines(x, 24).sum(), x), 1e-5)
    assert held_bytes(lambda: three(x)) < 2.1 * MIB
    assert held_bytes(lambda: ft.remat(three)(x)) < 0.1 * MIB


def test_second_order_holds_one_layer_at_a_time():
    def peak(wrap):
        layer, x = wrap(sines), torch.ones(MIB // 4)
        meta = ft.grad(penalty(lambda x: layer(layer(layer(layer(layer(layer(x)))))).sum()))
        meta(x)
        return peak_bytes(lambda: meta(x))

    assert peak(WRAPPERS["remat"]) < 0.6 * peak(ft.remat)


@pytest.mark.slow
@pytest.mark.parametrize("nest", ["grad", "vmap(grad)", "grad(vmap)", "backward"])
@pytest.mark.parametrize("policy", [None, ft.save_matmuls, ft.min_cut(), ft.save_everything])
def test_first_order_repeats_no_matmul(nest, policy):
    weight, x = torch.randn(3, 3), torch.randn(2, 3)
    loss = lambda x: ((x @ weight).tanh() @ weight).sin().sum()
    jitted = ft.jit(loss if policy is None else ft.remat(loss, policy=policy))
    report = ft.explain(NESTS[nest], jitted, x)
    assert "tanh" in report.graphs[0] and not any("mm" in each.op for each in report.recomputed)
    assert 0 < op_count(lambda: NESTS[nest](jitted, x), "mm") <= op_count(lambda: NESTS[nest](loss, x), "mm")


def test_the_cut_recomputes_cheap_ops_and_obeys_names():
    x, named = big_leaf(), lambda x: sines(ft.checkpoint_name(sines(x), "middle")).sum()
    for fn, kept in ((named, 0), (ft.remat(named, policy=ft.save_names("middle")), 1)):
        jitted = ft.jit(fn)
        assert_equal(torch.autograd.grad(jitted(x), x), torch.autograd.grad(named(x), x))
        assert round(held_bytes(lambda: jitted(x)) / MIB) == kept


class Through(torch.autograd.Function):
    """The value of its first argument, with the gradient going to the second."""

    generate_vmap_rule = True
    forward = staticmethod(lambda hard, soft: hard.clone())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, cotangent: (None, cotangent))


@pytest.mark.parametrize("nest", ["grad", "grad(grad)", "vmap(grad)", "double backward"])
def test_custom_functions_and_hooks_keep_their_meaning(nest, float64):
    def inner(hard, soft):
        y = Through.apply(hard, soft).sin()
        if y.requires_grad:
            y.register_hook(lambda gradient: 3 * gradient)
        return y.square().sum()

    loss, x = lambda inner: lambda x: inner((3 * x).round().detach(), x * x), torch.randn(4)
    assert_equal(NESTS[nest](loss(ft.jit(inner)), x), NESTS[nest](loss(inner), x), 1e-9)


@pytest.mark.filterwarnings("ignore:jit.*has changed since the call")
def test_an_old_style_function_reads_its_state_at_each_backward():
    state = {"rate": 1.0}

    class Reversal(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.view_as(x))
        backward = staticmethod(lambda ctx, cotangent: -RATE[0] * state["rate"] * cotangent)

    jitted, x = ft.jit(lambda x: Reversal.apply(x).sum()), leaf()
    for state["rate"], later in ((1.0, 1.0), (2.0, 1.0), (2.0, 5.0)):
        y, RATE[0] = jitted(x), later
        assert_equal(torch.autograd.grad(y, x)[0], torch.full((5,), -later * state["rate"]))


RATE = [1.0]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("wrap", [no_remat, ft.remat])
def test_every_order_sees_the_forward_s_random_numbers(backend, wrap, float64):
    noisy = lambda x: (F.dropout(x.T.sin()).T * x + torch.rand_like(x) * x.cos()).sin().sum()
    jitted, x = ft.jit(wrap(noisy), backend=backend), torch.randn(4, 6)

    def seeded(f):
        return lambda x: (torch.manual_seed(1), penalty(f)(x))[1]

    want = ft.grad(seeded(noisy))(x), torch.rand(1)
    assert_equal((ft.grad(seeded(jitted))(x), torch.rand(1)), want, 1e-9)
    assert_is_gradient(want[0], seeded(jitted), x)


@pytest.mark.parametrize("randomness", ["same", "different"])
@pytest.mark.parametrize("nest", ["vmap(grad)", "grad(vmap)", "vmap(jacrev)", "no batched input", "in jit"])
def test_random_numbers_under_vmap(nest, randomness, float64):
    generator, x = torch.Generator(), torch.randn(3, 8)
    options = {"generator": generator} if torch.__version__ >= "2.12" else {}  # or torch's tracer refuses it
    noisy = lambda x: F.dropout(x.sin()) * torch.rand(8, **options)
    vmap = lambda f: ft.vmap(f, randomness=randomness)
    nests = {
        "vmap(grad)": lambda f: vmap(ft.value_and_grad(lambda x: f(x).sum())),
        "grad(vmap)": lambda f: ft.value_and_grad(lambda x: vmap(f)(x).sum()),
        "vmap(jacrev)": lambda f: vmap(ft.jacrev(f)),
        "no batched input": lambda f: vmap(lambda _: f(x[0])),
        "in jit": lambda f: ft.jit(vmap(ft.value_and_grad(lambda x: f(x).sum()))),
    }
    results = []
    for f in (ft.jit(ft.remat(noisy)), noisy):
        torch.manual_seed(1), generator.manual_seed(2)
        results.append(nests[nest](f)(x))
    assert_equal(*results, 1e-12)


def test_a_derivative_that_draws_other_numbers_is_refused():
    class Noisy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, cotangent: cotangent + torch.rand(()))

    class NoisyAtSecondOrder(Noisy):
        backward = staticmethod(lambda ctx, cotangent: Noisy.apply(cotangent))

    y = ft.jit(ft.remat(lambda x: F.dropout(NoisyAtSecondOrder.apply(x).sin()).sum()))(x := leaf())
    (gradient,) = torch.autograd.grad(y, x, create_graph=True)
    with pytest.raises(ft.RematError, match="other random numbers"):
        gradient.sum().backward()


def test_a_later_backward_sees_the_state_of_the_call(float64):
    model, power = nn.Sequential(nn.Linear(3, 3), nn.Dropout(1.0)).eval(), 3
    weights = {"0.weight": leaf(3, 3)}

    def gradient(wrap):
        nonlocal power
        power, x = 3, torch.ones(3)
        fn = wrap(lambda x: model(x).pow(power).sum())
        model.eval()
        with torch.nn.utils.stateless._reparametrize_module(model, weights):
            y = fn(x)
        power, hook = 5, model[0].register_forward_hook(lambda *_: 0)
        model.train()
        (first,) = torch.autograd.grad(y, weights["0.weight"], create_graph=True)
        second = torch.autograd.grad(first.sin().sum(), weights["0.weight"])
        assert model.training and power == 5 and model[0]._forward_hooks
        hook.remove()
        return second

    assert_equal(gradient(WRAPPERS["remat"]), gradient(no_remat), 1e-9)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_autocast_of_the_forward_pass_holds_in_the_backward(wrapper):
    weight, x = leaf(4, 4), torch.randn(4, 4)
    fn, results = lambda x: (x @ weight).sin() @ weight, []
    for each in (WRAPPERS[wrapper](fn), fn):
        with torch.autocast("cpu", cache_enabled=False):
            y = each(x)
        results.append((y, torch.autograd.grad(y.float().sum(), weight)))
    assert_equal(*results)


def test_missing_derivatives_stay_missing():
    jitted = ft.jit(lambda x, scale: (x * scale.detach(), x.argmax(), x.detach().sin()))
    y, index, constant = jitted(leaf(), leaf())
    assert y.requires_grad and not index.requires_grad and not constant.requires_grad
    loss = lambda z: jitted(z, z.sqrt())[0].sum()  # a zero cotangent for the root would give NaN
    assert_equal(ft.grad(loss)(torch.zeros(2)), torch.zeros(2))
    assert_equal(slope(loss)(torch.zeros(2)), torch.zeros(()))


def test_a_missing_tangent_times_infinity_is_zero():
    f, x = lambda x: (x * torch.tensor([1.0, 2.0])).sum() + 0, torch.tensor([torch.inf, 1.0])
    push = lambda x: ft.jvp(f, (x,), (torch.ones(2),))[1]
    assert_equal(ft.jit(push)(x), push(x))


def test_a_result_that_no_example_changes_is_not_mapped():
    jitted = ft.jit(lambda x, w: (x * w, w.sin()))
    assert ft.vmap(jitted, (0, None), (0, None))(torch.ones(2, 3), torch.ones(3))[1].shape == (3,)


def test_a_state_that_was_detached_inside_needs_no_graph():
    weight, state = leaf(), torch.zeros(5)
    step = ft.jit(lambda state: (state.detach() + weight).sin())
    for _ in range(3):
        (state := step(state)).sum().backward()
    assert weight.grad.isfinite().all()


def test_results_may_be_written_unless_they_are_aliases():
    x = leaf(2, 3)
    jitted = ft.jit(lambda x: ((2 * x).view(-1), x, x[0]))
    doubled, same, row = jitted(inner := x * 1)
    assert same is inner
    assert_equal(torch.autograd.grad(doubled.mul_(2).sum(), x)[0], torch.full((2, 3), 4.0))
    with pytest.raises(RuntimeError, match="inplace"):
        row.add_(1)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_write_to_a_residual_is_noticed(backend):
    weight = leaf(3, 3)
    y = ft.jit(lambda x: (x @ weight).exp().view(-1), backend=backend)(torch.ones(3, 3))
    y.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


@pytest.mark.parametrize("nest", ["value", "backward", "double backward", "grad", "in jit"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_write_happens_once_and_derivatives_see_the_value_before_it(nest, wrapper, float64):
    def fn(x, total):
        y = (x * total.clone()).sin()
        total.add_(1)
        return (y * total.exp()).sum()

    def outcome(fn):
        def loss(x):
            y = fn(x, total := torch.ones(3))
            return y + fn(x, total) * total.sum()

        return NESTS[nest](loss, torch.arange(3.0))

    assert_equal(outcome(WRAPPERS[wrapper](fn)), outcome(fn), 1e-9)


@pytest.mark.filterwarnings("ignore:jit.*also reads as another tensor")
def test_arguments_that_overlap_a_written_one():
    fn = ft.grad(lambda x, a, b: (a.add_(1) * b * x).sum())
    for each in (fn, ft.jit(fn)):
        memory = torch.ones(3)
        assert_equal(each(torch.ones(2), memory[:2], memory[1:]), torch.tensor([4.0, 2.0]))


@pytest.mark.filterwarnings("ignore:jit.*forward_ad must see")
def test_bare_forward_mode_is_right_or_refused():
    jitted, x = ft.jit(torch.sin), leaf()
    y = jitted(x)
    with forward_ad.dual_level():
        assert_equal(forward_ad.unpack_dual(jitted(forward_ad.make_dual(x, x))).tangent, x.cos() * x)
        with pytest.raises(ft.RematError, match="forward_ad"):
            y.backward(forward_ad.make_dual(x, x))


def test_a_backward_that_cannot_be_captured_runs_as_python():
    class Clipped(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, cotangent: cotangent / max(cotangent.norm().item(), 1))

    fn, x = lambda x: Clipped.apply(x).mul(4).sum(), leaf()
    with pytest.warns(
        UserWarning, match=r"cannot be captured.*test_composition.py:\d+.*needs the values"
    ) as caught:
        jitted = ft.jit(fn)
        for _ in range(2):
            assert_equal(torch.autograd.grad(jitted(x), x), torch.autograd.grad(fn(x), x))
    assert len(caught) == 1


def test_a_sparse_gradient():
    table, ids = nn.Embedding(5, 2, sparse=True), torch.tensor([1, 3])
    with pytest.warns(UserWarning, match="sparse"):
        (got,) = torch.autograd.grad(ft.jit(table)(ids).sum(), table.weight)
    assert_equal(got.to_dense(), torch.autograd.grad(table(ids).sum(), table.weight)[0].to_dense())


@torch.library.custom_op("ftcheck_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    RUNS.append(None)
    return x.clone()


counted.register_fake(torch.empty_like)
RUNS = []


def test_an_op_that_is_not_declared_pure_runs_once():
    jitted, x = ft.jit(ft.remat(lambda x: (counted(x.detach()) * x).sum())), leaf()
    with pytest.warns(UserWarning, match="declare_pure"):
        jitted(x).backward()
    assert len(RUNS) == 1


def test_a_call_keeps_no_tensor_alive():
    gc.disable()
    try:
        box = {"weight": leaf()}
        jitted, x = ft.jit(lambda x: (x * box["weight"]).sin().sum()), leaf()
        jitted(x).backward()
        gc.collect()  # the tracer leaves cycles, but only at a capture
        box["weight"], x = leaf(), leaf()
        jitted(x).backward()
        weak = weakref.ref(box.pop("weight")), weakref.ref(x)
        del x
        assert [each() for each in weak] == [None, None]
    finally:
        gc.enable()
