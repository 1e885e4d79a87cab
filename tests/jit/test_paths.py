"""One node hides the path from one result to another. Whoever would notice is refused, and no one else pays."""

import pytest
import torch
from measure import op_count, peak_bytes
from support import MIB, assert_equal, big_leaf, leaf, no_remat

import ftcheck as ft

REFUSED = r"would miss the part that comes through a later result.*outside the call"


def chain(x):
    hidden = x.sin()
    later = hidden.exp()
    return hidden, later, later.square().sum()


def step(carry, _):
    hidden, later, loss = chain(carry[0])
    return (hidden, later), loss


def scanned(wrap):
    wrapped = wrap(step)
    return lambda x: (lambda carry, losses: (*carry, losses.sum()))(*ft.scan(wrapped, (x, x.cos()), length=4))


def mapped(fn):
    return lambda x: (lambda hidden, later, losses: (hidden, later, losses.sum()))(*ft.vmap(fn)(x[None]))


FORMS = {
    "call": lambda wrap: wrap(chain),
    "scan": scanned,
    "mapped call": lambda wrap: mapped(wrap(chain)),
    "mapped scan": lambda wrap: mapped(scanned(wrap)),
}
OBSERVERS = {
    "grad": lambda loss, y, x: torch.autograd.grad(loss, y, allow_unused=True),
    "grad with an input": lambda loss, y, x: torch.autograd.grad(loss, [y, x], allow_unused=True),
    "grad of a sum": lambda loss, y, x: torch.autograd.grad(loss + y.sum(), [x, y], create_graph=True),
    "backward(inputs)": lambda loss, y, x: loss.backward(inputs=[y]),
    "retain_grad": lambda loss, y, x: (y.retain_grad(), loss.backward()),
    "hook": lambda loss, y, x: (y.register_hook(lambda gradient: None), loss.backward()),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("which", [0, 1])
def test_a_gradient_that_would_miss_a_path_is_refused(form, which, device):
    fn = FORMS[form](ft.jit)
    for observe in OBSERVERS.values():
        results = fn(x := leaf())
        with pytest.raises(ft.RematError, match=REFUSED):
            observe(results[2], results[which], x)


@pytest.mark.parametrize("wrap", [ft.jit, ft.from_autograd])
def test_it_is_refused_inside_a_transform(wrap):
    def fn(x):
        hidden, _, loss = wrap(chain)(x)
        return torch.autograd.grad(loss + hidden.sum(), [hidden, x], create_graph=True)[0].sum()

    with pytest.raises(ft.RematError, match=REFUSED):
        ft.grad(fn)(torch.ones(2))


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_other_gradients_are_exact(form, device, float64):
    def gradients(wrap, x):
        hidden, later, loss = (fn := FORMS[form](wrap))(x)
        alone = torch.autograd.grad(hidden.cos().sum(), [hidden, x], retain_graph=True)
        (first,) = torch.autograd.grad(loss + (hidden * later).sum(), x, create_graph=True)
        total = lambda x: sum(each.sin().sum() for each in fn(x))
        nests = (
            ft.hessian(total)(x),
            ft.jacrev(ft.jacrev(total))(x),
            ft.jit(ft.grad(ft.remat(total)))(x.detach()),
        )
        return alone, first, torch.autograd.grad(first.sum(), x), nests

    x = leaf(2)
    assert_equal(gradients(ft.jit, x), gradients(no_remat, x), 1e-10)


def test_returning_the_logits_beside_the_loss_costs_nothing():
    x, both, alone = big_leaf(), ft.jit(ft.remat(chain)), ft.jit(ft.remat(lambda x: chain(x)[2]))
    steps = lambda: torch.autograd.grad(both(x)[2], x), lambda: torch.autograd.grad(alone(x), x)
    assert_equal(steps[0](), steps[1]())
    assert peak_bytes(steps[0]) < peak_bytes(steps[1]) + MIB / 100
    for name in ("add", "mul"):
        assert op_count(steps[0], name) == op_count(steps[1], name)


def test_batched_gradients_go_through_results_that_depend_on_each_other():
    fn, x = lambda x: (hidden := x.sin(), hidden.cos()), torch.randn(3)
    jacobian = lambda fn: torch.autograd.functional.jacobian(fn, x, vectorize=True)
    assert_equal(jacobian(ft.jit(fn)), jacobian(fn), 1e-6)
