"""TorchScript under a transform. It runs op by op, and no torch function mode sees those ops."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import filterfalse
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from ftcheck._program.stops import active_stops
from ftcheck._torch import functorch
from ftcheck._torch.autograd import forward_grad_enabled
from ftcheck._torch.compilers import script
from ftcheck._torch.dispatch import Mode, below_user_modes, no_torch_function, restore_math_bits
from ftcheck._torch.overrides import is_watching
from ftcheck._util.sites import user_site
from ftcheck.errors import RematError

# Their derivatives are wrong at third order, and at second order over forward mode.
_NORMS, _SOLVES = ("layer_norm", "batch_norm"), ("linalg_solve_ex", "linalg_det", "linalg_slogdet")
_SUSPECTS = *_NORMS, *_SOLVES, "instance_norm", "linalg_solve", "det", "slogdet", "logdet"
_has_suspects = weakref.WeakKeyDictionary[Any, bool]()


def _refuse(culprit: str, *_: object) -> NoReturn:
    raise RematError(
        f"{culprit}, where torch gets this derivative wrong, and ftcheck cannot correct it in there. Use that "
        "function or module without torch.jit.script or torch.jit.trace."
    )


class _Unrouted(Mode):
    """Notes a suspect that has got past `routing`. The interpreter would swallow an exception's words."""

    def __init__(self, routing: TorchFunctionMode, may_nest_vmaps: bool) -> None:
        super().__init__()
        kinds = [kind for kind, _ in functorch.active_levels() if kind != "Vmap"]
        self.culprit = ""
        self._routing, self._may_nest_vmaps = routing, may_nest_vmaps
        self._orders_left = (1 if kinds[-1] == "Jvp" else 2) - len(kinds)

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        restore_math_bits()
        if is_watching(self._routing):
            with no_torch_function():
                self._check(op, args)
        with no_torch_function():
            return op(*args, **(kwargs or {}))

    def _check(self, op: Any, args: Sequence[Any]) -> None:
        name = op.name().partition(".")[0]
        if not torch.is_grad_enabled() and forward_grad_enabled() and active_stops():
            self.culprit = f"the TorchScript at {user_site()} has a no_grad, which a Hessian must stop at"
        if not name.endswith(_NORMS + _SOLVES):
            return
        culprit = f"the TorchScript at {user_site()} calls {op}"
        if self._orders_left < 0 or (self._may_nest_vmaps and name.endswith(_SOLVES)):
            self.culprit = culprit
        elif not self._orders_left and args[0].requires_grad:  # plain autograd may add one order too many
            if args[0].grad_fn is None:
                self.culprit = culprit
            else:
                args[0].grad_fn.register_prehook(partial(_refuse, culprit))


@contextmanager
def exact_scripts(
    routing: TorchFunctionMode, is_outermost: bool, may_nest_vmaps: Callable[[], bool]
) -> Iterator[None]:
    """Around the user's function, inside the level of a transform."""
    scripts = script.live_scripts()
    if is_outermost:
        script.drop_fused_plans(scripts)
    for function in filterfalse(_has_suspects.__contains__, scripts):
        _has_suspects[function] = script.calls_any(function, _SUSPECTS) or script.sets_grad_mode(function)
    order = functorch.derivative_count() if any(map(_has_suspects.get, scripts)) else 0
    is_at_risk = order and (order > 1 or functorch.jvp_levels() or may_nest_vmaps())
    unrouted = _Unrouted(routing, may_nest_vmaps()) if is_at_risk else None
    with script.optimized_execution(False), below_user_modes(unrouted) if unrouted else nullcontext():
        yield
    if unrouted and unrouted.culprit:
        _refuse(unrouted.culprit)
    if script.has_run_fused():
        raise RematError(
            f"the function at {user_site()} has run optimized TorchScript, which loses derivatives, and "
            "ftcheck could not find that script beforehand. Keep it in a variable, and call no gc.freeze() "
            "before the first transform."
        )
