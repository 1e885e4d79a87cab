"""The tape engine: record a region's ops once, and replay the ones that a backward pass needs.

torch's checkpoint cannot serve, since its saved-tensor hooks do not run under torch.func. An
`autograd.Function` whose backward calls `vjp` drops the gradients of closed-over tensors. To call the
function again is silently wrong if its state has moved. So `remat` runs the function once, writes its ops to
a tape, and replays some of them in the backward pass. Every value can always be had: it is kept, or its op
can run on values that can be had. Regions, policies and plans only choose between the two, so a mistake in
them costs memory or time and not correctness.

Take `grad(remat(f))`, where f computes `a = x.cos()`, `b = a.exp()` and `b.sum()`.

Record (`record/`). The recorder sits below autograd, torch.func and the user's modes, so it sees plain
tensors. For each op it *decides* whether a replay would be safe, *runs* the op, and *commits* a node. `x` has
no slot, so the node for `cos` keeps it. The storage of `a` gets a slot and a value, and the node for `exp`
refers to that value and not to the tensor.

Pack (`hooks.py`, `wrappers.py`). Autograd saves `x` for `cos`, and `b` for `exp`. The pack hook strips
torch.func's wrappers, keeps each level's autograd edge, and looks at the data. `x` is an input, so it is
kept. `b` has a slot, so autograd gets a claim. When `f` returns, `a` and `b` are freed:

    autograd: SumBackward -> ExpBackward -> CosBackward
                                  |              |
                                claim          kept x
                                  |
    tape:                      value b -> exp -> value a -> cos -> kept x

Nothing refers to the node for `sum`, so that goes too. Under a policy such as `save_ops(aten.cos)`, value `a`
would be kept, and the tape behind it freed.

Replay (`schedule.py`, `replay.py`). `ExpBackward` unpacks its claim. A walk from value `b` finds `exp` and
`cos`, which run again on `x`. The copy of `a` is freed after its last use, and that of `b` with the autograd
node that asked for it.

Writes (`memory/`, `storages.py`). Hooks turn off autograd's version check, so claims and kept tensors do
their own. A write that a recorder sees copies what it would spoil. For the others, each CPU or CUDA storage
made in a region is left copy-on-write with no second owner: any request for a writable pointer clears that
flag, and the storage is then copied at each read. An input that autograd has not saved is copied or gets a
checksum. On CUDA it is armed too, so that the sums are compared only after a possible write. CUDA's allocator
ignores `record_stream` on an armed storage, so the recorder disarms it for that call, and makes the call
itself for what a second stream reads.

Randomness (`ops/rng.py`). An op draws from a copy of its generator, whose state is then written back, so no
other thread can come between the recorded state and the draw. On CUDA that write would make cuDNN reseed its
dropout, so the op draws from the generator itself, and a replay checks that it ends in the same state.

Planners see a graph of numbers at the region's exit. The forward pass keeps a guess, and the exit recomputes
what the plan wants and the guess lacks. `min_cut` is a maximum flow. `memory_budget` cuts the tape at narrow
points, and fills the rest of the limit greedily against a simulation of both passes.

A shortcut for speed stays only if removing it costs 3% on some row of the benchmark. These do: torch's direct
bindings for common ops, reading only the backend flags that a kernel can depend on, and softmax's tangent. So
do three more together: `save_matmuls` answers from the op alone, a kernel that only reads leaves the tripwire
on, and kept tensors are indexed at the first write.
"""
