"""A compiled graph is used only once it has agreed with torch's own kernels.

Most of these tests put a compiler with a known fault in Inductor's place, so they hold for any torch.
"""

import gc

import pytest
import torch
import torch.nn.functional as F
from measure import peak_bytes
from support import BACKENDS, MIB, assert_equal, leaf, needs_compiler, sines
from torch import nn

import ftcheck as ft
from ftcheck._graph.compiler.sketch import sketch_of
from ftcheck._torch.compilers import inductor

X = torch.linspace(-1, 2, 12).view(3, 4)
FALLS_BACK = "jit: the graph of .* runs op by op"


class Compiler:
    """Runs a graph op by op, and passes its inputs and results through `fault`."""

    def __init__(self):
        self.fault, self.graphs, self.calls = lambda inputs, results: results, [], 0

    def __call__(self, module, *_):
        def run(*inputs):
            self.calls += 1
            return self.fault(inputs, list(module(*inputs)))

        self.graphs.append(module.code)
        return run


@pytest.fixture
def compiler(monkeypatch):
    monkeypatch.setattr(inductor, "compile_graph", found := Compiler())
    gc.collect()  # equal graphs are one object, so those of another test must be gone
    yield found
    gc.collect()


def compiled(fn, **options):
    return ft.jit(fn, backend="inductor", **options)


def with_one_element(value):
    return lambda inputs, results: [results[0].flatten().index_fill(0, torch.tensor(5), value).view(3, 4)]


FAULTS = {
    "scale": lambda inputs, results: [results[0] * 1.001],
    "order": lambda inputs, results: [results[0].flip(0)],
    "one element": with_one_element(0.0),
    "nan": with_one_element(torch.nan),
    "infinity": with_one_element(torch.inf),
    "shape": lambda inputs, results: [results[0][None]],
    "dtype": lambda inputs, results: [results[0].double()],
    "error": lambda inputs, results: [results[0] @ results[0]],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_graph_warns_once_and_runs_op_by_op(fault, compiler):
    compiler.fault, jitted = FAULTS[fault], compiled(sines)
    with pytest.warns(UserWarning, match="the graph of sines runs op by op") as caught:
        assert_equal([jitted(X), jitted(-X)], [sines(X), sines(-X)])
    assert (len(caught), caught[0].filename, compiler.calls) == (1, __file__, 1)


def test_a_sound_graph_is_checked_once(compiler):
    jitted = compiled(sines)
    assert_equal([jitted(X) for _ in range(3)], [sines(X)] * 3)
    assert compiler.calls == 1 + 3


def test_only_the_faulty_derivative_loses_its_speed(compiler):
    jitted, x = compiled(ft.remat(sines)), leaf(3, 4)
    y = jitted(x)
    compiler.fault = FAULTS["scale"]
    with pytest.warns(UserWarning, match=FALLS_BACK):
        assert_equal(torch.autograd.grad(y.sum(), x), torch.autograd.grad(sines(x).sum(), x))
    compiler.calls = 0
    jitted(x).sum().backward()
    assert compiler.calls == 1


def test_a_wrong_write_is_caught_and_never_reaches_the_input(compiler):
    compiler.fault, x = lambda inputs, results: (inputs[0].add_(1), results)[1], X.clone()
    with pytest.warns(UserWarning, match=FALLS_BACK):
        compiled(lambda x: x.mul_(2).sum())(x)
    assert_equal(x, 2 * X)


@pytest.mark.parametrize("value", [0.0, 1.0, torch.nan])
def test_a_constant_input_hides_no_fault(value, compiler):
    compiler.fault, jitted = FAULTS["order"], compiled(sines)
    with pytest.warns(UserWarning, match=FALLS_BACK):
        jitted(torch.full_like(X, value))
        assert_equal(jitted(X), sines(X))


def test_an_input_that_is_too_large_to_vary_is_checked_when_it_has_changed(compiler):
    compiler.fault, jitted = FAULTS["order"], compiled(lambda x: x.sum(1), budget="64KiB")
    for _ in range(3):
        jitted(torch.zeros(4, MIB // 4))
    assert compiler.calls == 1 + 3
    with pytest.warns(UserWarning, match=FALLS_BACK):
        assert_equal(jitted(x := torch.randn(4, MIB // 4)), x.sum(1))


def test_a_small_result_is_not_hidden_by_a_large_one(compiler):
    compiler.fault = lambda inputs, results: [results[0], 2 * results[1]]
    with pytest.warns(UserWarning, match=r"float32 result of shape \[3, 4\] is off by 1 of its norm"):
        compiled(lambda x: (1e6 * x.sin(), 1e-6 * x.cos()))(X)


def test_half_precision_elsewhere_in_the_graph_hides_no_fault(compiler):
    compiler.fault = lambda inputs, results: [1.001 * results[0], results[1]]
    with pytest.warns(UserWarning, match=FALLS_BACK):
        compiled(lambda x: (x.sin(), x.bfloat16()))(X)


def test_a_wrong_index_is_caught(compiler):
    compiler.fault = FAULTS["order"]
    with pytest.warns(UserWarning, match=FALLS_BACK):
        assert_equal(compiled(lambda x: x.sin().argmax(1))(X), X.sin().argmax(1))


ROUNDED = {
    "cancels": lambda x: F.layer_norm(x @ x.T, (64,)).sum(-1),
    "is amplified": lambda x: (1000 * (x @ x.T)).sin(),
    "ties": lambda x: ((x + 0.1) * 3 - 3 * x).argmax(1),
    "steps": lambda x: (x.softmax(1).cumsum(1) > 0.5, x.exp().log().floor()),
}


@pytest.mark.parametrize("name", ROUNDED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_is_no_fault(name, dtype, compiler):
    def more_precisely(inputs, results):
        exact = ROUNDED[name](inputs[0].double())
        return [new.to(old.dtype) for new, old in zip(exact if type(exact) is tuple else [exact], results)]

    compiler.fault, jitted, x = more_precisely, compiled(ROUNDED[name]), torch.randn(64, 64, dtype=dtype)
    jitted(x), jitted(x)
    assert compiler.calls == 1 + 2


def test_a_check_draws_nothing_and_writes_once(compiler):
    def outcome(jit):
        torch.manual_seed(0)
        generator, total = torch.Generator().manual_seed(1), torch.ones(3, 4)
        step = jit(lambda x: total.add_(F.dropout(x) + torch.rand(4)).sin())
        return step(X), step(X), total, torch.rand(2), torch.rand(2, generator=generator)

    assert_equal(outcome(compiled), outcome(lambda fn: fn))
    assert compiler.calls > 2


CALLS = []


@torch.library.custom_op("ftcheck_test::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    CALLS.append(None)
    return x + 1


counted.register_fake(torch.empty_like)


def test_a_custom_op_runs_once_and_the_parts_around_it_are_checked(compiler):
    compiler.fault, fn = FAULTS["scale"], lambda x: sines(counted(sines(x)), 9)
    want = fn(X)
    CALLS.clear()
    with pytest.warns(UserWarning, match=FALLS_BACK):
        assert_equal((compiled(fn)(X), len(CALLS), len(compiler.graphs)), (want, 1, 2))


def test_a_check_fits_the_budget(compiler):
    jitted, x = compiled(lambda x: sines(x).sum(), budget=5 * MIB), torch.randn(MIB // 4)
    assert peak_bytes(lambda: jitted(x)) <= 5 * MIB and compiler.calls == 2


def test_a_budget_with_no_room_for_a_check_says_so(compiler):
    with pytest.warns(UserWarning, match="copies of the inputs that it writes"):
        compiled(lambda x: x.sin_().sum(), budget="64KiB")(torch.ones(MIB))
    assert not compiler.graphs


NORMS = [nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.LayerNorm(8), nn.InstanceNorm1d(4, affine=True)]


@pytest.mark.parametrize("norm", NORMS, ids=lambda norm: type(norm).__name__)
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_statistics_of_a_half_precision_input_stay_in_float32(norm, backend):
    fn, x = lambda x: norm(x).float().sin().sum(), leaf(2, 4, 8, dtype=torch.bfloat16)
    got, want = (torch.autograd.grad(f(x), [x, norm.weight]) for f in (ft.jit(fn, backend=backend), fn))
    assert_equal(got, want, 0.0 if backend == "eager" else 0.1)


def test_an_error_of_the_compiler_is_a_warning(compiler, monkeypatch):
    monkeypatch.setattr(inductor, "compile_graph", lambda *_: {}["lowering"])
    with pytest.warns(UserWarning, match="to compile it raised KeyError"):
        assert_equal(compiled(sines)(X), sines(X))


def test_an_error_of_the_call_is_raised_and_blames_no_graph(compiler):
    jitted = compiled(lambda x, index: x[index].sin())
    with pytest.raises(IndexError):
        jitted(X, torch.tensor([7]))
    assert_equal((jitted(X, torch.tensor([1])), compiler.calls), (X[1:2].sin(), 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_the_distance_between_sketches_is_about_that_between_tensors(dtype):
    a, b = torch.randn(2, 300, 200, dtype=dtype)
    assert 0.7 < sketch_of(a).distance(sketch_of(b)) / (a - b).norm() < 1.4
    assert sketch_of(a).distance(sketch_of(a.T.contiguous().T)) == 0


def graph_layer(w, nodes):
    messages = (nodes @ w).index_select(0, torch.tensor([0, 1, 2, 0])).tanh()
    return torch.zeros(3, 4).index_add(0, torch.tensor([1, 2, 0, 2]), messages).square().sum()


def attention(x):
    q, k, v = x.view(1, 4, 3, 2, 2).unbind(2)
    return ((q.permute(0, 2, 1, 3) @ k.permute(0, 2, 3, 1) * 0.5).softmax(-1) @ v.permute(0, 2, 1, 3)).sin()


def shifted(history):
    history[1:] = history[:-1].clone()
    return history


# Inductor by itself gets each of these wrong in torch 2.13.
HAZARDS = {
    "trace": (ft.hessian(lambda a: (a + a.trace() * torch.eye(3)).sin().sum()), (3, 3)),
    "scatter": (ft.vmap(lambda nodes: ft.grad(graph_layer)(torch.eye(4), nodes)), (5, 3, 4)),
    "attention": (attention, (4, 12)),
    "pool": (ft.grad(lambda x: F.avg_pool2d(x, 3, 2, ceil_mode=True).square().sum()), (1, 2, 6, 6)),
    "shift": (shifted, (5, 8)),
}


@needs_compiler
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")  # Inductor calls what torch has deprecated
@pytest.mark.parametrize("name", HAZARDS)
def test_inductor_s_known_faults_are_avoided_with_no_fall_back(name):
    fn, x = HAZARDS[name][0], torch.randn(HAZARDS[name][1])
    assert_equal(compiled(fn)(x.clone()), fn(x.clone()), 1e-4)
