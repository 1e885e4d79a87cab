"""Control flow: `scan`, `while_loop` and `cond`.

A rolled `scan` is a program whose inputs are the first carry, the xs and the closed-over tensors
(`rolled/program.py`). Its step is captured on example tensors, and `_jit/step.py` is all that a loop sees of
that.

A derivative of a loop is a loop over that derivative of its step, for any vmaps and jvps around at most one
pass of reverse mode (`rolled/places.py`). Which carries have a batch or need a gradient is a fixed point,
found by tracing. A missing tangent or cotangent stays missing, since a zero could turn into NaN, so the first
and last steps may have graphs of their own (`rolled/plan.py`).

Sweeps call those graphs directly (`rolled/sweeps.py`). The forward sweep lays down checkpoints. The backward
sweep frees each as it goes, which it could not do with saved tensors, so autograd saves a token for them.
Without the token's checkpoints, it starts again from the inputs.

Reverse over reverse follows from another rule: a loop is a row of shorter loops, cut at the checkpoints. Each
is one node, so the rule applies again in its backward pass. Rows also serve wherever a sweep raises
`NoSweep`, as when a derivative of the step has no graph, or when it would show that a carry has its batch
from the first step on.

In a capture or a region, each derivative is one op (`op.py`). The generators' states travel from the first op
to the later ones as a tensor. A budget adds up the op's memory from the graphs of its sweep
(`rolled/memory.py`), and may tell it to keep to a part of its share.

A stream is a scan over indices whose step begins with a pure op that fetches the batch (`stream.py`). A
callback is the opposite: an op that no pass drops and no backward pass repeats (`_graph/effects.py`).

A resumable sweep also writes its ys and its running cotangents to its store (`rolled/resume.py`).

A `while_loop` is a rolled scan whose first carry is the predicate. Its first run goes on until that is false,
and thins its checkpoints as it goes. Every later run is a scan of the length that the first one found. Where
the predicate is mapped, the step itself feeds a stopped example the operands of a live one, and selects
(`predicates.py`).

A `cond` is two programs, each of which runs one branch or gives zeros, and a select between them (`cond.py`).
"""
