"""Differentiable optimizers, with optax's `init` and `update`, and the names and numbers of torch.optim."""

from ftcheck.optim._compose import apply_updates, chain, clip_by_global_norm
from ftcheck.optim._leaves import Optimizer
from ftcheck.optim._rules import adam, adamw, rmsprop, sgd
from ftcheck.optim._schedules import warmup_cosine_decay_schedule

__all__ = [
    "Optimizer",
    "adam",
    "adamw",
    "apply_updates",
    "chain",
    "clip_by_global_norm",
    "rmsprop",
    "sgd",
    "warmup_cosine_decay_schedule",
]
