"""A whole loop as one op, in an outer graph or on a tape."""

import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from itertools import compress

import torch
from torch import Tensor

from ftcheck._guard.signature import Meta
from ftcheck._jit.callees import by_digest, call_as_an_op
from ftcheck._jit.graph import LOCK, Graph
from ftcheck._jit.nests import Batched, Forward, Tangent, Transform, Transposed
from ftcheck._jit.passes.layouts import laid_out
from ftcheck._jit.passes.nodes import is_view, tensors_of
from ftcheck._plan.binomial import repeats
from ftcheck._program.program import Results
from ftcheck._scan import flow
from ftcheck._scan.body import Body
from ftcheck._scan.span import Span
from ftcheck._tape.scopes import current_region
from ftcheck._torch.compilers import tracing
from ftcheck._torch.dispatch import is_tracing, without_transforms


def carries_held(length: int, checkpoints: int, order: int) -> int:
    """At the peak of a derivative. Beyond first order this is a bound that was fitted to measurements."""
    if order <= 1:
        return checkpoints + 4  # a step's carry and its cotangent, before and after
    depth = min(repeats(length, checkpoints), 8)
    return int((2.5 * checkpoints + 6 * depth + 34) * 3 ** (order - 2))


def _shared_gradient_bytes(body: Body, nest: Sequence[Transform]) -> int:
    masks = [each.mask for each in nest if isinstance(each, Transposed)]
    shared = range(body.carried + body.scanned, body.count)
    metas = [body.operand_metas[at] for at in shared if any(mask[at] for mask in masks)]
    return sum(math.prod(each.shape) * max(each.dtype.itemsize, 4) for each in metas)  # added up in float32


def memory_of(
    body: Body, span: Span, nest: Sequence[Transform], gives_token: bool, growth: float
) -> tuple[int, int]:
    """As `Callee.memory`. The graphs of a step's derivatives are not traced yet, but will fit its budget."""
    order = sum(isinstance(each, Tangent | Transposed) for each in nest)
    batch = math.prod(each.size for each in nest if isinstance(each, Batched))
    graph = body.captured.graph
    made = sum(
        each.nbytes for node in graph.module.graph.nodes if not is_view(node) for each in tensors_of(node)
    )
    step = min(
        made * batch * 4**order, graph.options.budget.limit * growth if graph.options.budget else math.inf
    )
    checkpoints = span.grown(growth) if span.grown else span.checkpoints
    carry, count = body.carry_bytes * batch, checkpoints if order or gives_token else 0
    has_token = len(nest) == 1 and isinstance(nest[0], Forward | Transposed)  # the checkpoints count with that
    working = carries_held(span.length, 0 if has_token else count, order)
    # A direct sweep holds one step's gradients for the shared tensors. Each level of a row holds a sum of them.
    copies = 1 if has_token else (min(repeats(span.length, checkpoints), 8) + 2) * 2 ** max(order - 1, 0)
    return int(step) + working * carry + copies * batch * _shared_gradient_bytes(
        body, nest
    ), count * carry if gives_token else 0


def is_recorded() -> bool:
    """Whether ops go into a graph or onto a tape, which must not grow with the length of a loop."""
    return is_tracing() or current_region() is not None


def result_metas(body: Body, length: int, nest: Sequence[Transform]) -> list[Meta | None]:
    """Those of a derivative of a loop. None where the result is sure to be missing."""
    (carry, x, shared), is_first_order = body.split(body.operand_metas), True
    inputs = [*carry, *(each.stacked(length) for each in x), *shared]
    results: list[Meta | None] = [*carry, *(each.stacked(length) for each in body.metas[body.carried :])]
    for transform in nest:
        if isinstance(transform, Batched):
            inputs = [
                each.stacked(transform.size) if has else each
                for each, has in zip(inputs, transform.mask, strict=True)
            ]
            results = [each and each.stacked(transform.size) for each in results]
        elif isinstance(transform, Tangent):
            inputs += list(compress(inputs, transform.mask))
            results += [each if each and each.is_inexact else None for each in results]
        elif isinstance(transform, Transposed):
            reached = flow.reached(body, transform.mask, transform.used) if is_first_order else transform.mask
            gradients = [each if has else None for each, has in zip(inputs, reached, strict=True)]
            inputs += filter(None, compress(results, transform.used))
            results = list(compress(gradients, transform.mask))
        is_first_order &= not isinstance(transform, Tangent | Transposed)
    return results


class LoopOp:
    """An op's results are fixed before it runs, so it gives zeros for any that turn out to be missing."""

    def __init__(
        self,
        run: Callable[[Sequence[Tensor]], Results],
        results: list[Meta | None],
        graph: Graph,
        draws: tuple[object, ...],
        memory: Callable[[float], tuple[int, int]],
    ) -> None:
        self._run, self._results, self.graph, self.draws, self.memory = run, results, graph, draws, memory
        # Inductor's cache must find the same digest in the next process, but each op has a step of its own.
        stem = hashlib.sha256(repr((graph.digest, results)).encode()).hexdigest()[:24]
        with LOCK:
            self.digest = next(each for i in itertools.count() if (each := f"{stem}-{i}") not in by_digest)
            by_digest[self.digest] = self

    def __call__(self, inputs: Sequence[Tensor], draws: bool) -> Results:
        with without_transforms():
            outputs = iter(call_as_an_op(self, inputs, draws))
        return [each and next(outputs) for each in self._results]

    def as_an_op(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        with tracing.outside_everything(), torch.no_grad():
            pairs = zip(self._run(inputs), self._results, strict=True)
            return [
                meta.empty().zero_()
                if each is None
                else laid_out(each.to_dense().resolve_conj().resolve_neg(), meta.stride)
                for each, meta in pairs
                if meta is not None
            ]

    def fake_results(self) -> list[Tensor]:
        return [each.empty() for each in self._results if each is not None]
