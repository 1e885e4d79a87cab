"""The first capture of a function: what it reads, writes and returns, and its plain graph."""

import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from ftcheck._graph.effects import EFFECT
from ftcheck._graph.executable import Executable, executable_of
from ftcheck._graph.graph import Graph, graph_of
from ftcheck._graph.options import Options
from ftcheck._graph.passes import nodes
from ftcheck._guard.code.frames import traced_by
from ftcheck._guard.failures import Uncapturable
from ftcheck._guard.guard import Guard
from ftcheck._guard.reads import Reads
from ftcheck._guard.signature import atom_key, is_plain, signature_of
from ftcheck._guard.writes import Fill, holds_a_fake
from ftcheck._jit.arguments import Arguments, Settings
from ftcheck._jit.capture.trace import Trace
from ftcheck._jit.capture.watch import CaptureWatch, current_watch
from ftcheck._program.edges import Edges, extent
from ftcheck._program.meta import Meta, meta_of
from ftcheck._program.program import Outcome, Results
from ftcheck._program.shards import shards_in
from ftcheck._tape.scopes import name_of
from ftcheck._torch.compilers import tracing
from ftcheck._util.trees import Flat, is_inexact
from ftcheck.errors import RematError


@dataclass(eq=False)
class Captured:
    """What all calls share whose arguments and state no executed line could tell apart.

    A call's *tensors* are those in its arguments, and then the hidden ones that its guard finds. The program's
    *inputs* are the distinct ones that some op touches. Its *results* are the outputs that are not among the
    tensors, and then the new values of the inputs that it writes.
    """

    executable: Executable  # it writes in place, and so has no new values among its results
    settings: Settings
    reads: Reads
    fingerprint: list[Hashable]
    by_identity: list[Any]  # keeps the ids in the fingerprint taken
    roots: Sequence[Any] | None  # set if an object is returned, which must then be the caller's own
    signature: Hashable  # of the tensors
    output: Flat
    returned: list[int | None]  # for each output: which tensor it is, if it is one
    inputs: list[int]  # for each input: which tensor it is
    input_of: list[int | None]  # the reverse
    requires_grad: list[bool]  # of each input
    is_saved: list[bool]  # whether plain autograd would save it
    parameters: list[int]  # these four list inputs
    written: list[int]
    unreached: list[int]  # by plain autograd
    differentiated: list[int]  # by a `torch.autograd.grad` inside
    shards: list[tuple[int, str, bool]]  # the inputs that lead to a shard, as `check_shards` takes them
    aliased: list[int]  # these four list results
    picked: list[int]  # copies of a part of an input, which without jit would be views
    constant: list[int]
    reaches: list[set[int]]  # for each result, the inputs that its gradient flows to
    new_leaves: dict[int, tuple[bool, bool]]  # whether it is a parameter, and whether it needs a gradient
    answers: list[bool]  # that it got for `requires_grad`
    edges: Edges
    paths: list[tuple[int, int]]  # as `Program.paths`
    has_custom_backward: bool  # so the user's Python runs in the backward pass
    obstacle: tuple[str, str] | None = None  # why it cannot be called again for a derivative, and the cure

    @cached_property
    def graph(self) -> Graph:
        return self.executable.graph

    @property
    def options(self) -> Options:
        return self.executable.options

    @property
    def is_tracked(self) -> bool:
        """Whether plain autograd follows some result."""
        return len(self.constant) < len(self.graph.results) + len(self.written) and any(self.requires_grad)

    def admits(self, guard: Guard) -> bool:
        is_the_callers = self.roots is None or all(map(operator.is_, self.roots, guard.roots))
        return is_the_callers and not self.reads.is_personal and guard.fingerprint == self.fingerprint

    def results_of(self, output: Any, inputs: Sequence[Tensor]) -> Results:
        """From what a later call of the function has returned."""
        flat = Flat(output, "output")
        if flat.spec != self.output.spec or flat.indices != self.output.indices:
            raise RematError("jit: fn returned another structure when it was called again for a derivative")
        results = [tensor for tensor, at in zip(flat.tensors, self.returned, strict=True) if at is None]
        return [*results, *(inputs[i] for i in self.written)]

    def output_of(self, results: Results, tensors: Sequence[Tensor]) -> Any:
        for i, (is_parameter, requires_grad) in self.new_leaves.items():
            leaf = results[i].detach()  # type: ignore[union-attr]
            results[i] = nn.Parameter(leaf, requires_grad) if is_parameter else leaf.requires_grad_()
        remaining = iter(results)
        return self.output.rebuild([next(remaining) if at is None else tensors[at] for at in self.returned])


class _Faked(NamedTuple):
    """A tensor that the function was given or has reached, and what stands for it."""

    tensor: Tensor
    meta: Meta
    fake: Tensor
    node: fx.Node


class FirstCapture:
    """Makes a `Captured`."""

    def __init__(self, arguments: Arguments, options: Options, may_fill: bool) -> None:
        """With `may_fill`, the function may fill a memo. That is taken back, and `fills` can do it again."""
        self._arguments, self._options, self._reads = arguments, options, Reads()
        self._trace = Trace(tensor.device for tensor in arguments.tensors)
        self._inputs: dict[int, _Faked] = {}  # by the id of the tensor, and by that of its fake
        self.fills: list[Fill] | None = [] if may_fill else None

    def run(self) -> tuple[Captured, Guard]:
        self._trace.run(self._call, is_first=True)
        for index, leaf in enumerate(self._output.leaves):
            if index not in self._output.indices and holds_a_fake(leaf):
                path, name = self._output.path(index), type(leaf).__name__
                raise Uncapturable(
                    f"{path} is a {name} that holds tensors", "Return a pytree, or register the class."
                )
        for name in self._new_objects:
            raise Uncapturable(f"fn returns a new {name}, which all calls would share", "Return a pytree.")
        guard = Guard(self._reads, self._arguments.reachable)
        inputs = [self._inputs.get(id(tensor)) for tensor in (*self._arguments.tensors, *guard.tensors())]
        if (outer := current_watch()) is not None:  # an outer capture swaps those for fakes of its own
            outer.absorb(self._reads)
            guard = Guard(self._reads, self._arguments.reachable)
        return self._summary(inputs, guard), guard

    def _fake_of(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._inputs:
            fake = self._trace.new_input(meta := meta_of(tensor))
            self._inputs[id(tensor)] = self._inputs[id(fake)] = _Faked(
                tensor, meta, fake, self._trace.inputs[-1]
            )
            if tracing.is_parameter(tensor):
                tracing.pose_as_parameter(fake)
        return self._inputs[id(tensor)].fake

    def _call(self) -> Outcome:
        arguments = self._arguments
        watch = CaptureWatch(self._reads, self._fake_of, self._trace.generators.add, self._options, True)
        given = arguments.rebuild([self._fake_of(tensor) for tensor in arguments.tensors], arguments.roots)
        before = Flat(given, "arguments")
        watch.walk.words.update(leaf for leaf in before.leaves if type(leaf) is str)
        try:
            with watch.following(arguments.reachable, self.fills):
                with arguments.settings.restored():
                    self._output = Flat(arguments.roots[0](*given[0], **given[1]), "output")
                with traced_by(None):
                    self._answers = list(self._trace.calls.answers)
                    self._results = [
                        tensor for tensor in self._output.tensors if id(tensor) not in self._inputs
                    ]
                    self._edges = Edges.of(self._results)
                    self._has_rules = watch.read_ahead()
                has_hooks = not self._reads.attributes.isdisjoint(("register_hook", "register_prehook"))
                self._is_custom = has_hooks or self._edges.has_custom_node or watch.has_met_a_custom_function()
                if self._is_custom:
                    self._try_the_backward()
        finally:  # a fake lacks them, so this may be why the function failed
            for faked in self._inputs.values():
                if names := self._reads.attributes.intersection(tracing.attributes_of(faked.tensor)):
                    raise Uncapturable(
                        f"fn reads the attribute `{min(names)}` of a tensor", "Pass it as an argument."
                    )
        after = Flat(given, "arguments")
        if after.spec != before.spec or not all(map(operator.is_, after.leaves, before.leaves)):
            raise Uncapturable("fn changes a container among its arguments, which a graph cannot", "Return it.")
        self._check_tensors()
        others = [leaf for leaf in self._output.leaves if not issubclass(type(leaf), Tensor)]
        self._new_objects = [type(x).__name__ for x in others if _is_mutable(x) and not watch.walk.has_seen(x)]
        return Outcome(list(self._results))

    def _try_the_backward(self) -> None:
        """Whatever the user's code does there that a graph cannot is best known before the call."""
        outputs = [result for result in self._results if result.grad_fn is not None]
        inputs = [fake for fake in self._trace.fakes if fake.requires_grad]
        if not (outputs and inputs):
            return
        found = self._trace.discard(
            lambda: torch.autograd.grad(
                outputs, inputs, list(map(torch.ones_like, outputs)), True, allow_unused=True
            )
        )
        outside = set(map(nodes.storage_of, self._trace.inputs))
        for node in (node for node in found if nodes.SITE in node.meta):
            if nodes.draws(node) or not outside.isdisjoint(map(nodes.storage_of, nodes.targets_of(node))):
                does = "draws random numbers" if nodes.draws(node) else "writes to a tensor from outside"
                raise Uncapturable(
                    f"its backward pass {does} at {node.meta[nodes.SITE]}", "Move that out of the jit."
                )

    def _check_tensors(self) -> None:
        for _, meta, fake, _ in self._inputs.values():
            if meta_of(fake)._replace(requires_grad=meta.requires_grad) != meta or (
                fake.is_leaf and fake.requires_grad != meta.requires_grad
            ):
                raise Uncapturable(
                    "fn changes the shape or requires_grad of a tensor from outside", "Use a copy."
                )
        if not all(map(is_plain, self._output.tensors)):
            raise Uncapturable("fn returns a nested or lazily conjugated tensor", "Return a plain one.")
        for tensor in (*self._trace.fakes, *self._results):
            for name in self._reads.attributes.intersection(tracing.attributes_of(tensor)):
                raise Uncapturable(
                    f"fn sets the attribute `{name}` of a tensor", "Return it beside the tensor."
                )
        if any(result.is_leaf and id(result) in self._edges.leaves for result in self._results):
            raise Uncapturable(
                "fn returns a new leaf tensor with a result that is computed from it", "Pass it in."
            )

    def _summary(self, tensors: list[_Faked | None], guard: Guard) -> Captured:
        trace = self._trace
        position = {faked.node: i for i, faked in reversed(list(enumerate(tensors))) if faked}
        reached = self._edges.leaves | Edges.of(trace.fakes).leaves
        # A custom rule may use a tensor that no op of the forward pass has touched.
        takes_all = self._is_custom or self._has_rules
        touched = [node for node in trace.inputs if node.users or (takes_all and node in position)]
        returned = [self._inputs.get(id(tensor)) for tensor in self._output.tensors]
        if not position.keys() >= {*touched, *(faked.node for faked in returned if faked)}:
            raise Uncapturable("fn moves a tensor within the state that it reads", "Pass it as an argument.")
        touched.sort(key=position.__getitem__)
        index = {node: i for i, node in enumerate(touched)}
        inputs: list[Any] = [tensors[position[node]] for node in touched]
        graph = trace.graph(touched)
        written = nodes.written_inputs(graph)
        results = [*self._results, *(inputs[i].fake for i in written)]
        outside = {fake.untyped_storage() for fake in trace.fakes}
        captured = Captured(
            executable=executable_of(
                graph_of(trace.module, graph, name_of(self._arguments.roots[0])), self._options
            ),
            settings=self._arguments.settings,
            reads=self._reads,
            fingerprint=guard.fingerprint,
            by_identity=guard.by_identity,
            output=self._output.drop_tensors(),
            roots=list(self._arguments.roots) if None in map(atom_key, self._output.leaves) else None,
            signature=signature_of([*self._arguments.tensors, *guard.tensors()]),
            returned=[faked and position[faked.node] for faked in returned],
            inputs=[position[node] for node in touched],
            input_of=[faked and index.get(faked.node) for faked in tensors],
            requires_grad=[faked.meta.requires_grad for faked in inputs],
            is_saved=[extent(faked.fake) in self._edges.saved for faked in inputs],
            parameters=[i for i, faked in enumerate(inputs) if tracing.is_parameter(faked.tensor)],
            written=written,
            unreached=[i for i, faked in enumerate(inputs) if id(faked.fake) not in reached],
            differentiated=[
                i for i, faked in enumerate(inputs) if id(faked.fake) in map(id, trace.calls.differentiated)
            ],
            shards=_shards(trace.module.graph, index),
            aliased=nodes.aliased(nodes.outputs_of(graph), nodes.inputs_of(graph)),
            picked=[i for i, result in enumerate(self._results) if trace.picks.base_of(result) in outside],
            constant=[i for i, result in enumerate(results) if result.grad_fn is None],
            reaches=[
                {i for i, faked in enumerate(inputs) if id(faked.fake) in self._edges.leaves_of.get(at, ())}
                for at in range(len(results))
            ],
            new_leaves={
                i: (tracing.is_parameter(result), result.requires_grad)
                for i, result in enumerate(self._results)
                if result.is_leaf and (result.requires_grad or tracing.is_parameter(result))
            },
            answers=self._answers,
            edges=self._edges,
            paths=self._paths(graph),
            has_custom_backward=self._is_custom,
        )
        captured.obstacle = _obstacle(captured, graph)
        return captured

    def _paths(self, graph: fx.Graph) -> list[tuple[int, int]]:
        """A capture that tracks nothing may serve a call that is tracked below a vmap. Then the ops tell."""
        if self._edges.leaves:
            return self._edges.upstream
        outputs, inexact = nodes.outputs_of(graph), [i for i, x in enumerate(self._results) if is_inexact(x)]
        ancestors = {j: nodes.ancestors(outputs[j].all_input_nodes) for j in inexact if len(inexact) > 1}
        return [(i, j) for j in ancestors for i in inexact if outputs[i] in ancestors[j]]


def _shards(graph: fx.Graph, index: dict[fx.Node, int]) -> list[tuple[int, str, bool]]:
    found, shards = shards_in(graph), []
    for group in sorted({group for _, group, _ in found}):
        behind = nodes.ancestors(node for node, its, _ in found if its == group)
        certain = {nodes.storage_of(node) for node, its, is_certain in found if its == group and is_certain}
        shards += [(i, group, nodes.storage_of(node) in certain) for node, i in index.items() if node in behind]
    return shards


def _is_mutable(value: Any) -> bool:
    cls: Any = type(value)
    return cls.__hash__ is None or (
        cls.__hash__ is object.__hash__ and bool(cls.__dictoffset__) and not callable(value)
    )


def _obstacle(captured: Captured, graph: fx.Graph) -> tuple[str, str] | None:
    if opaque := next(
        (node for node in graph.nodes if nodes.is_opaque(node) and node.target is not EFFECT), None
    ):
        cause = f"a derivative would run {opaque.target} at {opaque.meta.get(nodes.SITE)} a second time"
        return cause, "If that is safe, say so with ftcheck.declare_pure."
    if any(captured.requires_grad[i] for i in captured.written):
        return "fn writes to a tensor from outside that needs a gradient", "Write to a clone()."
    if captured.written and captured.aliased:
        return "fn writes to a tensor from outside, and returns a view", "Return a clone()."
    if captured.is_tracked and not captured.settings.grad_enabled:
        return "fn turns gradients on under no_grad, and returns their graph", "Detach its results."
    return None
