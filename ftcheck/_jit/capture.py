"""Trace a function on fake tensors, and refuse whatever a graph would freeze."""

import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import optree
import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from ftcheck._jit.failures import RunAsIs, Uncapturable
from ftcheck._jit.graph import LOCK
from ftcheck._jit.passes import nodes
from ftcheck._jit.passes.simplify import simplify
from ftcheck._jit.passes.zeros import fold_zeros
from ftcheck._jit.randomness import GeneratorChecks
from ftcheck._jit.signature import Meta
from ftcheck._jit.state.watch import traced_by
from ftcheck._program.program import Results
from ftcheck._tape import scopes
from ftcheck._torch import tracing
from ftcheck._torch.autograd import graph_task_id
from ftcheck._torch.dispatch import Bare, below_user_modes
from ftcheck._torch.functorch import data_of, down_to
from ftcheck._torch.messages import NO_NUMPY
from ftcheck._torch.overrides import custom_function_call
from ftcheck._util.sites import Site, is_library, user_site
from ftcheck._util.sizes import describe
from ftcheck.errors import RematError

_READS_MEMORY = (Tensor.data_ptr, Tensor.__dlpack__, Tensor.untyped_storage, Tensor.storage)
_READS_VALUES = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_NEEDS_VALUES = (
    "needs the values in a tensor, for a branch, a shape or a Python number, and those differ between calls"
)
_USE_A_MASK = "Use torch.where or a mask, or move it out of the jit."


class Capture:
    """One trace. Its inputs are made as they are met, since most are found in the function's state."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.fakes: list[Tensor] = []
        self.metas: list[Meta] = []
        self.inputs: list[fx.Node] = []
        self.has_custom_backward = False
        self.generators = GeneratorChecks(devices)
        self._failure: BaseException | None = None
        self._task = graph_task_id()
        self._forward_ended: fx.Node | None = None

    def new_input(self, meta: Meta) -> Tensor:
        with traced_by(None), down_to(0), Bare():
            self.fakes.append(fake := meta.empty().detach())
            self.inputs.append(self._newest())
            fake.requires_grad = meta.requires_grad
        self.metas.append(meta)
        self.generators.add_device(meta.device)
        return fake

    def end_forward(self) -> None:
        self._forward_ended = self._newest()

    def _newest(self) -> fx.Node:
        return next(reversed(self._graph.nodes))

    def fail(self, failure: BaseException) -> NoReturn:
        """The capture fails even if the function catches this, since it would not have seen it without jit."""
        self._failure = self._failure or failure
        raise failure

    def run(self, body: Callable[[], Results]) -> fx.GraphModule:
        """The graph has no inputs until `finish` says which."""

        def checked() -> Results:
            self._graph = tracing.graph_being_traced()
            self._graph.call_function(torch.ops.aten.zeros.default, ([],))  # so that there is a newest node
            with below_user_modes(_CheckOps(self)), _CheckCalls(self):
                results = body()
            if self._failure is not None:
                raise self._failure
            if any(fake.is_leaf and fake.grad is not None for fake in self.fakes):
                _refuse_grad(self)
            if any(map(tracing.is_real, results)):
                self.refuse_real(next(filter(tracing.is_real, results)))
            return results

        with LOCK, tracing.outside_everything(), self.generators.checking(), self._explaining():
            return tracing.trace(checked)

    def finish(self, module: fx.GraphModule, inputs: Sequence[fx.Node]) -> fx.Graph:
        """The simplified graph, as a function of these among the inputs."""
        graph, new, has_ended = fx.Graph(), {}, False
        for i, node in enumerate(inputs):
            new[node] = graph.placeholder(f"input_{i}")
            new[node].meta["val"] = node.meta["val"]
        for node in module.graph.nodes:
            if node not in new:
                new[node] = graph.node_copy(node, new.__getitem__)
                new[node].meta |= {nodes.AFTER_FORWARD: True} if has_ended else {}
            has_ended |= node is self._forward_ended
        return simplify(fold_zeros(graph))

    def refuse_real(self, tensor: Any) -> NoReturn:
        cause = f"the {describe(tensor)} used at {user_site()} comes from where jit cannot look for a newer one"
        self.fail(Uncapturable(cause, "Pass it in, or keep it in a variable, an attribute, a list or a dict."))

    def note(self, since: fx.Node, zeros: bool) -> None:
        """Label the nodes that one op has added."""
        notes: dict[str, Any] = {nodes.SITE: user_site()}
        flags = {
            nodes.IN_REGION: scopes.current_region() is not None,
            nodes.IN_BACKWARD: graph_task_id() != self._task,
            nodes.EXACT_ZERO: zeros,
        }
        notes |= {name: True for name, is_set in flags.items() if is_set}
        node = self._newest()
        while node is not since:
            node.meta |= notes
            node = node.prev

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except scopes.CannotVerify as error:
            raise RunAsIs(str(error), "Turn it off once it has passed.") from error
        except Exception as error:
            if self._failure is error or isinstance(error, RematError):
                raise
            if self._failure is not None:
                raise self._failure from error
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            if isinstance(error, tracing.NEEDS_DATA) or NO_NUMPY in str(error):
                raise Uncapturable(f"{_blame(error)} {_NEEDS_VALUES}", _USE_A_MASK) from error
            if frames[-1].f_globals.get("__name__", "").startswith(tracing.TRACER_MODULES):
                raise _tracer_failed(_blame(error), error) from error
            raise


def _tracer_failed(where: str, error: Exception) -> Uncapturable:
    words = next(iter(str(error).strip().splitlines()), "").rstrip(".")
    cause = f"torch's tracer failed at {where} with {type(error).__name__}: {words}"
    return Uncapturable(cause, "If that runs without jit, move it out of the jit.")


def _describe_stack(frames: Sequence[tuple[Any, int]]) -> str:
    """The user's last line, and the function of torch's that it called, if the fault is in there."""
    named = [(frame.f_globals.get("__name__") or "ftcheck", frame.f_code, line) for frame, line in frames]
    last = max((i for i, (module, _, _) in enumerate(named) if not is_library(module)), default=None)
    site = user_site() if last is None else Site(named[last][1].co_filename, named[last][2])
    inner = [each for each in named[last or 0 :] if each[0].startswith("torch.")]
    inside = [each for each in inner if each[0].startswith(("torch.nn", "torch.optim", "torch.distributions"))]
    operators = [each for each in inner if each[0].startswith(tracing.OPERATOR_MODULES)]
    culprit = next((each for each in (*inside[::-1], *operators) if not each[1].co_name.startswith("_")), None)
    culprit = culprit or next(reversed(inside), None)
    if culprit is None or culprit[1].co_name in ("_call_impl", "_wrapped_call_impl"):
        return str(site)
    return f"torch's own {culprit[1].co_name} ({culprit[1].co_filename}:{culprit[2]}), called from {site},"


def _blame(error: BaseException | None = None) -> str:
    above = list(traceback.walk_stack(inspect.currentframe()))[::-1]
    return _describe_stack(above if error is None else list(traceback.walk_tb(error.__traceback__)))


def _refuse_grad(capture: Capture) -> NoReturn:
    cause = "fn uses the .grad of a tensor from outside, which a graph does not have"
    capture.fail(Uncapturable(cause, "Pass and return gradients."))


class _CheckOps(tracing.OnRealTensors):
    """Sits just above the tracer, and sees each op that is not a replay."""

    def __init__(self, capture: Capture) -> None:
        super().__init__(capture.refuse_real)
        self._capture = capture

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        capture, zeros = self._capture, op is tracing.EFFICIENT_ZEROS
        since = capture._newest()  # noqa: SLF001
        with traced_by(None):
            try:
                capture.generators.before_op(op, args, kwargs or {})
                result = super().__torch_dispatch__(
                    torch.ops.aten.zeros.default if zeros else op, types, args, kwargs
                )
            except Uncapturable as failure:
                capture.fail(failure)
            except tracing.NEEDS_DATA:
                capture.fail(Uncapturable(f"{_blame()} {_NEEDS_VALUES}", _USE_A_MASK))
            except (RuntimeError, AssertionError) as error:
                capture.fail(_tracer_failed(f"{op}, in {_blame()}", error))
            capture.note(since, zeros)
        return result


class _CheckCalls(TorchFunctionMode):
    """For the reads and writes that are no op."""

    def __init__(self, capture: Capture) -> None:
        super().__init__()
        self._capture = capture

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        capture, attribute = self._capture, getattr(func, "__self__", None)
        is_input = lambda: any(args[0] is fake for fake in capture.fakes)
        if attribute is Tensor.grad and is_input():
            _refuse_grad(capture)
        elif attribute in (Tensor.data, Tensor.requires_grad) and func.__name__ == "__set__":
            if attribute is Tensor.data or (is_input() and args[1] != args[0].requires_grad):
                cause = f"{user_site()} assigns to a tensor's .{attribute.__name__}, which a graph cannot do"
                capture.fail(
                    Uncapturable(cause, "Use copy_() under torch.no_grad(), or move it out of the jit.")
                )
        elif func in _READS_MEMORY and _is_called_by_the_user():
            cause = f"{user_site()} takes the address of a tensor, and a graph cannot see what is done there"
            capture.fail(Uncapturable(cause, "Wrap that kernel in a torch.library.custom_op."))
        elif func in _READS_VALUES or func in _FROM_DATA:
            given = (
                args[:1] if func in _READS_VALUES else [each for each in args if type(each) in (list, tuple)]
            )
            for tensor in (each for each in optree.tree_leaves(given) if isinstance(each, Tensor)):
                if tracing.is_real(data_of(tensor)):
                    capture.refuse_real(tensor)
                if not tracing.is_constant(data_of(tensor)) or func is not Tensor.tolist:
                    capture.fail(Uncapturable(f"{_blame()} {_NEEDS_VALUES}", _USE_A_MASK))
        elif func in (Tensor.register_hook, Tensor.retain_grad, custom_function_call):
            capture.has_custom_backward = True
            if func is not custom_function_call and is_input() and _is_called_by_the_user():
                capture.fail(RunAsIs(f"{user_site()} hooks a tensor from outside", "Do that outside the jit."))
        elif func is Tensor.storage_offset and is_input() and _is_called_by_the_user():
            capture.fail(RunAsIs(f"{user_site()} reads the offset of an argument", "Pass it in as a number."))
        return func(*args, **(kwargs or {}))


def _is_called_by_the_user() -> bool:
    """Whether the torch call that the modes are handling came from outside torch and ftcheck."""
    on_the_way = ("__torch_function__", "handle_torch_function", "__dlpack__", "storage", "_is_called_by_the_user")
    callers = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    caller = next(frame for frame in callers if frame.f_code.co_name not in on_the_way)
    return not is_library(caller.f_globals.get("__name__") or "")
