"""DTensors at the boundary of `shard_map`. To take one apart or put it together is a linear map."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ftcheck._program.call import call
from ftcheck._program.linear import Diagonal, LinearMap
from ftcheck._program.program import GradLevel, VmapLevel
from ftcheck._torch import functorch
from ftcheck._util.ranks import channel_of


def _api() -> Any:
    """It has been imported by whoever made a DTensor."""
    return sys.modules["torch.distributed.tensor"]


class _Spread(NamedTuple):
    """How a DTensor lies on its mesh."""

    mesh: Any
    placements: tuple[Any, ...]
    shape: tuple[int, ...]

    def shifted(self, by: int, shape: tuple[int, ...]) -> "_Spread":
        moved = (_api().Shard(each.dim + by) if each.is_shard() else each for each in self.placements)
        return _Spread(self.mesh, tuple(moved), shape)


@dataclass(frozen=True)
class _Relabel(LinearMap):
    """The same local tensor, as a part of another whole. None stands for a plain tensor."""

    before: _Spread | None
    after: _Spread | None

    def __call__(self, tensor: Any) -> Tensor:
        if self.before is not None:  # a cotangent may come with other placements
            tensor = tensor.redistribute(self.before.mesh, self.before.placements).to_local()
        if self.after is not None:
            mesh, placements, shape = self.after
            stride = torch.empty(shape, device="meta").stride()
            tensor = _api().DTensor.from_local(
                tensor.contiguous(), mesh, placements, shape=torch.Size(shape), stride=stride
            )
        return tensor  # type: ignore[no-any-return]

    def transposed(self, level: GradLevel) -> LinearMap:
        return _Relabel(self.after, self.before)

    def batched(self, level: VmapLevel) -> LinearMap:
        return _Relabel(*(x and x.shifted(1, (level.size, *x.shape)) for x in (self.before, self.after)))


def _relabelled(tensor: Tensor, before: _Spread | None, after: _Spread | None) -> Tensor:
    return call(Diagonal([(0, _Relabel(before, after))]), [tensor])[0]  # type: ignore[return-value]


def to_local(
    tensor: Tensor, group: Any, spec: str, path: str
) -> tuple[Tensor, Any, Callable[[Tensor], Tensor]]:
    """This rank's piece, the group's mesh, and what makes the piece a DTensor on any other dimensions again."""
    data: Any = functorch.data_of(tensor)
    mesh, ranks = data.device_mesh, dist.get_process_group_ranks(group)
    dims = [dim for dim in range(mesh.ndim) if dist.get_process_group_ranks(mesh.get_group(dim)) == ranks]
    if not dims:
        raise ValueError(f"shard_map: {path} is a DTensor, and axis is none of the dimensions of its mesh")
    batch = [functorch.batch_dim(layer) for layer in functorch.layers(tensor) if functorch.is_batched(layer)]
    if any(batch) or any(each.is_shard() and each.dim < len(batch) for each in data.placements):
        raise ValueError(
            f"shard_map: vmap must map {path}, a DTensor, along a first dimension that is not sharded"
        )
    whole = _Spread(mesh, data.placements, ()).shifted(-len(batch), tuple(tensor.shape))
    placement = whole.placements[dim := dims[0]]
    if not (type(data.placements[dim]) is _api().Shard if spec == "sharded" else placement.is_replicate()):
        raise ValueError(
            f'shard_map: {path} is "{spec}" in in_specs, and a DTensor with the placement {placement}'
        )
    if mesh.ndim == 1:
        return _relabelled(tensor, whole, None), mesh, lambda piece: piece
    shape, names = list(whole.shape), list(mesh.mesh_dim_names or ())
    others = whole.placements[:dim] + whole.placements[dim + 1 :]
    if not names or (placement.is_shard() and (shape[placement.dim] % len(ranks) or placement in others)):
        raise ValueError(
            f"shard_map: {path} is on a mesh of several dimensions. They need names, and each must shard "
            "another dimension of the tensor, in equal pieces."
        )
    if placement.is_shard():
        shape[placement.dim] //= len(ranks)
    own = mesh[names.pop(dim)]
    rest = _Spread(mesh[tuple(names)], others, tuple(shape))
    return _relabelled(tensor, whole, None), own, lambda piece: _relabelled(piece, None, rest)


def from_local(tensor: Tensor, group: Any, mesh: Any, path: str) -> Tensor:
    """Sharded along its first dimension."""
    sizes = channel_of(group.group_name).meet(f"returns {path}", tensor.dim() and len(tensor))
    total, most = sum(sizes), -(-sum(sizes) // len(sizes))
    if not tensor.dim() or sizes != [max(0, min(most, total - most * rank)) for rank in range(len(sizes))]:
        raise ValueError(f"shard_map: {path} cannot be a DTensor, since its pieces have the lengths {sizes}")
    return _relabelled(tensor, None, _Spread(mesh, (_api().Shard(0),), (total, *tensor.shape[1:])))
