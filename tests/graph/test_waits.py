"""What a first call waits for is listed by `explain`, and shown on a terminal."""

import io
import threading

import pytest
import torch

import ftcheck as ft
from ftcheck._graph import waits
from ftcheck._torch.compilers import inductor


class Stream(io.StringIO):
    def __init__(self, is_a_terminal):
        super().__init__()
        self.isatty, self.is_written = lambda: is_a_terminal, threading.Event()

    def flush(self):
        self.is_written.set()


def test_explain_lists_the_waits_of_a_first_call_only(monkeypatch):
    monkeypatch.setattr(inductor, "compile_graph", lambda graph, *_: graph)

    def block(x):
        return x.erfc().sum()

    gradient = ft.grad(ft.jit(ft.remat(block), backend="inductor"))
    first, second = (ft.explain(gradient, torch.randn(3)) for _ in range(2))
    for graph in ("block", "vjp(block)"):
        assert {wait.work for wait in first.waits if wait.graph == graph} == {
            "capture",
            "compile",
            "check",
        }
    assert "First call" in repr(first) and not second.waits and "First call" not in repr(second)


def test_a_wait_leaves_out_those_inside_it(monkeypatch):
    monkeypatch.setattr(waits.time, "perf_counter", iter([0, 1, 3, 10]).__next__)
    with (
        waits.collecting_waits() as found,
        waits.waiting("capture", "outer"),
        waits.waiting("capture", "inner"),
    ):
        pass
    monkeypatch.undo()
    assert found == [("inner", "capture", 2), ("outer", "capture", 8)]


@pytest.mark.parametrize("is_a_terminal, quiet", [(True, 0), (True, 1000), (False, 0)])
def test_only_a_long_compilation_on_a_terminal_is_shown(is_a_terminal, quiet, monkeypatch):
    monkeypatch.setattr(waits, "_QUIET", quiet)
    monkeypatch.setattr("sys.stderr", stream := Stream(is_a_terminal))
    is_due, threads = is_a_terminal and not quiet, threading.active_count()
    with waits.waiting("compile", "block"):
        assert not is_due or stream.is_written.wait(60)
    shown = stream.getvalue()
    assert (shown.startswith("\rjit: compiling block, ") and shown.endswith(" s\n")) if is_due else not shown
    assert threading.active_count() == threads
