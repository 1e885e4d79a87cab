"""The running statistics of norm layers in ordinary ops. torch's kernels treat them as constants."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ftcheck._rules.forms import norms
from ftcheck._rules.forms.precision import wide
from ftcheck._rules.routing import ExactLayers
from ftcheck._torch.overrides import body_of, find_mode

_FORMS = {torch.batch_norm: norms.batch_norm, torch.instance_norm: norms.instance_norm}
_ARGUMENTS = 9  # which both kernels take, in the same order


def _statistics(x: Tensor, is_per_instance: bool) -> tuple[Tensor, Tensor]:
    """The mean and the unbiased variance of each channel."""
    dims = [*([] if is_per_instance else [0]), *range(2, x.dim())]
    mean = x.mean(dims, keepdim=True)
    variance = (x - mean).square().sum(dims, keepdim=True) / (x.numel() // mean.numel() - 1)
    return mean.mean(0).flatten(), variance.mean(0).flatten()


class FollowsStatistics(TorchFunctionMode):
    """Gives running statistics their derivatives, both where they are updated and where they are used."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func in (F.batch_norm, F.instance_norm):
            with self:
                return body_of(func)(*args, **(kwargs or {}))
        if func not in _FORMS or len(args) != _ARGUMENTS or args[3] is None or args[4] is None:
            return func(*args, **(kwargs or {}))
        x, weight, bias, *running, is_training, momentum, eps, cudnn_enabled = args
        if not is_training:
            is_routed = find_mode(ExactLayers) is not None  # which makes this choice itself
            return (func if is_routed or not any(map(norms.has_a_derivative, running)) else _FORMS[func])(*args)
        result = func(x, weight, bias, None, None, True, momentum, eps, cudnn_enabled)
        if x.numel():
            for average, new in zip(running, _statistics(wide(x), func is torch.instance_norm), strict=True):
                average.copy_((1 - momentum) * wide(average.clone()) + momentum * new)
        return result
