"""Fake tensors, which have shapes and no data, and the tracer and compiler that work from them."""

import inspect
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from itertools import islice
from typing import Any

import optree
import torch
from torch import Tensor, UntypedStorage, fx, nn

from ftcheck._torch import private
from ftcheck._torch.autograd import ban_lifted, hooks_removed
from ftcheck._torch.dispatch import Mode, as_in_a_new_thread, below_user_modes, is_tracing
from ftcheck._torch.functorch import down_to
from ftcheck._torch.overrides import no_function_modes
from ftcheck._torch.tensors import FakeTensor

_FakeTensorMode = private("torch._subclasses.fake_tensor:FakeTensorMode")
_no_dispatch_modes = private("torch.utils._python_dispatch:_disable_current_modes")
_PROXIES = "torch.fx.experimental.proxy_tensor"  # slow to import

_OF_A_FAKE = re.compile(r"_?fake_\w+|_\w+_memo\w*|constant|real_tensor|pytype|dispatch_keys")
_LITERALS = torch.ops.aten.lift_fresh.default, torch.ops.aten.lift_fresh_copy.default  # from `torch.tensor`

EFFICIENT_ZEROS = private("torch:ops.aten._efficientzerotensor.default")
MODULE_TABLES = ("_parameters", "_buffers")  # the attributes in which a module keeps its tensors
TRACER_MODULES = ("torch._dynamo", "torch._subclasses", "torch._higher_order_ops", "torch.fx")
PATCHING_MODULE = "torch.fx._symbolic_trace"
OPERATOR_MODULES = "torch._higher_order_ops"

# What an op raises when its result's value or shape cannot be known without the data.
NEEDS_DATA: tuple[type[Exception], ...] = (
    private("torch._subclasses.fake_tensor:DataDependentOutputException"),
    private("torch._subclasses.fake_tensor:DynamicOutputShapeException"),
)


class OnRealTensors(Mode):
    """Passes each real tensor that reaches an op through `replace`, unless it has a stand-in."""

    def __init__(self, replace: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._replace = replace
        self.stand_ins: dict[int, Tensor] = {}  # by the id of a tensor that its owner keeps alive

    def _replaced(self, leaf: Any) -> Any:
        if id(leaf) in self.stand_ins:
            return self.stand_ins[id(leaf)]
        return self._replace(leaf) if is_real(leaf) else leaf

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        arguments: Any = args, kwargs or {}
        if op not in _LITERALS or not args[0].untyped_storage().resizable():
            arguments = optree.tree_map(self._replaced, arguments)
        return op(*arguments[0], **arguments[1])


def is_real(value: object) -> bool:
    return type(value) is not FakeTensor and isinstance(value, Tensor) and not value.is_meta


def is_constant(fake: Any) -> bool:
    """Whether its values are known, as after `torch.tensor(2.0)`."""
    return getattr(fake, "constant", None) is not None


def is_parameter(tensor: Tensor) -> bool:
    return type(tensor) is nn.Parameter or "_is_param" in vars(tensor)


def pose_as_parameter(tensor: Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` true."""
    if not is_parameter(tensor):
        vars(tensor)["_is_param"] = True


def attributes_of(tensor: Tensor) -> tuple[str, ...]:
    """The names of the attributes that were set on it."""
    if not vars(tensor):
        return ()
    is_torchs = lambda name: name == "_is_param" or (type(tensor) is FakeTensor and _OF_A_FAKE.fullmatch(name))
    return tuple([name for name in vars(tensor) if not is_torchs(name)])


def generator_id(generator: Any) -> int:
    """The same for every Python object that the dispatcher makes for one generator."""
    return int(generator._cdata)


@contextmanager
def fake_tensors() -> Iterator[None]:
    """No op inside touches real data. Left alone, the fake mode would run some, such as `counter.add_(1)`."""
    with (
        _FakeTensorMode(allow_non_fake_inputs=True) as mode,
        below_user_modes(OnRealTensors(mode.from_tensor)),
    ):
        yield


@contextmanager
def outside_everything() -> Iterator[None]:
    """No transform, mode, hook or autocast from around reaches inside, and nothing inside can spoil them."""
    with (
        down_to(0),
        no_function_modes(),
        _no_dispatch_modes(),
        hooks_removed(),
        ban_lifted(),
        as_in_a_new_thread(),
        torch.inference_mode(False),  # this turns both modes of autograd on
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


@contextmanager
def _as_a_compiler() -> Iterator[None]:
    """Have `torch.compiler.is_compiling` say so, as `torch.export` does when it traces without Dynamo.

    Libraries then take no shortcut that reads a tensor's values. They cannot see a fake under a transform.
    """
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def trace(fn: Callable[[], Any]) -> fx.GraphModule:
    """The aten ops that `fn` runs, on fake tensors that it makes."""
    with _FakeTensorMode(), _as_a_compiler():
        traced: fx.GraphModule = private(f"{_PROXIES}:make_fx")(fn)()
    return traced


def _proxy_mode() -> Any:
    return private(f"{_PROXIES}:get_proxy_mode")()


def graph_being_traced() -> fx.Graph:
    graph: fx.Graph = _proxy_mode().tracer.graph
    return graph


def node_of(fake: Tensor) -> fx.Node:
    """The node of the running trace that has given it."""
    node: fx.Node = private(f"{_PROXIES}:get_proxy_slot")(fake, _proxy_mode().tracer).proxy.node
    return node


def fake_of(node: fx.Node) -> Tensor:
    """A tensor that stands for this node of the running trace."""
    tracer, fake = _proxy_mode().tracer, node.meta["val"]
    private(f"{_PROXIES}:track_tensor_tree")(fake, fx.Proxy(node, tracer), constant=None, tracer=tracer)
    return fake  # type: ignore[no-any-return]


INPUT = "ftcheck_input"  # in `node.meta`, where a capture has made the fake of a tensor from outside


def storages_from_now_on() -> Callable[[], set[UntypedStorage]]:
    """A function that gives those that the trace has made since, but for the inputs that a capture meets."""
    graph, count = graph_being_traced(), len(graph_being_traced().nodes)

    def made() -> set[UntypedStorage]:
        is_new: dict[UntypedStorage, bool] = {}
        for at, node in enumerate(graph.nodes):
            if isinstance(value := node.meta.get("val"), Tensor):
                storage = value.untyped_storage()
                is_new[storage] = is_new.get(storage, at >= count) and INPUT not in node.meta
        return set(filter(is_new.__getitem__, is_new))

    return made


expects_errors = ContextVar("expects_errors", default=False)


@contextmanager
def errors_are_expected() -> Iterator[None]:
    """Inside, an op that raises does not end a capture."""
    token = expects_errors.set(True)
    try:
        yield
    finally:
        expects_errors.reset(token)


REPLAY = "ftcheck_replay"  # in `node.meta`


def marking_replays() -> AbstractContextManager[None]:
    """Mark the nodes that are traced meanwhile, if any."""
    mode = _proxy_mode() if is_tracing() else None
    return nullcontext() if mode is None else _marking_replays(mode.tracer.graph)


@contextmanager
def _marking_replays(graph: fx.Graph) -> Iterator[None]:
    count = len(graph.nodes)
    yield
    for node in islice(reversed(graph.nodes), len(graph.nodes) - count):
        node.meta[REPLAY] = True


_CONTROL_FLOW = {f"{OPERATOR_MODULES}.{name}": name for name in ("cond", "while_loop")}


def node_of_torchs_loop() -> Any:
    """The autograd node of the `torch.while_loop` whose forward pass is running, if there is one."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        is_a_forward = frame.f_code.co_name == "forward"
        if is_a_forward and control_flow_among([frame.f_globals.get("__name__")]) == "while_loop":
            return frame.f_locals.get("ctx")
    return None


def control_flow_among(modules: Iterable[str | None]) -> str | None:
    """The name of torch's own `cond` or `while_loop`, if one of these modules is its home."""
    return next(filter(None, map(_CONTROL_FLOW.get, modules)), None)  # type: ignore[arg-type]
