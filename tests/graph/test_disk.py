"""Compiled code runs without torch's wrappers, and is kept on disk."""

import ast
import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch._inductor.config
from measure import op_count
from support import assert_equal, leaf, needs_compiler

import ftcheck as ft
from ftcheck._graph.compiler import disk
from ftcheck._torch.compilers import inductor
from ftcheck._torch.compilers.scratch import with_scratch

FILES = {"call.py": b"some code" * 9, "kernel": b"a library"}
compiling = lambda test: pytest.mark.slow(needs_compiler(test))


def entries(cache_home):
    return sorted((cache_home / "ftcheck").iterdir())


def test_an_entry_is_private_and_comes_back(cache_home):
    assert disk.read("key") is None
    disk.write("key", FILES)
    assert disk.read("key") == FILES
    assert [path.stat().st_mode & 0o077 for path in (cache_home / "ftcheck", *entries(cache_home))] == [0] * 2


def test_any_damage_is_a_miss_or_does_no_harm(cache_home):
    disk.write("key", FILES)
    whole = (path := entries(cache_home)[0]).read_bytes()
    for at in range(len(whole)):
        path.write_bytes(whole[:at])
        assert disk.read("key") is None
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        assert disk.read("key") in (None, FILES)
    path.with_name("other.zip").write_bytes(whole)
    assert disk.read("other") is None


@pytest.mark.parametrize("shared", ["folder", "entry"])
def test_what_others_can_write_is_not_read(shared, cache_home):
    disk.write("key", FILES)
    (cache_home / "ftcheck" if shared == "folder" else entries(cache_home)[0]).chmod(0o777)
    assert disk.read("key") is None


def test_a_folder_that_cannot_be_made_costs_only_time(cache_home):
    cache_home.parent.mkdir(exist_ok=True), cache_home.write_text("a file")
    disk.write("key", FILES)
    assert disk.read("key") is None


def test_the_entries_used_longest_ago_make_room(cache_home, monkeypatch):
    monkeypatch.setattr(disk, "_MOST_BYTES", 3 * 4096)
    for age, key in enumerate("abc"):
        disk.write(key, FILES)
        os.utime(cache_home / "ftcheck" / f"{key}.zip", (age, age))
    disk.read("a"), disk.write("d", FILES)
    assert [path.stem for path in entries(cache_home)] == ["a", "c", "d"]


def test_the_key_follows_what_changes_the_code(monkeypatch):
    keys = [disk.key_of("graph"), disk.key_of("another")]
    for change in (
        torch._inductor.config.patch({"cpp.simdlen": 1}),
        torch._inductor.config.patch(post_grad_custom_post_pass=print),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
    ):
        with change:
            keys.append(disk.key_of("graph"))
    torch.set_num_threads(2)
    keys.append(disk.key_of("graph"))
    torch.set_num_threads(1)
    assert len(set(keys)) == 6 and disk.key_of("graph") == keys[0]


def test_only_buffers_that_nothing_else_can_see_are_made_once():
    source = """
def call(*args):
    buf0 = empty_strided_cpu((4,), (1,), torch.float32)
    buf1 = reinterpret_tensor(buf0, (2,), (1,), 2); del buf0
    kernel(reinterpret_tensor(buf1, (1,), (1,), 0))
    returned = empty_strided_cpu((4,), (1,), torch.float32)
    renamed = returned; del returned
    given_to_an_op = empty_strided_cpu((4,), (1,), torch.float32)
    result = op(given_to_an_op)
    large = empty_strided_cpu((1024, 100), (100, 1), torch.float32)
    return (reinterpret_tensor(renamed, (4,), (1,), 0), result)
"""
    made = []
    scope = {"torch": torch, "kernel": id, "op": id, "reinterpret_tensor": lambda *args: made.append("view")}
    scope["empty_strided_cpu"] = lambda *args: made.append("empty")
    exec(ast.unparse(with_scratch(ast.parse(source).body[0])), scope)
    scope["call"](), made.clear(), scope["call"]()
    assert made == ["empty"] * 3 + ["view"]


def network(x, weight, count):
    count.add_(1)
    return ((x @ weight).tanh() @ weight).roll(1, -1) * torch.tensor([2.0]).expand(48)


PROGRAM = """
import sys, torch, ftcheck as ft
from test_disk import network
torch.set_num_threads(1)
args = torch.randn(48, 48), torch.randn(48, 48), torch.zeros(())
torch.testing.assert_close(ft.jit(network, backend="inductor")(*args), network(*args), rtol=1e-4, atol=1e-4)
assert args[2] == args[2]._version == 2 and "torch._inductor.compile_fx" not in sys.modules
"""


@compiling
def test_a_new_process_does_not_compile_again_but_checks(monkeypatch):
    args = torch.randn(48, 48), torch.randn(48, 48), torch.zeros(())
    want = ft.jit(network, backend="inductor")(*args)
    subprocess.run(
        [sys.executable, "-c", PROGRAM], check=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    )
    gc.collect()
    monkeypatch.setattr(inductor, "compile_graph", lambda *_: pytest.fail("it has compiled"))
    report = ft.explain(ft.jit(network, backend="inductor"), *args)
    assert_equal((report.result, [wait.work for wait in report.waits]), (want, ["capture", "load", "check"]))


@compiling
def test_results_are_their_own_on_any_thread_and_in_inference_mode():
    jitted, weight = ft.jit(network, backend="inductor"), torch.randn(48, 48)
    xs, run = torch.randn(200, 48, 48), lambda x: jitted(x, weight, torch.zeros(()))
    with torch.inference_mode():
        run(xs[0])
    want = [run(x).clone() for x in xs]
    with ThreadPoolExecutor(4, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        assert_equal(list(pool.map(run, xs)), want)


@compiling
def test_a_write_to_a_view_of_an_input_is_seen_by_autograd():
    y = (x := leaf(3, 2)).exp()
    view = ft.jit(lambda y: (y.T, y.sin()), backend="inductor")(y.detach())[0]
    view.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        torch.autograd.grad(y.sum(), x)


@compiling
def test_tiny_products_and_rolls_are_one_kernel(float64):
    def fn(x, stacked):
        products = (x @ x.T).tanh() @ x, stacked @ stacked.mT, x[:, :1] @ x[:1]
        return (
            products,
            x.roll(-7, 1),
            x[0].roll(2),
            x.roll(1),
            x.roll(3, 0),
            x.T.roll(1, 0),
            x.roll((1, 2), (0, 1)),
        )

    jitted, args = ft.jit(fn, backend="inductor"), (torch.randn(3, 5), torch.randn(2, 3, 4))
    assert_equal(jitted(*args), fn(*args), 1e-12)
    assert op_count(lambda: jitted(*args), "mm") == op_count(lambda: jitted(*args), "bmm") == 0


@compiling
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_functions_that_vanish_at_zero_keep_their_digits_there_at_a_later_call(dtype):
    fn = lambda x: (x.expm1(), x.atanh(), torch.nn.functional.elu(x))
    jitted, x = ft.jit(fn, backend="inductor"), torch.linspace(-0.9, 0.9, 32, dtype=dtype)
    for given in (x, x * 1e-20, x * 1e4, x.sign()):
        torch.testing.assert_close(
            jitted(given), fn(given), rtol=8 * torch.finfo(dtype).eps, atol=0, equal_nan=True
        )


@compiling
def test_a_product_with_few_columns_is_computed_as_its_transpose(float64):
    fn = lambda x, weight, bias: ((x @ weight).view(-1), x @ weight + bias, x.T @ x[:, :3])
    args = torch.randn(96, 80), torch.randn(80, 10), torch.randn(10)
    (compiled := ft.jit(fn, backend="inductor"))(*args)
    with torch.profiler.profile(record_shapes=True) as profile:
        got = compiled(*args)
    products = [event.input_shapes[:2] for event in profile.events() if event.name == "aten::mm"]
    assert [[10, 80], [80, 96]] in products and [[96, 80], [80, 10]] not in products
    torch.testing.assert_close(got, fn(*args), check_stride=True)
