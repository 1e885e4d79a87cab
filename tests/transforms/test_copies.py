"""A transform of a bound method copies and pickles as that method does."""

import copy
import pickle

import pytest
import torch
from measure import held_bytes
from support import MIB, assert_equal, leaf
from torch import fx, nn

import ftcheck as ft

X = torch.arange(1.0, 4.0)
COPIES = pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))], ids=["deepcopy", "pickle"]
)
NAMES = "remat jit vmap grad value_and_grad jacrev jacfwd hessian from_autograd"
TRANSFORMS = {
    **{name: getattr(ft, name) for name in NAMES.split()},
    "nested": lambda fn: ft.jit(ft.grad(ft.remat(fn, policy=ft.save_matmuls))),
    "by keyword": lambda fn: ft.vmap(fn=fn, chunk_size=2),
    "as a decorator": ft.remat(policy=ft.save_matmuls),
}


class Model(nn.Module):
    def __init__(self, transform, name="wrapped", weight=1.0):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(weight))
        setattr(self, name, transform(self.loss))

    def loss(self, x):
        return (self.weight * x).sin().sum()


@pytest.mark.slow
@COPIES
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", ["wrapped", "loss"])
def test_a_copy_uses_its_own_weights(transform, name, duplicate):
    model, other = Model(TRANSFORMS[transform], name), Model(TRANSFORMS[transform], name, 3.0)
    before, copied = getattr(model, name)(X), duplicate(model)
    copied.load_state_dict(other.state_dict())
    assert_equal([getattr(each, name)(X) for each in (copied, model)], [getattr(other, name)(X), before])


@COPIES
def test_attributes_are_copied_too(duplicate):
    (model := Model(ft.grad)).wrapped.tag = [1]
    assert duplicate(model).wrapped.tag == [1] and copy.copy(model.wrapped) is model.wrapped


class Equilibrium(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(2.0))
        self.solve = ft.custom_root(self.residual)(self.solve)
        self.scale = ft.custom_jvp(self.scale)
        self.scale.defjvp(self.rule)

    def residual(self, z, x):
        return self.weight * z - x

    def solve(self, z, x):
        return x / self.weight

    def scale(self, x):
        return x * self.weight**2

    def rule(self, primals, tangents):
        return self.scale(*primals), tangents[0] * self.weight**3


@COPIES
def test_custom_rules_follow_the_copy(duplicate):
    copied = duplicate(Equilibrium())
    nn.init.constant_(copied.weight, 4.0)
    value, gradient = ft.value_and_grad(lambda x: copied.scale(copied.solve(X, x)).sum())(X)
    assert_equal((value, gradient), (4 * X.sum(), torch.full((3,), 16.0)), 1e-5)


@ft.custom_jvp
def rounded(x):
    return x.round()


@ft.jit
@ft.remat
def decorated(x):
    return x.sin()


@COPIES
@pytest.mark.parametrize("fn", [decorated, rounded])
def test_a_decorated_function_pickles_by_its_name(fn, duplicate):
    assert duplicate(fn) is fn


@COPIES
@pytest.mark.parametrize("jit", [None, "eager"])
def test_a_graph_module_keeps_its_own_way_to_copy_and_keeps_remat(jit, duplicate):
    model = nn.Sequential(fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Tanh())))
    x = leaf(MIB // 8, 2)
    ft.remat_modules(model, fx.GraphModule, jit=jit)
    copied = duplicate(model)
    assert_equal(copied(x), model(x))
    assert held_bytes(lambda: copied(x).sum()) < 0.1 * MIB
    assert not {*map(id, copied.parameters())} & {*map(id, model.parameters())}
