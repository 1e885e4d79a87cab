"""What earlier releases stored still opens."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from measure import held_bytes
from support import MIB, leaf

import ftcheck as ft

STORED = Path(__file__).with_name("stored_by_0_1.pt")


def test_what_release_0_1_stored_still_opens():
    stored = torch.load(STORED, weights_only=False)
    aten = torch.ops.aten
    assert stored["policies"] == [
        ft.save_nothing | ft.save_everything & ~ft.save_matmuls,
        ft.save_ops(aten.mm.default) | ft.save_names("a") | callable,
        ft.min_cut(save=["a"], recompute=[aten.bmm.default]),
        ft.memory_budget("1GiB"),
    ]
    for model in stored["models"]:
        x = leaf(MIB // 8, 2)
        for each in (model, pickle.loads(pickle.dumps(model))):
            assert held_bytes(lambda: each(x).sum()) < 0.1 * MIB


def test_jitted_modules_that_release_0_2_stored_still_open():
    stored = torch.load(STORED.with_name("stored_by_0_2.pt"), weights_only=False)
    for model, output in zip(stored["models"], stored["outputs"], strict=True):
        report = ft.explain(model, stored["x"])
        torch.testing.assert_close(report.result, output)
        assert report.graphs


def test_an_old_path_opens_before_ftcheck_is_imported():
    code = "import pickle; print(pickle.loads(b'cftcheck._planning.policies\\nBudget\\n.')(8))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "memory_budget(8)\n"


@pytest.mark.parametrize("name", ["Report", "Row", "Recomputed"])
def test_a_stored_report_finds_its_classes(name):
    report = ft.explain(ft.grad(ft.remat(lambda x: x.sin().sin())), torch.tensor(1.0))
    found = pickle.loads(f"cftcheck._report.report\n{name}\n.".encode())
    assert found in map(type, (report, *report.rows, *report.recomputed))
