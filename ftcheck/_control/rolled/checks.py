"""What a step must be like for a rolled loop to equal the unrolled one. Each check raises `Uncapturable`."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ftcheck._control.op import is_recorded
from ftcheck._graph.callees import DRAW
from ftcheck._graph.effects import EFFECT
from ftcheck._graph.passes import nodes
from ftcheck._guard.failures import Uncapturable
from ftcheck._guard.signature import atom_key, overlap
from ftcheck._jit.step import CapturedStep
from ftcheck._program.edges import is_entangled
from ftcheck._program.meta import Meta, meta_of
from ftcheck._torch import functorch
from ftcheck._torch.ops import aten
from ftcheck._transforms.rounding import HALF
from ftcheck._util.trees import Flat


def carry(step: CapturedStep, before: Flat, after: Flat) -> None:
    """The next step must be the very call that was captured."""
    for index, (old, new) in enumerate(zip(before.leaves, after.leaves, strict=True)):
        is_equal = old is new or (atom_key(old) is not None and atom_key(old) == atom_key(new))
        if index not in before.indices and not is_equal:
            raise Uncapturable(f"{before.path(index)} changes, and is not a tensor", "Make it one.")
    if step.outputs[: step.carried] != step.operands[: step.carried]:
        raise Uncapturable("it moves the carry to another device", "Start it there.")
    unchanged = (i for i in range(step.visible) if step.handed_on.get(i) == i)
    if any(step.outputs[i].dtype in HALF and functorch.is_tracked(before.tensors[i]) for i in unchanged):
        raise Uncapturable(
            "it hands on a half-precision weight in its carry, whose gradient each step would round",
            "Close over it.",
        )
    if step.captured.new_leaves:
        raise Uncapturable("it returns a new leaf tensor", "Use ftcheck.grad in place of requires_grad_().")


def writes(step: CapturedStep, tensors: Sequence[Tensor]) -> None:
    captured, given = step.captured, step.visible + step.scanned
    written = [captured.inputs[i] for i in captured.written]
    if any(at < given or at in captured.returned[: step.visible] for at in written):
        raise Uncapturable("it writes to one of its arguments", "Return a new tensor.")
    used = step.operands_among(tensors)
    if overlap(used, range(step.visible, step.carried)):
        raise Uncapturable("it writes to memory that it also reads as another tensor", "Use a clone().")
    if any(step.outputs_require_grad[step.visible : step.carried]):
        raise Uncapturable(
            "it writes a value that needs a gradient to a tensor from outside", "Put that in the carry."
        )
    if written and any(map(_is_tracked_unseen, used)):
        raise Uncapturable(
            "it writes to a tensor from outside, under several transforms", "Put that in the carry."
        )


def _is_tracked_unseen(tensor: Tensor) -> bool:
    return functorch.is_tracked(tensor) and not tensor.requires_grad


def inner_gradients(step: CapturedStep, tensors: Sequence[Tensor]) -> None:
    """`torch.autograd.grad` follows the graph back through earlier steps, which a rolled step cannot see."""
    results, upstream = step.result_indices[: step.visible], {i for i, _ in step.captured.edges.upstream}
    for at in step.differentiated:
        is_carry = at < step.visible and tensors[at].requires_grad
        starts_apart = is_carry and sum(tensor is tensors[at] for tensor in tensors) == 1
        stays_apart = is_carry and results[at] is not None and results.count(results[at]) == 1
        if (
            not (starts_apart and stays_apart)
            or is_entangled([tensors[at]], tensors)
            or results[at] in upstream
        ):
            raise Uncapturable("its torch.autograd.grad may reach into earlier steps", "Use ftcheck.grad.")


def _is_row_major(meta: Meta) -> bool:
    strides = [stride for size, stride in zip(meta.shape, meta.stride, strict=True) if size > 1]
    return all(outer > inner for outer, inner in pairwise([*strides, 0]))


def draws(step: CapturedStep, tensors: Sequence[Tensor]) -> None:
    if not step.graph.draws:
        return
    # A mask has its dimensions in the order of its tensor's strides, and every step gets contiguous tensors.
    carry, xs = tensors[: step.visible], tensors[step.visible : step.visible + step.scanned]
    given = [*map(meta_of, carry), *(meta_of(x).unstacked() for x in xs)]
    results = [step.graph.results[i] for i in step.result_indices[: step.visible] if i is not None]
    metas = list(filter(None, (*given, *results)))
    if not all(map(_is_row_major, metas)):
        cause = "it draws random numbers, and its carry or x is transposed or expanded"
        raise Uncapturable(cause, "Call contiguous(), with any dimension that vmap maps first.")
    # The fused kernel also orders its numbers by whether its tensor has gaps.
    dropped = nodes.storages_read_by(step.graph.module.graph, [aten.native_dropout.default])
    inputs = nodes.inputs_of(step.graph.module.graph)
    if not (all(meta.is_contiguous for meta in metas) or dropped.isdisjoint(map(nodes.storage_of, inputs))):
        raise Uncapturable("it has dropout on a carry or an x that is not contiguous", "Call contiguous().")
    # A tape rewinds one generator for an op.
    drawing = (node for node in step.graph.nodes if nodes.draws(node) and node.target is not DRAW)
    devices = {device for device in step.graph.devices if device.type != "cpu"}
    devices |= {value.device for node in drawing for value in nodes.tensors_of(node)}
    if is_recorded() and (step.generators or len(devices) > 1):
        raise Uncapturable(
            "it may draw from a generator other than its device's default", "Pass the noise in as xs."
        )


def effects(step: CapturedStep) -> None:
    if any(node.target is EFFECT for node in step.graph.nodes):
        raise Uncapturable("it has a scan with a callback, and will be repeated", "Return the ys in its place.")


def shards(step: CapturedStep, tensors: Sequence[Tensor]) -> None:
    """`check_shards` must see how one step computes the shards of the next."""
    is_carried = any(step.operand_of(i) < step.carried for i, *_ in step.captured.shards)
    if is_carried and torch.is_grad_enabled() and any(map(functorch.is_tracked, tensors)):
        raise Uncapturable("it passes its carry to shard_map as a shard", "Put the shard_map around the loop.")
