"""Which fused layers cannot be trusted at every order, how far each can, and what replaces it.

The replacements are written here wherever torch's decomposition will not do. Those of the recurrent layers
lose their dropout, `huber_loss` has no curvature at zero, `soft_margin_loss` overflows, `pdist` has NaN
derivatives, `multilabel_margin_loss` counts ignored labels, and `hardsigmoid` and `multi_margin_loss` leave
their kernels at a kink. Those of the norms and of `grid_sample` cover only some of their cases.
The rows come from the sweep in tests/rules/test_every_op.py.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ftcheck._rules import mapped
from ftcheck._rules.forms import (
    activations,
    attention,
    experts,
    linalg,
    lookups,
    losses,
    norms,
    pointwise,
    recurrent,
    scans,
    scatters,
)
from ftcheck._rules.forms.precision import anchored, widened
from ftcheck._torch import functorch, overrides
from ftcheck._torch.dispatch import is_tracing
from ftcheck._torch.overrides import spellings
from ftcheck._util.state import is_under_autocast

Arguments = dict[str, Any]
Function = Callable[..., Any]


class Trust(enum.Enum):
    """How far a fused layer's derivatives are right."""

    NONE = enum.auto()
    FIRST_ORDER = enum.auto()  # one reverse derivative
    SECOND_ORDER = enum.auto()  # one derivative, or a second over `grad` with no vmap
    REVERSE = enum.auto()  # any number of reverse derivatives, or a forward one alone
    REVERSE_ONLY = enum.auto()  # any number of reverse derivatives, and no forward one


class Layer(NamedTuple):
    """One row of the table: a layer's elementary form, and when to use it."""

    elementary: Function | None  # None to take its forward derivatives by reverse mode
    trust: Trust
    always_fails: Callable[[Arguments], bool] = lambda _: False  # even at first order
    # Arguments for a second call with the same result and no effect, or None if there are none.
    repeatable: Callable[[Arguments], Arguments | None] = lambda arguments: arguments
    # Whether the kernel's own autograd node would fail, so that the backward pass must run the kernel again.
    needs_a_rerun: Callable[[Arguments], bool] = lambda _: False
    first_order: Function | None = None  # stands in for the kernel, up to one reverse derivative
    calls_lu_solve: bool = False  # in its derivatives, which nested vmaps then get wrong
    # Whether its backward kernel fails under any vmap, even one that starts later, as that of jacrev does.
    fails_if_mapped: Callable[[Arguments], bool] = lambda _: False


def _without_statistics(arguments: Arguments) -> Arguments:
    return {**arguments, "running_mean": None, "running_var": None} if arguments["training"] else arguments


def _uses_moving_statistics(arguments: Arguments) -> bool:
    statistics = arguments["running_mean"], arguments["running_var"]
    return not arguments["training"] and any(map(norms.has_a_derivative, statistics))


def _unless(*names: str) -> Callable[[Arguments], Arguments | None]:
    return lambda arguments: None if any(arguments[name] for name in names) else arguments


def _tracks(name: str) -> Callable[[Arguments], bool]:
    return lambda arguments: arguments[name] is not None and functorch.is_tracked(arguments[name])


def _under_vmap(_: Arguments) -> bool:
    return functorch.batch_size() is not None


def _mixes_dtypes(arguments: Arguments) -> bool:
    return len({argument.dtype for argument in arguments.values() if isinstance(argument, Tensor)}) > 1


def _norm(form: Function, **more: Any) -> Layer:
    return Layer(form, Trust.SECOND_ORDER, fails_if_mapped=_mixes_dtypes, **more)


def _is_mapped_on_a_device(arguments: Arguments) -> bool:
    """Such a query hides that it needs a gradient, and the kernel then skips what its backward needs."""
    level = functorch.innermost_level()
    return not arguments["query"].is_cpu and level is not None and level.kind == "Vmap"


def _attention_fails(arguments: Arguments) -> bool:
    """With dropout, the CPU builds the whole matrix, and under torch.func its backward fails with autocast."""
    query, dropout_p = arguments["query"], arguments["dropout_p"]
    if functorch.batch_size() == 0:
        return True
    is_written_out = dropout_p and query.is_cpu and functorch.current_level()
    if is_written_out and (
        is_under_autocast(query) or attention.queries_per_chunk(query, arguments["key"], dropout_p)
    ):
        return True
    return _tracks("attn_mask")(arguments) or (dropout_p > 0 and _is_mapped_on_a_device(arguments))


def _rnn_fails(arguments: Arguments) -> bool:
    """cuDNN reads its weights through their storages, which a transform's wrappers do not have.

    Every kernel reads the sizes of a packed sequence in that way.
    """
    if (rest := arguments.get("arguments")) is None:  # a cell
        return _under_vmap(arguments)
    is_cudnn = arguments["input"].is_cuda and torch.backends.cudnn.enabled
    return _under_vmap(arguments) or ((is_cudnn or recurrent.is_packed(rest)) and _under_a_level(arguments))


def _under_a_level(_: Arguments) -> bool:
    return functorch.current_level() > 0


def _named(names: str, layer: Layer) -> dict[Function, Layer]:
    return {func: layer for name in names.split() for func in spellings(name)}


def _anchored(form: Function, kernel: Function, trust: Trust = Trust.FIRST_ORDER) -> Layer:
    return Layer(anchored(form, kernel), trust)


def _unmappable(form: Function, kernel: Function) -> Layer:
    return Layer(anchored(form, kernel, under_vmap=False), Trust.NONE)


def _native(kernel: Function, form: Function) -> Layer:
    return Layer(norms.with_statistics(kernel, form), Trust.SECOND_ORDER, repeatable=lambda _: None)


def _ctc(wrap: Callable[[Function], Function]) -> Layer:
    form, first_order = (
        widened(wrap(ctc_form), "ctc_loss.Tensor") for ctc_form in (losses.ctc_loss, losses.normalized_ctc_loss)
    )
    return Layer(
        form, Trust.FIRST_ORDER, lambda given: _under_vmap(given) or is_tracing(), first_order=first_order
    )


_BY_REVERSE = Layer(None, Trust.REVERSE)

_LAYERS: dict[Function, Layer] = {
    # Their backward kernels treat the saved mean and variance as constants, and give wrong numbers.
    **_named("layer_norm", _norm(norms.layer_norm)),
    F.layer_norm: _norm(norms.functional_layer_norm),
    **{
        func: _norm(getattr(norms, name), always_fails=_uses_moving_statistics, repeatable=_without_statistics)
        for name in ("batch_norm", "instance_norm")
        for func in spellings(name)
    },
    **_named("native_layer_norm", _native(torch.native_layer_norm, norms.layer_norm)),
    **{
        func: _native(kernel, norms.native_batch_norm)
        for kernel in (torch.native_batch_norm, overrides.batch_norm_legit, overrides.batch_norm_with_update)
        for func in spellings(kernel.__name__)
    },
    overrides.weight_norm: Layer(norms.weight_norm, Trust.FIRST_ORDER),
    # Its gradient leaves out what a log_softmax would cancel.
    F.ctc_loss: _ctc(lambda loss: loss),
    **_named("ctc_loss", _ctc(losses.with_numbered_reduction)),
    # The rest raise.
    F.scaled_dot_product_attention: Layer(
        attention.attention,
        Trust.FIRST_ORDER,
        always_fails=_attention_fails,
        repeatable=_unless("dropout_p"),
        needs_a_rerun=_is_mapped_on_a_device,
        first_order=attention.fused_attention,
    ),
    overrides.grouped_mm: Layer(experts.grouped_mm, Trust.FIRST_ORDER, fails_if_mapped=lambda _: True),
    F.hardsigmoid: Layer(activations.hardsigmoid, Trust.FIRST_ORDER, repeatable=_unless("inplace")),
    F.mish: Layer(activations.mish, Trust.FIRST_ORDER, repeatable=_unless("inplace")),
    F.embedding_bag: Layer(lookups.embedding_bag, Trust.FIRST_ORDER, repeatable=_unless("sparse", "max_norm")),
    F.grid_sample: Layer(widened(lookups.grid_sample, "grid_sampler"), Trust.FIRST_ORDER),
    **_named(
        "grid_sampler grid_sampler_2d grid_sampler_3d",
        Layer(widened(lookups.grid_sampler, "grid_sampler"), Trust.FIRST_ORDER),
    ),
    torch.cdist: Layer(widened(norms.cdist, "cdist"), Trust.FIRST_ORDER),
    F.pdist: Layer(widened(norms.pdist, "pdist"), Trust.FIRST_ORDER),
    F.soft_margin_loss: Layer(
        widened(losses.soft_margin_loss, "soft_margin_loss"), Trust.FIRST_ORDER, _tracks("target")
    ),
    **{
        getattr(F, name): Layer(widened(getattr(losses, name), name), trust)
        for name, trust in [
            ("multi_margin_loss", Trust.FIRST_ORDER),
            ("multilabel_margin_loss", Trust.FIRST_ORDER),
            ("huber_loss", Trust.REVERSE_ONLY),
            ("mse_loss", Trust.REVERSE_ONLY),
            ("triplet_margin_loss", Trust.REVERSE),
        ]
    },
    **{
        fused: Layer(elementary, Trust.FIRST_ORDER, _rnn_fails, repeatable=lambda _: None)
        for fused, elementary in recurrent.FORMS.items()
    },
    overrides.pack_padded: Layer(recurrent.pack, Trust.NONE, _under_a_level),
    overrides.pad_packed: Layer(recurrent.pad, Trust.NONE, _under_a_level),
    F.glu: Layer(activations.glu, Trust.REVERSE),
    torch.linalg.vector_norm: Layer(norms.vector_norm, Trust.REVERSE),
    F.cosine_similarity: Layer(widened(norms.cosine_similarity, "cosine_similarity"), Trust.REVERSE),
    F.pairwise_distance: Layer(norms.pairwise_distance, Trust.REVERSE),
}
if chunked := getattr(F, "linear_cross_entropy", None):  # from torch 2.13
    _LAYERS[chunked] = Layer(losses.unchunked(chunked), Trust.NONE)

_OPS: dict[Function, Layer] = {
    # Their forward formulas take a factorization for a constant, or divide by zero along the way.
    **_named(
        "solve solve_ex tensorsolve slogdet logdet eig eigvals", _BY_REVERSE._replace(calls_lu_solve=True)
    ),
    **_named("eigh eigvalsh prod vander", _BY_REVERSE),
    **_named(overrides.safe_softmax.__name__, _BY_REVERSE),
    # Theirs write in place, and raise when they are differentiated.
    **_named("std std_mean aminmax copysign dist", _BY_REVERSE),
    F.hinge_embedding_loss: _BY_REVERSE,
    F.binary_cross_entropy_with_logits: _BY_REVERSE,
    # Their forward formulas are wrong or missing.
    **_named(
        "cholesky_inverse cholesky_solve triangular_solve native_dropout_backward",
        Layer(None, Trust.REVERSE_ONLY),
    ),
    **_named("lu_solve", Layer(None, Trust.REVERSE_ONLY, calls_lu_solve=True)),
    torch.cholesky: Layer(None, Trust.REVERSE_ONLY),
    Tensor.cholesky: Layer(None, Trust.REVERSE_ONLY),
    # Their second derivatives are NaN or wrong at some points.
    **_named("nuclear_norm", _anchored(linalg.nuclear_norm, torch.nuclear_norm)),
    **_named("cumprod", _anchored(scans.cumprod, torch.cumprod)),
    **_named("logcumsumexp", _anchored(scans.logcumsumexp, torch.logcumsumexp)),
    **_named("logaddexp", _anchored(pointwise.logaddexp, torch.logaddexp)),
    **_named("logaddexp2", _anchored(pointwise.logaddexp2, torch.logaddexp2)),
    **_named("sinc", _anchored(pointwise.sinc, torch.sinc)),
    **_named("renorm", _anchored(norms.renorm, torch.renorm)),
    **_named("i1", _anchored(pointwise.i1, torch.special.i1)),
    # The batching rules of their backward kernels mix up the examples.
    **_named("prelu", Layer(activations.prelu, Trust.FIRST_ORDER, _under_vmap)),
    # Even their first derivatives are NaN or wrong at some points.
    **_named("det", _anchored(linalg.det, torch.linalg.det, Trust.NONE)),
    **_named("householder_product", _anchored(linalg.householder_product, torch.orgqr, Trust.NONE)),
    **_named("orgqr", _anchored(linalg.householder_product, torch.orgqr, Trust.NONE)),
    **_named("ormqr", _unmappable(linalg.ormqr, torch.ormqr)),
    **_named("polar", _anchored(pointwise.polar, torch.polar, Trust.NONE)),
    **_named("poisson_nll_loss", Layer(losses.poisson_nll_loss, Trust.NONE)),
    **_named("scatter_reduce", Layer(scatters.scatter_reduce, Trust.NONE)),
    **_named("index_reduce", _unmappable(scatters.index_reduce, torch.index_reduce)),
    **dict.fromkeys(
        [overrides.segment_reduce, *spellings("segment_reduce")],
        _unmappable(scatters.segment_reduce, overrides.segment_reduce),
    ),
    **_named("max_unpool2d max_unpool3d", Layer(scatters.max_unpool, Trust.NONE)),
    **_named("select_scatter", Layer(scatters.select_scatter, Trust.NONE)),
    **_named("as_strided_scatter", Layer(scatters.as_strided_scatter, Trust.NONE)),
    **_named("tensor_split", Layer(scatters.tensor_split, Trust.NONE, lambda _: True)),
    **_named("masked_select", Layer(scatters.masked_select, Trust.NONE, lambda _: True)),
    **_named("to_dense", Layer(scatters.to_dense, Trust.NONE, lambda _: True)),
}
LAYERS = _LAYERS | _OPS


def _norm_row(kernel: Function) -> Callable[..., Layer]:
    nuclear = _anchored(linalg.matrix_norm, kernel)
    return lambda _=None, ord=None, *args, **kwargs: nuclear if ord == "nuc" else _BY_REVERSE


def _logit_row(row: Layer) -> Callable[..., Layer | None]:
    return lambda _=None, eps=None, **kwargs: None if eps is None else row


def _fill_row(row: Layer) -> Callable[..., Layer | None]:
    """Under vmap, a tensor as the value is taken from the wrong example."""
    return lambda _=None, dim=0, index=None, value=None, **kwargs: row if isinstance(value, Tensor) else None


def _roll_row(row: Layer) -> Callable[..., Layer | None]:
    """vmap would roll a batch of scalars from one example to the next."""
    return lambda input=None, *args, **kwargs: row if isinstance(input, Tensor) and not input.dim() else None


def _gelu_row(row: Layer) -> Callable[..., Layer | None]:
    """The third derivative of the tanh form overflows."""

    def choose(input: Any = None, approximate: str = "none", **kwargs: Any) -> Layer | None:
        if approximate != "tanh" or input is None:
            return None
        order = functorch.derivative_count() + functorch.data_of(input).requires_grad
        return row._replace(trust=Trust.NONE) if order > 2 else row

    return choose


def _group_norm_row(input: Any = None, num_groups: Any = None, *args: Any, **kwargs: Any) -> Layer | None:
    """Its forward formulas take views that need a contiguous input, and its batching rules one dtype."""
    if not isinstance(input, Tensor):
        return None
    tensors = [tensor for tensor in (input, *args, *kwargs.values()) if isinstance(tensor, Tensor)]
    is_sound = functorch.data_of(input).is_contiguous() and len({tensor.dtype for tensor in tensors}) == 1
    return None if is_sound else Layer(norms.group_norm, Trust.FIRST_ORDER, fails_if_mapped=lambda _: True)


def _power_row(row: Layer) -> Callable[..., Layer | None]:
    """With a number as the exponent, or a base that is not 0, torch is right."""

    def choose(input: Any = None, exponent: Any = None, **kwargs: Any) -> Layer | None:
        base = kwargs.get("self", input)
        return row if isinstance(exponent, Tensor) and (isinstance(base, Tensor) or base == 0) else None

    return choose


# Ops whose row depends on their arguments. With None, torch gets them right.
CHOICES: dict[Function, Callable[..., Layer | None]] = {
    **{func: _norm_row(func) for func in (torch.linalg.matrix_norm, torch.linalg.norm)},
    **dict.fromkeys(spellings("group_norm"), _group_norm_row),
    F.gelu: _gelu_row(_anchored(activations.tanh_gelu, F.gelu, Trust.REVERSE)),
    **dict.fromkeys(spellings("index_fill"), _fill_row(Layer(scatters.index_fill, Trust.NONE, _under_vmap))),
    **dict.fromkeys(spellings("roll"), _roll_row(Layer(scatters.roll_a_scalar, Trust.NONE, lambda _: True))),
    **dict.fromkeys(spellings("logit"), _logit_row(_anchored(pointwise.logit, torch.logit))),
    **dict.fromkeys(spellings("pow") + spellings("__pow__"), _power_row(_anchored(pointwise.power, torch.pow))),
    **dict.fromkeys(spellings("float_power"), _power_row(_anchored(pointwise.power, torch.float_power))),
}

# Each writes to its first argument what the op of its name would return.
IN_PLACE = {
    func: getattr(torch, name)
    for name in ("cumprod", "logit", "pow", "sinc", "renorm", "scatter_reduce", "index_reduce", "index_fill")
    for func in spellings(f"{name}_")
}

# Under vmap, each of these is called through a function of mapped.py, whatever else its row does.
MAPPED: dict[Function, Function] = {
    **dict.fromkeys(spellings("lu_solve"), mapped.lu_solve),
    **dict.fromkeys([F.mse_loss, F.huber_loss, F.smooth_l1_loss], mapped.alike),
}

# Python functions of torch's that call one of the above.
CALLERS = {
    F.batch_norm,
    F.group_norm,
    F.instance_norm,
    F.max_unpool1d,
    F.max_unpool2d,
    F.max_unpool3d,
    F.multi_head_attention_forward,
    F.normalize,
    F.poisson_nll_loss,
    F.triplet_margin_with_distance_loss,
    torch.norm,
    Tensor.norm,
    Tensor.__rpow__,
}
