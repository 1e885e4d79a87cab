"""Where gradients flow in a rolled loop, over any number of steps, from where they flow in one."""

from collections.abc import Iterable
from itertools import compress

import networkx

from ftcheck._program.program import Mask
from ftcheck._scan.body import Body


def tracked(body: Body, mask: Mask) -> tuple[Mask, Mask]:
    """The operands and the outputs that need a gradient at some step, if the loop's inputs in `mask` do."""
    if (flow := _flow(body, mask)) is None:
        outputs = tuple(each.is_inexact for each in body.metas)
        return (*outputs[: body.visible], *mask[body.visible :]), outputs
    found = _reachable(flow.reverse(), compress(range(body.count), mask))
    return found[: body.count], found[body.count :]


def reached(body: Body, mask: Mask, used: Mask) -> Mask:
    """The inputs in `mask` that the cotangents of the `used` outputs may flow to."""
    if (flow := _flow(body, mask)) is None:
        return mask
    found = _reachable(flow, compress(range(body.count, len(flow)), used))
    return tuple(wanted and is_found for wanted, is_found in zip(mask, found, strict=False))


def _flow(body: Body, mask: Mask) -> networkx.DiGraph | None:
    """Its nodes are the operands and then the outputs. None if the capture did not track all of `mask`."""
    captured, flow = body.captured, networkx.DiGraph()
    if any(mask[at] and not known for at, known in zip(body.sources, captured.requires_grad, strict=True)):
        return None
    flow.add_nodes_from(range(body.count + len(body.outputs)))
    flow.add_edges_from((i, body.count + i) for i in range(body.carried))  # to the step before
    for i, at in enumerate(body.outputs, body.count):
        operands = [at] if at < body.count else [body.sources[j] for j in captured.reaches[at - body.count]]
        flow.add_edges_from((i, operand) for operand in operands)
    return flow


def _reachable(flow: networkx.DiGraph, starts: Iterable[int]) -> Mask:
    found = {node for layer in networkx.bfs_layers(flow, list(starts)) for node in layer}
    return tuple(node in found for node in range(len(flow)))
