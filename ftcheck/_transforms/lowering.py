"""Under torch.compile, turn a region into recompute tags for torch's own min-cut partitioner."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from ftcheck._torch.compilers.dynamo import transforms_are_active
from ftcheck._util.opcall import OpCall
from ftcheck.policies import Always, Both, Either, Matmuls, MinCut, Not, Ops, Policy


class NotCompiled(Exception):
    """Dynamo gave up on the region, and was about to leave it to torch's eager checkpoint."""


def _needs_only_ops(policy: Policy) -> bool:
    if isinstance(policy, Either | Both):
        return _needs_only_ops(policy.left) and _needs_only_ops(policy.right)
    if isinstance(policy, Not):
        return _needs_only_ops(policy.inner)
    if isinstance(policy, MinCut):
        return not policy.save_names.names and not policy.recompute_names.names
    return isinstance(policy, Always | Matmuls | Ops)


def can_lower(policy: Policy, verify: bool) -> bool:
    return (
        torch.compiler.is_dynamo_compiling()
        and not verify
        and not transforms_are_active()
        and _needs_only_ops(policy)
    )


def _tag(policy: Policy, context: Any, op: Any, /, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    call = OpCall(op, (), 0, frozenset(), lambda: ([], {}), None)
    if not isinstance(policy, MinCut):
        return CheckpointPolicy.MUST_SAVE if policy(call) else CheckpointPolicy.PREFER_RECOMPUTE
    tags = {
        True: CheckpointPolicy.MUST_SAVE,
        False: CheckpointPolicy.MUST_RECOMPUTE,
        None: CheckpointPolicy.PREFER_SAVE,
    }
    return tags[policy.tag(call)]


def _contexts(policy: Policy) -> Any:
    return create_selective_checkpoint_contexts(functools.partial(_tag, policy))


def lowered(fn: Callable[..., Any], policy: Policy, args: Any, kwargs: Any) -> Any:
    def body() -> Any:
        if not torch.compiler.is_dynamo_compiling():
            raise NotCompiled
        return fn(*args, **kwargs)

    if isinstance(policy, Always):
        return body() if policy.keep else checkpoint(body, use_reentrant=False)
    return checkpoint(body, use_reentrant=False, context_fn=functools.partial(_contexts, policy))
