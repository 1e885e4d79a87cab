"""The captured step of a rolled loop, and where its inputs and results go.

A step's *values* are its carry, its x, and the tensors that all steps share. A loop's inputs are in the same
order. Its *outputs* are the next carry and the y, each of which is a value or a result of the step's program.
A closed-over tensor that the step writes, such as BatchNorm's mean, travels at the end of the carry.
"""

import copy
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import compress
from typing import TypeVar

import networkx
import torch
from torch import Tensor

from ftcheck._jit.binding import Binding, Call, Traced
from ftcheck._jit.failures import RunAsIs
from ftcheck._jit.graph import Graph
from ftcheck._jit.passes import nodes
from ftcheck._jit.passes.partition import partition
from ftcheck._jit.signature import Meta, meta_of
from ftcheck._jit.staged import Staged
from ftcheck._jit.steps import Step, Transposed
from ftcheck._program.call import call
from ftcheck._program.program import Mask
from ftcheck._torch import functorch, ops
from ftcheck._torch.dispatch import is_tracing

T = TypeVar("T")


class _StepCall(Call):
    """A checkpoint is a carry and nothing more, so the backward pass of a step starts from its inputs."""

    keeps_residuals = False
    is_guarded = False  # by an outer capture, whose graph runs only while the state is as it was

    def has_moved_on(self) -> bool:
        return not self.is_guarded and super().has_moved_on()


class Body:
    """`tensors` are the captured call's: `carried` for the carry, `scanned` for x, and the hidden ones."""

    def __init__(self, binding: Binding, tensors: Sequence[Tensor], carried: int, scanned: int) -> None:
        self.captured = captured = binding.captured
        self._call, given = _StepCall(binding, tensors), carried + scanned
        self._call.is_guarded = is_tracing()
        self.written = [captured.inputs[i] for i in captured.written]  # these two list tensors
        self.shared = sorted(
            {*captured.inputs, *filter(None, captured.returned)} - {*range(given), *self.written}
        )
        order = [*range(carried), *self.written, *range(carried, given), *self.shared]
        self.carried, self.scanned, self.count = carried + len(self.written), scanned, len(order)
        self.sources = [order.index(at) for at in captured.inputs]  # the value for each input of the program
        self.result_count = len(captured.graph.results) + len(self.written)
        self.value_metas = [meta_of(tensors[at]).packed() for at in order]
        metas = [*self.value_metas, *captured.graph.results, *self.value_metas[carried : self.carried]]
        results = iter(range(self.count, len(metas)))
        new = dict(zip(self.written, range(len(metas) - len(self.written), len(metas)), strict=True))
        outputs = [next(results) if at is None else new.get(at) or order.index(at) for at in captured.returned]
        self.outputs = [*outputs[:carried], *new.values(), *outputs[carried:]]  # among the values and results
        self.metas: list[Meta] = [metas[at].packed() for at in self.outputs]  # type: ignore[union-attr]
        self.draws = bool(captured.graph.draws)
        # Dropout may pick another kernel then, and `torch.autograd.grad` fails otherwise.
        self.depends_on_tracking = self.draws or bool(captured.differentiated)
        has_region = any(nodes.IN_REGION in node.meta for node in captured.graph.module.graph.nodes)
        self._reads_offsets = has_region or bool(captured.graph.offsets)

    def split(self, values: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Into the carry, the x, and the shared ones."""
        end = self.carried + self.scanned
        return list(values[: self.carried]), list(values[self.carried : end]), list(values[end:])

    def new_call(self) -> Call:
        """With random numbers of its own."""
        if not self.draws:
            return self._call
        new = copy.copy(self._call)
        vars(new).pop("draws", None)
        return new

    def __call__(self, carry: Sequence[Tensor], x: Sequence[Tensor], shared: Sequence[Tensor]) -> list[Tensor]:
        """Take one step under the active transforms."""
        # All steps share a graph only if their inputs are laid out alike, below a vmap too.
        copies = lambda each: self._reads_offsets or any(map(functorch.is_batched, functorch.layers(each)))
        x = [each.clone(memory_format=torch.contiguous_format) if copies(each) else each for each in x]
        values = [*(each.contiguous() for each in (*carry, *x)), *shared]
        program = Staged(self.new_call(), self._call.binding.root)
        pool = [*values, *call(program, [values[at] for at in self.sources])]
        return [pool[at] for at in self.outputs]  # type: ignore[misc]

    def graph(self, steps: Sequence[Step], values: Sequence[Tensor]) -> Graph | None:
        """That of the step's program, its forward pass or its backward pass, if it can be captured."""
        if any(type(step) is Transposed for step in steps) and self._call.has_moved_on():
            return None
        traced = Staged(self._call, self._call.binding.root.then(*steps)).traced(self._inputs(steps, values))
        return traced and traced.graph

    def halves(self, step: Transposed, values: Sequence[Tensor]) -> tuple[Graph, Graph] | None:
        """The step with residuals, and its backward pass from those. None if it would keep none."""
        inputs, derivative = self._inputs([step], values), self._call.binding.root.then(step)

        def make() -> Traced | None:
            split = lambda joint: partition(joint, len(self.sources), self.result_count)
            try:
                early, late = self._call.trace([step._replace(joint=True)], list(map(meta_of, inputs)), split)
            except (Exception, RunAsIs):
                return None
            return (
                early._replace(backward=(derivative, late))
                if len(early.graph.results) > self.result_count
                else None
            )

        traced = self._call.binding.cached(derivative, "halves", inputs, make)
        return (traced.graph, traced.backward[1].graph) if traced and traced.backward else None

    def _inputs(self, steps: Sequence[Step], values: Sequence[Tensor]) -> list[Tensor]:
        """With examples of the cotangents, for a backward pass."""
        used = [i for step in steps if type(step) is Transposed for i, has in enumerate(step.used) if has]
        cotangents = [self.metas[self.outputs.index(self.count + i)].empty() for i in used]
        return [*(values[at] for at in self.sources), *cotangents]

    @cached_property
    def residual_share(self) -> float:
        """About how many carries' worth of memory it takes to spare a step's backward pass its costly ops."""
        costly = [
            storage
            for node in self.captured.graph.module.graph.nodes
            if (op := nodes.op_of(node)) and ops.is_matmul(op) and (storage := nodes.storage_of(node))
        ]
        return sum(each.nbytes() for each in costly) / self.carry_bytes

    @cached_property
    def carry_bytes(self) -> int:
        return max(1, sum(each.nbytes for each in self.metas[: self.carried]))

    def flow(self, mask: Mask) -> networkx.DiGraph | None:
        """An edge to each value from each output that passes it a gradient, and from a carry to the output that
        it was. Outputs are numbered after the values. None if the capture did not follow all of `mask`.
        """
        captured, flow = self.captured, networkx.DiGraph()
        if any(mask[at] and not known for at, known in zip(self.sources, captured.requires_grad, strict=True)):
            return None
        flow.add_nodes_from(range(self.count + len(self.outputs)))
        flow.add_edges_from((i, self.count + i) for i in range(self.carried))
        for i, at in enumerate(self.outputs, self.count):
            reached = [at] if at < self.count else [self.sources[j] for j in captured.reaches[at - self.count]]
            flow.add_edges_from((i, value) for value in reached)
        return flow

    def tracked(self, mask: Mask) -> tuple[Mask, Mask]:
        """The values and the outputs that need a gradient at some step, if the loop's inputs in `mask` do."""
        if (flow := self.flow(mask)) is None:
            outputs = tuple(each.is_inexact for each in self.metas)
            carried = self.carried - len(self.written)
            return (*outputs[:carried], *mask[carried:]), outputs
        found = _reachable(flow.reverse(), compress(range(self.count), mask))
        return found[: self.count], found[self.count :]

    def reached(self, mask: Mask, used: Mask) -> Mask:
        """The inputs in `mask` that the cotangents of the `used` outputs may flow to."""
        if (flow := self.flow(mask)) is None:
            return mask
        found = _reachable(flow, compress(range(self.count, len(flow)), used))
        return tuple(wanted and is_found for wanted, is_found in zip(mask, found, strict=False))


def _reachable(flow: networkx.DiGraph, starts: Iterable[int]) -> Mask:
    found = {node for layer in networkx.bfs_layers(flow, list(starts)) for node in layer}
    return tuple(node in found for node in range(len(flow)))
