"""Sweeps that leave enough in their files to go on after the process has been killed.

Files are believed only if all that decides their contents is the same:

1. The bytes of the loop's inputs, the first batch of each stream and the generators name the folder.
2. The step is known by its graphs. Another release may write those otherwise, so for files from one, it is
   known by the numbers in them and by what it computes from the first carry.
3. Each batch is known by its checksum. Those that `grad` is about to fetch again are compared at its end.
4. A backward pass is known by the bytes of its cotangents, and by its graphs.
5. Ranks that share the step's collectives are one run. Each has a folder, and they go on from what all have.
"""

import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ftcheck._control.rolled.plan import StepGraph
from ftcheck._control.rolled.sweeps import ByPlace, Sweeps, Totals
from ftcheck._control.stores.memory import Checkpoint, Store
from ftcheck._control.stores.run import SAVES, RunStore, StepDigest
from ftcheck._control.stream import FETCH, Stream, stream_behind
from ftcheck._graph.graph import Graph
from ftcheck._graph.passes import nodes
from ftcheck._tape.memory.layout import buffer_of, bytes_of
from ftcheck._util.ranks import agreed
from ftcheck.errors import RematError

T = TypeVar("T")

_PIECE = 2**15  # bytes that are hashed at a time


def _digest(*contents: object) -> str:
    return hashlib.sha256(json.dumps(contents).encode()).hexdigest()


def _digest_of(tensor: Tensor) -> str:
    found = hashlib.sha256(json.dumps([str(tensor.dtype), tensor.shape]).encode())
    for piece in bytes_of(tensor).split(_PIECE if tensor.is_cpu else _PIECE << 10):
        copy = piece.to("cpu", copy=True)  # a pointer into the original would spring its tripwire
        found.update(buffer_of(copy))
    return found.hexdigest()


@functools.cache
def _release() -> str:
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    return _digest(torch.__version__, *(hashlib.sha256(path.read_bytes()).hexdigest() for path in sources))


def _constants(graph: Graph) -> Iterator[Any]:
    """Its constant tensors, and the numbers that its pointwise ops take, such as a rate or a milestone."""
    for node in graph.nodes:
        if node.op == "get_attr":
            yield getattr(graph.module, str(node.target))
        elif (op := nodes.op_of(node)) and (torch.Tag.pointwise in op.tags or not node.all_input_nodes):
            yield from (arg for arg in node.args if type(arg) in (int, float))
    for callee in graph.callees:
        yield from _constants(callee.graph)


def _step_digest(steps: Iterable[StepGraph], inputs: Sequence[str], results: Sequence[str] = ()) -> StepDigest:
    graphs = [step.executable.graph for step in dict.fromkeys(steps) if step.executable]
    constants = {
        _digest_of(constant) if isinstance(constant, Tensor) else repr(float(constant))
        for graph in graphs
        for constant in _constants(graph)
    }
    probe = _digest(sorted(constants - {"0.0", "1.0"}), sorted(results))
    return StepDigest(_release(), _digest(inputs, *(graph.digest for graph in graphs)), probe)


class ResumableSweeps(Sweeps):
    """Each rule above is marked where it applies."""

    _store: RunStore
    _backward: tuple[str, StepDigest]  # by rule 4

    @functools.cached_property
    def _streams(self) -> dict[int, tuple[Stream, list[int]]]:
        """By the place of its handle, in the order of the xs: each stream, and its index at each step."""
        inputs, found = nodes.inputs_of(self._step.graph.module.graph), []
        for node in (node for node in self._step.graph.nodes if node.target is FETCH):
            if all(source in inputs for source in node.all_input_nodes):
                handle, index = (self._step.operand_of(inputs.index(source)) for source in node.all_input_nodes)
                if handle in self._shared and index in self._xs:
                    found.append((handle, self._xs[index].tolist()[:: -1 if self._span.reverse else 1]))
        return {handle: (stream_behind(self._shared[handle]), indices) for handle, indices in found}  # type: ignore[misc]

    def _batch_digest(self, t: int) -> str:
        return _digest(*(f"{stream.checksum(at[t]):x}" for stream, at in self._streams.values()))[:16]

    def _digests(self, places: Iterable[int]) -> list[str]:
        """A stream that an inner scan goes over counts with all its batches."""
        digests = []
        for tensor in (self._given[place] for place in places if place not in self._streams):
            if (stream := stream_behind(tensor)) is None:
                digests.append(_digest_of(tensor))
            elif stream.length is not None:
                digests.append(_digest(*(f"{stream.checksum(i):x}" for i in range(stream.length))))
            else:
                raise RematError("scan: resume=True needs the length of a stream that an inner scan goes over")
        return digests

    def new_store(self) -> Store:
        span, step = self._span, self._step
        assert span.offload is not None and span.offload.folder is not None
        if any(isinstance(constant, Tensor) and stream_behind(constant) for constant in _constants(step.graph)):
            raise RematError(
                "scan: resume=True cannot know a stream again that is made in the step. Make it outside jit."
            )
        for stream in filter(None, map(stream_behind, self._shared.values())):
            stream.doubt()
        operands = self._digests(filter(self._places.is_operand, self._given))
        random = _digest_of(step.new_draws().now().packed()) if step.graph.draws else None
        inputs = _digest(span.length, span.reverse, sorted(operands), self._batch_digest(0), random)  # rule 1
        digest = _step_digest(self._plan.forward, operands, self._probe())  # rule 2
        if step.graph.groups:
            inputs, digest = (
                _digest(self._of_all(inputs), dist.get_rank()),
                StepDigest(*map(self._of_all, digest)),
            )
        parent, first = span.offload.folder.expanduser().absolute(), self._checkpoint(0, self._init)
        return RunStore(parent, inputs[:24], digest, self._naming(), first)

    def _agreed(self, value: T, combine: Callable[[list[T]], T]) -> T:
        """Rule 5."""
        return agreed(self._step.graph.groups, "is resuming a scan", value, combine)

    def _of_all(self, digest: str) -> str:
        return self._agreed(digest, _digest)

    def _keep_common_steps(self) -> None:
        in_all = lambda found: sorted(set.intersection(*map(set, found)))
        self._store.steps = self._agreed(self._store.steps, in_all)

    def _probe(self) -> list[str]:
        """What the first, a middle and the last step compute in a row."""
        carry, results, length = self._init, list[str](), self._span.length
        with self._step.new_draws().now().rewound():
            for graph, t in zip(self._plan.forward, (0, length // 2, length - 1), strict=False):
                outputs = (caller := self._callers[graph])(carry, t)
                results += map(_digest_of, outputs)
                carry = {place: outputs[i].contiguous() for i, place in caller.handed_on}
        return results

    def _open(self, store: Store | None) -> RunStore:
        assert isinstance(store, RunStore)
        store.list_batches(self._span.length if self._streams else 0, self._batch_digest)
        self._store = store
        return store

    def _check_batches(self, steps: Iterable[int]) -> None:
        """Rule 3."""
        if (t := self._store.other_batch(steps, self._batch_digest)) is not None:
            raise RematError(
                f"scan: the files in {self._store.files.folder} are those of a run with another batch at step "
                f"{self._span.index_of(t)} of its stream. Delete that folder, or choose another as offload."
            )

    def _part_of(self, ys: ByPlace, start: int, end: int) -> ByPlace:
        length = self._span.length
        steps = slice(length - end, length - start) if self._span.reverse else slice(start, end)
        return {place: stacked[steps] for place, stacked in ys.items()}

    def _start_forward(self, store: Store | None, ys: ByPlace) -> tuple[int, ByPlace]:
        (store := self._open(store)).load_ys(functools.partial(self._part_of, ys))
        self._keep_common_steps()
        while len(set(tops := self._agreed([(top := store.top()).t], lambda found: [*chain(*found)]))) > 1:
            store.drop_from(min(tops) + 1)  # some rank's file is damaged
        first, carry = top.t, self._carry_at(top)
        store.go_on_from(first)
        assert self._span.offload is not None
        is_checked_later = first == self._span.length and self._span.offload.is_under_grad
        self._check_batches(range((is_checked_later and store.steps_left()) or 0, first))
        return first, carry

    def _lay_down(self, store: Store, t: int, carry: ByPlace, ys: ByPlace) -> None:
        if unsaved := self._store.unsaved(t):
            self._check_batches(unsaved)
            self._store.save_forward(self._checkpoint(t, carry), functools.partial(self._part_of, ys))

    def _end_forward(self, store: Store | None, carry: ByPlace, ys: ByPlace) -> None:
        self._lay_down(self._store, self._span.length, carry, ys)
        self._store.set_aside(self._span.length)

    def _start_backward(
        self, store: Store, graphs: Sequence[StepGraph], flowing: ByPlace, totals: Totals
    ) -> tuple[int, ByPlace, Checkpoint | None]:
        store, left, end = self._open(store), self._span.length, None
        inputs = _digest(self._digests(self._given), sorted(self._places.results))
        self._backward = self._of_all(inputs), StepDigest(*map(self._of_all, _step_digest(graphs, ())))
        record = store.load_backward(*self._backward)
        the_same = lambda found: found[0] if len(set(found)) == 1 else None
        if self._agreed(record and record.facts["left"], the_same) is not None and record is not None:
            left, flowing = record.facts["left"], store.naming.placed(record, "cotangent ")
            end = Checkpoint(self._span.length, {}, store.naming.state_in(record))
            for place, total in store.naming.placed(record, "total ").items():
                totals.resume(place, total, self._places.meta_of(place, ()).dtype)
        store.set_aside(self._span.length)
        store.drop_from(left)
        self._keep_common_steps()
        return left, flowing, end

    def _after_backward(self, store: Store, t: int, flowing: ByPlace, totals: Totals, end: Checkpoint) -> None:
        super()._after_backward(store, t, flowing, totals, end)
        if not t:
            self._check_batches(range(self._span.length))
        elif t % max(self._span.length // SAVES, 1) == 0:
            named = self._store.naming.named
            tensors = named(flowing, "cotangent ") | named(totals.found, "total ")
            self._store.save_backward(*self._backward, t, tensors, end.random)
