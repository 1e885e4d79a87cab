"""The stack of dispatch modes, and the dispatch keys that lie above it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import reduce
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from ftcheck._torch import private

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    TorchDispatchMode = private("torch.utils._python_dispatch:TorchDispatchMode")

M = TypeVar("M", bound="Mode")
Context = AbstractContextManager[object]

_KeySet = private("torch._C:DispatchKeySet")
_key = private("torch._C:_parse_dispatch_key")
_exclude = private("torch._C:_ExcludeDispatchKeyGuard")
_force = private("torch._C:_ForceDispatchKeyGuard")
_with_excluded = private("torch._C:_SetExcludeDispatchKeyGuard")
_set_excluded = private("torch._C:_dispatch_tls_set_dispatch_key_excluded")
_is_excluded = private("torch._C:_dispatch_tls_is_dispatch_key_excluded")
_included = private("torch._C:_dispatch_tls_local_include_set")
_excluded = private("torch._C:_dispatch_tls_local_exclude_set")
_as_on_entry = private("torch._C:_RestorePythonTLSSnapshot")
_push = private("torch._C:_push_on_torch_dispatch_stack")
_pop = private("torch._C:_pop_torch_dispatch_stack")
_mode_at = private("torch._C:_get_dispatch_stack_at")
_has_kernel = private("torch._C:_dispatch_has_kernel_for_dispatch_key")

mode_count: Callable[[], int] = private("torch._C:_len_torch_dispatch_stack")
no_modes: Callable[[], Context] = private("torch._C:_DisableTorchDispatch")
no_torch_function: Callable[[], Context] = private("torch._C:DisableTorchFunction")
no_subclass_functions: Callable[[], Context] = private("torch._C:DisableTorchFunctionSubclass")


def key_set(*names: str) -> Any:
    return reduce(_KeySet.__or__, (_KeySet(_key(name)) for name in names))


_AUTOCAST_KEYS = {
    device.lower(): f"Autocast{device}" for device in ("CPU", "CUDA", "MPS", "XPU", "HPU", "PrivateUse1")
}
_AUTOCAST = key_set(*_AUTOCAST_KEYS.values())
_TRANSFORMS = _AUTOCAST | key_set(
    "AutogradFunctionality",
    "AutogradOther",
    "AutogradNestedTensor",
    "FuncTorchDynamicLayerFrontMode",
    "FuncTorchDynamicLayerBackMode",
    "FuncTorchVmapMode",
    "VmapMode",
)
_ALL_BUT_KERNELS = _TRANSFORMS | key_set("Python", "PythonTLSSnapshot")
_SNAPSHOT = key_set("PythonTLSSnapshot")
_PYTHON = _key("Python")
_CONJUGATE, _NEGATIVE, _ZERO = _key("Conjugate"), _key("Negative"), _key("ZeroTensor")
_VERSIONING = _key("ADInplaceOrView")


class Mode(TorchDispatchMode):
    """A dispatch mode that sees higher-order ops, and lets compiled functions stay compiled."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `never_compile` does the same at no cost per call

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def _pop_user_modes() -> list[TorchDispatchMode]:
    """Pop every mode but torch's own tracing modes, innermost first."""
    popped = []
    while (count := mode_count()) and not hasattr(_mode_at(count - 1), "_mode_key"):
        popped.append(_pop(None))
    return popped


def _push_back(popped: list[TorchDispatchMode]) -> None:
    for mode in reversed(popped):
        _push(mode)


def innermost_mode(cls: type[M]) -> M | None:
    for index in range(mode_count() - 1, -1, -1):
        if isinstance(mode := _mode_at(index), cls):
            return mode
    return None


def active_modes(cls: type[M]) -> list[M]:
    return [mode for index in range(mode_count()) if isinstance(mode := _mode_at(index), cls)]


def is_tracing() -> bool:
    return mode_count() > 0 and hasattr(_mode_at(0), "_mode_key")


@contextmanager
def below_user_modes(mode: Mode) -> Iterator[None]:
    """Enter `mode` so that it sees the ops that the user's modes issue, not the ones they receive.

    This pushes directly: `with mode` also sets process-wide flags, which threads would corrupt.
    """
    modes = _pop_user_modes()
    at = next((i for i, other in enumerate(modes) if isinstance(other, Mode)), len(modes))
    _push_back([*modes[:at], mode, *modes[at:]])
    try:
        yield
    finally:
        _push_back([other for other in _pop_user_modes() if other is not mode])


@contextmanager
def without_mode(mode: Mode) -> Iterator[None]:
    """Take one mode off the stack for a moment, if it is there."""
    modes = _pop_user_modes()
    _push_back([other for other in modes if other is not mode])
    try:
        yield
    finally:
        _pop_user_modes()
        _push_back(modes)


class WithoutModes:
    """Hide ops from every dispatch mode but torch's tracing modes."""

    __slots__ = ("modes",)

    def __enter__(self) -> None:
        self.modes = _pop_user_modes()

    def __exit__(self, *_: object) -> None:
        _push_back(self.modes)


class Bare:
    """Run ops on dense tensors as bare kernels: no autograd, torch.func, autocast or user's mode sees them."""

    __slots__ = ("functions", "keys", "modes")

    def __enter__(self) -> None:
        # A tracer must see them. Otherwise it is quicker to shut Python out than to pop the modes.
        if is_tracing():
            self.modes = _pop_user_modes()
            # A torch.func level may have taken off the snapshot key, without which no mode can run.
            self.keys = _force(_included(), (_excluded() | _TRANSFORMS) - _SNAPSHOT)
        else:
            self.modes, self.keys = [], _exclude(_ALL_BUT_KERNELS)
        self.functions = no_torch_function()
        self.keys.__enter__()
        self.functions.__enter__()

    def __exit__(self, *_: object) -> None:
        self.functions.__exit__(None, None, None)
        self.keys.__exit__(None, None, None)
        if self.modes:
            _push_back(self.modes)


def aborts_on_errors(module: str, function: str) -> bool:
    """Whether torch's C++ calls this Python of its own where an exception may end the process."""
    package = {"__torch_dispatch__": "torch.", "__torch_function__": "torch.fx."}.get(function)
    return (package is not None and module.startswith(package)) or module == "torch._library.simple_registry"


def as_in_a_new_thread() -> Context:
    """The default dispatch keys. Those from before come back on exit, whatever has failed meanwhile."""
    context: Context = _force(key_set("BackendSelect", "ADInplaceOrView"), _AUTOCAST)
    return context


def modes_are_active() -> bool:
    return not _is_excluded(_PYTHON) and mode_count() > 0


def without_transforms() -> Context:
    """As `Bare`, but modes still see the ops."""
    context: Context = _exclude(_TRANSFORMS)
    return context


def as_at_top_level() -> Context:
    """Dispatch from the top again, although an autograd kernel is running."""
    context: Context = _force(_included(), _AUTOCAST)
    return context


def versioning(enabled: bool) -> Context:
    """Whether writes bump version counters, and views share them. A mode's handler has it off."""
    context: Context = _with_excluded(_VERSIONING, not enabled)
    return context


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """The same data and version counter, with no graph. Later changes of shape do not reach it."""
    if not _is_excluded(_VERSIONING):
        return tensor.detach()
    _set_excluded(_VERSIONING, False)
    try:
        return tensor.detach()
    finally:
        _set_excluded(_VERSIONING, True)


def restore_math_bits() -> None:
    """For the rest of a mode's handler, honour the lazy conjugates and zeros that kernels make."""
    _set_excluded(_CONJUGATE, False)
    _set_excluded(_NEGATIVE, False)
    _set_excluded(_ZERO, False)


def callers_autocast(op_name: str, device: str) -> Context:
    """In a mode's handler, give a custom op's body the autocast that it has without the mode."""
    key = _AUTOCAST_KEYS.get(device)
    if key is None or _has_kernel(op_name, key):
        return nullcontext()
    with _as_on_entry():
        enabled = torch.is_autocast_enabled(device)
    context: Context = _with_excluded(_key(key), not enabled)
    return context
