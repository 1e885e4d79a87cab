"""What a step must be like for a rolled loop to equal the unrolled one. Each check raises `RunAsIs`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ftcheck._jit.callees import DRAW
from ftcheck._jit.capture.edges import is_entangled
from ftcheck._jit.failures import RunAsIs
from ftcheck._jit.passes import nodes
from ftcheck._jit.signature import atom_key, overlap
from ftcheck._scan.body import Body
from ftcheck._scan.op import is_recorded
from ftcheck._util.trees import Flat


def carry(body: Body, before: Flat, after: Flat) -> None:
    """The next step must be the very call that was captured."""
    for index, (old, new) in enumerate(zip(before.leaves, after.leaves, strict=True)):
        is_equal = old is new or (atom_key(old) is not None and atom_key(old) == atom_key(new))
        if index not in before.indices and not is_equal:
            raise RunAsIs(f"{before.path(index)} changes, and is not a tensor", "Make it one.")
    if body.metas[: body.carried] != body.operand_metas[: body.carried]:
        raise RunAsIs("it moves the carry to another device", "Start it there.")
    if body.captured.new_leaves:
        raise RunAsIs("it returns a new leaf tensor", "Use ftcheck.grad in place of requires_grad_().")


def writes(body: Body, tensors: Sequence[Tensor]) -> None:
    given = body.visible + body.scanned
    if any(at < given or at in body.captured.returned[: body.visible] for at in body.written):
        raise RunAsIs("it writes to its carry or its x", "Return a new tensor.")
    used = [tensors[at] for at in (*body.written, *range(given), *body.shared)]
    if overlap(used, range(len(body.written))):
        raise RunAsIs("it writes to memory that it also reads as another tensor", "Use a clone().")


def inner_gradients(body: Body, tensors: Sequence[Tensor]) -> None:
    """`torch.autograd.grad` follows the graph back through earlier steps, which a rolled step cannot see."""
    captured, outputs = body.captured, body.outputs[: body.visible]
    upstream = {body.count + i for i, _ in captured.edges.upstream}
    for at in (captured.inputs[i] for i in captured.differentiated):
        is_carry = at < body.visible and tensors[at].requires_grad
        starts_apart = sum(each is tensors[at] for each in tensors) == 1 and not is_entangled(
            [tensors[at]], tensors
        )
        stays_apart = is_carry and outputs[at] >= body.count and outputs.count(outputs[at]) == 1
        if not (starts_apart and stays_apart) or outputs[at] in upstream:
            raise RunAsIs("its torch.autograd.grad may reach into earlier steps", "Use ftcheck.grad.")


def draws(body: Body, generators: Sequence[Any]) -> None:
    graph, drawn = body.captured.graph, []
    for node in graph.module.graph.nodes:
        if nodes.draws(node) and node.target is not DRAW:
            drawn += nodes.tensors_of(node)
    # torch.func and plain autograd lay the numbers out differently, and a step may be repeated under either.
    if not all(each.is_contiguous() for each in drawn):
        raise RunAsIs("it draws random numbers for a tensor that is not contiguous", "Call contiguous() first.")
    # A tape rewinds one generator for an op.
    has_several = bool(generators) or len(graph.devices | {each.device for each in drawn}) > 1
    if body.draws and has_several and is_recorded():
        raise RunAsIs(
            "it may draw from a generator other than its device's default", "Pass the noise in as xs."
        )
