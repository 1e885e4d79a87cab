"""The optimizers take the steps of torch.optim, and their meta-gradients are the derivatives of those."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import optree
import pytest
import torch
from support import BACKENDS, assert_equal, assert_is_gradient, logged, no_remat, rotated

import ftcheck as ft
from ftcheck import optim

THEIRS = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "rmsprop": torch.optim.RMSprop,
}
SETTINGS = [
    *((name, {}) for name in THEIRS),
    ("sgd", {"lr": 0.02, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("sgd", {"lr": 0.02, "momentum": 0.5, "dampening": 0.3, "maximize": True}),
    ("adam", {"lr": 0.02, "betas": (0.0, 0.9), "weight_decay": 0.1, "amsgrad": True}),
    ("adamw", {"lr": 0.02, "betas": [0.8, 0.9], "eps": 1e-3, "weight_decay": 0.3, "maximize": True}),
    (
        "rmsprop",
        {"lr": 0.003, "alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1, "eps": 1e-3},
    ),
]


def lora():
    """`b` starts at zero, so the first gradient for `a` is exactly zero. That for `unused` always is."""
    return {"a": torch.randn(3, 2), "b": torch.zeros(2, 3), "unused": torch.ones(2)}


def loss_on(x):
    return lambda p: ((x + x @ p["a"] @ p["b"]).sin() - 0.5).square().mean() + 0 * p["unused"].sum()


def trained(optimizer, loss, params, steps=4, wrap=no_remat):
    def step(carry, _):
        params, state = carry
        updates, state = optimizer.update(ft.grad(loss)(params), state, params)
        return (optim.apply_updates(params, updates), state), None

    return ft.scan(wrap(step), (params, optimizer.init(params)), length=steps)[0]


def by_torch(make, loss, params, steps, max_norm=math.inf, factor=lambda step: 1):
    params = {name: weight.clone().requires_grad_() for name, weight in params.items()}
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer := make(params.values()), factor)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(params).backward()
        torch.nn.utils.clip_grad_norm_(params.values(), max_norm)
        optimizer.step(), schedule.step()
    return {name: weight.detach() for name, weight in params.items()}, optimizer


@pytest.mark.parametrize("name, options", SETTINGS)
def test_a_hundred_steps_are_those_of_torch(name, options, device, float64):
    loss, start = loss_on(torch.randn(5, 3)), lora()
    want, theirs = by_torch(partial(THEIRS[name], **options), loss, start, 100)
    got, state = trained(getattr(optim, name)(**options), loss, start, 100, partial(ft.jit, strict=True))
    assert_equal(got, want, 1e-10)
    moments = {key: value for key, value in next(iter(theirs.state.values()), {}).items() if key != "step"}
    assert_equal({key: state[key]["a"] for key in moments}, moments, 1e-10)
    assert state["step"] == 100


@pytest.mark.parametrize("name", THEIRS)
def test_complex_parameters(name, float64):
    start, loss = (
        {"z": torch.randn(3, dtype=torch.complex128)},
        lambda p: (p["z"].sin() - 1j).abs().square().sum(),
    )
    want = by_torch(partial(THEIRS[name], lr=0.01, weight_decay=0.1), loss, start, 5, max_norm=0.5)[0]
    optimizer = getattr(optim, name)({"z": torch.full((3,), 0.01)}, weight_decay=0.1)
    assert_equal(
        trained(optim.chain(optim.clip_by_global_norm(0.5), optimizer), loss, start, 5)[0], want, 1e-10
    )


def test_clipping_and_the_schedule_of_transformers():
    transformers = pytest.importorskip("transformers")
    theirs = transformers.get_cosine_schedule_with_warmup(torch.optim.SGD([torch.ones(1)], lr=1), 5, 30)
    start = {name: weight.double() for name, weight in lora().items()}
    loss = loss_on(torch.randn(5, 3, dtype=torch.float64))
    want = by_torch(partial(torch.optim.AdamW, lr=0.05), loss, start, 30, 0.01, theirs.lr_lambdas[0])[0]
    ours = optim.chain(
        optim.clip_by_global_norm(0.01), optim.adamw(optim.warmup_cosine_decay_schedule(0, 0.05, 5, 30))
    )
    assert_equal(trained(ours, loss, start, 30)[0], want, 1e-10)


def test_the_first_float32_step_is_as_close_as_float32_allows():
    gradient = torch.randn(100)
    update = (adam := optim.adam(1.0)).update(gradient, adam.init(gradient))[0]
    torch.testing.assert_close(update, -gradient / (gradient.abs() + 1e-8), rtol=4 * 2**-23, atol=0)


EVERY_OPTION = {
    "sgd": lambda h: optim.sgd(h[0], h[1], h[2] / 3, h[3]),
    "adam": lambda h: optim.adam(h[0], h[1:3], h[4], h[3], amsgrad=True, eps_root=h[4] ** 2),
    "adamw": lambda h: optim.adamw(h[0], (h[1], h[2]), h[4], h[3]),
    "rmsprop": lambda h: optim.rmsprop(h[0] / 9, h[1], h[4], h[3], h[2], centered=True),
    "clip": lambda h: optim.chain(optim.clip_by_global_norm(h[4]), optim.sgd(1.0)),
    "schedule": lambda h: optim.sgd(optim.warmup_cosine_decay_schedule(h[0], h[1], h[2] * 2, h[2] * 6, h[3])),
    "tree": lambda h: optim.adamw(
        {"a": h[:2], "b": lambda step: h[step], "unused": 0}, eps=0.1, weight_decay=lambda step: h[3] * step
    ),
}
FORMS = {
    "unrolled": (no_remat, no_remat),
    "rolled": (no_remat, partial(ft.jit, strict=True)),
    "in jit": (partial(ft.jit, strict=True), no_remat),
}


@rotated(name=EVERY_OPTION, form=FORMS)
@pytest.mark.slow
def test_every_hyperparameter_has_two_derivatives(name, form, float64):
    loss, start, (outer, inner) = loss_on(torch.randn(5, 3)), lora(), FORMS[form]
    final = lambda wrap, h: loss(trained(EVERY_OPTION[name](h), loss, start, wrap=wrap)[0])
    h, v = torch.tensor([0.05, 0.8, 0.9, 0.1, 0.02]), torch.randn(5)
    assert_is_gradient(outer(ft.grad(partial(final, inner)))(h), partial(final, no_remat), h)
    product = outer(lambda h: ft.hvp(partial(final, inner), h, v))(h)
    assert_is_gradient(product, lambda h: ft.grad(partial(final, no_remat))(h) @ v, h)


@pytest.mark.parametrize("name", THEIRS)
def test_a_gradient_of_zero_gives_no_nan_at_any_order(name):
    optimizer, x = (
        optim.chain(
            optim.clip_by_global_norm(1), getattr(optim, name)(eps=1e-3) if name != "sgd" else optim.sgd()
        ),
        torch.zeros(()),
    )
    f = lambda gradient: optimizer.update(gradient, optimizer.init(x), x)[0]
    for transform in (ft.grad, ft.jacfwd, ft.grad):
        f = transform(f)
        assert f(x).isfinite()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_jitted_step_reads_its_hyperparameters_at_each_call(backend, float64):
    rates, weight = {"w": torch.tensor(0.1)}, {"w": torch.randn(3)}
    optimizer = optim.chain(optim.clip_by_global_norm(limit := torch.tensor(0.5)), optim.adamw(rates))
    step = logged(lambda weight: optimizer.update(weight, optimizer.init(weight), weight)[0])
    jitted = ft.jit(step, backend=backend, strict=True)
    jitted(weight)
    rates["w"] = torch.tensor(0.3)
    limit.mul_(1e-8)
    got, captures = jitted(weight), len(step.log)
    assert_equal((got, captures), (step(weight), 1), 1e-12)


@rotated(name=THEIRS, form=FORMS)
def test_tasks_share_their_first_weights_and_have_their_own_rates(name, form, float64):
    (outer, inner), start, tasks, rates = FORMS[form], lora(), torch.randn(2, 5, 3), torch.tensor([0.01, 0.03])
    task = lambda wrap, p, x, rate: loss_on(x.cos())(
        trained(getattr(optim, name)(rate), loss_on(x), p, wrap=wrap)[0]
    )
    want = ft.grad(lambda p: sum(map(partial(task, no_remat, p), tasks, rates)))(start)
    got = outer(ft.grad(lambda p: ft.vmap(partial(task, inner, p))(tasks, rates).sum()))(start)
    torch.testing.assert_close(got, want, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sums_and_counts_stay_exact_beside_half_precision(dtype):
    optimizer = optim.chain(optim.clip_by_global_norm(1e6), optim.adam(0.0))
    params = torch.full((4,), 300.0, dtype=dtype)  # whose square overflows float16
    weights, (_, state) = trained(optimizer, lambda p: (p * params).sum(), params, 3000, ft.jit)
    assert_equal((weights, state["step"]), (params, torch.tensor(3000)))
    torch.testing.assert_close(
        state["exp_avg_sq"], torch.full((4,), 9e4 * (1 - 0.999**3000)), rtol=1e-3, atol=0
    )


def stored_optimizers():
    options = {
        "sgd": {"momentum": 0.9},
        "adam": {"amsgrad": True},
        "adamw": {},
        "rmsprop": {"momentum": 0.5, "centered": True},
    }
    return {
        name: optim.chain(optim.clip_by_global_norm(9), getattr(optim, name)(**options[name]))
        for name in THEIRS
    }


def test_a_state_is_saved_and_resumed(tmp_path):
    """The sample has each state after one step, and the next update. It is never regenerated."""
    stored, params = torch.load(Path(__file__).parents[1] / "stored_optimizer_states.pt"), {"w": torch.ones(2)}
    for name, optimizer in stored_optimizers().items():
        torch.save(optimizer.update(params, optimizer.init(params), params)[1], tmp_path / "state.pt")
        for state in (stored[name]["state"], torch.load(tmp_path / "state.pt")):
            assert_equal(optimizer.update(params, state, params)[0], stored[name]["update"], 1e-7)


def test_trees_match_by_key_path_and_other_leaves_pass():
    params = {"w": torch.ones(2), "name": "layer", "inner": [torch.ones(1), None]}
    gradients = {"inner": [torch.full((1,), 2.0), None], "name": "layer", "w": torch.ones(2)}
    optimizer = optim.sgd(np.float32(0.5), momentum=0.9)
    updates, state = optimizer.update(gradients, optimizer.init(params), params)
    new = optim.apply_updates(params, updates)
    assert_equal(new, {"w": torch.full((2,), 0.5), "name": "layer", "inner": [torch.zeros(1), None]})
    assert list(new) == list(params) and all(map(torch.is_tensor, optree.tree_leaves(state)))


P = {"layer": {"w": torch.ones(2, 3)}}
ADAMW = optim.adamw()
update = lambda gradients, optimizer=ADAMW: optimizer.update(gradients, optimizer.init(P), P)
MISTAKES = {
    r"gradients\['layer'\] is a dict with keys \['v'\]": lambda: update({"layer": {"v": torch.ones(2, 3)}}),
    r"gradients\['layer'\]\['w'\] has shape \[3\]": lambda: update({"layer": {"w": torch.ones(3)}}),
    r"gradients\['layer'\]\['w'\] must be a floating-point tensor, got NoneType": lambda: update(
        {"layer": None}
    ),
    r"updates\['layer'\]\['w'\] has shape": lambda: optim.apply_updates(P, {"layer": {"w": torch.ones(1)}}),
    r"lr\['layer'\]\['w'\] has shape \[2\]": lambda: update(P, optim.sgd(torch.ones(2))),
    r"lr is a dict with keys \['other'\]": lambda: update(P, optim.sgd({"other": 0.1})),
    "needs the parameters": lambda: ADAMW.update(P, ADAMW.init(P)),
    "state must be one from this optimizer": lambda: ADAMW.update(P, optim.sgd().init(P), P),
    "such as as_function gives": lambda: ADAMW.init(torch.nn.Linear(1, 1).parameters()),
    "must be floating-point or complex": lambda: ADAMW.init([torch.arange(2)]),
    "betas must be a pair": lambda: optim.adam(betas=0.9),
    "lr must be a number": lambda: optim.adam("1e-3"),
    "argument 1 must have an init": lambda: optim.chain(ADAMW, optim.sgd),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mismatch_is_a_type_error_that_says_where(words):
    with pytest.raises(TypeError, match=words):
        MISTAKES[words]()


@pytest.mark.parametrize(
    "make",
    [
        lambda: optim.sgd(-1),
        lambda: optim.sgd(nesterov=True),
        lambda: optim.adam(betas=(0.9, 1)),
        lambda: optim.rmsprop(eps=math.nan),
        lambda: optim.warmup_cosine_decay_schedule(0, 1, 10, 5),
    ],
)
def test_a_number_out_of_range(make):
    with pytest.raises(ValueError):
        make()


def test_values_at_the_ends_of_their_ranges(float64):
    loss, start = loss_on(torch.randn(5, 3)), lora()
    plain = trained(optim.sgd(0.1), loss, start)[0]
    assert_equal(trained(optim.sgd(0.1, torch.tensor(0.0), dampening=0.5), loss, start)[0], plain, 1e-12)
    for limit, slope in ((0, 0), (math.inf, 1)):
        assert ft.grad(lambda x: optim.clip_by_global_norm(limit).update(x, ())[0])(torch.tensor(2.0)) == slope


def test_rates_may_be_a_modules_parameters():
    rates, params = torch.nn.ParameterDict({"w": torch.ones(2)}), {"w": torch.full((2,), 3.0)}
    step = ft.jit(lambda params: (sgd := optim.sgd(rates)).update(params, sgd.init(params))[0], strict=True)
    step(params)["w"].sum().backward()
    assert_equal(rates["w"].grad, -params["w"])
