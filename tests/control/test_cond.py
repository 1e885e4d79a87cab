"""`cond` gives what an `if` gives for each example."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lines import NESTS, disagreements, scalar_line, smooth_line, third_order_disagreements
from measure import op_count
from support import BACKENDS, assert_equal, assert_is_gradient, logged, no_remat, rotated

import ftcheck as ft

pytestmark = pytest.mark.usefixtures("float64")
WRAPS = {"plain": no_remat, "remat": ft.remat, "jit": partial(ft.jit, strict=True)}
WRAPS |= {"budget": partial(ft.jit, budget="4MiB")}


def in_python(pred, true_fn, false_fn, *operands):
    return (true_fn if pred else false_fn)(*operands)


def piecewise(x, weight, cond=ft.cond):
    """Each branch is NaN where the other is taken, one by its operand and one by its closure."""
    result = cond(
        x > 0, lambda y: {"a": (weight * y).sqrt(), "b": y}, lambda _: {"b": 1.5, "a": (-x).log() * weight}, x
    )
    return result["a"] * result["b"]


@pytest.mark.slow
@rotated(
    nest=[nest for nest in NESTS if "mixed" not in nest], wrap=list(WRAPS), signs=[(1, -1), (1, 1), (-1, -1)]
)
def test_a_batch_in_every_nest(nest, wrap, signs, device):
    points = [torch.tensor([2.0, 3.0]) * torch.tensor(signs), torch.tensor(1.1)]
    want = smooth_line(lambda xs, w: torch.stack([piecewise(x, w, in_python) for x in xs]), points)[1]
    assert disagreements(scalar_line(WRAPS[wrap](ft.vmap(piecewise, (0, None))), points), want, [nest]) == {}


@pytest.mark.parametrize("x", [2.0, pytest.param(-2.0, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_third_order_in_a_capture(x):
    line = scalar_line(ft.jit(piecewise, strict=True), [torch.tensor(x), torch.tensor(1.1)])
    assert third_order_disagreements(line) == {}


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_rolled_step_runs_only_the_branch_that_it_takes(backend):
    def final(x, cond):
        step = lambda x, t: (cond(t % 5 == 0, lambda: (x @ x).erf(), lambda: x), None)
        return ft.scan(step, x, torch.arange(10))[0].sum()

    x = torch.randn(40, 40) / 6
    value, gradient = (ft.jit(f, backend=backend, strict=True) for f in (final, ft.grad(final)))
    assert_equal((value(x, ft.cond), gradient(x, ft.cond)), ft.value_and_grad(final)(x, in_python), 1e-10)
    assert op_count(lambda: value(x, ft.cond), "mm") == 2


def test_a_branch_that_no_example_takes_does_not_run():
    fn = ft.jit(ft.vmap(lambda x: ft.cond(x > 0, torch.erf, torch.neg, x)))
    fn(x := torch.ones(3))
    assert [op_count(lambda: fn(x * sign), "erf") for sign in (1, -1)] == [1, 0]


def test_an_index_that_only_the_other_branch_is_given_does_not_raise():
    table = torch.arange(3.0)
    lookup = lambda i: ft.cond(i < 3, lambda: table[i], lambda: -1.0)
    assert ft.vmap(lookup)(torch.tensor([7, 2])).tolist() == [-1, 2]


def test_python_sees_only_the_branch_that_is_taken():
    taken, other = logged(torch.sin), logged(torch.cos)
    ft.cond(torch.tensor(True), taken, other, torch.ones(2))
    assert (len(taken.log), len(other.log)) == (1, 0)


@rotated(wrap=["jit", "plain"], order=[1, 2], mapped=[False, True])
def test_random_numbers_are_drawn_again_exactly(wrap, order, mapped):
    noisy = lambda x: ft.cond(x[0] > 0, lambda: F.dropout(x, 0.3).sin(), lambda: x * x * torch.rand(4)).sum()
    total = lambda x: ft.vmap(noisy, randomness="different")(x).sum() if mapped else noisy(x[0]) * noisy(x[1])
    fn = WRAPS[wrap](total if order == 1 else lambda x: ft.grad(total)(x).square().sum())
    seeded = lambda fn: lambda x: (torch.manual_seed(3), fn(x))[1]
    x = torch.rand(2, 4) * torch.tensor([[1], [-1]])
    assert_is_gradient(seeded(ft.grad(fn))(x), seeded(fn), x)


def test_a_branch_writes_only_when_it_is_taken():
    norm, x = torch.nn.BatchNorm1d(2), torch.randn(4, 2)
    fn = ft.jit(lambda pred: ft.cond(pred, norm, torch.neg, x), strict=True)
    for pred in (False, True, False):
        fn(torch.tensor(pred))
    assert norm.num_batches_tracked == 1
    assert_equal(norm.running_mean, 0.1 * x.mean(0), 1e-12)


def test_the_gradient_of_one_result_for_another_is_refused():
    both = lambda x: (hidden := x.sin(), hidden.sum())
    hidden, loss = ft.jit(lambda x: ft.cond(x[0] > 0, both, both, x))(torch.randn(2, requires_grad=True))
    with pytest.raises(ft.RematError, match="would miss the part"):
        torch.autograd.grad(loss + hidden.sum(), hidden)


@pytest.mark.parametrize("wrap", [no_remat, ft.jit, ft.vmap])
@pytest.mark.parametrize(
    ("other", "words"),
    [
        (lambda x: {"w": x.float()}, r"true_fn\(...\)\['w'\] is float64.*false_fn\(...\)\['w'\] is float32"),
        (lambda x: {"w": x[None]}, r"false_fn\(...\)\['w'\] is float64\[1"),
        (lambda x: [x], r"false_fn\(...\) is a list of 1"),
    ],
)
def test_branches_that_disagree_are_refused_with_the_key_path(wrap, other, words):
    with pytest.raises(TypeError, match=words):
        wrap(lambda x: ft.cond(x.sum() > 0, lambda x: {"w": x}, other, x))(torch.ones(2))


def test_predicates_as_users_write_them():
    numpy = pytest.importorskip("numpy")
    for pred in (True, 1, numpy.True_, torch.tensor([[2]])):
        assert ft.cond(pred, lambda: 1, lambda: 0) == 1
    with pytest.raises(TypeError, match=r"pred must be a bool.*float64"):
        ft.cond(torch.tensor(0.5), int, int)


@pytest.mark.parametrize("wrap", ["plain", "jit"])
def test_an_infinite_slope_stays_with_its_example(wrap):
    fn = lambda w, x: ft.cond(x >= 0, lambda: (w * x).sqrt(), lambda: w * x)
    xs = torch.tensor([[0.0, -1.0], [-2.0, -3.0]])
    each = WRAPS[wrap](ft.vmap(ft.vmap(ft.grad(fn), (None, 0)), (None, 0)))(torch.tensor(2.0), xs)
    rows = WRAPS[wrap](ft.vmap(ft.jacrev(ft.vmap(fn, (None, 0))), (None, 0)))(torch.tensor(2.0), xs)
    assert each.flatten()[1:].tolist() == [-1, -2, -3] and rows[1].tolist() == [-2, -3]
