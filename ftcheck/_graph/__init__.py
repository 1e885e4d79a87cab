"""Captured graphs: passes over them, and the back ends that run them.

A graph (`graph.py`) is immutable, and the ways to lower it are pure functions (`lowering.py`). An executable
(`executable.py`) joins a graph to its options, and keeps what was lowered and checked. Equal executables are
one object, so they compile once. Inside a region or another capture, one with no effects is the single op
`ftcheck.call`.

Passes (`passes/`) are pure functions from graph to graph. Writes stay in the graph as they are, and each pass
asks which storages are written. The tape runs during a capture, so an inner region's replays become nodes.
They are marked as barriers, and `share.py` merges equal nodes elsewhere, within one pass and only if the peak
does not rise. Random results are kept in a captured region, since a traced replay would draw again. A region
around the whole function is left out, except from the joint graph of a first derivative.

A budget (`passes/values.py`, `_plan/evict.py`, `fit.py`) turns a graph into ops on versions of storages,
simulates them under the limit, and writes the schedule out as a graph. `memory_budget` has a planner of its
own, because it must choose before the backward pass exists, and can only keep a value or not.

Inductor gets a graph in which sums of products are merged, and scales are moved to the small operand
(`passes/products.py`). Its pattern matcher is off, and the ops that it is known to get wrong are calls that
it cannot see into. On the CPU, tiny matmuls become loops that it can fuse, and a product with few columns is
computed as its transpose (`passes/kernels.py`).

Its code runs directly on the CPU (`_torch/compilers/inductor.py`), since torch's wrappers take longer than a
tiny graph does. Inductor is stopped once it has written its code, and all of a graph's kernels are built as
one library, or one for each core, since a C++ compiler spends most of its time on the headers
(`libraries.py`). The generated function and those libraries are all that the cache on disk holds
(`compiler/disk.py`), so a warm process never imports the compiler. Small buffers that no result can see are
made once (`scratch.py`).

The check (`compiler/`) runs the compiled code and the plain graph in turn, and compares sketches of their
results. A difference beyond the usual rounding is then held against runs of the plain graph with a few bits
less. If those move the result as far, the result is ill-conditioned and the code is not at fault. That needs
no float64, which would not fit a budget and is slow on most GPUs.
"""
