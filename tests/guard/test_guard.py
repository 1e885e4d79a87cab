"""A graph never goes stale, and state that the function did not read never causes a capture."""

import collections
import contextvars
import copy
import dataclasses
import functools
import gc
import itertools
import operator
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from support import assert_equal, logged, no_remat
from torch import nn

import ftcheck as ft

X = torch.arange(4.0)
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
def test_an_attribute_is_guarded_on(make):
    holder = types.SimpleNamespace(config=make())
    jitted = ft.jit(lambda x: x * holder.config.rate)
    for holder.config.rate in (1.0, 2.0):
        assert_equal(jitted(X), X * holder.config.rate)


@pytest.mark.parametrize(
    "cls", [collections.UserDict, collections.ChainMap, collections.UserList, collections.deque]
)
def test_an_entry_is_guarded_in(cls):
    rates = cls({0: 0.0})
    jitted = ft.jit(lambda x: x * rates[0])
    for rates[0] in (1.0, 2.0):
        assert_equal(jitted(X), X * rates[0])


def test_a_local_import_and_a_context_variable_are_guarded(monkeypatch):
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


def test_a_default_that_fn_fills_in_is_guarded_and_its_log_is_not():
    options, config, log = Options(), types.SimpleNamespace(scale=None), []

    def fn(x):
        log.append("ran")
        config.scale = config.scale or 1.0
        return x * options.setdefault("rate", 1.0) * options.lazy * config.scale

    jitted = ft.jit(fn)
    assert_equal([jitted(X), jitted(X)], [X, X])  # the first call has a capture of its own
    assert log == ["ran", "ran"]
    log.clear()
    assert_equal((jitted(X), log), (X, []))
    for change in (
        lambda: options.update(rate=2.0),
        lambda: setattr(options, "lazy", 3.0),
        lambda: setattr(config, "scale", 5.0),
    ):
        change()
        assert_equal(jitted(X), fn(X))


def test_optimizers_hooks_classes_and_sets_are_guarded():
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


class Penalty:
    def __init__(self):
        self.weight = RATE

    def __rmul__(self, x):
        return x * self.weight * Penalty.extra

    extra = 1.0


def test_special_methods_are_guarded(monkeypatch):
    jitted = ft.jit(lambda x: Penalty().__rmul__(x))
    jitted(X)
    monkeypatch.setitem(globals(), "RATE", 2.0)
    assert_equal(jitted(X), 2 * X)
    monkeypatch.setattr(Penalty, "extra", 3.0)
    assert_equal(jitted(X), 6 * X)


@pytest.mark.parametrize(
    "read",
    [
        lambda o: getattr(o, "rate" + str(1)),
        lambda o: getattr(o.me, f"rate{1 + 0 * len(o.all)}"),
        lambda o: getattr(o.all[0], NAME),
        lambda o: getattr(o, NAME, "other"),
        lambda o: sum(each for each in vars(o).values() if type(each) is float),
        lambda o: o.__dict__[NAME],
        lambda o: operator.attrgetter(NAME)(o),
        lambda o: copy.copy(o).rate1,
        lambda o: o.weak().rate1,
    ],
)
def test_an_attribute_that_is_read_indirectly(read):
    options = Penalty()
    del options.weight
    options.me, options.all, options.weak = options, [options], weakref.ref(options)
    jitted = ft.jit(lambda x: x * read(options))
    for options.rate1 in (1.0, 2.0):
        assert_equal(jitted(X), X * options.rate1)


NAME = "rate1"


def holders(tensor):
    pair = collections.namedtuple("pair", "first second")
    return {
        "cell": lambda x: x * tensor,
        "default": lambda x, t=tensor: x * t,
        "keyword default": lambda x, *, t=tensor: x * t,
        "partial": functools.partial(torch.mul, tensor),
        "tuple": lambda x, t=(1, pair(None, (tensor,))): x * t[1].second[0],  # noqa: B008
        "attribute": lambda x, o=types.SimpleNamespace(ts=[{"t": tensor}]): x * o.ts[0]["t"],  # noqa: B008
        "class": lambda x, cls=type("Holder", (), {"t": tensor}): x * cls().t,  # noqa: B008
        "mapped": lambda x: torch.vmap(torch.mul)(x, tensor),
    }


@pytest.mark.parametrize("holder", holders(None))
def test_a_tensor_is_current_and_gets_its_gradient_wherever_it_is_held(holder):
    tensor = torch.ones(4, requires_grad=True)
    fn = logged(holders(tensor)[holder])
    jitted = ft.jit(ft.remat(fn))
    for _ in range(2):
        fn.log.clear()
        tensor.data += 1
        assert_equal((y := jitted(X), torch.autograd.grad(y.sum(), tensor)), (X * tensor, (X,)))
    assert fn.log == []


def test_an_outer_jit_guards_what_an_inner_one_reads():
    options = types.SimpleNamespace(rate=1.0, weight=X + 1)
    inner = ft.jit(lambda x: x * options.rate * options.weight)
    inner(X)
    outer = ft.jit(lambda x: inner(x) + 1)
    for options.rate, options.weight in ((1.0, X), (1.0, -X), (2.0, X)):
        assert_equal(outer(X), X * options.rate * options.weight + 1)


def test_what_was_not_read_causes_no_capture():
    class Trainer:
        def update(self, x):
            self.log.append(None)
            if self.log is None:
                return self.steps
            return self.dropout(x) * self.rate

    trainer = Trainer()
    trainer.log, trainer.rate, trainer.dropout, step = [], 2.0, nn.Dropout(), ft.jit(trainer.update)
    for trainer.steps in range(6):
        trainer.dropout.train(trainer.steps % 2 == 0)
        setattr(trainer, f"result{trainer.steps}", step(X))
    assert len(trainer.log) == 2


def test_objects_that_are_alike_share_a_capture_and_come_back_as_themselves():
    @dataclasses.dataclass(frozen=True)
    class Batch:
        x: torch.Tensor

    fn = logged(lambda batch: batch.x + 1)
    jitted, returning = ft.jit(fn), ft.jit(lambda batch: (batch.x + 1, batch))
    for batch in (Batch(X), Batch(-X)):
        assert_equal(jitted(batch), batch.x + 1)
        assert returning(batch)[1] is batch
    assert len(fn.log) == 1


def test_guarding_runs_none_of_the_user_s_code():
    calls = []

    class Nosy(dict):
        def __getitem__(self, name):
            calls.append(name)
            return super().__getitem__(name)

        def __getattribute__(self, name):
            calls.append(name)
            return super().__getattribute__(name)

    rates = Nosy(used=2.0, other=3.0)
    jitted = ft.jit(lambda x: x * rates["used"])
    assert_equal([jitted(X), jitted(X)], [2 * X, 2 * X])
    assert calls == ["used"]


def test_a_branch_for_the_first_call_is_taken_once():
    state, average = {"shape": None}, torch.zeros(1)

    def update(x):
        if state["shape"] is None:
            state["shape"] = x.shape
            return average.copy_(x)
        return average.lerp_(x, 0.5)

    jitted = ft.jit(update)
    assert [jitted(torch.tensor([value])).item() for value in (1.0, 3.0, 6.0)] == [1.0, 2.0, 4.0]


def stateful():
    box, history, rates, array, steps = (
        types.SimpleNamespace(n=0, last=X),
        [],
        itertools.count(),
        np.zeros(1),
        0,
    )

    def attribute(x):
        box.n += 1
        return x * box.n

    def variable(x):
        nonlocal steps
        steps += 1
        return x * steps

    def tensor(x):
        box.last = box.last + x.detach()
        return x * box.last

    def length(x):
        history.append(None)
        return x * len(history)

    def elements(x):
        array[0] += 1
        return x * array.item()

    def collected(x):
        history.append(x.detach() * 2)
        return x * 1

    iterator = lambda x: x * next(rates)
    return {f.__name__: f for f in (attribute, variable, tensor, length, elements, collected, iterator)}


@pytest.mark.parametrize("name", stateful())
@pytest.mark.parametrize("outer", [no_remat, lambda f: ft.grad(lambda x: f(x).sum())])
def test_a_function_that_overwrites_state_runs_as_it_is(name, outer):
    want, jitted = outer(stateful()[name]), outer(ft.jit(stateful()[name]))
    with pytest.warns(UserWarning, match="jit: .* runs as it is") as caught:
        assert_equal([jitted(X) for _ in range(4)], [want(X) for _ in range(4)])
    assert len(caught) == 1 and caught[0].filename == __file__


def test_an_import_during_a_capture_stays(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("RATE = 1.0\nRATE += 1\n")
    monkeypatch.syspath_prepend(tmp_path)

    def fn(x):
        import imported_late

        return x * imported_late.RATE

    jitted = ft.jit(fn)
    assert_equal(jitted(X), 2 * X)
    sys.modules["imported_late"].RATE = 3.0
    assert_equal(jitted(X), 3 * X)
    del sys.modules["imported_late"]


def test_a_list_whose_length_is_read_is_no_log():
    log = []

    def fn(x):
        log.append(None)
        return x * len(log)

    jitted = ft.jit(fn)
    with pytest.warns(UserWarning, match="overwrites `log`"):
        assert [jitted(X)[1].item() for _ in range(3)] == [1, 2, 3]


class Base:
    rate = 1.0


class Point(collections.namedtuple("Point", "x")):
    pass


def by_a_name_in_a_tuple(owner, names=("rate",)):
    return getattr(owner, names[0])


@pytest.mark.parametrize(
    "read",
    [
        by_a_name_in_a_tuple,
        operator.attrgetter("rate"),
        lambda owner: float("{0.rate}".format(owner)),  # noqa: UP030, UP032
        lambda owner: getattr(owner, "".join(["ra", "te"])),
    ],
)
@pytest.mark.parametrize("make", [Base, types.SimpleNamespace, nn.Module, lambda: Point(0)])
def test_an_attribute_is_guarded_however_it_is_named(make, read):
    owner = make()
    jitted = ft.jit(lambda x: x * read(owner))
    for owner.rate in (2.0, 3.0):
        assert_equal(jitted(X), X * owner.rate)


@pytest.mark.parametrize(
    "hide",
    [
        lambda table: lambda get=table.get: get("rate"),
        lambda table: lambda view=types.MappingProxyType(table): view["rate"],
        lambda table: lambda view=table.values(): sum(view),  # noqa: B008
    ],
)
def test_a_dict_is_guarded_through_its_methods_and_views(hide):
    read = hide(table := {"rate": 2.0})
    jitted = ft.jit(lambda x: x * read())
    for table["rate"] in (2.0, 3.0):
        assert_equal(jitted(X), X * table["rate"])


def test_an_inherited_class_attribute_is_guarded(monkeypatch):
    owner = type("Derived", (Base,), {})()
    jitted = ft.jit(lambda x: x * owner.rate)
    jitted(X)
    monkeypatch.setattr(Base, "rate", 5.0)
    assert_equal(jitted(X), X * 5)


def test_a_module_that_was_an_argument_is_not_kept_alive():
    jitted, module = ft.jit(lambda module, x: module(x)), nn.Linear(4, 1)
    jitted(module, X)
    alive, module = weakref.ref(module), None
    gc.collect()
    assert alive() is None


def test_the_first_attribute_of_one_of_our_closures_is_noticed():
    update = ft.optim.sgd().update
    jitted = ft.jit(lambda x: x * getattr(update, "scale", 1.0))
    assert jitted(torch.ones(())) == 1
    update.scale = 5.0
    assert jitted(torch.ones(())) == 5
