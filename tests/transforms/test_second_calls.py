"""Mixed mode and a split under vmap call a function again. That must not advance its Python state."""

import itertools
import random
import types

import numpy as np
import pytest
import torch
from support import assert_equal

import ftcheck as ft

steps = 0


class Counter:
    count = 0

    def __next__(self):
        self.count += 1
        return self.count


def from_a_global():
    global steps
    steps = 0

    def advance():
        global steps
        steps += 1
        return steps

    return advance


def from_an_attribute():
    state = types.SimpleNamespace(inner=Counter())
    return lambda: next(state.inner)


def from_a_dict():
    state = types.SimpleNamespace(table={"step": 0})
    return lambda: state.table.update(step=state.table["step"] + 1) or state.table["step"]


def from_a_list():
    state = types.SimpleNamespace(history=[])
    return lambda: state.history.append(None) or len(state.history)


def from_a_queue():
    state = types.SimpleNamespace(queue=list(range(9, 0, -1)))
    return lambda: state.queue.pop()


def from_python():
    random.seed(0)
    return lambda: 1 + random.random()


def from_numpy():
    generator = np.random.default_rng(0)
    return lambda: 1 + generator.random()


def from_an_iterator():
    state = types.SimpleNamespace(numbers=itertools.count(1))
    return lambda: next(state.numbers)


SOURCES = [from_a_global, from_an_attribute, from_a_dict, from_a_list, from_a_queue, from_python, from_numpy]


def meta_gradients(source, mode):
    advance = source()
    inner = ft.grad(lambda p: (p * advance()).sin(), mode=mode)
    return [ft.grad(inner)(torch.tensor(0.3)) for _ in range(3)], advance()


@pytest.mark.parametrize("source", SOURCES)
def test_mixed_mode_leaves_the_state_as_reverse_mode_does(source):
    assert_equal(meta_gradients(source, "mixed"), meta_gradients(source, "reverse"), 1e-6)


def test_mixed_mode_refuses_an_iterator_before_it_advances_again():
    advance = from_an_iterator()
    with pytest.raises(ft.RematError, match=r"calls fn again.*iterator `numbers`.*pass that in"):
        ft.grad(ft.grad(lambda p: (p * advance()).sin(), mode="mixed"))(torch.tensor(0.3))
    assert advance() == 2


def test_mixed_mode_notices_a_large_array_that_is_shuffled():
    buffer = np.linspace(0, 2, 70_000)
    p = torch.ones(70_000, requires_grad=True)
    gradient = ft.grad(lambda p: (p * torch.tensor(buffer)).sin().sum(), mode="mixed")(p)
    gradient.sum().backward(retain_graph=True)
    buffer[:] = buffer[::-1].copy()
    with pytest.raises(ft.RematError, match=r"the array at .*test_second_calls.* had other contents"):
        gradient.sum().backward()


@pytest.mark.parametrize("source", [*SOURCES, from_an_iterator])
def test_a_split_refuses_state_that_advances(source):
    advance = source()
    with pytest.raises(ft.RematError, match=r"different branches.*(changes `|draws from|the iterator)"):
        ft.vmap(lambda x: advance() * (x if x > 0 else -x))(torch.tensor([1.0, -1.0]))


def test_a_split_may_log_fill_a_cache_and_store_a_result():
    state = types.SimpleNamespace(log=[], cache={}, last=None, name="")

    def fn(x):
        state.log.append("called")
        state.name = "fn"
        state.last = y = x if x > 0 else -x
        return y * state.cache.setdefault("scale", 2)

    assert ft.vmap(fn)(torch.tensor([1.0, -1.0])).tolist() == [2, 2] and state.cache == {"scale": 2}


def test_a_split_refuses_a_counter_that_is_a_tensor():
    state = types.SimpleNamespace(step=torch.zeros(()))

    def fn(x):
        state.step = state.step + 1
        return x * state.step if x > 0 else x

    with pytest.raises(ft.RematError, match="changes `step`"):
        ft.vmap(fn)(torch.tensor([1.0, -1.0]))
    assert state.step == 1


def test_the_check_of_a_rules_shapes_leaves_no_trace():
    log = []
    fn = ft.custom_vjp(lambda x: log.append(random.random()) or x)
    fn.defvjp(lambda x: (x, None), lambda _, g: (g,))
    before = random.getstate()
    assert ft.grad(fn)(torch.ones(())) == 1 and (log, random.getstate()) == ([], before)
