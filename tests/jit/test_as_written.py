"""Ordinary code that once fell out of a graph. `strict` makes sure that it is captured."""

import subprocess
import sys
import types
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import BACKENDS, assert_equal, leaf, logged, no_remat
from torch import nn

import ftcheck as ft

jit = partial(ft.jit, strict=True)
pytestmark = pytest.mark.usefixtures("float64")

NESTS = {
    "call": lambda wrap, f: wrap(f),
    "jit(grad)": lambda wrap, f: wrap(ft.grad(f)),
    "grad(jit)": lambda wrap, f: ft.grad(wrap(f)),
    "hvp(jit)": lambda wrap, f: lambda x, *rest: ft.hvp(lambda x: wrap(f)(x, *rest), x, x),
}


def test_libraries_hear_that_they_are_traced_and_only_then():
    answers = []
    jit(ft.grad(lambda x: answers.append(torch.compiler.is_compiling()) or x.sum()))(torch.ones(2))
    assert answers == [True] and not torch.compiler.is_compiling()


# Memos.


@pytest.mark.parametrize("nest", NESTS)
def test_a_memo_may_be_keyed_by_the_class_of_a_tensor(nest):
    memo, x = {}, torch.randn(3)
    fn = logged(lambda x: memo.setdefault(type(x), torch.sin)(x).sum())
    jitted = jit(fn)
    run = NESTS[nest](lambda f: jitted if f is fn else jit(f), fn)
    want = NESTS[nest](no_remat, lambda x: x.sin().sum())(x)
    assert_equal([run(x), run(x)], [want, want], 1e-12)
    fn.log.clear()
    assert_equal((run(x), fn.log), (want, []), 1e-12)


def test_a_first_call_that_differs_from_the_rest_happens_once():
    def results(wrap):
        state = {}

        def fn(x):
            for stage in ("first", "second"):
                if stage not in state:
                    state[stage] = True
                    return x * len(state)
            return x * 10

        wrapped = wrap(fn)
        return [wrapped(torch.ones(())) for _ in range(4)]

    assert_equal(results(ft.jit), results(no_remat))


@pytest.mark.parametrize("nest", ["jit(grad)", "grad(jit)", "hvp(jit)"])
@pytest.mark.parametrize("first", [torch.detach, lambda x: Reversed.apply(x)], ids=["detach", "custom"])
def test_a_first_call_may_differ_in_its_gradient_alone(nest, first):
    def results(wrap):
        state = types.SimpleNamespace(has_started=None)

        def fn(x):
            other, state.has_started = x if state.has_started else first(x), True
            return (other * x * x).sum()

        wrapped = wrap(fn)
        run = NESTS[nest](lambda f: wrapped if f is fn else wrap(f), fn)
        return [run(torch.full((1,), 3.0)) for _ in range(3)]

    assert_equal(results(jit), results(no_remat))


class Reversed(torch.autograd.Function):
    generate_vmap_rule, setup_context = True, staticmethod(lambda *_: None)
    forward, backward = staticmethod(lambda x: x * 1), staticmethod(lambda _, cotangent: -cotangent)
    jvp = staticmethod(lambda _, tangent: -tangent)


def test_a_step_that_fills_a_memo_is_rolled():
    memo = {}
    step = logged(lambda h, _: (memo.setdefault(type(h), torch.sin)(h), None))
    last = lambda step: ft.grad(lambda h: ft.scan(step, h, length=30)[0].sum())(torch.ones(2))
    got = last(jit(step))
    assert len(step.log) < 30
    assert_equal(got, last(step), 1e-12)


def test_a_table_for_each_length_costs_one_plain_call_each():
    tables = {}

    def fn(x):
        if len(x) not in tables:
            tables[len(x)] = torch.arange(len(x))
        return x * tables[len(x)]

    jitted = ft.jit(fn)
    for length in (2, 3, 4, 2, 3):
        assert_equal(jitted(torch.ones(length)), torch.arange(length) * 1.0)


def test_a_tensor_that_is_made_at_the_first_call_takes_one_call_without_jit():
    cache = types.SimpleNamespace(table=None)

    def fn(x):
        cache.table = torch.arange(3.0) if cache.table is None else cache.table
        return x * cache.table

    with pytest.raises(ft.RematError, match="make that one without jit"):
        jit(fn)(torch.ones(3))
    assert cache.table is None
    assert_equal(fn(torch.ones(3)), jit(fn)(torch.ones(3)))


LIBRARIES = """
import warnings, einops, tensordict.nn, torch, ftcheck as ft
layer = tensordict.nn.TensorDictModule(torch.nn.Linear(3, 3), ["x"], ["y"])
def f(x):
    y = layer(tensordict.TensorDict(x=einops.rearrange(x, "(a b) -> a b", b=3)))["y"]
    return einops.reduce(y.sin(), "a b ->", "sum")
x = torch.randn(6)
got = [ft.grad(ft.jit(f, strict=True))(x), ft.jit(ft.grad(f), budget="1MB")(x)]
torch.testing.assert_close(got, [ft.grad(f)(x)] * 2)
"""


@pytest.mark.slow
def test_einops_and_tensordict_from_their_very_first_call():
    pytest.importorskip("einops"), pytest.importorskip("tensordict")
    subprocess.run([sys.executable, "-c", LIBRARIES], check=True)


# Indexing by a scalar tensor.

ROWS, MASK = torch.tensor([2, 0]), torch.tensor([True, False, True, True, False])
INDICES = {
    "first": lambda i, j: i,
    "negative": lambda i, j: (slice(None), -j),
    "two apart": lambda i, j: (i, slice(1, None), j),
    "last": lambda i, j: (..., j.int()),
    "new axes": lambda i, j: (None, i, None, ..., j),
    "beside a tensor": lambda i, j: (i, slice(None), ROWS),
    "beside a list": lambda i, j: ([0, 1], j),
    "beside an int": lambda i, j: (1, j),
}


@pytest.mark.parametrize("index", INDICES)
def test_a_scalar_index_reads_and_writes(index):
    def fn(table, i, j):
        copy = table * 1
        copy[INDICES[index](i, j)] = table[INDICES[index](i, j)].sin()
        copy[INDICES[index](i, j)] += 1
        return copy.square().sum(), table[INDICES[index](i, j)]

    table, pairs = torch.randn(3, 4, 5), torch.tensor([[1, 2], [2, 3]])
    with_ints = lambda i, j: ft.grad(fn, has_aux=True)(table, i, j)
    want, jitted = [with_ints(*pair) for pair in pairs], jit(step := logged(ft.grad(fn, has_aux=True)))
    assert_equal([jitted(table, *pair.clone()) for pair in pairs], want, 1e-12)
    assert len(step.log) == 1
    mapped = ft.vmap(ft.grad(fn, has_aux=True))(table.expand(2, *table.shape), *pairs.T)
    assert_equal(mapped, tuple(map(torch.stack, zip(*want))), 1e-12)


def test_a_scalar_index_beside_a_mask():
    table = torch.randn(3, 5, 4)
    got = ft.vmap(ft.grad(lambda x, j: x[:, MASK, j].sum()), (None, 0))(table, ROWS)
    assert_equal(got, torch.stack([ft.grad(lambda x: x[:, MASK, int(j)].sum())(table) for j in ROWS]))


def test_a_scalar_index_out_of_range_raises():
    with pytest.raises(IndexError):
        jit(lambda table, i: table[i])(torch.ones(3), torch.tensor(3))


def writes_through(table, i):
    table[i].add_(1)
    return table * 1


def writes_only(table, i):
    table[i][0] = 5
    return i + 1


def reads_after_a_write(table, i):
    row = table[i]
    table.mul_(2)
    return row + 0


def writes_elsewhere(table, i):
    row = table[i]
    row += 1
    table[i - 1] = row
    return table * 1


def writes_to_another_part(table, i):
    row = table[:2][i]
    row += 1
    table[1:][i] = row
    return table * 1


def moves_the_index(table, i):
    i = i.clone()
    row = table[i]
    i -= 1
    row *= 2
    table[i] = row
    return table * 1


NEED_A_VIEW = [
    writes_through,
    writes_only,
    reads_after_a_write,
    writes_elsewhere,
    writes_to_another_part,
    moves_the_index,
]


@pytest.mark.parametrize("fn", NEED_A_VIEW)
def test_a_scalar_index_that_must_be_a_view_is_not_captured(fn):
    run = lambda fn: (fn(table := torch.arange(6.0).view(3, 2), torch.tensor(1)), table)
    with pytest.warns(UserWarning, match="a write needs a view"):
        assert_equal(run(ft.jit(fn)), run(fn))


@pytest.mark.parametrize("fn", NEED_A_VIEW)
def test_a_mapped_index_that_must_be_a_view_is_refused(fn):
    with pytest.raises(ft.RematError, match="a write needs a view"):
        ft.vmap(fn)(torch.ones(2, 3, 2), torch.tensor([1, 1]))
    if fn is not writes_only:
        with pytest.raises(ft.RematError, match="a write needs a view"):
            ft.vmap(ft.grad(lambda x, i: fn(x * 1, i).sum()))(torch.ones(2, 3, 2), torch.tensor([1, 1]))


def test_a_row_that_comes_out_of_a_call_cannot_be_written_to_under_autograd():
    row = jit(lambda table, i: table[i])(leaf(3, 2) * 1, torch.tensor(1))
    with pytest.raises(RuntimeError, match="view"):
        row.mul_(2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_rolled_step_picks_its_batch_by_the_step_number(backend):
    table = torch.randn(30, 3)
    step = logged(lambda h, t: ((h + table[t]).sin(), None))
    gradient = lambda wrap: ft.grad(lambda h: ft.scan(wrap(step), h, torch.arange(30))[0].sum())
    got = jit(gradient(partial(jit, backend=backend)))(table[0])
    assert len(step.log) < 30
    assert_equal(got, gradient(no_remat)(table[0]), 1e-9)


# Tensors that only a derivative uses.

SCALE = torch.ones(3, dtype=torch.float64)


@pytest.mark.parametrize("kind", ["custom_jvp", "custom_vjp"])
@pytest.mark.parametrize("nest", ["jit(grad)", "grad(jit)", "jvp(jit)", "vmap(grad(jit))"])
def test_a_custom_rule_may_close_over_tensors(kind, nest, monkeypatch):
    if (kind, nest) == ("custom_vjp", "jvp(jit)"):
        pytest.skip("it has no forward derivative")
    owner, rule = types.SimpleNamespace(gain=torch.randn(3)), getattr(ft, kind)(lambda x: x * 1)
    if kind == "custom_jvp":
        rule.defjvp(lambda primals, tangents: (primals[0] * 1, tangents[0] * owner.gain * SCALE))
    else:
        rule.defvjp(lambda x: (x * 1, None), lambda _, cotangent: (cotangent * owner.gain * SCALE,))
    fn, x = lambda x: rule(x).sin().sum(), torch.randn(3)
    nests = NESTS | {
        "jvp(jit)": lambda wrap, f: partial(lambda f, x: ft.jvp(f, (x,), (x,)), wrap(f)),
        "vmap(grad(jit))": lambda wrap, f: ft.vmap(ft.grad(wrap(lambda x: f(x.expand(3))))),
    }
    got, want = (nests[nest](wrap, fn) for wrap in (jit, no_remat))
    for _ in range(2):
        assert_equal(got(x), want(x), 1e-12)
        owner.gain = torch.randn(3)
        monkeypatch.setitem(globals(), "SCALE", torch.randn(3))


def test_a_product_from_linearize_under_every_transform():
    weight, x, vs = torch.randn(3, 3), torch.randn(3), torch.randn(4, 3)
    product = ft.linearize(lambda x: F.layer_norm(x @ weight, (3,)).sin() / 3, x)[1]
    for nest in (no_remat, ft.vmap, ft.jacrev, ft.jacfwd):
        given = vs if nest is ft.vmap else vs[0]
        assert_equal(nest(jit(product))(given), nest(product)(given), 1e-12)


def test_a_loop_over_a_product_that_was_made_in_the_same_capture_is_rolled():
    def power(x, v):
        product = ft.linearize(torch.sin, x)[1]
        return ft.scan(jit(lambda v, _: (product(v), None)), v, length=20)[0]

    x, v = torch.randn(2, 3)
    assert_equal(jit(power)(x, v), x.cos() ** 20 * v, 1e-12)


def test_a_jitted_pullback_notices_a_write_and_keeps_its_graph():
    x = torch.randn(3)
    pullback = ft.vjp(torch.sin, x)[1]
    jitted = jit(partial(pullback, retain_graph=False))
    assert_equal([jitted(x), jitted(x)], [pullback(x)] * 2)
    x.add_(1)
    with pytest.raises(ft.RematError, match="modified in place"):
        jitted(x)


def test_a_product_at_a_point_that_needs_a_gradient_keeps_that_gradient():
    x, v = leaf(3), torch.randn(3)
    product = ft.linearize(torch.sin, x)[1]
    with pytest.warns(UserWarning, match="from tensors that need gradients"):
        assert_equal(torch.autograd.grad(ft.jit(product)(v).sum(), x)[0], -x.sin() * v, 1e-12)
    with torch.no_grad():
        assert_equal(jit(product)(v), x.cos() * v, 1e-12)


@pytest.mark.parametrize("outer", [lambda f, x: ft.jvp(f, (x,), (x,)), lambda f, x: ft.vmap(f)(x[None])])
def test_a_product_at_a_point_that_an_outer_transform_follows(outer):
    x, v = torch.randn(2, 3)

    def power(wrap, x):
        product = ft.linearize(torch.sin, x)[1]
        return ft.scan(wrap(lambda v, _: (product(v), None)), v, length=3)[0]

    want = outer(lambda x: x.cos() ** 3 * v, x)
    assert_equal(outer(jit(partial(power, no_remat)), x), want, 1e-12)
    assert_equal(jit(partial(outer, partial(power, no_remat)))(x), want, 1e-12)
    with pytest.warns(UserWarning, match="made outside it, under a transform"):
        assert_equal(outer(partial(power, ft.jit), x), want, 1e-12)


def test_a_budget_takes_an_inner_jit_with_a_literal():
    inner, x = ft.jit(lambda x: x * torch.tensor([1.0, 2.0, 3.0])), torch.randn(3)
    assert_equal(
        ft.jit(ft.grad(lambda x: inner(x).sin().sum()), budget="1MB")(x), inner(x).cos() * inner(x / x)
    )


# Layouts.


@torch.library.custom_op("ftcheck_tests::column_major", mutates_args=())
def column_major(x: torch.Tensor) -> torch.Tensor:
    return x.sin().T.contiguous().T


column_major.register_fake(lambda x: x.new_empty(x.shape))
column_major.register_autograd(lambda _, cotangent: cotangent)
ft.declare_pure(torch.ops.ftcheck_tests.column_major.default)


@pytest.mark.parametrize("options", [{}, {"budget": "1MB"}])
def test_a_view_follows_a_kernel_that_lays_its_result_out_otherwise(options):
    fn, x = lambda x: column_major(x).cos().reshape(-1) + 1, torch.randn(3, 4)
    assert_equal(jit(fn, **options)(x), fn(x))


def test_a_mask_is_the_same_in_both_passes_after_such_a_kernel():
    x = leaf(6, 8)
    y = jit(ft.remat(lambda x: F.dropout(column_major(x).exp()) * 1))(x)
    assert_equal(torch.autograd.grad(y.sum(), x)[0], y, 1e-12)


def test_maml_in_half_precision_with_gelu():
    torch.set_default_dtype(torch.float32)
    weights, tasks = (
        [torch.randn(shape) / 4 for shape in [(32, 16), (32,), (16, 32), (16,)]],
        torch.randn(4, 6, 16),
    )

    def task(weights, x):
        loss = lambda w: F.linear(F.gelu(F.linear(x[None], *w[:2])), *w[2:]).float().square().mean()
        return loss([weight - 0.01 * gradient for weight, gradient in zip(weights, ft.grad(loss)(weights))])

    step = ft.grad(torch.autocast("cpu")(lambda weights: ft.vmap(task, (None, 0))(weights, tasks).mean()))
    assert_equal(jit(step)(weights), step(weights), 1e-2)


def test_a_step_with_dropout_on_a_slice_of_its_tokens_is_rolled(device):
    step, tokens = lambda h, x: (F.dropout(h + x, 0.2).sin(), None), torch.randn(9, 4, 9)
    gradients = []
    for wrap in (jit, no_remat):
        torch.manual_seed(1)
        gradients.append(
            ft.grad(lambda h: ft.scan(wrap(step), h, tokens[:, :, :-1])[0].sum())(torch.ones(4, 8))
        )
    assert_equal(*gradients, 1e-12)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_the_second_step_of_a_model_that_also_returns_logits_traces_nothing(dropout):
    layer, x = nn.Linear(3, 3), torch.randn(4, 3)
    model = logged(lambda x: ((logits := F.dropout(layer(x), dropout).tanh()).square().sum(), logits))

    def gradient(model):
        torch.manual_seed(1)
        return torch.autograd.grad(model(x)[0], layer.weight)

    want, jitted = gradient(model), jit(model)
    assert_equal(gradient(jitted), want, 1e-12)
    model.log.clear()
    assert_equal((gradient(jitted), model.log), (want, []), 1e-12)
