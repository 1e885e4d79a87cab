"""Arguments and results that are not plain pytrees."""

import dataclasses
import types

import pytest
import torch
from support import assert_equal, logged

import ftcheck as ft


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    weight: object


class Plain:
    def __init__(self, weight):
        self.weight, self.label = weight, "plain"


class Row(list):
    pass


HOLDERS = [Frozen, Plain, lambda weight: types.SimpleNamespace(weight=weight)]


@pytest.mark.parametrize("holder", [*HOLDERS, Row])
@pytest.mark.parametrize("differentiate", [ft.grad, ft.jacfwd, lambda f: lambda p: ft.hvp(f, p, p)])
def test_an_object_is_never_its_own_derivative(holder, differentiate):
    x = torch.ones(2)
    with pytest.raises(TypeError, match=r"\['layer'\] is a \w+ with tensors inside.*register"):
        differentiate(lambda p: p["x"].sum())({"layer": holder([x]), "x": x})


def test_the_advice_on_registering_works():
    @dataclasses.dataclass
    class Layer:
        weight: torch.Tensor

    torch.export.register_dataclass(Layer)
    assert_equal(ft.grad(lambda p: p.weight.square().sum())(Layer(torch.ones(2))).weight, torch.full((2,), 2.0))


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_constant_passes_through(holder):
    x, constant, settings = torch.ones(2), holder(torch.tensor([2.0, 3.0])), holder(0.5)
    loss = lambda p, constant: ((p["x"] * constant.weight).sum(), constant)
    gradients, aux = ft.grad(loss, has_aux=True)({"x": x, "settings": settings}, constant)
    assert aux is constant and gradients["settings"] is settings
    assert_equal(gradients["x"], constant.weight)


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_result_gives_up_its_tensors(holder):
    x = torch.tensor([1.0, 2.0])
    fn = lambda x: holder({"inner": holder(x * x)})
    inside = lambda result: result.weight["inner"].weight.tolist()
    assert inside(ft.vmap(fn, chunk_size=1)(x)) == [1, 4]
    assert [inside(each) for each in ft.jvp(fn, (x,), (x,))] == [[1, 4], [2, 8]]
    assert inside(ft.jacrev(fn)(x)) == inside(ft.jacfwd(fn)(x)) == [[2, 0], [0, 4]]
    assert inside(ft.vmap(ft.grad(lambda x: (x, fn(x)), has_aux=True))(x)[1]) == [1, 4]


@pytest.mark.parametrize("mode", ["reverse", "mixed"])
def test_aux_inside_an_object_has_its_derivative(mode):
    inner = ft.grad(lambda x: (x.sum(), Frozen(x * x)), has_aux=True, mode=mode)
    assert ft.grad(lambda x: inner(x)[1].weight)(torch.tensor(3.0)) == 6
    model = torch.nn.Linear(1, 1)
    assert ft.grad(lambda x: (model(x)[0], model), has_aux=True, mode=mode)(torch.ones(1))[1] is model


def test_a_result_that_cannot_be_rebuilt_is_refused():
    with pytest.raises(TypeError, match=r"output is a Row.*register"):
        ft.vmap(lambda x: Row([x]))(torch.ones(2))
    with pytest.raises(TypeError, match="output is a Normal"):
        ft.vmap(lambda x: torch.distributions.Normal(x, 1, validate_args=False))(torch.ones(2))
    with pytest.raises(TypeError, match=r"output.label is a Plain"):
        ft.vmap(lambda x: setattr(plain := Plain(x), "label", plain) or plain)(torch.ones(2))
    output, pullback = ft.vjp(lambda x: Frozen(x * 2), torch.ones(2))
    with pytest.raises(TypeError, match=r"cotangents is a Frozen.*register"):
        pullback(output)


def test_out_dims_may_be_a_tuple_for_one_output():
    x = torch.randn(2, 3)
    assert_equal(ft.vmap(torch.sin, out_dims=(1,))(x), x.sin().T)


@pytest.mark.filterwarnings("ignore")
def test_vmap_over_a_nested_tensor():
    parts = [torch.randn(2), torch.randn(3)]
    assert_equal(list(ft.vmap(torch.sin)(torch.nested.nested_tensor(parts)).unbind()), [x.sin() for x in parts])


@pytest.mark.parametrize("vmap", [ft.vmap, torch.vmap])
@pytest.mark.parametrize("jit_is_outside", [False, True])
def test_importing_tensordict_does_not_stop_the_capture_of_a_vmap(vmap, jit_is_outside, monkeypatch):
    tensordict = pytest.importorskip("tensordict")
    for module in tensordict.base, tensordict.utils:
        for name in [name for name in vars(module) if name.endswith("_MEMO")]:
            monkeypatch.setattr(module, name, {})  # as they are in a new process
    fn, x = logged(lambda x: (x.sin(), x.cos())), torch.randn(3)
    mapped = ft.jit(vmap(fn)) if jit_is_outside else vmap(ft.jit(fn))
    mapped(x)
    fn.log.clear()
    assert_equal((mapped(x), fn.log), ((x.sin(), x.cos()), []))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dims", [{}, {"in_dims": 1, "out_dims": 1}, {"chunk_size": 3}, {"out_dims": 1}])
def test_a_tensordict_has_the_batch_size_that_torch_gives_it(dims):
    make = pytest.importorskip("tensordict").TensorDict
    given, seen = (
        make({"a": torch.randn(4, 3, 3), "n": make({"b": torch.ones(4, 3, 5)}, [4, 3, 5])}, [4, 3]),
        [],
    )
    fn = lambda td: seen.append((td.batch_size, td["n"].batch_size)) or td * 2
    got, want = ft.vmap(fn, **dims)(given), torch.vmap(fn, **(dims | {"chunk_size": None}))(given)
    assert len(set(seen)) == 1 and (got == want).all()
    assert (got.batch_size, got["n"].batch_size) == (want.batch_size, want["n"].batch_size)
