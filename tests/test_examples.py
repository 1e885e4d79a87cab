"""Each example, in small form."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import beam
import clean_labels
import data_selection
import hessian_eigenvalues
import implicit_hyperparameters
import learning_rate_schedule
import maml
import neural_ode
import numpy as np
import poisson
import private_training
import pytest
import torch
from distributed.ranks import LOOPBACK

import ftcheck as ft

pytestmark = pytest.mark.slow


def test_clean_labels(tmp_path, capsys):
    result = clean_labels.main(examples=200, steps=6, meta_steps=3, output=tmp_path / "plot.png")
    assert result["found"] > 0.6 and result["difference"] < 1e-4
    assert result["peaks"]["ftcheck"] < result["peaks"]["torch.func"] / 4
    assert (tmp_path / "plot.png").stat().st_size > 0 and "Test accuracy" in capsys.readouterr().out


def test_maml():
    before, after = maml.main(meta_steps=15, tasks=8)
    assert after < before


def test_learning_rate_schedule():
    before, after = learning_rate_schedule.main(steps=40, meta_steps=3)
    assert after < before


def test_hessian_eigenvalues():
    params, x = {"w": torch.randn(4, 3), "b": torch.randn(3)}, torch.randn(8, 4)
    loss = lambda p: (x @ p["w"] + p["b"]).tanh().square().sum()
    flat = torch.cat([params["w"].flatten(), params["b"]])
    dense = ft.hessian(lambda v: loss({"w": v[:12].view(4, 3), "b": v[12:]}))(flat)
    want = torch.linalg.eigvalsh(dense).flip(0)[:3]
    product = hessian_eigenvalues.hessian(loss, params)
    np.testing.assert_allclose(hessian_eigenvalues.top_eigenvalues(product, params, 3), want, rtol=1e-3)
    linear = lambda p: x @ p["w"] + p["b"]  # so that the two matrices are one
    product = hessian_eigenvalues.gauss_newton(linear, lambda y: y.tanh().square().sum(), params)
    np.testing.assert_allclose(hessian_eigenvalues.top_eigenvalues(product, params, 3), want, rtol=1e-3)
    assert hessian_eigenvalues.main(width=8, depth=1, epochs=2)[0] > 0


def test_poisson():
    error, peaks = poisson.main(points=512, chunk_size=128, steps=15)
    assert error < 0.5 and peaks["with"] < peaks["without"] / 2


def test_private_training():
    accuracy, (summed, stacked) = private_training.main(width=32, steps=30, batch=128)
    assert accuracy > 0.5 and summed < stacked / 4


def test_implicit_hyperparameters():
    result = implicit_hyperparameters.main(steps=150, meta_steps=3)
    assert result["saving"] > 5 and result["difference"] < 0.05 and result["gain"] > 0


def test_neural_ode(tmp_path):
    accuracy, counts = neural_ode.main(points=64, steps=60, output=tmp_path / "plot.png")
    assert accuracy > 0.9 and counts.min() < counts.max() and (tmp_path / "plot.png").stat().st_size > 0


def test_data_selection_goes_on_after_an_interrupt(tmp_path, monkeypatch):
    run = lambda name: data_selection.main(tmp_path / name, steps=120, rounds=2, output=tmp_path / "plot.png")
    want = run("whole")
    assert want["chosen"] > want["at random"] and (tmp_path / "plot.png").stat().st_size > 0
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt = lambda _, step: step == 50 and signal.raise_signal(signal.SIGINT)
        patch.setattr("ftcheck._control.progress.Progress.backward", interrupt)
        run("cut short")
    assert list((tmp_path / "cut short").rglob("backward.record"))
    assert run("cut short") == want


def test_a_sharded_transformer_equals_one_process_in_less_memory():
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launch, Path(maml.__file__).with_name("sharded_transformer.py"), "--layers=6", "--steps=2"]
    done = subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    shares = [float(share) for share in re.findall(r"([\d.]+) of one process", done.stdout)]
    assert len(shares) == 2 and max(shares) <= 0.6 and float(done.stdout.split()[-1]) < 1e-9


def test_beam(tmp_path):
    assert (
        beam.main(steps=300, output=tmp_path / "plot.png") < 0.01 and (tmp_path / "plot.png").stat().st_size > 0
    )
