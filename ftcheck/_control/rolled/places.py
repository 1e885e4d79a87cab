"""A derivative of a loop is a loop over that derivative of its step. This file numbers the tensors of both.

Each operand and output of the step has a *place*. A jvp doubles the places, and the new half holds the
tangents. A vmap adds none, and only maps some. A cotangent has the place of its output, and a gradient that of
its operand:

    hvp:    carry  x  shared | next carry  y | carry  x  shared | next carry  y
            operands and       outputs and     the tangents of all those
            their gradients    cotangents

A place may be empty at some steps, as the tangent of a carry is until the step gives it one. Zeros in its place
could turn into NaN, so each pattern of empty places has a graph of its own.
"""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import NamedTuple

from torch import Tensor

from ftcheck._jit.step import CapturedStep
from ftcheck._program.meta import Meta
from ftcheck._program.nests import Batched, Forward, Nest, Tangent, Transform, Transposed


def can_sweep(step: CapturedStep, nest: Nest) -> bool:
    """Any vmaps and jvps will do, around one pass of reverse mode at most."""
    passes = sum(type(transform) in (Forward, Transposed) for transform in nest)
    return passes <= 1 and not (nest and step.graph.draws_by_level)


class StepNest(NamedTuple):
    """The derivative that one step runs, with the places of its inputs and results."""

    nest: Nest
    inputs: list[int]
    results: list[int]
    stages: list[tuple[int, list[int]]]  # for each transform: its position in the loop's nest, and its results


class Places:
    """Those of a loop under `nest`. `mapped` and `tracked` grow until they hold for every step."""

    def __init__(self, step: CapturedStep, nest: Nest) -> None:
        self.step, self.nest, self._count = step, nest, len(step.operands)
        self._size = width = self._count + len(step.outputs)
        self.inputs, self.results = list(range(self._count)), list(range(self._count, width))  # the loop's
        self.turn = len(nest)  # the position of the pass of reverse mode
        self.tracked: set[int] = set()
        self._given: dict[int, set[int]] = {}  # by the position of a vmap: the inputs that it maps
        self._widths: list[int] = []  # for each transform: how many places there are inside it
        for at, transform in enumerate(nest):
            self._widths.append(width)
            masked = list(compress(self.inputs, transform.mask))
            if type(transform) is Batched:
                self._given[at] = set(masked)
            elif type(transform) is Tangent:
                self.inputs += [place + width for place in masked]
                self.results += [place + width for place in self.results]
                width *= 2
            else:
                self.turn, self.tracked = at, set(masked)
            if type(transform) is Transposed:
                self.inputs += compress(self.results, transform.used)
                self.results = masked
        self.count, self.outputs = width, range(self._count, self._size)  # the latter without their tangents
        carries = [place for place in range(width) if self.is_operand(place) and self.is_carried(place)]
        # A carry leaves a step as an output and enters the next as an operand, and its cotangent goes back.
        self.next = {place: place + self._count for place in carries} | {
            place + self._count: place for place in carries
        }
        self.mapped = {at: set(filter(self.is_operand, given)) for at, given in self._given.items()}
        for mapped in self.mapped.values():
            mapped |= self.handed_on(mapped)

    def is_operand(self, place: int) -> bool:
        return place % self._size < self._count

    def is_carried(self, place: int) -> bool:
        return self.index_of(place) < self.step.carried

    def is_shared(self, place: int) -> bool:
        return self.is_operand(place) and self.index_of(place) >= self.step.carried + self.step.scanned

    def is_scanned(self, place: int) -> bool:
        """Whether it is an x or a y."""
        return not (self.is_shared(place) or self.is_carried(place))

    def index_of(self, place: int) -> int:
        """Among the step's operands, or among its outputs."""
        return place % self._size - (0 if self.is_operand(place) else self._count)

    def name_of(self, place: int) -> str:
        """Such as "out2.0". That of a carry or a y does not depend on what else the step reads."""
        return f"{'in' if self.is_operand(place) else 'out'}{self.index_of(place)}.{place // self._size}"

    def handed_on(self, places: Iterable[int]) -> set[int]:
        """Where the next step of a sweep gets those of these that are carried."""
        return {self.next[place] for place in places if place in self.next}

    def grow(self, found: set[int], outputs: Iterable[int]) -> bool:
        """Add some outputs, and the operands that they become. Returns whether one of those is new."""
        found.update(outputs := list(outputs))
        new = self.handed_on(outputs) - found
        found |= new
        return bool(new)

    # A tensor has one leading dimension for each vmap that maps it, the outermost first.

    def _is_in(self, places: set[int], place: int, at: int) -> bool:
        """A tangent is mapped wherever its primal is, by the vmaps inside its jvp."""
        return place % self._widths[at] in places

    def vmaps_in_a_step(self, place: int, is_a_cotangent: bool = False) -> list[int]:
        """Their positions. Each vmap around a backward pass maps all its cotangents."""
        is_mapped = lambda at: (is_a_cotangent and at > self.turn) or self._is_in(self.mapped[at], place, at)
        return list(filter(is_mapped, reversed(self.mapped)))

    def vmaps_outside(self, place: int, is_a_result: bool) -> list[int]:
        """Those of an input or a result of the loop."""

        def is_mapped(at: int) -> bool:
            if is_a_result and self.is_operand(place) and at > self.turn:
                return True
            if self.is_operand(place) or (not is_a_result and at > self.turn):
                return self._is_in(self._given[at], place, at)
            return self.nest[at].forced is True or self._is_in(self.mapped[at], place, at)  # type: ignore[union-attr]

        return list(filter(is_mapped, reversed(self.mapped)))

    def meta_of(self, place: int, vmaps: Sequence[int], length: int | None = None) -> Meta:
        """That of one step, or with `length` of all steps."""
        meta = (self.step.operands if self.is_operand(place) else self.step.outputs)[self.index_of(place)]
        sizes = [self.nest[at].size for at in vmaps]  # type: ignore[union-attr]
        return meta._replace(shape=(*sizes, *([] if length is None else [length]), *meta.shape)).packed()

    def conformed(self, tensor: Tensor, has: Sequence[int], wants: Sequence[int]) -> Tensor:
        """Broadcast it over the vmaps that it lacks. Only a cotangent can have too many, and is summed."""
        dim = 0
        for at in sorted({*has, *wants}, reverse=True):
            if at not in wants:
                tensor = tensor.sum(dim)
                continue
            if at not in has:
                size = self.nest[at].size  # type: ignore[union-attr]
                tensor = tensor.unsqueeze(dim).expand(*tensor.shape[:dim], size, *tensor.shape[dim:])
            dim += 1
        return tensor

    def unbatched_results(self) -> list[set[int]]:
        """As in an `Outcome`."""
        vmaps = [self.vmaps_outside(place, is_a_result=True) for place in self.results]
        return [{i for i, its in enumerate(vmaps) if at not in its} for at in self.mapped]

    def of_a_step(self, present: frozenset[int], is_backward: bool, forces: bool) -> StepNest | None:
        """For a step that is given these places. None for a backward pass that has nothing to do.

        With `forces`, each result is mapped if it is at any step.
        """
        inputs, results = list(range(self._count)), list(range(self._count, self._size))
        nest, stages = list[Transform](), list[tuple[int, list[int]]]()
        for at, (transform, width) in enumerate(zip(self.nest, self._widths, strict=True)):
            if type(transform) is Batched:
                is_around, mapped = is_backward and at > self.turn, self.mapped[at]
                mask = tuple(place in mapped or (is_around and not self.is_operand(place)) for place in inputs)
                forced = tuple(is_around or (forces and place in mapped) for place in results)
                draws_anew = self.step.graph.draws and transform.randomness != "same"
                if not (any(mask) or any(forced) or draws_anew):
                    continue
                transform = transform._replace(mask=mask, forced=forced)
            elif type(transform) is Tangent:
                if not any(mask := tuple(place + width in present for place in inputs)):
                    continue
                transform = Tangent(mask)
                inputs = [*inputs, *(place + width for place in compress(inputs, mask))]
                results = [*results, *(place + width for place in results)]
            elif isinstance(transform, Forward | Transposed):
                mask = tuple(place in self.tracked for place in inputs)
                used = tuple(place in present for place in results)
                if is_backward and not (any(mask) and any(used)):
                    return None
                if not any(mask):
                    continue
                if is_backward and type(transform) is Transposed:
                    transform = transform._replace(mask=mask, used=used)
                    inputs, results = [*inputs, *compress(results, used)], list(compress(inputs, mask))
                else:
                    transform = Forward(mask, transform.by_autograd, transform.stops_tangents)
            nest.append(transform)
            stages.append((at, results))
        return StepNest(tuple(nest), inputs, results, stages)
