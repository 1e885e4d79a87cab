"""`jet` and `laplacian` against nested jvps, for each differentiable op of torch's OpInfo database."""

import optree
import pytest
import torch
from databases import chosen
from rules.test_every_op import OPS, small_cases

import ftcheck as ft

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def pytest_generate_tests(metafunc):
    ops = chosen(metafunc, OPS, 16)
    metafunc.parametrize("op", ops, ids=[op.full_name for op in ops])


def by_nested_jvps(fn, order):
    along, found = fn, []
    for _ in range(order):
        along = (lambda f: lambda t: ft.jvp(f, (t,), (torch.ones_like(t),))[1])(along)
        torch.manual_seed(0)
        found.append(along(torch.zeros((), dtype=torch.float64)))
    return found


def assert_agree(got, want):
    """Wherever nested jvps give a number."""
    for ours, theirs in zip(optree.tree_leaves(got), optree.tree_leaves(want), strict=True):
        is_finite = theirs.isfinite()
        size = theirs[is_finite].abs().max().item() if is_finite.any() else 0
        torch.testing.assert_close(ours[is_finite], theirs[is_finite], rtol=1e-6, atol=1e-8 * (1 + size))


def is_judged(fn, points):
    """Checks both transforms, unless torch has no forward mode for the op, or cannot map that."""
    terms, zero = (
        [[torch.randn_like(x) for _ in range(3)] for x in points],
        torch.zeros((), dtype=torch.float64),
    )

    def floats(*xs):
        leaves = optree.tree_leaves(fn(*map(torch.clone, xs)))
        return [y for y in leaves if isinstance(y, torch.Tensor) and (y.is_floating_point() or y.is_complex())]

    def on_a_surface(s, t):
        """Along s it follows the terms, and along t it bends otherwise."""
        pairs = zip(points, terms)
        return floats(*(x + a * s + b * (s * s / 2 + t) + c * (s**3 / 6 - t * t) for x, (a, b, c) in pairs))

    try:
        along_s = by_nested_jvps(lambda s: on_a_surface(s, zero), 3)
        along_t = by_nested_jvps(lambda t: on_a_surface(zero, t), 2)
        mapped = lambda v: by_nested_jvps(lambda t: on_a_surface(v * t, zero), 2)
        ft.vmap(mapped, randomness="same")(torch.ones(2, dtype=torch.float64))
    except (RuntimeError, TypeError, ValueError):
        return False
    torch.manual_seed(0)
    assert_agree(ft.jet(floats, points, terms)[1], along_s)
    torch.manual_seed(0)
    want = optree.tree_map(torch.add, along_s[1], along_t[1])
    assert_agree(ft.laplacian(on_a_surface, (0, 1))(zero, zero), want)
    return True


def test_op(op, device, request):
    cases = small_cases(op, device, 4 if request.config.getoption("--all-opinfos") else 1)
    if not sum(is_judged(*case) for case in cases):
        pytest.skip("nested jvps cannot judge it")
