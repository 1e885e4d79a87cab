"""How code that Taylor mode cannot follow makes it give way to nested jvps."""

from typing import NoReturn

from torch.overrides import TorchFunctionMode

from ftcheck._torch.overrides import innermost_function_mode


class GivesWay(BaseException):
    """It is no `Exception`, so that the function cannot catch it."""


class YieldingMode(TorchFunctionMode):
    """All that the rest of ftcheck needs to know of Taylor mode."""

    def give_way(self) -> NoReturn:
        raise GivesWay(self)


def in_taylor_mode() -> bool:
    return innermost_function_mode(YieldingMode) is not None


def leave_taylor_mode() -> None:
    """If it is active, its function is called again without it, and this does not return."""
    if (mode := innermost_function_mode(YieldingMode)) is not None:
        mode.give_way()
