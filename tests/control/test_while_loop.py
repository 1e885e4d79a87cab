"""`while_loop` gives what a Python loop gives for each example, as Python and rolled."""

import gc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lines import NESTS, disagreements, scalar_line, smooth_line, third_order_disagreements
from measure import op_count, peak_bytes
from support import BACKENDS, MIB, assert_equal, assert_is_gradient, logged, no_remat, rotated

import ftcheck as ft

pytestmark = pytest.mark.usefixtures("float64")
WRAPS = {"plain": no_remat, "remat": ft.remat, "jit": partial(ft.jit, strict=True)}
WRAPS |= {"budget": partial(ft.jit, budget="4MiB")}


def in_python(cond_fn, body_fn, carry):
    while cond_fn(carry):
        carry = body_fn(carry)
    return carry


def by_a_loop(fn):
    return lambda xs: torch.stack([fn(x) for x in xs])


def shrunk(x, weight, own, loop=ft.while_loop):
    """A further step would give NaN, by the carry or by `own`, which is closed over."""
    body = lambda carry: {"x": (carry["x"] - 1).sqrt() * weight * own.sqrt(), "steps": carry["steps"] + 1}
    return loop(lambda carry: carry["x"] > 1, body, {"steps": 0, "x": x})["x"]


def of_a_batch(xs, weight, loop=ft.while_loop, vmap=ft.vmap):
    return vmap(lambda x: shrunk(x, weight, (x - 1).clamp(max=1), loop))(xs)


@pytest.mark.slow
@rotated(nest=[nest for nest in NESTS if "mixed" not in nest], wrap=list(WRAPS))
def test_a_batch_in_every_nest(nest, wrap, device):
    points = [torch.tensor([0.5, 1.5, 50.0, 3.0]), torch.tensor(1.1)]
    want = smooth_line(partial(of_a_batch, loop=in_python, vmap=by_a_loop), points)[1]
    assert disagreements(scalar_line(WRAPS[wrap](of_a_batch), points), want, [nest]) == {}


@pytest.mark.parametrize("wrap", ["plain", pytest.param("jit", marks=pytest.mark.slow)])
def test_third_order(wrap):
    points = [torch.tensor(9.0), torch.tensor(1.1), torch.tensor(0.9)]
    assert third_order_disagreements(scalar_line(WRAPS[wrap](shrunk), points)) == {}


def test_mixed_mode_runs_it_as_python():
    fn, x = lambda x, loop: shrunk(x, x / 9, x / 8, loop), torch.tensor(9.0)
    assert_equal(
        ft.grad(ft.grad(fn, mode="mixed"))(x, ft.while_loop), ft.grad(ft.grad(fn))(x, in_python), 1e-12
    )


@pytest.mark.parametrize("wrap", ["plain", "jit"])
def test_two_vmaps_with_a_row_that_never_starts(wrap):
    xs, owns = torch.tensor([0.5, 7.0, 30.0]), torch.tensor([-1.0, 0.8, 1.1])
    fn = lambda x, own, weight, loop: shrunk(torch.where(own > 0, x, x / 99), weight, own, loop)
    ours = lambda w: ft.vmap(lambda own: ft.vmap(lambda x: fn(x, own, w, ft.while_loop))(xs))(owns).sum()
    plain = lambda w: sum(fn(x, own, w, in_python) for x in xs for own in owns)
    assert_equal(*(ft.value_and_grad(f)(torch.tensor(1.1)) for f in (WRAPS[wrap](ours), plain)), 1e-12)


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_capture_serves_any_number_of_steps_and_none(backend):
    body = logged(lambda x: x / 2 + x.sin() / 9)
    fn = lambda x, loop: loop(lambda x: x > 1, body, x).square()
    jitted = ft.jit(ft.grad(fn), backend=backend, strict=True)
    jitted(torch.tensor(50.0), ft.while_loop)
    xs, traces = torch.tensor([0.3, 1.5, 3.0, 1e40]), len(body.log)
    got = [jitted(x, ft.while_loop) for x in xs]
    assert len(body.log) == traces
    assert_equal(got, [ft.grad(fn)(x, in_python) for x in xs], 1e-12)


def test_a_jitted_body_is_rolled_outside_jit():
    body = ft.jit(plain := logged(lambda x: x - 0.1))
    assert ft.grad(lambda x: ft.while_loop(lambda x: x > 0, body, x))(torch.tensor(9.95)) == 1
    assert len(plain.log) < 10


def test_a_mapped_loop_outside_jit_is_captured_once_and_holds_no_tensor():
    log = []

    def run(scale):
        body = lambda x: log.append(None) or x * scale
        return ft.vmap(lambda x: ft.while_loop(lambda x: x > 1, body, x))(torch.tensor([3.0, 9.0]))

    run(first := torch.tensor(0.5))
    traces, alive = len(log), weakref.ref(first)
    assert_equal(run(torch.tensor(0.1)), torch.tensor([0.3, 0.9]), 1e-12)
    del first
    gc.collect()
    assert len(log) == traces and alive() is None


def test_a_body_that_cannot_be_captured_splits_the_batch():
    halve = lambda x: ft.while_loop(lambda x: x > 1, lambda x: x / 2 if x < 99 else x / 3, x)
    with pytest.warns(UserWarning, match="while_loop cannot be captured.*needs the values"):
        assert ft.vmap(ft.grad(halve))(torch.tensor([1.5, 3.0])).tolist() == [0.5, 0.25]
    with pytest.raises(ft.RematError, match=r"test_while_loop.py.*needs the values.*ftcheck.cond"):
        ft.jit(halve, strict=True)(torch.tensor(3.0))


@pytest.mark.parametrize("wrap", ["plain", "jit"])
@pytest.mark.parametrize(("checkpoints", "most_carries", "most_runs"), [(None, 64, 4), (8, 16, 8)])
@pytest.mark.slow
def test_a_gradient_holds_few_carries(wrap, checkpoints, most_carries, most_runs):
    def final(x, count):
        body = lambda carry: (carry[0] + 1, carry[1].erf().sin())
        return ft.while_loop(lambda carry: carry[0] < count, body, (0, x), checkpoints=checkpoints)[1].sum()

    gradient, x, count = WRAPS[wrap](ft.grad(final)), torch.randn(MIB // 8), torch.tensor(300)
    gradient(x, count // 60)
    assert peak_bytes(lambda: gradient(x, count)) <= most_carries * MIB
    assert op_count(lambda: gradient(x[:4], count), "erf") <= most_runs * 300 + 9
    assert_is_gradient(gradient(x[:4], count), lambda x: final(x, count), x[:4])


def test_a_budget_is_kept_whatever_the_length():
    body = lambda carry: (carry[0] + 1, carry[1].erf().sin())
    final = lambda x, count: ft.while_loop(lambda carry: carry[0] < count, body, (0, x))[1].sum()
    gradient, x = ft.jit(ft.grad(final), budget="6MiB"), torch.randn(MIB // 64)
    assert all(peak_bytes(lambda: gradient(x, torch.tensor(count))) <= 6 * MIB for count in (2, 500))


@pytest.mark.parametrize("wrap", ["plain", "jit"])
def test_max_steps_names_the_examples(wrap):
    halve = lambda x: ft.while_loop(lambda x: x > 1, lambda x: x / 2, x, max_steps=3)
    assert WRAPS[wrap](halve)(torch.tensor(8.0)) == 1
    with pytest.raises(ft.RematError, match=r"test_while_loop.*max_steps=3\."):
        WRAPS[wrap](halve)(torch.tensor(9.0))
    with pytest.raises(ft.RematError, match="max_steps=3 for examples 0, 2"):
        WRAPS[wrap](ft.vmap(halve))(torch.tensor([9.0, 8.0, 99.0]))


@rotated(wrap=["plain", "remat", "jit"], order=[1, 2], mapped=[False, True])
def test_random_numbers_are_drawn_again_exactly(wrap, order, mapped):
    def walk(x):
        body = lambda carry: (carry[0] + torch.rand(()), (carry[1] + F.dropout(carry[1], 0.3)).sin())
        return ft.while_loop(lambda carry: carry[0] < 4, body, (0.0, x))[1].sum()

    total = (lambda x: ft.vmap(walk, randomness="different")(x).sum()) if mapped else walk
    fn = WRAPS[wrap](total if order == 1 else lambda x: ft.grad(total)(x).square().sum())
    seeded = lambda fn: lambda x: (torch.manual_seed(3), fn(x), torch.rand(()))[1:]
    gradient, after = seeded(ft.grad(fn))(x := torch.randn(3, 2))
    assert_is_gradient(gradient, lambda x: seeded(fn)(x)[0], x)
    assert after == seeded(fn)(x)[1]


@pytest.mark.slow
@rotated(wrap=["plain", "jit"], nest=[ft.grad, lambda f: ft.vmap(ft.grad(f)), lambda f: ft.vmap(ft.hessian(f))])
def test_inside_a_scan_and_inside_itself(wrap, nest):
    def total(x, loop):
        inner = lambda y: loop(lambda y: y > 1, lambda y: (y - 1).sqrt(), y)
        outer = lambda y: loop(lambda y: y < 5, lambda y: y + 1 + inner(y * y).sin(), y)
        return ft.scan(lambda y, t: (outer(y) / t, None), x, torch.tensor([3.0, 1.1, 2.0]))[0]

    xs = torch.tensor([0.3, 7.0]) if nest is not ft.grad else torch.tensor(0.3)
    want = nest(partial(total, loop=in_python))(xs)
    assert_equal(WRAPS[wrap](nest(partial(total, loop=ft.while_loop)))(xs), want, 1e-10)


@pytest.mark.parametrize("wrap", ["plain", "jit"])
def test_a_module_under_plain_autograd_and_its_statistics(wrap):
    def train(loop, wrap):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        run = lambda x: loop(lambda carry: carry[0] < 3, lambda carry: (carry[0] + 1, model(carry[1])), (0, x))[
            1
        ]
        loss = wrap(run)(torch.randn(4, 2)).sin().sum()
        slopes = [torch.autograd.grad(loss, model[0].weight, retain_graph=True) for _ in range(2)]
        return slopes, dict(model.state_dict())

    assert_equal(train(ft.while_loop, WRAPS[wrap]), train(in_python, no_remat), 1e-10)


@pytest.mark.parametrize("wrap", ["plain", "jit"])
def test_numbers_in_the_carry_take_the_dtype_that_the_body_gives_them(wrap):
    torch.set_default_dtype(torch.float32)
    body = lambda carry: (carry[0] + carry[2], carry[1] + 0.1, carry[2], True)
    loop = lambda x: ft.while_loop(lambda carry: carry[0] < 1, body, (0, 0.1, x, False))
    x = torch.tensor(0.75, dtype=torch.float64)
    assert_equal(WRAPS[wrap](loop)(x), (2 * x, x.new_tensor(0.1 + 0.1 + 0.1), x, torch.tensor(True)))


@pytest.mark.parametrize("wrap", [no_remat, ft.jit, ft.vmap])
@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda c: {"w": c["w"].float()}, r"carry\['w'\] is float64.* and new_carry\['w'\] is float32"),
        (lambda c: {"w": c["w"][None]}, r"new_carry\['w'\] is float64\[1"),
        (lambda c: {"v": c["w"]}, r"new_carry is a dict with keys \['v'\]"),
    ],
)
def test_a_carry_that_changes_is_refused_with_its_key_path(wrap, body, words):
    with pytest.raises(TypeError, match=words):
        wrap(lambda w: ft.while_loop(lambda c: c["w"].sum() > 0, body, {"w": w}))(torch.ones(2))


def test_mistakes_are_named():
    with pytest.raises(TypeError, match=r"cond_fn must be a bool.*bool\[2\].*any\(\)"):
        ft.while_loop(lambda x: x > 0, torch.neg, torch.ones(2))
    with pytest.raises(TypeError, match="max_steps must be an int"):
        ft.while_loop(bool, torch.neg, torch.ones(()), max_steps=1.5)


def test_explain_shows_its_graphs_and_checkpoints():
    fn = ft.jit(ft.grad(lambda x: ft.while_loop(lambda x: x.sum() > 9, lambda x: x.sin() * x, x).sum()))
    halve = ft.jit(lambda x: x / 2)
    report = ft.explain(
        ft.grad(lambda x: ft.while_loop(lambda x: x[0] > 1, halve, x).sum()), torch.ones(99) * 9
    )
    assert any("vjp(while_loop)" in graph for graph in report.graphs) and report.rows
    assert_equal(ft.explain(fn, torch.ones(20)).result, fn(torch.ones(20)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
@pytest.mark.parametrize("name", ["cond", "while_loop"])
def test_torchs_own_points_to_ours(name):
    fn = {
        "cond": lambda x: torch.cond(x > 0, torch.sin, torch.cos, (x,)),
        "while_loop": lambda x: torch.while_loop(lambda x: x < 9, lambda x: (x * x,), (x,))[0],
    }[name]
    twice = lambda x: torch.autograd.grad(ft.remat(fn)(x.requires_grad_()), x, create_graph=True)
    for run in (ft.grad(fn), ft.jacfwd(fn), twice):
        with pytest.raises(ft.RematError, match=f"Use ftcheck.{name}"):
            run(torch.tensor(2.0))
    jitted = ft.jit(fn)
    for x in torch.tensor([2.0, -2.0, 5.0]):
        assert jitted(x.clone()) == fn(x.clone())


@pytest.mark.slow
@pytest.mark.parametrize("wrap", ["plain", "jit"])
@pytest.mark.parametrize("nest", [ft.grad, ft.hessian, lambda f: ft.grad(ft.grad(f))])
def test_an_example_that_diverges_leaves_the_others_alone(wrap, nest):
    body = lambda weight: lambda carry: (carry[0] + 1, carry[1] ** 2 * weight)
    fn = lambda w, x, loop: loop(lambda carry: (carry[0] < 4) & (carry[1] > 1), body(w), (0, x))[1]
    weight, xs = torch.tensor(1.0), torch.tensor([1e99, 0.5, 1.1])
    got = WRAPS[wrap](ft.vmap(nest(partial(fn, loop=ft.while_loop)), (None, 0)))(weight, xs)
    assert_equal(list(got[1:]), [nest(partial(fn, loop=in_python))(weight, x) for x in xs[1:]], 1e-12)


@pytest.mark.parametrize("wrap", ["plain", "jit"])
@pytest.mark.parametrize("backward", [lambda g: g / g.abs(), lambda g: g + 1])
def test_a_custom_backward_counts_only_for_the_steps_that_are_taken(wrap, backward):
    odd = ft.custom_vjp(lambda x: x)
    odd.defvjp(lambda x: (x, None), lambda _, g: (backward(g),))
    fn = lambda w, x, loop=ft.while_loop: loop(lambda y: y > 1, lambda y: odd(y * w), x) + 0 * w
    weight, xs = torch.tensor(0.5), torch.tensor([0.5, 8.0, 3.0])
    want = torch.stack([ft.grad(fn)(weight, x, in_python) for x in xs])
    assert_equal(WRAPS[wrap](ft.vmap(ft.grad(fn), (None, 0)))(weight, xs), want, 1e-12)
    assert_equal(WRAPS[wrap](ft.grad(lambda w: ft.vmap(fn, (None, 0))(w, xs).sum()))(weight), want.sum(), 1e-12)


@pytest.mark.parametrize("wrap", ["plain", "jit"])
def test_numbers_settle_over_several_steps_and_never_lose_precision(wrap):
    torch.set_default_dtype(torch.float32)
    x = torch.tensor(0.1, dtype=torch.float64)
    last_two = lambda x: ft.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, 2 * x, c[1]), (0, 0.0, 0.0))
    assert_equal(WRAPS[wrap](last_two)(x), (torch.tensor(3), 2 * x, 2 * x))
    with pytest.raises(TypeError, match=r"carry\[0\] is an int and would become float32"):
        WRAPS[wrap](lambda x: ft.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 0.01, c[1]), (0, x)))(x)
