"""How far rounding can move a graph's results, found by running it with a few bits less.

Unlike random noise, rounding keeps equal numbers equal and small integers whole. So masks, indices and ties
between copies of a value stay as they are.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ftcheck._graph.passes import nodes
from ftcheck._torch import ops
from ftcheck._torch.backends import may_use_tf32

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_TF32_BITS = 13  # that float32 has beyond it


def _uses_tf32(node: fx.Node, device: torch.device) -> bool:
    op = nodes.op_of(node)
    if op is None or not ops.is_matmul(op):
        return False
    return may_use_tf32(device, ["conv" if "conv" in op.name() else "matmul"])


def _epsilon(node: fx.Node, value: Tensor) -> float:
    if not (value.is_floating_point() or value.is_complex()):
        return 0.0
    is_tf32 = value.dtype is torch.float32 and _uses_tf32(node, value.device)
    return float(torch.finfo(value.dtype).eps * 2 ** (_TF32_BITS * is_tf32))


def epsilons_of(graph: fx.Graph) -> dict[fx.Node, float]:
    """For each node, that of the least precise op on the way to it."""
    found: dict[fx.Node, float] = {}
    for node in graph.nodes:
        own = (_epsilon(node, value) for value in nodes.tensors_of(node))
        found[node] = max([0.0, *own, *(found[source] for source in node.all_input_nodes)])
    return found


def round_(tensor: Tensor, bits: int) -> None:
    """Drop this many bits of each number, or two if it is of half precision."""
    if tensor.is_conj() or tensor.is_neg() or 0 in tensor.stride():
        return
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if real.is_floating_point() and real.itemsize in _INTEGERS:
        bits = 2 if real.itemsize == 2 else bits
        real.view(_INTEGERS[real.itemsize]).add_(1 << bits - 1).bitwise_and_(-1 << bits)


class Coarse(fx.Interpreter):
    """Runs a graph op by op, and rounds each new result."""

    def __init__(self, module: fx.GraphModule, graph: fx.Graph, bits: int) -> None:
        super().__init__(module, graph=graph)
        self._bits = bits

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        results: Sequence[Tensor] = self.run(*inputs)
        return results

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        is_new = node.op == "call_function" and nodes.op_of(node) is not None and not nodes.is_view(node)
        if is_new and isinstance(result, Tensor):
            is_tf32 = result.dtype is torch.float32 and _uses_tf32(node, result.device)
            round_(result, _TF32_BITS + 2 if is_tf32 else self._bits)
        return result
