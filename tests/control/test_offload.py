"""`scan(offload=)`: the same results, with the checkpoints elsewhere."""

import errno
import gc
import os

import pytest
import torch
from control.training import NESTS, seeded, stacked, trained
from measure import op_count, peak_bytes
from support import MIB, assert_equal, rotated

import ftcheck as ft

pytestmark = pytest.mark.usefixtures("float64")


def files_in(folder):
    return sorted(path.name for path in folder.rglob("*"))


def sines(length, **options):
    return lambda x: ft.scan(lambda h, _: (h.sin(), None), x, length=length, **options)[0].sum()


@rotated(nest=NESTS, target=["folder", "cpu"], checkpoints=[None, 2, 3])
def test_it_gives_the_same_bits_and_leaves_no_file(nest, target, checkpoints, tmp_path, device):
    wrap = (lambda fn: fn) if nest == "autograd" else ft.jit
    run = lambda **options: seeded(wrap(NESTS[nest](trained(stacked(12), checkpoints=checkpoints, **options))))
    assert_equal(run(offload=str(tmp_path) if target == "folder" else target), run(), 1e-12)
    assert files_in(tmp_path) == []


def test_a_folder_leaves_two_steps_and_two_carries_and_repeats_each_step_once(tmp_path, device):
    x = torch.randn(MIB // 8)
    short, long = ft.jit(ft.grad(sines(2))), ft.jit(ft.grad(sines(100, offload=tmp_path)))
    short(x), long(x)
    assert peak_bytes(lambda: long(x), device) <= peak_bytes(lambda: short(x), device) + 2 * MIB
    assert op_count(lambda: long(x), "sin") <= 2 * 100


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_host_takes_the_checkpoints_off_cuda():
    x = torch.randn(MIB // 8, device="cuda")
    short, long = ft.jit(ft.grad(sines(2))), ft.jit(ft.grad(sines(100, offload="cpu")))
    short(x), long(x)
    assert peak_bytes(lambda: long(x), "cuda") <= peak_bytes(lambda: short(x), "cuda") + 2 * MIB


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64])
def test_any_carry_goes_through_a_file(dtype, tmp_path):
    def final(x, **options):
        step = lambda c, _: (((c[0] * c[2]).sin().t(), c[1] + 1, ~c[2], c[3]), None)
        init = x, torch.tensor(0), x.abs() >= 0, torch.empty(0)
        return ft.scan(step, init, length=3, **options)[0][0].abs().sum() + x.abs().sum()

    x = torch.randn(3, 3).to(dtype)
    assert_equal(ft.jit(ft.grad(final))(x, offload=tmp_path), ft.jit(ft.grad(final))(x))


def test_the_files_go_with_the_graph_and_a_second_backward_pass_needs_none(tmp_path):
    x = torch.randn(3, requires_grad=True)
    loss = sines(9, offload=tmp_path)(x)
    assert len(files_in(tmp_path)) > 1
    del loss
    gc.collect()
    assert files_in(tmp_path) == []
    loss = sines(9, offload=tmp_path)(x)
    gradients = [torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2)]
    assert_equal(gradients, [ft.grad(sines(9))(x)] * 2, 1e-12)


def test_files_that_are_damaged_or_gone_cost_only_time(tmp_path):
    loss = sines(9, offload=tmp_path)(x := torch.randn(3, requires_grad=True))
    first, second, third, *_ = sorted(tmp_path.rglob("*.record"))
    third.write_bytes(second.read_bytes())
    second.write_bytes(second.read_bytes()[:-8] + bytes(8))
    first.unlink()
    assert_equal(torch.autograd.grad(loss, x)[0], ft.grad(sines(9))(x), 1e-12)


def test_a_full_disk_is_a_clear_error_and_only_our_files_go(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / "carry-1.record").write_text("someone else's")
    monkeypatch.setattr("ftcheck._control.stores.files._checksum", full)
    with pytest.raises(ft.RematError, match=r"cannot write a checkpoint.*No space"):
        ft.grad(sines(9, offload=tmp_path))(torch.ones(3))
    assert files_in(tmp_path) == ["carry-1.record"]


def test_reverse_over_reverse_says_that_it_stays_in_memory(tmp_path):
    twice = lambda **options: ft.grad(lambda x: ft.grad(sines(5, **options))(x).square().sum())(torch.ones(2))
    with pytest.warns(UserWarning, match="offload and resume do not apply"):
        assert_equal(twice(offload=tmp_path), twice(), 1e-12)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"offload": "cuda:0"}, ValueError, r"\./cuda:0"),
        ({"offload": "disk"}, ValueError, "a folder"),
        ({"offload": True}, TypeError, "a folder"),
        ({"offload": "cpu", "resume": True}, ValueError, "needs a folder"),
        ({"resume": "yes"}, TypeError, "bool"),
    ],
)
def test_unclear_options_are_refused(options, error, words):
    with pytest.raises(error, match=words):
        sines(3, **options)(torch.ones(2))


def test_a_step_that_cannot_be_captured_is_refused(tmp_path):
    with pytest.raises(ft.RematError, match="offload needs a step that can be captured"):
        ft.scan(lambda h, _: (h if h > 0 else -h, None), torch.ones(()), length=3, offload=tmp_path)
