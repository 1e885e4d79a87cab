"""The torch function mode that routes each suspect layer to a form that is right for its nesting."""

import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ftcheck._program.function import ByReverse
from ftcheck._rules import branches, collectives, fills, frozen, picks, tangents
from ftcheck._rules.forms import indexing
from ftcheck._rules.fused import FusedResult, LayerCall
from ftcheck._rules.mapped import WithLuSolves
from ftcheck._rules.programs import as_a_program
from ftcheck._rules.scripts import exact_scripts
from ftcheck._rules.softmax import SOFTMAXES, softmax_call
from ftcheck._rules.table import CALLERS, CHOICES, IN_PLACE, LAYERS, MAPPED, Layer, Trust
from ftcheck._torch import functorch
from ftcheck._torch.autograd import forward_grad_enabled, in_dual_level
from ftcheck._torch.nodes import all_nodes, needs_a_cotangent, norm_order, sequence_number
from ftcheck._torch.ops import is_custom
from ftcheck._torch.overrides import body_of, custom_function_call, find_mode
from ftcheck._util.sites import is_called_by, user_site
from ftcheck._util.trees import is_inexact
from ftcheck.errors import RematError

Function = Callable[..., Any]

_signature = cache(inspect.signature)
_get_data = Tensor.data.__get__  # type: ignore[attr-defined]
_SUSPECTS = {
    *LAYERS,
    *CHOICES,
    *IN_PLACE,
    *CALLERS,
    *MAPPED,
    *collectives.COLLECTIVES,
    *branches.QUESTIONS,
    *branches.WRITES,
    torch.autograd.grad,
    Tensor.data_ptr,
    Tensor.__getitem__,
    _get_data,
}
_DEFAULT_OVERRIDES = Tensor.__torch_function__.__func__, nn.Parameter.__torch_function__  # type: ignore[attr-defined]
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


def _overrides_functions(cls: Any) -> bool:
    return getattr(cls.__torch_function__, "__func__", cls.__torch_function__) not in _DEFAULT_OVERRIDES


def _refuse_a_pick(cause: str) -> NoReturn:
    raise RematError(f"vmap: {cause}. {picks.ADVICE}")


class ExactLayers(TorchFunctionMode):
    """Sees the user's torch calls under a transform, and steps in for those in the table."""

    def __init__(self) -> None:
        super().__init__()
        self.grad_levels: set[int] = set()  # those whose pullback will run once, and not under a vmap
        self.lost_tangent = ""  # the first custom op that was given one
        self.splittable: set[int] = set()  # the levels of ftcheck's vmaps
        self.written = branches.Written()
        self.picks = picks.Picks(_refuse_a_pick)
        self.questions = 0  # how often the function has asked for a tensor's value
        self.first_order_nodes: dict[Any, str] = {}  # of custom rules, with their names
        self.stand_ins = weakref.WeakValueDictionary[int, Tensor]()  # by id: the leaves of `from_autograd`
        self.runs_twice = False  # the second time in forward mode, which must draw the same numbers
        self._began_in_grad_mode = torch.is_grad_enabled()  # if so, `no_grad` marks a constant
        self._left_a_norm_fused = False

    def __torch_function__(
        self,
        func: Function,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # the graph's calls come here again when it runs
            return func(*args, **kwargs)
        if self.picks and func is not Tensor.__setitem__:
            self.picks.check_uses((args, kwargs))
        is_forward = in_dual_level()
        if not (is_forward or func in _SUSPECTS):
            return func(*args, **kwargs)
        if func in collectives.COLLECTIVES:
            collectives.check(func, args, kwargs)
            return func(*args, **kwargs)
        if any(map(_overrides_functions, types)):  # the subclass goes first, and its own call comes back here
            return (
                NotImplemented
                if func in LAYERS or func in CHOICES or func in CALLERS
                else func(*args, **kwargs)
            )
        if is_forward and (result := self._in_forward_mode(func, args, kwargs)) is not NotImplemented:
            return result
        if func not in _SUSPECTS or kwargs.get("out") is not None:
            return func(*args, **kwargs)
        if func is torch.autograd.grad:
            _check_levels(args[0], args[1])
            self._check_order(args[0], args[1], kwargs)
            return func(*args, **kwargs)
        if func is Tensor.__getitem__:
            return (self.picks.getitem if indexing.has_a_scalar(args[1], branches.is_mapped) else func)(*args)
        if self.splittable and func in branches.WRITES and args:
            fills.check_write(func, args, kwargs, self.splittable)
            self.written.note(args[0])
        if func is Tensor.__setitem__ and indexing.has_a_scalar(args[1], branches.is_mapped):
            return self.picks.setitem(*args)
        if func is Tensor.__setitem__ and self.picks:
            self.picks.check_uses(args)
        if func in branches.QUESTIONS:
            self.questions += 1
            result = branches.answer(func, args, kwargs, self.splittable)
            return func(*args, **kwargs) if result is NotImplemented else result
        if func == _get_data:  # torch would detach it from the innermost level alone
            return func(args[0].detach() if functorch.level_of(args[0]) > 0 else args[0])
        if func is Tensor.data_ptr:
            # An RNN leaves its weights alone if their addresses are equal. A wrapper has no address.
            return (
                0
                if functorch.level_of(args[0]) > 0 and is_called_by(nn.RNNBase.flatten_parameters)
                else func(*args)
            )
        if func in CALLERS:
            with self:
                return body_of(func)(*args, **kwargs)
        pure = IN_PLACE.get(func, func)
        layer = CHOICES[pure](*args, **kwargs) if pure in CHOICES else LAYERS.get(pure)
        fused = partial(MAPPED[func], func) if func in MAPPED and functorch.batch_size() is not None else func
        if layer is not None and pure is func:
            return self._route(fused, layer, args, kwargs)
        if layer is not None and args and _is_differentiated(_tensors(args, kwargs)):
            return args[0].copy_(self._route(pure, layer, (args[0].clone(), *args[1:]), kwargs))
        return fused(*args, **kwargs)

    def _in_forward_mode(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of a call that needs care only for its tangent, or NotImplemented."""
        if func in tangents.ARITHMETIC:
            return tangents.scalar_arithmetic(func, args, kwargs)
        if func in frozen.PRODUCTS:
            return frozen.product(func, args, kwargs)
        if func in SOFTMAXES:
            return softmax_call(*args, **kwargs)
        if func is custom_function_call and functorch.jvp_levels():
            return func(tangents.seen_by_outer_levels(args[0], exact_layers), *args[1:], **kwargs)
        if (
            not (is_custom(func) and forward_grad_enabled())
            or torch.is_grad_enabled() < self._began_in_grad_mode
        ):
            return NotImplemented
        result = func(*args, **kwargs)
        if (marked := tangents.with_unknown_tangents(result, (args, kwargs))) is not result:
            self.lost_tangent = self.lost_tangent or f"{func} at {user_site()}"
        return marked

    def _route(self, fused: Function, layer: Layer, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run a layer in the form that the first matching rule gives.

        1. A layer that reverse mode gets right, where no tangent and no `lu_solve` can go wrong: fused.
        2. Such a layer with no elementary form: as a program that takes its tangents by reverse mode.
        3. Arguments that fit no elementary form: fused, so that torch names any mistake.
        4. Arguments on which the kernel fails even at first order: elementary.
        5. A norm, at no more than the two orders that it gets right: fused.
        6. Arguments of which no derivative is taken: fused.
        7. Forward mode, a second derivative, or a kernel that is not trusted at first order: elementary.
        8. A call that cannot be repeated, as with dropout: elementary only if plain autograd adds an order.
        9. Otherwise fused, under a `FusedResult`, since plain autograd may yet add any number of orders.
        """
        tensors, forward, depth = _tensors(args, kwargs), in_dual_level(), _depth()
        plain = torch.is_grad_enabled() and any(functorch.data_of(tensor).requires_grad for tensor in tensors)
        by_tangent = layer.trust in (Trust.REVERSE, Trust.REVERSE_ONLY)
        is_at_risk = by_tangent and (
            self._meets_a_wrong_tangent(layer.trust, plain) or (layer.calls_lu_solve and self.may_nest_vmaps())
        )
        if by_tangent and not (is_at_risk and _is_differentiated(tensors)):
            return fused(*args, **kwargs)  # rule 1
        if (form := layer.elementary) is None:  # rule 2
            is_bare = forward and not functorch.jvp_levels()  # a program cannot run under forward_ad alone
            kind = WithLuSolves if layer.calls_lu_solve and functorch.batch_size() is not None else ByReverse
            return fused(*args, **kwargs) if is_bare else as_a_program(kind, fused, *args, **kwargs)
        if (bound := _bind(form, args, kwargs)) is None:  # rule 3
            return fused(*args, **kwargs)

        def run(*, elementary: bool) -> Any:
            result = form(*bound.args, **bound.kwargs) if elementary else NotImplemented
            if result is not NotImplemented:
                return result
            return (
                layer.first_order(*bound.args, **bound.kwargs) if layer.first_order else fused(*args, **kwargs)
            )

        may_be_mapped = self._vmaps_ahead() and layer.fails_if_mapped(bound.arguments)
        if may_be_mapped or layer.always_fails(bound.arguments):  # rule 4
            return run(elementary=True)
        if layer.trust is Trust.SECOND_ORDER and not plain and (depth < 2 or self._is_over_grad()):  # rule 5
            self._left_a_norm_fused = True
            return run(elementary=False)
        if not _is_differentiated(tensors):  # rule 6
            return run(elementary=False)
        if forward or depth > 1 or by_tangent or layer.trust is Trust.NONE:  # rule 7
            return run(elementary=True)
        if (repeatable := layer.repeatable(bound.arguments)) is None:  # rule 8
            return run(elementary=self.runs_twice or (plain and depth > 0))
        return _with_exact_derivatives(layer.first_order or fused, layer, bound, repeatable)  # rule 9

    def _meets_a_wrong_tangent(self, trust: Trust, plain: bool) -> bool:
        """Whether a level may push a tangent through the op or its backward pass, with another one outside it.

        A `vjp` counts, since its pullback may be called under `jvp`.
        """
        if in_dual_level() and not functorch.jvp_levels():
            return True  # forward_ad has no level to count
        levels = [level for kind, level in functorch.active_levels() if kind != "Vmap"]
        inner = levels if plain or trust is Trust.REVERSE_ONLY else levels[1:]
        return not self.grad_levels.issuperset(inner)

    def _vmaps_ahead(self) -> int:
        """How many a derivative of the op may run under. A pullback may be called under one more."""
        levels = functorch.active_levels()
        later = any(kind == "Grad" and level not in self.grad_levels for kind, level in levels)
        return sum(kind == "Vmap" for kind, _ in levels) + later

    def may_nest_vmaps(self) -> bool:
        return self._vmaps_ahead() > 1

    def _check_order(self, outputs: Any, inputs: Any, options: dict[str, Any]) -> None:
        """`torch.autograd.grad` adds an order that norms and custom rules could not foresee when they ran."""
        if not (self._left_a_norm_fused or self.first_order_nodes) or not options.get("create_graph"):
            return
        if any(
            not isinstance(tensor, Tensor) or functorch.level_of(tensor) < 0 for tensor in (*outputs, *inputs)
        ):
            return  # the pullback of a level that has exited, which was counted
        nested = functorch.derivative_count() > 1
        oldest = min(sequence_number(tensor.grad_fn) if tensor.grad_fn else -1 for tensor in inputs)
        is_recent = lambda node: sequence_number(node) > oldest
        for node in filter(is_recent, all_nodes(outputs, is_recent)):
            if (name := self.first_order_nodes.get(node)) is not None:
                raise RematError(
                    f"torch.autograd.grad at {user_site()} takes a derivative of {name} inside a transform, "
                    "where its rule cannot count it. Use ftcheck.grad or ftcheck.vjp there."
                )
            if self._left_a_norm_fused and norm_order(node) >= (1 if nested else 2):
                raise RematError(
                    f"torch.autograd.grad at {user_site()} takes a normalization layer to third order, where "
                    "torch's derivative is wrong. Use ftcheck.grad or ftcheck.vjp there, and it will be right."
                )

    def _is_over_grad(self) -> bool:
        """Whether the nest is `grad` or `jvp` directly over `grad`, with no vmap now or in a pullback."""
        if len(levels := functorch.active_levels()) != 2:
            return False
        (kind, outer), (_, inner) = levels
        return inner in self.grad_levels and (kind == "Jvp" or outer in self.grad_levels)


def _check_levels(outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
    """A level wraps a tensor from outside anew for each op, so its graph never leads to the tensor itself."""
    level_of = lambda tensor: max(functorch.level_of(functorch.unwrap_dead(tensor)), 0)
    is_live = lambda leaf: (
        isinstance(leaf, Tensor) and not (functorch.is_tracking(leaf) and functorch.is_dead(leaf))
    )
    level = max(map(level_of, filter(is_live, outputs)), default=0)
    if any(level_of(tensor) < level for tensor in inputs if isinstance(tensor, Tensor)):
        raise RematError(
            f"torch.autograd.grad at {user_site()} asks for the gradient of a tensor from outside the "
            "transform, such as a module's own parameter, and would find none. Use ftcheck.grad with "
            "functional_call there, or wrap the whole function in ftcheck.from_autograd."
        )


def _depth() -> int:
    """How many derivatives are being taken, besides plain autograd's."""
    kinds = [kind for kind, _ in functorch.active_levels()]
    return kinds.count("Grad") + (kinds.count("Jvp") or in_dual_level())  # forward_ad has no level


def _tensors(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    given = (*args, *kwargs.values())
    leaves = (value for arg in given for value in (arg if type(arg) in (list, tuple) else (arg,)))
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _is_differentiated(tensors: Sequence[Tensor]) -> bool:
    if torch.is_grad_enabled() and any(map(functorch.is_tracked, tensors)):
        return True
    return in_dual_level() and any(
        map(functorch.has_tangent if functorch.jvp_levels() else is_inexact, tensors)
    )


def _bind(form: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> inspect.BoundArguments | None:
    """The arguments by the form's names for them, whichever spelling of the op they were meant for."""
    options = {_NUMPY_NAMES.get(name, name): arg for name, arg in kwargs.items() if name != "out"}
    first = [] if args else [options.pop(name) for name in ("self", "input", "A") if name in options]
    for attempt in ((args, kwargs), ((*first, *args), options)):
        with suppress(TypeError):
            bound = _signature(form).bind(*attempt[0], **attempt[1])
            bound.apply_defaults()
            return bound
    return None


def elementary_form(func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    """The call in elementary ops, if it is that of a layer which has such a form for these arguments."""
    layer = CHOICES[func](*args, **kwargs) if func in CHOICES else LAYERS.get(func)
    if layer is None or layer.elementary is None or (bound := _bind(layer.elementary, args, kwargs)) is None:
        return None
    return partial(layer.elementary, *bound.args, **bound.kwargs)


def _with_exact_derivatives(
    fused: Function, layer: Layer, bound: inspect.BoundArguments, repeatable: dict[str, Any]
) -> Any:
    assert layer.elementary is not None
    has_graph = not layer.needs_a_rerun(bound.arguments)
    with torch.set_grad_enabled(has_graph):
        result = fused(*bound.args, **bound.kwargs)
    is_demanding = has_graph and needs_a_cotangent(result.grad_fn)
    if is_demanding and functorch.data_of(result).requires_grad:  # so the backward will be recorded
        result, has_graph, is_demanding = result.detach(), False, False
    tensors = {name: value for name, value in repeatable.items() if isinstance(value, Tensor)}
    names, signature = list(tensors), bound.signature
    others = {name: value for name, value in repeatable.items() if name not in tensors}

    def run(fn: Function, *values: Tensor) -> Any:
        filled = inspect.BoundArguments(signature, {**others, **dict(zip(names, values, strict=True))})
        result = fn(*filled.args, **filled.kwargs)
        return run(fused, *values) if result is NotImplemented else result

    tracked = tuple(map(functorch.is_tracked, tensors.values()))
    call = LayerCall(partial(run, fused), partial(run, layer.elementary), tracked, has_graph, is_demanding)
    return FusedResult.apply(call, result, *tensors.values())


@contextmanager
def exact_layers(*, is_grad: bool = False, resume: ExactLayers | None = None) -> Iterator[ExactLayers]:
    """Around the user's function, inside the level of a transform."""
    active = find_mode(ExactLayers)
    mode, level = active or resume or ExactLayers(), functorch.current_level()
    if is_grad:
        mode.grad_levels.add(level)
    try:
        with nullcontext() if active else mode, exact_scripts(mode, not active, mode.may_nest_vmaps):
            yield mode
    finally:
        if is_grad:
            mode.grad_levels.discard(level)
