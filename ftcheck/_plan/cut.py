"""The fewest bytes to keep so that no forbidden step runs again: a minimum cut."""

from functools import lru_cache

from ftcheck._plan.graph import Dataflow


@lru_cache(maxsize=64)
def minimum_cut(
    graph: Dataflow, once: frozenset[int], never: frozenset[int], free: frozenset[int]
) -> frozenset[int]:
    """The items to keep.

    Items in `once` must not be recomputed, those in `never` must not be kept, and those in `free` are
    kept anyway. Of equal cuts this gives the earliest, which the forward pass most likely holds already.
    """
    import networkx  # it comes with torch, and takes a while to import

    # Flow runs from the demands back to what must not be recomputed. Edges with no capacity are infinite.
    network = networkx.DiGraph()
    network.add_nodes_from(("demand", "limit"))
    for index, item in enumerate(graph.items):
        if index in free:
            continue
        needed, recomputed = ("needed", index), ("recomputed", index)
        network.add_edge(needed, recomputed, **({} if index in never else {"capacity": item.nbytes or 1}))
        if item.demanded_at is not None:
            network.add_edge("demand", needed)
        if index in once:
            network.add_edge(recomputed, "limit")
        else:
            network.add_edges_from((recomputed, ("needed", read)) for read in graph.steps[item.step].reads)
    _, (late, early) = networkx.minimum_cut(network, "demand", "limit")
    return (
        frozenset(i for i in range(len(graph.items)) if ("needed", i) in late and ("recomputed", i) in early)
        | free
    )
