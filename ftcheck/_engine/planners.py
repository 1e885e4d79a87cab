"""Run the planners of `ftcheck._planning` on a region that is about to close.

A planner needs the whole tape, so the forward pass can only hold a guess. What the plan wants and the
guess lacks is recomputed at the region's exit. A wrong guess therefore costs time, and nothing else.
"""

import weakref
from bisect import bisect_right
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ftcheck._engine.cotangents import cotangent_profile
from ftcheck._engine.layout import copy_storage
from ftcheck._engine.regions import Region
from ftcheck._engine.replay import Plan
from ftcheck._engine.storages import Slot, Storages, guard_lowered
from ftcheck._engine.tape import Arguments, Node, Ref, Value, describe_call, results_of
from ftcheck._planning import budget
from ftcheck._planning.cut import minimum_cut
from ftcheck._planning.graph import FLOPS_PER_BYTE, Graph, Item, Step
from ftcheck._planning.policies import MinCut
from ftcheck._planning.sizes import format_size
from ftcheck._recent import Recent
from ftcheck._torch import ops
from ftcheck._torch.autograd import next_sequence_number
from ftcheck._torch.dispatch import Bare, no_modes, no_torch_function
from ftcheck.errors import RematError


class _Survey:
    """A region's tape as a `Graph`, and the way back from its numbers."""

    def __init__(self, region: Region, nodes: Sequence[Node]) -> None:
        self._region, self._sources = region, {*region.lineage()} - {region}
        self.orders = [node.order for node in nodes]
        self._steps = {node: at for at, node in enumerate(nodes)}
        self._born: dict[Value, int] = {}
        reads = [
            [each.value for each in node.operands if type(each) is Ref and self._admit(each.value, at)]
            for at, node in enumerate(nodes)
        ]
        demands: dict[Value, int] = {}
        for claim in (claim for ledger in region.ledgers.values() for claim in ledger.live_claims()):
            at = max(bisect_right(self.orders, claim.order) - 1, 0)
            if nodes and (value := claim.value) is not None and self._admit(value, at):
                demands[value] = max(at, demands.get(value, 0))
        self.values = sorted(self._born, key=lambda value: (self._born[value], value.node in self._steps))
        number = {value: i for i, value in enumerate(self.values)}
        self.reads = tuple([tuple([number[value] for value in each]) for each in reads])
        self.items = tuple([Item(self._born[value], value.nbytes, demands.get(value)) for value in self.values])

    def _admit(self, value: Value, at: int) -> bool:
        """Whether `value` is this region's to keep or recompute."""
        if value.node in self._steps:
            self._born[value] = self._steps[value.node]
            return True
        if value.node is None or not self._sources or not self._region.ran(value.node):
            return False
        if value.kept is not None or not self._sources.isdisjoint(value.savers):
            return False
        self._born[value] = min(at, self._born.get(value, at))  # a transpose gets it from its source's tape
        return True

    def is_own(self, index: int) -> bool:
        return self.values[index].node in self._steps

    def graph(self, costs: Sequence[int]) -> Graph:
        return Graph(tuple(map(Step, costs, self.reads)), self.items)


def _nodes_behind(region: Region) -> list[Node]:
    stack = [claim.value for ledger in region.ledgers.values() for claim in ledger.live_claims()]
    nodes: set[Node] = set()
    while stack:
        node = value.node if (value := stack.pop()) else None
        if node is not None and node.order >= region.start and node not in nodes:
            nodes.add(node)
            stack += [operand.value for operand in node.operands if type(operand) is Ref]
    return sorted(nodes, key=lambda node: node.order)


def choose_by_cut(region: Region, policy: MinCut) -> list[Value]:
    nodes = _nodes_behind(region)
    survey = _Survey(region, nodes)
    once, never, free = set(), set(), set()
    for i, value in enumerate(survey.values):
        assert value.node is not None
        tag = policy.tag(describe_call(value.node, value.names, region.batch_size))
        if not survey.is_own(i) or tag:
            free.add(i)
        elif tag is False:
            never.add(i)
        elif ops.is_matmul(value.node.op):
            once.add(i)
    cut = minimum_cut(survey.graph([0] * len(nodes)), frozenset(once), frozenset(never), frozenset(free))
    return [survey.values[i] for i in cut if survey.is_own(i)]


class _Guess(NamedTuple):
    """What the last call that began the same way kept, as (step, result) pairs."""

    signatures: tuple[Hashable, ...]
    keep: frozenset[tuple[int, int]]


_schedules = Recent[Hashable, budget.Schedule](32)
_guesses = Recent[Hashable, _Guess](32)
_result_bytes = Recent[Hashable, int](4096)


def _bytes_to_come(op: ops.Op, arguments: Arguments, tensors: Sequence[Tensor]) -> int:
    """What `op` is about to allocate, by a dry run on the meta device."""
    key = op, repr(arguments), *((tensor.shape, tensor.dtype) for tensor in tensors)
    if (size := _result_bytes.get(key)) is None:
        with no_modes():
            args, kwargs = arguments.fill(torch.empty_like(tensor, device="meta") for tensor in tensors)
            try:
                result = op(*args, **{**kwargs, **({"device": "meta"} if "device" in kwargs else {})})
            except Exception:  # no meta kernel, or a shape that depends on data
                result = list(tensors)
        _result_bytes[key] = size = sum(each.nbytes for each in results_of(result) if each is not None)
    return size


class BudgetWatch:
    """Follows a region under `memory_budget`, and holds a guess that never breaks the limit.

    It follows the last plan for as long as the ops match. With no plan, it holds what autograd would
    until that stops fitting, and then lets go of everything.
    """

    def __init__(self, region: Region, limit: int, storages: Storages) -> None:
        self._region, self._limit, self._storages = weakref.ref(region), limit, storages
        self._start_bytes = storages.live_bytes
        self._steps: dict[Node, int] = {}
        self._signatures: list[Hashable] = []
        self._numbers: list[int] = []  # where each step falls among the autograd nodes
        self._guess: _Guess | None = None
        self._overflowed = False
        self._last_bytes: dict[ops.Op, int] = {}
        self._opaque: list[tuple[weakref.ref[UntypedStorage], int]] = []
        self._inner: list[tuple[int, int, int]] = []

    def before_op(self, op: ops.Op, arguments: Arguments, tensors: Sequence[Tensor]) -> None:
        region = self._region()
        if self._guess is not None or region is None or not region.held:
            return
        random = torch.Tag.nondeterministic_seeded in op.tags
        coming = sum(each.nbytes for each in tensors) if random else _bytes_to_come(op, arguments, tensors)
        coming = max(coming, self._last_bytes.get(op, 0))  # a dry run shows no workspace
        if self._storages.live_bytes - self._start_bytes + 2 * coming > self._limit:
            self._overflowed = True
            for value in region.held:
                value.kept, value.savers = None, ()
            region.held.clear()

    def after_op(self, node: Node) -> None:
        at, signature = len(self._steps), (node.op, *node.results)
        if at == 0:
            self._key = self._limit, node.site, signature
            self._guess = _guesses.get(self._key)
        if self._guess is not None and self._guess.signatures[at : at + 1] != (signature,):
            self._guess = None
        self._steps[node], self._last_bytes[node.op] = at, sum([layout.nbytes for layout in node.results])
        self._signatures.append(signature)
        self._numbers.append(next_sequence_number())

    def after_opaque_op(self, storage: UntypedStorage) -> None:
        self._opaque.append((weakref.ref(storage), len(self._steps)))

    def after_inner_region(self, inner: Region) -> None:
        values = {claim.value for ledger in inner.ledgers.values() for claim in ledger.live_claims()}
        self._inner.append((inner.first_node, len(self._steps), sum(value.nbytes for value in values if value)))

    def wants(self, value: Value, is_saved: bool) -> bool:
        if value.node not in self._steps:
            return False
        if self._guess is not None:
            return (self._steps[value.node], value.index) in self._guess.keep
        return is_saved and not self._overflowed

    def choose(self, region: Region, outputs: Sequence[Tensor]) -> list[Value]:
        nodes = list(self._steps)
        survey = _Survey(region, nodes)
        if not any(item.demanded_at is not None for item in survey.items):
            return []
        higher_order = region.source is not None or len(region.ledgers) > 1
        signatures = tuple(self._signatures)
        key = self._limit, higher_order, signatures, survey.reads, survey.items
        if (schedule := _schedules.get(key)) is None:
            schedule = self._fit(survey.graph([_cost(node) for node in nodes]), region, outputs, higher_order)
            _schedules[key] = schedule
        if schedule.peak > self._limit and not higher_order:
            least = format_size(schedule.peak, round_up=True)
            raise RematError(
                f"memory_budget: {region.name} cannot run its forward and backward passes in "
                f"{format_size(self._limit)}. The smallest budget that it can meet is {least}. Pass that, or "
                "use a smaller batch, vmap's chunk_size or scan."
            )
        region.boundaries = [survey.orders[start] for start in schedule.starts[1:]]
        chosen = [i for i in schedule.keep if survey.is_own(i)]
        keep = frozenset((survey.items[i].step, survey.values[i].index) for i in chosen)
        _guesses[self._key] = _Guess(signatures, keep)
        return [survey.values[i] for i in chosen]

    def _fit(
        self, graph: Graph, region: Region, outputs: Sequence[Tensor], higher_order: bool
    ) -> budget.Schedule:
        last = len(graph.steps) - 1
        with no_torch_function():
            profile = cotangent_profile(outputs, region.first_node)
            returned = sum(tensor.numel() * tensor.element_size() for tensor in outputs) * (
                region.batch_size or 1
            )
        backward = [0] * len(graph.steps)
        for number, size in profile:
            at = min(bisect_right(self._numbers, number), last)
            backward[at] = max(backward[at], size)
        for at in range(1, len(backward)):
            backward[at] = backward[at] or backward[at - 1]
        for first_node, stop, size in self._inner:
            for at in range(bisect_right(self._numbers, first_node), stop):
                backward[at] += size
        fixed = [0] * len(backward)  # results that cannot be replayed stay until backward has passed them
        for weak, at in self._opaque:
            fixed[min(at, last)] += storage.nbytes() if (storage := weak()) is not None else 0
        for at in range(len(backward)):
            returned += fixed[at]
            backward[at] += returned
        limit = self._limit
        if higher_order:  # leave room for a cotangent of each activation, and share the rest with the transpose
            limit = (limit - sum(item.nbytes for item in graph.items if item.demanded_at is not None)) // 2
        return budget.fit(graph, backward, limit)


def _cost(node: Node) -> int:
    call = describe_call(node, frozenset(), None)
    read = sum(operand.layout.nbytes for operand in node.operands if type(operand) is Ref)
    return (call.flops if ops.is_matmul(node.op) else 0) + FLOPS_PER_BYTE * (call.bytes + read)


def recompute_missing(region: Region, chosen: Sequence[Value], storages: Storages) -> dict[Value, Tensor]:
    """Let go of what was held and not chosen. Returns tensors for what was chosen and not held."""
    values: dict[Value, Tensor] = {}
    guards: dict[Value, Slot] = {}

    def is_source(value: Value) -> bool:
        if (found := storages.borrow(value)) is not None:
            values[value], guards[value] = found
        return found is not None or value.kept is not None

    plan, loaded = Plan(is_source), weakref.WeakKeyDictionary[Any, Tensor]()
    with Bare():
        missing = [value for value in chosen if value.kept is None]
        for value in missing:
            plan.add(value)
    for kept in (*plan.constants, *(value.kept for value in plan.sources)):
        if kept is not None:
            kept.bring_back(loaded)
    with Bare():
        plan.load_kept(values, loaded)
        for value in set(region.held).difference(chosen):
            value.kept, value.savers = None, tuple(each for each in value.savers if each is not region)
        with guard_lowered(guards.values()):
            plan.run(values, set(missing), loaded)
        if region.observer is not None:
            region.observer.replayed(region, list(plan.nodes))
        # A live storage is copied, since only the user's tensors have its version counter.
        return {value: copy_storage(values[value]) if value in guards else values[value] for value in missing}
