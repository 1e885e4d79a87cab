"""The captured step of a rolled loop, and where its inputs and results go.

A step's *operands* are its carry, its x, and the tensors that all steps share. A loop's inputs are in the same
order. Its *outputs* are the next carry and the y, each an operand or a result of the step's program.
A closed-over tensor that the step writes, such as BatchNorm's mean, travels at the end of the carry.
"""

import copy
from collections.abc import Sequence
from functools import cached_property, partial
from typing import TypeVar

import torch
from torch import Tensor

from ftcheck._guard.failures import RunAsIs
from ftcheck._guard.signature import Meta, meta_of
from ftcheck._jit.binding import Binding, Call, Traced
from ftcheck._jit.graph import Graph
from ftcheck._jit.nests import Transform, Transposed
from ftcheck._jit.passes import nodes
from ftcheck._jit.passes.partition import partition
from ftcheck._jit.staged import Staged
from ftcheck._program.call import call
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
        self.order = order = [*range(carried), *self.written, *range(carried, given), *self.shared]
        self.visible = carried  # how much of the carry is the user's
        self.carried, self.scanned, self.count = carried + len(self.written), scanned, len(order)
        self.sources = [order.index(at) for at in captured.inputs]  # the operand for each input of the program
        self.result_count = len(captured.graph.results) + len(self.written)
        self.operand_metas = [meta_of(tensors[at]).packed() for at in order]
        metas = [*self.operand_metas, *captured.graph.results, *self.operand_metas[carried : self.carried]]
        results = iter(range(self.count, len(metas)))
        new = dict(zip(self.written, range(len(metas) - len(self.written), len(metas)), strict=True))
        outputs = [next(results) if at is None else new.get(at) or order.index(at) for at in captured.returned]
        self.outputs = [*outputs[:carried], *new.values(), *outputs[carried:]]  # among the operands and results
        self.metas: list[Meta] = [metas[at].packed() for at in self.outputs]  # type: ignore[union-attr]
        self.draws, self.generators = bool(captured.graph.draws), binding.guard.generators
        self.draws_by_level = captured.graph.draws_by_level
        self.requires_grad = [tensors[at].requires_grad for at in order]
        # Dropout may pick another kernel then, and `torch.autograd.grad` fails otherwise.
        self.depends_on_tracking = self.draws or bool(captured.differentiated)
        has_region = any(nodes.IN_REGION in node.meta for node in captured.graph.module.graph.nodes)
        self._reads_offsets = has_region or bool(captured.graph.offsets)

    @property
    def results_require_grad(self) -> list[bool]:
        """For each output, in the capture."""
        constant = self.captured.constant
        return [
            self.requires_grad[at] if at < self.count else at - self.count not in constant
            for at in self.outputs
        ]

    @cached_property
    def paths(self) -> list[tuple[int, int]]:
        """As `Program.paths`, for a loop's outputs. The ys are stacked anew, so nothing comes from them."""
        results, paths = [at - self.count for at in self.outputs], set(self.captured.paths)
        is_path = lambda i, j: (results[i], results[j]) in paths or (results[i] == results[j] and i < j)
        return [(i, j) for i in range(self.visible) for j in range(len(results)) if is_path(i, j)]

    def operands_saved(self) -> dict[int, bool]:
        """Whether plain autograd would save each operand. A carry is captured as some later step finds it."""
        saved = dict(zip(self.sources, self.captured.is_saved, strict=True))
        return {at: at >= self.carried and saved.get(at, False) for at in range(self.count)}

    def split(self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Into the carry, the x, and the shared ones."""
        end = self.carried + self.scanned
        return list(operands[: self.carried]), list(operands[self.carried : end]), list(operands[end:])

    def new_call(self) -> Call:
        """With random numbers of its own."""
        if not self.draws:
            return self._call
        new = copy.copy(self._call)
        vars(new).pop("draws", None)
        new.is_plain = None
        return new

    def __call__(
        self, carry: Sequence[Tensor], x: Sequence[Tensor], shared: Sequence[Tensor], is_last: bool
    ) -> list[Tensor]:
        """Take one step under the active transforms."""
        # All steps share a graph only if their inputs are laid out alike, below a vmap too.
        copies = lambda each: self._reads_offsets or any(map(functorch.is_batched, functorch.layers(each)))
        x = [each.clone(memory_format=torch.contiguous_format) if copies(each) else each for each in x]
        operands = [*(each.contiguous() for each in (*carry, *x)), *shared]
        program = Staged(self.new_call(), self._call.binding.root, shows_paths=is_last)
        pool = [*operands, *call(program, [operands[at] for at in self.sources])]
        return [pool[at] for at in self.outputs]  # type: ignore[misc]

    def graph(self, nest: Sequence[Transform], operands: Sequence[Tensor]) -> Graph | None:
        """That of the step's program, its forward pass or its backward pass, if it can be captured."""
        if any(type(each) is Transposed for each in nest) and self._call.has_moved_on():
            return None
        traced = Staged(self._call, self._call.binding.root.then(*nest)).traced(self._inputs(nest, operands))
        return traced and traced.graph

    def halves(self, transposed: Transposed, operands: Sequence[Tensor]) -> tuple[Graph, Graph] | None:
        """The step with residuals, and its backward pass from those. None if it would keep none."""
        inputs, derivative = self._inputs([transposed], operands), self._call.binding.root.then(transposed)

        nest, metas = [transposed._replace(joint=True)], list(map(meta_of, inputs))
        split = partial(partition, primal_count=len(self.sources), result_count=self.result_count)

        def make() -> Traced | None:
            try:
                early, late = self._call.trace(nest, metas, split)
            except (Exception, RunAsIs):  # the backward pass then starts from the inputs
                return None
            has_residuals = len(early.graph.results) > self.result_count
            return early._replace(backward=(derivative, late)) if has_residuals else None

        traced = self._call.binding.cached(derivative, "halves", inputs, make)
        return (traced.graph, traced.backward[1].graph) if traced and traced.backward else None

    def _inputs(self, nest: Sequence[Transform], operands: Sequence[Tensor]) -> list[Tensor]:
        """With examples of the cotangents, for a backward pass."""
        used = [i for each in nest if type(each) is Transposed for i, has in enumerate(each.used) if has]
        cotangents = [self.metas[self.outputs.index(self.count + i)].empty() for i in used]
        return [*(operands[at] for at in self.sources), *cotangents]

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
