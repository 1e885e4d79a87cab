"""What cannot be replayed runs once, and is kept."""

import itertools
import shutil

import pytest
import torch
import torch.nn.functional as F
from measure import held_bytes
from support import MIB, assert_equal, assert_exact, big_leaf, curve, leaf, sines, with_gradient
from torch.autograd import grad
from torch.testing._internal.two_tensor import TwoTensor

import ftcheck as ft

_names = (f"ftcheck_tests::op{i}" for i in itertools.count())
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")


def custom_op(body):
    def op(x: torch.Tensor) -> torch.Tensor:
        return body(x)

    return torch.library.custom_op(next(_names), op, mutates_args=())


def a_custom_op_with_effects(remat):
    calls = []
    noise = custom_op(lambda x: calls.append(1) or torch.rand_like(x))
    return with_gradient(remat(lambda x: (x + noise(x.detach())).sin())), calls


def a_custom_op_that_lies_about_writes(remat):
    double, outside = custom_op(lambda x: x.mul_(2).clone()), torch.ones(5)

    def fn(x):
        inside = x.detach().cos()
        before = (x + inside + outside).sin()
        double(inside), double(outside)
        return before * (x + inside + outside).sin()

    return with_gradient(remat(fn))


def a_custom_op_under_autocast(remat):
    square, x = custom_op(lambda x: x @ x), leaf(3, 3)
    with torch.autocast(x.device.type):
        return remat(square)(x.detach())


def a_sparse_operand(remat):
    adjacency = torch.eye(5).roll(1, 0).to_sparse()
    return with_gradient(remat(lambda x: torch.sparse.mm(adjacency, x.sin()).sin()), 5, 2)


def a_sparse_tensor_that_shares_memory(remat):
    def fn(x):
        values = x.detach().cos()
        sparse = torch.sparse_coo_tensor(torch.arange(5)[None], values, (5,), check_invariants=False)
        sparse.neg_()
        return (x + values).sin()

    return with_gradient(remat(fn))


def a_sparse_gradient(remat):
    table = leaf(6, 2)
    return grad(remat(lambda: F.embedding(torch.tensor([1, 4]), table, sparse=True).sin())().sum(), table)[
        0
    ].to_dense()


def a_jagged_tensor(remat):
    def fn(x):
        return torch.nested.nested_tensor_from_jagged(x.sin(), torch.tensor([0, 2, 5])).sin().cos().values()

    return with_gradient(remat(fn), 5, 2)


def a_strided_nested_tensor(remat):
    fn = lambda x: torch.nested.as_nested_tensor([x[:2].sin(), x[2:]]).relu().to_padded_tensor(0).sin()
    return with_gradient(remat(fn), 5, 2)


def a_wrapper_subclass(remat):
    x = TwoTensor(torch.randn(5), torch.randn(5)).requires_grad_()
    (gradient,) = grad(remat(curve)(x).sum(), x)
    return gradient.a, gradient.b


def a_subclass_writes_to_its_contents(remat):
    def fn(x):
        inside = x.detach().cos()
        before = (x + inside).sin()
        TwoTensor(inside, inside.clone()).mul_(2)
        return before * (x + inside).sin()

    return with_gradient(remat(fn))


def a_torch_function_subclass(remat):
    class Logged(torch.Tensor):
        calls = []  # noqa: RUF012

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            cls.calls.append(func.__name__)
            return super().__torch_function__(func, types, args, kwargs)

    x = leaf()
    y = remat(curve)(x.as_subclass(Logged))
    return grad(y.as_subclass(torch.Tensor).sum(), x), Logged.calls


def a_higher_order_op(remat):
    branch = lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x.exp(),))
    return with_gradient(remat(lambda x: branch(x).sin()))


def shapes_that_depend_on_data(remat):
    return with_gradient(remat(lambda x: x.sin()[x > 0].sin() * x.sum().item()))


def the_meta_device(remat):
    x = leaf(device="meta")
    return grad(remat(lambda x: curve(F.dropout(x)))(x).sum(), x)[0].shape


@pytest.mark.filterwarnings(
    "ignore:The PyTorch API of nested", "ignore:The .grad attribute", "ignore:Sparse invariant"
)
@pytest.mark.parametrize("policy", [ft.save_nothing, ft.save_everything], ids=str)
@pytest.mark.parametrize(
    "program",
    [
        a_custom_op_with_effects,
        a_custom_op_that_lies_about_writes,
        a_custom_op_under_autocast,
        a_sparse_operand,
        a_sparse_tensor_that_shares_memory,
        a_sparse_gradient,
        a_jagged_tensor,
        a_strided_nested_tensor,
        a_wrapper_subclass,
        a_subclass_writes_to_its_contents,
        a_torch_function_subclass,
        a_higher_order_op,
        shapes_that_depend_on_data,
        the_meta_device,
    ],
)
def test_exact(program, policy, device):
    assert_exact(program, lambda fn: ft.remat(fn, policy=policy))


def test_a_custom_op_is_kept_until_it_is_declared_pure(device):
    x, triple = big_leaf(), custom_op(lambda x: x * 3)
    fn = lambda x: (x + triple(x.detach())).sin()
    assert held_bytes(lambda: ft.remat(fn)(x).sum(), device) >= MIB
    ft.declare_pure(triple)
    assert held_bytes(lambda: ft.remat(fn)(x).sum(), device) < 0.1 * MIB
    assert_exact(lambda remat: with_gradient(remat(fn)))


def test_a_false_promise_is_caught_by_verify_or_by_its_shape():
    sizes = iter([5, 1])
    for body, verify, words in (
        (torch.rand_like, True, "verify"),
        (lambda x: x.new_ones(next(sizes)), False, "when recomputed"),
    ):
        op = ft.declare_pure(custom_op(body))
        y = ft.remat(lambda x, op=op: (x + op(x.detach())).sin(), verify=verify)(leaf())
        with pytest.raises(ft.RematError, match=words):
            y.sum().backward()


def test_a_compiled_function_is_compiled_inside_and_stays_so():
    runs = []
    compiled = torch.compile(curve, backend=lambda graph, _: lambda *args: runs.append(1) or graph(*args))
    assert_equal(ft.remat(compiled)(x := leaf()), compiled(x))
    assert len(runs) == 2


@pytest.mark.slow
@needs_compiler
@pytest.mark.filterwarnings("ignore")
def test_inductor_reuses_buffers_unseen(device):
    weight = torch.randn(2, 2, 3, 3)
    compiled = torch.compile(lambda x: F.conv2d(F.dropout(F.conv2d(x.sin(), weight).tanh()), weight))
    assert_exact(lambda remat: with_gradient(remat(lambda x: compiled(x.cos()).sin()), 1, 2, 6, 6))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("transform", [ft.grad, lambda fn: lambda x: ft.hvp(fn, x, x)])
def test_compiling_around_the_transforms_keeps_the_saving(transform):
    torch.compiler.reset()
    x, fn = big_leaf(), transform(ft.remat(lambda x: sines(x).sum()))
    compiled = torch.compile(fn, backend="aot_eager")
    assert_equal(compiled(x), fn(x))
    assert held_bytes(lambda: compiled(x)) == held_bytes(lambda: fn(x))


@pytest.mark.parametrize("kind", ["constant", "parameter", "result"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_saved_tensor_keeps_its_attributes(kind, create_graph, device):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x * weight

        @staticmethod
        def backward(ctx, cotangent):
            x, weight = ctx.saved_tensors
            weight.uses += 1
            return cotangent * weight * weight.shard, cotangent * x

    def program(remat):
        x, w = leaf(), torch.nn.Parameter(torch.randn(5), kind != "constant")
        used = []

        def fn(x):
            used.append(weight := w.cos() if kind == "result" else w)
            weight.shard, weight.uses = 3, 0
            return Scale.apply(x.sin(), weight).sin().sum()

        slope = remat(lambda x: torch.autograd.grad(remat(fn)(x), x, create_graph=create_graph)[0])(x)
        return slope, used[0].uses, create_graph and torch.autograd.grad(slope.sum(), x)

    assert_exact(program)
