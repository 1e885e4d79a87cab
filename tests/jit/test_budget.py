"""`jit(fn, budget=...)`: the same results, within the bytes, at little repeated work."""

import pickle
import random
import re

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from measure import matmul_flops, op_count, peak_bytes
from support import BACKENDS, MIB, assert_equal, rotated
from torch import nn

import ftcheck as ft
from ftcheck._plan import evict
from ftcheck._util.sizes import parse_size

ROWS = 1024  # so that an activation of width 64 is a quarter of a MiB


def problem(depth=16):
    return [torch.randn(64, 64) / 8 for _ in range(depth)], torch.randn(ROWS, 64)


def loss(layer):
    def total(weights, x):
        for w in weights:
            x = layer(w, x)
        return x.square().mean()

    return total


def dense(w, x):
    return x + (x @ w).tanh()


def in_place(w, x):
    hidden = (x @ w).mul_(0.5)
    hidden[:, :8] += x[:, 8:16]
    return x + hidden.t_().relu_().t()


@ft.declare_pure
@torch.library.custom_op("ftcheck_tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)

LAYERS = {
    "dense": dense,
    "dropout": lambda w, x: x + F.dropout((x @ w).tanh(), 0.2) + torch.randn_like(x) / 9,
    "in place": in_place,
    "norm": lambda w, x: F.layer_norm(dense(w, x), (64,)),
    "custom op": lambda w, x: dense(w, x) * halve(x.detach()).cos(),
    "jit": ft.jit(dense),
    "remat": ft.remat(dense),
}
NESTS = {
    "grad": ft.grad,
    "hvp": lambda f: lambda w, x: ft.hvp(lambda w: f(w, x), w, w),
    "meta": lambda f: ft.grad(lambda w, x: f([a - 0.1 * g for a, g in zip(w, ft.grad(f)(w, x))], x)),
}


def seeded(fn, *args):
    torch.manual_seed(3)
    return fn(*args), torch.rand(2)


def assert_holds(step, args, limit, device="cpu", tolerance=1e-5, **options):
    fitted = ft.jit(step, budget=limit, **options)
    assert_equal(seeded(fitted, *args), seeded(step, *args), tolerance)
    assert peak_bytes(lambda: fitted(*args), device) <= 1.05 * limit
    return fitted


@pytest.mark.slow
@rotated(layer=LAYERS, nest=NESTS)
def test_a_budget_holds(layer, nest, device):
    step, args = NESTS[nest](loss(LAYERS[layer])), problem(12)
    assert_holds(step, args, 0.6 * peak_bytes(lambda: NESTS[nest](loss(dense))(*args), device) + MIB, device)


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_it_holds_when_compiled(backend):
    step = NESTS["hvp"](loss(lambda w, x: x + ((x @ w) * 0.5).sin().mul(2).tanh()))
    assert_holds(step, problem(), 8 * MIB, backend=backend, tolerance=1e-4)


@pytest.mark.slow
def test_work_grows_as_the_budget_shrinks():
    step, args = NESTS["meta"](loss(dense)), problem()
    fitted = [assert_holds(step, args, mib * MIB) for mib in (64, 16, 12)]
    plain, roomy, middle, tight = (matmul_flops(lambda: each(*args)) for each in (step, *fitted))
    assert roomy <= plain and roomy < middle < tight < 2 * plain


@pytest.mark.slow
def test_a_refusal_names_a_budget_that_works():
    step, args = NESTS["hvp"](loss(dense)), problem()
    with pytest.raises(ft.RematError, match=r"cannot run in 100\.0 KiB") as caught:
        ft.jit(step, budget="100 KiB")(*args)
    least = re.search(r"meet is ([\d.]+) MiB", str(caught.value))[1]
    assert_holds(step, args, float(least) * MIB)
    with pytest.raises(ft.RematError):
        ft.jit(step, budget=0.8 * float(least) * MIB)(*args)


def test_a_training_step_that_updates_its_weights_and_statistics(device):
    def program(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(
            *(m for _ in range(8) for m in (nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(True)))
        )

        def step(x):
            gradients = torch.autograd.grad(model(x).square().mean(), list(model.parameters()))
            with torch.no_grad():
                for parameter, gradient in zip(model.parameters(), gradients):
                    parameter -= 0.1 * gradient

        run, x = wrap(step), torch.randn(ROWS, 64)
        run(x)
        return peak_bytes(lambda: run(x), device), dict(model.state_dict())

    (plain, want), (peak, got) = (
        program(lambda step: step),
        program(lambda step: ft.jit(step, budget=2.5 * MIB)),
    )
    assert_equal(got, want, 1e-5)
    assert peak <= 1.05 * 2.5 * MIB < plain


def test_an_input_that_is_overwritten_before_its_readers_run_again():
    def step(weights, x):
        def total(weights, x):
            result = loss(dense)(weights, x * 1 + state)
            return result + ft.grad(lambda x: x.sum())(x).sum()

        _, pullback = ft.vjp(lambda weights: total(weights, x), weights)
        state.mul_(2)
        return pullback(torch.ones(()))

    args, state = problem(), torch.ones(ROWS, 64)
    want = step(*args)
    state.fill_(1)
    assert_equal(ft.jit(step, budget=2.5 * MIB)(*args), want, 1e-5)
    assert state.mean() == 2


@pytest.mark.parametrize("nest", ["grad", pytest.param("hvp", marks=pytest.mark.slow)])
@pytest.mark.parametrize("jits_the_step", [False, True])
@pytest.mark.slow
def test_a_rolled_scan_takes_its_checkpoints_from_the_budget(nest, jits_the_step):
    wrap = ft.jit if jits_the_step else lambda fn: fn
    total = lambda w, x: ft.scan(wrap(lambda x, _: ((x @ w).tanh(), None)), x, length=200)[0].sum()
    ((w,), x), limits = problem(1), (8, 128) if nest == "grad" else (32, 128)
    small, large = (assert_holds(NESTS[nest](total), (w, x), mib * MIB, tolerance=1e-3) for mib in limits)
    assert op_count(lambda: large(w, x), "tanh") < op_count(lambda: small(w, x), "tanh")


def test_each_derivative_of_a_budgeted_module_is_fitted_and_it_pickles():
    model = nn.Sequential(*(m for _ in range(16) for m in (nn.Linear(64, 64), nn.Tanh())))
    fitted, x = pickle.loads(pickle.dumps(ft.jit(model, budget=2 * MIB))), torch.randn(ROWS, 64)
    gradients = lambda each: torch.autograd.grad(each(x).sum(), list(each.parameters()))
    assert_equal(gradients(fitted), gradients(model), 1e-4)
    assert peak_bytes(lambda: gradients(fitted)) <= 2.6 * MIB  # with its result's cotangent


@pytest.mark.parametrize("dimensions, channels", [(2, 4), (2, 32), (3, 4)])
def test_a_convolutions_workspace_counts(dimensions, channels):
    conv = getattr(F, f"conv{dimensions}d")
    x = torch.randn(1, channels, *[round(4096 ** (1 / dimensions))] * dimensions)
    weights = [torch.randn(channels, channels, *[3] * dimensions) / channels / 3 for _ in range(12)]
    step = ft.grad(loss(lambda w, x: conv(x, w, padding=1).tanh()))
    with pytest.raises(ft.RematError) as caught:
        ft.jit(step, budget=1000)(weights, x)
    assert_holds(step, (weights, x), ft.memory_budget(re.search(r"meet is (.*?B)", str(caught.value))[1]).limit)


def test_a_call_that_cannot_be_captured_raises_since_its_budget_would_not_hold():
    with torch.autograd.set_detect_anomaly(True), pytest.raises(ft.RematError, match="anomaly detection"):
        ft.jit(torch.sin, budget=MIB)(torch.ones(2))
    with pytest.raises(ValueError, match="2GiB"):
        ft.jit(torch.sin, budget="lots")


def random_problem(seed, length):
    """Value 0 is the input, and op `i` makes value `i + 1`. Some overwrite, and some cannot run again."""
    pick, ops, live, outside = random.Random(seed), [], [0], {0}
    for new in range(1, length + 1):
        reads = tuple({live[-1], *pick.sample(live, min(len(live), pick.randint(0, 2)))})
        if pick.random() < 0.2:
            live.remove(old := pick.choice(reads))
            outside |= {new} if old in outside else set()
            ops.append(evict.Op(1, reads, (), ((old, new),)))
        else:
            ops.append(evict.Op(pick.randint(1, 9), reads, (new,), repeatable=pick.random() > 0.1))
        live.append(new)
    return evict.Problem(ops, [8192] * (length + 1), frozenset(outside), frozenset([length]))


@given(st.integers(0, 10**6), st.floats(0.4, 1))
def test_a_schedule_reads_only_what_is_there_and_stays_within_its_limit(seed, share):
    problem = random_problem(seed, 40)
    limit = int(share * evict.unplanned(problem)[1])
    runs, there, done, lives = evict.schedule(problem, limit), {0: None}, [], []
    for time, run in enumerate(runs or ()):
        op, is_repeat = problem.ops[run.op], run.op in done
        assert there.keys() >= set(op.reads) and (op.repeatable or not is_repeat)
        done += [] if is_repeat else [run.op]
        for life in filter(None, map(there.get, op.reads)):
            life[1] = time
        for old, new in op.overwrites:
            memory = there.pop(old)
            if old in run.copies:
                lives.append(copy := [time, time])
                there[old], memory = (memory, copy) if is_repeat else (copy, memory)
            if not (is_repeat and new in problem.outside):
                there[new] = memory
        for value in op.makes:
            lives.append(life := [time, time])
            there[value] = life
    assert runs is None or done == list(range(40))
    assert all(8192 * sum(a <= time <= b for a, b in lives) <= limit for time in range(len(runs or ())))


def test_planning_does_about_linear_work(monkeypatch):
    def scores(depth):
        """For the two passes of a chain."""
        forward = [evict.Op(1, (i,), (i + 1,)) for i in range(depth)]
        backward = [evict.Op(1, (depth - i, depth + i), (depth + i + 1,)) for i in range(1, depth)]
        calls.clear()
        chain = [*forward, evict.Op(1, (depth,), (depth + 1,)), *backward]
        assert evict.schedule(
            evict.Problem(chain, [8192] * 3 * depth, frozenset([0]), frozenset()), 2048 * depth
        )
        return len(calls)

    calls, score = [], evict._Machine.score
    monkeypatch.setattr(evict._Machine, "score", lambda *args: calls.append(None) or score(*args))
    assert scores(2000) < 5 * scores(500)


def lstm_gradient():
    model = nn.LSTM(32, 32, 2)
    return lambda x: torch.autograd.grad(model(x.view(32, 256, 32))[0].sum(), list(model.parameters()))


KERNELS = {
    "count": lambda: lambda x: (x > 0).sum(),
    "half mean": lambda: lambda x: x.bfloat16().mean(0),
    "logsumexp": lambda: lambda x: (x * 2).logsumexp(1),
    "median": lambda: lambda x: (x * 2).median(),
    "mse_loss": lambda: ft.grad(lambda x: F.mse_loss(x * 2, x.detach())),
    "attention": lambda: ft.grad(lambda x: F.scaled_dot_product_attention(*[x.view(2, 8, 512, 32)] * 3).sum()),
    "one channel": lambda: lambda x: F.conv2d(x.view(16, 1, 128, 128), x[:3, :3][None, None], padding=1),
    "lstm": lstm_gradient,
}


@pytest.mark.parametrize("name", KERNELS)
def test_the_smallest_budget_covers_a_kernels_temporaries(name):
    step, x = KERNELS[name](), torch.randn(1024, 256)
    with pytest.raises(ft.RematError) as caught:
        ft.jit(step, budget=10)(x)
    assert_holds(
        step, (x,), ft.memory_budget(re.search(r"meet is (.*?B)", str(caught.value))[1]).limit, tolerance=1e-3
    )


def test_a_tighter_budget_inside_holds():
    inner, args = ft.jit(ft.grad(loss(dense)), budget=2 * MIB), problem()
    (outer := ft.jit(lambda *args: inner(*args), budget="1GiB"))(*args)
    assert peak_bytes(lambda: outer(*args)) <= 1.05 * 2 * MIB


def recurrence(w, x):
    return ft.scan(lambda x, _: ((x @ w).tanh(), None), x, length=20)[0].square().mean()


LOOPS = {
    "grad": lambda: (ft.grad(recurrence), 64, (512,)),
    "two loops": lambda: (ft.grad(lambda w, x: recurrence(w, x * recurrence(w, x))), 64, (512,)),
    "hvp": lambda: (NESTS["hvp"](recurrence), 64, (512,)),
    "a large weight, per example": lambda: (ft.vmap(ft.grad(recurrence), (None, 0)), 128, (16, 2)),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_refusal_names_a_budget_that_holds_a_scan(name):
    step, width, batch = LOOPS[name]()
    args = torch.randn(width, width) / width**0.5, torch.randn(*batch, width)
    with pytest.raises(ft.RematError) as caught:
        ft.jit(step, budget="10 KiB")(*args)
    assert_holds(step, args, parse_size(re.search(r"meet is (\S+ \w+)", str(caught.value))[1]), tolerance=1e-3)


def adam(**options):
    def final(rate, p):
        def step(state, _):
            p, m, v = state
            m, v = 0.9 * m + 0.1 * p.sin(), 0.99 * v + 0.01 * p.sin().square()
            return (p - rate * m / (v + 1e-3).sqrt(), m, v), m.sum()

        return ft.scan(step, (p, 0 * p, 0 * p), length=20, **options)[0][0].square().sum()

    return final


SWEEPS = {
    "value": lambda fn: fn,
    "grad": ft.grad,
    "hvp": lambda fn: lambda rate, p: ft.hvp(lambda rate: fn(rate, p), rate, rate),
    "vmap": lambda fn: lambda rate, p: ft.vmap(ft.grad(fn), (0, None))(torch.stack([rate, 2 * rate]), p),
}


@pytest.mark.slow
@rotated(nest=SWEEPS, store=["few", "many", "folder"])
def test_half_again_above_the_peak_of_a_scan_is_accepted_and_kept(nest, store, tmp_path):
    options = {"few": {"checkpoints": 3}, "many": {"checkpoints": 20}, "folder": {"offload": tmp_path}}[store]
    step, args = ft.jit(SWEEPS[nest](adam(**options))), (torch.tensor(0.01), torch.randn(2**15))
    step(*args)
    assert_holds(step, args, 1.5 * peak_bytes(lambda: step(*args)))


def smallest_budget(run):
    with pytest.raises(ft.RematError) as caught:
        run(100)
    return parse_size(re.search(r"meet is (\S+ \w+)", str(caught.value))[1])


WITH_WORKSPACE = {
    "matrix_exp": torch.linalg.matrix_exp,
    "pinv": torch.linalg.pinv,
    "eigvals": lambda a: torch.linalg.eigvals(a).real,
    "eigvalsh": torch.linalg.eigvalsh,
    "svdvals": torch.linalg.svdvals,
    "kthvalue": lambda a: a.kthvalue(3)[0],
    "isin": lambda a: a * torch.isin(a, a),
    "cdist": lambda a: torch.cdist(a, a + 1),
    "bilinear": lambda a: F.bilinear(a, a, a.expand(2, -1, -1)),
}


@pytest.mark.parametrize("name", WITH_WORKSPACE)
def test_the_smallest_budget_holds_around_a_kernel_with_a_large_workspace(name):
    step, a = ft.grad(lambda a: WITH_WORKSPACE[name](a).sin().sum()), torch.randn(96, 96) / 8
    assert_holds(step, (a,), smallest_budget(lambda limit: ft.jit(step, budget=limit)(a)), tolerance=1e-3)


@pytest.mark.parametrize("fn", [lambda x: x + 1, lambda x: x @ x, torch.linalg.matrix_exp])
def test_a_region_with_nothing_to_recompute_keeps_its_budget_or_refuses_it(fn):
    x = torch.randn(128, 128, requires_grad=True)
    run = lambda limit: ft.remat(fn, policy=ft.memory_budget(limit))(x)
    limit = smallest_budget(run)
    assert peak_bytes(lambda: run(limit)) <= limit


@pytest.mark.parametrize("name", ["matrix_exp", "pinv"])
def test_a_region_counts_the_workspace_of_a_backward_pass(name):
    x = torch.randn(96, 96, requires_grad=True)
    run = lambda limit: torch.autograd.grad(
        ft.remat(WITH_WORKSPACE[name], policy=ft.memory_budget(limit))(x).sum(), x
    )
    limit = smallest_budget(run)
    assert peak_bytes(lambda: run(limit)) <= 1.1 * limit


def test_the_smallest_budget_holds_a_stream_and_a_branch():
    xs = ft.stream(lambda i: torch.full((2**16,), i + 1.0), 4)
    step = lambda h, x: (ft.cond(h > 0, lambda: (h * x).sin().mean(), lambda: (h * x).cos().mean()), None)
    gradient, h = ft.grad(lambda h: ft.scan(step, h, xs)[0]), torch.ones(())
    assert_holds(gradient, (h,), smallest_budget(lambda limit: ft.jit(gradient, budget=limit)(h)))
