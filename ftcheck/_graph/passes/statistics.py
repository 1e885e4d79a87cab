"""Give the saved statistics of a normalization the dtype that they really have.

With a half-precision input and float32 parameters, the CPU's kernels return them in float32 and the fake
kernels in half precision. A compiled backward pass would misread those of a forward pass that ran op by op.
"""

import torch
from torch import fx

from ftcheck._graph.passes import nodes
from ftcheck._torch.ops import CAST, aten

_NORMS = (aten.native_batch_norm.default, aten.native_group_norm.default, aten.native_layer_norm.default)


def _is_mixed(norm: fx.Node) -> bool:
    x, *parameters = (source.meta["val"] for source in norm.all_input_nodes)
    return x.is_cpu and x.itemsize == 2 and any(parameter.dtype is torch.float32 for parameter in parameters)


def widen_statistics(graph: fx.Graph) -> fx.Graph:
    graph = nodes.copied(graph)
    mixed = [node for node in graph.nodes if node.target in _NORMS and _is_mixed(node)]
    for statistic in [pick for norm in mixed for pick in nodes.results_of(norm) if pick.args[1]]:
        with graph.inserting_after(statistic):
            cast = graph.call_function(CAST.default, (statistic,), {"dtype": torch.float32})
        statistic.replace_all_uses_with(cast, lambda user, cast=cast: user is not cast)  # type: ignore[misc]
        traced = statistic.meta["val"]
        cast.meta = statistic.meta | {"val": traced.to(torch.float32, copy=True)}
        statistic.meta["val"] = traced.to(torch.float32, copy=True)  # so that it is no cheaper to keep
    return graph
