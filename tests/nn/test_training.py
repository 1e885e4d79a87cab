"""remat_modules and zero_grad, and BatchNorm and optimizers under the transforms."""

import copy
import gc
import inspect
import io
import weakref

import pytest
import torch
from measure import held_bytes, peak_bytes
from support import MIB, assert_equal, assert_is_gradient, leaf, no_remat
from torch import nn
from torch.func import functional_call

import ftcheck as ft


def network():
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()) for _ in range(3))
    )


def is_block(name, module):
    return name.isdigit()


def held_activations(model):
    x = torch.randn(MIB // 256, 64)
    return round(held_bytes(lambda: model(x).sum()) / MIB)


def pickled(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("where", [is_block, nn.Sequential, (nn.Sequential, nn.Conv1d), [nn.Sequential]])
def test_it_saves_memory_and_changes_nothing_else(where):
    model, x, calls = network(), torch.randn(2, 64), []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    looks = lambda: (list(model.state_dict()), repr(model), inspect.signature(model[0].forward))
    gradients = lambda: torch.autograd.grad(model(x).sum(), list(model.parameters()))
    before, want = looks(), gradients()
    handle = ft.remat_modules(model, where)
    assert_equal(gradients(), want)
    assert looks() == before and isinstance(model[0], nn.Sequential) and calls == [1, 1]
    assert held_activations(model) <= 2
    handle.remove(), handle.remove()
    assert held_activations(model) == 6 and type(model[0]) is nn.Sequential


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_independent(duplicate):
    model = network()
    handle = ft.remat_modules(model, is_block, policy=ft.save_ops(torch.ops.aten.sin))
    copied = duplicate(model)
    handle.remove()
    assert held_activations(copied) == 2
    copied(torch.ones(64)).sum().backward()
    assert all(p.grad is not None for p in copied.parameters()) and all(
        p.grad is None for p in model.parameters()
    )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
@pytest.mark.parametrize("wrap", [ft.remat, ft.remat_sequential])
def test_remat_modules_over_a_wrapped_module_copies_and_pickles(wrap, duplicate):
    model, x = nn.Sequential(*map(wrap, network())), torch.ones(64)
    ft.remat_modules(model, is_block, policy=ft.save_everything)
    copied = duplicate(model)
    assert_equal(copied(x), model(x))
    assert [type(each) for each in copied] == [type(each) for each in model]
    assert held_activations(copied) == held_activations(model) < 6


@pytest.mark.parametrize("wrap", [ft.remat, lambda layer: (ft.remat_modules(layer, nn.Linear), layer)[1]])
def test_a_module_with_its_own_way_to_copy_keeps_its_remat(wrap):
    layer = wrap(nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)))
    copied, x = copy.deepcopy(layer), leaf(3)
    assert_equal(copied(x), layer(x))
    assert "Linear.forward" in str(ft.explain(copied, x))
    assert not set(map(id, copied.parameters())) & set(map(id, layer.parameters()))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_module_that_refers_to_itself_copies_as_one(duplicate):
    model = network()
    model[0].owner = [model[0]]
    ft.remat_modules(model, is_block)
    copied = duplicate(model)
    assert copied[0].owner[0] is copied[0]


def test_applying_it_again_replaces_the_policy():
    model = network()
    first = ft.remat_modules(model, is_block)
    second = ft.remat_modules(model, type(model[0]), policy=ft.save_everything)
    assert held_activations(model) == 6
    second.remove()
    assert held_activations(model) == 2
    first.remove()
    assert held_activations(model) == 6


def test_under_functional_call(device):
    model, x = network(), torch.randn(3, 64)
    params = {name: 2 * p.detach() for name, p in model.named_parameters()}
    loss = lambda p, x: functional_call(model, p, x).sum()
    want = torch.vmap(torch.func.grad(loss), (None, 0))(params, x)
    ft.remat_modules(model, is_block)
    assert_equal(ft.vmap(ft.grad(loss), (None, 0))(params, x), want)


def test_the_model_is_freed_without_the_collector():
    model = network()
    ft.remat_modules(model, is_block)
    weight = weakref.ref(model[0][0].weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "model, where, error, words",
    [
        (network(), nn.Conv2d, ValueError, r"Sequential \(4\), Linear \(6\), Tanh \(6\)"),
        (network(), "Linear", TypeError, "where must be"),
        (network(), nn.Tanh(), TypeError, "where must be"),
        (nn.ModuleList([nn.Tanh()]), nn.ModuleList, ValueError, "has no forward"),
        (torch.sin, nn.Tanh, TypeError, "model must be"),
    ],
)
def test_bad_input(model, where, error, words):
    with pytest.raises(error, match=words):
        ft.remat_modules(model, where)


@pytest.mark.parametrize(
    "pick", [lambda m: m, lambda m: m.parameters(), lambda m: {"all": [dict(m.named_parameters()), None]}]
)
def test_zero_grad_takes_modules_iterators_and_pytrees(pick):
    model = nn.Linear(2, 2)
    model(torch.ones(2)).sum().backward()
    gradient = model.weight.grad
    ft.zero_grad(pick(model), set_to_none=False)
    assert model.weight.grad is gradient and not gradient.any()
    ft.zero_grad(pick(model))
    assert model.weight.grad is None and model.bias.grad is None


@pytest.mark.parametrize("shape", [lambda g: g, lambda g: g.view(-1)], ids=["result", "view"])
def test_zero_grad_frees_a_gradients_graph(shape):
    p = leaf(MIB // 4)

    def run():
        p.grad = shape(torch.autograd.grad(p.sin().sin().sum(), p, create_graph=True)[0])
        ft.zero_grad(p, set_to_none=False)

    assert held_bytes(run) < 1.1 * MIB and not p.grad.requires_grad and not p.grad.any()


def test_zero_grad_rejects_what_has_no_gradients():
    with pytest.raises(TypeError, match="params must be"):
        ft.zero_grad("model")


def batch_norm_problem():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh())
    ft.remat_modules(model, nn.Sequential)
    return model, {name: p.detach() for name, p in model.named_parameters()}, torch.randn(2, 6, 3)


def test_batch_norm_trains_with_its_buffers_as_arguments(device):
    model, params, x = batch_norm_problem()
    buffers = {name: torch.stack([b, b]) for name, b in model.named_buffers()}
    loss = lambda p, buffers, x: functional_call(model, (p, buffers), x).sin().sum()
    got = ft.vmap(ft.grad(loss), (None, 0, 0))(params, buffers, x)
    model(x[1]).sin().sum().backward()
    assert_equal({k: v[1] for k, v in got.items()}, {k: p.grad for k, p in model.named_parameters()}, 1e-5)
    assert_equal({k: v[1] for k, v in buffers.items()}, dict(model.named_buffers()), 1e-6)


@pytest.mark.parametrize("transform", [ft.grad, ft.vmap, ft.jacfwd])
def test_batch_norm_with_captured_buffers_says_how(transform):
    model, _, x = batch_norm_problem()
    with pytest.raises(ft.RematError, match="pass the buffers as an argument"):
        transform(lambda x: model(x).sum())(x if transform is ft.vmap else x[0])


@pytest.mark.filterwarnings("ignore")
def test_torchopt_inside_and_torch_optim_outside(float64):
    torchopt = pytest.importorskip("torchopt")
    adam, x = torchopt.adam(lr=0.1, eps_root=1e-8), torch.randn(6, 3)
    loss = ft.remat(lambda p, weights: (x @ p["w"]).tanh().square() @ weights)

    @ft.remat
    def step(params, state, weights):
        updates, state = adam.update(ft.grad(loss)(params, weights), state, inplace=False)
        return torchopt.apply_updates(params, updates, inplace=False), state

    def meta_loss(weights):
        params = {"w": torch.ones(3)}
        state = adam.init(params)
        for _ in range(3):
            params, state = step(params, state, weights)
        return params["w"].sin().sum()

    weights = torch.rand(6)
    before, weights.grad = ft.value_and_grad(meta_loss)(weights)
    assert_is_gradient(weights.grad, meta_loss, weights)
    torch.optim.SGD([weights], lr=0.01).step()
    assert meta_loss(weights) < before


@pytest.mark.parametrize("wrap", [ft.remat, lambda model: (ft.remat_modules(model, nn.LazyLinear), model)[1]])
def test_a_lazy_module_keeps_its_remat(wrap):
    model = wrap(nn.LazyLinear(2))
    model(torch.ones(3))
    assert isinstance(model, nn.Linear) and "Linear.forward" in str(ft.explain(model, leaf(3)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("prepare", [torch.jit.script, lambda model: torch.compile(model, backend="eager")])
def test_scripted_and_compiled_modules_can_be_wrapped(prepare):
    assert held_activations(ft.remat(prepare(network()))) == 0


@pytest.mark.filterwarnings("ignore")
def test_remat_around_a_torchopt_step_is_exact_and_saves_memory():
    torchopt = pytest.importorskip("torchopt")
    x = torch.randn(1024, 64)

    def meta_gradient(remat):
        torch.manual_seed(1)
        model, weights = network(), torch.ones(1024, requires_grad=True)
        optimizer = torchopt.MetaAdam(model, lr=0.01, eps_root=1e-8)
        step = remat(lambda: optimizer.step(model(x).square().mean(1) @ weights))
        for _ in range(6):
            step()
        return torch.autograd.grad(model(x).sum(), weights)

    assert_equal(meta_gradient(ft.remat), meta_gradient(no_remat), 1e-6)
    assert peak_bytes(lambda: meta_gradient(ft.remat)) < 0.5 * peak_bytes(lambda: meta_gradient(no_remat))


class CopiesItself(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_forward_hook(self.check)

    def check(self, module, args, output):
        assert module is self

    def forward(self, x):
        return super().forward(x).sin().sin()

    def __deepcopy__(self, memo):
        copied = memo[id(self)] = object.__new__(type(self))
        vars(copied).update(copy.deepcopy(vars(self), memo))
        return copied

    def __reduce__(self):
        return CopiesItself, ()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_class_with_its_own_way_to_copy_keeps_remat(duplicate):
    ft.remat_modules(model := CopiesItself(), CopiesItself)
    copied, x = duplicate(model), leaf(MIB // 8, 2)
    assert held_bytes(lambda: copied(x).sum()) < 0.1 * MIB


def test_a_shallow_copy_of_a_wrapped_module_shares_its_state():
    copied = copy.copy(ft.remat(model := nn.Dropout()))
    model.eval()
    assert not copied.training
