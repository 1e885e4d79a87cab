"""`psum`, `pmean`, `all_gather` and `psum_scatter`."""

import numbers
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ftcheck._distributed.axes import group_of
from ftcheck._distributed.boundary import is_inside
from ftcheck._program.collective import collective
from ftcheck._program.send import ALONG_A_DIM
from ftcheck._program.shards import collectives_behind
from ftcheck._torch.autograd import graph_task_id
from ftcheck._torch.compilers.dynamo import graph_break
from ftcheck._torch.distributed import device_of, is_dtensor
from ftcheck._transforms.common import is_array
from ftcheck._util.objects import is_record
from ftcheck._util.ranks import channel_of
from ftcheck._util.sites import user_site
from ftcheck._util.trees import Flat

Tree = TypeVar("Tree")


def flattened(tree: Any, name: str, caller: str) -> Flat:
    flat = Flat(tree, name).opened(lambda _: True, caller, only=is_record)
    for index in flat.holders(lambda _: True):
        flat.refuse(index, caller, "Or pass its tensors.")
    return flat


def sent(kind: str, flat: Flat, chosen: Sequence[int], group: Any, caller: str, dim: int = 0) -> list[Any]:
    """The leaves, with the `chosen` ones after a collective. A number is sent as a tensor."""
    leaves, indices = list(flat.leaves), []
    for i in chosen:
        if isinstance(leaves[i], numbers.Number):
            leaves[i] = torch.tensor(
                leaves[i], device=flat.tensors[0].device if flat.tensors else device_of(group)
            )
        if is_array(leaf := leaves[i]) or is_dtensor(leaf) or (isinstance(leaf, Tensor) and leaf.is_sparse):
            raise TypeError(
                f"{caller}: {flat.path(i)} must be a plain dense tensor, got a {type(leaf).__name__}"
            )
        if isinstance(leaf, Tensor):
            leaves[i] = leaf.long() if leaf.dtype is torch.bool and kind != "all_gather" else leaf
            indices.append(i)
    for i in indices if kind in ALONG_A_DIM else ():
        if not -len(shape := leaves[i].shape) <= dim < len(shape):
            raise ValueError(f"{caller}: {flat.path(i)} has shape {list(shape)}, and so no dimension {dim}")
        if kind == "psum_scatter" and shape[dim] % group.size():
            raise ValueError(
                f"{caller}: {flat.path(i)} has shape {list(shape)}, which {group.size()} ranks "
                f"cannot share along dimension {dim}"
            )
    tensors, name = [leaves[i] for i in indices], group.group_name
    refusal = "" if kind == "leave" else _why_not_differentiable(tensors, name, caller)
    for i, result in zip(indices, collective(kind, tensors, name, dim, refusal=refusal), strict=True):
        leaves[i] = result
    return leaves


def _why_not_differentiable(tensors: Sequence[Tensor], group: str, caller: str) -> str:
    """Outside `shard_map`, each rank would differentiate its own copy of the result, and those would add up."""
    is_repeated = graph_task_id() >= 0  # as mixed mode calls its function again in a backward pass
    if is_repeated or is_inside(group) or not (channel := channel_of(group)).has_mapped:
        return ""
    if collectives_behind(tensors, group).isdisjoint(("shard", "leave")) or channel.size == 1:
        return ""
    return (
        f"{caller} at {user_site()} is outside shard_map, on one of its results, so a gradient through it "
        "would count each rank's copy. Move it inside, or pass it a detach()."
    )


def _apply(kind: str, caller: str, tree: Any, axis: Any, dim: int = 0) -> Any:
    if (group := group_of(axis, caller)) is None:
        return tree
    flat = flattened(tree, "tree", caller)
    channel_of(group.group_name).has_sent_outside |= not is_inside(group.group_name)
    leaves = sent(kind, flat, range(len(flat.leaves)), group, caller, dim)
    if caller == "pmean":
        leaves = [leaf / group.size() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    return flat.spec.unflatten(leaves)


@graph_break
def psum(tree: Tree, axis: Any = None) -> Tree:
    """The sum of a pytree over the ranks of `axis`, on each of them.

    Args:
        tree: Its tensors have the same shapes on all ranks.
        axis: A process group, or a `DeviceMesh` of one dimension. The default is all ranks. With no process
            group at all, this and the other collectives return `tree` itself.

    Returns:
        A pytree like `tree`. A Python number in it has become a tensor.

    >>> psum({"loss": torch.tensor(2.0)})
    {'loss': tensor(2.)}
    """
    return _apply("psum", "psum", tree, axis)  # type: ignore[no-any-return]


@graph_break
def pmean(tree: Tree, axis: Any = None) -> Tree:
    """The mean of a pytree over the ranks of `axis`, in which each rank has the same weight.

    Args:
        tree: As for `psum`.
        axis: As for `psum`.

    Returns:
        The `psum`, divided by the number of ranks.

    >>> pmean(torch.tensor(2.0))
    tensor(2.)
    """
    return _apply("psum", "pmean", tree, axis)  # type: ignore[no-any-return]


@graph_break
def all_gather(tree: Tree, axis: Any = None, dim: int = 0) -> Tree:
    """Put a pytree together from each rank's piece of it.

    Args:
        tree: As for `psum`.
        axis: As for `psum`.
        dim: The dimension along which the pieces lie.

    Returns:
        Each tensor, concatenated with those of the other ranks in their order.

    >>> all_gather(torch.ones(2))
    tensor([1., 1.])
    """
    return _apply("all_gather", "all_gather", tree, axis, dim)  # type: ignore[no-any-return]


@graph_break
def psum_scatter(tree: Tree, axis: Any = None, dim: int = 0) -> Tree:
    """Add a pytree up over the ranks, and leave each a piece. It is the adjoint of `all_gather`.

    Args:
        tree: As for `psum`.
        axis: As for `psum`.
        dim: The dimension to split, which the number of ranks must divide.

    Returns:
        This rank's piece of the sum of each tensor.

    >>> psum_scatter(torch.ones(2))
    tensor([1., 1.])
    """
    return _apply("psum_scatter", "psum_scatter", tree, axis, dim)  # type: ignore[no-any-return]
