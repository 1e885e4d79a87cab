"""What cannot run under a transform, in words that say what to do."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

import torch
from torch import Tensor

from ftcheck._rules.routing import ExactLayers
from ftcheck._tape.stack import NO_HOOKS_INSIDE
from ftcheck._torch import functorch, messages
from ftcheck._torch.compilers.tracing import control_flow_among
from ftcheck._torch.nodes import all_nodes, leaf_of
from ftcheck._torch.overrides import find_mode
from ftcheck._util.sites import Site, is_library, own_site, user_site
from ftcheck.errors import RematError

_PASS_BUFFERS = (
    "use ftcheck.as_function, which returns the new buffers. With functional_call, pass the buffers as an "
    "argument, and under vmap give each example its own copy. Or call model.eval()."
)
_ADVICE = {
    messages.HOOKS_REFUSED: (
        "torch.func's grad, vjp, jacrev and hessian cannot start inside remat: use ftcheck.grad, "
        f"ftcheck.vjp, ftcheck.jacrev or ftcheck.hessian. Also, {NO_HOOKS_INSIDE}"
    ),
    messages.CAPTURED_TENSOR_WRITTEN: (
        "under a transform, a function may write only to its arguments and to tensors that it made. If this "
        f"is BatchNorm in training mode, {_PASS_BUFFERS}"
    ),
    messages.BATCHED_BATCH_NORM: (
        "BatchNorm in training mode cannot update one set of statistics from many examples at once: "
        + _PASS_BUFFERS
    ),
}


_NEEDS_PLAIN_AUTOGRAD = {
    messages.NO_SETUP_CONTEXT: "a custom Function with no setup_context",
    messages.REQUIRES_GRAD_REFUSED: "requires_grad_()",
    messages.NO_DATA_POINTER: "a read of a tensor's memory, such as .numpy(),",
    messages.NO_STRIDES: "a compressed sparse tensor",
}
_OWN_CHECKPOINTING = (
    "This is a model's own gradient checkpointing. Turn it off, with disable_input_require_grads() too, and "
    "use ftcheck.remat_modules."
)


def _for_plain_autograd(error: BaseException) -> str | None:
    what = next((what for words, what in _NEEDS_PLAIN_AUTOGRAD.items() if words in str(error)), None)
    if what is None:
        return None
    frames = list(traceback.walk_tb(error.__traceback__))
    own = [(f, line) for f, line in frames if not is_library(f.f_globals.get("__name__", ""))]
    site = Site(own[-1][0].f_code.co_filename, own[-1][1]) if own else user_site()
    last, modules = frames[-1][0], {frame.f_globals.get("__name__") for frame, _ in frames[-2:]}
    if "torch.utils.hooks" in modules:
        what = "a module with a backward hook"
    elif "setup_context" in what and "cls" in last.f_locals and last.f_code.co_name == "apply":
        name = last.f_locals["cls"].__name__  # torch 2.14 leaves no such frame
        what = f"the custom Function or op {name.removeprefix('GeneratedBackwardFor_')}"
    is_checkpointing = "torch.utils.checkpoint" in modules or any(
        "require_grad" in f.f_code.co_name for f, _ in own[-1:]
    )
    advice = "Wrap the function that uses it in ftcheck.from_autograd, or the solver in ftcheck.custom_root."
    return (
        f"at {site}, {what} cannot run under a transform. {_OWN_CHECKPOINTING if is_checkpointing else advice}"
    )


def _modules_behind(error: BaseException) -> list[str | None]:
    """Those that one of torch's errors has come through."""
    frames = () if isinstance(error, RematError) else traceback.walk_tb(error.__traceback__)
    return [frame.f_globals.get("__name__") for frame, _ in frames]


@contextmanager
def explaining_refusals() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError) as error:
        if functorch.current_level() and (name := control_flow_among(_modules_behind(error))):
            raise RematError(
                f"torch.{name} at {own_site(error)} cannot run under this transform. Use ftcheck.{name}."
            ) from error
        if functorch.current_level() and "torch.nn.attention.flex_attention" in _modules_behind(error):
            raise RematError(
                f"flex_attention at {own_site(error)} cannot run under a transform, and has only a first "
                "derivative, by .backward(). Use scaled_dot_product_attention, with the bias as its attn_mask."
            ) from error
        if type(error) is not RuntimeError:
            raise
        advice = next((advice for words, advice in _ADVICE.items() if words in str(error)), None)
        if advice is None and (not functorch.current_level() or (advice := _for_plain_autograd(error)) is None):
            raise
        raise RematError(advice) from error


@contextmanager
def explaining_streams() -> Iterator[None]:
    """Around a backward pass."""
    try:
        yield
    except NotImplementedError as error:
        if messages.NO_STORAGE not in str(error) or not torch.accelerator.is_available():
            raise
        raise RematError(
            "torch cannot pass a gradient from one device or stream to another while a torch.func transform is "
            "outside that backward pass. Keep the function on one device and stream. Or use .backward() "
            'over mode="reverse" for the outer derivative, a loop for vmap, and chunk_size=1 for jacrev.'
        ) from error


@contextmanager
def explaining_dtensors() -> Iterator[None]:
    """Around forward mode."""
    try:
        yield
    except NotImplementedError as error:
        if messages.NO_TANGENT_FOR_A_DTENSOR not in str(error):
            raise
        raise RematError(
            "torch has no forward mode for a DTensor, which jvp, hvp and hessian need. Use reverse mode twice, "
            "or pass its to_local() to ftcheck.shard_map."
        ) from error


@contextmanager
def explaining_escapes(name: str) -> Iterator[None]:
    """Around a rule that runs in the backward pass."""
    try:
        yield
    except RuntimeError as error:
        if messages.BRANCH_UNDER_VMAP in str(error):
            raise RematError(
                f"the backward of {name} branches on data under a vmap that cannot split there, such as "
                "jacrev's or one that has ended. Use torch.where."
            ) from error
        if not any(words in str(error) for words in (messages.ESCAPED_VMAP, "INTERNAL ASSERT")):
            raise
        raise RematError(
            f"the backward of {name} may close over a tensor of a vmap that has ended. Return that tensor from "
            "forward, as a residual."
        ) from error


def refuse_stand_in(_: object = None) -> NoReturn:
    raise RematError(
        "a tensor that was computed inside from_autograd has left it through a list or an attribute, and a "
        "derivative cannot follow it there. Return that tensor from the function, or detach it. Or else a "
        "custom Function calls .backward() in its own backward, as a reentrant checkpoint does: use "
        "ftcheck.remat in its place."
    )


def check_no_stand_ins(outputs: Sequence[Tensor]) -> None:
    """What `from_autograd` returns hides its graph, so a path into that graph has come some other way."""
    if (routing := find_mode(ExactLayers)) is not None and routing.stand_ins:
        nodes = all_nodes(map(functorch.data_of, outputs))
        if any(id(leaf_of(node)) in routing.stand_ins for node in nodes):
            refuse_stand_in()
