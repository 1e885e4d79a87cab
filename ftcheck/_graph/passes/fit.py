"""Fit a graph to a budget: the same ops in the same order, with some run again in place of being held."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ftcheck._graph.options import GraphBudget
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
ROOM = "ftcheck_room"  # in `node.meta`: the bytes that are free just before it


def fit(values: Values, graph: fx.Graph, budget: GraphBudget, grown: Callable[[float], Values]) -> fx.Graph:
    """`grown` gives the values under a budget that is so many times as large."""
    problem = values.problem
    runs = evict.schedule(problem, budget.limit) or _schedule_of_the_least(problem, budget, grown)
    return _Writer(values, graph, runs).write(budget.limit)


def _schedule_of_the_least(
    problem: evict.Problem, budget: GraphBudget, grown: Callable[[float], Values]
) -> list[evict.Run]:
    """Raises, unless a smaller budget happens to work. It tries only sizes that the message can spell."""
    spell = lambda limit: format_size(math.ceil(limit * budget.whole / max(budget.limit, 1)), round_up=True)
    spelled = lambda limit: parse_size(spell(limit)) * budget.limit // budget.whole
    low, high = max(evict.floor(problem), 1), evict.unplanned(problem)[1]
    while high > _CLOSE * low:
        limit = spelled(middle := math.sqrt(low * high))
        if (runs := evict.schedule(problem, limit)) is not None and limit <= budget.limit:
            return runs
        low, high = (middle, high) if runs is None else (low, middle)  # type: ignore[assignment]
    # A loop takes its share of the larger budget too.
    while (larger := grown(spelled(high) / max(budget.limit, 1)).problem) != problem:
        if evict.schedule(larger, spelled(high)) is not None:
            break
        high = max(math.ceil(_CLOSE * high), evict.floor(larger))
    raise RematError(
        f"jit: fn cannot run in {format_size(budget.whole)}. The smallest budget that it can meet is "
        f"{spell(high)}. Pass that, or use a smaller batch, or vmap's chunk_size."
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
