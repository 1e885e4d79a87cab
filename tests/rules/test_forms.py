"""Each elementary form beside its kernel: at its edges, in half precision, under autocast and by any name."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from layer_cases import CASES, ramp
from lines import (
    NESTS,
    disagreements,
    forward,
    nested_vmap_disagreements,
    scalar_line,
    smooth_line,
    third_order_disagreements,
)
from measure import op_count
from support import assert_equal, no_remat, rotated

import ftcheck as ft

pytestmark = pytest.mark.filterwarnings("ignore")

aten = torch.ops.aten


def square(size=4):
    return torch.eye(size) * 2 + torch.randn(size, size) / 3


def of_rank(rank, size):
    return (
        torch.arange(size * rank).sin().mul(3).round().view(size, rank) @ ramp(rank, size).mul(9).sin().round()
    )


def index():
    return torch.tensor([0, 0, 2, 0])


def in_place(name, *args):
    return lambda x: getattr(x.clone(), name)(*args)


def ctc(lengths, **options):
    return lambda x: F.ctc_loss(x, torch.tensor([[1, 1], [2, 1]]), *lengths, **options)


# A function and a point at which it is smooth, and torch's derivatives are not right.
SMOOTH = {
    "solve": lambda: (torch.linalg.solve, square(), torch.randn(4, 2)),
    "solve by keyword": lambda: (lambda a: torch.linalg.solve(A=a, B=ramp(4)), square()),
    "solve_ex": lambda: (torch.linalg.solve_ex, square(), torch.randn(4)),
    "slogdet": lambda: (torch.Tensor.slogdet, square()),
    "logdet": lambda: (aten.logdet.default, square()),
    "eigh": lambda: (lambda a: torch.linalg.eigh(a + a.T)[1].square(), square() + ramp(4).diag() * 9),
    "cholesky_inverse": lambda: (lambda a: a.tril().cholesky_inverse(), square()),
    "cholesky_solve": lambda: (
        lambda a: torch.cholesky_solve(ramp(4, 2), a.tril()),
        torch.stack([square(), square()]),
    ),
    "triangular_solve": lambda: (
        lambda b, a: torch.triangular_solve(b, a, transpose=True)[0],
        ramp(4, 2),
        square(),
    ),
    "det of the identity": lambda: (torch.det, torch.eye(5)),
    "det, complex": lambda: (torch.det, square(5) + 1j * square(5)),
    **{
        f"det of rank {rank} in {size}": lambda rank=rank, size=size: (torch.linalg.det, of_rank(rank, size))
        for rank, size in [(1, 2), (1, 3), (3, 4), (3, 5), (2, 5), (1, 6)]
    },
    "det, badly scaled": lambda: (lambda a: (a * torch.logspace(-12, 12, 5)[:, None]).det(), square(5)),
    "nuclear norm": lambda: (
        lambda a: torch.linalg.matrix_norm(a, "nuc"),
        torch.linalg.qr(square()[:, :3])[0],
    ),
    "nuclear norm by keyword": lambda: (
        lambda a: a.norm(p="nuc", dim=(0, 2), keepdim=True),
        torch.eye(3)[:2, None],
    ),
    "householder_product": lambda: (torch.linalg.householder_product, torch.eye(4, 3), torch.ones(3)),
    "ormqr": lambda: (
        lambda a, c: torch.ormqr(a, ramp(4) + 0j, c, False, True),
        square() * (1 + 1j),
        square() + 0j,
    ),
    "cumprod": lambda: (lambda x: torch.cumprod(input=x, axis=0), torch.tensor([2.0, 0, 0, 3, 1])),
    "cumprod_": lambda: (in_place("cumprod_", 0), torch.tensor([2.0, 0, 3])),
    "prod": lambda: (torch.prod, torch.tensor([2.0, 0, 3, 0])),
    "logcumsumexp": lambda: (lambda x: x.logcumsumexp(0), torch.tensor([-900.0, -899, 10, 10, 900])),
    "logaddexp": lambda: (torch.logaddexp, torch.tensor([-900.0, 0, 900]), torch.zeros(())),
    "logaddexp with a mask": lambda: (lambda x: x.logaddexp2(torch.tensor([-math.inf, 0])), torch.zeros(2)),
    "sinc": lambda: (torch.special.sinc, torch.tensor([0, 1e-7, 0.49, 0.51, 3])),
    "logit": lambda: (lambda x: x.logit(eps=0.1), torch.tensor([0, 0.5, 1])),
    "polynomial at 0": lambda: (lambda x: x[:, None] ** torch.arange(7), torch.tensor([0.0, -1, 2])),
    "power of 0": lambda: (lambda y: 0**y + torch.pow(0, y) + torch.zeros(2) ** y + y, torch.tensor([0.5, 2])),
    "pow": lambda: (lambda x, y: x**y, torch.tensor([2.0, 3]), torch.tensor([0.0, 1])),
    "polar": lambda: (torch.polar, torch.zeros(2), ramp(2)),
    "mish": lambda: (F.mish, torch.tensor([-900.0, 0, 900])),
    "mish in place": lambda: (lambda x: F.mish(x * 2, inplace=True), ramp(3)),
    "ctc_loss, a masked class": lambda: (
        lambda x: ctc([(5, 4), (2, 1)])(F.pad(x, (0, 1), value=-math.inf)),
        torch.randn(5, 2, 3),
    ),
    "renorm": lambda: (lambda x: x.renorm(2, 0, 1), torch.tensor([[0.0, 0], [2, 1]])),
    "std": lambda: (torch.std, square()),
    "mse_loss": lambda: (lambda x: F.mse_loss(x, ramp(3)), torch.randn(3)),
    "cdist": lambda: (lambda x: torch.cdist(x, x, 1.5), square()),
    "scatter_reduce_ prod": lambda: (
        lambda x: x.clone().scatter_reduce_(0, index(), x, "prod"),
        torch.tensor([2.0, 0, 3, 0]),
    ),
    "scatter_reduce amax": lambda: (
        lambda x: torch.zeros(3).scatter_reduce(0, index(), x, "amax", include_self=False),
        torch.tensor([-1.0, 0, 3, -2]),
    ),
    **{
        f"index_reduce {how}": lambda how=how: (
            lambda x, y: x.index_reduce(1, index(), y, how),
            square(),
            square(),
        )
        for how in ("prod", "mean", "amax")
    },
    **{
        f"segment_reduce {how}": lambda how=how: (
            lambda x: torch._segment_reduce(x, how, lengths=torch.tensor([1, 0, 3]), initial=0.5),
            square(),
        )
        for how in ("prod", "mean", "min")
    },
    "max_unpool": lambda: (
        lambda x: F.max_unpool1d(*F.max_pool1d(x, 3, 1, return_indices=True), 3, 1),
        square(),
    ),
    "select_scatter": lambda: (lambda x: x.select_scatter(x[0].sin(), 1, -1), square()),
    "to_dense": lambda: (lambda x: x.to_dense(), square()),
    "tensor_split": lambda: (lambda x: x.tensor_split(torch.tensor([1, 3], device="cpu")), square()),
    "native_layer_norm": lambda: (lambda x: torch.native_layer_norm(x, (4,), ramp(4), None, 1e-5)[0], square()),
    "ctc_loss": lambda: (ctc([(5, 4), (2, 1)]), torch.randn(5, 2, 3)),
    "ctc_loss, impossible": lambda: (
        ctc(torch.tensor([(2, 4), (2, 2)]), zero_infinity=True),
        torch.randn(5, 2, 3),
    ),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_two_orders_match_finite_differences(name, device, float64):
    fn, *points = SMOOTH[name]()
    assert disagreements(*smooth_line(fn, points), NESTS) == {}


@pytest.mark.slow
@pytest.mark.parametrize("name", SMOOTH)
def test_the_third_order_matches_finite_differences(name, device, float64):
    fn, *points = SMOOTH[name]()
    assert third_order_disagreements(smooth_line(fn, points)[0]) == {}


@pytest.mark.parametrize("name", SMOOTH)
@pytest.mark.parametrize("wrap", [no_remat, ft.remat])
def test_the_value_is_the_kernels(name, wrap, device, float64):
    fn, *points = SMOOTH[name]()
    twice = lambda *points: ft.jvp(wrap(fn), points, points)[0]
    assert_equal(ft.jvp(twice, points, points)[0], fn(*points), 1e-13)


@rotated(
    name=["solve", "det of rank 3 in 4", "cumprod", "index_reduce prod", "sinc"],
    nest=["vmap jvp vmap grad", "grad jvp", "grad mixed", "backward jvp", "grad"],
    wrap=[ft.jit, ft.remat],
)
def test_inside_remat_and_jit(name, nest, wrap, device, float64):
    fn, *points = SMOOTH[name]()
    assert disagreements(scalar_line(wrap(fn), points), smooth_line(fn, points)[1], [nest]) == {}


def test_a_captured_derivative(device, float64):
    curvature = forward(forward(scalar_line(torch.linalg.solve, [square(), ramp(4)])))
    assert_equal(ft.jit(curvature)(torch.zeros(())), curvature(torch.zeros(())), 1e-12)


def test_a_hessian_vector_product_solves_no_more_often_than_in_torch():
    a, loss = square(), lambda a: torch.linalg.solve(a, ramp(4)).sum()
    ours = op_count(lambda: ft.hvp(loss, a, a), "_linalg_solve_ex")
    assert 0 < ours <= op_count(lambda: torch.func.jvp(torch.func.grad(loss), (a,), (a,)), "_linalg_solve_ex")


def derivative(fn, order):
    return derivative(ft.grad(fn), order - 1) if order else fn


def test_a_fifth_derivative_of_a_determinant_of_rank_zero(float64):
    a = square(5)
    assert_equal(derivative(lambda t: (t * a).det(), 5)(torch.zeros(())), 120 * a.det(), 1e-12)


@pytest.mark.slow
def test_a_seventh_derivative_of_the_nuclear_norm(float64):
    """For a row it is the 2-norm."""
    row = lambda t: torch.stack([t + 1, 2 * t + 0.5])[None]
    nuclear, plain = (
        (lambda t: torch.linalg.matrix_norm(row(t), "nuc")),
        (lambda t: row(t).square().sum().sqrt()),
    )
    assert_equal(*(derivative(each, 7)(torch.zeros(())) for each in (nuclear, plain)), 1e-10)


def test_a_large_determinant_stays_in_range(device):
    q = torch.linalg.qr(torch.randn(100, 100))[0]
    assert_equal(ft.value_and_grad(torch.det)(q), (q.det(), q.det() * q), 1e-3)


def test_the_value_is_right_where_the_form_overflows(device):
    x = torch.tensor([0, 1, 1e30, 1e30])
    assert ft.jvp(lambda x: x.cumprod(0), (x,), (x,))[0].tolist() == [0, 0, 0, 0]


def test_a_value_has_no_batch_under_jacfwd(device):
    fn = lambda x: x.std() ** 3 if x.std() > 0 else x.sum()
    assert_equal(ft.hessian(fn)(ramp(3)), torch.func.hessian(fn)(ramp(3)), 1e-5)


def test_the_kernel_still_checks_its_arguments():
    with pytest.raises(RuntimeError, match="Expected all rows of lengths"):
        ft.grad(lambda x: torch._segment_reduce(x, "sum", lengths=torch.tensor([1, 1])).sum())(ramp(4))


def test_a_steep_gelu_has_a_third_derivative():
    gelu = lambda x: F.gelu(x, approximate="tanh")
    assert ft.grad(ft.grad(ft.grad(gelu)))(torch.tensor(30.0)) == 0


def attention(mask=None, **options):
    return lambda x: F.scaled_dot_product_attention(x, x, x.flip(-1), mask, **options)


def left_padded():
    return torch.full((4, 4), -math.inf).triu(1) + torch.tensor([torch.finfo().min] * 2 + [0, 0])


def bag(mode, **options):
    return lambda w: F.embedding_bag(
        torch.tensor([0, 1, 2, 1]), w, torch.tensor([0, 3, 3]), mode=mode, **options
    )


# Ties, kinks, masks and overflow.
EDGES = {
    "a row that sees nothing": lambda: (attention(ramp(4, 4) > 0.5), torch.randn(1, 1, 4, 2)),
    "large scores": lambda: (attention(is_causal=True), torch.randn(1, 1, 4, 2).half() * 300),
    "weight_norm": lambda: (lambda v: torch._weight_norm(v, v[:, :1], 0), torch.full((1, 200), 30.0).half()),
    "tied bag": lambda: (bag("max"), torch.zeros(3, 2)),
    "padded bag": lambda: (bag("max", padding_idx=0), torch.zeros(3, 2)),
    "long bag": lambda: (lambda w: F.embedding_bag(index().repeat(200)[None], w), torch.ones(3, 2).half() / 8),
    "huber_loss": lambda: (lambda x: F.huber_loss(x, torch.zeros_like(x)), torch.tensor([0, 1, 900]).half()),
    "hardsigmoid": lambda: (F.hardsigmoid, torch.tensor([-3.0, 0, 3])),
    "multi_margin_loss": lambda: (lambda x: F.multi_margin_loss(x, torch.tensor(0)), torch.tensor([1.0, 0, 1])),
    "one class": lambda: (lambda x: F.multilabel_margin_loss(x, torch.tensor(0)), torch.ones(())),
    "cosine_similarity": lambda: (lambda x: F.cosine_similarity(x, x.flip(0)), ramp(2, 3) * index()[1:3, None]),
    **{
        f"{fn.__name__} {p}": lambda p=p, fn=fn: (
            lambda x: fn(x, x.flip(0), p) if fn is torch.cdist else fn(x, p),
            torch.tensor([[0.0, 0], [1, 1], [1, 0], [0, 0]]),
        )
        for p in (0, 0.5, 1, 2, 3, math.inf)
        for fn in (torch.cdist, F.pdist)
    },
    "grid on the border": lambda: (
        lambda g: F.grid_sample(ramp(1, 1, 3, 3), g, padding_mode="border", align_corners=True),
        torch.tensor([[[[-1.0, 1], [0, 0], [2, -2]]]]),
    ),
}


def kernel_and_form(fn, *points):
    """The value and the gradients, from plain autograd and from under a second derivative."""
    loss = lambda *points: ((y := fn(*points)).float() * ramp(*y.shape or (1,))).sum()
    leaves = [each.clone().requires_grad_() for each in points]
    want = fn(*points), torch.autograd.grad(loss(*leaves), leaves, materialize_grads=True)
    both = lambda *points: (fn(*points), ft.grad(loss, tuple(range(len(points))))(*points))
    return want, ft.jvp(lambda *points: ft.jvp(both, points, points)[0], points, points)[0]


@pytest.mark.parametrize("name", EDGES)
def test_a_form_has_the_edges_of_its_kernel(name, device):
    fn, x = EDGES[name]()
    want, got = kernel_and_form(fn, x)
    assert_equal(got, want, 2e-2 if x.dtype is torch.float16 else 1e-5)


def test_left_padded_rows_do_not_see_the_future(device):
    x = torch.randn(1, 1, 4, 2)
    assert_equal(ft.jvp(attention(left_padded()), (x,), (x,))[0], attention(left_padded())(x), 1e-6)


def assert_near(got, want, tolerance):
    assert got.dtype is want.dtype
    assert (got.float() - want.float()).norm() <= tolerance * (want.float().norm() + 1e-2)


REPLACED = [
    name
    for name in CASES
    if re.search(
        "norm|attention|bag|grid_s|dist|margin_loss|huber|mse|cosine_s|lstm|glu|ctc|hardsig|mish", name
    )
]


@pytest.mark.parametrize("name", REPLACED)
@pytest.mark.parametrize("precision", ["float16", "bfloat16", "autocast"])
def test_half_precision(name, precision, device):
    dtype = torch.float16 if precision == "float16" else torch.bfloat16
    h, g = torch.randn(4, 6).to(dtype), torch.rand(6).to(torch.float32 if precision == "autocast" else dtype)
    fn = lambda h, g: CASES[name](h, g)
    torch.set_default_dtype(g.dtype)
    try:
        with torch.autocast(device, dtype, enabled=precision == "autocast"):
            try:
                fn(h.clone().requires_grad_(), g.clone().requires_grad_())
            except RuntimeError:
                pytest.skip("torch has no such kernel")
            (value, gradients), got = kernel_and_form(fn, h, g)
    finally:
        torch.set_default_dtype(torch.float32)
    for ours, theirs in zip([got[0], *got[1]], [value, *gradients]):
        assert_near(ours, theirs, 0.1 if dtype is torch.bfloat16 else 0.03)


@pytest.mark.parametrize("name", ["layer_norm", "batch_norm", "instance_norm", "group_norm", "rms_norm"])
@pytest.mark.parametrize(
    "each", [lambda f: ft.vmap(ft.grad(f), (None, 0)), lambda f: ft.jacrev(ft.vmap(f, (None, 0)))]
)
@pytest.mark.parametrize("tracked", [False, True])
def test_norms_under_autocast_and_vmap(name, each, tracked, device):
    w, xs, gain = torch.randn(6, 6, requires_grad=tracked), torch.randn(3, 4, 6), torch.rand(6)
    gradients = each(lambda w, x: CASES[name](x @ w, gain).float().sin().sum())
    with torch.autocast(device, torch.bfloat16):
        got = gradients(w, xs)
    assert_near(got, gradients(w, xs), 0.1)


MAPPED = {
    "solve": lambda: (torch.linalg.solve, square(), ramp(4)),
    "slogdet": lambda: (lambda a: torch.linalg.slogdet(a)[1], square()),
    "logdet": lambda: (lambda a: (a @ a.T).logdet(), square()),
    "eigvals": lambda: (lambda a: torch.linalg.eigvals(a).abs().sum(), square()),
    "lu_solve": lambda: (lambda a, b: torch.linalg.lu_solve(*torch.linalg.lu_factor(a), b), square(), square()),
    "prelu": lambda: (F.prelu, torch.randn(3, 3), torch.tensor([0.2])),
    "masked_select": lambda: (lambda x: x.masked_select(torch.arange(3) != 1), torch.tensor(0.5)),
    "roll": lambda: (lambda x: x.roll(1), torch.tensor(0.5)),
    "index_fill": lambda: (lambda x, y: x.index_fill(0, torch.tensor([1]), y), ramp(3), torch.tensor(0.5)),
    "mse_loss": lambda: (F.mse_loss, ramp(3), torch.randn(3)),
}


@pytest.mark.parametrize("name", MAPPED)
def test_nested_vmaps_equal_loops(name, device, float64):
    fn, *points = MAPPED[name]()
    assert nested_vmap_disagreements(scalar_line(fn, points), 4) == {}


@pytest.mark.parametrize("outside, inside", [(ft.jit, no_remat), (no_remat, ft.jit), (no_remat, ft.remat)])
def test_mapped_jacobians_of_a_factorization_inside_remat_and_jit(outside, inside, device, float64):
    xs, fn = 1 + torch.rand(3, 2), inside(lambda x: torch.linalg.slogdet(x.diag())[1])
    assert_equal(outside(ft.vmap(ft.hessian(fn)))(xs), -(xs**-2).diag_embed(), 1e-12)


def test_lu_solve_broadcasts_under_vmap(device, float64):
    matrices, b = torch.randn(3, 4, 4), torch.randn(2, 4, 1)
    got = ft.vmap(lambda a: torch.linalg.lu_solve(*torch.linalg.lu_factor(a), b))(matrices)
    assert_equal(got, matrices.inverse()[:, None] @ b, 1e-9)
