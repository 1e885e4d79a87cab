"""`custom_jvp` and `custom_vjp`."""

import types

import pytest
import torch
import torch.nn.functional as F
from lines import NESTS, THIRD_ORDER, disagreements, scalar_line, smooth_line, third_order_disagreements
from support import assert_equal, leaf, no_remat
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import ftcheck as ft

NOT_MIXED = [nest for nest in NESTS if "mixed" not in nest]
REVERSE = [nest for nest in NOT_MIXED if "jvp" not in nest and "pushed" not in nest]


def by_jvp(tree, scale):
    """sin(x * scale), where only the rule knows of the derivative for x, and `scale` is closed over."""
    fn = ft.custom_jvp(lambda tree, label: {"y": (tree["x"].detach() * scale).sin(), "n": torch.tensor(1)})

    @fn.defjvp
    def rule(primals, tangents):
        assert primals[1] == "label"
        return fn(*primals), {"y": (primals[0]["x"] * scale).cos() * scale * tangents[0]["x"], "n": None}

    return fn(tree, label="label")["y"]


def by_vjp(tree, scale):
    fn = ft.custom_vjp(lambda tree, scale, count: (tree["x"] * scale).detach().sin())
    forward = lambda tree, scale, count: (fn(tree, scale, count), ((tree["x"] * scale).cos(), tree["x"], scale))
    fn.defvjp(forward, lambda r, g: ({"x": g * r[0] * r[2]}, g * r[0] * r[1], None))
    return fn(tree, scale * torch.ones_like(tree["x"]), torch.tensor(3))


def test_a_custom_vjp_gives_what_it_closes_over_its_ordinary_derivative():
    def fn(x, scale):
        halved = ft.custom_vjp(lambda x: x * scale)
        halved.defvjp(lambda x: (halved(x), None), lambda _, g: (g * scale / 2,))
        return halved(x)

    x, scale = torch.tensor(3.0), torch.tensor(4.0)
    assert ft.grad(fn, (0, 1))(x, scale) == (2, 3) and ft.grad(ft.grad(fn), 1)(x, scale) == 0.5
    with pytest.raises(ft.RematError, match="closes over"):
        ft.grad(ft.grad(fn, 1))(x, scale)


@pytest.mark.slow
@pytest.mark.parametrize("rule, nests", [(by_jvp, NOT_MIXED), (by_vjp, REVERSE)])
@pytest.mark.parametrize("wrap", [no_remat, ft.remat, ft.vmap, ft.jit])
@pytest.mark.filterwarnings("ignore:jit")
def test_every_nest_over_pytrees_and_closures(rule, nests, wrap, device, float64):
    points = [torch.randn(3), torch.randn(3)]
    _, estimates = smooth_line(lambda x, scale: (x * scale).sin(), points)
    line = scalar_line(wrap(lambda x, scale: rule({"x": x}, scale)), points)
    assert disagreements(line, estimates, nests) == {}


def test_third_order(float64):
    line = scalar_line(lambda x, scale: by_jvp({"x": x}, scale), [torch.randn(3), torch.randn(3)])
    assert THIRD_ORDER and third_order_disagreements(line) == {}


@pytest.mark.parametrize("rule", [by_jvp, by_vjp])
def test_plain_autograd_twice(rule, float64):
    fn, given = lambda x, scale: rule({"x": x}, scale), (leaf(3), leaf(3))
    assert gradcheck(fn, given) and gradgradcheck(fn, given)


def test_bare_forward_mode():
    x, scale = torch.randn(2, 3)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(by_jvp({"x": forward_ad.make_dual(x, x)}, scale)).tangent
    assert_equal(tangent, (x * scale).cos() * scale * x, 1e-6)


def test_a_rule_need_not_be_the_true_derivative_or_linear():
    through = ft.custom_jvp(torch.round)
    through.defjvp(lambda primals, tangents: (through(*primals), tangents[0]))
    assert_equal(ft.value_and_grad(lambda x: through(x) ** 2)(torch.tensor(1.7)), (torch.tensor(4.0),) * 2)
    clip = ft.custom_vjp(lambda x: x)
    clip.defvjp(lambda x: (x, None), lambda _, g: (g.clamp(-1, 1),))
    assert ft.vmap(ft.grad(lambda x: clip(x) ** 2))(torch.tensor([0.25, 3.0])).tolist() == [0.5, 1]


def test_a_method():
    class Scaled(torch.nn.Module):
        @ft.custom_jvp
        def forward(self, x):
            return x

        forward.defjvp(lambda primals, tangents: (primals[1], 2 * tangents[1]))

    assert ft.grad(Scaled())(torch.ones(())) == 2


@pytest.mark.parametrize(
    "nest", [lambda f, x: ft.jvp(f, (x,), (x,)), lambda f, x: ft.hvp(f, x, x), ft.linearize]
)
def test_forward_mode_through_a_custom_vjp_is_refused(nest):
    with pytest.raises(ft.RematError, match="no forward derivative"):
        nest(lambda x: by_vjp({"x": x}, 2.0).sum(), torch.ones(2))


def test_orders_that_a_rule_cannot_count_are_refused():
    fn = lambda x: by_jvp({"x": x}, 2.0).square().sum()
    with pytest.raises(ft.RematError, match=r"ftcheck\.grad"):
        ft.grad(lambda x: torch.autograd.grad(fn(x), x, create_graph=True)[0].sum())(torch.ones(2))
    with pytest.raises(ft.RematError, match=r"ftcheck\.grad"):
        torch.autograd.grad(ft.grad(fn)(x := leaf()).sum(), x, create_graph=True)
    with pytest.raises(ft.RematError, match="symmetric"):
        ft.grad(fn, mode="mixed")(leaf())


@pytest.mark.parametrize(
    "tangent, words",
    [
        ({"y": torch.ones(3)}, r"tangent\['y'\] has shape \[3\]"),
        ({"z": torch.ones(2)}, "does not fit"),
        ({"y": 1.0}, r"tangent\['y'\] is a float"),
    ],
)
def test_a_wrong_tangent_is_named(tangent, words):
    fn = ft.custom_jvp(lambda x: {"y": x})
    with pytest.raises(TypeError, match="defjvp"):
        fn(torch.ones(2))
    fn.defjvp(lambda primals, _: (fn(*primals), tangent))
    with pytest.raises(TypeError, match=words):
        ft.jacrev(fn)(torch.ones(2))


def test_a_wrong_cotangent_is_named():
    fn = ft.custom_vjp(lambda tree: tree["x"])
    fn.defvjp(lambda tree: (tree["x"], None), lambda _, g: ({"x": g.sum()},))
    with pytest.raises(TypeError, match=r"cotangents\[0\]\['x'\] has shape \[\]"):
        ft.grad(lambda x: fn({"x": x}).sum())(torch.ones(2))


def test_a_second_application_must_find_the_same_state():
    alpha, weights = [1.0], [leaf(2)]
    reverse = ft.custom_vjp(lambda x: x)
    reverse.defvjp(lambda x: (x, alpha[0]), lambda alpha, g: (-alpha * g,))
    scaled = ft.custom_jvp(lambda x: x * weights[0])
    scaled.defjvp(lambda primals, tangents: (scaled(*primals), tangents[0] * weights[0]))
    x = leaf(2)
    results = [each(x).sum() for each in (reverse, scaled)]
    alpha[0], weights[0] = 5.0, weights[0].detach().requires_grad_()
    for result in results:
        with pytest.raises(ft.RematError, match="other state"):
            torch.autograd.grad(result, x, create_graph=True)


def test_a_backward_may_branch_and_is_told_of_an_escaped_closure():
    def fn(x, closes_over):
        clip = ft.custom_vjp(lambda y: y)
        clip.defvjp(lambda y: (y, None), lambda _, g: (g * x if closes_over else g / g.abs() if g > 1 else g,))
        return 5 * clip(x)

    assert ft.vmap(ft.grad(fn), (0, None))(torch.ones(2), False).tolist() == [1, 1]
    with pytest.raises(ft.RematError, match="as a residual"):
        ft.grad(lambda x: ft.vmap(fn, (0, None))(x, True).sum())(torch.ones(2))


def test_a_backward_that_branches_splits_the_vmap_around_it():
    clip = ft.custom_vjp(lambda x: x)
    clip.defvjp(lambda x: (x, None), lambda _, g: (g / g.abs() if g > 1 else g,))
    square, x = lambda x: clip(x) ** 2, torch.tensor([0.25, 3.0])
    assert ft.vmap(ft.grad(square))(x).tolist() == [0.5, 1]
    with pytest.raises(ft.RematError, match=r"torch\.where"):
        ft.grad(lambda x: ft.vmap(square)(x).sum())(x)


@pytest.mark.parametrize(
    "double",
    [
        lambda t: ft.while_loop(lambda x: (x / 2 - t).norm() > 1e-6, lambda x: x / 2 + t, t),
        lambda t: torch.where(t != 0, 2 * t, 0),
        lambda t: 2 * t.detach(),
    ],
)
@pytest.mark.parametrize("nest", [ft.jacrev, ft.jacfwd, lambda f: f])
def test_a_rule_that_looks_at_its_tangents_is_refused(double, nest):
    fn = ft.custom_jvp(lambda x: 2 * x)
    fn.defjvp(lambda primals, tangents: (fn(*primals), double(*tangents)))
    with pytest.raises(ft.RematError, match=r"test_rules\.py.*must be linear"):
        nest(fn)(leaf(2))


@pytest.mark.parametrize("nest", [ft.grad, lambda f: lambda x: torch.autograd.grad(f(x), x)[0]])
def test_a_rule_may_look_at_the_rest_and_solve_by_custom_root(nest):
    w, halve = leaf(2), ft.custom_root(lambda y, t: 2 * y - t)(lambda _, t: t / 2 if t.any() else t)
    fn = ft.custom_jvp(lambda x: x / 2)
    fn.defjvp(lambda p, t: (fn(*p), halve(None, *t) if (p[0] * w != 0).all() else None))
    assert_equal(nest(lambda x: fn(x).sum())(w), torch.full((2,), 0.5), 1e-6)


@pytest.mark.parametrize("nest", [ft.jacrev, ft.jacfwd, ft.hessian])
def test_a_rule_may_solve_a_linear_system(nest, float64):
    fn = ft.custom_jvp(torch.log)
    fn.defjvp(lambda p, t: (fn(*p), ft.LinearSolver()(lambda x: p[0] * x, *t)))
    assert_equal(nest(fn)(x := torch.rand(2) + 1), nest(torch.log)(x), 1e-9)


def test_a_second_application_has_the_autocast_of_the_first():
    x, w, product = leaf(4, 4), torch.randn(4, 4), ft.custom_jvp(lambda x: x @ w)
    product.defjvp(lambda primals, tangents: (product(*primals), tangents[0] @ w))
    with torch.autocast("cpu"):
        losses = [each.float().square().sum() for each in (product(x), x @ w)]
    assert_equal(*(torch.autograd.grad(each, x, create_graph=True) for each in losses), 0.02)


NESTS_OF_RULES = [
    ft.jacrev,
    ft.jacfwd,
    ft.hessian,
    lambda fn: ft.jit(ft.jacrev(fn)),
    lambda fn: ft.vmap(ft.jacfwd(fn)),
]


@pytest.mark.parametrize("nest", NESTS_OF_RULES)
@pytest.mark.parametrize(
    "rule",
    [
        lambda x, t: x.cos(),
        lambda x, t: t + 1,
        lambda x, t: t * t,
        lambda x, t: t.abs(),
        lambda x, t: (x * t).clamp(-100, 100),
        lambda x, t: t.tanh(),
        lambda x, t: t * t.signbit(),
        lambda x, t: t.gather(0, t.argsort(0)),
        lambda x, t: ft.vmap(torch.tanh)(t),
        lambda x, t: ((out := torch.zeros_like(t))[:].copy_(t), out.tanh())[1],
        lambda x, t: t / t.norm(),
        lambda x, t: t + x * t.detach(),
        lambda x, t: ft.jit(torch.sin)(t),
    ],
)
def test_a_rule_that_is_not_linear_is_refused(rule, nest):
    fn = ft.custom_jvp(torch.sin)
    fn.defjvp(lambda primals, tangents: (fn(*primals), rule(*primals, *tangents)))
    with pytest.raises(ft.RematError, match="must be linear"):
        nest(fn)(torch.ones(2, 2))


@pytest.mark.parametrize("nest", NESTS_OF_RULES[:4])
@pytest.mark.parametrize(
    "linear",
    [
        lambda t: torch.fft.irfft(torch.fft.rfft(t.cumsum(0)) * 1j, 2),
        lambda t: torch.linalg.solve(torch.eye(2) + 1, t) / 3,
        lambda t: torch.where(torch.tensor([True, False]), t, 0) + torch.zeros_like(t),
        lambda t: F.conv1d(F.pad(t, (1, 1))[:, None], torch.ones(1, 1, 3))[:, 0],
        lambda t: torch.einsum("ij,jk->ik", t, torch.ones(2, 2)).half().to(t) ** 1,
        lambda t: torch.zeros_like(t).index_add_(0, torch.tensor([1, 1]), t),
    ],
)
def test_any_linear_op_may_take_a_tangent(linear, nest):
    fn, x = ft.custom_jvp(lambda x: linear(x.sin())), torch.rand(2, 2)
    fn.defjvp(lambda primals, tangents: (fn(*primals), linear(primals[0].cos() * tangents[0])))
    assert_equal(nest(fn)(x), nest(lambda x: linear(x.sin()))(x), 1e-3)


def solver(solve):
    solved = ft.custom_jvp(solve)

    @solved.defjvp
    def _(primals, tangents):
        (a, b), (da, db) = primals, tangents
        return (x := solved(a, b)), solved(a, db - da @ x)

    return solved


def test_a_rule_may_apply_its_function_to_a_tangent(device, float64):
    points = [torch.randn(3, 3) + 3 * torch.eye(3), torch.randn(3)]
    line, (_, estimates) = (
        scalar_line(solver(torch.linalg.solve), points),
        smooth_line(torch.linalg.solve, points),
    )
    assert disagreements(line, estimates, NOT_MIXED) == {}
    hiding = solver(lambda a, b: torch.linalg.solve(a.detach(), b))
    assert disagreements(scalar_line(hiding, points), estimates, ["jvp", "grad"]) == {}
    with pytest.raises(ft.RematError, match="hides an argument from a higher derivative"):
        ft.hessian(hiding)(*points)


def test_a_rule_whose_output_is_not_like_the_functions_is_refused():
    total, pair = ft.custom_jvp(lambda x: {"sum": x.sum()}), ft.custom_vjp(lambda x: (x, x))
    total.defjvp(lambda primals, tangents: ({"sum": primals[0]}, {"sum": tangents[0]}))
    pair.defvjp(lambda x: ((x,), None), lambda _, g: g)
    for _ in range(2):
        with pytest.raises(
            TypeError, match=r"rule's output\['sum'\] has shape \[2\], but the function's has shape \[\]"
        ):
            ft.jacfwd(total)(torch.ones(2))
    with pytest.raises(TypeError, match=r"rule's output\[1\] is no tensor"):
        ft.jacrev(pair)(torch.ones(2))


def test_checking_the_shapes_has_no_effect():
    count = torch.zeros(())
    fn = ft.custom_vjp(lambda x: x + count.add_(1) + torch.rand(()))
    fn.defvjp(lambda x: (x, None), lambda _, g: (g,))
    x, state = leaf(), torch.get_rng_state()
    fn(x).sum().backward()
    assert count == 0 and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("wrap", [no_remat, ft.remat, ft.vmap, lambda fn: ft.vmap(ft.vmap(fn)), ft.jit])
def test_a_pullback_may_be_a_residual(wrap, device, float64):
    body, points = lambda x, y: (x * y).sin() * x, [torch.randn(2, 3), torch.randn(2, 3)]
    fn = ft.custom_vjp(body)
    fn.defvjp(lambda *args: ft.vjp(body, *args), lambda pullback, g: pullback(g))
    assert disagreements(scalar_line(wrap(fn), points), smooth_line(body, points)[1], REVERSE) == {}
    assert_equal(ft.jacrev(ft.jacrev(wrap(fn)))(*points), ft.hessian(body)(*points), 1e-10)


def test_an_argument_in_a_dataclass_does_not_bypass_the_rule():
    fn = ft.custom_vjp(lambda record: record.x)
    fn.defvjp(lambda record: (record.x, None), lambda _, g: (None,))
    with pytest.raises(TypeError, match="its rule would not be used"):
        ft.grad(lambda x: fn(types.SimpleNamespace(x=x)))(torch.ones(()))
