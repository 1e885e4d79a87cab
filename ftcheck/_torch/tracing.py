"""Fake tensors, which have shapes and no data, and the tracer and compiler that work from them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import optree
import torch
from torch import Tensor

from ftcheck._torch import private
from ftcheck._torch.dispatch import Mode, below_user_modes

FakeTensor = private("torch._subclasses.fake_tensor:FakeTensor")
_FakeTensorMode = private("torch._subclasses.fake_tensor:FakeTensorMode")

# What an op raises when its result's value or shape cannot be known without the data.
NEEDS_DATA: tuple[type[Exception], ...] = (
    private("torch._subclasses.fake_tensor:DataDependentOutputException"),
    private("torch._subclasses.fake_tensor:DynamicOutputShapeException"),
)


class OnRealTensors(Mode):
    """Passes each real tensor that reaches an op through `replace`."""

    def __init__(self, replace: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._replace = replace

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        arguments: Any = args, kwargs or {}
        if op is not torch.ops.aten.lift_fresh.default or not args[0].untyped_storage().resizable():
            is_real = lambda each: (
                type(each) is not FakeTensor and isinstance(each, Tensor) and not each.is_meta
            )
            arguments = optree.tree_map(lambda each: self._replace(each) if is_real(each) else each, arguments)
        return op(*arguments[0], **arguments[1])


@contextmanager
def fake_tensors() -> Iterator[None]:
    """No op inside touches real data. Left alone, the fake mode would run some, such as `counter.add_(1)`."""
    with (
        _FakeTensorMode(allow_non_fake_inputs=True) as mode,
        below_user_modes(OnRealTensors(mode.from_tensor)),
    ):
        yield


def trace(fn: Callable[..., Any], tensors: Sequence[Tensor]) -> torch.fx.GraphModule:
    """The aten ops that `fn` runs on fake tensors like these."""
    make_fx = private("torch.fx.experimental.proxy_tensor:make_fx")  # slow to import
    mode = _FakeTensorMode()
    traced: torch.fx.GraphModule = make_fx(fn, tracing_mode="fake")(*map(mode.from_tensor, tensors))
    return traced


def inductor(graph: torch.fx.GraphModule, tensors: Sequence[Tensor]) -> Callable[..., Any]:
    """Raises FileNotFoundError if there is no C++ compiler."""
    compile_graph, no_compiler = (
        private("torch._inductor:compile"),
        private("torch._inductor.exc:InvalidCxxCompiler"),
    )
    try:
        compiled: Callable[..., Any] = compile_graph(graph, list(tensors))
    except Exception as error:
        if no_compiler.__name__ in f"{type(error).__name__} {error}":
            raise FileNotFoundError from error
        raise
    return compiled
