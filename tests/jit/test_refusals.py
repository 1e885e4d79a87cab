"""What a graph would freeze is an error, or under a transform a warning."""

import dataclasses
import functools
import random
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, leaf

import ftcheck as ft

X, ARRAY = torch.arange(4.0), np.ones(4)
cached = functools.cache(lambda: X + 1)
cached()


def assigns_data(x):
    x.data = x.data - 1
    return x


def catches(x):
    try:
        return x * x.sum().item()
    except RuntimeError:
        return x


REFUSED = {
    "out of sight": (lambda x: x + cached(), r"shape \[4\] used at .*test_refusals.py.*Pass it in"),
    "returned": (lambda x: cached(), "Pass it in"),
    "numpy memory": (lambda x: x + torch.from_numpy(ARRAY), "Pass it in"),
    "item": (lambda x: x + X.sum().item(), "needs the values"),
    "branch": (lambda x: x if x.sum() > 0 else -x, r"test_refusals.py:\d+ .*needs the values"),
    "caught": (catches, "needs the values"),
    "shape": (lambda x: len(x[x > 1]) * x, "needs the values"),
    "tolist": (lambda x: x + X.tolist()[0], "needs the values"),
    "numpy": (lambda x: x * X.numpy().sum(), "needs the values"),
    "in a list": (lambda x: x * torch.tensor([X[1]]), "needs the values"),
    "in torch": (
        lambda x: F.gaussian_nll_loss(x, X, X + 1),
        r"torch's own gaussian_nll_loss .*called from .*test_ref",
    ),
    "seed": (lambda x: (torch.manual_seed(0), F.dropout(x))[1], "seeds or rewinds"),
    "generator": (lambda x: x * torch.rand(4, generator=torch.Generator().manual_seed(1)), "makes, seeds"),
    "grad": (lambda x: x * (X.grad is None), r"\.grad"),
    "data": (lambda x: assigns_data(x * 1), r"\.data"),
    "pointer": (lambda x: x * (X.data_ptr() > 0), "address"),
    "own generator": (lambda x, rng=np.random.default_rng(0): x * (rng.normal() < 99), "numpy's"),  # noqa: B008
    "random": (lambda x: x * random.random(), "Python's or numpy's"),
    "numpy random": (lambda x: x * np.random.rand(), "Python's or numpy's"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused(name):
    fn, words = REFUSED[name]
    with pytest.raises(ft.RematError, match=words):
        ft.jit(fn)(X.clone())
    assert (torch.ones(1, requires_grad=True) * 2).requires_grad and sys.gettrace() is TRACER


TRACER = sys.gettrace()


@pytest.mark.parametrize("name", REFUSED)
def test_under_a_transform_it_runs_as_it_is_with_one_warning(name):
    fn, words = REFUSED[name]

    def results(fn):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        return [torch.autograd.grad((fn(x) * x).sum(), x) for x in (leaf(4), leaf(4))]

    with pytest.warns(UserWarning, match=words) as caught:
        assert_equal(results(ft.jit(fn)), results(fn))
    assert len(caught) == 1


def test_mixed_mode_with_dropout_is_refused():
    step = ft.grad(lambda x: ft.grad(lambda y: F.dropout(y).sin().sum(), mode="mixed")(x).sum())
    with pytest.raises(ft.RematError, match="seeds or rewinds"):
        ft.jit(step)(X)


def test_a_failure_of_the_tracer_names_the_op():
    @torch.library.custom_op("ftcheck_tests::no_fake", mutates_args=())
    def no_fake(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    with pytest.raises(ft.RematError, match=r"tracer failed at ftcheck_tests\.no_fake"):
        ft.jit(lambda x: no_fake(x))(X)


@pytest.mark.filterwarnings("ignore")
def test_a_higher_order_op_is_right_or_named():
    loops = lambda x: torch.while_loop(lambda x: x.sum() < 20, lambda x: (x + 1,), (x,))[0]
    branches = lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
    for fn, name in ((loops, "while_loop"), (branches, "cond")):
        try:
            got = ft.jit(fn)(X)
        except ft.RematError as error:
            assert name in error.cause
        else:
            assert_equal(got, fn(X))


def test_the_function_s_own_error_passes_through():
    for fn in (ft.jit(lambda x: {}["key"]), ft.grad(ft.jit(lambda x: {}["key"]))):
        with pytest.raises(KeyError):
            fn(X)


@pytest.mark.parametrize("order", [lambda f: ft.grad(ft.jit(f)), lambda f: ft.jit(ft.grad(f))])
def test_verify_runs_the_function_as_it_is(order):
    with pytest.warns(UserWarning, match="verify=True"):
        assert_equal(order(ft.remat(torch.sum, verify=True))(X), torch.ones(4))


def test_attributes_of_a_tensor_are_read_at_each_call():
    x = torch.ones(2)
    jitted = ft.jit(lambda x: x * getattr(x, "scale", 1.0))
    assert_equal(jitted(x), x)
    with pytest.warns(UserWarning, match="attribute `scale`"):
        for x.scale in (2.0, 3.0):
            assert_equal(jitted(x), x * x.scale)


@dataclasses.dataclass(slots=True)
class Result:
    gradients: dict


@pytest.mark.parametrize("pack", [lambda y: Result({"w": [y]}), lambda y: lambda: y, lambda y: {y}])
def test_no_fake_tensor_gets_out(pack):
    with pytest.raises(TypeError, match="must be a pytree node"):
        ft.jit(lambda x: pack(-x))(X)


def test_a_flag_that_is_set_for_a_part_of_the_function_holds():
    def halved(n):
        torch.set_default_dtype(torch.float64)
        try:
            return n / 2
        finally:
            torch.set_default_dtype(torch.float32)

    with pytest.warns(UserWarning, match="sets the default dtype or a backend flag"):
        assert ft.jit(halved)(torch.tensor(2**24 + 1)) == 2**23 + 0.5
