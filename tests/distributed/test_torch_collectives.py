"""torch's own collectives and wrappers, on two gloo processes. They start once, and run every program."""

import itertools
import os
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from distributed.ranks import LOOPBACK
from measure import peak_bytes
from support import assert_equal, no_remat
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import ftcheck as ft


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 64), nn.Linear(64, 8)

    def forward(self, x):
        return x + self.down(self.up(x).sin().tanh())


def network(with_remat):
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(6)))
    if with_remat:
        ft.remat_modules(model, Block)
    return model


def train(model, forward=None, seed=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    torch.manual_seed(dist.get_rank() if seed is None else seed)
    for _ in range(3):
        ft.zero_grad(model, set_to_none=False)
        sum((forward or model)(torch.randn(4, 8)).cos().mean() for _ in range(2)).backward()
        optimizer.step()
    return [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]


def sharded(model):
    mesh = dist.init_device_mesh("cpu", (2,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def ddp_keeps_its_bucket_views():
    wrap = lambda model: nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    model = wrap(network(True))
    assert_equal(train(model), train(wrap(network(False))))
    ft.zero_grad(model, set_to_none=False)
    assert len({p.grad.untyped_storage().data_ptr() for p in model.parameters()}) == 1


def fsdp_with_remat_applied_before_or_after():
    want, after = train(sharded(network(False))), sharded(network(False))
    handle = ft.remat_modules(after, Block)
    assert_equal([train(sharded(network(True))), train(after)], [want, want])
    assert_equal(train(sharded(nn.Sequential(*map(ft.remat, network(False))))), want)
    handle.remove()
    after(torch.ones(1, 8)).sum().backward()


def fsdp_with_remat_saves_memory():
    x, models = torch.randn(4096, 8), [sharded(network(on)) for on in (True, False)]
    ours, plain = (peak_bytes(lambda: model(x).sum().backward()) for model in models)
    assert ours < 0.4 * plain, (ours, plain)


def remat_around_fsdp_units_is_refused_in_the_forward_pass():
    with pytest.raises(ft.RematError, match="inside each FSDP unit"):
        ft.remat(sharded(network(False)))(torch.ones(4, 8))


def tensor_parallel():
    def run(with_remat):
        model, mesh = network(with_remat), dist.init_device_mesh("cpu", (2,))
        for block in model:
            parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        return train(model, seed=0)

    assert_equal(run(True), run(False))


def each_collective_runs_once():
    def program(model, x):
        hidden = differentiable.all_reduce(model(x).sin())
        scale, gathered = hidden.detach().cos(), torch.empty(8, 8)
        before = (hidden + scale).sin()
        dist.all_reduce(scale, async_op=True).wait()
        dist.all_gather(list(gathered.chunk(2)), scale)
        return before * (hidden + scale + gathered[4:]).sin()

    def run(remat):
        model, sent = network(False), dist.group.WORLD._get_sequence_number_for_group
        start = sent()
        return train(model, remat(lambda x: program(model, x))), sent() - start

    assert_equal(run(ft.remat), run(no_remat))


def a_collective_may_write_after_it_returns():
    x, w = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0), requires_grad=True)

    def fn():
        hidden = x @ w
        early = (2 * hidden).sin()
        time.sleep(0.2 * dist.get_rank())
        dist.all_reduce(hidden.detach())
        return early.sum() + hidden.sum()

    assert_equal(*(torch.autograd.grad(each(), w) for each in (ft.remat(fn, policy=ft.save_matmuls), fn)))


def collectives_under_a_transform_are_refused():
    x, group = torch.ones(2, 2), dist.group.WORLD
    collectives = [
        dist.all_reduce,
        lambda x: dist.broadcast(x, 0),
        lambda x: dist.reduce_scatter(torch.empty(x.shape), [x, x]),
        lambda x: dist.send(x, 1 - dist.get_rank()),
        lambda x: dist.all_gather([torch.empty(x.shape) for _ in range(2)], x),
        lambda x: dist.all_to_all_single(torch.empty(x.shape), x),
        lambda x: functional.all_reduce(x, "sum", group),
    ]
    if torch.__version__ >= "2.13":  # the guarantee lists this limit
        collectives.append(lambda x: dist.reduce(x, 0))
    nests = [ft.grad, ft.vmap, ft.jacfwd, lambda fn: ft.grad(ft.remat(fn)), lambda fn: ft.jit(ft.jacfwd(fn))]
    for collective, nest in itertools.product(collectives, nests):
        with pytest.raises(ft.RematError, match=r"Use ftcheck\.psum"):
            nest(lambda x: (collective(y := x.sin()), y.sum())[1])(x)


def a_collective_on_a_constant_runs():
    def loss(x):
        dist.all_reduce(scale := x.detach().clone())
        return (scale * x).sum()

    assert_equal(ft.grad(loss)(torch.ones(2)), torch.full((2,), 2.0))
    with pytest.warns(UserWarning, match="collectives, which a graph cannot hold"):
        assert ft.jit(loss)(torch.ones(2)) == 4


def fsdp_and_forward_mode_on_a_dtensor_are_refused():
    model = sharded(network(False))
    model(x := torch.ones(1, 8)).sum().backward()
    params = {name: each.detach() for name, each in model.named_parameters()}
    with pytest.raises(ft.RematError, match="FSDP runs inside a transform"):
        ft.grad(lambda params: torch.func.functional_call(model, params, x).sum())(params)
    with pytest.raises(ft.RematError, match="no forward mode for a DTensor"):
        ft.jvp(torch.sin, (weight := params["0.up.weight"],), (weight,))
    model(x).sum().backward()


PROGRAMS = [
    collectives_under_a_transform_are_refused,
    a_collective_on_a_constant_runs,
    fsdp_and_forward_mode_on_a_dtensor_are_refused,
    a_collective_may_write_after_it_returns,
    ddp_keeps_its_bucket_views,
    fsdp_with_remat_applied_before_or_after,
    fsdp_with_remat_saves_memory,
    tensor_parallel,
    each_collective_runs_once,
    remat_around_fsdp_units_is_refused_in_the_forward_pass,
]


def worker(rank, folder):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=2)
    for program in PROGRAMS:
        program()
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_processes(tmp_path):
    torch.multiprocessing.spawn(worker, args=(tmp_path,), nprocs=2)
