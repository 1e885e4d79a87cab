"""Ctrl-C at any moment, a fork and another thread leave nothing behind."""

import gc
import itertools
import multiprocessing
import random
import signal
import sys
import threading

import pytest
import torch
from measure import no_garbage_collector
from support import IS_QUICK, assert_equal
from torch import nn

import ftcheck as ft
from ftcheck._torch import functorch
from ftcheck._torch.autograd import hooks_are_banned, top_hooks
from ftcheck._torch.dispatch import _excluded, mode_count
from ftcheck._torch.overrides import function_modes

X = torch.ones(2, 4)


@pytest.fixture(autouse=True)
def _interruptible():
    """A shell starts its background jobs with Ctrl-C ignored."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


def state_of(model):
    return (
        [(id(each), type(each)) for each in model.parameters()],
        (torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled(), torch.is_inference_mode_enabled()),
        (mode_count(), function_modes(), repr(_excluded()), functorch.current_level()),
        (top_hooks(), hooks_are_banned()),
        (sys.gettrace(), gc.isenabled(), signal.getsignal(signal.SIGINT), torch.initial_seed()),
        nn.Module.__call__,
    )


def interrupted(run, moment):
    """Sends a real signal at that call or return of a Python function. Returns how many there were."""
    count = itertools.count()

    def profile(frame, event, arg):
        if event in ("call", "return") and next(count) == moment:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(profile)
        run()
    finally:
        sys.setprofile(None)
    return next(count)


def loss(model):
    return lambda x: model(x).sum()


PROGRAMS = {
    "remat": lambda model: loss(ft.remat(model))(X).backward(),
    "grad of remat": lambda model: ft.grad(loss(ft.grad(loss(ft.remat(model)))))(X),
    "hessian": lambda model: ft.hessian(loss(ft.remat(model)))(X),
    "jit": lambda model: ft.jit(model)(X),
    "derivative of jit": lambda model: ft.grad(loss(ft.jit(ft.remat(model))))(X),
    "rolled": lambda model: ft.scan(ft.jit(lambda h, _: (model(h), None)), X, length=3)[0].sum().backward(),
}


@pytest.mark.hypothesis
@pytest.mark.parametrize("name", PROGRAMS)
def test_an_interrupt_leaves_everything_as_it_was(name, monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", id)  # Python drops an interrupt that lands in a finalizer
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    run = lambda: PROGRAMS[name](model)
    run()
    before, want, total = state_of(model), ft.grad(loss(model))(X), interrupted(run, None)
    moments, caught = random.Random(0).sample(range(total), 12 if IS_QUICK else 150), []
    for moment in moments:
        try:
            interrupted(run, moment)
        except KeyboardInterrupt as interrupt:
            caught.append(interrupt)  # as a notebook does, which keeps its frames from being finalized
        assert state_of(model) == before, moment
    assert len(caught) > len(moments) / 2
    caught.clear()
    gc.collect()
    assert state_of(model) == before
    assert_equal(ft.grad(loss(ft.jit(ft.remat(model))))(X), want)


def test_an_interrupt_as_the_weights_are_put_back_waits_for_the_last():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    tables = [layer._parameters for layer in model]
    kinds = lambda: {type(table["weight"]) for table in tables}

    def halfway(*_):
        if len(kinds()) == 2:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    try:
        with pytest.raises(KeyboardInterrupt), no_garbage_collector():  # whose callbacks would swallow it
            ft.jit(lambda x: (model(x), sys.setprofile(halfway))[0])(X)
    finally:
        sys.setprofile(None)
    assert kinds() == {nn.Parameter}


def test_an_interrupt_does_not_wait_for_a_backward_pass_under_a_default_device():
    reached = []

    def loss(x):
        x.register_hook(reached.append)
        (y := x.sin()).register_hook(lambda _: signal.raise_signal(signal.SIGINT))
        return y.sum()

    with torch.device("cpu"), pytest.raises(KeyboardInterrupt):
        ft.grad(loss)(X)
    assert not reached


def test_the_user_s_own_handler_is_called_once_and_stays():
    calls = []
    before = signal.signal(signal.SIGINT, handler := lambda *_: calls.append(None))
    try:
        ft.remat(lambda x: (signal.raise_signal(signal.SIGINT), x.sin())[1])(X)
        assert (len(calls), signal.getsignal(signal.SIGINT)) == (1, handler)
    finally:
        signal.signal(signal.SIGINT, before)


def capture_on_a_thread(fn, meanwhile):
    """Calls `meanwhile` while `fn` is being captured."""
    has_started, is_done, results = threading.Event(), threading.Event(), []

    def pause(frame, event, arg):
        if frame.f_code is fn.__code__ and event == "return":
            sys.setprofile(None)
            has_started.set()
            is_done.wait(0.5)

    thread = threading.Thread(target=lambda: (sys.setprofile(pause), results.append(ft.jit(fn)(X))))
    thread.start()
    has_started.wait()
    try:
        meanwhile()
    finally:
        is_done.set()
        thread.join()
    return results[0]


@pytest.mark.parametrize("draw", [random.random, lambda: float(sys.modules["numpy"].random.rand())])
def test_a_capture_leaves_another_thread_s_draws_alone(draw):
    drawn = []
    assert_equal(capture_on_a_thread(lambda x: x.sin(), lambda: drawn.append(draw())), X.sin())
    assert draw() != drawn[0]


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_during_a_capture_has_real_weights_and_can_jit():
    model = nn.Linear(4, 4)
    is_right = lambda: torch.equal(ft.jit(model)(X), X @ model.weight.T + model.bias)
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(not is_right()))
    capture_on_a_thread(lambda x: model(x), child.start)
    child.join(60)
    child.kill()
    assert child.exitcode == 0
