"""Errors from torch.func whose words do not say what to do, in words that do."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ftcheck._tape.stack import NO_HOOKS_INSIDE
from ftcheck._torch import messages
from ftcheck.errors import RematError

_PASS_BUFFERS = (
    "pass the buffers as an argument, as in grad(lambda params, buffers: functional_call(model, (params, "
    "buffers), x).sum())(params, buffers), and under vmap give each example its own copy. Or call "
    "model.eval(), or torch.func.replace_all_batch_norm_modules_(model)."
)
_ADVICE = {
    messages.HOOKS_REFUSED: (
        "torch.func's grad, vjp, jacrev and hessian cannot start inside remat: use ftcheck.grad, "
        f"ftcheck.vjp, ftcheck.jacrev or ftcheck.hessian. Also, {NO_HOOKS_INSIDE}"
    ),
    messages.NO_SETUP_CONTEXT: (
        "a custom autograd.Function needs a setup_context method to run under a transform. If it is a "
        "reentrant checkpoint, such as a model's own gradient checkpointing, turn that off and use "
        "ftcheck.remat_modules."
    ),
    messages.REQUIRES_GRAD_REFUSED: (
        "requires_grad_() cannot be called under a transform. If a model's own gradient checkpointing does "
        "so, turn that off, with disable_input_require_grads() too, and use ftcheck.remat_modules."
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


@contextmanager
def explaining_refusals() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        advice = next((advice for words, advice in _ADVICE.items() if words in str(error)), None)
        if advice is None or type(error) is not RuntimeError:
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
