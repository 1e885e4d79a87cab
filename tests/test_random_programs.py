"""Random programs must do exactly the same with remat as without it."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, reject
from hypothesis import strategies as st
from support import FEWER_EXAMPLES, IS_QUICK, POLICIES, assert_equal, no_remat

import ftcheck as ft
from ftcheck._torch.functorch import current_level

# Each takes two 3x3 tensors and gives one.
PURE = {
    "sin": lambda a, b: a.sin(),
    "tanh": lambda a, b: a.tanh(),
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "matmul": lambda a, b: a @ b / 3,
    "batched_matmul": lambda a, b: (a[None].expand(2, 3, 3) * 0.3 @ b)[1],
    "softmax": lambda a, b: a.softmax(0),
    "cat": lambda a, b: torch.cat([a[:1], b[1:]]),
    "cummax": lambda a, b: a.cummax(1)[0],
    "like": lambda a, b: torch.full_like(a, 0.5) + b,
    "transpose": lambda a, b: a.T,
    "view": lambda a, b: a[None][0],
    "detach": lambda a, b: a.detach(),
    "dropout": lambda a, b: F.dropout(a, 0.3),
    "noise": lambda a, b: a + torch.rand(3, 3, device=a.device),
    "name": lambda a, b: ft.checkpoint_name(a, "fuzzed"),
}
WRITES = {
    "mul_": lambda a, b: a.mul_(0.7),
    "add_": lambda a, b: a.add_(b * 1),
    "relu_": lambda a, b: a.relu_(),
    "row": lambda a, b: (a[1].copy_(b[0] * 1), a)[1],
    "element": lambda a, b: (a[2, 0].add_(1), a)[1],
    "index_put_": lambda a, b: a.index_put_((torch.tensor([0, 2], device=a.device),), b[0] * 1),
    "foreach": lambda a, b: (torch._foreach_mul_([a], 0.9), a)[1],
    "data": lambda a, b: (a.data.mul_(0.5), a)[1],
}
GRADIENTS = ("autograd", "ftcheck")
POLICY = st.sampled_from([*POLICIES, ft.save_names("fuzzed"), ~ft.save_names("fuzzed")])
PICK = st.integers(0, 5)


def programs(ops, gradients):
    step = st.tuples(st.sampled_from(sorted(ops)), PICK, PICK)

    def nested(steps):
        body = st.lists(steps, min_size=1, max_size=6)
        return st.tuples(st.just("remat"), body, POLICY) | st.tuples(st.sampled_from(gradients), body, PICK)

    return st.lists(st.recursive(step, nested, max_leaves=12), min_size=2, max_size=8)


def execute(program, stack, remat):
    """Each step reads from the top of the stack, and pushes one result."""
    stack = list(stack)
    pick = lambda i: stack[-1 - i % len(stack)]
    for kind, first, second in program:
        if kind == "remat":  # each lambda is called at once
            stack += remat(lambda body=first: execute(body, stack, remat)[-2:], policy=second)()
        elif kind in GRADIENTS:
            loss = lambda x, body=first: execute(body, [*stack, x], remat)[-1].sin().sum() + x.cos().sum()
            stack.append(gradient(kind, loss, pick(second)))
        else:
            stack.append({**PURE, **WRITES}[kind](pick(first), pick(second)))
        if len(stack) > 6:
            del stack[0]  # so that storages die, and have to be recomputed
    return stack


def gradient(kind, loss, x):
    if kind == "ftcheck" or current_level() > 0:
        return ft.grad(lambda x: loss(x * 1))(x) * 1
    x = x * 1 if x.requires_grad else x.detach().clone().requires_grad_()
    return torch.autograd.grad(loss(x * 1), x, create_graph=True)[0] * 1


def outcome(program, remat, policy):
    torch.manual_seed(0)
    ft.checkpoint_name(torch.zeros(()), "fuzzed")
    x, state = torch.randn(3, 3, requires_grad=True), torch.randn(3, 3)
    inputs = [state, x * 1, x.sin()]
    a, b = remat(lambda: execute(program, inputs, remat)[-2:], policy=policy)()
    (first,) = torch.autograd.grad((a * b.cos()).sum() + x.sin().sum(), x, create_graph=True)
    return a, b, inputs, first, torch.autograd.grad(first.square().sum(), x), torch.rand(1)


def check(program, policy, verify):
    try:
        want = outcome(program, no_remat, policy)
    except RuntimeError:  # autograd refuses the program itself
        reject()
    got = outcome(program, lambda fn, policy: ft.remat(fn, policy=policy, verify=verify), policy)
    assert_equal(got, want, 1e-9)


@pytest.fixture(params=["on_cpu", "off_cpu"])
def each_set_of_rules(request):
    if request.param == "off_cpu":
        request.getfixturevalue("no_tripwire")


@given(programs({**PURE, **WRITES}, GRADIENTS), POLICY, st.booleans())
def test_programs_with_writes(device, float64, each_set_of_rules, program, policy, verify):
    check(program, policy, verify)


@given(programs(PURE, GRADIENTS), POLICY)
def test_programs_without_writes(device, float64, program, policy):
    assert_equal(outcome(program, ft.remat, policy), outcome(program, no_remat, policy), 1e-9)


def on_trees(fn):
    """A function of one tensor, with pytrees going in and out."""
    return lambda tree: {"y": (fn(tree["x"][0]), None), "label": tree["label"]}


def through_trees(transformed):
    return lambda x: transformed({"label": "same", "x": [x]})["y"][0]


identity = ft.custom_jvp(torch.Tensor.detach)
identity.defjvp(lambda primals, tangents: (identity(*primals), tangents[0]))


def in_python(pred, true_fn, false_fn, x):
    """As a select, so that it can be mapped and captured. Both branches are finite."""
    return torch.where(pred, true_fn(x), false_fn(x))


def repeated(fn, x, remat):
    """Once, or twice if `x` adds up to more than zero."""
    if remat is no_remat:
        return in_python(x.sum() > 0, lambda x: fn(fn(x)), fn, x)
    body = lambda carry: (carry[0] - 1, fn(carry[1]))
    return ft.while_loop(lambda carry: carry[0] > 0, body, (1 + (x.sum() > 0), x))[1]


def second_derivative(fn, x, direction, remat):
    if remat is no_remat:
        return ft.jvp(lambda x: ft.jvp(fn, (x,), (direction,))[1], (x,), (direction,))[1]
    return ft.jet(fn, (x,), ([direction, 0],))[1][1]


def layer(name, policy, fn, remat):
    jit = no_remat if remat is no_remat else ft.jit
    scalar = lambda x: fn(x).sin().sum()
    return {
        "grad": lambda x: ft.grad(lambda tree: scalar(tree["x"]))({"x": x, "none": None})["x"],
        "vjp": lambda x: ft.vjp(fn, x)[1](x.cos())[0],
        "jvp": lambda x: ft.jvp(fn, (x,), (x.cos(),))[1],
        "jacrev": lambda x: ft.jacrev(fn, chunk_size=2)(x).sum(0),
        "jacfwd": lambda x: ft.jacfwd(fn)(x).sum(0),
        "hvp": lambda x: ft.hvp(scalar, x, x.cos()),
        "jet": lambda x: second_derivative(fn, x, x.cos(), remat),
        "laplacian": lambda x: (
            ft.jacfwd(ft.jacfwd(fn))(x).diagonal(0, 1, 2).sum(1) if remat is no_remat else ft.laplacian(fn)(x)
        ),
        "vmap": lambda x: through_trees(ft.vmap(on_trees(fn)))(torch.stack([x, x / 2])).sum(0),
        "chunks": lambda x: ft.vmap(fn, chunk_size=1)(torch.stack([x, x / 2])).sum(0),
        "sum": lambda x: ft.vmap(fn, chunk_size=1, reduce="sum")(torch.stack([x, x / 2])),
        "budget": fn if remat is no_remat else ft.jit(fn, budget="1MiB"),
        "linearize": lambda x: ft.linearize(fn, x)[1](x.cos()),
        "from_autograd": fn if remat is no_remat else ft.from_autograd(fn),
        "custom_jvp": fn if remat is no_remat else lambda x: fn(identity(x)),
        "sgd": lambda x: ft.optim.apply_updates(x, SGD.update(fn(x), SGD.init(x), x)[0]),
        "stock_vmap": lambda x: torch.vmap(fn)(torch.stack([x, x / 2])).sum(0),
        "jit": lambda x: through_trees(jit(on_trees(fn)))(x),
        "scan": lambda x: ft.scan(jit(lambda c, t: ((fn(c) + t).sin(), None)), x, x[:2])[0],
        "stream": lambda x: ft.scan(
            jit(lambda c, t: ((fn(c) + t).sin(), None)), x, BATCHES if remat is no_remat else STREAM
        )[0],
        "while_loop": lambda x: repeated(lambda c: fn(c).sin(), x, remat),
        "cond": lambda x: (in_python if remat is no_remat else ft.cond)(
            x.sum() > 0, fn, lambda y: fn(-y) * x, x
        ),
        "solve": lambda x: (
            fn(x) / (2 + x.sin()) if remat is no_remat else SOLVER(lambda v: (2 + x.sin()) * v, fn(x))
        ),
        "remat": through_trees(remat(on_trees(lambda x: fn(x.sin()).tanh()), policy=policy)),
    }[name]


NAMES = ["grad", "vjp", "jvp", "jacrev", "jacfwd", "hvp", "vmap", "chunks", "stock_vmap", "sgd"]
SGD = ft.optim.chain(ft.optim.clip_by_global_norm(0.5), ft.optim.sgd(0.3, 0.9, weight_decay=0.1, nesterov=True))
SOLVER = ft.LinearSolver(tolerance=1e-13)
STREAM = ft.stream(list(BATCHES := torch.tensor([0.5, -1.0], dtype=torch.float64)))
NAMES += ["while_loop", "cond", "solve", "stream", "jet", "laplacian"]
NAMES += ["scan", "sum", "budget", "linearize", "from_autograd", "custom_jvp", *["remat", "jit"] * 3]


LAYER = st.tuples(st.sampled_from(NAMES), st.sampled_from(POLICIES))


@pytest.mark.slow
@FEWER_EXAMPLES
@given(st.lists(LAYER, min_size=1, max_size=3 if IS_QUICK else 4), POLICY)
@example(stack=[(name, ft.save_nothing) for name in ("budget", "scan", "jvp")], policy=ft.save_nothing)
@example(stack=[(name, ft.save_nothing) for name in ("linearize", "jvp", "hvp")], policy=ft.save_nothing)
@example(stack=[("hvp", ft.save_nothing), ("jit", ft.save_nothing)], policy=ft.save_nothing)
@example(stack=[("jit", ft.save_nothing), ("hvp", ft.save_nothing)], policy=ft.save_nothing)
def test_stacks_of_transforms(device, float64, stack, policy):
    torch.manual_seed(0)
    weight, x = torch.randn(3, 3, requires_grad=True), torch.randn(3, requires_grad=True)

    def run(remat):
        fn = remat(lambda x: (ft.checkpoint_name(x.sin() @ weight, "fuzzed").tanh() * x).cos(), policy=policy)
        for name, layer_policy in stack:
            fn = layer(name, layer_policy, fn, remat)
        y = fn(x)
        # High derivatives reach millions, and a sine of those would magnify their last bits.
        return y, torch.autograd.grad(y.asinh().sum(), (x, weight))

    assert_equal(run(ft.remat), run(no_remat), 1e-9)
