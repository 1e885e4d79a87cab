"""`custom_root` and its linear solvers."""

import pytest
import torch
import torch.nn.functional as F
from lines import NESTS, disagreements, scalar_line, smooth_line, third_order_disagreements
from measure import held_bytes, matmul_flops, peak_bytes
from support import assert_equal, leaf, no_remat
from torch.autograd import gradgradcheck

import ftcheck as ft


def iterated(z, step, count=80):
    for _ in range(count):
        z = step(z)
    return z


def fixed_point(w, b, **options):
    """Its Jacobian is not symmetric, and `b` is closed over."""
    condition = lambda z, w: {"z": (w @ z["z"] + b).tanh() - z["z"]}
    solver = lambda init, w: {"z": iterated(init["z"], lambda z: (w @ z + b).tanh())}
    return ft.custom_root(condition, **options)(solver)({"z": torch.zeros(3)}, w)["z"]


def unrolled(w, b):
    return iterated(torch.zeros(3), lambda z: (w @ z + b).tanh())


@pytest.mark.parametrize("wrap", [no_remat, ft.remat])
def test_every_nest(wrap, device, float64):
    points = [torch.randn(3, 3) / 4, torch.randn(3)]
    line = scalar_line(wrap(fixed_point), points)
    nests = [nest for nest in NESTS if "mixed" not in nest]
    assert disagreements(line, smooth_line(unrolled, points)[1], nests) == {}
    assert wrap is ft.remat or third_order_disagreements(line) == {}


def test_plain_autograd_twice_and_not_three_times(float64):
    w, b = (torch.randn(3, 3) / 4).requires_grad_(), leaf(3)
    assert gradgradcheck(fixed_point, (w, b))
    (slope,) = torch.autograd.grad(fixed_point(w, b).sum(), w, create_graph=True)
    with pytest.raises(ft.RematError, match="this many derivatives"):
        torch.autograd.grad(slope.sum(), w, create_graph=True)


@pytest.mark.slow
@pytest.mark.parametrize("nest", [ft.jacrev, ft.jacfwd, lambda f: ft.hessian(lambda *args: f(*args).sum())])
def test_it_is_captured(nest, float64):
    w, b = torch.randn(3, 3) / 4, torch.randn(3)
    assert_equal(ft.jit(nest(fixed_point), strict=True)(w, b), nest(unrolled)(w, b), 1e-8)


@pytest.mark.slow
def test_plain_autograd_twice_through_a_jitted_one(float64):
    assert gradgradcheck(ft.jit(fixed_point, strict=True), ((torch.randn(3, 3) / 4).requires_grad_(), leaf(3)))


def test_a_solver_that_cannot_be_captured_runs_as_it_is():
    root = ft.custom_root(lambda y, a: y * y - a)(lambda _, a: torch.tensor(a.item() ** 0.5))
    with pytest.warns(UserWarning, match="needs the values"):
        assert ft.jit(ft.grad(root, 1))(None, torch.tensor(4.0)) == 0.25


@pytest.mark.parametrize("wrap", [no_remat, ft.jit])
def test_a_complex_fixed_point_with_a_report(wrap, float64):
    def iterate(z, w):
        return iterated(z, lambda z: (w * z.conj()).sin() / 3 + w, 40), {"steps": 40, "size": w.abs()}

    root = ft.custom_root(lambda z, w: (w * z.conj()).sin() / 3 + w - z, has_aux=True)(iterate)
    loss = lambda solver: lambda w: ((found := solver(0 * w, w))[0].exp().imag.sum(), found[1])
    w = torch.randn(2, dtype=torch.complex128) / 2
    assert_equal(*(wrap(ft.grad(loss(solver), has_aux=True))(w) for solver in (root, iterate)), 1e-8)


def by_numpy(matvec, b):
    return torch.linalg.solve(torch.tensor([matvec(e).tolist() for e in torch.eye(len(b))]).T, b)


@pytest.mark.parametrize("nest", [ft.jacrev, ft.jacfwd, lambda f: ft.grad(lambda *args: f(*args).sum())])
@pytest.mark.parametrize("solve", [by_numpy, lambda matvec, b: ft.LinearSolver()(matvec, b)])
def test_a_solve_of_the_users_gets_one_system_of_a_batch(solve, nest, float64):
    ws, b = torch.randn(2, 3, 3) / 4, torch.randn(3)
    got = ft.vmap(nest(lambda w: fixed_point(w, b, solve=solve)))(ws)
    assert_equal(got, ft.vmap(nest(lambda w: unrolled(w, b)))(ws), 1e-8)


def test_scipy_under_vmap_with_a_closure_and_a_gradient_inside(float64):
    optimize = pytest.importorskip("scipy.optimize")

    def minimum(decay, target):
        objective = lambda p, decay: (p - target).cosh().sum() + decay * p.square().sum()

        @ft.custom_root(ft.grad(objective))
        def solver(init, decay):
            slope = lambda p: ft.grad(objective)(torch.tensor(p), decay).numpy()
            return torch.tensor(optimize.fsolve(slope, init.numpy(), xtol=1e-12))

        return solver(torch.zeros(2), decay).sum()

    decay, targets = torch.tensor(0.5), torch.randn(3, 2)
    got = ft.vmap(ft.grad(minimum, (0, 1)), (None, 0))(decay, targets)
    slope = lambda d, t: (minimum(decay + d, targets[2] + t) - minimum(decay - d, targets[2] - t)) / 2e-6
    assert_equal((got[0][2], got[1][2].sum()), (slope(1e-6, 0), slope(0, 1e-6)), 1e-5)


def test_memory_does_not_depend_on_the_iterations():
    def gradient(count):
        root = ft.custom_root(lambda z, a: (z + a).tanh() / 2 - z)
        solver = root(lambda z, a: iterated(z, lambda z: (z + a).tanh() / 2, count))
        return lambda: ft.grad(lambda a: solver(torch.zeros_like(a), a).sum())(torch.ones(4096))

    assert peak_bytes(gradient(200)) <= peak_bytes(gradient(30))


SOLVERS = [
    ft.LinearSolver(),
    ft.LinearSolver("cg"),
    ft.LinearSolver("neumann", step=0.2),
    lambda matvec, b: torch.linalg.solve(torch.stack([matvec(e) for e in torch.eye(len(b))], 1), b),
]


@pytest.mark.parametrize("solve", SOLVERS)
def test_each_solver_on_a_definite_system(solve, device, float64):
    q = torch.linalg.qr(torch.randn(70, 70))[0]
    a, b = q * torch.linspace(0.5, 5, 70) @ q.T, torch.randn(70)
    solver = ft.custom_root(lambda x, b: a @ x - b, solve=solve)(lambda _, b: torch.linalg.solve(a, b))
    assert_equal(ft.grad(lambda b: solver(None, b).sum())(b), torch.linalg.solve(a, torch.ones(70)), 1e-8)


def test_gmres_restarts(float64):
    a, b = torch.logspace(0, 3, 200).diag() + torch.randn(200, 200) / 50, torch.randn(200)
    assert_equal(ft.LinearSolver()(a.__matmul__, b), torch.linalg.solve(a, b), 1e-7)


@pytest.mark.parametrize("method", ["gmres", "cg", "neumann"])
def test_a_solve_that_does_not_converge_raises_unless_its_count_is_fixed(method, float64):
    w, b = torch.randn(3, 3) / 4, torch.randn(3)
    gradient = lambda **options: ft.grad(
        lambda w: fixed_point(w, b, solve=ft.LinearSolver(method, step=-1, **options)).sum()
    )(w)
    with pytest.raises(ft.RematError, match="relative residual of"):
        gradient(max_iterations=1)
    assert gradient(iterations=1).isfinite().all()


def test_mistakes_are_named():
    with pytest.raises(TypeError, match=r"shape \[2\] for solution"):
        ft.custom_root(lambda y, a: y.sum())(lambda y, a: a)(None, torch.ones(2))
    with pytest.raises(ValueError, match="method"):
        ft.LinearSolver("lu")


def test_an_inner_backward_leaves_the_outer_gradients_alone(float64):
    w, a = torch.tensor(2.0, requires_grad=True), torch.tensor([1.0, -3.0])

    def solver(y, a):
        optimizer = torch.optim.SGD([y.requires_grad_()], 0.25)
        for _ in range(60):
            optimizer.zero_grad()
            ((y * w - a) ** 2 / 4).sum().backward()
            optimizer.step()
        return y

    ft.custom_root(lambda y, a: y * w - a)(solver)(torch.zeros(2), a).sum().backward()
    assert w.grad.item() == pytest.approx(0.5)


@pytest.mark.parametrize("scale", [1e-25, 1, 1e20])
def test_gmres_on_a_system_with_no_structure_at_any_scale(scale):
    a, b = torch.eye(60).roll(1, 0) + torch.randn(60, 60) / 20, torch.randn(60)
    assert_equal(ft.LinearSolver()(a.__matmul__, b * scale) / scale, torch.linalg.solve(a, b), 1e-3)


@pytest.mark.parametrize("precision", ["autocast", "bfloat16"])
def test_low_precision(precision):
    w, b = torch.randn(8, 8) / 8, torch.randn(8)
    layer = ft.custom_root(lambda z, w, b: (w @ z + b).tanh() - z)(
        lambda z, w, b: iterated(z, lambda z: (w @ z + b).tanh().to(b.dtype))
    )
    gradient = lambda w, b: ft.grad(lambda w: layer(0 * b, w, b).sum())(w).float()
    with torch.autocast("cpu", enabled=precision == "autocast"):
        got = gradient(w, b) if precision == "autocast" else gradient(w.bfloat16(), b.bfloat16())
    assert_equal(got, gradient(w, b), 0.05)


@pytest.mark.parametrize(
    "slope",
    [
        lambda f: ft.grad(ft.from_autograd(f)),
        lambda f: ft.grad(ft.remat(f)),
        lambda f: ft.grad(f, mode="mixed"),
    ],
)
def test_a_condition_with_transforms_inside_under_a_sum_of_chunks(slope, float64):
    def minimum(w, x, implicit):
        solver = lambda y: iterated(y, lambda y: (y * w + x).cos() * w / 5, 30)
        condition = slope(lambda y: (y * y / 2 - (y * w + x).sin() / 5).sum())
        return (ft.custom_root(condition)(solver) if implicit else solver)(x).pow(3).sum()

    w, xs = torch.rand(2), torch.randn(3, 2)
    total = lambda w, implicit: ft.vmap(minimum, (None, 0, None), chunk_size=2, reduce="sum")(w, xs, implicit)
    assert_equal(ft.grad(total)(w, True), ft.grad(total)(w, False), 1e-8)


def test_a_root_in_the_condition_of_a_root(float64):
    def outer(w):
        inner = lambda y: ft.custom_root(lambda z: z**3 - y * w)(lambda _: (y * w) ** (1 / 3))(None)
        return ft.custom_root(lambda y: inner(y) ** 3 - 1)(lambda _: 1 / w)(None)

    w = torch.tensor([2.0, 3.0])
    assert_equal(ft.vmap(ft.grad(outer))(w), -1 / w**2, 1e-8)
    assert_equal(ft.hvp(outer, w[0], w[1]), 2 / w[0] ** 3 * w[1], 1e-8)


@pytest.mark.parametrize(
    "layer",
    [
        lambda z: z.scatter_reduce(0, torch.tensor([0, 1, 1, 2]), z[[0, 0, 1, 1]], "amax", include_self=False),
        lambda z: F.scaled_dot_product_attention(*[z.view(1, 1, 3, 1)] * 3).flatten(),
    ],
)
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_the_jacobian_has_the_corrected_derivatives(layer, float64):
    u, solver = torch.tensor([0.1, 0.5, 0.3]), lambda z, u: iterated(z, lambda z: layer(z) / 2 + u)
    root = ft.custom_root(lambda z, u: layer(z) / 2 + u - z)(solver)
    for jacobian in (ft.jacrev, ft.jacfwd):
        assert_equal(jacobian(root, 1)(u, u), ft.jacrev(solver, 1)(u, u), 1e-8)


def test_a_region_keeps_only_the_solution_and_replays_once_for_a_solve():
    w, x = torch.randn(16, 1024) / 99, torch.randn(256, 16)

    def loss(x, solve, wrap):
        step = lambda z, x: (z @ w).tanh() @ w.T + x
        root = ft.custom_root(lambda z, x: step(z, x) - z, solve=solve)
        return wrap(root(lambda z, x: iterated(z, lambda z: step(z, x), 20)))(x, x).square().sum()

    x.requires_grad_()
    assert held_bytes(lambda: loss(x, ft.LinearSolver(), ft.remat)) < 4 * x.nbytes
    work = lambda n, wrap: matmul_flops(
        lambda: loss(x, ft.LinearSolver("neumann", 1e-30, iterations=n, step=-0.1), wrap).backward()
    )
    extra = [work(n, ft.remat) - work(n, no_remat) for n in (2, 9)]
    assert extra[0] == extra[1] < 10 * matmul_flops(lambda: x @ w)  # the solver has 40


def test_a_condition_that_draws_is_refused():
    layer = lambda z, a: 0.5 * torch.nn.functional.dropout(z, 0.5).tanh() + a
    solver = ft.custom_root(lambda z, a: layer(z, a) - z)(layer)
    with pytest.raises(ft.RematError, match=r"draws random numbers at .*test_root.*pass the mask"):
        ft.grad(lambda a: solver(torch.zeros(8), a).sum())(torch.randn(8))


@pytest.mark.parametrize("jacobian", [ft.jacrev, ft.jacfwd])
@pytest.mark.filterwarnings("ignore")
def test_a_sparse_matrix_in_the_condition(jacobian, float64):
    graph = (torch.eye(3) * 0.2).to_sparse()
    root = ft.custom_root(lambda z, x: torch.sparse.mm(graph, z) + x - z)(lambda z, x: x / 0.8)
    assert_equal(jacobian(root, 1)(None, torch.ones(3, 1)).view(3, 3), torch.eye(3) / 0.8, 1e-9)


def test_a_half_precision_solution_of_a_float32_layer_under_autocast():
    linear, x = torch.nn.Linear(4, 4).requires_grad_(False), torch.randn(4)
    layer = lambda z, x: (linear(z) / 2 + x).tanh()
    root = ft.custom_root(lambda z, x: layer(z, x) - z)(lambda z, x: iterated(z, lambda z: layer(z, x)))
    with torch.autocast("cpu"):
        got = ft.grad(lambda x: root(x, x).sum())(x.bfloat16())
    assert_equal(got.float(), ft.grad(lambda x: root(x, x).sum())(x), 0.05)
