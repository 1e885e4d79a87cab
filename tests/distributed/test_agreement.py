"""Ranks agree on their plans. If they differ or one raises, all get an error, and can go on afterwards."""

import contextlib
import shutil
from functools import partial

import pytest
import torch
import torch.distributed as dist
from distributed.programs import after_adam, loss, problem, spread
from distributed.ranks import device, mine, on_ranks
from measure import op_count, peak_bytes
from support import assert_equal

import ftcheck as ft

SHARDED = ft.shard_map(partial(loss, gather=ft.all_gather), "sharded", "sum")


@contextlib.contextmanager
def raises_and_goes_on(error, words):
    with pytest.raises(error, match=words):
        yield
    dist.barrier()
    assert ft.psum(torch.ones(())) == dist.get_world_size()


@pytest.mark.parametrize("extra_op", [False, True])
@pytest.mark.slow
@on_ranks(2)
def test_uneven_batches_share_a_plan_and_one_rank_may_capture_again(extra_op):
    weights, _, x = problem(8, 64, 121)
    scale = lambda x: x * 1 if extra_op and dist.get_rank() else x
    limit = (560 if extra_op else 400) * 1024
    step = ft.jit(ft.grad(lambda weights, x: SHARDED(weights, scale(x))), budget=limit)
    for batch in (x, x[:-1], x[:-2]):
        shards = mine(weights), mine(batch)
        assert_equal(step(*shards), mine(ft.grad(loss)(weights, batch)), 1e-10)
    assert peak_bytes(lambda: step(*shards), device()) <= limit


@pytest.mark.slow
@on_ranks(2)
def test_a_budget_that_one_rank_cannot_meet_is_refused_on_all():
    weights, _, x = problem(8, 64, 400)
    with raises_and_goes_on(ft.RematError, "The smallest budget"):
        ft.jit(ft.grad(SHARDED), budget="300KiB")(mine(weights), x if dist.get_rank() else x[:2])


@pytest.mark.parametrize("nest", ["grad", pytest.param("twice", marks=pytest.mark.slow)])
@on_ranks(2)
def test_a_rolled_scan_takes_the_fewest_checkpoints_of_any_rank(nest):
    weights, rate, x = problem()
    derive = (lambda f: ft.grad(ft.grad(f, 1), 1)) if nest == "twice" else partial(ft.grad, argnums=1)
    f = spread("data", steps=6, on_step=ft.jit, checkpoints=2 + 3 * dist.get_rank())
    assert_equal(derive(f)(weights, rate, mine(x)), derive(after_adam(steps=6))(weights, rate, x), 1e-9)


DIFFERENCES = {
    "a shape": lambda x, rank: ft.psum(x[: 1 + rank]).sum(),
    "a collective": lambda x, rank: (ft.psum if rank else ft.all_gather)(x).sum(),
    "one more": lambda x, rank: (ft.psum(x) if rank else x).sum(),
    "a constant": lambda x, rank: ft.psum(x if rank else x.detach()).sum() + x.sum(),
    "a policy": lambda x, rank: (ft.remat if rank else lambda f: f)(lambda: ft.psum(x).sin())().sum(),
    "checkpoints": lambda x, rank: ft.scan(
        lambda h, _: (ft.psum(h).sin(), None), x, length=6, checkpoints=2 + 4 * rank
    )[0].sum(),
    "a length": lambda x, rank: ft.scan(ft.jit(lambda h, _: (ft.psum(h).sin(), None)), x, length=2 + rank)[
        0
    ].sum(),
    "a fallback": lambda x, rank: (ft.jit(ft.psum) if rank else ft.psum)(x).sum(),
}


@pytest.mark.parametrize("name", DIFFERENCES)
@on_ranks(2)
def test_ranks_that_differ_are_told(name):
    f = ft.shard_map(partial(DIFFERENCES[name], rank=dist.get_rank()), "sharded", "sum")
    with raises_and_goes_on(ft.RematError, "the ranks differ: rank"):
        ft.grad(f)(torch.ones(2))


@pytest.mark.parametrize("when", ["before", "after", "backward", "last", "capture", "graph"])
@on_ranks(2)
def test_one_rank_that_raises_tells_the_others(when):
    def fail(*_, at=None):
        if dist.get_rank() and at in (None, when):
            raise IndexError("out of range")

    def fn(x, index):
        fail(at="before"), fail(at="capture")
        y = ft.psum(x.index_select(0, index.cpu()) if x.is_cpu else x)
        fail(at="after")
        if when in ("backward", "last"):
            (y if when == "backward" else x).register_hook(fail)
        return y.sin().sum()

    gradient = ft.grad(ft.shard_map(fn, "sharded", "sum"))
    gradient = ft.jit(gradient) if when in ("capture", "graph") else gradient
    if when == "graph":
        if device() == "cuda":  # where a bad index ends the process
            return
        gradient(torch.ones(2), torch.tensor([0]))
    with raises_and_goes_on(IndexError if dist.get_rank() else ft.RematError, "out of range"):
        gradient(torch.ones(2), torch.tensor([5 * dist.get_rank() * (when == "graph")]))


@pytest.mark.parametrize(("share", "harm"), [(0.5, None), (0.9, None), (0.9, "files"), (0.9, "data")])
@pytest.mark.slow
@on_ranks(2)
def test_ranks_resume_together(tmp_path, share, harm):
    (weights, rate, x), fetches, last = problem(), [], [0]

    def source(i):
        fetches.append(i)
        if dist.get_rank() and len(fetches) == last[0]:
            raise EOFError
        return torch.tensor(i / 20)

    def run(x, **options):
        fetches.clear()
        f = spread("weights", steps=12, **(options or {"offload": tmp_path, "resume": True}))
        return ft.grad(lambda rate: f(mine(weights), rate, mine(x), xs=ft.stream(source, 12)))(rate)

    whole = op_count(lambda: run(x), "tanh")
    last[0] = int(share * len(fetches))
    with raises_and_goes_on((ft.RematError, EOFError), None):
        run(x)
    last[0] = 0
    if harm == "files" and dist.get_rank() == 0:
        shutil.rmtree(min(tmp_path.iterdir()))
    dist.barrier()
    x[-1] += harm == "data"
    results = []
    assert (op_count(lambda: results.append(run(x)), "tanh") < whole) == (harm is None)
    assert_equal(results[0], run(x, checkpoints=3), 1e-10)
