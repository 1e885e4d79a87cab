"""Each pass on its own: it keeps a graph's meaning, and leaves its argument alone."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from measure import op_count
from support import assert_equal
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

import ftcheck as ft
from ftcheck._graph.callees import CALL
from ftcheck._graph.executable import executable_of
from ftcheck._graph.graph import graph_of
from ftcheck._graph.options import Options
from ftcheck._graph.passes import nodes
from ftcheck._graph.passes.draws import isolate_draws
from ftcheck._graph.passes.layouts import inputs_read_by_offset, laid_out, pin_layouts
from ftcheck._graph.passes.partition import partition
from ftcheck._graph.passes.products import rewrite_products
from ftcheck._graph.passes.share import share
from ftcheck._graph.passes.simplify import simplify
from ftcheck._graph.passes.statistics import widen_statistics
from ftcheck._graph.passes.zeros import fold_zeros

aten = torch.ops.aten
X = torch.arange(6.0).view(2, 3)


def traced(fn, *inputs):
    graph = make_fx(fn, tracing_mode="fake")(*inputs).graph
    graph.set_codegen(fx.graph.CodeGen())
    return graph


def run(graph, *inputs):
    return list(fx.GraphModule({}, nodes.copied(graph))(*inputs))


def names(graph):
    return [op.overloadpacket.__name__ for node in graph.nodes if (op := node.target) is nodes.op_of(node)]


def purely(apply, graph):
    before = str(graph)
    result = apply(graph)
    assert str(graph) == before
    return result


def test_simplify_drops_dead_work_and_keeps_effects():
    def fn(x, counter):
        x.erf().add_(1), counter.add_(1), torch.rand(1)
        y = x.detach().sin()
        y[0].zero_()
        return [y]

    graph = purely(simplify, traced(fn, X, torch.zeros(())))
    assert names(graph) == ["add_", "rand", "sin", "select", "zero_"]
    assert_equal(run(graph, X, torch.zeros(())), fn(X, torch.zeros(())))


@pytest.mark.parametrize("is_exact, is_written", [(True, False), (False, False), (True, True)])
def test_only_exact_zeros_that_stay_zero_are_folded(is_exact, is_written):
    def fn(x):
        zeros = torch.zeros(2, 3)
        return [(x.cos() + (zeros.add_(1) if is_written else zeros) * x.log()).sin()]

    graph = traced(fn, X)
    for node in graph.find_nodes(op="call_function", target=aten.zeros.default) if is_exact else ():
        node.meta[nodes.EXACT_ZERO] = True
    graph = simplify(purely(fold_zeros, graph))
    is_folded = is_exact and not is_written
    assert (names(graph) == ["cos", "sin"]) == is_folded
    assert_equal(run(graph, X), [X.cos().sin()] if is_folded else fn(X))


def test_a_layout_is_pinned_where_strides_are_read():
    graph = traced(
        lambda x, y: [x.sin().as_strided((3,), (1,)), x.cos().sum(), y.as_strided((1,), (1,), 0)], X, X + 1
    )
    pinned = purely(pin_layouts, graph)
    assert [node.target for node in pinned.nodes].count(laid_out) == 1 and inputs_read_by_offset(graph) == [1]
    assert_equal(run(pinned, X.T.contiguous().T, X)[0], X[0].sin())


@pytest.mark.parametrize("overwrites, kept", [(False, ["mm"]), (True, ["mm", "sin"])])
def test_the_partition_recomputes_nothing_from_what_was_overwritten(overwrites, kept):
    def fn(x, cotangent):
        product = x @ x.T
        sine = product.sin()
        product = product.add_(1) if overwrites else product
        return [product.sum(), cotangent * sine * product]

    joint = traced(fn, X, torch.ones(()))
    for node in joint.find_nodes(op="call_function", target=aten.mul.Tensor):
        node.meta[nodes.AFTER_FORWARD] = True
    forward, backward = purely(lambda joint: partition(joint, 1, 1), joint)
    value, *residuals = run(forward, X)
    assert len(residuals) == len(kept) and "mm" not in names(backward)
    assert_equal([value, *run(backward, X, torch.ones(()), *residuals)], fn(X, torch.ones(())))


def test_isolated_draws_give_the_same_numbers():
    fn, callees = lambda x: [F.dropout(x.T), torch.rand(2), *torch.native_dropout(x, 0.5, True)], []

    def outline(graph, part, inputs):
        callees.append(executable_of(graph_of({}, part, "draw"), Options("eager")))
        return graph.call_function(CALL, (callees[-1].digest, inputs))

    graph = purely(lambda graph: isolate_draws(graph, outline), traced(fn, X))
    assert len(callees) == 3 and not any(map(nodes.draws, graph.nodes))
    torch.manual_seed(0)
    want = fn(X)
    torch.manual_seed(0)
    assert_equal(run(graph, X)[:-1], want)


def tangent_of_scores(a, b, c, d):
    return [((a @ b + c @ d) * 0.3).sin()]


def with_a_write_between(a, b, c, d):
    first = (a := a.clone()) @ b
    a.zero_()
    return [first + c @ d]


@pytest.mark.parametrize(
    "fn, inner, products",
    [
        (tangent_of_scores, 2, "mm"),
        (tangent_of_scores, 32, "mm addmm"),
        (with_a_write_between, 2, "mm mm"),
        (with_a_write_between, 32, "mm mm"),
        (lambda a, b, c, d: [(kept := a @ b) * 0.5 + c @ d, kept], 2, "mm mm"),
        (lambda a, b, c, d: [torch.add(a @ b, c @ d, alpha=2)], 2, "mm mm"),
        (lambda a, b, c, d: [a[:1] @ b + c @ d], 2, "mm mm"),
    ],
)
def test_only_products_that_nothing_else_reads_are_merged(fn, inner, products, float64):
    inputs = [torch.randn(shape) for shape in [(32, inner), (inner, 32)] * 2]
    graph = purely(rewrite_products, traced(fn, *inputs))
    assert [name for name in names(graph) if "mm" in name] == products.split()
    assert_equal(run(graph, *inputs), fn(*inputs), 1e-12)


def test_a_scale_moves_to_the_small_operand(float64):
    fn, inputs = lambda q, k: [q @ k.mT * 0.3], torch.randn(2, 2, 3, 32, 2).unbind()
    graph = purely(rewrite_products, traced(fn, *inputs))
    assert names(graph).index("mul") < names(graph).index("bmm") and names(graph).count("mul") == 1
    assert_equal(run(graph, *inputs), fn(*inputs), 1e-12)


def test_widened_statistics_have_the_dtype_that_the_kernel_gives():
    fn, inputs = lambda x, w: list(torch.native_layer_norm(x, [3], w, w, 1e-5)), (X.bfloat16(), X[0])
    graph = purely(widen_statistics, traced(fn, *inputs))
    assert [node.meta["val"].dtype for node in nodes.outputs_of(graph)] == [y.dtype for y in fn(*inputs)]
    assert_equal(run(graph, *inputs), fn(*inputs))


def twice(x):
    return [(x.sin() * x.cos()).exp() + (x.cos() * x.sin()).T.exp().T]


def with_a_write(x):
    first, second = x.sin(), x.sin()
    return [first.add_(1) * second]


@pytest.mark.parametrize(
    "fn, op, count",
    [
        (twice, "mul", 1),
        (with_a_write, "sin", 2),
        (lambda x: [x.sin(), x.sin()], "sin", 2),
        (lambda x: [torch.rand(2) + torch.rand(2)], "rand", 2),
        (lambda x: [1 / (x * 0.0) + 1 / (x * -0.0)], "reciprocal", 2),
        (lambda x: [(x.long() * 1).double() + (x.long() * 1.0).double()], "mul", 2),
    ],
)
def test_only_ops_that_nothing_can_tell_apart_are_shared(fn, op, count):
    graph = purely(share, traced(fn, X))
    assert names(graph).count(op) == count
    torch.manual_seed(0)
    want = fn(X)
    torch.manual_seed(0)
    assert_equal(run(graph, X), want)


def test_a_replay_is_a_barrier():
    graph = traced(twice, X)
    graph.find_nodes(op="call_function", target=aten.sin.default)[1].meta[nodes.REPLAY] = True
    assert [names(share(graph)).count(op) for op in ("sin", "cos")] == [2, 1]


def test_no_sharing_raises_the_peak():
    def fn(x):
        first = x.sin().sum() + x.sin().sum()
        return [first + (x.cos() * x.exp()).sum() + x.sin().sum()]

    assert names(share(traced(fn, torch.ones(100)))).count("sin") == 3


def test_a_fourth_derivative_takes_one_matmul_for_each_order_and_layer(float64):
    weights, x, v = torch.randn(3, 8, 8).unbind(), torch.randn(4, 8), torch.randn(4, 8)
    fn = lambda x: functools.reduce(lambda h, weight: (h @ weight).tanh(), weights, x)
    for _ in range(4):
        fn = functools.partial(lambda fn, x: ft.jvp(fn, (x,), (v,))[1], fn)
    assert_equal((jitted := ft.jit(fn))(x), fn(x), 1e-9)
    assert op_count(lambda: jitted(x), "mm") <= 3 * (4 + 1)


@pytest.mark.parametrize("around", [ft.jit, ft.remat], ids=["jit", "remat"])
def test_ops_are_shared_in_a_capture_that_is_made_inside_another(around):
    fn, x = lambda x: x.sin().view(2, 2).cos() + x.sin().view(4, 1).exp().sum(), torch.randn(4)
    inner = ft.jit(fn)
    assert_equal((outer := around(lambda x: inner(x).tanh()))(x), fn(x).tanh())
    assert op_count(lambda: outer(x), "sin") == 1


def test_a_product_with_a_wider_scalar_is_not_taken_for_its_mirror_image():
    fn, args = (
        lambda h, s: ((s * h).isinf(), (h * s).float()),
        (torch.full((2,), 1e-3).half(), torch.tensor(1e5)),
    )
    assert_equal(ft.jit(fn)(*args), fn(*args))


@pytest.mark.filterwarnings("ignore:jit")
def test_two_tensors_over_one_array_see_each_others_writes():
    def fn(a, b):
        doubled = b * 2
        a.add_(1)
        return doubled + b * 2

    array = np.zeros(2)
    assert ft.jit(fn)(torch.from_numpy(array), torch.from_numpy(array)).tolist() == [2, 2]
