import gc
import itertools
import re
import tracemalloc
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from measure import held_bytes, matmul_flops, op_count, peak_bytes
from support import FEWER_EXAMPLES, MIB, assert_equal, assert_exact, big_leaf, leaf, no_remat, sines, slow
from torch import nn

import ftcheck as ft

aten = torch.ops.aten
ROWS = 1024  # so that a column is larger than the checksum of an input


@st.composite
def graphs(draw):
    """Steps as (kind, operands, width). Value 0 is the input, and step i makes value i + 1."""
    widths, steps = [4], []
    for i in range(draw(st.integers(2, 7))):
        kind, a, b = (
            draw(st.sampled_from(["mm", "sin", "cat"])),
            draw(st.integers(0, i)),
            draw(st.integers(0, i)),
        )
        widths.append({"mm": draw(st.integers(1, 9)), "sin": widths[a], "cat": widths[a] + widths[b]}[kind])
        steps.append((kind, (a, b) if kind == "cat" else (a,), widths[-1]))
    return steps


def fewest_columns(steps):
    demanded = {operands[0] for kind, operands, _ in steps if kind == "sin"}

    def available(value, kept):
        if value == 0 or value in kept:
            return True
        kind, operands, _ = steps[value - 1]
        return kind != "mm" and all(available(operand, kept) for operand in operands)

    values = range(1, len(steps) + 1)
    subsets = (kept for size in range(len(steps) + 1) for kept in itertools.combinations(values, size))
    return min(
        sum(steps[v - 1][2] for v in kept) for kept in subsets if all(available(v, kept) for v in demanded)
    )


@pytest.mark.slow
@FEWER_EXAMPLES
@given(graphs())
def test_min_cut_equals_brute_force(steps):
    x, weights = leaf(ROWS, 4), torch.randn(600, 9)

    def fn(x):
        values = [x]
        for kind, operands, width in steps:
            a = values[operands[0]]
            mm = lambda: a @ weights[: a.shape[1], :width]
            values.append(
                {"mm": mm, "sin": a.sin, "cat": lambda: torch.cat([values[i] for i in operands], 1)}[kind]()
            )
        return sum(value.sum() for value in values)

    cut = ft.remat(fn, policy=ft.min_cut())
    assert held_bytes(lambda: cut(x)) // (4 * ROWS) == fewest_columns(steps)
    assert matmul_flops(lambda: cut(x).backward()) == matmul_flops(lambda: fn(x).backward())
    assert_equal(torch.autograd.grad(cut(x), x), torch.autograd.grad(fn(x), x))


def tagged(x):
    wide = ft.checkpoint_name(x @ torch.ones(4, 64), "wide")
    return ft.checkpoint_name(wide.erf(), "erf").sin().sum()


@pytest.mark.parametrize(
    "tags, columns, products, erfs",
    [
        ({}, 64, 2, 2),
        ({"save": ["erf"]}, 128, 2, 1),
        ({"save": aten.erf}, 128, 2, 1),
        ({"recompute": "wide"}, 0, 3, 2),
        ({"recompute": [aten.mm], "save": ["wide"]}, 64, 2, 2),
    ],
)
def test_min_cut_obeys_tags(tags, columns, products, erfs):
    x, fn = leaf(ROWS * 2, 4), ft.remat(tagged, policy=ft.min_cut(**tags))
    assert held_bytes(lambda: fn(x)) // (4 * ROWS * 2) == columns
    assert [op_count(lambda: fn(x).backward(), op) for op in ("mm", "erf")] == [products, erfs]


TRANSFORMS = {
    "per_sample": lambda f: lambda x: ft.vmap(ft.grad(f))(torch.stack([x, -x])),
    "hvp": lambda f: lambda x: ft.hvp(f, x, x),
    "second": lambda f: ft.grad(lambda x: ft.grad(f)(x).sin().sum()),
    "in_a_region": lambda f: ft.grad(ft.remat(lambda x: ft.grad(f)(x).sin().sum())),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("policy", [ft.min_cut(), ft.memory_budget("200KiB")], ids=str)
def test_planners_are_exact_under_transforms(policy, transform, device, float64):
    def loss(x):
        for _ in range(12):
            x = (x @ weight + x @ weight.T).mul_(0.1).tanh().cos() + x
        return x.sum()

    weight, x = torch.randn(16, 16), torch.randn(32, 16)
    for _ in range(2):
        assert_exact(lambda remat: TRANSFORMS[transform](remat(loss, policy=policy))(x), tolerance=1e-10)
    if policy == ft.min_cut() and transform != "in_a_region":
        flops = lambda remat: matmul_flops(lambda: TRANSFORMS[transform](remat(loss, policy=policy))(x))
        assert flops(ft.remat) == flops(no_remat)


def mlp():
    layers = [
        m for _ in range(24) for m in (nn.Linear(64, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 64))
    ]
    return nn.Sequential(*layers), torch.randn(512, 64)


def convnet():
    layers = [m for _ in range(20) for m in (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True))]
    return nn.Sequential(*layers), torch.randn(8, 8, 32, 32)


def transformer():
    layer = nn.TransformerEncoderLayer(32, 2, 128, batch_first=True)
    return nn.TransformerEncoder(layer, 10, enable_nested_tensor=False), torch.randn(4, 128, 32)


def wide_at_the_end():
    layers = [m for _ in range(40) for m in (nn.Linear(64, 64), nn.Tanh())]
    return nn.Sequential(*layers, nn.Linear(64, 256), nn.LogSoftmax(-1)), torch.randn(1024, 64)


def recurrent():
    model = nn.LSTM(32, 32, 12)
    model.register_forward_hook(lambda module, args, output: output[0])
    return model, torch.randn(32, 64, 32)


def unusual_ops():
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(30)))
    for layer in model:
        layer.register_forward_hook(lambda module, args, output: output.sinc().cumprod(1))
    return model, torch.randn(1024, 64)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList(nn.Sequential(*mlp()[0][:12]) for _ in range(8))

    def forward(self, x):
        skips = []
        for stage in self.stages[:4]:
            skips.append(x := stage(x))
        for stage in self.stages[4:]:
            x = ft.remat(stage)(x + skips.pop()) if len(skips) == 2 else stage(x + skips.pop())
        return x


def problem(make):
    model, x = make()
    loss = lambda: model(x).square().mean()
    return lambda remat: torch.autograd.grad(remat(loss)(), list(model.parameters()))


def within(limit):
    return lambda fn: ft.remat(fn, policy=ft.memory_budget(limit))


def smallest_budget(run):
    with pytest.raises(ft.RematError, match="smallest budget") as caught:
        run(within("1KiB"))
    return round(float(re.search(r"is ([\d.]+) MiB", str(caught.value))[1]) * MIB)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        mlp,
        convnet,
        *slow(transformer, wide_at_the_end, recurrent, unusual_ops, lambda: (UNet(), torch.randn(512, 64))),
    ],
)
def test_a_budget_holds_from_the_smallest_up(make, device):
    run = problem(make)
    plain, least = peak_bytes(lambda: run(no_remat), device), smallest_budget(run)
    assert least < 0.6 * plain
    for limit in (least, (least + plain) // 2):
        for _ in range(2):  # the first call has no plan to follow
            assert peak_bytes(lambda: run(within(limit)), device) <= 1.1 * limit
        assert_exact(run, within(limit))


def test_more_room_repeats_less_and_enough_repeats_nothing():
    run = problem(mlp)
    plain, flops = peak_bytes(lambda: run(no_remat)), []
    for share in (0.3, 0.6):
        run(within(share * plain))
        flops.append(op_count(lambda: run(within(share * plain)), "addmm"))
    assert 2 * 48 >= flops[0] > flops[1] >= 48
    assert op_count(lambda: run(within(1.2 * plain)), "gelu") == 24


def test_only_the_first_call_repeats_part_of_its_forward_pass():
    x, fn = leaf(MIB // 16), within("5MiB")(lambda x: sines(x, 60).sum())
    first, second = (op_count(lambda: fn(x), "sin") for _ in range(2))
    assert first > second == 60


def test_plans_for_ever_new_shapes_do_not_pile_up():
    def python_bytes_after(sizes):
        for size in sizes:
            ft.grad(within("3MiB")(lambda x: sines(x, 20).sum()))(torch.ones(size))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = python_bytes_after(range(1, 40)), python_bytes_after(range(40, 80))
    finally:
        tracemalloc.stop()
    assert late < 1.5 * early


def test_a_wrong_guess_is_only_slower():
    def loss(x, depth):
        for _ in range(depth):
            x = F.gelu(x).sin()
        return x.sum()

    x = torch.randn(MIB // 16)
    for depth in (40, 10, 60):
        run = lambda remat: ft.grad(remat(loss))(x, depth)
        assert peak_bytes(lambda: run(within("7MiB"))) <= 7.7 * MIB
        assert_exact(run, within("7MiB"))


@pytest.mark.parametrize(
    "text, size",
    [
        ("2GiB", 2**31),
        ("2 GB", 2e9),
        ("512mb", 512e6),
        ("1.5G", 1.5e9),
        (2e9, 2e9),
        (" 64 ki ", 2**16),
        ("1e3 B", 1000),
    ],
)
def test_sizes(text, size):
    assert ft.memory_budget(text) == ft.memory_budget(int(size))


@pytest.mark.parametrize(
    "size",
    [
        "",
        "lots",
        "GB",
        "-1GB",
        "2 GBs",
        "1,5G",
        "2iB",
        0,
        0.5,
        -1,
        True,
        None,
        float("nan"),
        float("inf"),
        [1],
    ],
)
def test_anything_else_is_a_value_error(size):
    with pytest.raises(ValueError, match="limit must be"):
        ft.memory_budget(size)


def test_bad_tags_and_combinations():
    with pytest.raises(ValueError, match="both save and recompute"):
        ft.min_cut(save=["a"], recompute=["a"])
    with pytest.raises(TypeError, match="takes ops"):
        ft.min_cut(save=[3])
    with pytest.raises(TypeError, match="cannot be combined"):
        ft.save_matmuls | ft.min_cut()
    with pytest.warns(UserWarning, match="never match") as caught:
        ft.min_cut(save=[aten.linear])
    assert caught[0].filename == __file__


def test_a_budget_beyond_first_order_warns_if_it_cannot_promise():
    meta = lambda limit: ft.grad(
        lambda x: ft.grad(ft.remat(lambda x: sines(x).sum(), policy=ft.memory_budget(limit)))(x).square().sum()
    )
    with pytest.warns(UserWarning, match=r"ftcheck\.jit\(step, budget"):
        meta(4 * MIB)(big_leaf().detach())
    assert peak_bytes(lambda: meta(64 * MIB)(big_leaf().detach())) <= 64 * MIB


def test_a_refusal_does_not_depend_on_earlier_calls():
    def run(is_trained):
        w = torch.randn(1024, 1024, requires_grad=is_trained)  # whose gradient is 4 MiB
        policy = ft.memory_budget(MIB)
        ft.remat(lambda x: (x.sin() @ w).sin().sum(), policy=policy)(torch.randn(2, 1024, requires_grad=True))

    for _ in range(2):
        run(False)
        with pytest.raises(ft.RematError, match="smallest"):
            run(True)


def test_a_budget_counts_the_workspace_of_a_convolution():
    model = torch.nn.Sequential(
        *(m for _ in range(6) for m in (torch.nn.Conv3d(4, 4, 3, 1, 1), torch.nn.GELU()))
    )
    x = torch.randn(1, 4, 16, 16, 16)
    run = lambda limit: ft.remat(model, policy=ft.memory_budget(limit))(x).sum().backward()
    with pytest.raises(ft.RematError, match="smallest"):
        run(1.5 * MIB)
    assert peak_bytes(lambda: run(2.3 * MIB)) <= 1.1 * 2.3 * MIB


def test_a_plain_double_backward_warns_once_and_its_advice_saves():
    x, blocks = big_leaf(), lambda x: ft.remat(sines)(ft.remat(sines)(ft.remat(sines)(x))).sum()
    slope = lambda: torch.autograd.grad(blocks(x), x, create_graph=True)[0]
    with pytest.warns(UserWarning, match="remat saves little") as caught:
        held = held_bytes(slope)
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert held_bytes(ft.remat(slope)) < held / 4
        ft.grad(blocks)(x).sum().backward()


def penalty_in_a_region(fn, x):
    x = x.clone().requires_grad_()
    ft.remat(lambda: torch.autograd.grad(fn(x), x, create_graph=True)[0])().square().sum().backward()


def penalty_by_torch_func(fn, x):
    torch.func.grad(lambda x: torch.func.grad(fn)(x).square().sum())(x)


@pytest.mark.parametrize("penalty, mib", [(penalty_in_a_region, 3), (penalty_by_torch_func, 10)])
def test_a_budget_warns_of_a_backward_pass_that_it_did_not_plan_for(penalty, mib):
    def loss(x):
        for _ in range(16):
            x = x.sin()
        return x.sum()

    fn, x = ft.remat(loss, policy=ft.memory_budget(mib * MIB)), torch.randn(MIB // 16)
    torch.func.grad(fn)(x)  # no warning at first order
    with pytest.warns(UserWarning, match="cannot promise"):
        assert peak_bytes(lambda: penalty(fn, x)) > mib * MIB
