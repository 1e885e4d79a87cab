"""The public transforms.

`grad` is `torch.func.vjp`, pulled back after its level has exited, so that only outer levels record the
backward pass.

Mixed mode runs the function under a torch function mode that notes each call (`mixed/calls.py`), and attaches
the result to its inputs with one `autograd.Function`.

Custom rules (`custom/`) run where they are called, so closures need no care. An argument is split into a part
that the innermost level does not follow, and a zero that only that level follows. `from_autograd` is a
program on a graph of plain autograd that was built once for each example.

A branch under `vmap` raises an exception that the `vmap` catches. It then calls the function for each group,
under a dispatch mode that refuses whatever must not happen twice. The guard's walk follows the Python state
in those calls, and in mixed mode's second one (`_guard/repeats.py`). A write to a new tensor that has no
batch, and an empty batch that torch fails on, also take another call (`batching/again.py`).

`hvp`, `hessian` and mixed mode run the function under a mode that turns forward mode off wherever reverse
mode records nothing (`_program/stops.py`).

Sums in half precision are widened by hooks that are set when a backward pass enters a loop (`rounding.py`).
"""
