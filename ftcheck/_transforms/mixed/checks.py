"""Notice that a function has changed between its two calls, from a few numbers that each gives."""

import math
from collections import deque
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ftcheck._torch import functorch
from ftcheck._torch.dispatch import Bare, is_tracing
from ftcheck._transforms.mixed.calls import refuse_changed

_pending: deque[tuple[Tensor, torch.Event]] = deque(maxlen=64)  # verdicts on their way from a device


def fingerprint(value: Tensor, gradients: Sequence[Tensor]) -> Tensor:
    sizes = [
        torch.linalg.vector_norm(gradient.detach()).to(value.device)
        for gradient in gradients
        if not gradient.is_sparse
    ]
    return torch.stack([value.detach(), *sizes])


def compare(first: Tensor, second: Tensor, dtypes: Iterable[torch.dtype], may_wait: bool) -> Tensor | None:
    """Raise if they differ. If that means waiting for a device, return whether they do, and raise later."""
    if is_tracing():
        return None  # there are no values, and both calls were made within one capture
    # The second call may use other kernels, so it agrees only up to rounding.
    eps = max(torch.finfo(dtype).eps for dtype in (first.dtype, *dtypes) if dtype.is_floating_point)
    scale = first.abs() + second.abs() + 1e-2 * first.abs().max()
    floor = min(64 * torch.finfo(first.dtype).eps, 2**-8)  # for a value that cancels to zero
    differs = ((first - second).abs() > math.sqrt(eps) * scale + floor).any()
    data = functorch.data_of(differs)
    with Bare():
        if data.is_cuda and not may_wait:
            verdict, arrival = data.any().to("cpu", non_blocking=True), torch.Event(data.device)
            arrival.record(torch.accelerator.current_stream(data.device))
            _pending.append((verdict, arrival))
            return differs
        if not data.is_meta and data.any():
            refuse_changed("its value or its gradient was not what it had been")
    return None


def raise_for_earlier_calls() -> None:
    with Bare():
        while _pending and _pending[0][1].query():
            if _pending.popleft()[0]:
                _pending.clear()
                refuse_changed("in an earlier step its result had changed, so that step's gradient is NaN")
