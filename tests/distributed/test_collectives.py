"""Each collective, under each transform, against the same sums and concatenations in one process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from distributed.ranks import mine, on_ranks
from support import assert_equal, rotated

import ftcheck as ft

# Each with what it does to a stack of all ranks' tensors.
COLLECTIVES = {
    "psum": (ft.psum, lambda xs: xs.sum(0).expand_as(xs)),
    "pmean": (ft.pmean, lambda xs: xs.mean(0).expand_as(xs)),
    "all_gather": (ft.all_gather, lambda xs: torch.cat(list(xs)).expand(2, -1, -1)),
    "all_gather 1": (lambda x: ft.all_gather(x, dim=1), lambda xs: torch.cat(list(xs), 1).expand(2, -1, -1)),
    "psum_scatter": (ft.psum_scatter, lambda xs: torch.stack(xs.sum(0).chunk(2))),
    "psum_scatter -1": (lambda x: ft.psum_scatter(x, dim=-1), lambda xs: torch.stack(xs.sum(0).chunk(2, -1))),
}


def by_autograd(fn):
    return lambda x: torch.autograd.grad(fn(x := x.detach().requires_grad_()), x)[0]


NESTS = {
    "grad": ft.grad,
    "autograd": lambda fn: by_autograd(ft.remat(fn)),
    "third": lambda fn: ft.grad(lambda x: ft.hvp(ft.remat(fn), x, x.cos()).sin().sum()),
    "twice": lambda fn: ft.jit(ft.grad(lambda x: ft.grad(fn)(x).sin().sum())),
    "mixed": lambda fn: ft.grad(lambda x: ft.grad(fn, mode="mixed")(x).sin().sum()),
    "vmap": lambda fn: lambda x: ft.vmap(ft.grad(ft.jit(fn)), -1, -1)(torch.stack([x, x / 2], -1)),
    "linearize": lambda fn: lambda x: ft.linearize(ft.grad(fn), x)[1](x.cos()),
}


@rotated(name=COLLECTIVES, nest=NESTS)
@on_ranks(2)
def test_a_gradient_is_that_of_the_sum_over_ranks(name, nest):
    xs, (ours, reference) = torch.randn(2, 4, 6), COLLECTIVES[name]
    loss = lambda collective: lambda x: (collective(x.sin()).cos() * x.mean((-1, -2), True)).sum()
    assert_equal(ours(xs[dist.get_rank()]), reference(xs)[dist.get_rank()], 1e-12)
    assert_equal(
        NESTS[nest](loss(ours))(xs[dist.get_rank()]), NESTS[nest](loss(reference))(xs)[dist.get_rank()], 1e-10
    )


@pytest.mark.parametrize("wrap", ["plain", "jit"])
@on_ranks(2)
def test_a_pytree_travels_as_one_buffer_for_each_dtype(wrap):
    a, b, c = torch.randn(4, 6).T, torch.randn(2, 2, 2), torch.randn(2, 2, dtype=torch.complex128)
    tree = {"a": a, "b": [b, None, torch.ones(0, 2)], "c": c.conj(), "name": "x"}
    if wrap == "jit":  # a capture takes no lazily conjugated tensor
        tree["c"] = c
    run = lambda fn, **options: (ft.jit(fn) if wrap == "jit" else fn)(tree, **options)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        total = run(ft.psum)
    assert all_reduce.call_count == 2
    each = lambda fn: {"a": fn(a), "b": [fn(b), None, fn(tree["b"][2])], "c": fn(tree["c"].resolve_conj())}
    pairs = (
        (total, lambda x: 2 * x),
        (run(ft.all_gather, dim=1), lambda x: torch.cat([x, x], 1)),
        (run(ft.psum_scatter, dim=1), lambda x: 2 * mine(x, 1)),
    )
    for got, fn in pairs:
        assert got.pop("name") == "x"
        assert_equal(got, each(fn))


@on_ranks(2)
def test_counts_add_up_and_a_frozen_or_unused_leaf_gets_no_gradient():
    assert [int(x) for x in ft.psum((1 + dist.get_rank(), torch.tensor(True)))] == [3, 2]
    x = torch.zeros(2, requires_grad=True)
    loss, frozen, _ = ft.psum((x.sum(), torch.ones(2), x.sqrt()))
    assert not frozen.requires_grad
    assert_equal(torch.autograd.grad(loss, x)[0], torch.full((2,), 2.0))


@on_ranks(2)
def test_ranks_may_use_different_leaves_of_what_they_gather():
    experts = [torch.randn(4), torch.randn(4)]
    got = ft.grad(lambda shards: ft.all_gather(shards)[dist.get_rank()].sin().sum())(mine(experts))
    assert_equal(got, mine([expert.cos() for expert in experts]), 1e-12)


@on_ranks(2)
def test_bad_input_is_refused_with_its_path():
    with pytest.raises(ValueError, match=r"tree\['w'\] has shape \[3\], which 2 ranks"):
        ft.psum_scatter({"w": torch.ones(3)})
    with pytest.raises(ValueError, match="no dimension 0"):
        ft.all_gather(torch.ones(()))
    with pytest.raises(TypeError, match="axis must be"):
        ft.psum(torch.ones(()), "data")


def test_with_no_process_group_each_is_the_identity():
    tree = {"x": torch.ones(3)}
    assert all(fn(tree) is tree for fn in (ft.psum, ft.pmean, ft.all_gather, ft.psum_scatter))
