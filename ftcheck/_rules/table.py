"""Which fused layers cannot be trusted at every order, how far each can, and what replaces it.

The replacements are written here wherever torch's decomposition will not do. Those of the recurrent layers
lose their dropout, `huber_loss` has no curvature at zero, `soft_margin_loss` overflows, `pdist` has NaN
derivatives, `multilabel_margin_loss` counts ignored labels, and `hardsigmoid` and `multi_margin_loss` leave
their kernels at a kink. Those of the norms and of `grid_sample` cover only some of their cases.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ftcheck._rules import activations, lookups, losses, norms, recurrent
from ftcheck._torch import functorch, overrides

Arguments = dict[str, Any]


class Trust(enum.Enum):
    """How far a fused layer's derivatives are right."""

    FIRST_ORDER = enum.auto()  # one reverse derivative
    SECOND_ORDER = enum.auto()  # one derivative, or a second over `grad` with no vmap
    REVERSE = enum.auto()  # any number of reverse derivatives, or a forward one alone


class Layer(NamedTuple):
    """One row of the table: a layer's elementary form, and when to use it."""

    elementary: Callable[..., Any]
    trust: Trust
    always_fails: Callable[[Arguments], bool] = lambda _: False  # even at first order
    # Arguments for a second call with the same result and no effect, or None if there are none.
    repeatable: Callable[[Arguments], Arguments | None] = lambda arguments: arguments


def _without_statistics(arguments: Arguments) -> Arguments:
    return {**arguments, "running_mean": None, "running_var": None} if arguments["training"] else arguments


def _unless(*names: str) -> Callable[[Arguments], Arguments | None]:
    return lambda arguments: None if any(arguments[name] for name in names) else arguments


def _tracks(name: str) -> Callable[[Arguments], bool]:
    return lambda arguments: arguments[name] is not None and functorch.is_tracked(arguments[name])


def _under_vmap(_: Arguments) -> bool:
    return functorch.batch_size() is not None


def _has_no_ctc_kernel(arguments: Arguments) -> bool:
    return _under_vmap(arguments) or not isinstance(arguments["input_lengths"], Tensor)


LAYERS: dict[Callable[..., Any], Layer] = {
    # Their backward kernels treat the saved mean and variance as constants, and give wrong numbers.
    torch.layer_norm: Layer(norms.layer_norm, Trust.SECOND_ORDER),
    F.layer_norm: Layer(norms.functional_layer_norm, Trust.SECOND_ORDER),
    torch.batch_norm: Layer(norms.batch_norm, Trust.SECOND_ORDER, repeatable=_without_statistics),
    torch.instance_norm: Layer(norms.instance_norm, Trust.SECOND_ORDER, repeatable=_without_statistics),
    overrides.weight_norm: Layer(norms.weight_norm, Trust.FIRST_ORDER),
    # The rest raise.
    F.scaled_dot_product_attention: Layer(
        activations.attention, Trust.FIRST_ORDER, _tracks("attn_mask"), _unless("dropout_p")
    ),
    F.hardsigmoid: Layer(activations.hardsigmoid, Trust.FIRST_ORDER, repeatable=_unless("inplace")),
    F.embedding_bag: Layer(lookups.embedding_bag, Trust.FIRST_ORDER, repeatable=_unless("sparse", "max_norm")),
    F.grid_sample: Layer(lookups.grid_sample, Trust.FIRST_ORDER),
    torch.cdist: Layer(norms.cdist, Trust.FIRST_ORDER),
    F.pdist: Layer(norms.pdist, Trust.FIRST_ORDER),
    F.soft_margin_loss: Layer(losses.soft_margin_loss, Trust.FIRST_ORDER, _tracks("target")),
    F.multi_margin_loss: Layer(losses.multi_margin_loss, Trust.FIRST_ORDER),
    F.multilabel_margin_loss: Layer(losses.multilabel_margin_loss, Trust.FIRST_ORDER),
    F.ctc_loss: Layer(losses.ctc_loss, Trust.FIRST_ORDER, _has_no_ctc_kernel),
    **{
        fused: Layer(elementary, Trust.FIRST_ORDER, _under_vmap, repeatable=lambda _: None)
        for fused, elementary in recurrent.FORMS.items()
    },
    F.huber_loss: Layer(losses.huber_loss, Trust.REVERSE),
    F.glu: Layer(activations.glu, Trust.REVERSE),
    torch.linalg.vector_norm: Layer(norms.vector_norm, Trust.REVERSE),
    F.cosine_similarity: Layer(norms.cosine_similarity, Trust.REVERSE),
    F.pairwise_distance: Layer(norms.pairwise_distance, Trust.REVERSE),
    F.triplet_margin_loss: Layer(losses.triplet_margin_loss, Trust.REVERSE),
}
for _name in ("layer_norm", "batch_norm", "instance_norm"):
    _packet = getattr(torch.ops.aten, _name)
    LAYERS[_packet] = LAYERS[_packet.default] = LAYERS[getattr(torch, _name)]

# Python functions of torch's that call one of the above.
CALLERS = {
    F.batch_norm,
    F.instance_norm,
    F.multi_head_attention_forward,
    F.normalize,
    F.triplet_margin_with_distance_loss,
    torch.norm,
    Tensor.norm,
}
