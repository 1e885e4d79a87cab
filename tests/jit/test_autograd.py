"""Where plain autograd could tell one node from the graph that it stands for."""

import functools
import threading
import types

import pytest
import torch
from support import assert_equal, assert_exact, leaf, no_remat
from torch import nn
from torch.nn.utils import prune

import ftcheck as ft


def test_independent_results_may_each_have_a_backward_pass():
    def program(jit):
        x, y = leaf(), leaf()
        for each in jit(lambda x, y: (x.sin().sum(), y.exp().sum()))(x, y):
            each.backward()
        return x.grad, y.grad

    assert_exact(program, ft.jit)


def test_a_second_backward_pass_needs_retain_graph():
    y = ft.jit(torch.sin)(leaf()).sum()
    y.backward()
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()


def test_vectorized_jacobians():
    jacobian = functools.partial(torch.autograd.functional.jacobian, vectorize=True)
    assert_exact(lambda jit: jacobian(jit(lambda x: x.sin() * x.sum()), torch.randn(3)), ft.jit, 1e-6)


def test_a_write_to_an_input_is_explained():
    h = leaf() * 1
    h += ft.jit(torch.sin)(h)
    with pytest.raises(ft.RematError, match=r"h = h \+ f\(h\)"):
        h.sum().backward()


def test_an_input_from_inference_mode():
    with torch.inference_mode():
        shift = torch.ones(5)
    assert_exact(
        lambda jit: torch.autograd.grad(jit(lambda x: (x + shift).sin())(x := leaf()).sum(), x), ft.jit
    )


def test_new_leaves_stay_leaves():
    parameter, tensor = ft.jit(lambda x: (nn.Parameter(x * 2), (x * 3).requires_grad_()))(torch.ones(2))
    assert type(parameter) is nn.Parameter and tensor.is_leaf and tensor.requires_grad


def test_an_inner_gradient_goes_through_inputs_that_depend_on_each_other():
    def program(jit):
        x = leaf()
        return jit(lambda x, y: torch.autograd.grad((x * y).sum(), x, create_graph=True))(x, x.sin())

    with pytest.warns(UserWarning, match="computed from"):
        assert_exact(program, ft.jit)


def scaled_backward(scale):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, cotangent):
            return cotangent * scale()

    return Scaled.apply


def test_a_custom_backward_reads_the_state_of_its_own_time():
    def program(jit):
        state, x = types.SimpleNamespace(scale=1.0), leaf()
        fn = jit(scaled_backward(lambda: state.scale))
        for scale in (1.0, 2.0, 3.0):
            y, state.scale = fn(x).sum(), scale
            y.backward()
        return x.grad

    with pytest.warns(UserWarning, match="has changed since the call"):
        assert_exact(program, ft.jit)


def test_a_custom_backward_that_draws():
    def program(jit):
        fn, x = jit(scaled_backward(lambda: torch.rand(5))), leaf()
        return [torch.autograd.grad(fn(x).sum(), x) for _ in range(2)]

    with pytest.warns(UserWarning, match="backward pass draws"):
        assert_exact(program, ft.jit)


def test_a_pruned_layer():
    def program(jit):
        layer = prune.l1_unstructured(nn.Linear(5, 5), "weight", 0.5)
        fn = jit(lambda x: layer(x).sin().sum())
        return [(*torch.autograd.grad(fn(leaf()), layer.weight_orig), layer.weight) for _ in range(2)]

    with pytest.warns(UserWarning, match="overwrites `weight`"):
        assert_exact(program, ft.jit)


def in_a_thread(x):
    (thread := threading.Thread(target=int)).start()
    thread.join()
    return x * 2


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda x: x * x.is_leaf, "is_leaf"),
        (lambda x: x * len(f"{x[0]:.2f}"), "prints"),
        (lambda x: x * (id(x) > 0), "calls id"),
        (lambda x: x * (torch.initial_seed() % 7), "initial_seed"),
        (in_a_thread, "uses threading"),
    ],
)
def test_what_differs_in_a_capture_runs_as_it_is(fn, words):
    x = leaf() * 1
    with pytest.warns(UserWarning, match=words):
        assert_equal(ft.jit(fn)(x), fn(x))


def test_no_fake_tensor_is_left_in_a_cache():
    table = functools.cache(torch.ones)
    with pytest.warns(UserWarning, match="caches a tensor"):
        ft.jit(lambda x: x + table(5))(leaf())
    assert_equal(table(5), torch.ones(5))


def test_each_call_returns_an_object_of_its_own():
    jitted = ft.jit(lambda x: (x * 2, set()))
    with pytest.warns(UserWarning, match="returns a new set"):
        assert jitted(leaf())[1] is not jitted(leaf())[1]


def test_a_derivative_takes_the_branch_on_requires_grad_that_the_call_took(float64):
    def outer(jit):
        fn = jit(lambda x, w: (x * w).sin() if w.requires_grad else (x * w).exp())
        return ft.grad(lambda w: sum(map(torch.sum, ft.value_and_grad(lambda x: fn(x, w * 1).sum())(x))))(
            x.cos()
        )

    x = torch.randn(3)
    assert_equal(outer(ft.jit), outer(no_remat), 1e-12)
