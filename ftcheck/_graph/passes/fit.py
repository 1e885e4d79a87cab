"""Fit a graph to a budget: the same ops in the same order, with some run again in place of being held."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ftcheck._graph.options import GraphBudget, Share
from ftcheck._graph.passes import nodes
from ftcheck._graph.passes.values import Values
from ftcheck._plan import evict
from ftcheck._tape.memory.layout import copy_storage, layout_of
from ftcheck._tape.ops import rng
from ftcheck._torch import ops
from ftcheck._torch.tensors import kind_of
from ftcheck._util.sizes import format_size, parse_size
from ftcheck.errors import RematError

_CLOSE = 1.04  # how near the search for the smallest budget comes, as a ratio
_PARTS = (1, 1 / 2, 1 / 4, 0)  # of their share, that loops are tried with
ROOM = "ftcheck_room"  # in `node.meta`: the bytes that are free just before it


class Fitted(NamedTuple):
    """A graph that keeps to `limit`, if its loops keep to `part` of their share."""

    graph: fx.Graph
    limit: int
    part: float


def fit(graph: fx.Graph, budget: GraphBudget, values_for: Callable[[Share], Values]) -> Fitted:
    """Loops give up memory only where the rest of the graph cannot, since they repeat far more for it."""
    limit, tried = budget.limit, None
    for part in _PARTS:
        values = values_for(Share(part))
        if values.problem != tried and (runs := evict.schedule(tried := values.problem, limit)) is not None:
            break
    else:
        limit, runs = _least(values.problem, budget)
        if limit > budget.limit and budget.is_firm:
            raise _too_small(limit, budget, values_for)
    return Fitted(_Writer(values, graph, runs).write(limit), limit, part)


def _spell(limit: float, budget: GraphBudget) -> str:
    """The user's budget that gives a graph this limit."""
    return format_size(math.ceil(limit * budget.whole / max(budget.limit, 1)), round_up=True)


def _spelled(limit: float, budget: GraphBudget) -> int:
    """A message may ask only for a limit that has been tried, and it rounds."""
    if not budget.is_firm:
        return math.ceil(limit)
    return parse_size(_spell(limit, budget)) * max(budget.limit, 1) // max(budget.whole, 1)


def _least(problem: evict.Problem, budget: GraphBudget) -> tuple[int, list[evict.Run]]:
    """The smallest limit that has a schedule, or any below the budget that happens to have one."""
    runs, limit = evict.unplanned(problem)
    low, high = float(max(evict.floor(problem), 1)), float(limit)
    while high > _CLOSE * low and limit > budget.limit:
        middle = math.sqrt(low * high)
        if (found := evict.schedule(problem, _spelled(middle, budget))) is None:
            low = middle
        else:
            high, limit, runs = middle, _spelled(middle, budget), found
    return limit, runs


def _too_small(limit: int, budget: GraphBudget, values_for: Callable[[Share], Values]) -> RematError:
    """The step of a row takes its share of the larger budget too."""
    grown = lambda: values_for(Share(0, _spelled(limit, budget) / max(budget.limit, 1))).problem
    while evict.schedule(problem := grown(), _spelled(limit, budget)) is None:
        limit = max(math.ceil(_CLOSE * limit), evict.floor(problem))
    return RematError(
        f"jit: fn cannot run in {format_size(budget.whole)}. The smallest budget that it can meet is "
        f"{_spell(limit, budget)}. Pass that, or use a smaller batch, or vmap's chunk_size."
    )


def _duplicate(tensor: Tensor) -> Tensor:
    return layout_of(tensor, kind_of(tensor)).view(copy_storage(tensor))


def _first_draw(op: ops.Op, device: torch.device) -> Callable[..., Any]:
    return lambda *args, **kwargs: rng.run(op, args, kwargs, device)


def _draw_again(draw: rng.Draw | None, /, *args: Any, **kwargs: Any) -> Any:
    if draw is None:
        raise RematError(
            "jit: the budget needs random numbers drawn again, which cannot be done here. Raise it."
        )
    return draw.repeat(*args, **kwargs)


class _Writer:
    """Turns a schedule into a graph. That frees each value after its last use, so no later than planned."""

    def __init__(self, values: Values, graph: fx.Graph, runs: Sequence[evict.Run]) -> None:
        self._values, self._old, self._runs, self._graph = values, graph, runs, fx.Graph()
        self._held: dict[int, fx.Node] = {}
        self._counts, self._draws = Counter(run.op for run in runs), dict[int, fx.Node]()
        self._done: set[int] = set()  # ops

    def write(self, limit: int) -> fx.Graph:
        values, graph = self._values, self._graph
        self._held = {value: graph.node_copy(node) for node, value in values.inputs.items()}
        for run in self._runs:
            self._run(run).meta[ROOM] = limit - run.held
        bases = {base: self._held[value] for base, value in values.versions[-1].items()}
        graph.node_copy(self._old.output_node(), lambda source: self._operand(source, bases))
        return graph

    def _operand(self, node: fx.Node, bases: dict[fx.Node, fx.Node]) -> fx.Node:
        chain = []
        while (node := self._through_writes(node)) not in bases:
            chain.append(node)
            node = node.all_input_nodes[0]
        for view in reversed(chain):
            bases[view] = self._graph.node_copy(view, lambda _, base=bases[node]: base)  # type: ignore[misc]
            if isinstance(view.target, ops.Op):
                bases[view].target = ops.out_of_place(view.target)
            node = view
        return bases[node]

    def _through_writes(self, node: fx.Node) -> fx.Node:
        while node in self._values.same:
            node = self._values.same[node]
        return node

    def _copy(self, node: fx.Node) -> fx.Node:
        copy = self._graph.call_function(_duplicate, (node,))
        copy.meta["val"] = node.meta["val"]
        return copy

    def _run(self, run: evict.Run) -> fx.Node:
        values, held = self._values, self._held
        node, op, is_repeat = values.calls[run.op], values.problem.ops[run.op], run.op in self._done
        self._done.add(run.op)
        bases = {base: held[value] for base, value in values.versions[run.op].items()}
        for old, new in op.overwrites:
            if old in run.copies and is_repeat:
                bases[values.homes[old]] = self._copy(held[old])
            elif old in run.copies:  # the first write must reach the memory itself
                held[old] = self._copy(held[old])
            if not (is_repeat and new in values.problem.outside):
                held[new] = bases[values.homes[old]]
        call = first = self._graph.node_copy(node, lambda source: self._operand(source, bases))
        if nodes.draws(node) and self._counts[run.op] > 1:
            call = self._replayable(call, run.op)
        for value in op.makes:
            home = values.homes[value]
            if not (is_repeat and value in values.problem.results):
                held[value] = call if home is node else self._graph.node_copy(home, lambda _: call)
        return first

    def _replayable(self, call: fx.Node, at: int) -> fx.Node:
        if at in self._draws:
            call.target, call.args = _draw_again, (self._draws[at], *call.args)
            return call
        op: Any = call.target
        call.target = _first_draw(op, nodes.tensors_of(call)[0].device)
        result, self._draws[at] = (self._graph.call_function(operator.getitem, (call, i)) for i in (0, 1))
        result.meta["val"] = call.meta.pop("val")
        return result
