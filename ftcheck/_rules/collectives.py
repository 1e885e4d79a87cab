"""torch's own collectives know nothing of a transform: they lose derivatives, and mix up or skip examples."""

import inspect
import itertools
import traceback
from collections.abc import Sequence
from typing import Any

import optree
import torch
import torch.distributed as dist
from torch import Tensor

from ftcheck._torch import functorch
from ftcheck._torch.autograd import in_dual_level
from ftcheck._torch.distributed import collective_ops, is_fsdp_scope, open_scope
from ftcheck._util.sites import user_site
from ftcheck.errors import RematError

_NAMES = """all_gather all_gather_coalesced all_gather_into_tensor all_gather_single all_reduce
all_reduce_coalesced all_to_all all_to_all_single broadcast gather irecv isend recv reduce reduce_scatter
reduce_scatter_single reduce_scatter_tensor scatter send"""
_FUNCTIONS = [getattr(dist, name) for name in _NAMES.split() if hasattr(dist, name)]
_BY_CODE = {inspect.unwrap(function).__code__: function for function in _FUNCTIONS}
# An older torch shows a function mode only some collectives. The others are known by what they ask a tensor.
_QUESTIONS: set[Any] = {Tensor.is_complex, Tensor.dtype.__get__} if torch.__version__ < "2.13" else set()  # type: ignore[attr-defined]
_DEEPEST_QUESTION = 6  # in frames below the collective
COLLECTIVES = {*_FUNCTIONS, *_QUESTIONS, *collective_ops(), open_scope}


def _is_transformed(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and (
        any(map(functorch.is_batched, functorch.layers(leaf)))
        or (torch.is_grad_enabled() and functorch.is_tracked(leaf) and functorch.current_level() > 0)
        or (in_dual_level() and functorch.has_tangent(leaf))
    )


def check(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """A collective on constants, as for a log, is fine."""
    arguments: Any = args, kwargs
    if func in _QUESTIONS:
        frames = itertools.islice(traceback.walk_stack(inspect.currentframe()), _DEEPEST_QUESTION)
        if asker := next((_BY_CODE[frame.f_code] for frame, _ in frames if frame.f_code in _BY_CODE), None):
            check(asker, args, kwargs)
    elif func is open_scope:
        if is_fsdp_scope(args[0]) and functorch.derivative_count():
            raise RematError(
                f"at {user_site()}, FSDP runs inside a transform, where it would put its own weights in place "
                "of those that are differentiated. Use .backward() with FSDP, or use ftcheck.shard_map and "
                "all_gather."
            )
    elif any(map(_is_transformed, optree.tree_leaves(arguments))):
        raise RematError(
            f"{func.__name__} at {user_site()} is given a tensor that a transform differentiates or maps, and "
            "torch's collectives would lose its derivative or its batch. Use ftcheck.psum, all_gather or "
            "psum_scatter inside ftcheck.shard_map. For a log, pass it a detach().clone() outside any vmap."
        )
