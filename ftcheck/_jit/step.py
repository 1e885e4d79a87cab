"""The step of a loop, captured. This is all that loops need of `jit`.

A step goes from its *operands* to its *outputs*. The operands are its carry, its x, and the tensors that all
steps share. The outputs are the next carry and the y. A closed-over tensor that the step writes, such as
BatchNorm's mean, travels at the end of the carry.
"""

import copy
import inspect
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from itertools import compress, count
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ftcheck._graph.options import GraphBudget, Options
from ftcheck._graph.passes import nodes
from ftcheck._guard.code.frames import traced_by
from ftcheck._guard.failures import Fallback, Uncapturable
from ftcheck._jit.arguments import Arguments
from ftcheck._jit.binding import Binding, Traced
from ftcheck._jit.cache import Cache, PassingCache
from ftcheck._jit.call import JitCall
from ftcheck._jit.capture.first import Captured
from ftcheck._jit.capture.watch import current_watch as current_watch
from ftcheck._jit.capture.watch import outer_options as outer_options
from ftcheck._jit.derivatives import trace_halves, trace_whole
from ftcheck._jit.jit import check_derivable, to_save
from ftcheck._jit.jit import split_jit as split_jit
from ftcheck._jit.jit import who_must_see_each_op as who_must_see_each_op
from ftcheck._jit.staged import Staged
from ftcheck._program.call import call
from ftcheck._program.meta import Meta, meta_of
from ftcheck._program.nests import Nest, Transposed, has
from ftcheck._program.program import Results
from ftcheck._program.shards import check_shards
from ftcheck._tape.scopes import name_of
from ftcheck._torch import functorch
from ftcheck._torch.dispatch import is_tracing
from ftcheck._transforms.copies import split_caller
from ftcheck._transforms.derived import Function
from ftcheck._transforms.remat import InRegion
from ftcheck._util.caches import LRUCache

T = TypeVar("T")

_STEP_SHARE = 0.5  # of a budget

_caches = LRUCache[Hashable, PassingCache](64)  # of the steps that are captured outside jit, by their code


class _Wiring(NamedTuple):
    """How the captured function, with its inputs and results, makes a step."""

    tensors: list[int]  # for each operand: which of the call's tensors it is
    inputs: list[int]  # for each input: which operand it is
    outputs: list[int]  # for each output: its index among the operands, followed by the results

    @classmethod
    def of(cls, captured: Captured, carried: int, scanned: int) -> "_Wiring":
        """The call's first tensors are the carry's and then the x's."""
        written, given = [captured.inputs[i] for i in captured.written], carried + scanned
        returned = (at for at in captured.returned if at is not None)
        shared = sorted({*captured.inputs, *returned} - {*range(given), *written})
        tensors = [*range(carried), *written, *range(carried, given), *shared]
        results = count(len(tensors))
        new_values = dict(zip(written, count(len(tensors) + len(captured.graph.results))))
        outputs = [
            next(results) if at is None else new_values.get(at) or tensors.index(at) for at in captured.returned
        ]
        outputs[carried:carried] = new_values.values()
        return cls(tensors, [tensors.index(at) for at in captured.inputs], outputs)

    def around(self, fn: Function) -> Function:
        def step(operands: Sequence[Tensor]) -> Results:
            pool = [*operands, *fn([operands[at] for at in self.inputs])]
            return [pool[at] for at in self.outputs]

        return step


class _StepCall(JitCall):
    """A checkpoint is a carry and nothing more, so the backward pass of a step starts from its inputs."""

    keeps_residuals = False

    def __init__(self, binding: Binding, tensors: Sequence[Tensor]) -> None:
        super().__init__(binding, tensors)
        # The graph of an outer capture runs only while the state is as it was.
        self._is_guarded = is_tracing()

    def has_moved_on(self) -> bool:
        return not self._is_guarded and super().has_moved_on()

    def anew(self) -> "_StepCall":
        """With random numbers of its own."""
        other = copy.copy(self)
        other.draws = self.new_draws()
        return other


class _EarlyStep(Staged):
    """A step before the last, whose results nobody but the loop sees."""

    def paths(self) -> Sequence[tuple[int, int]]:
        return ()


class CapturedStep:
    """Of the operands, the first `carried` are the carry, and the next `scanned` the x."""

    has_a_predicate = False  # as its first carry, which says whether to take the step

    def __init__(self, binding: Binding, tensors: Sequence[Tensor], visible: int, scanned: int) -> None:
        self.captured = captured = binding.captured
        self._call, self._wiring = _StepCall(binding, tensors), _Wiring.of(captured, visible, scanned)
        self.visible = visible  # how much of the carry is the user's
        self.carried, self.scanned = visible + len(captured.written), scanned
        operands = self.operands_among(tensors)
        self.operands = [meta_of(operand).packed() for operand in operands]
        pool: list[Any] = [*self.operands, *captured.graph.results, *self.operands[visible : self.carried]]
        self.outputs: list[Meta] = [pool[at].packed() for at in self._wiring.outputs]
        self.requires_grad = [operand.requires_grad for operand in operands]
        self.graph, self.generators = captured.graph, binding.guard.generators
        self.new_draws = self._call.new_draws
        # `torch.autograd.grad` fails on what is not tracked.
        self.depends_on_tracking = self.graph.draws_by_tracking or bool(captured.differentiated)

    def operands_among(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensors[at] for at in self._wiring.tensors]

    def operand_of(self, index: int) -> int:
        """Which operand an input of its graph is."""
        return self._wiring.inputs[index]

    def split(self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Into the carry, the x, and the shared ones."""
        end = self.carried + self.scanned
        return list(operands[: self.carried]), list(operands[self.carried : end]), list(operands[end:])

    # What the capture has shown.

    @cached_property
    def result_indices(self) -> list[int | None]:
        """For each output: which result of the captured function it is. None for one that is an operand."""
        return [None if at < len(self.operands) else at - len(self.operands) for at in self._wiring.outputs]

    @cached_property
    def handed_on(self) -> dict[int, int]:
        """By the index of an output that is an operand: which one."""
        return {i: at for i, at in enumerate(self._wiring.outputs) if at < len(self.operands)}

    @cached_property
    def reaches(self) -> list[set[int]]:
        """For each output, the operands that its gradient flows to."""
        return [
            {self.handed_on[i]}
            if result is None
            else {self._wiring.inputs[j] for j in self.captured.reaches[result]}
            for i, result in enumerate(self.result_indices)
        ]

    @property
    def outputs_require_grad(self) -> list[bool]:
        return [
            self.requires_grad[self.handed_on[i]] if result is None else result not in self.captured.constant
            for i, result in enumerate(self.result_indices)
        ]

    @property
    def differentiated(self) -> list[int]:
        """The operands that a `torch.autograd.grad` inside is asked for."""
        return [self._wiring.inputs[i] for i in self.captured.differentiated]

    @cached_property
    def paths(self) -> list[tuple[int, int]]:
        """As `Program.paths`, for a loop's results. The ys are stacked anew, so nothing comes from them."""
        results, paths = [at - len(self.operands) for at in self._wiring.outputs], set(self.captured.paths)
        is_path = lambda i, j: (results[i], results[j]) in paths or (results[i] == results[j] and i < j)
        return [(i, j) for i in range(self.visible) for j in range(len(results)) if is_path(i, j)]

    @property
    def is_saved(self) -> list[bool]:
        """Whether plain autograd would save each operand. A carry is captured as some later step finds it."""
        saved = set(compress(self._wiring.inputs, self.captured.is_saved))
        return [at >= self.carried and at in saved for at in range(len(self.operands))]

    def to_save(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The loop's inputs among the tensors of its call, as an autograd node may take them."""
        inputs = [
            tensor.clone() if tensor.is_inference() else tensor for tensor in self.operands_among(tensors)
        ]
        for i, group, is_certain in self.captured.shards:
            check_shards([inputs[self._wiring.inputs[i]]], group, is_certain)
        for i, at in enumerate(self._wiring.inputs):
            is_hidden = self._wiring.tensors[at] >= self.visible + self.scanned
            if is_hidden and at not in self.handed_on.values():
                inputs[at] = to_save(self.captured, i, inputs[at])
        return inputs

    # Its derivatives.

    def around(self, fn: Function) -> Function:
        """The step, from the captured function."""
        return self._wiring.around(fn)

    def __call__(self, operands: Sequence[Tensor], is_last: bool) -> list[Tensor]:
        """Take one step under the active transforms."""
        carry, x, shared = self.split(operands)
        # All steps share a graph only if their inputs are laid out alike, below a vmap too.
        copies = lambda tensor: self._reads_offsets or any(map(functorch.is_batched, functorch.layers(tensor)))
        x = [tensor.clone(memory_format=torch.contiguous_format) if copies(tensor) else tensor for tensor in x]
        program = (Staged if is_last else _EarlyStep)(self._call.anew() if self.graph.draws else self._call)
        step = self.around(partial(call, program))
        return step([*(tensor.contiguous() for tensor in (*carry, *x)), *shared])  # type: ignore[return-value]

    @cached_property
    def _reads_offsets(self) -> bool:
        return bool(self.graph.offsets) or any(nodes.IN_REGION in node.meta for node in self.graph.nodes)

    def traced(self, nest: Nest, metas: Sequence[Meta]) -> Traced | None:
        """One derivative of the step. None if it cannot be captured."""
        if has(nest, Transposed) and self._call.has_moved_on():
            return None
        return self._cached(nest, metas, lambda: trace_whole(self._call, nest, metas, self.around))

    def halves(self, nest: Nest, metas: Sequence[Meta], counts: tuple[int, int]) -> Traced | None:
        """As `trace_halves`."""
        if self._call.recomputes_all:
            return None
        return self._cached(nest, metas, lambda: trace_halves(self._call, nest, metas, counts, self.around))

    def _cached(
        self, nest: Nest, metas: Sequence[Meta], make: Callable[[], Traced | Uncapturable]
    ) -> Traced | None:
        """A failure is not reported, since the loop then calls the step, which says why."""
        binding, layouts = self._call.binding, [meta[:4] for meta in metas]
        key = type(self), self.visible, self.scanned, *layouts
        traced = binding.cached(binding.root.then(*nest), key, lambda i: metas[i].offset, make)
        return traced if isinstance(traced, Traced) else None


class StepFunction(NamedTuple):
    """A step that may be captured, because it is jitted or is met during a capture."""

    fn: Callable[..., Any]
    cache: Cache
    fallback: Fallback | None  # None for a plain step, which an outer capture takes unrolled too
    kind: type[CapturedStep] = CapturedStep

    @classmethod
    def of(cls, step: Callable[..., Any], allows_logs: bool = False) -> "StepFunction | None":
        """None if it is not jitted and is outside any capture, or if its ops must be seen."""
        with traced_by(None):
            inner, region = split_caller(step, InRegion)  # a rolled loop recomputes its step in any case
            fn, jit = split_jit(step if region is None or region.verify else inner)
        if who_must_see_each_op() is not None or (jit is not None and jit.verifies):
            return None
        outer = outer_options()
        if jit is not None and not (outer and outer.budget):
            return cls(fn, jit.cache, jit.cache.fallback)
        return None if outer is None else cls.in_a_capture(step if jit is None else fn, allows_logs)

    @classmethod
    def in_a_capture(cls, step: Callable[..., Any], allows_logs: bool) -> "StepFunction":
        outer = outer_options()
        assert outer is not None
        options = Options(outer.backend, outer.budget and outer.budget.part(_STEP_SHARE), allows_logs)
        return cls(step, Cache(options, None, Fallback(is_forbidden=False)), None)

    @classmethod
    def outside_jit(cls, step: Callable[..., Any], allows_logs: bool = True) -> "StepFunction | None":
        """For a plain step that must be captured even so. None if its ops must be seen."""
        with traced_by(None):
            key = code_of(step), allows_logs
        cache = _caches.get_or_make(key, lambda: PassingCache(Options("eager", None, allows_logs)))
        return None if who_must_see_each_op() else cls(step, cache, cache.fallback)

    def capture(
        self, carry: Any, x: Any, carried: int, scanned: int
    ) -> tuple[CapturedStep, list[Tensor]] | None:
        """With its hidden inputs. The examples have `carried` and `scanned` tensors."""
        arguments = Arguments(self.fn, (carry, x), {})
        if type(bound := self.fn) is partial:  # its tensors are arguments then, so no cache holds on to them
            arguments = Arguments(_bound_step, (carry, x, bound.func, bound.args, bound.keywords), {})
        if (found := self.cache.find(arguments, may_fill=False)) is None:
            return None
        check_derivable(found.binding.captured)
        if len(found.binding.captured.returned) < carried:
            return None  # the unrolled loop will say what is wrong
        return self.kind(found.binding, found.tensors, carried, scanned), found.tensors[carried + scanned :]

    def fall_back(self, unrolled: Callable[[], T], failure: Uncapturable | None) -> T:
        if self.fallback is None or failure is None:
            return unrolled()
        name = name_of(getattr(self.fn, "func", self.fn))
        return self.fallback.run(unrolled, failure, f"the scan of {name} cannot be rolled")


def code_of(fn: Any) -> Hashable:
    """The same for all the closures that one piece of source makes."""
    if type(fn) is partial:
        return code_of(fn.func), *map(code_of, filter(callable, fn.args))
    inner = inspect.unwrap(fn) if inspect.isfunction(fn) else fn
    code: Hashable = getattr(inner, "__code__", None) or id(type(inner))
    return code


def outer_budget() -> GraphBudget | None:
    """That of the capture in which a loop is met."""
    return None if (options := outer_options()) is None else options.budget


def _bound_step(carry: Any, x: Any, fn: Callable[..., Any], args: Any, keywords: Any) -> Any:
    return fn(*args, carry, x, **keywords)
