"""TorchScript under a transform. It runs op by op, and no torch function mode sees those ops."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ftcheck._torch import functorch
from ftcheck._torch.compilers import script
from ftcheck._torch.dispatch import Mode, below_user_modes, no_torch_function, restore_math_bits
from ftcheck._torch.overrides import is_watching
from ftcheck._util.sites import user_site
from ftcheck.errors import RematError

# Their derivatives are wrong at third order, and at second order over forward mode.
_KERNELS = "layer_norm", "batch_norm", "linalg_solve_ex", "linalg_det", "linalg_slogdet"
_SUSPECTS = *_KERNELS, "instance_norm", "linalg_solve", "det", "slogdet", "logdet"
_has_suspects = weakref.WeakKeyDictionary[Any, bool]()


class _Unrouted(Mode):
    """Notes such a kernel if it has got past `routing`. The interpreter would swallow an exception's words."""

    def __init__(self, routing: TorchFunctionMode) -> None:
        super().__init__()
        kinds = [kind for kind, _ in functorch.active_levels() if kind != "Vmap"]
        self.culprit = ""
        self._routing, self._order, self._is_forward = routing, len(kinds), kinds[-1:] == ["Jvp"]

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        restore_math_bits()
        if op.name().partition(".")[0].endswith(_KERNELS) and is_watching(self._routing):
            with no_torch_function():
                is_plain = any(isinstance(each, Tensor) and each.requires_grad for each in args)
            if self._order + (is_plain and self._is_forward) > (1 if self._is_forward else 2):
                self.culprit = f"the TorchScript at {user_site()} calls {op}"
        with no_torch_function():
            return op(*args, **(kwargs or {}))


@contextmanager
def exact_scripts(routing: TorchFunctionMode, is_outermost: bool) -> Iterator[None]:
    """Around the user's function, inside the level of a transform."""
    scripts = script.live_scripts()
    if is_outermost:
        script.drop_fused_plans(scripts)
    for each in (each for each in scripts if each not in _has_suspects):
        _has_suspects[each] = script.calls_any(each, _SUSPECTS)
    is_deep = functorch.derivative_count() > 2 or bool(functorch.jvp_levels())
    unrouted = _Unrouted(routing) if is_deep and any(map(_has_suspects.get, scripts)) else None
    with script.optimized_execution(False), below_user_modes(unrouted) if unrouted else nullcontext():
        yield
    if unrouted and unrouted.culprit:
        raise RematError(
            f"{unrouted.culprit}, whose derivative of this order torch gets wrong, and ftcheck cannot correct "
            "it in there. Use that function or module without torch.jit.script or torch.jit.trace."
        )
    if script.has_run_fused():
        raise RematError(
            f"the function at {user_site()} has run optimized TorchScript, which loses derivatives, and "
            "ftcheck could not find that script beforehand. Keep it in a variable, and call no gc.freeze() "
            "before the first transform."
        )
