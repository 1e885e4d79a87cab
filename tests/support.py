"""What the test files share."""

import itertools
import random
import shutil

import optree
import pytest
import torch
from hypothesis import settings

import ftcheck as ft

MIB = 2**20
_SLOW_COMBINATIONS = 10

# For a property whose examples take a second each. The profiles other than "quick" leave it all of them.
IS_QUICK = settings.get_current_profile_name() == "quick"
FEWER_EXAMPLES = settings(max_examples=25) if IS_QUICK else settings()

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
INDUCTOR = pytest.param("inductor", marks=needs_compiler)
BACKENDS = ["eager", pytest.param("inductor", marks=[needs_compiler, pytest.mark.slow])]


def slow(*values):
    return [pytest.param(each, marks=pytest.mark.slow) for each in values]


def rotated(**axes):
    """Parametrize over all combinations.

    Those on a diagonal meet every value, and are quick. About `_SLOW_COMBINATIONS` others are slow, and the
    rest are left to `make test-combinations`.
    """
    longest = max(map(len, axes.values()))
    diagonal = {tuple(step % len(values) for values in axes.values()) for step in range(longest)}
    combinations = list(itertools.product(*map(enumerate, axes.values())))
    sample = random.Random(0).sample(range(len(combinations)), min(len(combinations), _SLOW_COMBINATIONS))
    cases = []
    for i, combination in enumerate(combinations):
        places, values = zip(*combination)
        marks = [pytest.mark.slow, *[pytest.mark.combination] * (i not in sample)]
        cases.append(pytest.param(*values, marks=() if places in diagonal else marks))
    return pytest.mark.parametrize(list(axes), cases)


def no_remat(fn, **options):
    return fn


def logged(fn):
    """`fn`, with a `log` that gets an entry whenever its Python runs."""

    def wrapped(*args):
        wrapped.log.append(None)
        return fn(*args)

    wrapped.log = []
    return wrapped


def leaf(*shape, **options):
    return torch.randn(shape or (5,), requires_grad=True, **options)


def big_leaf():
    """One MiB."""
    return leaf(MIB // 4, dtype=torch.float32)


def curve(x):
    return x.cos().exp().cos()


def sines(x, count=8):
    for _ in range(count):
        x = x.sin()
    return x


def assert_equal(got, want, tolerance=0.0):
    """The same structure and leaves. By default, tensors must agree to the last bit."""
    (got, got_spec), (want, want_spec) = (optree.tree_flatten(t, namespace="ftcheck") for t in (got, want))
    assert got_spec == want_spec
    for a, b in zip(got, want):
        if isinstance(b, torch.Tensor):
            torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance, equal_nan=True)
        else:
            assert a == b


def with_gradient(fn, *shape, **options):
    x = leaf(*shape, **options)
    y = fn(x)
    return y, torch.autograd.grad(y.abs().square().sum(), x)


def assert_exact(program, remat=ft.remat, tolerance=0.0):
    """`program(remat)` returns the same, and leaves the same random stream, as with no remat."""
    results = []
    for each in (no_remat, remat):
        torch.manual_seed(1)
        results.append((program(each), torch.rand(2)))
    assert_equal(results[1], results[0], tolerance)


def assert_is_gradient(gradient, fn, x):
    """Against a central difference along a random direction. Needs float64."""
    direction, step = torch.randn_like(x), 1e-6
    slope = (fn(x + step * direction) - fn(x - step * direction)) / (2 * step)
    torch.testing.assert_close((gradient * direction).sum(), slope, rtol=2e-5, atol=1e-8)


POLICIES = [
    ft.save_nothing,
    ft.save_everything,
    ft.save_matmuls,
    ft.save_ops(torch.ops.aten.sin, torch.ops.aten.mul_) | ft.save_matmuls,
    ~ft.save_matmuls & (lambda call: len(call.op.name()) % 2 == 0),
]
