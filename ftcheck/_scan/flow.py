"""Where gradients flow in a rolled loop, over any number of steps, from where they flow in one."""

from collections.abc import Iterable
from itertools import compress

import networkx

from ftcheck._program.program import Mask
from ftcheck._scan.body import Body


def is_known(body: Body, mask: Mask) -> bool:
    """Whether the capture tracked all of these inputs. It sees only the innermost level."""
    return all(compress(body.requires_grad, mask))


def tracked(body: Body, mask: Mask) -> tuple[Mask, Mask]:
    """The operands and the outputs that need a gradient at some step, if the loop's inputs in `mask` do."""
    found = _reachable(_flow(body).reverse(), compress(range(body.count), mask))
    return found[: body.count], found[body.count :]


def reached(body: Body, mask: Mask, used: Mask) -> Mask:
    """The inputs in `mask` that the cotangents of the `used` outputs may flow to."""
    if not is_known(body, mask):
        return mask
    found = _reachable(_flow(body), (body.count + i for i, is_used in enumerate(used) if is_used))
    return tuple(wanted and is_found for wanted, is_found in zip(mask, found, strict=False))


def _flow(body: Body) -> networkx.DiGraph:
    """Its nodes are the operands and then the outputs."""
    captured, flow = body.captured, networkx.DiGraph()
    flow.add_nodes_from(range(body.count + len(body.outputs)))
    flow.add_edges_from((i, body.count + i) for i in range(body.carried))  # to the step before
    for i, at in enumerate(body.outputs, body.count):
        operands = [at] if at < body.count else [body.sources[j] for j in captured.reaches[at - body.count]]
        flow.add_edges_from((i, operand) for operand in operands)
    return flow


def _reachable(flow: networkx.DiGraph, starts: Iterable[int]) -> Mask:
    found = {node for layer in networkx.bfs_layers(flow, list(starts)) for node in layer}
    return tuple(node in found for node in range(len(flow)))
