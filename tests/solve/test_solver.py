"""`LinearSolver` by itself."""

from functools import partial

import pytest
import torch
from lines import NESTS, disagreements, nested_vmap_disagreements, scalar_line, smooth_line
from measure import op_count
from support import BACKENDS, assert_equal, no_remat, rotated

import ftcheck as ft

pytestmark = pytest.mark.usefixtures("float64")
WRAPS = {"plain": no_remat, "remat": ft.remat, "jit": partial(ft.jit, strict=True)}
METHODS = {"gmres": {}, "cg": {}, "neumann": {"step": 0.3}}


def matrix(a, is_symmetric):
    return 2 * torch.eye(3) + (a + a.mT if is_symmetric else a) / 8


def solved(method, a, b):
    solver = ft.LinearSolver(
        method, preconditioner=lambda v: {"x": v["x"] * (1 + a[0] ** 2 / 20)}, **METHODS[method]
    )
    return solver(lambda v: {"x": matrix(a, method == "cg") @ v["x"]}, {"x": b})["x"]


@rotated(nest=[nest for nest in NESTS if "mixed" not in nest], wrap=list(WRAPS), method=list(METHODS))
@pytest.mark.slow
def test_a_batch_of_matrices_in_every_nest(nest, wrap, method, device):
    points = [torch.randn(2, 3, 3), torch.randn(3)]
    want = smooth_line(lambda a, b: torch.linalg.solve(matrix(a, method == "cg"), b), points)[1]
    line = scalar_line(WRAPS[wrap](ft.vmap(partial(solved, method), (0, None))), points)
    assert disagreements(line, want, [nest]) == {}


def test_under_the_vmaps_of_jacobians():
    assert (
        nested_vmap_disagreements(scalar_line(partial(solved, "gmres"), [torch.randn(3, 3), torch.randn(3)]), 2)
        == {}
    )


def test_under_no_grad():
    a, b = torch.randn(3, 3), torch.randn(3)
    with torch.no_grad():
        got = ft.jacrev(partial(solved, "gmres"))(a, b)
    assert_equal(got, ft.jacrev(lambda a: torch.linalg.solve(matrix(a, False), b))(a), 1e-9)


@pytest.mark.parametrize("backend", BACKENDS)
def test_gmres_grows_its_basis_without_losing_it_in_a_capture(backend):
    """A cyclic shift makes no progress until the last of its products."""
    solver, b = ft.LinearSolver(max_iterations=60), torch.eye(60)[:2]
    solve = ft.jit(ft.vmap(lambda b: solver(lambda x: x.roll(1), b)), backend=backend, strict=True)
    assert_equal(solve(b), b.roll(-1, 1), 1e-9)


def test_a_product_from_linearize_is_captured():
    gradient = ft.grad(lambda x: x.cosh().sum())
    newton = lambda x: ft.LinearSolver("cg")(*ft.linearize(gradient, x)[::-1])
    assert_equal(ft.jit(ft.vmap(newton), strict=True)(x := torch.randn(2, 4)), x.tanh(), 1e-9)


def test_complex_and_mixed_trees():
    a, b = torch.eye(3) + torch.randn(3, 3, dtype=torch.complex128) / 4, torch.randn(3, dtype=torch.complex128)
    matvec = lambda x: [a @ x[0] + x[0].conj() / 4, 2 * x[1], x[2]]
    tree = [b, torch.ones(2), torch.tensor(7)]
    assert_equal(matvec(ft.LinearSolver()(matvec, tree)), tree, 1e-9)


def test_a_matvec_in_numpy_needs_no_derivative():
    a = torch.eye(4) + torch.rand(4, 4) / 4
    got = ft.LinearSolver()(lambda x: torch.tensor(a.numpy() @ x.numpy()), torch.ones(4))
    assert_equal(a @ got, torch.ones(4), 1e-9)


def test_the_solves_of_a_batch_take_the_products_of_the_slowest():
    scales = torch.tensor([[1.0, 1, 1], [1, 2, 2], [1, 2, 3]])
    solve = ft.vmap(lambda scale: ft.LinearSolver("cg")(lambda x: (scale * x).neg().neg(), torch.ones(3)))
    assert op_count(lambda: solve(scales), "neg") == op_count(lambda: solve(scales[2:]), "neg")


@pytest.mark.parametrize("wrap", ["plain", "jit"])
@pytest.mark.parametrize("method", METHODS)
def test_zeros_and_nans_stay_in_their_examples(wrap, method):
    b = torch.tensor([[0.0, 0], [1, torch.nan], [2, 4]])
    got = WRAPS[wrap](ft.vmap(lambda b: ft.LinearSolver(method, **METHODS[method])(lambda x: 2 * x, b)))(b)
    assert_equal(got, torch.tensor([[0.0, 0], [torch.nan, torch.nan], [1, 2]]), 1e-9)


@pytest.mark.parametrize("wrap", ["plain", "jit"])
def test_a_solve_that_misses_its_tolerance_names_its_examples(wrap):
    """Seven products leave a residual of 0.5**8, which is four times the tolerance."""
    solver = ft.LinearSolver("neumann", tolerance=1e-3, max_iterations=7)
    solve = WRAPS[wrap](ft.vmap(lambda scale: solver(lambda x: scale * x, torch.ones(2))))
    solve(torch.tensor([0.9, 1.1, 1.0]))
    with pytest.raises(ft.RematError, match=r"residual of 0.0039 for examples 0, 2, with a tolerance of 0.001"):
        solve(torch.tensor([0.5, 1.1, 1.5]))


def test_a_new_preconditioner_is_noticed_by_jit():
    solve = ft.jit(lambda solver: solver(lambda x: 2 * x, torch.ones(2)), strict=True)
    with_factor = lambda factor: ft.LinearSolver("neumann", iterations=1, preconditioner=lambda x: factor * x)
    assert [solve(with_factor(factor))[0].item() for factor in (0.5, 0.25)] == pytest.approx([0.5, 0.375])


def test_mistakes_are_named():
    with pytest.raises(TypeError, match=r"matvec must return a real tensor of shape \[2\] for b\['w'\]"):
        ft.LinearSolver()(lambda x: {"w": x["w"].sum()}, {"w": torch.ones(2)})
    with pytest.raises(TypeError, match="b must be a floating-point tensor"):
        ft.LinearSolver()(torch.neg, torch.ones(2, dtype=torch.int64))


@pytest.mark.parametrize("method", METHODS)
def test_a_nan_in_the_matrix_is_not_hidden(method):
    a = torch.tensor([[1.0, torch.nan], [0, 1]])
    assert ft.LinearSolver(method, iterations=5)(a.__matmul__, torch.ones(2)).isnan().any()
    with pytest.raises(ft.RematError, match="residual of nan"):
        ft.LinearSolver(method)(a.__matmul__, torch.ones(2))


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_hessian_product_by_plain_autograd_has_a_derivative_only_with_its_graph(create_graph):
    w, b = torch.tensor([1.0, 2.0], requires_grad=True), torch.ones(2, requires_grad=True)
    (slope,) = torch.autograd.grad(w.pow(4).sum(), w, create_graph=True)
    damped = lambda v: torch.autograd.grad(slope @ v, w, retain_graph=True, create_graph=create_graph)[0] + v
    assert_equal(x := ft.LinearSolver("cg")(damped, b), want := torch.tensor([1 / 13, 1 / 49]), 1e-9)
    if create_graph:
        assert_equal(torch.autograd.grad(x.sum(), b)[0], want, 1e-9)
    else:
        with pytest.raises(ft.RematError, match="transpose of matvec"):
            torch.autograd.grad(x.sum(), b)


def test_bare_forward_mode_is_refused():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ft.RematError, match=r"ftcheck\.jvp"):
        ft.LinearSolver()(torch.neg, torch.autograd.forward_ad.make_dual(torch.ones(2), torch.ones(2)))


def test_the_default_tolerance_is_that_of_the_least_precise_leaf():
    b = [torch.rand(9), torch.rand(9, dtype=torch.float32)]
    matvec = lambda x: [3 * x[0] + x[1].flip(0), 3 * x[1] + x[0].float().roll(1)]
    assert_equal(matvec(ft.LinearSolver()(matvec, b)), b, 1e-4)
