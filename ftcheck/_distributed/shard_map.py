"""`shard_map`: run a function on each rank's piece, with the derivatives that one process would give."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ftcheck._distributed import dtensors
from ftcheck._distributed.axes import group_of
from ftcheck._distributed.boundary import Boundary, is_inside
from ftcheck._distributed.collectives import flattened, sent
from ftcheck._program.collective import collective, mixes_rows, over_a_basis
from ftcheck._program.shards import check_shards
from ftcheck._torch import functorch
from ftcheck._torch.distributed import is_dtensor
from ftcheck._transforms.common import check_callable, wraps
from ftcheck._transforms.copies import copyable
from ftcheck._transforms.mixed.calls import shown
from ftcheck._util.objects import is_record
from ftcheck._util.ranks import channel_of
from ftcheck._util.trees import Flat

_IN, _OUT = ("replicated", "sharded"), ("sum", "mean", "sharded")


@copyable
def shard_map(fn: Callable[..., Any], in_specs: Any, out_spec: Any, axis: Any = None) -> Callable[..., Any]:
    """Run `fn` on every rank, each with its own piece of the sharded arguments.

    Any derivative of the result is that of the whole computation in one process. For a replicated tensor each
    rank gets the whole gradient, and for a sharded one its piece. With no process group it is `fn` itself.

    Args:
        fn: It may call `psum` and the other collectives. What it closes over counts as replicated.
        in_specs: For each positional argument, "replicated" if all ranks hold the same, or "sharded" if each
            holds its own piece, or a tree of those. Keyword arguments are replicated.
        out_spec: "sum" or "mean" to combine the ranks' results, or "sharded" to leave each its own, or a tree
            of those. If an argument is a DTensor, a sharded result is one too.
        axis: A process group, or a `DeviceMesh` of one dimension. The default is all ranks.

    Returns:
        A function of this rank's arguments, which all ranks must call together.

    >>> loss = shard_map(lambda w, x: (w * x).sum(), ("replicated", "sharded"), "sum")
    >>> loss(torch.tensor(2.0), torch.ones(3))
    tensor(6.)
    """
    check_callable(fn, "shard_map")
    in_specs = tuple(in_specs) if isinstance(in_specs, list) else in_specs
    for name, specs, allowed in (("in_specs", in_specs, _IN), ("out_spec", out_spec, _OUT)):
        for spec in Flat(specs, name, keep_none=True).leaves:
            if spec not in allowed:
                raise ValueError(
                    f"shard_map: {name} must be made of {' or '.join(map(repr, allowed))}, got {spec!r}"
                )

    @wraps(fn)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        flat = Flat((args, kwargs), "arguments")
        specs = _specs_of(Flat(args, "args"), in_specs, "in_specs")
        if (group := group_of(axis, "shard_map")) is None:
            return fn(*args, **kwargs)
        (channel := channel_of(group.group_name)).expect()
        channel.has_mapped = True
        if is_inside(group.group_name):
            raise ValueError("shard_map: it is inside another over the same axis. Call its function directly.")
        boundary = Boundary(group.group_name, fn)
        (args, kwargs), mesh = _entered(flat, specs, group, boundary)
        # A device's backward thread would number its autograd nodes in another way.
        with boundary, torch.autograd.set_multithreading_enabled(False):
            output = flattened(fn(*args, **kwargs), "output", "shard_map")
        output = Flat(output.rebuild(map(boundary.swap, output.tensors)), "output")
        boundary.close(output.tensors)
        return _left(output.opened(lambda _: True, "shard_map"), out_spec, group, mesh)

    return mapped


def _specs_of(flat: Flat, specs: Any, name: str) -> list[str]:
    try:
        return flat.match(specs, name, prefix=True)
    except ValueError as error:
        raise ValueError(f"shard_map: {error}") from None


def _entered(flat: Flat, specs: list[str], group: Any, boundary: Boundary) -> tuple[Any, Any]:
    """The arguments as local values, and the mesh of any DTensors among them."""
    specs, mesh = [*specs, *["replicated"] * (len(flat.leaves) - len(specs))], None
    for index in flat.holders(lambda _: True):
        if specs[index] == "sharded" and not is_record(flat.leaves[index]):
            flat.refuse(index, "shard_map", "For a module, pass its parameters, as `as_function` gives them.")
    while records := flat.holders(lambda _: True, only=is_record):
        specs = [specs[i] for i in flat.open(records)]
    leaves = list(shown(flat).leaves)
    chosen = {spec: [i for i in flat.indices if specs[i] == spec] for spec in _IN}
    if (transform := over_a_basis.get()) and any(functorch.has_tangent(leaves[i]) for i in chosen["sharded"]):
        raise mixes_rows(transform, "a sharded argument")
    check_shards((leaves[i] for i in chosen["sharded"] if not is_dtensor(leaves[i])), boundary.group)
    put_back = {}
    for i in (i for i in flat.indices if is_dtensor(leaves[i])):
        path = flat.path(i).replace("arguments[0]", "args").replace("arguments[1]", "kwargs")
        leaves[i], mesh, put_back[i] = dtensors.to_local(leaves[i], group, specs[i], path)
    for kind, indices in zip(("enter", "shard"), chosen.values(), strict=True):
        for i, tensor in zip(indices, boundary.enter(kind, [leaves[i] for i in indices]), strict=True):
            leaves[i] = put_back[i](tensor) if i in put_back else tensor
    # A module's parameters enter together, so that each rank may use any of them.
    parameters = {id(x): x for module in leaves if isinstance(module, nn.Module) for x in module.parameters()}
    if torch.is_grad_enabled():
        boundary.let_in([x for x in parameters.values() if functorch.is_tracked(x) and not is_dtensor(x)])
    return flat.spec.unflatten(leaves), mesh


def _left(output: Flat, out_spec: Any, group: Any, mesh: Any) -> Any:
    specs = _specs_of(output, out_spec, "out_spec")
    leaves = sent("leave", output, [i for i, spec in enumerate(specs) if spec != "sharded"], group, "shard_map")
    for i, (leaf, spec) in enumerate(zip(leaves, specs, strict=True)):
        if isinstance(leaf, Tensor) and spec == "mean":
            leaves[i] = leaf / group.size()
        elif isinstance(leaf, Tensor) and spec == "sharded":
            if is_dtensor(leaf):
                raise TypeError(f"shard_map: {output.path(i)} is a DTensor. Return its to_local().")
            if mesh is not None:
                leaves[i] = dtensors.from_local(leaf, group, mesh, output.path(i))
            elif functorch.is_tracked(leaf):  # a copy, which its caller may write to
                leaves[i] = collective("shard", [leaf], group.group_name, gives_rows=True)[0].clone()
    return output.spec.unflatten(leaves)
