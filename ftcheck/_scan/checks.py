"""What a step must be like for a rolled loop to equal the unrolled one. Each check raises `RunAsIs`."""

from collections.abc import Sequence

from torch import Tensor

from ftcheck._guard.failures import RunAsIs
from ftcheck._guard.signature import atom_key, meta_of, overlap
from ftcheck._jit.callees import DRAW
from ftcheck._jit.capture.edges import is_entangled
from ftcheck._jit.passes import nodes
from ftcheck._scan.body import Body
from ftcheck._scan.op import is_recorded
from ftcheck._torch import functorch
from ftcheck._transforms.rounding import HALF
from ftcheck._util.trees import Flat


def carry(body: Body, before: Flat, after: Flat) -> None:
    """The next step must be the very call that was captured."""
    for index, (old, new) in enumerate(zip(before.leaves, after.leaves, strict=True)):
        is_equal = old is new or (atom_key(old) is not None and atom_key(old) == atom_key(new))
        if index not in before.indices and not is_equal:
            raise RunAsIs(f"{before.path(index)} changes, and is not a tensor", "Make it one.")
    if body.metas[: body.carried] != body.operand_metas[: body.carried]:
        raise RunAsIs("it moves the carry to another device", "Start it there.")
    unchanged = (i for i, at in enumerate(body.outputs[: body.visible]) if at == i)
    if any(body.metas[i].dtype in HALF and functorch.is_tracked(before.tensors[i]) for i in unchanged):
        raise RunAsIs(
            "it hands on a half-precision weight in its carry, whose gradient each step would round",
            "Close over it.",
        )
    if body.captured.new_leaves:
        raise RunAsIs("it returns a new leaf tensor", "Use ftcheck.grad in place of requires_grad_().")


def writes(body: Body, tensors: Sequence[Tensor]) -> None:
    given = body.visible + body.scanned
    if any(at < given or at in body.captured.returned[: body.visible] for at in body.written):
        raise RunAsIs("it writes to its carry or its x", "Return a new tensor.")
    used = [tensors[at] for at in (*body.written, *range(given), *body.shared)]
    if overlap(used, range(len(body.written))):
        raise RunAsIs("it writes to memory that it also reads as another tensor", "Use a clone().")
    if any(body.results_require_grad[body.visible : body.carried]):
        raise RunAsIs(
            "it writes a value that needs a gradient to a tensor from outside", "Put that in the carry."
        )
    if body.written and any(map(_is_tracked_unseen, used)):
        raise RunAsIs("it writes to a tensor from outside, under several transforms", "Put that in the carry.")


def _is_tracked_unseen(tensor: Tensor) -> bool:
    return functorch.is_tracked(tensor) and not tensor.requires_grad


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


def draws(body: Body, tensors: Sequence[Tensor]) -> None:
    if not body.draws:
        return
    # A mask is laid out as its tensor is, and every step gets contiguous ones.
    carry, xs = tensors[: body.visible], tensors[body.visible : body.visible + body.scanned]
    given = [*map(meta_of, carry), *(meta_of(each).unstacked() for each in xs)]
    results = [
        body.captured.graph.results[at - body.count] for at in body.outputs[: body.visible] if at >= body.count
    ]
    if not all(each and each.is_contiguous for each in (*given, *results)):
        raise RunAsIs("it draws random numbers, and its carry or x is not contiguous", "Call contiguous().")
    # A tape rewinds one generator for an op.
    drawing = (
        node for node in body.captured.graph.module.graph.nodes if nodes.draws(node) and node.target is not DRAW
    )
    devices = body.captured.graph.devices | {each.device for node in drawing for each in nodes.tensors_of(node)}
    if is_recorded() and (body.generators or len(devices) > 1):
        raise RunAsIs(
            "it may draw from a generator other than its device's default", "Pass the noise in as xs."
        )
