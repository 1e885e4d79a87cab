"""A graph as the planner sees it: ops on numbered values, each of which is one version of one storage."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from ftcheck._graph.passes import nodes
from ftcheck._plan import evict
from ftcheck._plan.graph import cost_of
from ftcheck._tape.ops.opclass import classify
from ftcheck._torch import ops
from ftcheck._util.flops import flops
from ftcheck._util.workspace import RNN_RECORD, workspace

_CALL = 2**15  # what it costs to call any op, in FLOPs

# For a call of a graph or a loop: what it needs while it runs, and what it leaves behind with its last result.
Extra = Callable[[fx.Node], tuple[int, int] | None]


class Values:
    """Views take no memory, so they are left out, and are taken again wherever they are read."""

    def __init__(self, graph: fx.Graph, extra: Extra) -> None:
        self.calls: list[fx.Node] = []  # one for each op
        self.base: dict[fx.Node, fx.Node] = {}  # of each node with a tensor: the node that made its memory
        self.same: dict[fx.Node, fx.Node] = {}  # the result of a write is its target
        self.versions: list[dict[fx.Node, int]] = []  # for each op, and last the output: what each base holds
        self.homes: list[fx.Node] = []  # for each value, its base
        self.inputs: dict[fx.Node, int] = {}
        self._now: dict[fx.Node, int] = {}
        self._sizes: list[int] = []
        self._outside: set[int] = set()
        found = []
        for node in graph.nodes:
            if node.op in ("placeholder", "get_attr"):
                self.inputs[node] = self._new(node)
                self._outside.add(self.inputs[node])
            elif node.op == "output":
                self.versions.append(self._read_by(node))
            elif nodes.is_view(node) and node.all_input_nodes:
                self.base[node] = self.base[node.all_input_nodes[0]]
            elif node.target is not operator.getitem:
                found.append(self._op(node, extra(node)))
        results = frozenset(self.versions[-1].values())
        self.problem = evict.Problem(found, self._sizes, frozenset(self._outside), results)

    def _new(self, base: fx.Node) -> int:
        storage = nodes.storage_of(base)
        self.base[base], self._now[base] = base, len(self._sizes)
        self._sizes.append(0 if storage is None else storage.nbytes())
        self.homes.append(base)
        return self._now[base]

    def _read_by(self, node: fx.Node) -> dict[fx.Node, int]:
        return {(base := self.base[source]): self._now[base] for source in node.all_input_nodes}

    def _op(self, node: fx.Node, extra: tuple[int, int] | None) -> evict.Op:
        self.calls.append(node)
        self.versions.append(reads := self._read_by(node))
        targets, overwrites, makes = nodes.targets_of(node), [], []
        for base in dict.fromkeys(self.base[target] for target in targets):
            overwrites.append((reads[base], new := self._new(base)))
            self._outside.update([new] if reads[base] in self._outside else [])
        for result in nodes.results_of(node):
            if same := [target for target in targets if nodes.storage_of(target) is nodes.storage_of(result)]:
                self.same[result], self.base[result] = same[0], self.base[same[0]]
            else:
                makes.append(self._new(result))
        used = {id(nodes.storage_of(result)) for result in (*nodes.results_of(node), *targets)}
        unused = sum(
            value.nbytes for value in nodes.tensors_of(node) if id(value.untyped_storage()) not in used
        )
        cost, scratch = _demands(node) if extra is None else (0, extra[0])
        if extra is not None and makes:
            self._sizes[makes[-1]] += extra[1]
        if ops.makes_a_workspace(node.target) and len(nodes.tensors_of(node)) == 4 and makes:
            self._sizes[makes[-1]] += RNN_RECORD * nodes.tensors_of(node)[0].nbytes  # the fake one is empty
        is_pure = isinstance(node.target, ops.Op) and classify(node.target).replayable and extra is None
        return evict.Op(cost, tuple(reads.values()), tuple(makes), tuple(overwrites), scratch + unused, is_pure)


def _demands(node: fx.Node) -> tuple[float, int]:
    """Its work and its workspace."""
    op, results = node.target, nodes.tensors_of(node)
    if not isinstance(op, ops.Op):
        return _CALL, 0
    tensors = [*results, *(value for source in node.all_input_nodes for value in nodes.tensors_of(source))]
    arguments: Any = fx.map_arg((node.args, node.kwargs), lambda source: source.meta.get("val"))
    work = 0
    if ops.is_matmul(op):
        shapes: Any = fx.node.map_aggregate(
            arguments, lambda tensor: tensor.shape if isinstance(tensor, Tensor) else tensor
        )
        work = flops(op, shapes[0], dict(shapes[1]), [result.shape for result in results]) or 0
    scratch = workspace(op, arguments[0], dict(arguments[1]), results, all(tensor.is_cpu for tensor in tensors))
    return _CALL + cost_of(work, sum(tensor.nbytes for tensor in tensors)), scratch
