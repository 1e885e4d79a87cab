"""Compare a compiled graph with the same graph op by op, before its first result is used.

The two take turns on the call's own inputs, and only a sketch of each result is kept. They write to copies,
and draw from generators that are rewound afterwards, so the user sees nothing of it.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, fx

from ftcheck._graph.compiler.rounding import Coarse, epsilons_of, round_
from ftcheck._graph.compiler.sketch import Sketch, sketch_of
from ftcheck._graph.graph import Graph
from ftcheck._graph.lowering import Lowered
from ftcheck._graph.passes import nodes
from ftcheck._graph.waits import waiting
from ftcheck._guard.failures import warn
from ftcheck._program.meta import meta_of
from ftcheck._torch.compilers import tracing
from ftcheck._util.interrupts import clean_interrupts
from ftcheck._util.state import RandomState, is_capturing

_DROPPED_BITS = (6, 8)  # for the runs that measure rounding
_MOST_NAN_CHECKS = 8  # a result that is NaN at every call must not double the cost of all


class Reference(NamedTuple):
    """A graph that is known to be right, and is safe to run again."""

    graph: Graph
    schedule: fx.Graph  # its ops as they run, with any repeats for a budget
    op_by_op: Lowered
    room: float  # the bytes that a check may spend on copies of inputs

    def as_traced(self, results: Sequence[Tensor]) -> list[Tensor]:
        """A kernel may return another dtype than its fake one does, which a compiled graph would misread."""
        return [result.to(meta.dtype) for result, meta in zip(results, self.graph.outputs, strict=True)]

    def run(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self.as_traced(self.op_by_op(*inputs))


def fall_back(name: str, reason: str) -> None:
    warn(f"jit: the graph of {name} runs op by op, with no speed-up from Inductor, because {reason}.")


class Checked:
    """Calls `compiled` once it has passed, and the reference for good if it fails.

    A pass settles the matter only if it could have failed. Otherwise a later call is checked too.
    """

    def __init__(self, compiled: Lowered, reference: Reference) -> None:
        self._compiled, self._reference = compiled, reference
        self._settled: Lowered | None = None
        self._unvaried: list[int] = []  # the inputs that have been constant, and could not be varied
        self._nan_checks = 0  # in a row, where a result was all NaN and so could show no fault

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        return (self._settled or self._choose(inputs))(*inputs)

    def _choose(self, inputs: Sequence[Tensor]) -> Lowered:
        if any(is_capturing(tensor.device) for tensor in inputs):  # a CUDA graph cannot wait for a comparison
            return self._reference.run
        with clean_interrupts(), tracing.outside_everything(), torch.no_grad():
            inputs = [tensor.detach() for tensor in inputs]
            if self._unvaried and all(_is_constant(inputs[i]) for i in self._unvaried):
                return self._compiled
            try:
                with waiting("check", self._reference.graph.name):
                    fault = self._check(inputs)
            except _NoReference:  # the call itself will raise what is wrong with these inputs
                return self._reference.run
            except torch.OutOfMemoryError:
                fault = "there is not enough memory to check its compiled code"
        if fault is not None:
            self._settled = self._reference.run
            fall_back(self._reference.graph.name, fault)
        elif not self._unvaried and not 0 < self._nan_checks < _MOST_NAN_CHECKS:
            self._settled = self._compiled
        return self._settled or self._compiled

    def _check(self, inputs: Sequence[Tensor]) -> str | None:
        """The fault, if any. Zeros and ones hide faults, so it also tries others for each constant input."""
        comparison = _Comparison(self._compiled, self._reference, inputs)
        self._nan_checks = self._nan_checks + 1 if any(x.is_all_nan for x in comparison.wanted) else 0
        if (fault := comparison.fault()) is not None:
            return fault
        varied, self._unvaried = _varied(inputs, self._reference)
        try:
            return None if varied is None else _Comparison(self._compiled, self._reference, varied).fault()
        except _NoReference:
            self._unvaried = [i for i, tensor in enumerate(inputs) if _is_constant(tensor)]
            return None


class _NoReference(Exception):
    """Torch's own kernels refuse these inputs."""


class _Comparison:
    """Of the results and the written inputs, for one set of inputs."""

    def __init__(self, compiled: Lowered, reference: Reference, inputs: Sequence[Tensor]) -> None:
        self._compiled, self._reference, self._inputs = compiled, reference, inputs
        self._random = _random_state(reference)
        try:
            self.wanted = self._sketches(reference.op_by_op)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise _NoReference from error

    def _sketches(self, run: Lowered, rounded_inputs: Sequence[int] = (), bits: int = 0) -> list[Sketch]:
        copied = {*self._reference.graph.written, *rounded_inputs}
        inputs = [_copy(tensor) if i in copied else tensor for i, tensor in enumerate(self._inputs)]
        for i in rounded_inputs:
            round_(inputs[i], bits)
        with self._random.rewound() if self._random else nullcontext():
            results = run(*inputs)
        results = results if run is self._compiled else self._reference.as_traced(results)
        return [sketch_of(tensor) for tensor in (*results, *(inputs[i] for i in self._reference.graph.written))]

    def _coarse_runs(self) -> Iterator[list[Sketch]]:
        """The later ones also show how the inputs cancel within an op, which takes copies of them."""
        module, graph = self._reference.graph.module, self._reference.schedule
        inexact = [i for i, tensor in enumerate(self._inputs) if _is_inexact(tensor)]
        for rounded in ((), _as_many_as_fit(inexact, self._inputs, self._reference)):
            for bits in _DROPPED_BITS:
                try:
                    yield self._sketches(Coarse(module, graph, bits), rounded, bits)
                except (RuntimeError, IndexError):  # rounding has made some operand invalid
                    continue

    def fault(self) -> str | None:
        try:
            found = self._sketches(self._compiled)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"its compiled code raised {summary_of(error)}"
        triples = zip(self.wanted, found, self._tolerances(), strict=True)
        errors = {
            i: want.distance(got) for i, (want, got, most) in enumerate(triples) if want.distance(got) > most
        }
        coarse_runs = self._coarse_runs()
        while errors and (coarse := next(coarse_runs, None)) is not None:
            spread = {i: self.wanted[i].distance(coarse[i]) for i in errors}
            errors = {i: size for i, size in errors.items() if not size <= 2 * spread[i] < math.inf}
        if not errors:
            return None
        want, got = self.wanted[min(errors)], found[min(errors)]
        return f"in its compiled code, a {want.dtype} result of shape {list(want.shape)} {want.difference(got)}"

    def _tolerances(self) -> Iterator[float]:
        """For each result, the distance that rounding surely explains. A zero may come from cancellation."""
        graph, largest = self._reference.schedule, max((want.norm for want in self.wanted), default=0)
        epsilons, inputs = epsilons_of(graph), nodes.inputs_of(graph)
        results = [*nodes.outputs_of(graph), *(inputs[i] for i in self._reference.graph.written)]
        for want, node in zip(self.wanted, results, strict=True):
            epsilon = epsilons[node] if want.dtype.is_floating_point or want.dtype.is_complex else 0
            yield max(4 * epsilon, epsilon ** (2 / 3)) * want.norm if want.norm else epsilon * largest


def summary_of(error: Exception) -> str:
    return f"{type(error).__name__} ({next(iter(str(error).strip().splitlines()), '')})"


def _random_state(reference: Reference) -> RandomState | None:
    if not any(map(nodes.draws, reference.schedule.nodes)):
        return None
    state = RandomState(value.device for node in reference.schedule.nodes for value in nodes.tensors_of(node))
    state.add_from(
        getattr(reference.graph.module, node.target) for node in reference.schedule.find_nodes(op="get_attr")
    )
    return state


def _is_inexact(tensor: Tensor) -> bool:
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.itemsize > 1 and tensor.numel() > 0


def _is_constant(tensor: Tensor) -> bool:
    """A single number counts only if it is zero or one."""
    if not _is_inexact(tensor):
        return False
    if tensor.numel() == 1:
        return tensor.item() in (0, 1)
    parts = (tensor.real, tensor.imag) if tensor.is_complex() else (tensor,)
    return all(part.amin() == part.amax() for part in parts)


def _copy(tensor: Tensor) -> Tensor:
    """With the same strides and offset, on which compiled code may depend."""
    meta = meta_of(tensor)
    copy = meta.empty()
    copy.as_strided([meta.span], [1]).copy_(tensor.as_strided([meta.span], [1]))
    return copy


def _as_many_as_fit(wanted: Sequence[int], inputs: Sequence[Tensor], reference: Reference) -> list[int]:
    chosen, room = [], reference.room
    for i in sorted(wanted, key=lambda i: inputs[i].nbytes):
        if (room := room - inputs[i].nbytes) >= 0:
            chosen.append(i)
    return chosen


def _varied(inputs: Sequence[Tensor], reference: Reference) -> tuple[list[Tensor] | None, list[int]]:
    """The inputs with random numbers for the constant ones, if any, and those for which there is no room.

    A zero becomes a small positive number and any other shrinks, so a variance or a probability stays one.
    """
    constant = [i for i, tensor in enumerate(inputs) if _is_constant(tensor)]
    chosen, varied = _as_many_as_fit(constant, inputs, reference), list(inputs)
    for i in chosen:
        varied[i] = _copy(inputs[i])
        memory = varied[i].as_strided([meta_of(varied[i]).span], [1])
        value = inputs[i][(0,) * inputs[i].dim()].item()
        generator = torch.Generator(memory.device).manual_seed(i)
        memory.uniform_(0.25, 1, generator=generator).mul_(value or 0.25)
    return varied if chosen else None, [i for i in constant if i not in chosen]
