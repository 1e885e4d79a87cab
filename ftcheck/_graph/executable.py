"""A graph with its options, as something to call. It lowers the graph once, and checks what Inductor makes."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor, fx

from ftcheck._graph import lowering
from ftcheck._graph.callees import CALL, by_digest, call_as_an_op
from ftcheck._graph.compiler.check import Checked, Reference, fall_back, summary_of
from ftcheck._graph.graph import Graph, digest_of, graph_of, runs_once
from ftcheck._graph.lock import LOCK
from ftcheck._graph.lowering import Lowered
from ftcheck._graph.options import Options, Share
from ftcheck._graph.passes import segments
from ftcheck._graph.passes.fuse import fuse
from ftcheck._graph.passes.layouts import laid_out, pin_layouts
from ftcheck._guard.code.frames import traced_by
from ftcheck._program.meta import Meta
from ftcheck._program.program import Results
from ftcheck._tape import scopes
from ftcheck._tape.ops.settings import all_flags
from ftcheck._torch.compilers import tracing
from ftcheck._torch.compilers.inductor import NoCompiler
from ftcheck._torch.dispatch import is_tracing, without_transforms
from ftcheck._util.interrupts import clean_interrupts
from ftcheck._util.ranks import agreed, channel_of
from ftcheck._util.state import no_collections
from ftcheck.errors import RematError

_tokens = itertools.count()


class Executable:
    """Equal ones are one object, so that they compile once. Make one with `executable_of`."""

    def __init__(self, graph: Graph, options: Options, digest: str) -> None:
        self.graph, self.options, self.digest = graph, options, digest
        self.draws, self.can_run_twice = graph.draws, graph.can_run_twice
        self._parts: list[Executable] = []  # those that its compiled code names by their digests
        self._smaller: dict[float, Executable] = {}
        self._token, self._together = str(next(_tokens)), dict[str, Lowered]()  # by the tokens of all ranks

    def __call__(self, inputs: Sequence[Tensor], outer: Options | None, keep_aliases: bool = False) -> Results:
        """Run it, or record it in the region or the capture around it. `outer` is how that one captures."""
        region = scopes.current_region()
        for group in self.graph.groups:
            channel_of(group).expect()
        with without_transforms():
            if region is None and not is_tracing():
                outputs = self.compiled(*inputs)
            elif keep_aliases or (region and region.selective) or self._must_show_its_ops(outer):
                with traced_by(None):
                    outputs = self.op_by_op(*inputs)
            else:
                outputs = call_as_an_op(self, inputs)
        # The graph has no `detach` left, so an output may be an input itself.
        detached = iter([output.detach() if output.requires_grad else output for output in outputs])
        return [meta and next(detached) for meta in self.graph.results]

    def _must_show_its_ops(self, outer: Options | None) -> bool:
        """It joins the plan of an outer budget, unless it has a tighter one of its own."""
        theirs, own = outer and outer.budget, self.options.budget
        joins_a_plan = theirs is not None and (own is None or own.limit >= theirs.limit)
        return joins_a_plan or not self.graph.can_be_an_op

    @property
    def _is_eager(self) -> bool:
        return self.options.backend == "eager" or self.graph.has_workspace

    @cached_property
    def _planned(self) -> lowering.Planned:
        assert self.options.budget is not None
        return lowering.within(self.graph, self.options.budget, is_compiled=not self._is_eager)

    @cached_property
    def peak(self) -> int:
        """The most bytes that a run takes, its results included. Without a budget, that is op by op."""
        return lowering.peak_of(self.graph) if self.options.budget is None else self._planned.peak

    def aiming_at(self, part: float) -> "Executable":
        """The same graph within this part of its budget, or else in as little as it can."""
        if (budget := self.options.budget) is None:
            return self
        if part not in self._smaller:
            options = self.options._replace(budget=budget.part(part)._replace(is_firm=False))
            self._smaller[part] = executable_of(self.graph, options)
        return self._smaller[part]

    @cached_property
    def op_by_op(self) -> Lowered:
        return lowering.as_python(self.graph, self.graph.module.graph)

    @cached_property
    def compiled(self) -> Lowered:
        """By its back end, and within its budget."""
        if self.options.budget is None:
            return self._lowered(lambda: None)
        return self._run_together if self.graph.groups else self._lowered(lambda: self._planned)

    def _run_together(self, *inputs: Tensor) -> Sequence[Tensor]:
        """Any rank may have captured a new graph since the last call, so each call asks which they all have."""
        graph, budget = self.graph, self.options.budget
        assert budget is not None
        key = agreed(graph.groups, "is about to run a graph under a budget", self._token, digest_of)
        plan = partial(lowering.within, graph, budget, not self._is_eager, together=True)
        if key not in self._together:
            self._together[key] = self._lowered(plan)
        return self._together[key](*inputs)

    def _lowered(self, plan: Callable[[], lowering.Planned | None]) -> Lowered:
        graph, is_eager = self.graph, self._is_eager
        if all(node.op != "call_function" for node in graph.nodes) or (
            is_eager and self.options.budget is None
        ):
            return self.op_by_op
        with clean_interrupts(), LOCK, no_collections(), tracing.outside_everything(), torch.no_grad():
            fitted, room = None, math.inf if (planned := plan()) is None else planned.room
            if planned is not None and planned.fitted is not None:
                fitted, _, part = planned.fitted
                for callee in graph.callees:
                    callee.keep_to(part)
            plain = self.op_by_op if fitted is None else lowering.as_python(graph, fitted)
            if is_eager or (fitted is not None and not graph.can_run_twice):
                return plain
            if not graph.can_run_twice:
                cut = segments.between(graph.module.graph, runs_once, self._segment)
                return lowering.as_python(graph, cut)
            return self._checked(fitted, plain, room - sum(graph.inputs[i].nbytes for i in graph.written))

    def _checked(self, fitted: fx.Graph | None, plain: Lowered, room: float) -> Lowered:
        graph = self.graph
        if room < 0:
            fall_back(
                graph.name, "to check it takes copies of the inputs that it writes, which exceed the budget"
            )
            return plain
        try:
            compiled = (
                self.unchecked if fitted is None else lowering.as_python(graph, fuse(fitted, self._kernel))
            )
        except NoCompiler as error:
            raise RematError(
                'jit: backend="inductor" needs a C++ compiler, and found none that works. Install g++, '
                'point the CXX environment variable at one, or use backend="eager".'
            ) from error
        except Exception as error:
            fall_back(graph.name, f"to compile it raised {summary_of(error)}")
            return plain
        return Checked(compiled, Reference(graph, pin_layouts(fitted or graph.module.graph), plain, room))

    @cached_property
    def unchecked(self) -> Lowered:
        def outline(outer: fx.Graph, part: fx.Graph, inputs: list[fx.Node]) -> fx.Node:
            return outer.call_function(CALL, (self._part(part, Options("eager")).digest, inputs))

        return lowering.by_inductor(self.graph, outline, has_scratch=self.options.budget is None)

    def _part(self, part: fx.Graph, options: Options) -> "Executable":
        self._parts.append(executable_of(graph_of(self.graph.module, part, self.graph.name), options))
        return self._parts[-1]

    def _kernel(self, part: fx.Graph) -> Callable[[Sequence[Tensor]], Sequence[Tensor]]:
        """A run of pointwise ops. Op by op it could exceed the budget, so only the whole graph is checked."""
        kernel = self._part(part, Options(self.options.backend))
        run = kernel.unchecked
        return lambda inputs: kernel.as_promised(run(*inputs))

    def _segment(self, part: fx.Graph) -> Callable[[Sequence[Tensor]], Sequence[Tensor]]:
        run = self._part(part, self.options).compiled  # now, while no memory is held
        return lambda inputs: run(*inputs)

    # As a `Callee`.

    def as_an_op(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self.as_promised(self.compiled(*inputs))

    def as_promised(self, results: Sequence[Tensor]) -> list[Tensor]:
        outputs = [result.resolve_conj().resolve_neg() for result in results]
        for i in self.graph.aliases:
            outputs[i] = outputs[i].clone()
        return [laid_out(output, meta.stride) for output, meta in zip(outputs, self.op_results, strict=True)]

    @cached_property
    def op_results(self) -> list[Meta]:
        return [meta._replace(stride=meta.dense_stride(), offset=0) for meta in self.graph.outputs]

    def memory(self, share: Share) -> tuple[int, int]:
        return self.peak, 0

    def keep_to(self, part: float) -> None:
        """Its budget is its own."""


def executable_of(graph: Graph, options: Options) -> Executable:
    # The digest goes into outer graphs, and so into the keys of Inductor's cache, which outlives the process.
    flags = [flag.get() for flag in all_flags() if options.backend == "inductor"]
    digest = digest_of(graph.digest, options.backend, options.budget, flags)
    found = by_digest.get(digest) or by_digest.setdefault(digest, Executable(graph, options, digest))
    assert isinstance(found, Executable)
    return found
