"""The ways from a graph to a function of its inputs."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx
from torch.autograd.graph import increment_version

from ftcheck._graph.callees import CALL, DRAW, by_digest
from ftcheck._graph.compiler import disk
from ftcheck._graph.graph import Graph
from ftcheck._graph.options import GraphBudget, Share
from ftcheck._graph.passes import nodes
from ftcheck._graph.passes.constants import lift_constants
from ftcheck._graph.passes.draws import Outline, isolate_draws
from ftcheck._graph.passes.fit import Fitted, fit
from ftcheck._graph.passes.hazards import avoid_hazards
from ftcheck._graph.passes.kernels import rewrite_for_the_cpu
from ftcheck._graph.passes.layouts import pin_layouts
from ftcheck._graph.passes.products import rewrite_products
from ftcheck._graph.passes.values import Values
from ftcheck._graph.ranks import ValuesFor, in_common
from ftcheck._graph.waits import waiting
from ftcheck._plan import evict
from ftcheck._program.meta import Meta, meta_of
from ftcheck._torch.compilers import inductor
from ftcheck._torch.tensors import with_counter

Lowered = Callable[..., Sequence[Tensor]]

_MARGIN = 2  # how many times its peak op by op a compiled graph may take
_SLACK = 1 / 32  # of a budget that has been planned in full, for the copies that a check makes


def as_python(graph: Graph, rewritten: fx.Graph) -> Lowered:
    """Call torch's kernels one by one, as `rewritten` lists them."""
    forward: Lowered = fx.GraphModule(graph.module, pin_layouts(rewritten)).forward
    forward.__globals__["__name__"] = __name__  # so that its lines are not taken for the user's
    return torch.enable_grad()(forward) if graph.has_workspace else forward


def by_inductor(graph: Graph, outline: Outline, has_scratch: bool) -> Lowered:
    """`outline` turns a part that Inductor must not see into a call. Scratch buffers outlive a call."""
    rewritten = avoid_hazards(rewrite_products(rewrite_for_the_cpu(graph.module.graph)), outline)
    rewritten = isolate_draws(rewritten, outline) if graph.draws else rewritten
    # torch's wrappers make a result that is a view of a written input again, after the write.
    is_direct = all(device.type == "cpu" for device in graph.devices) and not (graph.written and graph.aliases)
    run, count = _compiled(graph, rewritten, is_direct, has_scratch), len(graph.outputs)
    if not (graph.bases or graph.written or graph.draws):
        return run

    def with_version_counters(*inputs: Tensor) -> list[Tensor]:
        """Autograd would otherwise miss a write, by the graph or to a result that is also a residual."""
        tensors = [*inputs, *run(*inputs)[:count]]
        increment_version([inputs[i] for i in graph.written])
        for i, base in graph.bases.items():
            if tensors[i] is not tensors[base]:
                tensors[i] = with_counter(tensors[i], tensors[base])
        return tensors[len(inputs) :]

    return with_version_counters


def _compiled(graph: Graph, rewritten: fx.Graph, is_direct: bool, has_scratch: bool) -> Lowered:
    """With `is_direct`, Inductor's code runs without torch's wrappers if it can, and is kept on disk."""
    rewritten, constants = lift_constants(graph.module, rewritten)
    module, metas = fx.GraphModule(graph.module, rewritten), [*graph.inputs, *map(meta_of, constants)]
    compile_ = partial(inductor.compile_graph, module, lambda: [meta.empty() for meta in metas])
    run = _direct(graph, module, metas, has_scratch, compile_) if is_direct else None
    if run is None:
        with waiting("compile", graph.name):
            run = cast(Lowered, compile_(None))
    return (lambda *inputs: run(*inputs, *constants)) if constants else run


def _direct(
    graph: Graph,
    module: fx.GraphModule,
    inputs: Sequence[Meta],
    has_scratch: bool,
    compile_: Callable[[inductor.Direct | None], inductor.Files | Lowered],
) -> Lowered | None:
    """From the cache on disk, if it is there. None if it cannot be loaded."""
    values = [meta_of(value) for node in graph.nodes for value in nodes.tensors_of(node)]
    key = disk.key_of(
        module.code, has_scratch, [meta._replace(requires_grad=False) for meta in (*inputs, *values)]
    )
    if files := disk.read(key):
        with waiting("load", graph.name):
            if run := _loaded(files):
                return run
    with waiting("compile", graph.name):
        largest = max((meta.nbytes for meta in values), default=0)
        if callable(compiled := compile_(inductor.Direct(has_scratch, largest))):
            return compiled
        if run := _loaded(compiled):
            disk.write(key, compiled)
        return run


def _loaded(files: inductor.Files) -> Lowered | None:
    try:
        return inductor.load(files)
    except (ImportError, OSError):  # as when the temporary folder may hold no code
        return None


def peak_of(graph: Graph) -> int:
    """In bytes, when it runs op by op with nothing repeated."""
    return evict.unplanned(_values(graph, Share()).problem)[1]


class Planned(NamedTuple):
    """How a graph keeps to its budget."""

    fitted: Fitted | None  # None if it fits as it is
    peak: int
    room: float  # the bytes that are left for a check


def within(graph: Graph, budget: GraphBudget, is_compiled: bool, together: bool = False) -> Planned:
    """A compiler's own order of ops may need more memory, so it gets the whole only with room to spare.

    With `together`, all the ranks that run the graph are planning it now.
    """
    with waiting("plan", graph.name):
        values_for: ValuesFor = cache(partial(_values, graph))
        if together:
            budget, values_for = in_common(graph.groups, budget, values_for, is_compiled)
        peak = evict.unplanned(values_for(Share()).problem)[1] * (_MARGIN if is_compiled else 1)
        if peak <= budget.limit:
            room = max(budget.limit - peak, _SLACK * budget.limit)
            copies = min(room, sum(meta.nbytes for meta in graph.inputs)) if is_compiled else 0
            return Planned(None, peak + int(copies), room)
        fitted = fit(graph.module.graph, budget, values_for)
    return Planned(fitted, fitted.limit, _SLACK * budget.limit)


def _values(graph: Graph, share: Share) -> Values:
    def of_a_callee(node: Any) -> tuple[int, int] | None:
        return by_digest[node.args[0]].memory(share) if node.target in (CALL, DRAW) else None

    return Values(graph.module.graph, of_a_callee)
