"""`min_cut` on a region that is about to close."""

from ftcheck._plan.cut import minimum_cut
from ftcheck._tape.dependencies import Dependencies
from ftcheck._tape.planning.numbered import NumberedTape
from ftcheck._tape.regions import Region
from ftcheck._tape.tape import Value, describe_call
from ftcheck._torch import ops
from ftcheck.policies import MinCut


def choose_by_cut(region: Region, policy: MinCut) -> list[Value]:
    is_older = lambda value: value.node is None or value.node.order < region.start
    nodes = Dependencies(is_older, [claim.value for claim in region.live_claims() if claim.value]).in_order()
    tape = NumberedTape(region, nodes)
    once, never, free = set(), set(), set()
    for i, value in enumerate(tape.values):
        assert value.node is not None
        tag = policy.tag(describe_call(value.node, value.names, region.batch_size))
        if not tape.is_own(i) or tag:
            free.add(i)
        elif tag is False:
            never.add(i)
        elif ops.is_matmul(value.node.op):
            once.add(i)
    zeros = [0] * len(nodes)
    cut = minimum_cut(tape.graph(zeros, zeros), frozenset(once), frozenset(never), frozenset(free))
    return [tape.values[i] for i in cut if tape.is_own(i)]
