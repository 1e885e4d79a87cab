"""A module as a function writes to nothing, and its running statistics have derivatives."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, assert_is_gradient, no_remat, rotated
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.checkpoint import checkpoint

import ftcheck as ft

pytestmark = pytest.mark.usefixtures("float64")


class Average(nn.Module):
    """It writes to one buffer, and replaces another."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("calls", torch.tensor(0), persistent=False)

    def forward(self, x):
        if self.training:
            self.mean.add_(x.mean()).div_(2)
            self.calls = self.calls + 1
        return x - self.mean


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x):
        return self.norm(self.norm(x).sin())


LAYERS = {
    "batch": lambda: nn.BatchNorm1d(4),
    "instance": lambda: nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
    "twice": Twice,
    "own": Average,
}
OTHERS = {
    "cumulative": lambda: nn.BatchNorm1d(4, momentum=None),
    "spectral": lambda: spectral_norm(nn.Conv1d(4, 4, 1)),
}


def network(layer):
    model = nn.Sequential(nn.Conv1d(2, 4, 1), (LAYERS | OTHERS)[layer](), nn.Tanh(), nn.Conv1d(4, 1, 1))
    model[0].bias.requires_grad_(False)
    return model


@pytest.mark.parametrize("layer", LAYERS | OTHERS)
def test_it_does_what_the_module_would_and_writes_to_nothing(layer, device):
    twin, xs = copy.deepcopy(model := network(layer)), torch.randn(2, 5, 2, 3)
    apply, params, buffers = ft.as_function(model)
    before, first = copy.deepcopy((model.state_dict(), params, buffers)), buffers
    model.eval()
    for x in xs:
        output, buffers = apply(params, buffers, x)
        assert_equal((output, buffers), (twin(x), dict(twin.named_buffers())), 1e-12)
    assert_equal((model.state_dict(), params, first), before)
    assert (
        "0.bias" not in params and not model[1].training and not any(p.requires_grad for p in params.values())
    )


FORMS = {
    "unrolled": (no_remat, no_remat, "reverse"),
    "remat": (no_remat, ft.remat, "reverse"),
    "rolled": (no_remat, partial(ft.jit, strict=True), "reverse"),
    "budget": (partial(ft.jit, budget="1MB"), no_remat, "reverse"),
    "mixed": (no_remat, no_remat, "mixed"),
}


@rotated(form=FORMS, layer=LAYERS)
def test_a_meta_gradient_follows_the_statistics_of_each_task(form, layer):
    (outer, inner, mode), model, held_out = FORMS[form], network(layer), torch.randn(5, 2, 3)
    (train, params, buffers), (test, _, _) = ft.as_function(model), ft.as_function(model.eval())

    def loss(params, buffers, x):
        output, buffers = train(params, buffers, x)
        return output.sin().sum(), buffers

    def step(mode, carry, x):
        gradients, buffers = ft.grad(loss, has_aux=True, mode=mode)(*carry, x)
        return ({name: carry[0][name] - 0.05 * gradients[name] for name in params}, buffers), None

    task = lambda step, xs: test(*ft.scan(step, (params, buffers), xs)[0], held_out)[0].square().sum()
    tasks = torch.randn(2, 3, 5, 2, 3)
    got = outer(ft.grad(lambda tasks: ft.vmap(partial(task, inner(partial(step, mode))))(tasks).sum()))(tasks)
    assert_is_gradient(got, lambda tasks: sum(task(partial(step, "reverse"), xs) for xs in tasks), tasks)


@pytest.mark.parametrize("wrap", [no_remat, ft.jit])
def test_the_statistics_have_derivatives_in_every_mode(wrap):
    model, x = network("batch"), torch.randn(5, 2, 3)
    (train, params, buffers), (test, _, _) = ft.as_function(model), ft.as_function(model.eval())
    f = wrap(lambda x: test(params, train(params, buffers, x)[1], torch.ones(5, 2, 3))[0].sum())
    (by_autograd,) = torch.autograd.grad(f(leaf := x.clone().requires_grad_()), leaf)
    assert_is_gradient(by_autograd, f, x)
    assert_equal([ft.jacfwd(f)(x), torch.func.grad(f)(x), torch.func.jacfwd(f)(x)], [by_autograd] * 3, 1e-10)
    assert_is_gradient(ft.hvp(f, x, x), lambda y: (ft.grad(f)(y) * x).sum(), x)


def test_a_jitted_apply_keeps_its_mode():
    model, x = nn.Sequential(nn.Dropout(1.0), nn.Linear(2, 2)), torch.ones(2)
    (train, params, _), (test, _, _) = ft.as_function(model), ft.as_function(model.eval())
    both = ft.jit(lambda x: (train(params, {}, x)[0], test(params, {}, x)[0]), strict=True)
    for is_training in (True, False, True):
        model.train(is_training)
        assert_equal(both(x), (model[1].bias, model[1](x)))
        assert_equal(ft.jit(train, strict=True)(params, {}, x)[0], model[1].bias)


def test_a_jitted_block_does_not_hide_its_statistics():
    model, x = network("batch"), torch.randn(5, 2, 3)
    ft.remat_modules(model, nn.BatchNorm1d, jit="eager")
    apply, params, buffers = ft.as_function(model)
    f = lambda x: apply(params, buffers, x)[1]["1.running_var"].sum()
    with pytest.warns(UserWarning, match="as_function"):
        assert_is_gradient(ft.grad(f)(x), f, x)
    assert_is_gradient(ft.jit(ft.grad(f), strict=True)(x), f, x)


@pytest.mark.parametrize("max_norm", [None, 0.5])
def test_tied_weights_stay_tied(max_norm):
    model, ids = (
        nn.Sequential(nn.Embedding(5, 3, max_norm=max_norm), nn.Linear(3, 5, bias=False)),
        torch.arange(3),
    )
    model[1].weight = model[0].weight
    twin, before = copy.deepcopy(model), model[0].weight.clone()
    apply, params, buffers = ft.as_function(model)
    got = ft.grad(lambda params: apply(params, buffers, ids)[0].sin().sum())(params)
    assert_equal(got, {"0.weight": torch.autograd.grad(twin(ids).sin().sum(), twin[0].weight)[0]}, 1e-12)
    assert_equal(model[0].weight, before)


def test_keywords_may_have_the_names_of_its_own_arguments():
    class Echo(nn.Module):
        def forward(self, params, buffers):
            return params + buffers

    apply, params, buffers = ft.as_function(Echo())
    assert apply(params, buffers, params=1, buffers=2) == (3, {})


def test_mistakes():
    apply, params, buffers = ft.as_function(nn.BatchNorm1d(2))
    for words, given in {
        r"params\['bias'\] is missing": ({"weight": params["weight"]}, buffers),
        r"params\['gain'\] is not among": (params | {"gain": params["weight"]}, buffers),
        r"params\['bias'\] has shape \[1\]": (params | {"bias": torch.ones(1)}, buffers),
        "buffers must be a dict": (params, torch.ones(3, 2)),
    }.items():
        with pytest.raises(TypeError, match=words):
            apply(*given, torch.ones(3, 2))
    with pytest.raises(TypeError, match=r"must be an nn\.Module"):
        ft.as_function(torch.sin)
    with pytest.raises(ValueError, match="Call it once"):
        ft.as_function(nn.LazyLinear(1))


def test_a_submodule_that_is_registered_twice_is_left_as_it_was():
    block, x = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), torch.randn(4, 2)
    twin = copy.deepcopy(model := nn.Sequential(block, nn.Tanh(), block))
    (apply, params, buffers), own = ft.as_function(model), [*model.parameters(), *model.buffers()]
    loss = lambda params: ((result := apply(params, buffers, x))[0].sin().sum(), result[1])
    gradients, new_buffers = ft.grad(loss, has_aux=True)(params)
    want = torch.autograd.grad(twin(x).sin().sum(), [*twin.parameters()])
    assert_equal((tuple(gradients.values()), new_buffers), (want, dict(twin.named_buffers())), 1e-10)
    assert list(map(id, own)) == list(map(id, [*model.parameters(), *model.buffers()])) and not own[-1]


class Custom(nn.Module):
    def __init__(self, forward, **buffers):
        super().__init__()
        self.linear, self.run = nn.Linear(2, 2), forward
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, x):
        return self.run(self, x)


def test_statistics_may_have_any_name():
    normalize = lambda self, x: F.batch_norm(x, self.centre, self.spread, training=self.training)
    apply, params, buffers = ft.as_function(Custom(normalize, centre=torch.zeros(2), spread=torch.ones(2)))
    f, xs = lambda x: apply(params, buffers, x)[1]["spread"].sum(), torch.randn(2, 4, 2)
    assert_is_gradient(ft.vmap(ft.grad(f))(xs)[0], f, xs[0])


def test_a_jitted_block_with_no_norm_stays_captured():
    model = Custom(lambda self, x: self.linear(x) * self.gain, gain=torch.ones(2))
    model.linear = ft.jit(model.linear, strict=True)
    apply, params, buffers = ft.as_function(model)
    assert ft.grad(lambda params: apply(params, buffers, torch.ones(2))[0].sum())(params)["linear.bias"].all()


@pytest.mark.parametrize("reentrant", [False, True])
def test_torchs_checkpoint_is_refused(reentrant):
    apply, params, buffers = ft.as_function(
        Custom(lambda self, x: checkpoint(self.linear, x, use_reentrant=reentrant))
    )
    with pytest.raises(ft.RematError, match="remat_modules"):
        apply(params, buffers, torch.ones(2, requires_grad=True))


def test_a_buffer_that_the_first_call_makes_is_refused():
    model = Custom(lambda self, x: setattr(self, "table", x * 2), table=None)
    apply, params, buffers = ft.as_function(model)
    with pytest.raises(ft.RematError, match="new buffer, 'table'"):
        apply(params, buffers, torch.ones(2))
    assert model.table is None
