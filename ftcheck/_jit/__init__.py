"""`jit`: a function as a program whose every derivative is captured once, as a graph.

Derivatives are traced from the Python, since a graph has lost custom backwards, hooks and `no_grad`. That may
happen long after the call, so the guard puts the state of the call back meanwhile. A derivative that cannot
be traced runs as Python in that state.

A failure of any kind is an `Uncapturable`, and one object decides what follows (`_guard/failures.py`). A
function that fills a memo gets a capture for that call alone, whose guard is on the state from before. A few
calls that would read a tensor's values are replaced by ones that do not (`capture/substitutes.py`). Each
kernel is held to the strides of its fake result wherever a view, a random mask or another graph depends on
them (`_graph/passes/layouts.py`).
"""
