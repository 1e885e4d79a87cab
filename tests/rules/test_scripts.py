"""TorchScript under the transforms, once its executor has optimized it, and other code that hides its ops."""

import pytest
import torch
import torch.nn.functional as F
from lines import disagreements, scalar_line, smooth_line, third_order_disagreements
from support import assert_equal, no_remat
from torch import nn

import ftcheck as ft

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings(
        "ignore:`torch.jit", "ignore:There is a performance drop", "ignore:Converting a tensor"
    ),
]
SOURCE = "def radial(r):\n    return torch.exp(-r * r) * r\n"


class Radial(nn.Module):
    def __init__(self, has_a_norm=False):
        super().__init__()
        self.width = nn.Parameter(torch.rand(3))
        self.norm = nn.LayerNorm(3) if has_a_norm else nn.Identity()

    def forward(self, r):
        return self.norm(torch.exp(-r * r * self.width) * r)

    @torch.jit.export
    def other(self, r):
        return torch.exp(-r * r) * r


def warm(fn):
    for _ in range(3):
        fn(torch.ones(3, requires_grad=True)).sum().backward()
    return fn


SCRIPTS = {
    "function": lambda: torch.jit.CompilationUnit(SOURCE).radial,
    "module": lambda: torch.jit.script(Radial()),
    "method": lambda: torch.jit.script(Radial()).other,
    "traced": lambda: torch.jit.trace(Radial(), torch.ones(3)),
}


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("nest", ["jvp", "jvp grad", "grad grad", "backward grad", "grad vmap grad"])
def test_a_warm_script_has_every_derivative(script, nest):
    fn, points = warm(SCRIPTS[script]()), [torch.rand(3)]
    line, estimates = smooth_line(fn, points)
    for wrap in (no_remat, no_remat, no_remat, ft.remat):  # it would warm up in a transform too
        assert disagreements(scalar_line(wrap(fn), points), estimates, [nest]) == {}
    warm(fn)
    assert disagreements(line, estimates, [nest]) == {}


def test_a_script_that_cannot_be_found_is_refused():
    unit = torch.jit.CompilationUnit(SOURCE)
    fn = warm(lambda r: unit.radial(r))
    with pytest.raises(ft.RematError, match=r"optimized TorchScript.*Keep it in a variable"):
        ft.hessian(fn)(torch.ones(3))
    assert ft.grad(torch.sin)(torch.zeros(())) == 1


def test_a_norm_in_a_script_is_right_or_refused():
    module, x = Radial(has_a_norm=True), torch.rand(3)
    scripted = warm(torch.jit.script(module))
    for nest in (ft.hessian, lambda fn: ft.jacrev(ft.jacrev(fn))):
        assert_equal(nest(scripted)(x), nest(module)(x), 1e-9)
    for nest in (lambda fn: ft.jacfwd(ft.jacfwd(fn)), lambda fn: ft.jacrev(ft.hessian(fn))):
        nest(module)(x)
        with pytest.raises(ft.RematError, match=r"TorchScript at .* calls aten.native_layer_norm"):
            nest(scripted)(x)


def test_a_subclass_with_its_own_torch_function_gets_the_corrections():
    seen = []

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    gain = torch.rand(3).as_subclass(Logged)
    line, estimates = smooth_line(lambda x: F.layer_norm(x, (3,), gain), [torch.rand(3)])
    assert disagreements(line, estimates, ["grad jvp", "jvp jvp"]) | third_order_disagreements(line) == {}
    assert F.layer_norm in seen


def test_an_inner_gradient_for_a_tensor_from_outside_is_refused():
    model = nn.Linear(2, 1)

    def outer(x, outside=model.weight):
        inner = (x @ outside.T).square().sum()
        return torch.autograd.grad(inner, outside, create_graph=True, materialize_grads=True)[0].sum()

    x = torch.ones(1, 2, requires_grad=True)
    for fn in (outer, lambda x: ft.grad(lambda y: outer(y, x))(2 * x).sum()):
        with pytest.raises(ft.RematError, match=r"from outside the transform.*from_autograd"):
            ft.grad(fn)(x)
    assert_equal(ft.grad(ft.from_autograd(outer))(x), torch.autograd.grad(outer(x), x)[0], 1e-12)


def test_plain_autograd_is_refused_only_once_it_takes_a_scripted_norm_too_far():
    module, x = Radial(has_a_norm=True), torch.rand(3)
    scripted = torch.jit.script(module)
    assert_equal(ft.jacfwd(scripted)(x), ft.jacfwd(module)(x), 1e-9)
    for nest in (ft.jacfwd, ft.hessian, lambda fn: ft.jacrev(ft.jacrev(fn))):
        result = nest(scripted)(x)
        with pytest.raises(ft.RematError, match=r"TorchScript at .* calls aten.native_layer_norm"):
            result.sum().backward()


@pytest.mark.parametrize("jacobian", [ft.jacfwd, ft.jacrev])
def test_a_scripted_solve_is_refused_under_two_vmaps(jacobian):
    solve, a = lambda a: torch.linalg.solve(a, a[0]), torch.eye(2) + torch.rand(3, 2, 2) / 3
    scripted = torch.jit.trace(solve, a[0])
    assert_equal(jacobian(scripted)(a[0]), jacobian(solve)(a[0]), 1e-9)
    with pytest.raises(ft.RematError, match=r"TorchScript at .* calls aten._linalg_solve_ex"):
        ft.vmap(jacobian(scripted))(a)


class Frozen(nn.Module):
    def forward(self, x):
        with torch.no_grad():
            return x.cos()


def test_a_hessian_stops_at_no_grad_around_a_script_and_refuses_one_inside():
    teacher, x = torch.jit.script(Radial()), torch.rand(3)
    loss = lambda target: lambda x: (x - target(x)).square().sum()
    assert_equal(ft.hessian(loss(torch.no_grad()(lambda x: teacher(x))))(x), 2 * torch.eye(3))
    with pytest.raises(ft.RematError, match="has a no_grad"):
        ft.hessian(loss(torch.jit.script(Frozen())))(x)


@pytest.mark.parametrize("outer", [ft.jacfwd, ft.jacrev])
def test_data_is_a_constant_at_every_order(outer):
    x = torch.rand(3)
    assert_equal(outer(ft.grad(lambda x: (x.sin().data * x).sum()))(x), torch.zeros(3, 3))
