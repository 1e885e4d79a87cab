"""A captured graph, and the facts that can be read off it."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx

from ftcheck._graph.callees import CALL, DRAW, Callee, by_digest
from ftcheck._graph.passes import nodes
from ftcheck._graph.passes.layouts import inputs_read_by_offset
from ftcheck._program.meta import Meta, meta_of
from ftcheck._program.send import SEND
from ftcheck._torch import ops
from ftcheck._torch.compilers import tracing
from ftcheck._torch.ops import aten


@dataclass(frozen=True, eq=False)
class Graph:
    """It never changes. Make one with `graph_of`."""

    module: fx.GraphModule  # which has its constants
    name: str  # for warnings
    digest: str  # equal for two graphs that compute the same
    inputs: Sequence[Meta]
    results: Sequence[Meta | None]  # the module leaves out those that are missing
    callees: Sequence[Callee]  # it names them by their digests, so it must keep them alive

    @property
    def nodes(self) -> Iterable[fx.Node]:
        found: Iterable[fx.Node] = self.module.graph.nodes
        return found

    @cached_property
    def outputs(self) -> list[Meta]:
        """The results that are not missing."""
        return [meta for meta in self.results if meta is not None]

    @cached_property
    def devices(self) -> set[torch.device]:
        return {meta.device for meta in (*self.inputs, *self.outputs)}

    @cached_property
    def used_inputs(self) -> set[int]:
        return {i for i, node in enumerate(nodes.inputs_of(self.module.graph)) if node.users}

    @cached_property
    def offsets(self) -> dict[int, int]:
        """By the index of an input: the storage offset that it must have, if the graph depends on that."""
        return {i: self.inputs[i].offset for i in inputs_read_by_offset(self.module.graph)}

    def fits(self, inputs: Sequence[Tensor]) -> bool:
        return all(inputs[i].storage_offset() == offset for i, offset in self.offsets.items())

    @cached_property
    def written(self) -> list[int]:
        """The indices of the inputs that it writes to."""
        return nodes.written_inputs(self.module.graph)

    @cached_property
    def aliases(self) -> dict[int, int]:
        """For each output that shares its memory with an input or another, the first output in that memory."""
        outputs = nodes.outputs_of(self.module.graph)
        storages = [nodes.storage_of(node) for node in outputs]
        return {
            i: storages.index(storages[i]) for i in nodes.aliased(outputs, nodes.inputs_of(self.module.graph))
        }

    @cached_property
    def bases(self) -> dict[int, int]:
        """For each output that is a view of an input or of an earlier output, which one. Inputs count first."""
        tensors, first = (
            [*nodes.inputs_of(self.module.graph), *nodes.outputs_of(self.module.graph)],
            dict[object, int](),
        )
        found = {i: first.setdefault(nodes.storage_of(node), i) for i, node in enumerate(tensors)}
        return {i: base for i, base in found.items() if i != base and tensors[i] is not tensors[base]}

    @cached_property
    def has_workspace(self) -> bool:
        """A fake kernel does not know how large its workspace is, and a real one makes it only in grad mode."""
        return any(ops.makes_a_workspace(node.target) for node in self.nodes)

    @cached_property
    def can_be_an_op(self) -> bool:
        has_effects = self.written or any(map(nodes.has_effect, self.nodes))
        return bool(self.inputs and self.outputs) and not (has_effects or self.offsets or self.has_workspace)

    @cached_property
    def can_run_twice(self) -> bool:
        return not any(map(runs_once, self.nodes))

    @cached_property
    def groups(self) -> list[str]:
        """The process groups whose ranks must all run it together, by name."""
        own = {str(node.args[3]) for node in self.nodes if node.target is SEND}
        return sorted(own.union(*(callee.graph.groups for callee in self.callees)))

    @cached_property
    def summed_groups(self) -> set[str]:
        """As `Program.summed_groups`."""
        own = {str(node.args[3]) for node in self.nodes if node.target is SEND and node.args[1] == "leave"}
        return own.union(*(callee.graph.summed_groups for callee in self.callees))

    @cached_property
    def draws(self) -> tuple[object, ...]:
        """What must be equal for two graphs to draw the same random numbers. Empty if it draws none."""
        return tuple([_describe_draw(node) for node in self.nodes if nodes.draws(node)])

    @cached_property
    def draws_by_level(self) -> bool:
        """Whether the function may draw otherwise under torch.func, where a dropout mask is contiguous."""
        return any(
            bool(by_digest[node.args[0]].draws)  # type: ignore[index]
            if node.target is DRAW
            else not all(map(Tensor.is_contiguous, nodes.tensors_of(node)))
            for node in self.nodes
            if nodes.draws(node)
        )

    @cached_property
    def draws_by_tracking(self) -> bool:
        """Whether it may draw otherwise if plain autograd adds an order, as a GPU then picks other kernels."""
        picks_a_kernel = lambda node: node.target is DRAW or ops.may_hide_dropout(node.target)
        is_on_a_device = any(device.type != "cpu" for device in self.devices)
        return bool(self.draws) and is_on_a_device and any(map(picks_a_kernel, self.nodes))

    @cached_property
    def has_fused_dropout(self) -> bool:
        """Under a vmap, that kernel gives way to one that draws another mask."""
        return any(node.target is aten.native_dropout.default for node in self.nodes)

    @cached_property
    def has_a_batch_norm(self) -> bool:
        """Instance norm runs as one too."""
        is_one = lambda node: isinstance(node.target, ops.Op) and "batch_norm" in node.target.name()
        return any(map(is_one, self.nodes)) or any(callee.graph.has_a_batch_norm for callee in self.callees)

    @cached_property
    def has_a_drawing_loop(self) -> bool:
        return any(node.target is DRAW for node in self.nodes)


def runs_once(node: Any) -> bool:
    """Whether a check must not repeat it: a custom op may have any effect, and a loop may take hours.

    Nor a collective, since each rank checks for itself.
    """
    if node.target in (CALL, DRAW):
        return not by_digest[node.args[0]].can_run_twice
    return node.target is SEND or (isinstance(node.target, ops.Op) and nodes.is_opaque(node))


def _describe_draw(node: Any) -> tuple[object, ...]:
    if node.target is DRAW:
        return by_digest[node.args[0]].draws
    layouts = [(value.dtype, value.shape, value.stride()) for value in nodes.tensors_of(node)]
    return str(node.target.overloadpacket).rstrip("_"), *layouts


def _constant(value: Any) -> object:
    if isinstance(value, Tensor):
        with tracing.outside_everything():
            return value.dtype, value.device, value.shape, value.tolist()
    return id(value)  # its graph keeps it alive


def digest_of(*contents: object) -> str:
    return hashlib.sha256(repr(contents).encode()).hexdigest()[:24]


def graph_of(root: fx.GraphModule, graph: fx.Graph, name: str) -> Graph:
    """`root` has the constants that `graph` names. None may stand among its outputs."""
    results = [node and meta_of(node.meta["val"]) for node in nodes.outputs_of(graph)]
    graph = nodes.copied(graph)
    graph.output_node().args = ([node for node in nodes.outputs_of(graph) if node is not None],)
    module, inputs = fx.GraphModule(root, graph), [meta_of(node.meta["val"]) for node in nodes.inputs_of(graph)]
    constants = [_constant(getattr(module, node.target)) for node in graph.nodes if node.op == "get_attr"]
    offsets = inputs_read_by_offset(graph)
    layouts = [
        meta._replace(requires_grad=False, offset=meta.offset * (i in offsets)) for i, meta in enumerate(inputs)
    ]
    digest = digest_of(module.code, constants, layouts, list(map(bool, results)), torch.get_default_dtype())
    callees = [by_digest[node.args[0]] for node in graph.nodes if node.target in (CALL, DRAW)]
    return Graph(module, name, digest, inputs, results, callees)
