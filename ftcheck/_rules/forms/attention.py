"""Attention in elementary ops. Long sequences go by chunks of queries, so memory is linear at every order."""

import math
from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ftcheck._program.function import FunctionProgram
from ftcheck._rules.forms.flash import mappable_flash
from ftcheck._rules.forms.precision import as_autocast_would, wide, without_autocast
from ftcheck._rules.mapped import mapped_zero
from ftcheck._rules.programs import as_a_program
from ftcheck._rules.softmax import softmax
from ftcheck._torch import functorch
from ftcheck._torch.autograd import in_dual_level
from ftcheck._torch.backends import picks_flash

# The scores in one chunk. A CPU is quickest if they stay in its cache, and a GPU needs enough to be kept busy.
CHUNK_ON_A_CPU, CHUNK_ELSEWHERE = 2**20, 2**25
_FEWEST_QUERIES = 32  # in a chunk, since each reads all keys and values
_SHORT = 256  # queries. The scores are then about as large as the other activations, whatever the batch
_LARGEST_SCORE = 64  # a mask whose rounding error is beyond this leaves nothing of a score
_FEWEST_CHUNKS = 3  # with fewer, a second run of each costs more time than it saves memory


def _batch_of_scores(query: Tensor, key: Tensor) -> list[int]:
    """As broadcasting gives it, except that grouped keys have fewer heads."""
    pairs = zip_longest(reversed(query.shape[:-2]), reversed(key.shape[:-2]), fillvalue=1)
    return [keys if queries == 1 else queries for queries, keys in pairs][::-1]


def queries_per_chunk(query: Tensor, key: Tensor, dropout_p: float) -> int | None:
    """None to take them all at once. A dropout's numbers must not depend on a vmap around the call."""
    if query.is_nested or query.shape[-2] <= _SHORT or (in_dual_level() and not functorch.jvp_levels()):
        return None
    examples = 1 if dropout_p else functorch.batch_size() or 1
    per_query = examples * math.prod(_batch_of_scores(query, key)) * key.shape[-2]
    count = max((CHUNK_ON_A_CPU if query.is_cpu else CHUNK_ELSEWHERE) // max(per_query, 1), _FEWEST_QUERIES)
    return count if query.shape[-2] >= _FEWEST_CHUNKS * count else None


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """torch's own math backend will not do: its forward derivative is NaN for a row that is all masked.

    Chunks draw other dropout masks than the fused kernel. On the CPU, long attention with dropout goes by
    chunks under every transform, so that all derivatives agree. A full mask that needs a gradient is still
    quadratic.
    """
    return attention_with(
        queries_per_chunk, query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    )


def attention_with(
    chunk_size: Callable[[Tensor, Tensor, float], int | None],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if query.is_nested:
        return NotImplemented
    query, key, value = map(as_autocast_would, (query, key, value))
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError(
            f"attention needs one dtype, but query has {query.dtype}, key {key.dtype} and value {value.dtype}"
        )
    scale = max(query.shape[-1], 1) ** -0.5 if scale is None else scale
    options: Any = {"dropout_p": dropout_p, "scale": scale, "enable_gqa": enable_gqa}
    if (count := chunk_size(query, key, dropout_p)) is None:
        return _attend(query, key, value, attn_mask, 0 if is_causal else None, None, **options)
    if attn_mask is not None and attn_mask.dim() > 1:
        torch.broadcast_shapes(attn_mask.shape[-2:], (query.shape[-2], key.shape[-2]))  # in the user's sizes
    queries, chunks = query.split(count, -2), []
    has_rows = attn_mask is not None and attn_mask.dim() > 1 and attn_mask.shape[-2] > 1
    # The chunks' gradients for these add up, which half precision would soon stop doing.
    key, value = wide(key), wide(value)
    attn_mask = attn_mask if attn_mask is None or has_rows else wide(attn_mask)
    masks = attn_mask.split(count, -2) if has_rows else [attn_mask] * len(queries)  # type: ignore[union-attr]
    draw = lambda *shape: torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=query.device)
    if dropout_p:
        batch = _batch_of_scores(query, key)
        of_queries, of_keys = draw(*batch, query.shape[-2], 1), draw(*batch, 1, key.shape[-2])
    for i, (part, mask) in enumerate(zip(queries, masks, strict=True)):
        seeds = (of_queries[..., i * count : (i + 1) * count, :], of_keys) if dropout_p else None
        start = i * count if is_causal else None
        chunks.append(as_a_program(FunctionProgram, _attend, part, key, value, mask, start, seeds, **options))
    return torch.cat(chunks, -2)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    start: int | None,
    seeds: tuple[Tensor, Tensor] | None,
    *,
    dropout_p: float,
    scale: float,
    enable_gqa: bool,
) -> Tensor:
    """`start` is the position of the first query, if attention is causal."""
    seen = key.shape[-2] if start is None else min(key.shape[-2], start + query.shape[-2])
    if seen < key.shape[-2]:  # the rest is hidden from all of these queries
        key, value, mask = key[..., :seen, :], value[..., :seen, :], None if mask is None else mask[..., :seen]
    if enable_gqa:
        key, value = (
            tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], -3) for tensor in (key, value)
        )
    with without_autocast(query):  # the kernels' scores are float32, and would overflow half precision
        scores = (wide(query) * scale) @ wide(key).mT
    bias = mask
    if mask is not None and mask.dtype is torch.bool:
        bias = torch.zeros((), dtype=scores.dtype, device=scores.device).where(mask, -math.inf)
    if start is not None:
        future = torch.full(scores.shape[-2:], -math.inf, dtype=scores.dtype, device=scores.device)
        bias = future.triu(1 + start) if bias is None else bias + future.triu(1 + start)
    empty = None if mask is None or bias is None else (bias == -math.inf).all(-1, keepdim=True)
    if bias is not None:
        scores = scores + (bias if empty is None else bias.masked_fill(empty, 0)).to(scores.dtype)
    weights, value = softmax(scores, -1), value.to(query.dtype)
    if seeds is None:
        result = F.dropout(weights, dropout_p).to(value.dtype) @ value
    else:
        kept = weights.where(_survives(seeds[0], seeds[1][..., :seen], dropout_p), 0)
        result = kept.to(value.dtype) @ value * (1 / (1 - dropout_p) if dropout_p < 1 else 0)
    return result if empty is None else result.masked_fill(empty, 0)


def _survives(of_queries: Tensor, of_keys: Tensor, dropout_p: float) -> Tensor:
    """A hash of two random numbers, so that each derivative finds the same mask and none has to hold it."""
    bits = of_queries ^ of_keys
    for shift, odd in ((16, 0x45D9F3B5), (15, 0x2C1B3C6D)):
        bits = (bits ^ ((bits >> shift) & ((1 << 32 - shift) - 1))) * odd
    return bits >= min(round((dropout_p - 0.5) * 2**32), 2**31 - 1)


def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """torch's kernels, with what their first derivative needs of a mask."""
    if attn_mask is not None and not query.is_cpu and functorch.batch_size() is not None:
        # The batching rules need the query and a mask both to have every batch dimension.
        zero = mapped_zero((query, key, value, attn_mask))
        query, attn_mask = query + zero.to(query.dtype), attn_mask + zero.to(attn_mask.dtype)
        if query.dim() == 4 and attn_mask.dim() <= 4:
            attn_mask = attn_mask.expand(len(query), *(1, 1, 1, *attn_mask.shape)[-3:])
    attend: Any = partial(_kernel, dropout_p=dropout_p, is_causal=is_causal, **options)
    is_tracked = torch.is_grad_enabled() and any(map(functorch.is_tracked, (query, key, value)))
    if not (is_tracked and attn_mask is not None and attn_mask.is_floating_point() and attn_mask.numel()):
        return attend(query, key, value, attn_mask)
    if query.is_cpu and not picks_flash(query, key, value, attn_mask, dropout_p, is_causal, **options):
        return attend(query, key, value, attn_mask)
    mask, is_padding, count = _levelled(attn_mask, query.shape[-2], key.shape[-2], is_causal)
    if not query.is_cpu:  # its kernels round in ways of their own, so they get the zero scores that it means
        return attend(query.masked_fill(is_padding, 0), key, value, mask)
    drowned = torch.full_like(mask, -math.inf).masked_fill(mask == 0, torch.finfo(mask.dtype).min / 2)
    result = attend(query, key, value, drowned.where(is_padding, mask))
    share = count.reciprocal().where(is_padding, 1).to(result.dtype)
    return result.detach() + (result - result.detach()) * share


def _kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> Any:
    if query.is_cpu and functorch.batch_size() and not (query.is_nested or in_dual_level()):
        tensors: Any = [x if x is None else as_autocast_would(x) for x in (query, key, value, mask)]
        is_alike = all(x is None or x.dtype in (tensors[0].dtype, torch.bool) for x in tensors)
        if is_alike and picks_flash(*tensors, **options):
            return mappable_flash(*tensors, options["is_causal"], options.get("scale"))  # type: ignore[call-arg]
    return F.scaled_dot_product_attention(query, key, value, mask, **options)


def _levelled(mask: Tensor, queries: int, keys: int, is_causal: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The mask less the top of each row, the rows whose scores it rounds away, and how many keys those see.

    A kernel saves each row's log-sum-exp for its backward pass, and a mask such as `finfo.min` rounds that too.
    The backward pass then gives each of the keys the whole weight, as it does for a left-padded row.
    """
    mask = torch.atleast_2d(mask)[tuple(slice(None if step else 1) for step in torch.atleast_2d(mask).stride())]
    if is_causal:
        seen = torch.ones(queries, keys, dtype=torch.bool, device=mask.device).tril()
        mask = mask.where(seen, -math.inf)
    top = mask.amax(-1, keepdim=True).nan_to_num(0, 0, 0)
    is_padding = wide(top) * torch.finfo(wide(top).dtype).eps < -_LARGEST_SCORE
    count = (mask == top).sum(-1, keepdim=True).to(wide(top).dtype) * (keys // mask.shape[-1])
    return mask - top, is_padding, count
