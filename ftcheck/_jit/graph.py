"""A captured graph as something to call: op by op, compiled, or as one op of an outer graph or tape."""

import hashlib
import math
import os
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, fx

from ftcheck._guard.signature import meta_of
from ftcheck._guard.watch import traced_by
from ftcheck._jit.callees import CALL, DRAW, by_digest, call_as_an_op
from ftcheck._jit.compiler.check import Checked, Reference, Run, fall_back, summary_of
from ftcheck._jit.passes import nodes, segments
from ftcheck._jit.passes.draws import isolate_draws
from ftcheck._jit.passes.fit import fit
from ftcheck._jit.passes.fuse import fuse
from ftcheck._jit.passes.hazards import avoid_hazards
from ftcheck._jit.passes.layouts import inputs_read_by_offset, laid_out, pin_layouts
from ftcheck._jit.passes.products import rewrite_products
from ftcheck._jit.passes.values import Values
from ftcheck._jit.watch import Options, current_watch
from ftcheck._plan import evict
from ftcheck._program.program import Results
from ftcheck._tape import scopes
from ftcheck._tape.ops.settings import all_flags
from ftcheck._torch import ops
from ftcheck._torch.compilers import tracing
from ftcheck._torch.dispatch import is_tracing, without_transforms
from ftcheck._torch.ops import aten
from ftcheck._torch.tensors import with_counter
from ftcheck._util.interrupts import clean_interrupts
from ftcheck.errors import RematError

BACKENDS = ("eager", "inductor")

LOCK = threading.RLock()  # neither torch's tracer nor its compiler is thread-safe, and a capture swaps state
if sys.platform != "win32":  # a child that was forked during a capture would keep its fakes, and the lock
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)

_SLACK = 1 / 32  # of a budget that has been planned in full, for the copies that a check makes


class Graph:
    """Equal graphs are one object, so that they compile once. Make one with `graph_of`."""

    def __init__(
        self, module: fx.GraphModule, options: Options, present: list[bool], digest: str, name: str
    ) -> None:
        graph = module.graph
        self.module, self.options, self.digest, self._present = module, options, digest, present
        self.name = name  # that of the first function to have it
        inputs, outputs = nodes.inputs_of(graph), nodes.outputs_of(graph)
        self.inputs = [meta_of(node.meta["val"]) for node in inputs]
        self._outputs = [meta_of(node.meta["val"]) for node in outputs]
        self.offsets = {i: self.inputs[i].offset for i in inputs_read_by_offset(graph)}
        self.draws: tuple[object, ...] = tuple(
            [_describe_draw(node) for node in graph.nodes if nodes.draws(node)]
        )
        self.callees = [by_digest[node.args[0]] for node in graph.nodes if node.target in (CALL, DRAW)]
        self._aliased = nodes.aliased(outputs, inputs)
        storages = [nodes.storage_of(node) for node in outputs]
        self._same_storage = [(i, storages.index(storages[i])) for i in self._aliased]
        self._written = nodes.written_inputs(graph)
        has_effects = self._written or any(map(nodes.has_effect, graph.nodes))
        # A fake kernel does not know how large its workspace is, and a real one makes it only in grad mode.
        self._has_workspace = any(ops.makes_a_workspace(node.target) for node in graph.nodes)
        self._can_be_an_op = bool(inputs and outputs) and not (
            has_effects or self.offsets or self._has_workspace
        )
        remaining = iter(self._outputs)
        self.results = [next(remaining) if is_present else None for is_present in present]
        self.devices = {each.device for each in (*self.inputs, *self._outputs)}

    @property
    def graph(self) -> "Graph":
        return self

    @cached_property
    def draws_by_level(self) -> bool:
        """Whether the function may draw otherwise under torch.func, where a dropout mask is contiguous."""
        return any(
            bool(by_digest[node.args[0]].draws)
            if node.target is DRAW
            else not all(map(Tensor.is_contiguous, nodes.tensors_of(node)))
            for node in self.module.graph.nodes
            if nodes.draws(node)
        )

    @cached_property
    def has_fused_dropout(self) -> bool:
        """Under a vmap, that kernel gives way to one that draws another mask."""
        return any(node.target is aten.native_dropout.default for node in self.module.graph.nodes)

    @cached_property
    def has_a_drawing_loop(self) -> bool:
        return any(node.target is DRAW for node in self.module.graph.nodes)

    @cached_property
    def can_run_twice(self) -> bool:
        return not any(map(_runs_once, self.module.graph.nodes))

    def fits(self, inputs: Sequence[Tensor]) -> bool:
        return all(inputs[i].storage_offset() == offset for i, offset in self.offsets.items())

    def __call__(self, inputs: Sequence[Tensor], keep_aliases: bool = False) -> Results:
        region, in_capture = scopes.current_region(), is_tracing()
        with without_transforms():
            if region is None and not in_capture:
                outputs = self.compiled(*inputs)
            elif (
                not self._can_be_an_op or keep_aliases or (region and region.selective) or self._joins_a_plan()
            ):
                with traced_by(None):
                    outputs = self.op_by_op(*inputs)  # so that a policy or a planner sees its ops
            else:
                outputs = call_as_an_op(self, inputs)
        # The graph has no `detach` left, so an output may be an input itself.
        detached = iter([each.detach() if each.requires_grad else each for each in outputs])
        return [next(detached) if present else None for present in self._present]

    @cached_property
    def op_by_op(self) -> Run:
        return self._as_python(pin_layouts(self.module.graph))

    def _as_python(self, graph: fx.Graph) -> Run:
        forward: Any = fx.GraphModule(self.module, graph).forward
        forward.__globals__["__name__"] = __name__  # so that its lines are not taken for the user's
        return torch.enable_grad()(forward) if self._has_workspace else forward  # type: ignore[no-any-return]

    @cached_property
    def compiled(self) -> Run:
        is_empty = all(node.op != "call_function" for node in self.module.graph.nodes)
        is_eager = self.options.backend == "eager" or self._has_workspace
        if is_empty or (is_eager and self.options.budget is None):
            return self.op_by_op
        with clean_interrupts(), LOCK, tracing.outside_everything(), torch.no_grad():
            # A compiler's own order of ops may need more, so it gets the whole only with room to spare.
            fitted, room = self._fitted(margin=1 if is_eager else 2)
            plain = self.op_by_op if fitted is None else self._as_python(fitted)
            if is_eager or (fitted is not None and not self.can_run_twice):
                return plain
            if not self.can_run_twice:
                return self._as_python(
                    segments.between(pin_layouts(self.module.graph), _runs_once, self._segment)
                )
            return self._checked(fitted, plain, room - sum(self.inputs[i].nbytes for i in self._written))

    def _fitted(self, margin: int) -> tuple[fx.Graph | None, float]:
        """The graph with the repeats that its budget needs, if any, and the bytes that are left for a check."""
        if (budget := self.options.budget) is None:
            return None, math.inf
        values = self._values(1)
        spare = budget.limit - margin * evict.unplanned(values.problem)[1]
        fitted = pin_layouts(fit(values, self.module.graph, budget, self._values)) if spare < 0 else None
        return fitted, max(spare, _SLACK * budget.limit)

    def _checked(self, fitted: fx.Graph | None, plain: Run, room: float) -> Run:
        if room < 0:
            fall_back(
                self.name, "to check it takes copies of the inputs that it writes, which exceed the budget"
            )
            return plain
        try:
            compiled = self.unchecked if fitted is None else self._as_python(fuse(fitted, self._kernel))
        except FileNotFoundError as error:
            raise RematError(
                'jit: backend="inductor" needs a C++ compiler, and found none that works. Install g++, '
                'point the CXX environment variable at one, or use backend="eager".'
            ) from error
        except Exception as error:
            fall_back(self.name, f"to compile it raised {summary_of(error)}")
            return plain
        graph, dtypes = fitted or pin_layouts(self.module.graph), [meta.dtype for meta in self._outputs]
        return Checked(compiled, Reference(self.name, self.module, graph, plain, self._written, room, dtypes))

    @cached_property
    def unchecked(self) -> Run:
        graph = avoid_hazards(rewrite_products(self.module.graph), self._outline)
        graph = isolate_draws(graph, self._outline) if self.draws else graph
        run = tracing.inductor(
            fx.GraphModule(self.module, graph), lambda: [each.empty() for each in self.inputs]
        )
        count, pairs = len(self._outputs), [(i, first) for i, first in self._same_storage if i != first]

        def with_shared_counters(*inputs: Tensor) -> list[Tensor]:
            outputs = list(run(*inputs)[:count])
            for i, first in pairs:  # or autograd would miss a write to a result that is also a residual
                outputs[i] = with_counter(outputs[i], outputs[first])
            return outputs

        return with_shared_counters if pairs or self.draws else run

    def _kernel(self, part: fx.Graph) -> Callable[[Sequence[Tensor]], Sequence[Tensor]]:
        """A run of pointwise ops. Op by op it could exceed the budget, so only the whole graph is checked."""
        kernel = graph_of(self.module, part, Options(self.options.backend), self.name)
        return lambda inputs, run=kernel.unchecked: kernel.as_promised(run(*inputs))  # type: ignore[misc]

    def _segment(self, part: fx.Graph) -> Callable[[Sequence[Tensor]], Sequence[Tensor]]:
        segment = graph_of(self.module, part, self.options, self.name)
        _ = segment.compiled  # now, while no memory is held
        return lambda inputs: segment.compiled(*inputs)

    def _values(self, growth: float) -> Values:
        return Values(self.module.graph, partial(_extra, growth))

    def memory(self, growth: float) -> tuple[int, int]:
        peak = evict.unplanned(self._values(1).problem)[1]  # its own budget, if any, does not grow
        return peak if self.options.budget is None else min(peak, self.options.budget.limit), 0

    def _joins_a_plan(self) -> bool:
        """Whether it is being captured under a budget, and has no tighter one of its own."""
        outer, own = None if (watch := current_watch()) is None else watch.options.budget, self.options.budget
        return outer is not None and (own is None or own.limit >= outer.limit)

    def _outline(self, graph: fx.Graph, part: fx.Graph, inputs: list[fx.Node]) -> fx.Node:
        self.callees.append(callee := graph_of(self.module, part, Options("eager"), self.name))
        return graph.call_function(CALL, (callee.digest, inputs))

    def as_an_op(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self.as_promised(self.compiled(*inputs))

    def as_promised(self, results: Sequence[Tensor]) -> list[Tensor]:
        outputs = [each.resolve_conj().resolve_neg() for each in results]
        for i in self._aliased:
            outputs[i] = outputs[i].clone()
        return [laid_out(each, stride) for each, stride in zip(outputs, self._op_strides, strict=True)]

    @cached_property
    def _op_strides(self) -> list[tuple[int, ...]]:
        return [each.dense_stride() for each in self._outputs]

    def fake_results(self) -> list[Tensor]:
        pairs = zip(self._outputs, self._op_strides, strict=True)
        return [meta._replace(stride=stride, offset=0).empty() for meta, stride in pairs]


def _runs_once(node: Any) -> bool:
    """Whether a check must not repeat it: a custom op may have any effect, and a loop may take hours."""
    if node.target in (CALL, DRAW):
        return not (isinstance(callee := by_digest[node.args[0]], Graph) and callee.can_run_twice)
    return isinstance(node.target, ops.Op) and nodes.is_opaque(node)


def _extra(growth: float, node: fx.Node) -> tuple[int, int] | None:
    return by_digest[node.args[0]].memory(growth) if node.target in (CALL, DRAW) else None  # type: ignore[index]


def _describe_draw(node: Any) -> tuple[object, ...]:
    if node.target is DRAW:
        return by_digest[node.args[0]].draws
    layouts = [(each.dtype, each.shape, each.stride()) for each in nodes.tensors_of(node)]
    return str(node.target.overloadpacket).rstrip("_"), *layouts


def _constant(value: Any) -> object:
    if isinstance(value, Tensor):
        with tracing.outside_everything():
            return value.dtype, value.device, value.shape, value.tolist()
    return id(value)  # its graph keeps it alive


def graph_of(root: fx.GraphModule, graph: fx.Graph, options: Options, name: str) -> Graph:
    """`root` has the constants that `graph` names. None may stand among its outputs."""
    graph, outputs = nodes.copied(graph), nodes.outputs_of(graph)
    graph.output_node().args = ([node for node in nodes.outputs_of(graph) if node is not None],)
    module, present = fx.GraphModule(root, graph), [node is not None for node in outputs]
    constants = [_constant(getattr(module, node.target)) for node in graph.nodes if node.op == "get_attr"]
    inputs = [meta_of(node.meta["val"])._replace(requires_grad=False) for node in nodes.inputs_of(graph)]
    offsets = inputs_read_by_offset(graph)
    inputs = [each if i in offsets else each._replace(offset=0) for i, each in enumerate(inputs)]
    # The digest goes into outer graphs, and so into the keys of Inductor's cache, which outlives the process.
    contents = (
        module.code,
        constants,
        inputs,
        present,
        options.backend,
        options.budget,
        torch.get_default_dtype(),
        options.backend == "inductor" and [flag.get() for flag in all_flags()],
    )
    digest = hashlib.sha256(repr(contents).encode()).hexdigest()[:24]
    found = by_digest.get(digest) or by_digest.setdefault(digest, Graph(module, options, present, digest, name))
    assert isinstance(found, Graph)
    return found
