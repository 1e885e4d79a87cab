"""Small things that every layer may use.

The state of a recording hangs on the recorder and the hooks, which follow the autograd engine to its threads.
This is all the state that the whole process shares, anywhere in ftcheck:

- The counter `tick` (`_tape/tape.py`). It orders nodes, claims and regions across threads.
- The index of kept tensors by storage (`_tape/memory/kept.py`). One region may write to what another keeps.
  It is weak, and has a lock.
- The tasks of running backward passes (`_tape/tasks.py`). An unpack hook is told nothing else about its
  backward pass. It is weak.
- When a region last opened (`_tape/scopes.py`). `grad` records its backward pass only if one may have.
  Another thread's region costs time only.
- The names given so far (`_tape/names.py`). `save_names` warns of a name that was never given.
- The class of each op, and the ops declared pure (`_tape/ops/opclass.py`). They never change otherwise.
- The locks on generators and backend flags (`_tape/ops/`). A replay rewinds or sets them for a moment.
- Recent plans and cuts (`_tape/planning/budget.py`, `_plan/cut.py`). A training loop plans once. They are
  bounded, and hold no tensor.
- The live graphs by digest, and the ops `ftcheck.call` and `ftcheck.draw` (`_graph/callees.py`). An op can
  name a graph or a loop only by a string. The table is weak.
- The two ops of a grouped matmul (`_rules/forms/experts.py`). torch has one registry of ops.
- The live streams and callbacks, and the runs that this process is in (`_control/stream.py`,
  `_graph/effects.py`, `_control/rolled/resume.py`). An op can name them only by a number. The tables are
  weak.
- The channel of each process group, and which running calls use one (`_util/ranks.py`). An op can name a
  group only by a string. The table of channels is weak.
- The leaves that have been passed as shards (`_program/shards.py`). Outside `shard_map`, nothing else marks
  one. The table is weak.
- The record that `explain` is making (`_torch/profiler.py`). A long sweep pauses it, and a process has one
  profiler.
- The checkpoints of rolled loops, by token (`_control/rolled/program.py`). A graph can carry only tensors.
  The table is weak.
- The captures of loops and branches outside `jit`, and the branches that have been compared (`_jit/step.py`,
  `_control/cond.py`). Their closures are new at each call. Both are bounded, and hold none of their tensors.
- The lock on captures (`_graph/lock.py`). torch's tracer is not thread-safe, and a capture swaps the user's
  tensors.
- The handler of `SIGINT`, during a call on the main thread (`_util/interrupts.py`). It passes each signal on
  to the handler from before.
- The flag behind `torch.compiler.is_compiling`, during a capture (`_torch/compilers/tracing.py`). Libraries
  ask it, and torch has only the one.
- How many libraries of kernels have been built (`_torch/compilers/libraries.py`). Precompiled headers pay
  only from the fifth on.
- The garbage collector, which is off during a capture or a compilation (`_util/state.py`). Finalizers would
  be taken for a part of the function, and a compiler makes many objects.
- The verdicts on mixed mode that a GPU has yet to deliver (`_transforms/mixed/checks.py`). To wait for one
  would stall the device. The queue is bounded.
- The live TorchScript functions (`_torch/compilers/script.py`). A call of one cannot be intercepted, so their
  plans are dropped beforehand. The list is weak.
- When each CUDA storage was last armed (`_tape/memory/checksums.py`). Arming it again would hide a write. The
  table is weak.
- The tensors that have left `from_autograd` (`_transforms/custom/escapes.py`). Any later code may use one.
  The table is weak.
- The old module paths that pickles name (`_compat.py`). `pickle` looks for them in `sys.modules`.
- Shared layouts, tensor kinds, sites, settings and module subclasses (Caches beside them). They keep a long
  tape small, and are bounded.

One context variable tells `custom_vjp` and `jit` that `linearize` is around them, another tells `vjp` that
its pullback may become a residual, a third tells a capture that an op may fail, a fourth tells `shard_map`
that a Jacobian is around it, and a fifth collects a first call's waits for `explain`. There are two
`threading.local`s. One, in `_torch/autograd.py`, passes a tensor to a hook that runs at once. The other, in
`_jit/capture/watch.py`, lets a jitted function find the capture that it is called in.
"""
