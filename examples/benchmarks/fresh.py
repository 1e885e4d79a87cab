"""What only a new process can show: the time of a first call, and the growth of resident memory."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from measure import MIB

from benchmarks import loops, tables

_TITLES = {
    "gradient": "gradient",
    "per sample": "per-sample gradients",
    "hvp": "Hessian-vector product",
    "meta": "meta-gradient, 4 steps",
    "adam": "meta-gradient, 1,024 Adam steps",
}


def _in_a_new_process(fn: Callable, *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        return pool.submit(fn, *args).result()


def _first_call(job: str, cache: str) -> float:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["XDG_CACHE_HOME"] = cache
    if job == "adam":
        fn, args = loops.rolled(loops.after_adam, "inductor"), loops.adam_problem(1024)
    else:
        fn, args = tables.JOBS[job][1], tables.JOBS[job][0].sample()
    start = time.perf_counter()
    fn(*args)
    return time.perf_counter() - start


def first_calls() -> str:
    rows = []
    for job, title in _TITLES.items():
        with tempfile.TemporaryDirectory() as cache:
            rows.append([title, *(f"{_in_a_new_process(_first_call, job, cache):.0f} s" for _ in range(2))])
    return tables.markdown("First calls with Inductor", ["", "cold", "cached"], rows)


def _status(field: str) -> int:
    """In bytes. `resource.getrusage` would report the peak of the parent process."""
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def _growth(steps: int) -> float:
    gradient, args = loops.rolled(loops.after_adam, "eager"), loops.adam_problem(steps, 64, 8)
    gradient(*args[:-1], args[-1][:10])
    before = _status("VmRSS")
    gradient(*args)
    return (_status("VmHWM") - before) / MIB


def growth(lengths: Sequence[int] = (2000, 20_000)) -> str:
    rows = [[f"{steps:,}", f"{_in_a_new_process(_growth, steps):.0f}"] for steps in lengths]
    title = "Growth of the process in a rolled meta-gradient (Adam, 6,784 parameters)"
    return tables.markdown(title, ["steps", "MiB of peak resident memory beyond a run of 10 steps"], rows)
