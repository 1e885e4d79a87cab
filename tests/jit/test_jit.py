import collections
import contextvars
import dataclasses
import functools
import os
import random
import shutil
import subprocess
import sys
import threading
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from measure import op_count, peak_bytes
from support import MIB, assert_equal, curve, no_remat, sines
from torch import nn
from torch.func import functional_call

import ftcheck as ft

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
BACKENDS = ["eager", pytest.param("inductor", marks=[needs_compiler, pytest.mark.filterwarnings("ignore")])]


def loss(params, x, remat=ft.remat):
    def block(x):
        a, b = F.layer_norm(x @ params["w"], (4,)).chunk(2, -1)
        return torch.cat([a.T.sin().T, b.relu()], -1).mul_(2) + x

    return remat(block)(remat(block, policy=ft.save_matmuls)(x)).square().mean()


def meta(params, x, mode="reverse"):
    step = ft.remat(lambda p: {"w": p["w"] - 0.1 * ft.grad(loss, mode=mode)(p, x)["w"]})
    return loss(step(step(params)), x)


STEPS = {
    "grad": ft.value_and_grad(loss),
    "hvp": lambda p, x: ft.hvp(lambda p: loss(p, x), p, p),
    "per_sample": ft.vmap(ft.grad(lambda p, x: loss(p, x[None])), (None, 0)),
    "meta": ft.grad(meta),
    "mixed": ft.grad(lambda p, x: meta(p, x, "mixed")),
    "scan": ft.grad(lambda p, x: ft.scan(lambda c, row: ((c @ p["w"] + row).sin(), c), x[0], x)[1].sum()),
    "min_cut": ft.grad(ft.remat(lambda p, x: loss(p, x, no_remat), policy=ft.min_cut())),
    "budget": ft.grad(ft.remat(lambda p, x: loss(p, x, no_remat), policy=ft.memory_budget("1MiB"))),
}


@pytest.mark.parametrize("step", STEPS)
def test_a_captured_step_equals_the_eager_one_on_new_data(step, device, float64):
    jitted = ft.jit(STEPS[step])
    for _ in range(2):
        args = {"w": torch.randn(4, 4)}, torch.randn(5, 4)
        assert_equal(jitted(*args), STEPS[step](*args), 1e-10)


def test_replayed_views_survive_another_layout(device):
    weight, x = torch.randn(4, 3, 3, 3), torch.randn(2, 3, 6, 6).contiguous(memory_format=torch.channels_last)
    step = ft.grad(ft.remat(lambda x, w: F.group_norm(F.conv2d(x, w), 2)[:, 1:].mT.sin().sum()))
    assert_equal(ft.jit(step)(x, weight), step(x, weight), 1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_saving_and_the_dropout_mask_survive(backend):
    weight, x = torch.eye(64), torch.ones(MIB // 256, 64)
    block = lambda x, w: sines(sines(sines(x @ w, 1) @ w, 1) @ w, 1)

    def total(remat, x, w):
        for _ in range(6):
            x = remat(block)(x, w)
        return x.sum()

    def step(x, w):
        kept, slope = ft.value_and_grad(ft.remat(lambda row: F.dropout(row).sum()))(x[0])
        return ft.grad(total, 1)(ft.remat, x, w), kept, slope

    jitted = ft.jit(step, backend=backend)
    (gradient, kept, slope), (_, _, other) = jitted(x, weight), jitted(x, weight)
    assert_equal(gradient, ft.grad(total, 1)(no_remat, x, weight), 1e-5)
    assert kept == slope.sum() and not torch.equal(slope, other)
    assert peak_bytes(lambda: jitted(x, weight)) < 0.6 * peak_bytes(
        lambda: ft.grad(total, 1)(no_remat, x, weight)
    )


def test_dead_code_is_dropped_and_effects_are_not():
    def fn(x, counter):
        x.erf(), counter.add_(1)
        return x.sin()

    jitted, counter = ft.jit(fn), torch.zeros(())
    jitted(torch.ones(2), counter)
    assert op_count(lambda: jitted(torch.ones(2), counter), "erf") == 0 and counter == 2


X = torch.arange(4.0)


@pytest.mark.parametrize(
    "first, second",
    [
        ((X, 2), (X[:3], 2)),
        ((X, 2), (X.double(), 2)),
        ((X, 2), (X, 3)),
        ((X, 2), (X, 2.0)),
        ((X[:2], 2), (X[::2], 2)),
        ((X, X), (X, X + 1)),
        (({"a": X, "b": -X}, 2), ({"b": -X, "a": X}, 2)),
    ],
)
def test_each_kind_of_change_captures_once_more(first, second):
    captures = []

    def fn(tree, factor):
        captures.append(1)
        return (next(iter(tree.values())) if isinstance(tree, dict) else tree) * factor, type(factor) is int

    want, jitted = [fn(*first), fn(*second)], ft.jit(fn)
    assert_equal([jitted(*args) for args in (first, second, first, second)], want * 2)
    assert len(captures) == 2 + 2


RATE = 1.0


def test_closed_over_python_state_is_never_stale(monkeypatch):
    scale, options, config, dropout = (
        1.0,
        {"power": [1]},
        types.SimpleNamespace(shift=0.0),
        nn.Dropout(1.0).eval(),
    )
    helper = lambda x: x * RATE
    fn = lambda x: dropout(helper(x * scale) ** options["power"][0] + config.shift)
    jitted = ft.jit(fn)
    assert_equal(jitted(X), fn(X))
    scale = 2.0
    assert_equal(jitted(X), fn(X))
    for change in (
        lambda: options["power"].insert(0, 2),
        lambda: setattr(config, "shift", 1.0),
        lambda: monkeypatch.setitem(globals(), "RATE", 3.0),
        dropout.train,
    ):
        change()
        assert_equal(jitted(X), fn(X))


class Options(dict):
    @functools.cached_property
    def lazy(self):
        return 1.0


def function_with_attributes(): ...


@pytest.mark.parametrize(
    "make",
    [lambda: types.ModuleType("config"), threading.local, Options, lambda: function_with_attributes],
    ids=["module", "local", "dict_subclass", "function"],
)
def test_an_attribute_is_watched_on(make):
    holder = types.SimpleNamespace(config=make())
    jitted = ft.jit(lambda x: x * holder.config.rate)
    for holder.config.rate in (1.0, 2.0):
        assert_equal(jitted(X), X * holder.config.rate)


@pytest.mark.parametrize(
    "cls", [collections.UserDict, collections.ChainMap, collections.UserList, collections.deque]
)
def test_an_entry_is_watched_in(cls):
    rates = cls({0: 0.0})
    jitted = ft.jit(lambda x: x * rates[0])
    for rates[0] in (1.0, 2.0):
        assert_equal(jitted(X), X * rates[0])


def test_a_local_import_and_a_context_variable_are_watched(monkeypatch):
    monkeypatch.setitem(sys.modules, "some_settings", settings := types.ModuleType("some_settings"))
    shift = contextvars.ContextVar("shift", default=0.0)

    def fn(x):
        from some_settings import rate

        return x * rate + shift.get()

    jitted = ft.jit(fn)
    for settings.rate in (1.0, 2.0):
        assert_equal(jitted(X), fn(X))
    shift.set(1.0)
    assert_equal(jitted(X), fn(X))


def test_a_script_s_loop_variable_forces_no_capture(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", script := types.ModuleType("__main__"))
    captures, options = [], types.SimpleNamespace(step=2.0)
    jitted = ft.jit(lambda x: captures.append(__name__ == "__main__") or x * options.step)
    for script.step in range(3):
        jitted(X)
    assert len(captures) == 1


def test_an_attribute_is_not_mistaken_for_a_global(monkeypatch):
    captures, options = [], types.SimpleNamespace(RATE=2.0)
    jitted = ft.jit(lambda x: captures.append(1) or x * options.RATE)
    for unrelated in (3.0, 4.0):
        monkeypatch.setitem(globals(), "RATE", unrelated)
        jitted(X)
    assert len(captures) == 1


def test_a_default_that_fn_fills_in_is_watched_and_its_log_is_not():
    options, config, log = Options(), types.SimpleNamespace(scale=None), []

    def fn(x):
        log.append(len(log))
        config.scale = config.scale or 1.0
        return x * options.setdefault("rate", 1.0) * options.lazy * config.scale

    jitted = ft.jit(fn)
    assert_equal(jitted(X), X)
    log.clear()
    assert_equal((jitted(X), log), (X, []))
    for change in (
        lambda: options.update(rate=2.0),
        lambda: setattr(options, "lazy", 3.0),
        lambda: setattr(config, "scale", 5.0),
    ):
        change()
        assert_equal(jitted(X), fn(X))


def test_autocast_is_part_of_the_key():
    jitted, x = ft.jit(lambda x: x @ x), torch.ones(2, 2)
    with torch.autocast("cpu"):
        assert jitted(x).dtype is torch.bfloat16
    assert jitted(x).dtype is torch.float32


def test_the_cache_is_bounded_and_warns():
    captures = []
    jitted = ft.jit(lambda x, k: captures.append(k) or x * k)
    with pytest.warns(UserWarning, match="captured <lambda> 8 times") as caught:
        for k in (*range(20), 19, 0):
            jitted(X, k)
    assert captures == [*range(20), 0] and caught[0].filename == __file__


def test_a_module_works_through_functional_call():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(5, 4)
    state = {name: each.clone() for name, each in model.state_dict().items()}
    assert_equal(ft.jit(lambda state, x: functional_call(model, state, x))(state, x), model(x))
    assert_equal(state, dict(model.state_dict()))


ARRAY, LINEAR = np.ones(4), nn.Linear(4, 4)


@pytest.mark.parametrize(
    "fn, words",
    [
        (lambda x: x + X, r"shape \[4\] used at .*test_jit.py.*Pass it in"),
        (lambda x: x + X.sum().item(), "Pass it in"),
        (LINEAR, "functional_call"),
        (lambda x: x + torch.from_numpy(ARRAY), "Pass it in"),
        (lambda x: x if x.sum() > 0 else -x, r"test_jit.py:\d+ .*needs the values"),
        (lambda x: len(x[x > 1]) * x, "needs the values"),
        (lambda x: torch.tensor(x.tolist()), "needs the values"),
        (lambda x: x.numpy(), "needs the values"),
        (lambda x: x + X.tolist()[0], "Pass it in"),
        (lambda x: (torch.manual_seed(0), F.dropout(x))[1], "seeds or rewinds"),
        (
            ft.grad(lambda x: ft.grad(lambda y: F.dropout(y).sin().sum(), mode="mixed")(x).sum()),
            "seeds or rewinds",
        ),
        (lambda x: x if x.grad is None else x.grad, r"\.grad"),
        (lambda x, generator=np.random.default_rng(0): x * generator.normal(), "Python's or numpy's"),  # noqa: B008
        (lambda x: x * random.random(), "Python's or numpy's"),
        (lambda x: x * np.random.rand(), "Python's or numpy's"),
    ],
)
def test_what_a_graph_would_freeze_is_refused(fn, words):
    with pytest.raises(ft.RematError, match=words):
        ft.jit(fn)(X.clone())


def test_it_stays_differentiable(float64):
    inner = ft.grad(ft.remat(lambda x: (curve(x) * x.detach()).sum()))
    jitted, x = ft.jit(inner), torch.randn(3)
    jitted(x)
    assert_equal(ft.jacrev(jitted)(x), ft.jacrev(inner)(x))
    assert_equal(ft.vmap(jitted)(x), ft.vmap(inner)(x))
    x.requires_grad_()
    assert_equal(torch.autograd.grad(jitted(x).sum(), x), torch.autograd.grad(inner(x).sum(), x))


def test_bad_input():
    with pytest.raises(ft.RematError, match="changes a container"):
        ft.jit(lambda tree: tree.update(x=-tree["x"]))({"x": X})
    with pytest.raises(TypeError, match="must be a pytree node"):
        ft.jit(lambda x: types.SimpleNamespace(y=-x))(X)
    with pytest.raises(ValueError, match="backend"):
        ft.jit(curve, backend="xla")
    with pytest.raises(TypeError, match=r"args\[1\]\['a'\].*hashable"):
        ft.jit(curve)(X, {"a": ARRAY})


def test_a_missing_compiler_is_named(tmp_path):
    code = "import torch, ftcheck; ftcheck.jit(torch.sin, backend='inductor')(torch.ones(2))"
    environment = os.environ | {"CXX": str(tmp_path / "none"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert 'RematError: jit: backend="inductor" needs a C++ compiler' in done.stderr


def test_optimizers_hooks_classes_and_sets_are_watched():
    @dataclasses.dataclass(slots=True)
    class Slotted:
        gain: float = 1.0

    class Base:
        shift = 0.0

    class Config(Base):
        pass

    optimizer, layer = torch.optim.SGD([torch.ones(1)], lr=1.0), nn.Tanh()
    slotted, config, frozen = Slotted(), Config(), set()
    fn = lambda x: layer(x) * optimizer.param_groups[0]["lr"] * slotted.gain + config.shift + ("a" in frozen)
    jitted = ft.jit(fn)
    for change in (
        lambda: None,
        lambda: optimizer.param_groups[0].update(lr=0.5),
        lambda: layer.register_forward_hook(lambda module, args, output: -output),
        lambda: setattr(slotted, "gain", 3.0),
        lambda: setattr(Base, "shift", 1.0),
        lambda: setattr(config, "shift", 2.0),
        lambda: frozen.add("a"),
    ):
        change()
        assert_equal(jitted(X), fn(X))


def test_slices_of_one_data_set_share_a_capture():
    captures, data = [], torch.randn(12, 3)
    step = ft.grad(ft.remat(lambda x: captures.append(1) or x.T.cos().sin().sum()))
    got = list(map(ft.jit(step), data.split(2)))
    assert len(captures) == 1
    assert_equal(torch.cat(got), step(data))


def test_the_random_stream_is_the_eager_one_and_detach_holds():
    fn, p = lambda x: (F.dropout(x), x.detach()), torch.ones(50, requires_grad=True)
    with torch.no_grad():
        want, _ = fn(p)
        torch.manual_seed(0)
        got, detached = ft.jit(fn)(p)
    assert torch.equal(got, want) and not detached.requires_grad
