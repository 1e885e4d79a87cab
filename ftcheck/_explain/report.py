"""The result of `explain`, as data, text, HTML and a plot."""

import html
import linecache
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ftcheck._graph.waits import Wait
from ftcheck._util.sizes import format_size


class Row(NamedTuple):
    """One tensor that is kept for the backward pass, or `count` that are alike."""

    region: str
    why: str  # "input", "policy", "cannot be replayed", or "autograd" outside any region
    shape: tuple[int, ...]
    dtype: str
    bytes: int  # of one
    op: str  # empty if the tensor was there before the call
    name: str
    file: str
    line: int
    count: int  # type: ignore[assignment]


class Recomputed(NamedTuple):
    """How often one region ran one op again, and at what cost."""

    region: str
    op: str
    count: int  # type: ignore[assignment]
    flops: int


class _Table(NamedTuple):
    """One section of a report, before it is laid out as text or HTML."""

    title: str
    header: tuple[str, ...]
    lines: Sequence[tuple[str, ...]]


_NUMERIC = {"count", "each", "total", "FLOPs", "seconds"}
_MOST_WAITS = 8


def _flops(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 5)
    return f"{count / 1000**power:.1f} {' kMGTP'[power]}" if power else str(count)


def _source(row: Row) -> str:
    code = linecache.getline(row.file, row.line).strip()
    return f"{os.path.basename(row.file)}:{row.line}  {code if len(code) <= 40 else code[:39] + '…'}".rstrip()


@dataclass(frozen=True, repr=False)
class Report:
    """What one call kept and recomputed. Print it, show it in a notebook, or call `plot`."""

    peak_bytes: int
    """The most memory that the call had allocated at once, on its busiest device."""
    rows: Sequence[Row]
    """What was kept, by region."""
    recomputed: Sequence[Recomputed]
    """The ops that ran again, by region."""
    result: Any
    """What the function returned."""
    graphs: Sequence[str] = field(default=(), kw_only=True)
    """The code of each captured graph that ran."""
    waits: Sequence[Wait] = field(default=(), kw_only=True)
    """Where the time of a first call went, under the profiler. Empty if `jit` had all its graphs ready."""
    _calls: dict[str, int] = field(kw_only=True)
    _timeline: Sequence[tuple[float, int]] = field(kw_only=True)

    @property
    def recomputed_flops(self) -> int:
        return sum(row.flops for row in self.recomputed)

    def _headline(self) -> str:
        ops = sum(row.count for row in self.recomputed)
        again = (
            f"Recomputed {ops} ops, {_flops(self.recomputed_flops)} FLOPs." if ops else "Nothing recomputed."
        )
        return f"Peak {format_size(self.peak_bytes)}. {again}"

    def _tables(self) -> Iterator[_Table]:
        for region in dict.fromkeys((*(row.region for row in self.rows), *self._calls)):
            rows = [row for row in self.rows if row.region == region]
            calls, new = self._calls.get(region, 1), sum(row.bytes * row.count for row in rows if row.op)
            lines = [
                (
                    *(str(row.count), f"{row.dtype}{list(row.shape)}"),
                    *(format_size(row.bytes), format_size(row.bytes * row.count)),
                    *(row.why, row.op or "(given)", row.name, _source(row)),
                )
                for row in rows
            ]
            title = (
                f"{region}{f', {calls} calls' if calls > 1 else ''}: saves {format_size(new)} of new tensors"
            )
            yield _Table(title, ("count", "tensor", "each", "total", "why", "op", "name", "line"), lines)
        if self.recomputed:
            ops = [(str(row.count), row.op, _flops(row.flops), row.region) for row in self.recomputed]
            yield _Table("Recomputed", ("count", "op", "FLOPs", "region"), ops)
        if self.waits:
            longest = sorted(self.waits, key=lambda wait: wait.seconds, reverse=True)[:_MOST_WAITS]
            waits = [(f"{wait.seconds:.1f}", wait.work, wait.graph) for wait in longest]
            title = f"First call: {sum(wait.seconds for wait in self.waits):.1f} s, of which the longest waits"
            yield _Table(title, ("seconds", "to", "graph"), waits)

    def __repr__(self) -> str:
        return "\n\n".join([self._headline(), *map(_as_text, self._tables())])

    def _repr_html_(self) -> str:
        return f"<div><p><b>{self._headline()}</b></p>{''.join(map(_as_html, self._tables()))}</div>"

    def plot(self, ax: Any = None) -> Any:
        """Draw memory over time.

        Args:
            ax: The matplotlib axes to draw on. The default is new ones.

        Returns:
            The axes.
        """
        if ax is None:
            try:
                import matplotlib.pyplot as plt
            except ImportError as error:
                raise ImportError("Report.plot needs matplotlib: pip install matplotlib") from error
            _, ax = plt.subplots(figsize=(8, 3), layout="constrained")
        times = [1000 * time for time, _ in self._timeline]
        sizes = [size / 2**20 for _, size in self._timeline]
        (line,) = ax.step(
            times, sizes, where="post", linewidth=0.8, label=f"peak {format_size(self.peak_bytes)}"
        )
        ax.fill_between(times, sizes, step="post", alpha=0.2, color=line.get_color())
        ax.set(xlabel="time under the profiler (ms)", ylabel="allocated (MiB)")
        ax.legend(loc="upper right")
        return ax


def _columns(table: _Table) -> list[tuple[str, ...]]:
    """Each column with its header, without those that are empty."""
    return [column for column in zip(table.header, *table.lines, strict=True) if any(column[1:])]


def _as_text(table: _Table) -> str:
    padded = [
        [(str.rjust if column[0] in _NUMERIC else str.ljust)(cell, max(map(len, column))) for cell in column]
        for column in _columns(table)
    ]
    return "\n".join([table.title, *(f"  {'  '.join(line)}".rstrip() for line in zip(*padded, strict=True))])


def _as_html(table: _Table) -> str:
    def cell(column: tuple[str, ...], row: int) -> str:
        tag, side = "td" if row else "th", "right" if column[0] in _NUMERIC else "left"
        return f'<{tag} style="text-align: {side}">{html.escape(column[row])}</{tag}>'

    columns = _columns(table)
    rows = (
        f"<tr>{''.join(cell(column, row) for column in columns)}</tr>" for row in range(len(table.lines) + 1)
    )
    return f"<p>{html.escape(table.title)}</p><table>{''.join(rows)}</table>"
