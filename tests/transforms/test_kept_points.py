"""A pullback and `linearize` keep their point after a write, or raise."""

import pytest
import torch
from support import assert_equal, no_remat

import ftcheck as ft

X, ONES = torch.tensor([0.3, -1.2, 2.0]), torch.ones(3)
WRAPPERS = {
    "plain": no_remat,
    "remat": ft.remat,
    "jit": ft.jit,
    "rolled": lambda fn: lambda x: ft.scan(ft.jit(lambda carry, _: (fn(carry), None)), x, length=1)[0],
}


def pulled(fn, x):
    y, pullback = ft.vjp(fn, x)
    return y, lambda vector: pullback(vector)[0]


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("derivative", [pulled, ft.linearize])
@pytest.mark.parametrize("written", ["input", "closed over", "output"])
def test_a_write_never_moves_the_point(written, derivative, wrapper):
    x, weight = X.clone(), 2 * ONES
    y, times = derivative(WRAPPERS[wrapper](lambda x: (x.sin() * weight).exp()), x)
    assert_equal(times(ONES), want := y * 2 * X.cos(), 1e-6)
    {"input": x, "closed over": weight, "output": y}[written].sub_(0.5)
    try:
        assert_equal(times(ONES), want, 1e-6)
    except RuntimeError as error:
        assert "modified" in str(error)


def test_the_error_names_the_tensor_and_the_call():
    _, pullback = ft.vjp(torch.sin, x := X.clone())
    x.zero_()
    with pytest.raises(ft.RematError, match=r"vjp: a .* of shape \[3\] .* at .*test_kept_points.py:\d+"):
        pullback(ONES)


def test_a_write_to_what_was_not_saved_is_no_error():
    _, pullback = ft.vjp(lambda x: (x + 1).sin(), x := X.clone())
    x.zero_()
    assert_equal(pullback(ONES), ((X + 1).cos(),))
