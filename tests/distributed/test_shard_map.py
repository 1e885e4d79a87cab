"""`shard_map` gives the derivatives of one process, or refuses."""

import copy
import random
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from distributed.programs import after_adam, loss, problem, same, spread
from distributed.ranks import device, mine, on_ranks
from measure import peak_bytes
from support import assert_equal, needs_compiler, rotated
from test_random_programs import NAMES, layer
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

import ftcheck as ft


def by_autograd(f, weights, rate, x):
    weights, rate = [w.clone().requires_grad_() for w in weights], rate.clone().requires_grad_()
    *gradients, slope = torch.autograd.grad(f(weights, rate, x), [*weights, rate])
    return gradients, slope


NESTS = {
    "grad": lambda f, *args: ft.grad(f, (0, 1))(*args),
    "autograd": by_autograd,
    "hvp": lambda f, w, rate, x: ft.hvp(lambda p: f(*p, x), (w, rate), ([v.cos() for v in w], rate)),
    "twice": lambda f, w, rate, x: ft.grad(lambda *args: ft.grad(f, 1)(*args).sin(), (0, 1))(w, rate, x),
    "vmap": lambda f, w, rate, x: (
        [],
        ft.vmap(ft.grad(f, 1), (None, 0, None))(w, torch.stack([rate, rate / 2]), x),
    ),
    "jacrev": lambda f, w, rate, x: ([], ft.jacrev(lambda r: f(w, r, x) * torch.arange(2))(rate)),
}
FORMS = {
    "plain": {},
    "remat": {"on_layer": ft.remat, "on_step": ft.remat},
    "jitted layers": {"on_layer": ft.jit},
    "unrolled": {"checkpoints": 2},
    "rolled": {"on_step": ft.jit, "checkpoints": 2},
    "mixed": {"mode": "mixed"},
    "jit inside": {},
    "budget": {"checkpoints": None},
}


@rotated(form=FORMS, nest=NESTS, layout=["data", "weights"])
@on_ranks(2)
def test_it_gives_the_one_process_result(form, nest, layout):
    (weights, rate, x), cut = problem(batch=7), mine if layout == "weights" else same
    want, f = NESTS[nest](after_adam(), weights, rate, x), spread(layout, **FORMS[form])
    run = partial(NESTS[nest], ft.jit(f) if form == "jit inside" else f)
    run = ft.jit(run, budget="1MiB") if form == "budget" and nest != "autograd" else run
    assert_equal(tuple(run(cut(weights), rate, mine(x))), (cut(want[0]), want[1]), 1e-9)


@needs_compiler
@pytest.mark.slow
@on_ranks(2)
def test_inductor_compiles_what_lies_between_the_collectives():
    weights, rate, x = problem()
    want = ft.grad(after_adam(steps=1), 1)(weights, rate, x)
    gradient = ft.jit(ft.grad(spread("data", steps=1), 1), backend="inductor")
    report = ft.explain(gradient, weights, rate, mine(x))
    assert_equal(report.result, want, 1e-9)
    assert any(wait.work == "check" for wait in report.waits)


CLOSURES = {
    "an op": lambda c, x: (c * x).sin().sum(),
    "an inner gradient": lambda c, x: (
        ft.psum(ft.grad(lambda c: (c * x).sin().sum())(c)).cos().sum() / ft.psum(1.0)
    ),
    "a jit": lambda c, x: ft.jit(lambda x: (c * x).sin())(x).sum(),
    "a region": lambda c, x: ft.remat(lambda: (c * x).sin())().sum() + (c.T * x).sum(),
    "a vmap": lambda c, x: ft.vmap(lambda c, x: (c * x).sin(), (None, 0))(c, x).sum(),
    "a rolled scan": lambda c, x: ft.scan(ft.jit(lambda h, _: ((c * h).sin(), None)), x, length=2)[0].sum(),
    "a result": lambda c, x: c[0, 0] / ft.psum(1.0),
}
OUTSIDE = {
    "grad": ft.grad,
    "autograd": lambda f: lambda c: torch.autograd.grad(f(c := c.clone().requires_grad_()), c)[0],
    "twice": lambda f: ft.jit(ft.grad(lambda c: ft.grad(f)(c).sin().sum())),
    "a tangent alone": lambda f: ft.grad(lambda c: ft.jvp(f, (c.detach(),), (c.cos(),))[1]),
}


@rotated(use=CLOSURES, nest=OUTSIDE)
@on_ranks(2)
def test_a_tensor_that_is_closed_over_is_replicated(use, nest):
    c, x = torch.randn(1, 1), torch.randn(6, 3)
    got = OUTSIDE[nest](lambda c: ft.shard_map(partial(CLOSURES[use], c.exp()), "sharded", "sum")(mine(x)))(c)
    with mock.patch.object(ft, "psum", same):
        assert_equal(got, OUTSIDE[nest](lambda c: CLOSURES[use](c.exp(), x))(c), 1e-10)


@on_ranks(2)
def test_a_module_gets_whole_gradients_and_a_copy_that_is_made_inside_its_own():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3)), torch.randn(6, 3)
    gradients = lambda model, value: torch.autograd.grad(value, list(model.parameters()))
    fn = lambda x: model(x).sin().mean()
    assert_equal(gradients(model, ft.shard_map(fn, "sharded", "mean")(mine(x))), gradients(model, fn(x)), 1e-12)

    def local(x):
        own = copy.deepcopy(model)
        return gradients(own, own(x).sin().sum())

    assert_equal(ft.shard_map(local, "sharded", "sharded")(mine(x)), local(mine(x)))


@on_ranks(2)
def test_a_tensor_that_slips_in_unseen_is_refused():
    x = torch.ones(2)
    inner = lambda c: lambda x: torch.func.grad(lambda c: (c * x).sin().sum())(c)
    with pytest.raises(ft.RematError, match="cannot see it"):
        ft.grad(lambda c: ft.shard_map(inner(c), "sharded", "sum")(x))(torch.ones(()))


@pytest.mark.parametrize("how", ["argument", "closure", "jit"])
@on_ranks(2)
def test_a_replicated_tensor_that_differs_is_refused(how):
    w = torch.randn(2, 5)[dist.get_rank()].requires_grad_()
    f = ft.shard_map((lambda _: w.sum()) if how == "closure" else torch.sum, "replicated", "sum")
    with pytest.raises(ft.RematError, match="differs between ranks 0 and 1"):
        (ft.jit(f) if how == "jit" else f)(None if how == "closure" else w)


@pytest.mark.parametrize("how", ["plain", "jit inside", "jit outside", "scan"])
@pytest.mark.parametrize("shard", ["a step", "a slice", "a product"])
@pytest.mark.filterwarnings("ignore")
@on_ranks(2)
def test_a_shard_that_is_computed_outside_from_a_replicated_tensor_is_refused(how, shard):
    w, piece = torch.randn(4, 4), torch.randn(4, 4)
    make = {"a step": lambda w, h: h - w[0, 0] * h, "a slice": lambda w, h: mine(w).repeat(2, 1) * h}.get(
        shard, torch.mm
    )
    split = ft.shard_map(lambda x: x.sin().sum(), "sharded", "sum")
    split = ft.jit(split) if how == "jit inside" else split
    f = lambda w: split(make(w, piece))
    if how == "scan":
        f = lambda w: ft.scan(lambda h, _: (make(w, h), split(h)), piece, length=3)[1].sum()
    with pytest.raises(ft.RematError, match="compute the shard inside"):
        (ft.jit(ft.grad(f)) if how in ("jit outside", "scan") else ft.grad(f))(w)


@on_ranks(2)
def test_a_shard_may_be_cast_stepped_and_passed_on():
    (w, _), _, x = problem()

    def final(w, x, split=lambda fn, *_: fn, gather=same):
        layer = split(lambda w, x: (x @ gather(w.double())).tanh(), "sharded", "sharded")
        total = split(lambda h: h.square().sum(), "sharded", "sum")
        f = lambda w: total(layer(w.T.T, x).sin())
        return f(w - 0.1 * ft.grad(f)(w))

    assert_equal(
        ft.grad(final)(mine(w), mine(x), ft.shard_map, ft.all_gather), mine(ft.grad(final)(w, x)), 1e-12
    )


@on_ranks(2)
def test_specs_are_prefix_trees_and_a_rank_may_leave_a_weight_unused():
    params, x = {"a": torch.randn(4), "b": torch.randn(4), "own": torch.randn(4)}, torch.randn(2, 4)

    def fn(params, x, *, scale):
        y = scale * x * params["ab"[dist.get_rank()]]
        return y.sum() + params["own"].sum(), {"y": y, "count": len(x)}

    specs = {"a": "replicated", "b": "replicated", "own": "sharded"}, "sharded"
    f = ft.shard_map(fn, specs, ("sum", {"y": "sharded", "count": "mean"}))
    got, aux = ft.grad(f, has_aux=True)(params, mine(x), scale=torch.tensor(2.0))
    assert_equal(
        (got, aux["count"]), ({"a": 2 * x[0], "b": 2 * x[1], "own": torch.ones(4)}, torch.ones(())), 1e-12
    )


@on_ranks(2)
def test_it_takes_and_returns_dtensors():
    ((w,), _, x), mesh = problem(1, batch=7), dist.init_device_mesh(device(), (2,))
    layer = lambda w, x, gather=same: (x @ gather(w)).tanh()
    split = ft.shard_map(partial(layer, gather=partial(ft.all_gather, dim=1)), "sharded", "sharded", mesh)
    spread_w, spread_x = distribute_tensor(w, mesh, [Shard(1)]), distribute_tensor(x, mesh, [Shard(0)])
    assert_equal(split(spread_w, spread_x).full_tensor(), layer(w, x), 1e-12)
    total = ft.shard_map(lambda h: h.sin().sum(), "sharded", "sum")

    def slope(f, w, rate):
        return ft.grad(lambda rate: f(w - rate * ft.grad(f)(w)))(rate)

    rate, f = torch.tensor(0.1), lambda w: total(split(w, spread_x))
    got = slope(f, spread_w, distribute_tensor(rate, mesh, [Replicate()])).full_tensor()
    assert_equal(got, slope(lambda w: layer(w, x).sin().sum(), w, rate), 1e-12)
    with pytest.raises(ValueError, match=r'args\[0\] is "sharded" in in_specs'):
        total(distribute_tensor(x, mesh, [Replicate()]))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["remat", "budget", "dtensors"])
@on_ranks(4)
def test_two_axes(form):
    mesh = dist.init_device_mesh(device(), (2, 2), mesh_dim_names=("data", "model"))
    data, model, (weights, rate, x) = mesh["data"], mesh["model"], problem()
    final = after_adam(partial(ft.all_gather, axis=model), partial(ft.psum, axis=data), **FORMS.get(form, {}))
    inner = ft.shard_map(
        final, ("sharded", "replicated", "replicated" if form == "dtensors" else "sharded"), "sum", model
    )
    gradient = ft.grad(ft.shard_map(inner, ("replicated", "replicated", "sharded"), "sum", data), (0, 1))
    if form == "dtensors":  # both ranks along the model's axis then have the same rows
        shards = [distribute_tensor(w, mesh, [Replicate(), Shard(0)]) for w in weights]
        got, slope = gradient(shards, rate, distribute_tensor(x, mesh, [Shard(0), Replicate()]))
        want = ft.grad(after_adam(), (0, 1))(weights, rate, x.repeat(2, 1))
        assert_equal(([w.full_tensor() for w in got], slope), want, 1e-9)
        return
    cut, want = partial(mine, group=model.get_group()), ft.grad(after_adam(), (0, 1))(weights, rate, x)
    gradient = ft.jit(gradient, budget="1MiB") if form == "budget" else gradient
    assert_equal(gradient(cut(weights), rate, mine(x)), (cut(want[0]), want[1]), 1e-9)


@pytest.mark.parametrize("how", ["plain", "jit inside", "jit outside"])
@on_ranks(2)
def test_a_shard_may_be_scaled_outside_but_not_by_a_sum_or_from_a_table(how):
    x, inside, outside = (
        torch.randn(6, 2),
        *(ft.jit if how == name else same for name in ("jit inside", "jit outside")),
    )
    total = inside(ft.shard_map(lambda x: x.sin().sum(), "sharded", "sum"))
    got = outside(ft.grad(lambda x: total(x[:, :1] / 255 + 1)))(mine(x))
    assert_equal(got, mine(ft.grad(lambda x: (x[:, :1] / 255 + 1).sin().sum())(x)), 1e-12)
    for f, given in (
        (lambda x: total(x - total(x)), mine(x)),
        (lambda t: total(t.masked_fill(mine(x) > 0, 0)), x[:3]),
    ):
        with pytest.raises(ft.RematError, match="compute the shard inside"):
            outside(ft.grad(f))(given)


@on_ranks(2)
def test_a_collective_outside_may_log_but_is_not_differentiated():
    layer, x = ft.shard_map(torch.sin, "sharded", "sharded"), torch.randn(4)
    assert_equal(
        ft.grad(lambda x: (ft.psum(y := layer(x).sum()), y)[::-1], has_aux=True)(mine(x))[1],
        x.sin().sum(),
        1e-12,
    )
    for f in (
        lambda x: ft.psum(layer(x).sum()),
        lambda x: ft.shard_map(torch.sum, "replicated", "mean")(ft.all_gather(x)),
    ):
        with pytest.raises(ft.RematError, match="each rank's copy"):
            ft.grad(f)(mine(x))


@on_ranks(2)
def test_a_jacobian_over_the_ranks_own_unit_vectors_is_refused():
    x, split = mine(torch.randn(4)), partial(ft.shard_map, lambda x: ft.psum(x).sin(), "sharded")
    for jacobian in (ft.jacfwd(split("sum")), ft.hessian(split("sum")), ft.jacrev(split("sharded"))):
        with pytest.raises(ft.RematError, match="unit vectors"):
            jacobian(x)


def gradients_of(model, value):
    return torch.autograd.grad(value, list(model.parameters()))


USES = {
    "jit": lambda model, x: model(x).sin().sum(),
    "from_autograd": lambda model, x: (
        ft.grad(ft.from_autograd(lambda x: model(x).sin().sum()))(x).square().sum()
    ),
    "mixed": lambda model, x: ft.grad(lambda x: model(x).sin().sum(), mode="mixed")(x).square().sum(),
    "compile": lambda model, x: torch.compile(lambda x: model(x).sin().cos().sum(), backend="eager")(x),
}


@pytest.mark.parametrize("use", USES)
@on_ranks(2)
def test_a_module_that_is_closed_over_in_other_transforms(use):
    model, x = nn.Linear(3, 3), torch.randn(6, 3)
    split = ft.shard_map(partial(USES[use], model), "sharded", "sum")
    split = ft.jit(split, strict=True) if use == "jit" else split
    assert_equal(gradients_of(model, split(mine(x))), gradients_of(model, USES[use](model, x)), 1e-10)


@on_ranks(2)
def test_plain_autograd_inside_is_local_too_and_a_sparse_gradient_is_summed():
    model, ids = nn.Embedding(4, 2, sparse=True), torch.arange(4)
    value = lambda ids: model(ids).sin().sum()
    want = model.weight.detach().cos()
    inside = ft.shard_map(lambda ids: gradients_of(model, value(ids))[0].to_dense(), "sharded", "sum")
    assert_equal(
        [inside(mine(ids)), *gradients_of(model, ft.shard_map(value, "sharded", "sum")(mine(ids)))],
        [want] * 2,
        1e-12,
    )


@on_ranks(2)
def test_ranks_may_use_different_experts_only_of_a_module_that_is_passed():
    experts, x = nn.ModuleList([expert := nn.Linear(3, 1), copy.deepcopy(expert)]), torch.randn(2, 3)
    own = lambda experts, x: experts[dist.get_rank()](x).sin().sum()
    want = gradients_of(experts, sum(expert(row).sin().sum() for expert, row in zip(experts, x)))
    assert_equal(
        gradients_of(experts, ft.shard_map(own, ("replicated", "sharded"), "sum")(experts, mine(x))),
        want,
        1e-12,
    )
    with pytest.raises(ft.RematError, match=r"using parameters \[0, 1\]"):
        ft.shard_map(lambda x: own(experts, x), "sharded", "sum")(mine(x))


@on_ranks(2)
def test_a_reentrant_checkpoint_and_a_result_that_is_constant_on_one_rank_are_refused():
    model, x = nn.Linear(3, 3), torch.randn(1, 3, requires_grad=True)
    with pytest.raises(ft.RematError, match="reentrant"):
        ft.shard_map(lambda x: checkpoint(model, x, use_reentrant=True).sum(), "sharded", "sum")(x)
    with pytest.raises(ft.RematError, match="the ranks differ"):
        ft.shard_map(lambda x: x.sum() if dist.get_rank() else torch.zeros(()), "sharded", "sum")(x)


def share_of_the_peak():
    (weights, rate, x), form = problem(12, 128), {"on_layer": ft.remat, "on_step": ft.remat, "steps": 2}
    alone = peak_bytes(lambda: ft.grad(after_adam(**form), (0, 1))(weights, rate, x), device())
    shards = mine(weights), rate, mine(x)
    return peak_bytes(lambda: ft.grad(spread("weights", **form), (0, 1))(*shards), device()) / alone


@on_ranks(2)
def test_two_ranks_take_at_most_six_tenths_of_the_memory():
    assert share_of_the_peak() <= 0.6


@pytest.mark.slow
@on_ranks(4)
def test_four_ranks_take_little_more_than_a_third():
    assert share_of_the_peak() <= 0.35


def traffic(run):
    """How many collectives it calls, and the bytes of their whole buffers."""
    names = "all_reduce all_gather_single all_gather_into_tensor reduce_scatter_single reduce_scatter_tensor"
    sizes = []

    def counted(send):
        return lambda *buffers, **options: (
            sizes.append(max(x.nbytes for x in buffers)) or send(*buffers, **options)
        )

    with mock.patch.multiple(
        dist, **{name: counted(getattr(dist, name)) for name in names.split() if hasattr(dist, name)}
    ):
        run()
    return torch.tensor([len(sizes), sum(sizes)])


@pytest.mark.parametrize("layout", ["data", "weights"])
@pytest.mark.slow
@on_ranks(2)
def test_a_step_sends_what_the_manual_says(layout):
    (weights, rate, x), cut = problem(layers := 3), mine if layout == "weights" else same
    form = {"on_step": ft.jit, "on_layer": ft.remat, "checkpoints": 9}
    run = lambda steps: ft.grad(spread(layout, steps=steps, **form), (0, 1))(cut(weights), rate, mine(x))
    count, size = (traffic(partial(run, 5)) - traffic(partial(run, 4))).tolist()
    passes = 3 if layout == "data" else 10
    assert (count, size) == (
        passes * (1 if layout == "data" else layers),
        passes * sum(w.nbytes for w in weights),
    )


def test_with_no_process_group_it_is_the_function_and_checks_its_specs():
    weights, _, x = problem()
    assert_equal(ft.shard_map(loss, ("replicated", "sharded"), "mean")(weights, x), loss(weights, x))
    with pytest.raises(ValueError, match="'replicated' or 'sharded', got 'shard'"):
        ft.shard_map(loss, ("replicated", "shard"), "sum")
    with pytest.raises(ValueError, match="in_specs is a tuple"):
        ft.shard_map(loss, ("replicated",), "sum")(weights, x)


# An inner gradient is that of the sum over ranks, and so has no counterpart in one process.
INSIDE = [
    "jvp",
    "jacfwd",
    "vmap",
    "chunks",
    "scan",
    "stream",
    "cond",
    "while_loop",
    "remat",
    "jit",
    "budget",
    "linearize",
]


@pytest.mark.slow
@on_ranks(2)
def test_random_stacks_of_transforms_around_and_inside():
    """Seeded, so that both ranks draw the same stacks."""
    warnings.simplefilter("ignore")
    choose, w, x = random.Random(0), torch.randn(3), torch.randn(6, 3)
    for _ in range(40):
        inside, around = (choose.choices(names, k=choose.randint(0, 2)) for names in (INSIDE, NAMES))
        if "from_autograd" in around:  # which must see each op
            inside, around = ([name for name in names if name != "budget"] for names in (inside, around))

        def run(split, x, total):
            def local(w, x):
                fn = lambda w: total((x * w).sin().sum(0)).tanh()
                for name in inside:
                    fn = layer(name, ft.save_nothing, fn, ft.remat)
                return (x * fn(w)).cos().sum(0)

            fn = lambda w: split(local)(w, x)
            for name in around:
                fn = layer(name, ft.save_nothing, fn, ft.remat)
            return ft.value_and_grad(lambda w: fn(w).sin().sum())(w)

        split = lambda fn: ft.shard_map(fn, ("replicated", "sharded"), "sum")
        assert_equal(run(split, mine(x), ft.psum), run(same, x, same), 1e-8)
