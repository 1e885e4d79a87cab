"""Mixed mode: differentiate a gradient by forward over reverse (Kemaev et al., arXiv:2505.00793).

Reverse over reverse holds a cotangent for every activation, whatever `remat` does. But a Hessian is
symmetric, so pulling `c` back through the gradient is the same as pushing `c` forward through it,
and that needs nothing saved but the inputs.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor

from ftcheck._guard.repeats import Repeat
from ftcheck._program.call import swapped
from ftcheck._program.writes import watch_inputs
from ftcheck._torch import functorch, messages
from ftcheck._torch.autograd import graph_is_retained, in_dual_level
from ftcheck._torch.overrides import default_device, function_modes
from ftcheck._transforms.common import Differentiated, flat_result, split_aux
from ftcheck._transforms.levels import Application, ReversePass, TangentPass, gradient_pass, reverse_gradient
from ftcheck._transforms.mixed import checks
from ftcheck._transforms.mixed.calls import (
    STATE_SIZE,
    USE_REVERSE,
    FirstCall,
    SecondCall,
    SwapsTensors,
    TorchCall,
)
from ftcheck._transforms.mixed.closures import frozen
from ftcheck._util.objects import Opaque
from ftcheck._util.sizes import describe
from ftcheck._util.state import Precision, RandomState, is_capturing
from ftcheck._util.trees import Flat, is_inexact
from ftcheck.errors import RematError

_PLACEHOLDER = torch.empty(0, device="meta")


class _Inputs:
    """Every tensor that the function is given or reaches for, each with a stand-in that no level follows."""

    def __init__(self) -> None:
        self.saved: list[Tensor] = []
        self.copied: list[bool] = []
        self._versions: list[int] = []
        self._known: dict[int, tuple[Tensor, int, Tensor]] = {}

    def add(self, tensor: Tensor, may_be_state: bool = True) -> tuple[int, Tensor]:
        tracked, stand_in = functorch.is_tracked(tensor), tensor.detach()
        self.copied.append(may_be_state and not tracked and tensor.numel() <= STATE_SIZE)
        self.saved.append(tensor.clone() if self.copied[-1] else tensor)
        self._versions.append(functorch.version_of(self.saved[-1]))
        return len(self.saved) - 1, stand_in

    def add_once(self, tensor: Tensor) -> tuple[int, Tensor]:
        if id(tensor) not in self._known:
            self._known[id(tensor)] = tensor, *self.add(tensor)
        return self._known[id(tensor)][1:]

    def forget(self, leaf: Any) -> Any:
        """A placeholder for a closed-over input, which the second call is handed anyway."""
        is_input = isinstance(leaf, Tensor) and id(leaf) in self._known and functorch.is_tracked(leaf)
        return _PLACEHOLDER if is_input else leaf

    def check_unchanged(self) -> None:
        for tensor, before in zip(self.saved, self._versions, strict=True):
            if functorch.version_of(tensor) != before:
                raise RematError(
                    f'fn overwrote a {describe(tensor)} that grad(mode="mixed") needs in order to call it '
                    f"again. Write to a clone(). {USE_REVERSE}"
                )


def _refuse_effect(what: str, advice: str) -> NoReturn:
    raise RematError(
        f'grad(mode="mixed") calls fn again in the backward pass, and fn {what}. {advice} {USE_REVERSE}'
    )


class _SavedFunction:
    """How to call the function again. The inputs are saved apart, so that an outer region can drop them."""

    def __init__(self, call: Application) -> None:
        self.fn, self.has_aux, self.transform = frozen(call.fn), call.has_aux, call.transform
        self.args = [Flat(arg, f"args[{i}]") for i, arg in enumerate(call.args)]
        self.kwargs = Flat(call.kwargs, "kwargs")
        self.positions = call.inputs.positions
        self.count = len(call.inputs.tensors)  # the differentiated tensors come first among the inputs
        self.precision, self.default_device = Precision.now(), default_device()
        self.dtypes = set(self.precision.autocast_dtypes)
        self.is_opaque = False  # it uses something that the second call cannot be handed
        self.random_state = RandomState(tensor.device for tensor in call.inputs.tensors)
        self.torch_calls: list[TorchCall] = []
        self.copied: list[bool] = []

    def _flats(self) -> list[Flat]:
        others = [flat for i, flat in enumerate(self.args) if i not in self.positions]
        return [*(self.args[i] for i in self.positions), *others, self.kwargs]

    def take_tensors(self) -> list[Tensor]:
        tensors = [tensor for flat in self._flats() for tensor in flat.tensors]
        for flat in self._flats():
            flat.drop_tensors()
        return tensors

    def arguments(self, tensors: Sequence[Tensor]) -> tuple[list[Any], dict[str, Any]]:
        remaining = iter(tensors)
        trees = {flat: flat.rebuild([next(remaining) for _ in flat.indices]) for flat in self._flats()}
        return [trees[flat] for flat in self.args], trees[self.kwargs]

    def again(
        self, tensors: Sequence[Tensor], wanted: Sequence[int], result: Callable[[Any, Any], Any]
    ) -> Application:
        """The call as a function of the `wanted` inputs, with `result` of its value and aux as the output."""
        tensors = [t.clone() if copied else t for t, copied in zip(tensors, self.copied, strict=True)]

        def fn(selected: list[Tensor], tensors: list[Tensor]) -> Any:
            for index, tensor in zip(wanted, selected, strict=True):
                tensors[index] = tensor
            args, kwargs = self.arguments(tensors)
            is_same = default_device() == self.default_device
            with (
                self.precision.restored(),
                self.random_state.rewound(),
                nullcontext() if is_same else self.default_device,
            ):
                copy = frozen(self.fn)
                with Repeat((copy, args, kwargs), _refuse_effect).undone():
                    returned = SecondCall(self.torch_calls, tensors).around(copy)(*args, **kwargs)
            return result(*split_aux(returned, self.has_aux, self.transform))

        args = [tensors[index] for index in wanted], tensors
        return Application(fn, args, {}, Differentiated(args, 0, self.transform), False, self.transform)


@contextmanager
def _explaining_failures() -> Iterator[None]:
    """The second call runs under transforms that the user never wrote, so torch's errors would puzzle."""
    try:
        yield
    except RuntimeError as error:
        if messages.NO_FORWARD_DERIVATIVE in str(error):
            cause = "an op in fn has no forward derivative. Write it in other ops."
        elif messages.RANDOM_UNDER_VMAP in str(error):
            cause = "fn draws random numbers, which the vmap of an outer jacrev forbids. Pass chunk_size=1."
        else:
            raise
        raise RematError(f'grad(mode="mixed") cannot call fn again: {cause} {USE_REVERSE}') from error


class _MixedGradient(torch.autograd.Function):
    """Attaches a finished value, its gradients and its aux to the inputs that they came from."""

    generate_vmap_rule = True

    @staticmethod
    def forward(box: Opaque[tuple[_SavedFunction, list[int]]], *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.detach() for tensor in tensors[len(box.value[0].copied) + 1 :])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        box, *tensors = inputs
        (ctx.saved_fn, ctx.tracked), ctx.count = box.value, len(inputs)
        ctx.save_for_backward(*tensors[: len(ctx.saved_fn.copied) + 1])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, saved_fn = ctx.saved_tensors, ctx.saved_fn
        if not graph_is_retained():
            ctx.saved_fn = None  # the function's closure may lead back to this node
        fingerprint, *tensors = saved if torch.is_grad_enabled() else [tensor.detach() for tensor in saved]
        with _explaining_failures():
            totals = _pull_back(saved_fn, tensors, fingerprint, ctx.tracked, cotangents)
        return tuple(totals.get(index - 2) for index in range(ctx.count))


def _pull_back(
    saved_fn: _SavedFunction,
    tensors: list[Tensor],
    fingerprint: Tensor,
    tracked: list[int],
    cotangents: Sequence[Any],
) -> dict[int, Tensor]:
    """The cotangent of each tracked input, given those of the value, the gradients and the aux."""
    of_value, *rest = cotangents
    of_gradients, of_aux = rest[: saved_fn.count], rest[saved_fn.count :]
    wanted = sorted({*range(saved_fn.count), *tracked})
    moved = [i for i, cotangent in enumerate(of_gradients) if cotangent is not None]

    def gradients(selected: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        current = [dict(zip(moved, selected, strict=True)).get(i, tensor) for i, tensor in enumerate(tensors)]
        call = saved_fn.again(current, wanted, lambda value, _: value)
        value, _, result = reverse_gradient(call._replace(stops_tangents=bool(moved)))
        return result, checks.fingerprint(value, result[: saved_fn.count])

    terms: list[Sequence[Tensor]] = []
    if moved:
        args = ([tensors[i] for i in moved],)
        call = Application(
            gradients, args, {}, Differentiated(args, 0, saved_fn.transform), True, saved_fn.transform
        )
        forward = TangentPass(call, [of_gradients[i] for i in moved])
        slopes, second = forward.outputs, forward.aux
        terms.append(forward.tangents)
    else:
        slopes, second = gradients([])
    differs = checks.compare(fingerprint, second, saved_fn.dtypes, may_wait=saved_fn.is_opaque)
    if of_value is not None:
        terms.append([of_value * slope for slope in slopes])
    if used := [i for i, cotangent in enumerate(of_aux) if cotangent is not None]:
        pick = lambda _, aux: [
            list(filter(is_inexact, flat_result(aux, "aux", "grad").tensors))[i] for i in used
        ]
        reverse = ReversePass(saved_fn.again(tensors, wanted, pick), lambda _: None)
        terms.append(reverse.pull([of_aux[i] for i in used], retain_graph=False))
    totals = (sum(others, first) for first, *others in zip(*terms, strict=True))
    if differs is not None:
        spoil = lambda total: total * torch.where(differs, math.nan, 1.0).to(total.device)
        totals = (spoil(total).to(total.dtype) for total in totals)
    return {index: total for index, total in zip(wanted, totals, strict=False) if index in tracked}


def mixed_gradient(call: Application) -> tuple[Tensor, Any, list[Tensor]]:
    """As `reverse_gradient`, but outer levels record one node in place of the forward and backward passes."""
    # Under jvp, or inside another mixed gradient, plain reverse mode already is forward over reverse.
    # Under any other mode that swaps tensors, the second call would not find its stand-ins.
    swaps = (mode for mode in function_modes() if isinstance(mode, SwapsTensors) and not mode.keeps_mixed_mode)
    if not torch.is_grad_enabled() or in_dual_level() or any(swaps):
        return reverse_gradient(call)
    if any(is_capturing(tensor.device) for tensor in call.inputs.tensors):
        return reverse_gradient(call)  # the second call could not rewind the generators
    checks.raise_for_earlier_calls()
    saved_fn, inputs = _SavedFunction(call), _Inputs()
    given = saved_fn.take_tensors()
    stand_ins = [inputs.add(tensor, may_be_state=i >= saved_fn.count)[1] for i, tensor in enumerate(given)]
    args, kwargs = saved_fn.arguments(stand_ins)
    first_call = FirstCall(inputs.add_once, saved_fn.random_state)
    differentiated = Differentiated(args, tuple(saved_fn.positions), call.transform)
    reverse, gradients = gradient_pass(
        Application(first_call.around(call.fn), args, kwargs, differentiated, call.has_aux, call.transform)
    )
    (value,), aux = reverse.outputs, reverse.aux
    results = [value, *gradients, *filter(is_inexact, reverse.aux_tensors)]
    if any(map(functorch.is_tracked, results)):
        raise RematError(
            'fn depends on a tensor that needs a gradient, by a route that grad(mode="mixed") cannot follow, '
            f"such as torch.vmap over a closed-over tensor. Pass it to fn as an argument. {USE_REVERSE}"
        )
    tracked = [i for i, tensor in enumerate(inputs.saved) if functorch.is_tracked(tensor)]
    if not tracked:
        return value, aux, gradients
    inputs.check_unchanged()
    saved_fn.torch_calls, saved_fn.copied, saved_fn.is_opaque = (
        first_call.calls,
        inputs.copied,
        first_call.is_opaque,
    )
    saved_fn.dtypes |= first_call.dtypes
    saved_fn.fn, fingerprint = frozen(saved_fn.fn, inputs.forget), checks.fingerprint(value, gradients)
    attached = _MixedGradient.apply(Opaque((saved_fn, tracked)), fingerprint, *swapped(inputs.saved), *results)
    watch_inputs(
        [(x, False) for x, is_copy in zip(inputs.saved, inputs.copied, strict=True) if not is_copy], attached
    )
    rest = iter(attached[saved_fn.count + 1 :])
    aux = reverse.flat_aux.rebuild(
        next(rest) if is_inexact(tensor) else tensor for tensor in reverse.aux_tensors
    )
    return attached[0], aux, list(attached[1 : saved_fn.count + 1])
