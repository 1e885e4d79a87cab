"""The op behind every collective. It takes a list of tensors, and sends one buffer for each dtype."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ftcheck._tape.memory.layout import buffer_of
from ftcheck._tape.ops.opclass import declare_pure
from ftcheck._torch import functorch
from ftcheck._torch.dispatch import Bare
from ftcheck._torch.distributed import group_named
from ftcheck._util.ranks import channel_of
from ftcheck.errors import RematError

ALONG_A_DIM = "all_gather", "psum_scatter"
_NAMES = {"leave": "the sum of shard_map", "compare": "a check of shard_map"}


def _results_like(
    tensors: Sequence[Tensor], kind: str, dims: Sequence[int], group: str, tag: str
) -> list[Tensor]:
    if kind == "compare":
        return []
    size, results = group_named(group).size(), []
    for tensor, dim in zip(tensors, dims, strict=True):
        shape = list(tensor.shape)
        if kind in ALONG_A_DIM:
            shape[dim] = shape[dim] * size if kind == "all_gather" else shape[dim] // size
        results.append(tensor.new_empty(shape))
    return results


def _send(tensors: Sequence[Tensor], kind: str, dims: Sequence[int], group: str, tag: str) -> list[Tensor]:
    """It has finished when it returns, or is queued on the current stream, so no pass can lose a wait."""
    number, _, where = tag.partition("\n")
    layouts = ", ".join(f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in tensors)
    along = f" along {sorted(set(dims))}" * (kind in ALONG_A_DIM)
    what = f"is at {_NAMES.get(kind, kind)}, {number}, with [{layouts}]{along}"
    with Bare():
        if kind == "compare":
            _compare(channel_of(group).meet(what, [x.tolist() for x in tensors], where), dims, where)
            return []
        results, parcels = _results_like(tensors, kind, dims, group, tag), dict[object, list[int]]()
        for i, tensor in enumerate(tensors):
            parcels.setdefault((tensor.dtype, tensor.device), []).append(i)
        # Whatever may fail on one rank alone comes before the meeting.
        packed = [
            _Parcel(kind, group, [(tensors[i], results[i], dims[i]) for i in its]) for its in parcels.values()
        ]
        channel_of(group).meet(what, where=where)
        for parcel in packed:
            parcel.send()
    return results


class _Parcel:
    """The tensors of one dtype, in one buffer. Where they are whole, that has a row for each rank's piece."""

    def __init__(self, kind: str, group: str, items: Sequence[tuple[Tensor, Tensor, int]]) -> None:
        self._kind, self._group = kind, group_named(group)
        tensors, self._results, self._dims = zip(*items, strict=True)
        rows_in, rows_out = (self._group.size() if kind == its else 1 for its in ("psum_scatter", "all_gather"))
        width = sum(map(Tensor.numel, tensors)) // rows_in
        self._is_direct = len(items) == 1 and (rows_out == 1 or self._dims[0] == -tensors[0].dim())
        into = self._results[0] if self._is_direct else tensors[0].new_empty(rows_out * width)
        self._into = self._from = into.view(rows_out, width)
        if kind in ALONG_A_DIM:
            self._from = tensors[0].new_empty(rows_in, width)
        for part, pieces in self._pairs(self._from, tensors):
            part.copy_(pieces)

    def _pairs(self, buffer: Tensor, tensors: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """For each tensor: its part of the buffer, and a view of the tensor in the same shape."""
        rows = len(buffer)
        views = [
            x.unflatten(dim, (rows, x.shape[dim] // rows)).movedim(dim - 1, 0) if rows > 1 else x.unsqueeze(0)
            for x, dim in zip(tensors, self._dims, strict=True)
        ]
        parts = buffer.split([view.numel() // rows for view in views], 1)
        return [(part.view(view.shape), view) for part, view in zip(parts, views, strict=True)]

    def send(self) -> None:
        if not self._into.numel():
            return
        into, source, group = _lent(self._into), _lent(self._from), self._group
        if self._kind == "all_gather":
            _newest("all_gather_single", "all_gather_into_tensor")(into, source, group=group)
        elif self._kind == "psum_scatter" and not source.is_cpu:
            _newest("reduce_scatter_single", "reduce_scatter_tensor")(into, source, group=group)
        else:
            dist.all_reduce(source, group=group)
            if self._kind == "psum_scatter":  # gloo's own does the same, on one more copy
                into.copy_(source.view(group.size(), -1)[group.rank()])
        for part, pieces in () if self._is_direct else self._pairs(self._into, self._results):
            pieces.copy_(part)


def _newest(*names: str) -> Any:
    return next(getattr(dist, name) for name in names if hasattr(dist, name))


def _lent(buffer: Tensor) -> Tensor:
    """Flat and real. On the CPU it does not own the memory, which gloo's thread would hold for a while."""
    flat = (torch.view_as_real(buffer) if buffer.is_complex() else buffer).view(-1)
    return torch.frombuffer(buffer_of(flat), dtype=flat.dtype) if flat.is_cpu else flat


def sketch_of(tensor: Tensor) -> Tensor:
    """For the kind "compare": its sum, its norm, and how far rounding may move those on another rank."""
    with functorch.down_to(0), torch.no_grad():
        data = functorch.data_of(tensor).detach().to_dense()
        data = data if data.is_floating_point() or data.is_complex() else data.double()
        dtype = torch.float32 if data.element_size() == 2 else data.dtype
        total, norm = data.sum(dtype=dtype).real, torch.linalg.vector_norm(data, dtype=dtype)
        return torch.stack([total, norm, torch.full_like(norm, min(torch.finfo(data.dtype).eps ** 0.5, 0.01))])


def _differ(first: Sequence[float], second: Sequence[float]) -> bool:
    (total, norm, tolerance), distance = first, abs(first[0] - second[0]) + abs(first[1] - second[1])
    return distance > tolerance * (abs(total) + norm) or math.isfinite(norm) != math.isfinite(second[1])


def _compare(sketches: Sequence[Sequence[Sequence[float]]], are_shards: Sequence[int], where: str) -> None:
    """Replicated tensors must be equal on all ranks. One that is taken for a shard must not."""
    for i, (is_a_shard, *its) in enumerate(zip(are_shards, *sketches, strict=False)):
        other = next((rank for rank, sketch in enumerate(its) if _differ(its[0], sketch)), None)
        if is_a_shard and other is None and len(its) > 1:
            raise computed_outside(where)
        if not is_a_shard and other is not None:
            raise RematError(
                f"shard_map{where}: a replicated tensor differs between ranks 0 and {other}. It is number "
                f"{i} among the replicated arguments, followed by the differentiated tensors that fn "
                'closes over. Give all ranks the same seed, or pass that tensor as "sharded".'
            )


def computed_outside(where: str) -> RematError:
    return RematError(
        f"shard_map{where}: a sharded argument is computed from a differentiated tensor that is the same on "
        "all ranks, whose gradient would lack the other ranks' parts. Pass that tensor to shard_map, and "
        "compute the shard inside."
    )


_library = torch.library.Library("ftcheck", "FRAGMENT")
_library.define("send(Tensor[] tensors, str kind, int[] dims, str group, str tag) -> Tensor[]")
_library.impl("send", _send, "CompositeExplicitAutograd")
torch.library.register_fake("ftcheck::send", _results_like, lib=_library)
declare_pure(SEND := torch.ops.ftcheck.send.default)  # as it is, if all ranks repeat it together
