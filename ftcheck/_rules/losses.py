"""Losses in elementary ops, with the signatures of those in torch.nn.functional."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ftcheck._rules.norms import pairwise_distance


def _reduce(
    losses: Tensor, reduction: str, size_average: bool | None = None, reduce: bool | None = None
) -> Any:
    if size_average is not None or reduce is not None or reduction not in ("none", "mean", "sum"):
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
    listed = (target < 0).cumsum(-1) == 0  # the labels end at the first negative entry
    classes = torch.arange(input.shape[-1], device=input.device)
    is_label = ((target[..., :, None] == classes) & listed[..., :, None]).any(-2)
    margins = (1 - input.gather(-1, target * listed)[..., :, None] + input[..., None, :]).relu()
    losses = (margins * (listed[..., :, None] & ~is_label[..., None, :])).sum(-2).mean(-1)
    return _reduce(losses, reduction, size_average, reduce)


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
        torch.as_tensor(each, device=device).reshape(-1).long() for each in (input_lengths, target_lengths)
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
