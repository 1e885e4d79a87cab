"""The autograd engine's own state: saved-tensor hooks, saved tensors and the running backward."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ftcheck._torch import optional, private
from ftcheck._torch.compilers.dynamo import never_compile
from ftcheck._torch.dispatch import Context, WithoutModes, no_modes, without_transforms
from ftcheck._torch.nodes import sequence_number

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

_top = private("torch._C:_autograd._top_saved_tensors_default_hooks")
_push = private("torch._C:_autograd._push_saved_tensors_default_hooks")
_pop = private("torch._C:_autograd._pop_saved_tensors_default_hooks")
_allow = private("torch._C:_autograd._saved_tensors_hooks_enable")
_ban = private("torch._C:_autograd._saved_tensors_hooks_disable")
_ban_message = private("torch._C:_autograd._saved_tensors_hooks_get_disabled_error_message")
running_node: Callable[[], Any] = private("torch._C:_current_autograd_node")
_will_execute = private("torch._C:_will_engine_execute_node")
_keeps_graph = private("torch._C:_autograd._get_current_graph_task_keep_graph")
_engine = private("torch.autograd:Variable._execution_engine")
_forward_ad = private("torch.autograd:forward_ad")
private("torch.autograd:forward_ad._current_level")

next_sequence_number: Callable[[], int] = private("torch._C:_autograd._get_sequence_nr")
graph_task_id: Callable[[], int] = private("torch._C:_current_graph_task_id")  # -1 outside a backward
forward_grad_enabled: Callable[[], bool] = private("torch._C:_is_fwd_grad_enabled")
set_forward_grad_enabled: Callable[[bool], Context] = private("torch.autograd:forward_ad._set_fwd_grad_enabled")


def top_hooks() -> Hooks | None:
    hooks: Hooks | None = _top(True)
    return hooks


def hooks_are_banned() -> bool:
    """Whether a torch.func level has turned saved-tensor hooks off, and forbids new ones."""
    return _ban_message() is not None


@contextmanager
def ban_lifted() -> Iterator[None]:
    message = _ban_message()
    _allow()
    try:
        yield
    finally:
        if message is not None:
            _ban(message, False)


def _push_despite_ban(stack: Iterable[Hooks]) -> None:
    with ban_lifted():
        for hooks in stack:
            _push(*hooks)


@contextmanager
def hooks_pushed(*stack: Hooks) -> Iterator[None]:
    """Push even under a ban. The hooks take effect only while it is lifted."""
    _push_despite_ban(stack)
    try:
        yield
    finally:
        for _ in stack:
            _pop()


@contextmanager
def hooks_removed() -> Iterator[list[Hooks]]:
    """Take all hooks off, as torch.func.vjp demands in order to start, and yield them."""
    stack: list[Hooks] = []
    while (hooks := top_hooks()) is not None:
        stack.insert(0, hooks)
        _pop()
    try:
        yield stack
    finally:
        _push_despite_ban(stack)


def running_sequence_number() -> int:
    """The sequence number of the autograd node that this thread is running, or -1."""
    node = running_node()
    return -1 if node is None else sequence_number(node)


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward ends. If that fails, the callback is dropped."""
    _engine.queue_callback(callback)


def will_run(node: Any) -> bool:
    """Whether the running backward pass wants the gradient that goes to `node`."""
    try:
        return node is not None and bool(_will_execute(node))
    except RuntimeError:  # it is a leaf's, whose gradient `torch.autograd.grad` returns
        return True


def graph_is_retained() -> bool:
    return bool(_keeps_graph())


def in_dual_level() -> bool:
    return bool(_forward_ad._current_level >= 0)


def custom_function_of(node: Any) -> type | None:
    return getattr(node, "_forward_cls", None)


def runs_users_backward(node: Any) -> bool:
    """Whether it is the node of a custom Function, and runs code that is not ftcheck's."""
    if (cls := custom_function_of(node)) is None:
        return False
    return hasattr(cls, "calls_a_rule") or not cls.__module__.startswith("ftcheck.")


def hooks_of(tensor: Tensor) -> Any:
    return tensor._backward_hooks


def observers_of(tensor: Tensor, but: int) -> Callable[[], bool]:
    """The result tells whether `retain_grad` or any other hook waits for its gradient. It holds neither."""
    hooks, reference = weakref.ref(hooks_of(tensor)), weakref.ref(tensor)
    return lambda: any(key != but for key in hooks() or ()) or getattr(reference(), "retains_grad", False)


def _save_directly(tensor: Tensor) -> Callable[[], Tensor]:
    unpack: Callable[[], Tensor] = _make_saved_tensor(tensor, is_output=False).unpack
    return unpack


class _Holder(private("torch.autograd.function:_SingleLevelFunction")):  # type: ignore[misc]
    """A node that exists only to save one tensor."""

    @staticmethod
    def forward(anchor: Tensor, box: list[Tensor]) -> Tensor:
        return anchor.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1])


def _save_in_a_node(tensor: Tensor) -> Callable[[], Tensor]:
    """torch 2.11 cannot make a SavedTensor on its own, so borrow one from a node."""
    with _no_functorch(), _single_level(), no_modes(), torch.enable_grad():
        holder = _Holder.apply(_ANCHOR, [tensor])
    return lambda: holder.grad_fn.saved_tensors[0]


_make_saved_tensor = optional("torch._C:_autograd._make_saved_tensor")
_no_functorch = private("torch._C:_DisableFuncTorch")
_single_level = private("torch._functorch.utils:enable_single_level_autograd_function")
with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


_handoff = threading.local()  # between `attach` and the hook that it calls at once
_EDGE_ONLY: Hooks = never_compile(lambda _: None), never_compile(lambda _: vars(_handoff).pop("data"))


def save_edge(tensor: Tensor) -> Callable[[Tensor], Tensor]:
    """Hold the autograd edge of `tensor`, but not its data. The result attaches other data to that edge."""
    _push(*_EDGE_ONLY)
    try:
        unpack = _save_directly(tensor) if _make_saved_tensor else _save_in_a_node(tensor)
    finally:
        _pop()

    def attach(data: Tensor) -> Tensor:
        _handoff.data = data
        with WithoutModes(), without_transforms():  # or a mode would give the result one wrapper too many
            return unpack()

    return attach


def in_custom_backward() -> bool:
    """That of a user's Function."""
    cls = custom_function_of(running_node())
    return cls is not None and cls.__module__.partition(".")[0] not in ("torch", "ftcheck")


class _Attributed(Tensor):
    """Autograd detaches what an unpack hook returns, and so drops its attributes. This detaches into them."""

    __torch_function__ = private("torch._C:_disabled_torch_function_impl")
    saved: Tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        assert op is torch.ops.aten.detach.default, op
        return args[0].saved


def with_attributes(data: Tensor, attributes: dict[str, Any], requires_grad: bool) -> Tensor:
    """What an unpack hook returns so that the saved tensor has these attributes."""
    with WithoutModes(), without_transforms():
        saved = data.detach()
    saved.__dict__ = attributes
    if not requires_grad:  # then autograd hands on the object itself
        return saved
    carrier: _Attributed = Tensor._make_wrapper_subclass(
        _Attributed, data.shape, data.stride(), dtype=data.dtype, device=data.device
    )
    carrier.saved = saved
    return carrier
