"""Operator objects and their schemas."""

import functools
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ftcheck._torch import private

if TYPE_CHECKING:
    from torch._ops import OpOverload, OpOverloadPacket

    Op = OpOverload
    Packet = OpOverloadPacket
else:
    Op = private("torch._ops:OpOverload")
    Packet = private("torch._ops:OpOverloadPacket")

_CustomOpDef = private("torch._library.custom_ops:CustomOpDef")
_is_registered = private("torch._C:_dispatch_has_kernel")
_has_kernel = private("torch._C:_dispatch_has_kernel_for_dispatch_key")

aten = torch.ops.aten
DECOMPOSITIONS: dict[Op, Callable[..., Any]] = private("torch._decomp:decomposition_table")
softmax_backward: Callable[..., torch.Tensor] = private("torch:_softmax_backward_data")

CAST = private("torch:ops.aten._to_copy")
FLASH_ON_A_CPU = private("torch:ops.aten._scaled_dot_product_flash_attention_for_cpu.default")
FLASH_ON_A_CPU_BACKWARD = private("torch:ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default")
PRIVATE_CONVOLUTION = private("torch:ops.aten._convolution")  # which the forward formula of a convolution calls
RESHAPES = aten.view.default, private("torch:ops.aten._unsafe_view.default")

# These update running statistics, and their schemas do not say so.
_HIDDEN_WRITES = {
    "native_batch_norm",
    "cudnn_batch_norm",
    "miopen_batch_norm",
    "batch_norm_update_stats",
    "batch_norm_gather_stats",
    "batch_norm_gather_stats_with_counts",
}
# These read no element. Forward mode asks them of every tangent.
_QUERIES = {"is_same_size", "_has_same_storage_numel", "is_set_to", "_efficientzerotensor"}
# These return views, and their schemas do not say so.
_HIDDEN_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
# These depend on, or change, something other than their arguments' elements, be it uninitialized memory.
_IMPURE = {
    "as_strided_copy",
    "as_strided_scatter",
    "from_file",
    "linalg_lstsq",
    "_ctc_loss",
    "resize",
    "resize_",
    "resize_as",
    "resize_as_",
    "set",
    "_copy_from",
    "_copy_from_and_resize",
    "_resize_output",
    "_resize_output_",
    "_pin_memory",
    "record_stream",
    "_lazy_clone",
    "_cudnn_rnn",
    "_cudnn_rnn_backward",
    "_cudnn_rnn_flatten_weight",
    "_cudnn_init_dropout_state",
    "miopen_rnn",
    "miopen_rnn_backward",
}
# These have one kernel for each device, so no backend flag changes what they compute.
_FLAGLESS = {
    *("_softmax", "_log_softmax", "native_layer_norm", "sum", "mean", "amax", "cat"),
    *("_softmax_backward_data", "_log_softmax_backward_data", "native_layer_norm_backward"),
}
_PLAIN_MATMULS = {"mm", "addmm", "bmm", "baddbmm"}
_MATMULS = {
    *_PLAIN_MATMULS,
    *("addbmm", "mv", "addmv", "dot", "vdot"),
    *("addmm_", "baddbmm_", "addbmm_", "addmv_"),
    *("_addmm_activation", "_int_mm", "_scaled_mm", "_grouped_mm", "_scaled_grouped_mm", "_trilinear"),
    *("_scaled_mm_v2", "_scaled_grouped_mm_v2", "linear", "linear_backward"),  # MPS does not split the last two
    *("convolution", "_convolution", "convolution_backward", "conv_tbc", "mkldnn_rnn_layer"),
}
_ATTENTION = ("_scaled_dot_product_", "_flash_attention_", "_efficient_attention_", "_cudnn_attention_")

# The commonest ops, and functions that take the same arguments and parse them in half the time.
BINDINGS: dict[Op, Callable[..., Any]] = {
    aten.view.default: torch.Tensor.view,
    aten.expand.default: torch.Tensor.expand,
    aten.t.default: torch.t,
    aten.transpose.int: torch.transpose,
    aten.permute.default: torch.permute,
    aten.unsqueeze.default: torch.unsqueeze,
    aten.select.int: torch.select,
    aten.detach.default: torch.detach,
    aten.add.Tensor: torch.add,
    aten.sub.Tensor: torch.sub,
    aten.mul.Tensor: torch.mul,
    aten.div.Tensor: torch.div,
    aten.mm.default: torch.mm,
    aten.bmm.default: torch.bmm,
    aten.addmm.default: torch.addmm,
    aten.gelu.default: torch.nn.functional.gelu,
    aten.native_layer_norm.default: torch.native_layer_norm,
    aten._softmax.default: private("torch:_softmax"),
}


class Parameter(NamedTuple):
    """One parameter in an op's schema."""

    position: int
    name: str

    def among(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Its argument in a call, or None if that is left out."""
        return args[self.position] if self.position < len(args) else kwargs.get(self.name)


# By parts of their names. The first entry that matches counts.
_COPIES = (
    (("matrix_exp", "isin."), 14),
    (("mvlgamma", "unique"), 5),
    (("pinv", "embedding_bag", "kthvalue"), 4),
    (("lstsq", "linalg_eig", "euclidean_dist"), 3),
    (("svd", "linalg_inv", "linalg_lu", "_fft_", "with_logits", "mse_loss", "l1_loss", "soft_margin"), 2),
    (("isinf", "ldexp", "cumsum", "sort", "masked_scatter_backward", "batch_norm_backward"), 1),
)


def is_trilinear(op: Op) -> bool:
    return _name(op) == "_trilinear"


def _name(op: Op) -> str:
    """The name of an aten op without its overload, or "" for any other op."""
    return str(op.overloadpacket.__name__) if op.namespace == "aten" else ""


def _parameters(op: Op, wanted: Callable[[Any], object]) -> tuple[Parameter, ...]:
    return tuple(
        Parameter(i, argument.name) for i, argument in enumerate(op._schema.arguments) if wanted(argument)
    )


def overloads(op: object) -> list[Op]:
    """The overloads that a packet, an overload or a `torch.library.custom_op` stands for."""
    if isinstance(op, _CustomOpDef):
        return [op._opoverload]
    if isinstance(op, Packet):
        return [getattr(op, name) for name in op.overloads()]
    return [op] if isinstance(op, Op) else []


def direct_call(op: Op) -> Callable[..., Any]:
    """The quickest way to call `op`."""
    return BINDINGS.get(op, op._op) if op.namespace == "aten" else op


def written_parameters(op: Op) -> tuple[Parameter, ...]:
    if op.namespace == "c10d" and op.overloadpacket.__name__.endswith("_"):
        return _parameters(op, lambda _: True)[:1]  # a collective's schema does not say so
    hides = _name(op) in _HIDDEN_WRITES
    return _parameters(
        op,
        lambda parameter: (
            (parameter.alias_info and parameter.alias_info.is_write) or (hides and "running_" in parameter.name)
        ),
    )


def parameter_named(op: Op, name: str) -> Parameter | None:
    return next(iter(_parameters(op, lambda parameter: parameter.name == name)), None)


def named_arguments(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {argument.name: value for argument, value in zip(op._schema.arguments, args, strict=False)} | kwargs


def returns_new_tensor(op: Op) -> bool:
    return any("Tensor" in str(result.type) and not result.alias_info for result in op._schema.returns)


def generator_parameter(op: Op) -> Parameter | None:
    return next(iter(_parameters(op, lambda parameter: "Generator" in str(parameter.type))), None)


def overload_with_generator(op: Op) -> Op | None:
    """`op` itself, or the overload that differs from it only in taking a generator."""
    signature = lambda op: [(a.name, str(a.type)) for a in op._schema.arguments if a.name != "generator"]
    candidates = (op, *overloads(op.overloadpacket))
    return next((c for c in candidates if generator_parameter(c) and signature(c) == signature(op)), None)


def hides_a_view(op: Op) -> bool:
    return _name(op) in _HIDDEN_VIEWS


def has_effect(op: Op) -> bool:
    """Whether `op` writes, or returns nothing and so exists to check or to print."""
    return bool(written_parameters(op)) or not op._schema.returns


def is_query(op: Op) -> bool:
    return op.namespace == "prim" or (_name(op) in _QUERIES and not is_out_variant(op))


def is_view(op: Op) -> bool:
    """Whether `op` only describes existing memory anew."""
    changes_shape = torch.Tag.inplace_view in op.tags and _name(op) not in _IMPURE
    return op.namespace == "aten" and (op.is_view or changes_shape or hides_a_view(op))


def is_pure_aten(op: Op) -> bool:
    return op.namespace == "aten" and _name(op) not in _IMPURE


@cache
def is_matmul(op: Op) -> bool:
    return _name(op) in _MATMULS or _name(op).startswith(_ATTENTION)


def is_plain_matmul(op: Op) -> bool:
    return _name(op) in _PLAIN_MATMULS


def reads_no_flag(op: Op) -> bool:
    return torch.Tag.pointwise in op.tags or _name(op) in _FLAGLESS


def is_cheap(op: Op) -> bool:
    """Whether `op` does little more than pass over its arguments once."""
    fills = _name(op).removeprefix("new_").removesuffix("_like") in (
        "zeros",
        "ones",
        "full",
        "arange",
        "empty_strided",
    )
    return fills or reads_no_flag(op) or _name(op) in ("_to_copy", "scalar_tensor", "lift_fresh_copy")


def is_uninitialized(op: Op) -> bool:
    return _name(op).removeprefix("new_").startswith("empty")


def makes_a_workspace(op: object) -> bool:
    return isinstance(op, Op) and _name(op) in ("mkldnn_rnn_layer", "mkldnn_rnn_layer_backward")


def is_workspace(op: Op, result: torch.Tensor) -> bool:
    """Whether `result` is a library's own record for its backward kernel, with gaps that it never fills."""
    if _name(op).startswith(_ATTENTION):
        return not result.is_floating_point()  # the seeds of a dropout that may not be there
    return _name(op) in ("mkldnn_rnn_layer", "cudnn_batch_norm") and result.dtype is torch.uint8


def reads_only_shape(op: Op) -> bool:
    """Whether `op` is a factory such as `zeros_like`, which ignores its first argument's elements."""
    like = _name(op).endswith("_like") or _name(op).startswith("new_")
    return like and bool(_parameters(op, lambda parameter: parameter.name == "device"))


def reaches_modes(op: Op) -> bool:
    """False if autograd splits `op` into other ops before a dispatch mode can see it."""
    name = op.name()
    if not _is_registered(name):
        return False
    return not _has_kernel(name, "CompositeImplicitAutograd") or any(
        _has_kernel(name, key) for key in ("CPU", "CUDA", "CompositeExplicitAutograd")
    )


def is_out_variant(op: Op) -> bool:
    return bool(_parameters(op, lambda parameter: parameter.is_out))


def has_autocast_rule(name: str, tensor: torch.Tensor) -> bool:
    return bool(_has_kernel(f"aten::{name}", f"Autocast{tensor.device.type.upper()}"))


def is_custom(func: object) -> bool:
    """Whether this is an op, or a packet of them, that is not torch's own."""
    return isinstance(func, Op | Packet) and overloads(func)[0].namespace not in ("aten", "prims", "ftcheck")


def out_of_place(op: Op) -> Op:
    """The view that an op such as `squeeze_` makes of its own argument."""
    in_place = torch.Tag.inplace_view in op.tags
    return getattr(getattr(aten, _name(op).removesuffix("_")), op._overloadname) if in_place else op


def reads_any_layout(op: Op) -> bool:
    """Whether its kernel takes strided arguments as they are, with no contiguous copy."""
    copies = ("_to_copy", "copy_", "cat", "stack", "sum", "mean", "amax", "slice_backward", "select_backward")
    return reads_only_shape(op) or _name(op) in copies


@functools.cache
def copies_made(op: Op) -> int:
    """For a kernel that is known to need them: how many tensors as large as its largest it makes for itself."""
    name = f"{_name(op)}."
    return next((count for words, count in _COPIES if any(word in name for word in words)), 0)


def needs_no_workspace(op: Op) -> bool:
    """Whether its kernel is known to write its results and nothing else, given contiguous arguments."""
    families = (
        "softmax",
        "_norm",
        "pool",
        "embedding",
        "index",
        "gather",
        "scatter",
        "nll_loss",
        "dropout",
        "pad",
    )
    return "linalg" not in _name(op) and (
        any(family in _name(op) for family in families) or bool(written_parameters(op))
    )


def is_attention(op: Op) -> bool:
    return _name(op).startswith(_ATTENTION)


def may_hide_dropout(op: object) -> bool:
    """Whether it is a sign of attention or of a recurrent layer, fused or not."""
    return isinstance(op, Op) and (
        is_attention(op) or _name(op) in ("_safe_softmax", "_cudnn_rnn", "miopen_rnn")
    )


def is_attention_backward(op: Op) -> bool:
    return is_attention(op) and _name(op).endswith("_backward")


def no_results(op: Op) -> tuple[None, ...]:
    return (None,) * len(op._schema.returns)
