"""`explain`: run a function under the profiler and a `Collector`."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from ftcheck._explain.collector import Collector
from ftcheck._explain.report import Report
from ftcheck._graph.waits import collecting_waits
from ftcheck._torch.dispatch import below_user_modes
from ftcheck._torch.profiler import Change, allocations
from ftcheck._transforms.common import check_callable
from ftcheck._util.interrupts import entry_point


def _busiest_timeline(changes: list[Change]) -> list[tuple[float, int]]:
    timelines: defaultdict[str, list[tuple[float, int]]] = defaultdict(lambda: [(0.0, 0)])
    for device, time, change in changes:
        timelines[device].append(((time - changes[0][1]) / 1e9, timelines[device][-1][1] + change))
    return max(timelines.values(), key=lambda timeline: max(size for _, size in timeline), default=[(0.0, 0)])


@entry_point
def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Call `fn` once, and report what it kept for the backward pass, what it recomputed, and its peak.

    Args:
        fn: Any function, with or without `remat`. Pass a gradient, or a function that calls `backward`, to
            see both passes.
        *args: Its positional arguments.
        **kwargs: Its keyword arguments.

    Returns:
        A `Report`, which also holds the result of `fn`.

    Note:
        It uses torch's profiler, so it cannot run inside another profile. With Inductor, call `fn` once
        before, or the peak includes the compiler's tensors. A rolled scan of more than 256 steps, or with a
        loop inside, is added up from its graphs op by op, unless it is under reverse over reverse.

        Outside any region, the rows are what was alive when the backward pass began. Those of "inner in
        outer" are what a nested region asks the outer one for, which may recompute them.

    >>> import torch
    >>> from ftcheck import grad, remat
    >>> report = explain(grad(remat(lambda x: x.cos().sin().sum())), torch.ones(256))
    >>> [(row.why, row.shape) for row in report.rows], [row.op for row in report.recomputed]
    ([('input', (256,))], ['cos'])
    """
    check_callable(fn, "explain")
    collector = Collector()
    with allocations() as changes, below_user_modes(collector), collecting_waits() as waits:
        result = fn(*args, **kwargs)
    collector.finish()
    timeline = _busiest_timeline(changes)
    peak = max(size for _, size in timeline)
    details: Any = {"graphs": collector.graphs(), "_calls": collector.calls(), "_timeline": timeline}
    return Report(peak, collector.rows(), collector.recomputed(), result, waits=waits, **details)
