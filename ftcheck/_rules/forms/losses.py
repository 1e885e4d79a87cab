"""Losses in elementary ops, with the signatures of those in torch.nn.functional."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ftcheck._rules.forms.norms import pairwise_distance

_REDUCTIONS = "none", "mean", "sum"


def _reduce(
    losses: Tensor, reduction: str, size_average: bool | None = None, reduce: bool | None = None
) -> Any:
    if size_average is not None or reduce is not None or reduction not in _REDUCTIONS:
        return NotImplemented
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()


def soft_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Any:
    return _reduce(-F.logsigmoid(input * target), reduction, size_average, reduce)


def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Any:
    if weight is not None or input.shape != target.shape:
        return NotImplemented
    return _reduce((input - target).square(), reduction, size_average, reduce)


def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Any:
    if weight is not None or delta <= 0:
        return NotImplemented
    error = input - target
    return _reduce(
        torch.where(error.abs() < delta, error.square() / 2, delta * (error.abs() - delta / 2)), reduction
    )


def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Any:
    near, far = (pairwise_distance(anchor, other, p, eps) for other in (positive, negative))
    if near is NotImplemented:
        return NotImplemented
    if swap:
        far = torch.minimum(far, pairwise_distance(positive, negative, p, eps))
    return _reduce((margin + near - far).clamp_min(0), reduction, size_average, reduce)


def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Any:
    if input.dim() == 0:
        return multi_margin_loss(input[None], target, p, margin, weight, size_average, reduce, reduction)
    target = target.reshape(*input.shape[:-1], 1)
    others = torch.arange(input.shape[-1], device=input.device) != target
    losses = ((margin - input.gather(-1, target) + input).relu().pow(p) * others).mean(-1)
    losses = losses if weight is None else losses * weight[target].squeeze(-1)
    return _reduce(losses, reduction, size_average, reduce)


def multilabel_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Any:
    input, target = torch.atleast_1d(input, target)
    listed = (target < 0).cumsum(-1) == 0  # the labels end at the first negative entry
    classes = torch.arange(input.shape[-1], device=input.device)
    is_label = ((target[..., :, None] == classes) & listed[..., :, None]).any(-2)
    margins = (1 - input.gather(-1, target * listed)[..., :, None] + input[..., None, :]).relu()
    losses = (margins * (listed[..., :, None] & ~is_label[..., None, :])).sum(-2).mean(-1)
    return _reduce(losses, reduction, size_average, reduce)


def poisson_nll_loss(
    input: Tensor, target: Tensor, log_input: bool, full: bool, eps: float, reduction: int
) -> Any:
    if not full:
        return NotImplemented
    large = target.where(target > 1, 1)
    stirling = (large * large.log() - large + (2 * math.pi * large).log() / 2).where(target > 1, 0)
    losses = torch.poisson_nll_loss(input, target, log_input, False, eps, 0) + stirling
    return _reduce(losses, _REDUCTIONS[reduction])


def unchunked(loss: Any) -> Any:
    """`linear_cross_entropy` in chunks is a custom op, which no transform can differentiate."""
    return lambda *args, **kwargs: loss(*args, **kwargs | {"options": None})


def normalized_ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Any:
    """The kernel's gradient is right only behind a `log_softmax`. So add one, and take its shift out."""
    steps, lengths = torch.as_tensor(input_lengths, device="cpu"), torch.as_tensor(target_lengths, device="cpu")
    kernel = lambda x, zero: F.ctc_loss(x, targets, steps, lengths, blank, "none", zero)
    frames = torch.arange(len(log_probs), device=log_probs.device).view(-1, *(1,) * (log_probs.dim() - 2))
    is_live = frames < steps.to(log_probs.device).reshape(log_probs.shape[1:-1])
    live = log_probs.where(is_live[..., None], 0)
    normalized, shifts = live.log_softmax(-1), live.logsumexp(-1).where(is_live, 0).sum(0)
    normalized = normalized.where(normalized > -math.inf, normalized.detach())  # or the kernel gives NaN
    if zero_infinity:
        shifts = shifts.where(kernel(normalized.detach(), False).isfinite(), 0)
    losses = kernel(normalized, zero_infinity) - shifts
    counts = lengths.to(losses.device).reshape(losses.shape).clamp_min(1)
    return _reduce(losses / counts if reduction == "mean" else losses, reduction)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Any:
    """The forward recursion of Graves et al., 2006, in log space."""
    device, unbatched = log_probs.device, log_probs.dim() == 2
    steps, lengths = (
        torch.as_tensor(lengths, device=device).reshape(-1).long()
        for lengths in (input_lengths, target_lengths)
    )
    targets = targets.to(device, torch.long)
    if unbatched:
        log_probs, targets = log_probs[:, None], targets.reshape(1, -1)
    if targets.dim() == 1:  # all targets in one row
        starts = (lengths.cumsum(0) - lengths)[:, None]
        targets = targets[
            (starts + torch.arange(int(lengths.max()), device=device)).clamp(max=len(targets) - 1)
        ]
    targets = targets.where(torch.arange(targets.shape[1], device=device) < lengths[:, None], blank)
    states = F.pad(torch.stack([torch.full_like(targets, blank), targets], -1).flatten(1), (0, 1), value=blank)

    never = torch.finfo(log_probs.dtype).min / 4  # finite, so that derivatives are too
    shifted = lambda x, by, fill: F.pad(x, (by, 0), value=fill)[:, : states.shape[1]]
    may_skip = (states != blank) & (states != shifted(states, 2, blank))
    alpha = torch.where(
        torch.arange(states.shape[1], device=device) == 0, 0.0, log_probs.new_full(states.shape, never)
    )
    for step, frame in enumerate(log_probs):
        ways = [alpha, shifted(alpha, 1, never), shifted(alpha, 2, never).where(may_skip, never)]
        after = (torch.stack(ways).logsumexp(0) + frame.gather(1, states)).clamp_min(never)
        alpha = after.where((step < steps)[:, None], alpha)
    last = 2 * lengths[:, None]
    losses = -torch.cat([alpha.gather(1, last), shifted(alpha, 1, never).gather(1, last)], 1).logsumexp(1)
    losses = losses.masked_fill(losses > -never / 2, 0.0 if zero_infinity else math.inf)
    losses = losses / lengths.clamp_min(1) if reduction == "mean" else losses
    return _reduce(losses[0] if unbatched else losses, reduction)


def with_numbered_reduction(loss: Any) -> Any:
    """As `torch.ctc_loss` takes it."""

    def run(
        log_probs: Tensor,
        targets: Tensor,
        input_lengths: Tensor | Sequence[int],
        target_lengths: Tensor | Sequence[int],
        blank: int = 0,
        reduction: int = 1,
        zero_infinity: bool = False,
    ) -> Any:
        return loss(
            log_probs, targets, input_lengths, target_lengths, blank, _REDUCTIONS[reduction], zero_infinity
        )

    return run
