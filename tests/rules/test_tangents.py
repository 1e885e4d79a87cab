"""Tangents that torch's forward mode would drop, or give the wrong dtype."""

import operator

import pytest
import torch
import torch.nn.functional as F
from lines import THIRD_ORDER, disagreements, forward, smooth_line, third_order_disagreements
from support import BACKENDS, assert_equal, no_remat

import ftcheck as ft

OPERATORS = [getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "pow", "mod")]
ARITHMETIC = [
    *(lambda x, op=op: op(x, 0.3) for op in OPERATORS),
    *(lambda x, op=op: op(0.3, x) for op in OPERATORS[:-1]),
    *(lambda x, op=op: op(x.clone(), 0.3) for op in (operator.iadd, operator.imul, operator.itruediv)),
    *(lambda x, op=op: op(x, 0.3) for op in (torch.mul, torch.rsub, torch.xlogy, torch.fmod, torch.copysign)),
    lambda x: torch.add(x, other=x, alpha=0.3),
    lambda x: torch.where(x > 0, x, 0.3),
    lambda x: torch.special.xlog1py(x, 0.3),
    lambda x: torch.ops.aten.mul.Tensor(x, 0.3),
    lambda x: torch.special.xlog1py(0.3, x),
    lambda x: x.clamp(0.3).lerp(x.sin(), 0.3),
]


@pytest.mark.parametrize("fn", ARITHMETIC)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tangent_has_the_dtype_of_its_scalar(fn, dtype, device):
    x = torch.tensor(0.7, dtype=dtype)
    value, tangent = ft.jvp(fn, (x,), (x,))
    assert_equal(value, fn(x))
    assert_equal(tangent, ft.grad(fn)(x) * x, 0.02)
    assert ft.hvp(lambda x: fn(x).sin(), x, x).dtype is ft.jacfwd(fn)(x).dtype is dtype


def trigonometric(mapped):
    """Each one's derivative calls the other."""

    def make(value, slope):
        class Function(torch.autograd.Function):
            generate_vmap_rule = True
            forward = staticmethod(lambda x: value(x))
            jvp = backward = staticmethod(lambda ctx, t: t * slope(*ctx.saved_tensors))

            @staticmethod
            def setup_context(ctx, inputs, output):
                ctx.save_for_forward(*inputs), ctx.save_for_backward(*inputs)

        return Function.apply

    sine, cosine = make(torch.sin, lambda x: cosine(x)), make(torch.cos, lambda x: -sine(x))
    return ft.vmap(sine) if mapped else sine


@pytest.mark.slow
@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("wrap", [no_remat, ft.remat, ft.jit])
def test_a_custom_function_under_two_forward_levels(mapped, wrap, device, float64):
    line, estimates = smooth_line(wrap(trigonometric(mapped)), [torch.randn(3)])
    nests = ["jvp", "jvp jvp", "grad jvp", "jvp grad", "vmap jvp vmap jvp"]
    assert disagreements(line, estimates, nests) == {}
    assert third_order_disagreements(line) == {} and "jvp jvp grad" in THIRD_ORDER


def test_a_custom_function_that_saves_a_slope_and_writes_in_place(device):
    class Exp(torch.autograd.Function):
        forward = staticmethod(lambda x: x.exp())
        setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_forward(inputs[0].exp()))
        jvp = staticmethod(lambda ctx, t: t * ctx.saved_tensors[0])

    class Double(torch.autograd.Function):
        forward = staticmethod(lambda x: x.mul_(2))
        setup_context = staticmethod(lambda ctx, inputs, output: ctx.mark_dirty(*inputs))
        jvp = staticmethod(lambda ctx, t: t.mul_(2))

    assert forward(forward(Exp.apply))(torch.zeros(())) == 1
    assert forward(lambda x: Double.apply(x.clone()))(torch.zeros(())) == 2


@torch.library.custom_op("ftcheck_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


@pytest.mark.parametrize("wrap", [no_remat, ft.remat])
def test_a_custom_op_is_not_taken_for_a_constant(wrap, device):
    with pytest.raises(ft.RematError, match=r"ftcheck_tests.cube.*test_tangents.py.*no forward derivative"):
        forward(wrap(lambda x: x + cube(x)))(torch.ones(2))


def test_no_grad_makes_a_custom_op_a_constant_only_from_inside(device):
    assert forward(lambda x: x * torch.no_grad()(cube.__call__)(x))(torch.tensor(2.0)) == 8
    with torch.no_grad(), pytest.raises(ft.RematError, match="no forward derivative"):
        forward(cube)(torch.ones(2))


def test_a_custom_op_whose_tangent_is_not_needed(device):
    x = torch.tensor([2.0, -1.0])
    for fn in (lambda x: x * cube(x).detach(), lambda x: x * cube(x.detach())):
        assert_equal(forward(fn)(x), x**3)
    assert_equal(forward(lambda x: x * (cube(x) > 0))(x), (x > 0).float())


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="new in torch 2.13")
def test_cross_entropy_in_chunks(float64):
    weight, target, options = torch.randn(5, 3), torch.tensor([1, 4]), torch.nn.LinearCrossEntropyOptions()
    fn = lambda x: F.linear_cross_entropy(x, weight, target, options=options)
    assert disagreements(*smooth_line(fn, [torch.randn(2, 3)])) == {}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("wrap", [no_remat, ft.remat, ft.vmap])
def test_a_graph_refuses_a_lost_tangent_too(wrap, backend):
    cube.register_fake(torch.empty_like)
    jitted = ft.jit(wrap(forward(lambda x: cube(x).sin())), backend=backend)
    for _ in range(2):
        with pytest.raises(ft.RematError, match="no forward derivative"):
            jitted(torch.ones(2))
    assert ft.jit(forward(lambda x: x * cube(x).detach()))(torch.tensor(2.0)) == 8
