"""`memory_budget` on a region: a guess while it runs, and a plan as it closes."""

import warnings
import weakref
from bisect import bisect_right
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ftcheck._plan import budget
from ftcheck._plan.graph import Dataflow, cost_of
from ftcheck._tape.planning.backward_memory import backward_profile
from ftcheck._tape.planning.numbered import NumberedTape
from ftcheck._tape.regions import Region
from ftcheck._tape.storages import Storages
from ftcheck._tape.tape import Node, OpArguments, Ref, Value, describe_call, results_of
from ftcheck._torch import ops
from ftcheck._torch.autograd import next_sequence_number
from ftcheck._torch.dispatch import Bare, no_modes, no_torch_function
from ftcheck._torch.ops import aten
from ftcheck._torch.tensors import kind_of
from ftcheck._util.caches import LRUCache
from ftcheck._util.sizes import format_size
from ftcheck._util.workspace import workspace
from ftcheck.errors import RematError


class _Guess(NamedTuple):
    """What the last call that began the same way kept, as (step, result) pairs."""

    signatures: tuple[Hashable, ...]
    keep: frozenset[tuple[int, int]]


_schedules = LRUCache[Hashable, budget.Schedule](32)
_guesses = LRUCache[Hashable, _Guess](32)
_result_bytes = LRUCache[Hashable, int](4096)


def _bytes_to_come(op: ops.Op, arguments: OpArguments, tensors: Sequence[Tensor]) -> int:
    """What `op` is about to allocate, by a dry run on the meta device."""
    key = op, repr(arguments), *((tensor.shape, tensor.dtype) for tensor in tensors)
    if (size := _result_bytes.get(key)) is None:
        with no_modes():
            args, kwargs = arguments.fill(torch.empty_like(tensor, device="meta") for tensor in tensors)
            try:
                result = op(*args, **{**kwargs, **({"device": "meta"} if "device" in kwargs else {})})
            except Exception:  # no meta kernel, or a shape that depends on data
                result = list(tensors)
        _result_bytes[key] = size = sum(output.nbytes for output in results_of(result) if output is not None)
    return size


def warn_beyond_first_order(region: Region, limit: int) -> None:
    region.planned_order = None
    warnings.warn(
        f"memory_budget cannot promise {format_size(limit)} for {region.name} beyond first order, where it "
        "has no say over the cotangents. Use ftcheck.jit(step, budget=...) instead.",
        stacklevel=1,
    )


class BudgetPlanner:
    """Follows a region under `memory_budget`, and holds a guess that never breaks the limit.

    It follows the last plan for as long as the ops match. With no plan, it holds what autograd would
    until that stops fitting, and then lets go of everything.
    """

    def __init__(self, region: Region, limit: int, storages: Storages) -> None:
        self._region, self._limit, self._storages = weakref.ref(region), limit, storages
        self._start_bytes = storages.live_bytes
        self._allocated: dict[torch.device, int] = {}  # before the first op there
        self._steps: dict[Node, int] = {}
        self._signatures: list[Hashable] = []
        self._numbers: list[int] = []  # where each step falls among the autograd nodes
        self._guess: _Guess | None = None
        self._overflowed = False
        self._last_bytes: dict[ops.Op, int] = {}
        self._unrecorded: list[tuple[weakref.ref[UntypedStorage], int]] = []
        self._inner: list[tuple[int, int, int]] = []

    def _live_bytes(self) -> int:
        """A device's allocator also knows of its own rounding, and of what ops off the tape have made."""
        asked = sum(torch.cuda.memory_allocated(device) - before for device, before in self._allocated.items())
        return max(self._storages.live_bytes - self._start_bytes, asked)

    def before_op(self, op: ops.Op, arguments: OpArguments, tensors: Sequence[Tensor]) -> None:
        region = self._region()
        if tensors and kind_of(tensors[0]).cuda and tensors[0].device not in self._allocated:
            self._allocated[tensors[0].device] = torch.cuda.memory_allocated(tensors[0].device)
        if self._guess is not None or region is None or not region.chosen:
            return
        random = torch.Tag.nondeterministic_seeded in op.tags
        coming = sum(tensor.nbytes for tensor in tensors) if random else _bytes_to_come(op, arguments, tensors)
        coming = max(coming, self._last_bytes.get(op, 0))  # a dry run shows no workspace
        if self._live_bytes() + 2 * coming > self._limit:
            self._overflowed = True
            for value in region.chosen:
                value.drop(region)
            region.chosen.clear()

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

    def after_unrecorded_op(self, storage: UntypedStorage) -> None:
        self._unrecorded.append((weakref.ref(storage), len(self._steps)))

    def after_inner_region(self, inner: Region) -> None:
        values = {claim.value for claim in inner.live_claims()}
        self._inner.append((inner.first_node, len(self._steps), sum(value.nbytes for value in values if value)))

    def wants(self, value: Value, is_saved: bool) -> bool:
        if value.node not in self._steps:
            return False
        if self._guess is not None:
            return (self._steps[value.node], value.index) in self._guess.keep
        return is_saved and not self._overflowed

    def choose(self, region: Region, outputs: Sequence[Tensor]) -> list[Value]:
        if not (nodes := list(self._steps)):
            return []
        tape = NumberedTape(region, nodes)
        higher_order = region.forward is not None or len(region.claim_lists) > 1
        signatures = tuple(self._signatures)
        graph = tape.graph([_cost(node) for node in nodes], [_workspace(node) for node in nodes])
        backward, limit = self._backward_memory(graph, region, outputs), self._limit
        if higher_order:  # leave room for a cotangent of each activation, and share the rest with its backward
            limit = (limit - sum(item.nbytes for item in graph.items if item.demanded_at is not None)) // 2
        schedule = _schedules.get_or_make((graph, backward, limit), lambda: budget.fit(graph, backward, limit))
        if schedule.peak > self._limit and not higher_order:
            least = format_size(schedule.peak, round_up=True)
            raise RematError(
                f"memory_budget: {region.name} cannot run its forward and backward passes in "
                f"{format_size(self._limit)}. The smallest budget that it can meet is {least}. Pass that, or "
                "use a smaller batch, vmap's chunk_size or scan."
            )
        if schedule.peak > limit and region.forward is None:
            warn_beyond_first_order(region, self._limit)
        else:
            region.planned_order = 2 if higher_order else 1
        region.boundaries = [tape.orders[start] for start in schedule.starts[1:]]
        chosen = [i for i in schedule.keep if tape.is_own(i)]
        keep = frozenset((tape.items[i].step, tape.values[i].index) for i in chosen)
        _guesses[self._key] = _Guess(signatures, keep)
        return [tape.values[i] for i in chosen]

    def _backward_memory(self, graph: Dataflow, region: Region, outputs: Sequence[Tensor]) -> tuple[int, ...]:
        """At each step, apart from the saved tensors."""
        last = len(graph.steps) - 1
        with no_torch_function():
            profile = backward_profile(outputs, region.first_node)
            returned = sum(output.numel() * output.element_size() for output in outputs) * (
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
        for weak, at in self._unrecorded:
            fixed[min(at, last)] += storage.nbytes() if (storage := weak()) is not None else 0
        for at in range(len(backward)):
            returned += fixed[at]
            backward[at] += returned
        return tuple(backward)


def _cost(node: Node) -> int:
    call = describe_call(node, frozenset(), None)
    read = sum(operand.layout.nbytes for operand in node.operands if type(operand) is Ref)
    return cost_of(call.flops if ops.is_matmul(node.op) else 0, call.bytes + read)


def _workspace(node: Node) -> int:
    """Only a large one is worth the time that an estimate takes."""
    is_large = ops.copies_made(node.op) > 2 or ops.is_trilinear(node.op)
    if not is_large and node.op not in (aten.convolution.default, aten.convolution_backward.default):
        return 0
    described: Any = (operand.layout or operand.tensor for operand in node.operands)  # type: ignore[union-attr]
    with Bare():
        args, kwargs = node.arguments.fill(
            torch.empty(x.shape, dtype=x.dtype, device="meta") for x in described
        )
        return workspace(node.op, args, kwargs, node.results, node.settings.stream is None)
