"""Note what each region of one run keeps and recomputes."""

import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage, fx

from ftcheck._explain import graphs
from ftcheck._explain.report import Recomputed, Row
from ftcheck._graph.executable import Executable
from ftcheck._graph.graph import Graph
from ftcheck._graph.observer import GraphObserver, GraphRun
from ftcheck._graph.passes import nodes
from ftcheck._tape.hooks import Packer
from ftcheck._tape.memory.kept import Kept
from ftcheck._tape.memory.layout import Layout, copy_view, layout_of
from ftcheck._tape.regions import Region
from ftcheck._tape.tape import Node, Value, describe_call, results_of, tick
from ftcheck._torch.autograd import graph_task_id, top_hooks
from ftcheck._torch.compilers.dynamo import never_compile
from ftcheck._torch.dispatch import no_torch_function, restore_math_bits
from ftcheck._torch.ops import aten
from ftcheck._torch.tensors import dense_tensors, kind_of
from ftcheck._util.sites import Site, user_site

OUTSIDE = "no remat"


class _Origin(NamedTuple):
    """The op that made a storage."""

    op: str
    site: Site
    layout: Layout
    nbytes: int
    order: int


def _op_name(op: Any) -> str:
    return str(getattr(op, "overloadpacket", op)).removeprefix("aten.")


def _row(region: str, why: str, layout: Layout, nbytes: int, op: str, name: str, site: Site) -> Row:
    dtype = str(layout.dtype).removeprefix("torch.")
    return Row(region, why, tuple(layout.shape), dtype, nbytes, op, name, site.file, site.line, count=1)


def _origin_of(node: fx.Node) -> _Origin:
    value, op = node.meta["val"], nodes.op_of(node)
    site = node.meta.get(nodes.SITE) or user_site()
    return _Origin(
        _op_name(op or ""), site, layout_of(value, kind_of(value)), value.untyped_storage().nbytes(), 0
    )


class Collector(GraphObserver):
    """Sees every op of a run, to learn where each storage came from, and hears from each region."""

    def __init__(self) -> None:
        super().__init__()
        self._origins = weakref.WeakKeyDictionary[UntypedStorage, _Origin]()
        self._names = weakref.WeakKeyDictionary[UntypedStorage, str]()
        self._listed = weakref.WeakSet[UntypedStorage]()
        self._saved: defaultdict[int, list[weakref.ref[Kept]]] = defaultdict(list)
        self._graphs: dict[Graph, str] = {}
        self._last_task = -1
        self._rows: Counter[Row] = Counter()
        self._calls: Counter[str] = Counter()
        self._replays: Counter[tuple[str, str]] = Counter()
        self._flops: Counter[tuple[str, str]] = Counter()

    @never_compile
    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        restore_math_bits()
        if (task := graph_task_id()) > self._last_task:
            self._last_task = task
            if not _is_inside_a_region():
                self.note_survivors()
        output = op(*args, **(kwargs or {}))
        caller = sys._getframe().f_back  # noqa: SLF001 (a device's backward thread has none)
        is_snapshot = op is aten.clone.default and caller is not None and caller.f_code is copy_view.__code__
        with no_torch_function():
            given = [tensor.untyped_storage() for tensor in dense_tensors((args, kwargs))]
            for result in results_of(output):
                if result is not None and (kind := kind_of(result)).dense:
                    storage = result.untyped_storage()
                    if is_snapshot and given[0] in self._origins:
                        self._origins[storage] = self._origins[given[0]]
                    elif not any(storage is other for other in given):
                        layout = layout_of(result, kind)
                        self._origins[storage] = _Origin(
                            _op_name(op), user_site(), layout, storage.nbytes(), tick()
                        )
        return output

    def note_survivors(self) -> None:
        """Outside any region, what is alive as a backward pass starts is what autograd has kept for it."""
        for storage, origin in list(self._origins.items()):
            if storage not in self._listed and origin.layout.shape:
                self._listed.add(storage)
                self._add_row(OUTSIDE, "autograd", origin, self._names.get(storage, ""))

    def finish(self) -> None:
        """If no backward pass ran, what the result keeps alive is waiting for one."""
        if self._last_task < 0:
            self.note_survivors()

    def named(self, storage: UntypedStorage, name: str) -> None:
        self._names[storage] = name

    def saved(self, region: Region, kept: Kept) -> None:
        self._saved[region.start].append(weakref.ref(kept))

    def closing(self, region: Region) -> None:
        inputs = [claims.replay_inputs() for claims in region.claim_lists.values()]
        saved = [kept for weak in self._saved.pop(region.start, ()) if (kept := weak()) is not None]
        rows = dict(self._kept_rows(region, [*saved, *(kept for _, constants in inputs for kept in constants)]))
        rows.update((value, self._value_row(region, value)) for values, _ in inputs for value in values)
        self._calls[_label(region)] += 1
        self._rows.update(rows.values())

    def _value_row(self, region: Region, value: Value) -> Row:
        node = value.node
        assert node is not None
        why = "policy" if region.ran(node) else "input"
        if value.kept is not None:
            self._listed.add(value.kept.tensor.untyped_storage())
        name = ", ".join(sorted(value.names))
        return _row(_label(region), why, value.layout, value.nbytes, _op_name(node.op), name, node.site)

    def _kept_rows(self, region: Region, constants: list[Kept]) -> Iterator[tuple[object, Row]]:
        label = _label(region)
        for kept in constants:
            if not isinstance(tensor := kept.data, Tensor):
                continue
            if not (kind := kind_of(tensor)).dense:
                layout = Layout(tensor.dtype, tensor.shape if not tensor.is_nested else (), (), 0)  # type: ignore[arg-type]
                yield id(kept), _row(label, "cannot be replayed", layout, layout.nbytes, "", "", kept.site)
                continue
            storage, layout = tensor.untyped_storage(), layout_of(tensor, kind)
            origin, name = self._origins.get(storage), self._names.get(storage, "")
            self._listed.add(storage)
            if origin is None:
                row = _row(label, "input", layout, layout.nbytes, "", name, kept.site)
                yield (id(storage), layout.offset), row
            else:
                why = "cannot be replayed" if origin.order > region.start else "input"
                yield id(storage), _row(label, why, origin.layout, origin.nbytes, origin.op, name, origin.site)

    def replayed(self, region: Region, nodes: Sequence[Node]) -> None:
        for node in nodes:
            key = _label(region), _op_name(node.op)
            self._replays[key] += 1
            self._flops[key] += describe_call(node, frozenset(), None).flops

    def graph_ran(self, run: GraphRun) -> None:
        label, graph = f"jit of {run.name}", run.graph.module.graph
        self._graphs.setdefault(run.graph, run.name)
        self._calls[label] += not run.is_backward or bool(run.inputs_kept)
        results = [result for result in run.results if result is not None]
        for node, result in zip(nodes.outputs_of(graph), results, strict=False):
            maker = nodes.maker_of(node)
            if maker.op == "call_function" and result.untyped_storage() not in self._listed:
                self._origins[result.untyped_storage()] = _origin_of(maker)._replace(order=tick())
        if any(nodes.IN_BACKWARD in node.meta for node in graph.nodes):
            self._last_task = max(self._last_task, 0)  # so its results are not waiting for a backward pass
        for why, tensors in (("input", run.inputs_kept), ("policy", run.residuals)):
            for tensor in tensors:
                storage, layout = tensor.untyped_storage(), layout_of(tensor, kind_of(tensor))
                origin = self._origins.get(storage) or _Origin("", user_site(), layout, layout.nbytes, 0)
                self._listed.add(storage)
                self._add_row(label, why, origin)
        for node in () if run.is_backward else graphs.kept_within(graph):
            why = (
                "input"
                if node.op != "call_function"
                else "policy"
                if nodes.IN_REGION in node.meta
                else "autograd"
            )
            self._add_row(label, why, _origin_of(node))
        for call in graphs.recomputed(graph, run.is_backward):
            self._replays[label, _op_name(call.op)] += 1
            self._flops[label, _op_name(call.op)] += call.flops

    def _add_row(self, region: str, why: str, origin: _Origin, name: str = "") -> None:
        self._rows[_row(region, why, origin.layout, origin.nbytes, origin.op, name, origin.site)] += 1

    def graphs(self) -> list[str]:
        named = list(self._graphs.items())
        for graph, _ in named:  # the list grows
            for callee in (callee for callee in graph.callees if callee.graph not in dict(named)):
                prefix = "" if isinstance(callee, Executable) else "the step of "
                named.append((callee.graph, f"{prefix}ftcheck.call({callee.digest!r})"))
        return [graphs.as_text(name, graph.module) for graph, name in named]

    def rows(self) -> list[Row]:
        """By region, in order of appearance, and largest first within each."""
        rank = {region: i for i, region in enumerate(dict.fromkeys(row.region for row in self._rows))}
        rows = [row._replace(count=count) for row, count in self._rows.items()]
        return sorted(rows, key=lambda row: (rank[row.region], not row.op, -row.bytes * row.count))

    def recomputed(self) -> list[Recomputed]:
        return [Recomputed(*key, self._replays[key], flops) for key, flops in self._flops.most_common()]

    def calls(self) -> dict[str, int]:
        return dict(+self._calls)


def _is_inside_a_region() -> bool:
    hooks = top_hooks()
    region = hooks[0].stack.current() if hooks and isinstance(hooks[0], Packer) else None
    return region is not None and (region.forward is None or region.parent is not None)


def _label(region: Region) -> str:
    """Inner regions are named by their path, so that what they pass outwards is not read as held."""
    own = f"{region.name} [{region.policy!r}]"
    return (
        own if region.parent is None or region.parent.name == region.name else f"{own} in {region.parent.name}"
    )
