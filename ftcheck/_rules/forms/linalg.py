"""Matrix functions that are smooth where a factorization of their argument is not."""

from typing import Any

import torch
from torch import Tensor

from ftcheck._torch import functorch


def _written_out(m: Tensor) -> Tensor:
    if m.shape[-1] == 1:
        return m[..., 0, 0]
    if m.shape[-1] == 2:
        return m[..., 0, 0] * m[..., 1, 1] - m[..., 0, 1] * m[..., 1, 0]
    if m.shape[-1] == 3:
        return torch.sum(m[..., 0, :] * torch.linalg.cross(m[..., 1, :], m[..., 2, :]), -1)
    minors = [torch.cat([m[..., 1:, :i], m[..., 1:, i + 1 :]], -1) for i in range(m.shape[-1])]
    terms = m[..., 0, :] * _written_out(torch.stack(minors, -3))
    return terms[..., ::2].sum(-1) - terms[..., 1::2].sum(-1)


def det(A: Tensor) -> Any:
    """A polynomial, so smooth at singular matrices too.

    In the basis of the singular vectors at this point, whatever is singular lies in the last corner. The rest
    is eliminated, and the corner's determinant is written out with no division. At any rank, that is exact
    to one order more than the corner's size, which leaves one for plain autograd outside the transforms.
    """
    size = max(3, functorch.derivative_count())
    if A.shape[-1] <= size:
        return _written_out(A) if A.numel() else NotImplemented
    logarithm: Any = 0
    for dim in (-1, -2):  # a rotation would lose the small rows and columns among the large
        largest = A.detach().abs().amax(dim, keepdim=True)
        largest = largest.where(largest > 0, 1)
        A, logarithm = A / largest, logarithm + largest.log().sum((-1, -2))
    u, values, vh = torch.linalg.svd(A.detach().nan_to_num(0))
    change, k = u.mH @ (A - A.detach()) @ vh.mH, A.shape[-1] - size
    pivots = values[..., :k].clamp_min(torch.finfo(values.dtype).eps)
    leading = torch.eye(k, dtype=A.dtype, device=A.device) + change[..., :k, :k] / pivots[..., None]
    eliminated = (
        change[..., k:, :k] @ torch.linalg.inv_ex(leading)[0] @ (change[..., :k, k:] / pivots[..., None])
    )
    corner = values[..., k:].diag_embed() + change[..., k:, k:] - eliminated
    logarithm = (
        logarithm
        + torch.linalg.lu_factor_ex(leading)[0].diagonal(0, -2, -1).log().sum(-1)
        + pivots.log().sum(-1)
    )
    return torch.linalg.det(u @ vh) * logarithm.exp() * _written_out(corner)


def _reflect(reflectors: Tensor, tau: Tensor, x: Tensor, adjoint: bool = False) -> Tensor:
    """Apply a product of Householder reflections at once, in the compact WY form."""
    eye = lambda *shape: torch.eye(*shape, dtype=x.dtype, device=x.device)
    count = tau.shape[-1]
    v = reflectors[..., :count].tril(-1) + eye(reflectors.shape[-2], count)
    coupling = eye(count, count) + tau[..., None] * (v.mH @ v).triu(1)
    t = torch.linalg.solve_triangular(coupling, tau.diag_embed(), upper=True)
    return x - v @ ((t.mH if adjoint else t) @ (v.mH @ x))  # type: ignore[no-any-return]


def householder_product(input: Tensor, tau: Tensor) -> Tensor:
    return _reflect(input, tau, torch.eye(*input.shape[-2:], dtype=input.dtype, device=input.device))


def ormqr(input: Tensor, input2: Tensor, input3: Tensor, left: bool = True, transpose: bool = False) -> Tensor:
    if left:
        return _reflect(input, input2, input3, transpose)
    return _reflect(input, input2, input3.mH, not transpose).mH.resolve_conj()


def nuclear_norm(A: Tensor, dim: Any = (-2, -1), keepdim: bool = False) -> Any:
    """The trace of the square root of `A.mH @ A`, which is smooth where singular values repeat.

    In the basis of the singular vectors at this point, that root is `S + D`, and `D` has the value zero.
    """
    x = A.movedim(tuple(dim), (-2, -1))
    x = x.mH if x.shape[-2] < x.shape[-1] else x
    u, values, vh = torch.linalg.svd(x.detach(), full_matrices=False)
    positive = values.clamp_min(torch.finfo(values.dtype).eps * values[..., :1]).where(values[..., :1] > 0, 1)
    change = (x - x.detach()) @ vh.mH
    linear = positive[..., None] * (u.mH @ change)
    growth, sums = linear + linear.mH + change.mH @ change, positive[..., None] + positive[..., None, :]
    d = growth / sums
    for _ in range(functorch.derivative_count() + 3):  # each makes one more order exact
        d = (growth - d @ d) / sums
    result = (values + d.diagonal(0, -2, -1).real).sum(-1)
    return result[..., None, None].movedim((-2, -1), tuple(dim)) if keepdim else result


def matrix_norm(
    A: Tensor, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Any:
    return nuclear_norm(A.to(dtype or A.dtype), dim or (-2, -1), keepdim)
