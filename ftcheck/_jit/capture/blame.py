"""Say why a trace failed, and at whose line."""

import inspect
import traceback
from types import FrameType

from ftcheck._guard.failures import Uncapturable
from ftcheck._torch.compilers import tracing
from ftcheck._torch.messages import NO_NUMPY
from ftcheck._util.sites import Site, is_library, own_site, user_site

_LAYERS = ("torch.nn", "torch.optim", "torch.distributions")


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or "ftcheck"


def _where(error: BaseException | None) -> str:
    """The user's last line, and the function of torch's that it called, if the fault lies in there."""
    here = list(traceback.walk_stack(inspect.currentframe()))[::-1]
    stack = here + list(traceback.walk_tb(error.__traceback__)) if error else here
    users = [i for i, (frame, _) in enumerate(stack) if not is_library(_module(frame))]
    if not users:
        return str(user_site())
    (frame, line), *below = stack[users[-1] :]
    site = Site(frame.f_code.co_filename, line)
    layers = [caller for caller in reversed(below) if _module(caller[0]).startswith(_LAYERS)]
    operators = [caller for caller in below if _module(caller[0]).startswith(tracing.OPERATOR_MODULES)]
    for frame, line in (*layers, *operators):
        if not frame.f_code.co_name.startswith("_"):
            return (
                f"torch's own {frame.f_code.co_name} ({frame.f_code.co_filename}:{line}), called from {site},"
            )
    return str(site)


def needs_values(error: BaseException | None = None) -> Uncapturable:
    return Uncapturable(
        f"{_where(error)} needs the values in a tensor, for a branch, a shape or a Python number, and a "
        "capture has none",
        "Use ftcheck.cond, ftcheck.while_loop, torch.where or a mask, or move it out of the jit.",
    ).at(own_site(error))


def tracer_failed(error: Exception, op: object = None) -> Uncapturable:
    words = next(iter(str(error).strip().splitlines()), "").rstrip(".")
    cause = f"torch's tracer failed at {f'{op}, in ' if op else ''}{_where(error)} with {type(error).__name__}"
    return Uncapturable(f"{cause}: {words}", "If that runs without jit, move it out of the jit.").at(
        own_site(error)
    )


def of_torchs_control_flow(error: BaseException | None = None) -> Uncapturable | None:
    """The failure to report if the trace is inside `torch.cond` or `torch.while_loop`."""
    frames = traceback.walk_tb(error.__traceback__) if error else traceback.walk_stack(inspect.currentframe())
    if (name := tracing.control_flow_among(_module(frame) for frame, _ in frames)) is None:
        return None
    return Uncapturable(f"torch.{name} has no graph here", f"Use ftcheck.{name}.").at(own_site(error))


def explained(error: Exception) -> Uncapturable | None:
    """None if it is the function's own error."""
    if failure := of_torchs_control_flow(error):
        return failure
    if isinstance(error, tracing.NEEDS_DATA) or NO_NUMPY in str(error):
        return needs_values(error)
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return tracer_failed(error) if _module(frame).startswith(tracing.TRACER_MODULES) else None
