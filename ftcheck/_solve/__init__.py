"""Solvers, whose derivatives follow from the equation that they solve.

A solution gets its derivatives from one Newton step of size zero for each level (`implicit.py`). The Jacobian
in that step is a graph of plain autograd on the data below the transforms, so one backward pass serves a
whole batch, and it outlives the vmaps that it was made under (`jacobians.py`). To multiply by its inverse is
a linear program. The methods are `while_loop`s on plain tensors (`methods.py`). In a capture, the product is
first cut out of the trace as a graph of its own (`_graph/closures.py`).
"""
