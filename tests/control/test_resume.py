"""`scan(resume=True)`: a run that is stopped at any moment goes on, and believes only its own files."""

import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import filelock
import pytest
import torch
from control.training import NESTS, STEPS, batch_at, seeded, trained
from measure import op_count
from support import assert_equal

import ftcheck as ft

pytestmark = pytest.mark.usefixtures("float64")

SAMPLE = Path(__file__).parents[1] / "stored_scan_1"


class Stop(Exception):
    pass


def stop():
    raise Stop


class Run:
    """One capture, whose source counts its calls and may end the run at one of them."""

    def __init__(self, folder, nest="grad", source=batch_at, **options):
        self.fetches, self.last, self.end, self.source = 0, None, stop, source
        wrap = (lambda fn: fn) if nest == "autograd" else ft.jit
        self._fn = wrap(lambda xs, w: NESTS[nest](trained(xs, offload=folder, resume=True, **options))(w))

    def _fetch(self, i):
        self.fetches += 1
        if self.fetches == self.last:
            self.end()
        return self.source(i)

    def __call__(self, weights=None, last=None):
        self.fetches, self.last = 0, last
        xs = ft.stream(self._fetch, STEPS)
        return seeded(lambda w: self._fn(xs, w), weights)

    def stop_at(self, share):
        """Returns the result of a whole run."""
        want = self()
        self.until(int(share * self.fetches))
        return want

    def until(self, last):
        with pytest.raises(Stop):
            self(last=last)


def records(folder):
    return sorted(folder.rglob("*.record"))


@pytest.mark.parametrize(
    ("nest", "options"),
    [
        ("grad", {}),
        pytest.param("hvp", {"reverse": True}, marks=pytest.mark.slow),
        pytest.param("autograd", {"checkpoints": 4}, marks=pytest.mark.slow),
        pytest.param("vmap", {}, marks=pytest.mark.slow),
        ("value", {}),
    ],
)
def test_a_run_that_stops_anywhere_gives_the_same_bits(tmp_path, nest, options, device):
    want = (run := Run(tmp_path, nest, **options))()
    for last in range(2, run.fetches, 7):
        run.until(last)
        assert_equal(run(), want)
        assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("share", [0.5, 0.9])
def test_it_repeats_at_most_a_fifth_of_the_steps(tmp_path, share):
    (run := Run(tmp_path))()
    steps = lambda work: op_count(work, "bernoulli_")
    whole, last = steps(run), int(share * run.fetches)
    before = steps(lambda: run.until(last))
    assert before > 0 and before + steps(run) <= 1.2 * whole


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_process_leaves_no_lock(tmp_path):
    want = (run := Run(tmp_path))()
    whole, run.end = run.fetches, lambda: os.kill(os.getpid(), signal.SIGKILL)
    child = multiprocessing.get_context("fork").Process(target=run, kwargs={"last": whole - 5})
    child.start(), child.join()
    assert child.exitcode == -signal.SIGKILL
    assert_equal(run(), want)
    assert run.fetches < whole / 2


def test_the_callback_sees_the_steps_from_before_too(tmp_path):
    seen = []
    (run := Run(tmp_path, callback=lambda *step: seen.append(step))).stop_at(0.5)
    run()
    assert_equal(seen[-STEPS:], seen[:STEPS])


@pytest.mark.parametrize("change", ["constant", "input"])
def test_another_run_leaves_the_files_alone(tmp_path, change):
    Run(tmp_path / "shared").stop_at(0.8)
    before, weights = records(tmp_path), torch.full((20,), 1 + (change == "input") / 8)
    other = lambda name: Run(tmp_path / name, rate=0.1 + (change == "constant") / 8)(weights)
    assert_equal(other("shared"), other("own"))
    assert before and records(tmp_path) == before


@pytest.mark.parametrize(("share", "step"), [(0.5, 3), (0.9, 3), (0.9, STEPS - 1)])
def test_files_from_other_batches_are_refused(tmp_path, share, step):
    (run := Run(tmp_path)).stop_at(share)
    run.source = lambda i: batch_at(i + 100 * (i == step))
    with pytest.raises(ft.RematError, match=f"another batch at step {step}"):
        run()


def test_another_cotangent_does_not_get_the_old_totals(tmp_path):
    run = Run(tmp_path)

    def gradient(scale, last=None):
        run.fetches, run.last = 0, last
        final = trained(ft.stream(run._fetch, STEPS), offload=tmp_path, resume=True)
        return seeded(ft.grad(lambda w: scale * final(w)))[0]

    want = gradient(1)
    with pytest.raises(Stop):
        gradient(1, run.fetches - 5)
    assert_equal(gradient(2), 2 * want)


def test_each_file_may_be_damaged_or_missing_and_a_stranger_stays(tmp_path):
    (run := Run(folder := tmp_path / "run"))()
    want = run.stop_at(0.9)
    shutil.copytree(folder, tmp_path / "copy")
    for i, path in enumerate(records(folder)):
        shutil.copytree(tmp_path / "copy", folder, dirs_exist_ok=True)
        (path.parent / "notes.record").write_text("mine")
        data = path.read_bytes()
        path.write_bytes([data[: len(data) // 2], data[:-9] + b"?" * 9, b""][i % 3])
        assert_equal(run(), want)
        assert [path.name for path in records(folder)] == ["notes.record"]


def test_a_second_process_and_a_later_version_are_refused(tmp_path):
    (run := Run(tmp_path)).stop_at(0.5)
    (manifest,) = tmp_path.rglob("run.record")
    with filelock.FileLock(manifest.with_name("lock")), pytest.raises(ft.RematError, match="another process"):
        run()
    manifest.write_bytes(manifest.read_bytes().replace(b"scan 1", b"scan 2", 1))
    before = records(tmp_path)
    with pytest.raises(ft.RematError, match="version 2"):
        run()
    assert records(tmp_path) == before


def over(xs, folder, milestone=5):
    """A step that mixes two streams, and changes its rate at a milestone."""

    def final(gain):
        step = lambda h, x: ((gain * h * x[0] + x[1] * torch.where(x[2] < milestone, 1, 0.5)).sin(), None)
        return ft.scan(step, gain, (*xs, torch.arange(12)), offload=folder, resume=folder is not None)[0]

    return final


def stopped_in_its_backward_pass(folder):
    """Two streams, and the data behind them, whose first batches are equal."""
    data, fetches = torch.rand(2, 12).index_fill(1, torch.tensor(0), 1), []

    def first(i):
        fetches.append(i)
        return stop() if i == 3 and fetches.count(i) == 3 else data[0, i]

    streams = ft.stream(first, 12), ft.stream(data[1])
    with pytest.raises(Stop):
        ft.grad(over(streams, folder))(torch.ones(()))
    return streams, data


def test_swapped_streams_are_another_run(tmp_path):
    streams, _ = stopped_in_its_backward_pass(tmp_path)
    with pytest.raises(ft.RematError, match="another batch"):
        ft.grad(over(streams[::-1], tmp_path))(torch.ones(()))


@pytest.mark.parametrize(("step", "nest"), [(1, "value"), (1, "autograd"), (9, "grad")])
def test_data_that_is_edited_behind_the_same_stream_is_refused(tmp_path, step, nest):
    streams, data = stopped_in_its_backward_pass(tmp_path)
    data[1, step] += 1
    with pytest.raises(ft.RematError, match=f"step {step}"):
        NESTS[nest](over(streams, tmp_path))(torch.ones(()))


@pytest.mark.parametrize("milestone", [5, 4])
def test_another_release_knows_a_step_by_its_numbers_too(tmp_path, monkeypatch, milestone):
    streams, _ = stopped_in_its_backward_pass(tmp_path)
    monkeypatch.setattr("ftcheck._control.rolled.resume._release", lambda: "a later one")
    gradient = lambda folder: ft.grad(over(streams, folder, milestone))(torch.ones(()))
    assert_equal(gradient(tmp_path), gradient(None), 1e-12)
    assert bool(records(tmp_path)) == (milestone != 5)


def test_a_stream_in_an_inner_scan_is_known_by_its_batches(tmp_path):
    def gradient(source):
        xs = ft.stream(source, 3)
        epoch = lambda h, _: (ft.scan(lambda h, x: ((h * x).sin(), None), h, xs)[0], None)
        return ft.grad(lambda h: ft.scan(epoch, h, length=6, offload=tmp_path, resume=True)[0])(torch.ones(()))

    fetches = []
    want = gradient(lambda i: fetches.append(i) or i + 1.0)
    with pytest.raises(Stop):
        gradient(lambda i: i + 1.0 if len(fetches) > 4 and [fetches.pop()] else stop())
    gradient(lambda i: i + 2.0)
    assert records(tmp_path)
    assert_equal(gradient(lambda i: i + 1.0), want)
    assert records(tmp_path) == []


def test_two_equal_calls_share_their_files_and_leave_none(tmp_path):
    data = torch.rand(2, 12)
    twice = lambda folder: ft.grad(lambda gain: over(data, folder)(gain) * over(data, folder)(gain))(
        torch.ones(())
    )
    assert_equal(twice(tmp_path), twice(None), 1e-12)
    assert list(tmp_path.iterdir()) == []


def sample_run(folder, source):
    """Its arithmetic is exact, so it gives the same bits on any machine. The stored files are of this run."""

    def final(gain, xs):
        step = lambda h, x: ((gain * h.flip(0) * x + 1).remainder(16), h.sum())
        h, ys = ft.scan(step, torch.tensor([1.0, 2.0]), xs, offload=folder, resume=folder is not None)
        return h[0] + ys.sum()

    return ft.value_and_grad(final)(torch.tensor(2.0), ft.stream(source, 12))


def test_the_files_of_version_1_are_resumed(tmp_path):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    results, source = [], lambda i: torch.tensor([i % 3, 1.0])
    assert op_count(lambda: results.append(sample_run(tmp_path, source)), "remainder") < 12
    assert_equal(results[0], sample_run(None, source))
    assert records(tmp_path) == []
