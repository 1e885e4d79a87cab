"""What a policy is told about an op."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ftcheck._torch import ops
from ftcheck._torch.ops import aten
from ftcheck._util.flops import flops


@dataclass(slots=True)
class OpCall:
    """One op that ran in a region, as a policy sees it.

    Ops are seen below autograd and `vmap`: `nn.Linear` is `aten.addmm` or `aten.mm`, and shapes
    include the batch dimensions.
    """

    op: ops.Op
    """The overload, such as `torch.ops.aten.mm.default`."""
    shapes: tuple[torch.Size, ...]
    """The shape of each result."""
    bytes: int
    """The size of all results together."""
    names: frozenset[str]
    """What `checkpoint_name` has called the result so far."""
    _arguments: Callable[[], tuple[list[Any], dict[str, Any]]] = field(repr=False)  # shapes for tensors
    _batch_size: int | None = field(repr=False)

    @property
    def input_shapes(self) -> tuple[torch.Size, ...]:
        """The shape of each tensor argument."""
        args, kwargs = self._arguments()
        flat = (value for arg in (*args, *kwargs.values()) for value in (arg if type(arg) is list else [arg]))
        return tuple(value for value in flat if isinstance(value, torch.Size))

    @property
    def flops(self) -> int:
        """Two for each product of a matmul, a convolution or attention; otherwise one for each element."""
        count = flops(self.op, *self._arguments(), self.shapes)
        return max(map(math.prod, (*self.shapes, *self.input_shapes)), default=0) if count is None else count

    def could_be(self, op: ops.Op) -> bool:
        """Whether this is a call of `op`, or what `vmap` turned one into."""
        if self.op is op:
            return True
        if self._batch_size is None or op not in _UNBATCHED_PRODUCTS or self.op not in _BATCHED_PRODUCTS:
            return False
        return self.op is not aten.bmm.default or self.shapes[0][0] <= self._batch_size


_UNBATCHED_PRODUCTS = {op.default for op in (aten.mm, aten.addmm, aten.mv, aten.addmv, aten.dot)}
_BATCHED_PRODUCTS = {op.default for op in (aten.mm, aten.mv, aten.bmm)}
