"""The program primitive: a pure function of tensors as one node under every transform.

Calling a program (`call.py`) peels the innermost transform, and calls a derived program on the level below,
until none is left and it runs. Programs never change. A run returns an outcome, from which each level takes
its part on the way back: a vmap learns which results lack its batch, and the first grad level gets the
residuals to save. Before it runs, a program can say what shapes it returns, what effects it has, and whether
it keeps residuals.

A jitted call and a rolled loop are both `Nested` programs (`nests.py`). Their rules only add a transform to a
nest, and `run` deals with the whole nest. For `jit`, it traces that derivative once (`_jit/staged.py`).

Random numbers have one owner for each call (`draws.py`). They are drawn again by rewinding the generators,
and the draws must match the forward pass's in kind, layout and final state. Inductor never sees a random op.
"""
