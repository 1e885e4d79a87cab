"""Stock models are captured as they are written, and give what plain autograd gives."""

import itertools
from functools import partial

import pytest
import stock
import torch
from support import assert_equal, logged

import ftcheck as ft

pytestmark = pytest.mark.filterwarnings(
    "ignore:There is a performance drop.*aten..(histc|index_copy_)",  # in the router of a mixture of experts
    "ignore::DeprecationWarning",
)
NAMES, BUDGET = [*stock.TRANSFORMERS, *stock.TIMM], "4MiB"
QUICK = [("llama", "grad", False, BUDGET), ("bert", "vmap(grad)", False, None), ("mixtral", "hvp", True, None)]


def pytest_generate_tests(metafunc):
    """By default each model gets one form in turn."""
    if "case" not in metafunc.fixturenames:
        return
    variants = [
        (form, *rest) for rest in itertools.product([False, True], [None, BUDGET]) for form in stock.FORMS
    ]
    if metafunc.config.getoption("--all-models"):
        others = [(name, *variant) for name in NAMES for variant in variants]
    else:
        others = [(name, *variant) for name, variant in zip(stock.TRANSFORMERS, itertools.cycle(variants))]
    cases = [*QUICK, *(pytest.param(case, marks=pytest.mark.slow) for case in others if case not in QUICK)]
    metafunc.parametrize("case", cases, ids=lambda case: "-".join(map(str, case)))


def assert_close(got, want):
    """Within float32's rounding of the largest entry."""
    scale = max(tensor.abs().max().item() for tensor in want.values())
    assert scale > 0
    torch.testing.assert_close(got, want, rtol=0, atol=1e-4 * scale)


def test_it_is_captured_and_equals_plain_autograd(case):
    name, form, lora, budget = case
    params, batch, loss = stock.build(name, lora)
    step, python_runs = stock.FORMS[form](loss), []
    jitted = ft.jit(lambda *args: python_runs.append(None) or step(*args), budget=budget, strict=True)
    assert_close(jitted(params, batch), stock.by_plain_autograd(form, loss, params, batch))
    jitted(params, batch)  # a classifier fills in its config, so its first call has a capture of its own
    captures, flipped = len(python_runs), {key: value.flip(0) for key, value in batch.items()}
    assert_close(jitted(params, flipped), stock.by_plain_autograd(form, loss, params, flipped))
    assert len(python_runs) == captures


@pytest.mark.parametrize("name", ["gpt2", pytest.param("bart", marks=pytest.mark.slow)])
def test_in_training_mode_it_draws_the_same_masks(name):
    params, batch, loss = stock.build(name, train=True)
    gradients = []
    for gradient in (ft.jit(ft.grad(loss), strict=True), partial(stock.by_plain_autograd, "grad", loss)):
        torch.manual_seed(1)
        gradients.append(gradient(params, batch))
    assert_close(*gradients)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", pytest.param("mixtral", marks=pytest.mark.slow)])
def test_a_scan_of_steps_and_a_final_loss_is_one_capture(name):
    params, batch, loss = stock.build(name, lora=True)

    @logged
    def step(params, rate):
        gradients = ft.grad(loss)(params, batch)
        return {name: params[name] - rate * gradients[name] for name in params}, None

    meta_gradient = lambda step: ft.grad(lambda rates: loss(ft.scan(step, params, rates)[0], batch))
    got = ft.jit(meta_gradient(ft.jit(step, strict=True)), strict=True)(rates := torch.rand(12))
    assert len(step.log) < len(rates)
    assert_close({"rates": got}, {"rates": meta_gradient(step)(rates)})


def test_a_mixture_of_experts_trains_under_jit():
    params, batch, loss = stock.build("mixtral")
    leaves = {name: weight.requires_grad_() for name, weight in params.items()}
    got, want = (
        torch.autograd.grad(f(leaves, batch), [*leaves.values()]) for f in (ft.jit(loss, strict=True), loss)
    )
    assert_equal(got, want, 1e-5)
