"""What a program says of itself before it runs is what a run then shows."""

import pytest
import torch
import torch.nn.functional as F

import ftcheck as ft
from ftcheck._program import call
from ftcheck._program.function import FunctionProgram
from ftcheck._program.meta import meta_of
from ftcheck._program.program import NO_RESIDUALS, Effect, GradLevel, VmapLevel

X = torch.ones(3, 2)
CALLS = {
    "jit": lambda fn: ft.jit(lambda x: (fn(x), x.sum(0)))(X),
    "scan": lambda fn: ft.scan(ft.jit(lambda h, _: (fn(h), h.sum())), X, length=2),
    "function": lambda fn: call.call(FunctionProgram(lambda inputs: [fn(*inputs), inputs[0].sum(0)]), [X]),
}


def program_of(name, fn, monkeypatch):
    found, call_ = [], call._call
    monkeypatch.setattr(call, "_call", lambda program, *rest: found.append(program) or call_(program, *rest))
    with torch.enable_grad():
        ft.vmap(lambda _: CALLS[name](fn), randomness="same")(torch.ones(1))
    return found[0]


DERIVED = {
    "itself": lambda program: (program, [X]),
    "batched": lambda program: (program.batched(VmapLevel((True,), 4, "same", 1)), [X.expand(4, 3, 2)]),
    "tangent": lambda program: (program.tangent((True,)), [X, X]),
    "transposed": lambda program: (program.transposed(GradLevel((True,), 1), (True, False)), [X, X]),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("derivative", DERIVED)
def test_it_knows_the_shapes_of_its_results(name, derivative, monkeypatch):
    program, inputs = DERIVED[derivative](program_of(name, torch.sin, monkeypatch))
    promised = program.result_metas(list(map(meta_of, inputs)))
    assert [meta.shape for meta in promised] == [y.shape for y in program.run(inputs, NO_RESIDUALS).results]


@pytest.mark.parametrize("name", ["jit", "scan"])
def test_it_knows_its_effects_and_what_it_saves(name, monkeypatch):
    assert program_of(name, torch.sin, monkeypatch).effects is Effect.NONE
    program = program_of(name, F.dropout, monkeypatch)
    assert program.effects is Effect.DRAWS
    assert program.keeps_residuals and not program.forward(GradLevel((True,), 1)).keeps_residuals
    with pytest.raises(AttributeError):
        program.nest = ()
