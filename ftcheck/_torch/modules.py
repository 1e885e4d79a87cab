"""A module that stands in for another without showing in its parameters' names."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ftcheck._torch.lookup import private

private("torch.nn:Module._apply")
private("torch.nn:Module._load_from_state_dict")

_SHARED = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")


class StandIn(nn.Module):
    """Shares all state with `__wrapped__`, so that `functional_call` on either reaches both."""

    __wrapped__: nn.Module

    def __init__(self, module: nn.Module) -> None:
        vars(self).update(vars(nn.Module()))  # nn.Module.__init__ would reset `module.training`
        vars(self).update({name: getattr(module, name) for name in _SHARED}, __wrapped__=module)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "__wrapped__" not in vars(self):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    @property
    def training(self) -> bool:
        return self.__wrapped__.training

    @training.setter
    def training(self, mode: bool) -> None:
        self.__wrapped__.training = mode

    def train(self, mode: bool = True) -> "StandIn":
        self.__wrapped__.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.__wrapped__._load_from_state_dict(*args, **kwargs)

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> "StandIn":
        self.__wrapped__._apply(fn, recurse)
        return self
