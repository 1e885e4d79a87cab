"""How much memory a rolled loop takes besides its inputs and results, known before it runs.

A sweep is added up from the graphs that it will call. A row calls graphs that have not been traced yet, so it
has a rougher bound.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch

from ftcheck._control.rolled.places import Places, can_sweep
from ftcheck._control.rolled.plan import NoSweep, Plan, StepGraph, carry_bytes, has_room_for_residuals
from ftcheck._control.span import Span
from ftcheck._graph.options import Share
from ftcheck._graph.passes.nodes import is_view, tensors_of
from ftcheck._jit.step import CapturedStep
from ftcheck._plan.binomial import repeats
from ftcheck._program.meta import Meta
from ftcheck._program.nests import Batched, Nest, Tangent, Transposed, has
from ftcheck._torch.dispatch import without_transforms
from ftcheck._transforms.rounding import HALF

DEEPEST_ROW = 8  # each level of the recursion holds a cotangent, so fewer checkpoints would save nothing


def memory_of(
    step: CapturedStep, span: Span, nest: Nest, inputs: Sequence[Meta], tokens: tuple[bool, bool], share: Share
) -> tuple[int, int]:
    """As `Callee.memory`. `tokens` says whether the op takes the token of its checkpoints, and gives it."""
    span = span.within(share.part * share.growth)
    if can_sweep(step, nest):
        with suppress(NoSweep), without_transforms(), torch.no_grad():
            given = dict(zip((places := Places(step, nest)).inputs, inputs, strict=True))
            plan = Plan(places, span, given, share.part * share.growth)
            working = working_memory(places, plan, span, tokens[0]) + _copies(places, given, span)
            return working, _stored(places, plan, span) * tokens[1]
    return _of_a_row(step, span, nest, share.growth), 0


def working_memory(places: Places, plan: Plan, span: Span, has_checkpoints: bool) -> int:
    """Of a sweep. The checkpoints count only for a backward pass that is not given them."""
    forward = max(_of_a_step(places, graph) for graph in set(plan.forward))
    in_flight = _carry(places, plan) * bool(span.offload and span.offload.folder)
    if not has(places.nest, Transposed):  # the carry that a step makes is counted with the results
        return in_flight + max(forward - _carry(places, plan), _carry(places, plan))
    graphs = set(plan.backward(has_room_for_residuals(places.step, span)))
    flowing = max(sum(_handed_on(places, graph)) for graph in graphs)
    keeping = [_of_a_step(places, graph.with_residuals) for graph in graphs if graph.with_residuals]
    working = max(flowing + max([forward, *keeping]), *(_of_a_step(places, graph) for graph in graphs))
    for place in places.results:
        total = places.meta_of(place, places.vmaps_in_a_step(place, True))
        if places.is_carried(place):  # the flowing cotangent ends up as this result
            working -= total.nbytes * all(place in graph.results for graph in graphs)
        elif total.dtype in HALF and not places.is_scanned(place):
            working += 4 * total.nbytes  # the sum, and a step's gradient, in float32
    stored = 0 if has_checkpoints else _stored(places, plan, span)
    if span.offload is None and span.length > 1:  # a step's own carry is one of those
        stored -= _carry(places, plan)
    return in_flight + working + stored + _carry(places, plan) * bool(keeping)


def _of_a_step(places: Places, graph: StepGraph) -> int:
    """With what it is handed: carries, cotangents, residuals, and copies of the slices of a batch."""
    if graph.executable is None:
        return 0
    inputs, outputs = graph.executable.graph.inputs, graph.executable.graph.outputs
    is_own = lambda place: (
        places.is_carried(place)
        or (places.is_scanned(place) and bool(places.vmaps_in_a_step(place, not places.is_operand(place))))
    )
    given = [meta for place, meta in zip(graph.inputs, inputs, strict=False) if is_own(place)]
    with_copies = sum(meta.nbytes * (2 - meta.is_contiguous) for meta in outputs)
    peak = max(graph.executable.peak, with_copies)
    return peak + sum(meta.nbytes for meta in (*given, *inputs[len(graph.inputs) :]))


def _handed_on(places: Places, graph: StepGraph) -> Iterator[int]:
    outputs = () if graph.executable is None else graph.executable.graph.outputs
    return (meta.nbytes for place, meta in zip(graph.results, outputs, strict=False) if place in places.next)


def _carry(places: Places, plan: Plan) -> int:
    return max(sum(_handed_on(places, graph)) for graph in set(plan.forward))


def _stored(places: Places, plan: Plan, span: Span) -> int:
    """The first checkpoint is an input, but the carry of the last step is held too."""
    random = places.step.new_draws().now().packed().nbytes if places.step.graph.draws else 0
    count = 0 if span.offload else min(span.checkpoints, span.length - 1)
    return count * _carry(places, plan) + (count + 3) * random


def _copies(places: Places, given: dict[int, Meta], span: Span) -> int:
    """Of the inputs and results that a sweep lays out in another way, or gives another batch."""
    is_backward, size = has(places.nest, Transposed), 0
    for place, meta in given.items():
        vmaps = places.vmaps_in_a_step(place, not places.is_operand(place))
        if places.is_carried(place) and (vmaps != places.vmaps_outside(place, False) or not meta.is_contiguous):
            size += places.meta_of(place, vmaps).nbytes
        elif not meta.is_contiguous and place >= len(places.step.operands):
            size += meta.nbytes
        elif not meta.is_contiguous and places.is_scanned(place):
            size += meta.nbytes // span.length
    for place in places.results:
        if (vmaps := places.vmaps_in_a_step(place, is_backward)) != places.vmaps_outside(place, True):
            size += places.meta_of(place, vmaps, span.length if places.is_scanned(place) else None).nbytes
    return size


def carries_held(length: int, checkpoints: int, order: int) -> int:
    """At the peak of a derivative. Beyond first order this is a bound that was fitted to measurements."""
    if order <= 1:
        return checkpoints + 4  # a step's carry and its cotangent, before and after
    depth = min(repeats(length, checkpoints), DEEPEST_ROW)
    return int((2.5 * checkpoints + 6 * depth + 34) * 3 ** (order - 2))


def _of_a_row(step: CapturedStep, span: Span, nest: Nest, growth: float) -> int:
    """The graphs of its step's derivatives will each fit the step's budget."""
    order = sum(type(transform) in (Tangent, Transposed) for transform in nest)
    batch = math.prod(transform.size for transform in nest if type(transform) is Batched)
    made = sum(value.nbytes for node in step.graph.nodes if not is_view(node) for value in tensors_of(node))
    budget = step.captured.options.budget
    of_a_step = int(min(made * batch * 4**order, budget.limit * growth if budget else math.inf))
    # Each level of a row holds a sum of gradients.
    sums = (min(repeats(span.length, span.checkpoints), DEEPEST_ROW) + 2) * 2 ** max(order - 1, 0)
    held = carries_held(span.length, span.checkpoints if order else 0, order)
    return of_a_step + int(batch * (held * carry_bytes(step) + sums * _shared_gradient_bytes(step, nest)))


def _shared_gradient_bytes(step: CapturedStep, nest: Nest) -> int:
    masks = [transform.mask for transform in nest if type(transform) is Transposed]
    shared = range(step.carried + step.scanned, len(step.operands))
    metas = [step.operands[at] for at in shared if any(mask[at] for mask in masks)]
    return sum(math.prod(meta.shape) * max(meta.dtype.itemsize, 4) for meta in metas)  # added up in float32
