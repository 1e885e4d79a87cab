"""Whatever a capture reads is guarded or known to be constant, or the function is not captured."""

import array
import collections
import contextlib
import datetime
import decimal
import enum
import fnmatch
import functools
import importlib.machinery
import io
import logging
import math
import multiprocessing
import os
import pathlib
import random
import sys
import threading
import time
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, leaf, logged
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import ftcheck as ft

X = torch.arange(4.0)
LONG = 20_000


def environment(patch, _):
    patch.setenv("RATE", "1")
    return lambda: float(os.environ["RATE"]), lambda: patch.setenv("RATE", "2")


def unset_variable(patch, _):
    patch.delenv("RATE", raising=False)
    return lambda: float(os.getenv("RATE", "1")), lambda: patch.setenv("RATE", "2")


def flag(*_):
    return lambda: torch.get_num_threads(), lambda: torch.set_num_threads(2)


def event(*_):
    is_done = threading.Event()
    return lambda: 1 + is_done.is_set(), is_done.set


def log_level(*_):
    logger = logging.Logger("quiet", logging.ERROR)
    return lambda: 1 + (logger.getEffectiveLevel() == logging.INFO), lambda: logger.setLevel(logging.INFO)


def cached(cache):
    def make(*_):
        config = types.SimpleNamespace(rate=1)
        rate = cache(lambda name: config.rate)
        rate("rate")
        return lambda: rate("rate"), lambda: (vars(config).update(rate=2), rate.cache_clear(), rate("rate"))

    return make


def cached_object(*_):
    config = functools.cache(lambda: types.SimpleNamespace(rate=1))
    config()
    return lambda: config().rate, lambda: vars(config()).update(rate=2)


def entry_of(make):
    def state(*_):
        table = make()
        return lambda: float(table[LONG - 1]), lambda: table.__setitem__(LONG - 1, 2)

    return state


def member(*_):
    seen = set(range(LONG))
    return lambda: 1 + (-1 in seen), lambda: seen.add(-1)


def length(*_):
    history = [0] * LONG
    return lambda: len(history) - LONG + 1, lambda: history.append(0)


def compared(*_):
    config, default = types.SimpleNamespace(rate=1), types.SimpleNamespace(rate=1)
    return lambda: 1 + ([config] != [default]), lambda: vars(config).update(rate=2)


def formatted(*_):
    config = types.SimpleNamespace(digit=1)
    return lambda: int(f"{config}"[-2]), lambda: vars(config).update(digit=2)


class Trainer:
    epoch = 1


def proxy(*_):
    trainer = Trainer()
    weak = weakref.proxy(trainer)
    return lambda: weak.epoch, lambda: setattr(trainer, "epoch", 2)


def library_function(patch, _):
    return lambda: math.floor(1.5), lambda: patch.setattr(math, "floor", math.ceil)


def builtin(patch, _):
    return lambda: round(1.25), lambda: patch.setitem(globals(), "round", math.ceil)


def code(*_):
    rate = lambda: 1
    return lambda: rate(), lambda: setattr(rate, "__code__", (lambda: 2).__code__)


def by_its_module(find):
    def state(patch, _):
        patch.setitem(sys.modules, "some_rates", module := types.ModuleType("some_rates"))
        module.__spec__, module.rate = importlib.machinery.ModuleSpec("some_rates", None), 1
        return lambda: find("some_rates").rate, lambda: setattr(module, "rate", 2)

    return state


def named_logger(*_):
    logging.getLogger("rates").setLevel(1)
    return lambda: logging.getLogger("rates").level, lambda: logging.getLogger("rates").setLevel(2)


def enum_member(*_):
    size = enum.Enum("Size", {"SMALL": {"rate": 1}}).SMALL
    return lambda: size.value["rate"], lambda: size.value.update(rate=2)


def loader(*_):
    batches = torch.utils.data.DataLoader(rows := [0])
    return lambda: len(batches), lambda: rows.append(0)


def index_array(*_):
    table = np.ones(2**18)

    def read():
        index = np.array([1])
        first = table[index].item()
        index += 1
        return first * table[index].item()

    return read, lambda: table.__setitem__(1, 2)


def shared_value(*_):
    rate = multiprocessing.RawValue("d", 1)
    return lambda: rate.value, lambda: setattr(rate, "value", 2)


def lock(*_):
    busy = threading.Lock()
    return lambda: 1 + busy.locked(), busy.acquire


def file(_, folder):
    (path := folder / "rate").write_text("1")
    return lambda: int(path.read_text()), lambda: path.write_text("2")


def missing_file(_, folder):
    path = str(folder / "stop")
    return lambda: 1 + os.path.exists(path), lambda: (folder / "stop").touch()


def array_file(_, folder):
    np.save(path := str(folder / "rate.npy"), 1)
    return lambda: int(np.load(path)), lambda: np.save(path, 2)


def buffer(*_):
    text = io.StringIO("1")
    return lambda: int(text.getvalue()), lambda: text.write("2")


def extension(*_):
    rates = array.array("d", [1])
    return lambda: rates[0], lambda: rates.__setitem__(0, 2)


def whole(make):
    def state(*_):
        table = make()
        return lambda: float(max(table)), lambda: table.__setitem__(LONG - 1, 2)

    return state


def by_globals(patch, _):
    patch.setitem(globals(), "SOME_RATE", 1)
    name = "SOME_RATE".lower()
    return lambda: globals()[name.upper()], lambda: patch.setitem(globals(), "SOME_RATE", 2)


# Each gives a function that reads 1, and a change after which it reads 2.
GUARDED = {
    **{make.__name__: make for make in (environment, unset_variable, flag, event, log_level, cached_object)},
    **{
        make.__name__: make
        for make in (member, length, compared, formatted, proxy, library_function, builtin, code)
    },
    **{make.__name__: make for make in (named_logger, enum_member, loader, index_array)},
    "sys.modules": by_its_module(lambda name: sys.modules[name]),
    "import_module": by_its_module(lambda name: importlib.import_module(name)),
    "cache": cached(functools.cache),
    "bounded cache": cached(functools.lru_cache(2)),
    "long list": entry_of(lambda: [1] * LONG),
    "long deque": entry_of(lambda: collections.deque([1] * LONG)),
    "long dict": entry_of(lambda: dict.fromkeys(range(LONG), 1)),
    "large array": entry_of(lambda: np.ones(2**18)),
}
NOT_CAPTURED = {
    **{make.__name__: make for make in (file, missing_file, array_file, buffer, extension, by_globals)},
    **{make.__name__: make for make in (shared_value, lock)},
    "all of a long list": whole(lambda: [1] * LONG),
    "all of a large array": whole(lambda: np.ones(2**18)),
}


@pytest.mark.parametrize("name", GUARDED)
@pytest.mark.parametrize("outer", [lambda fn: fn, ft.jit], ids=["alone", "in another jit"])
def test_it_is_captured_and_guarded(name, outer, monkeypatch, tmp_path):
    read, change = GUARDED[name](monkeypatch, tmp_path)
    (inner := ft.jit(fn := logged(lambda x: x * read())))(X)
    jitted = outer(lambda x: inner(x))
    assert_equal(([jitted(X), jitted(X)], len(fn.log)), ([X, X], 1))
    change()
    assert_equal(([jitted(X), jitted(X)], len(fn.log)), ([2 * X, 2 * X], 2))


def test_the_first_question_to_an_abstract_class_reads_no_other_object():
    fresh, settings = type("Fresh", (), {})(), types.SimpleNamespace(scale=2, unread=iter(range(3)))
    fn = lambda x: x * settings.scale + isinstance(fresh, collections.abc.Iterable)
    assert_equal(ft.jit(fn, strict=True)(X), 2 * X)


@pytest.mark.parametrize("name", NOT_CAPTURED)
def test_it_runs_as_it_is(name, monkeypatch, tmp_path):
    read, change = NOT_CAPTURED[name](monkeypatch, tmp_path)
    jitted = ft.jit(lambda x: x * read())
    with pytest.warns(UserWarning, match="runs as it is") as caught:
        assert_equal([jitted(X), jitted(X)], [X, X])
    change()
    assert_equal((jitted(X), len(caught)), (2 * X, 1))


@pytest.mark.parametrize(
    "read",
    [
        lambda: time.perf_counter(),
        lambda clock=time.monotonic_ns: clock(),
        lambda: datetime.datetime.now().timestamp(),
        lambda: os.urandom(1)[0],
        lambda: random.SystemRandom().random(),
        lambda: random.Random().random(),
        lambda: np.random.default_rng().random(),
    ],
)
def test_the_clock_and_the_system_s_entropy_are_not_frozen(read):
    jitted = ft.jit(fn := logged(lambda x: x * read()))
    with pytest.warns(UserWarning, match="fn uses .*, which may depend on state"):
        jitted(X)
    fn.log.clear()
    assert (jitted(X).shape, len(fn.log)) == (X.shape, 1)


def test_pure_libraries_and_effects_leave_it_captured(capsys):
    def fn(x):
        print("capturing")
        os.write(2, b"")
        logging.getLogger("some").debug("%s", x.shape)
        with warnings.catch_warnings(), contextlib.suppress(KeyError):
            sizes = collections.Counter(sorted(map(abs, [-1, 1, 2])))
        return x * math.sqrt(sizes[1]) * float(np.prod(np.arange(1, 4))) * len("a,b".split(","))  # noqa: SIM905

    want, jitted = fn(X), ft.jit(fn)
    assert_equal([jitted(X) for _ in range(3)], [want] * 3)
    assert capsys.readouterr().out.count("capturing") == 2


@pytest.mark.parametrize(
    "read",
    [
        lambda: random.Random(0).random(),
        lambda: np.random.default_rng(0).random(),
        lambda path=pathlib.Path("data/cifar.npy"): len(path.stem + str(path.parent)),
        lambda: fnmatch.fnmatch("layer.bias", "*.bias"),
        lambda: float(decimal.Decimal(1) / 4),
        lambda name="ra" + "te": getattr(RATES, name.lower())(),
    ],
)
def test_what_depends_on_nothing_else_is_captured(read):
    jitted = ft.jit(fn := logged(lambda x: x * read()))
    assert_equal(([jitted(X), jitted(X)], len(fn.log)), ([X * read()] * 2, 1))


RATES = types.ModuleType("rates")
exec("from time import time\nrate = lambda: 3", vars(RATES))


def first_of(table):
    match table:
        case [first, *_]:
            return first
    return 0


@pytest.mark.parametrize(
    "use",
    [
        lambda owner: first_of(owner.table),
        lambda owner: type(owner.table) is list,
        lambda owner: type([owner][0].table) is list,
        lambda owner: len(torch.utils._pytree.tree_leaves(owner.table)),
        lambda owner: len(torch.utils._pytree.tree_leaves(owner.tables)),
        lambda owner: abs(owner.array.real[0]),
    ],
)
def test_no_code_sees_what_takes_the_place_of_a_large_container(use):
    owner = types.SimpleNamespace(table=[1] * LONG, tables={"a": [1] * LONG}, array=np.full(2**17, 3 + 4j))
    with pytest.warns(UserWarning, match="too large to compare"):
        assert_equal(ft.jit(lambda x: x * use(owner))(X), X * use(owner))


@pytest.mark.parametrize("pick", [lambda data: data["rows"], lambda data: [*data.values()][0]])  # noqa: RUF015
def test_a_large_array_is_returned_as_itself(pick):
    data = {"rows": np.ones(2**18)}
    with pytest.warns(UserWarning, match="runs as it is"):
        assert ft.jit(lambda x: (x + 1, pick(data)))(X)[1] is data["rows"]


@pytest.mark.parametrize("cache", [functools.lru_cache(1), functools.cache])
def test_an_entry_that_has_left_a_cache_is_no_change(cache):
    scale, x = cache(lambda n, power: n**power), leaf(4)
    jitted = ft.jit(ft.remat(lambda x: (x * scale(len(x), power=2)).sum()))
    loss = jitted(x) + jitted(x[:2])
    scale.cache_clear()
    assert_equal(torch.autograd.grad(loss, x)[0], torch.tensor([20.0, 20, 16, 16]))


def test_an_entry_that_was_not_read_causes_no_capture():
    schedule, size = [1.0] * LONG, functools.lru_cache(4)(lambda n: n)
    jitted = ft.jit(fn := logged(lambda x: x * schedule[7] * size(1)))
    for step in range(3):
        schedule[8] = size(step + 2)
        jitted(X)
    assert len(fn.log) == 1 and type(schedule) is list


def test_a_patch_to_what_a_layer_calls_is_seen(monkeypatch):
    jitted = ft.jit(nn.Sequential(nn.ReLU()))
    assert_equal(jitted(-X), 0 * X)
    monkeypatch.setattr(F, "relu", lambda x, inplace: x.abs())
    assert_equal(jitted(-X), X)
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: 2 * x)
    assert_equal(jitted(-X), -2 * X)
    with nn.modules.module.register_module_forward_hook(lambda module, args, output: output + 1):
        assert_equal(jitted(-X), 2 - 2 * X)


@pytest.mark.parametrize("wrap", [ft.jit, ft.remat])
def test_a_wrapped_module_follows_a_patch_to_its_class(wrap):
    cls = type("Model", (nn.Module,), {"forward": lambda self, x: x.sin()})
    (wrapped := wrap(cls()))(X)
    cls.forward = lambda self, x: x.cos()
    assert_equal(wrapped(X), X.cos())


def test_a_backend_s_flag_is_guarded():
    jitted = ft.jit(lambda x: x * (1 + torch.backends.cudnn.benchmark))
    assert_equal(jitted(X), X)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        assert_equal(jitted(X), 2 * X)


def test_the_dtype_of_autocast_counts_while_it_is_off():
    jitted = ft.jit(lambda x: torch.autocast("cpu")(torch.mm)(x[None], x[:, None]))
    assert jitted(X).dtype is torch.bfloat16
    with torch.autocast("cpu", torch.float16, enabled=False):
        assert jitted(X).dtype is torch.float16


def test_a_graph_and_its_derivative_keep_the_attention_kernel_of_their_call():
    jitted, q = ft.jit(ft.remat(lambda q: F.scaled_dot_product_attention(q, q, q).sum())), leaf(1, 2, 4, 8)

    def step(backend):
        with sdpa_kernel(backend):
            loss = jitted(q)
        loss.backward()

    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.MATH):
        graphs = ft.explain(step, backend).graphs
        assert {"flash" in str(graph) for graph in graphs} == {backend is SDPBackend.FLASH_ATTENTION}


@pytest.mark.parametrize("rolled", [False, True])
@pytest.mark.parametrize("kind", ["custom_vjp", "custom_jvp"])
def test_what_a_custom_rule_closes_over_is_guarded(kind, rolled):
    config, weight = types.SimpleNamespace(strength=1.0), X + 1
    scaled = getattr(ft, kind)(lambda x: x * weight)
    if kind == "custom_vjp":
        scaled.defvjp(lambda x: (x * weight, None), lambda _, g: (config.strength * g,))
    else:
        scaled.defjvp(lambda primals, tangents: (scaled(*primals), config.strength * tangents[0]))
    step = ft.jit(lambda x, _: (scaled(x), None))
    fn = (lambda x: ft.scan(step, x, length=2)[0]) if rolled else lambda x: step(step(x, None)[0], None)[0]
    for config.strength in (2.0, 3.0):
        weight = weight + 1
        value, gradient = ft.value_and_grad(lambda x: fn(x).sum())(X)
        assert_equal((value, gradient), ((X * weight**2).sum(), torch.full((4,), config.strength**2)))


class Scaled:
    def __init__(self, x, options):
        self.x, self.options = x, options


torch.utils._pytree.register_pytree_node(
    Scaled, lambda node: ([node.x], node.options), lambda children, options: Scaled(*children, options)
)


def test_the_static_part_of_a_registered_class_is_guarded():
    fn = lambda node: node.x.long() * next(iter(node.options.values()))
    jitted, node = ft.jit(fn), Scaled(X, {"a": 2, "b": 3})
    for change in (
        lambda: None,
        lambda: node.options.update(a=4),
        lambda: setattr(node, "options", {"b": 3, "a": 4}),
        lambda: setattr(node, "options", {"b": 3.0, "a": 4}),
    ):
        change()
        assert_equal(jitted(node), fn(node))


def test_a_derivative_sees_the_environment_of_its_call(monkeypatch):
    monkeypatch.setenv("RATE", "2")
    loss = ft.jit(ft.remat(lambda x: (x * float(os.environ["RATE"])).sum()))(x := leaf(4))
    monkeypatch.setenv("RATE", "3")
    assert_equal((torch.autograd.grad(loss, x)[0], os.environ["RATE"]), (torch.full((4,), 2.0), "3"))


def test_a_derivative_is_refused_if_it_would_see_another_answer():
    is_done = threading.Event()
    loss = ft.jit(ft.remat(lambda x: (x * (1 + is_done.is_set())).sum()))(leaf(4))
    is_done.set()
    with pytest.raises(ft.RematError, match=r"`is_set\(\)` has changed since"):
        loss.backward()


def test_a_debugger_that_takes_the_trace_over_prevents_the_capture():
    config, stop = types.SimpleNamespace(rate=1.0), sys.settrace
    jitted = ft.jit(lambda x: (stop(None), x * config.rate)[1])
    with pytest.warns(UserWarning, match="runs as it is"):
        for config.rate in (1.0, 2.0):
            assert_equal(jitted(X), X * config.rate)
