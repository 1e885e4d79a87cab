"""The two modes that look at each op and each torch call of a trace."""

from collections.abc import Callable, Sequence
from types import MethodWrapperType
from typing import Any, NoReturn

import optree
import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from ftcheck._graph.passes import nodes
from ftcheck._graph.passes.nodes import newest
from ftcheck._guard.code.frames import traced_by
from ftcheck._guard.failures import Uncapturable
from ftcheck._jit.capture import blame
from ftcheck._jit.capture.generators import GeneratorChecks
from ftcheck._rules.picks import Picks
from ftcheck._tape import scopes
from ftcheck._tape.ops.settings import all_flags
from ftcheck._tape.tape import results_of
from ftcheck._torch import ops
from ftcheck._torch.autograd import graph_task_id
from ftcheck._torch.compilers import tracing
from ftcheck._torch.distributed import is_collective
from ftcheck._torch.functorch import data_of
from ftcheck._torch.ops import aten
from ftcheck._util.sites import is_called_by_the_user, user_site
from ftcheck._util.sizes import describe

Fail = Callable[[BaseException], NoReturn]

_READS_MEMORY = (Tensor.data_ptr, Tensor.__dlpack__, Tensor.untyped_storage, Tensor.storage)
_READS_VALUES = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_PRINTS = (Tensor.__format__, Tensor.__repr__)
_REQUIRES_GRAD = vars(Tensor.__base__)["requires_grad"].__get__
_HOOKS = (Tensor.register_hook, Tensor.retain_grad)
_UNLIKE_IN_A_FAKE = (*_HOOKS, Tensor.storage_offset, Tensor.is_leaf, Tensor.grad_fn, Tensor.retains_grad)


def out_of_sight(tensor: Any) -> Uncapturable:
    return Uncapturable(
        f"the {describe(tensor)} used at {user_site()} comes from where jit cannot look for a newer one",
        "Pass it in, or keep it in a variable, an attribute, a list or a dict.",
    )


def uses_grad() -> Uncapturable:
    cause = f"at {user_site()}, fn uses the .grad of a tensor from outside, which a graph does not have"
    return Uncapturable(cause, "Pass and return gradients.")


class CheckOps(tracing.OnRealTensors):
    """Sits just above the tracer, where it sees each op that is not a replay, and labels its nodes."""

    def __init__(
        self, graph: fx.Graph, generators: GeneratorChecks, picks: Picks, fail: Fail, checks_flags: bool
    ) -> None:
        super().__init__(lambda tensor: fail(out_of_sight(tensor)))
        self._graph, self._generators, self._picks, self._fail = graph, generators, picks, fail
        self._passes = {graph_task_id(): 0}  # the backward passes that have started inside, by their tasks
        self._flags = [(switch.get, switch.get()) for switch in all_flags() if checks_flags]

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if args and args[0] is None and ops.is_attention_backward(op):  # its fake kernel would invent gradients
            return ops.no_results(op)
        if is_collective(op):
            cause = f"{user_site()} calls one of torch.distributed's collectives, which a graph cannot hold"
            self._fail(Uncapturable(cause, "Use ftcheck.psum and its kin, or call it outside the jit."))
        if any(get() != value for get, value in self._flags):
            cause = (
                f"before {user_site()}, fn sets the default dtype or a backend flag, which a graph would not"
            )
            self._fail(Uncapturable(cause, "Set it around the call."))
        if self._picks:
            self._picks.check_uses((args, kwargs))
        before, is_zero = newest(self._graph), op is tracing.EFFICIENT_ZEROS
        with traced_by(None):
            try:
                self._generators.before_op(op, args, kwargs or {})
                output = super().__torch_dispatch__(aten.zeros.default if is_zero else op, types, args, kwargs)
            except Uncapturable as failure:
                self._fail(failure)
            except tracing.NEEDS_DATA:
                self._fail(blame.needs_values())
            except (RuntimeError, AssertionError) as error:
                if tracing.expects_errors.get():
                    raise
                self._fail(blame.tracer_failed(error, op))
            if any(result is not None and result.layout is not torch.strided for result in results_of(output)):
                self._fail(Uncapturable(f"{op} at {user_site()} makes a sparse tensor", "Use a dense one."))
            self._label(before, is_zero)
        return output

    def _label(self, since: fx.Node, is_zero: bool) -> None:
        flags = {
            nodes.IN_REGION: scopes.current_region() is not None,
            nodes.IN_BACKWARD: self._passes.setdefault(graph_task_id(), len(self._passes)),
            nodes.EXACT_ZERO: is_zero,
        }
        labels = {nodes.SITE: user_site(), **{name: value for name, value in flags.items() if value}}
        node = newest(self._graph)
        while node is not since:
            node.meta |= labels
            node = node.prev


class CheckCalls(TorchFunctionMode):
    """For the reads and writes that are no op."""

    def __init__(self, inputs: Sequence[Tensor], fail: Fail) -> None:
        super().__init__()
        self._inputs, self._fail = inputs, fail
        self.differentiated: list[Tensor] = []  # what `torch.autograd.grad` was asked for
        self.answers: list[bool] = []  # to each time that the user's code has read a `requires_grad`
        self.earlier_answers: Sequence[bool] = ()  # a derivative tracks other tensors, yet must branch alike

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad and is_called_by_the_user():
            self.differentiated += args[1]
        if (failure := self.check(func, args)) is not None:
            self._fail(failure)
        result = func(*args, **(kwargs or {}))
        if func == _REQUIRES_GRAD and is_called_by_the_user():
            count = len(self.answers)
            self.answers.append(
                result := self.earlier_answers[count] if count < len(self.earlier_answers) else result
            )
        return result

    def check(self, func: Any, args: Sequence[Any]) -> BaseException | None:
        attribute: Any = func.__self__ if type(func) is MethodWrapperType else None
        is_input = lambda: any(args[0] is tensor for tensor in self._inputs)
        if attribute is Tensor.grad and is_input():
            return uses_grad()
        if attribute is Tensor.data and func.__name__ == "__set__":
            cause = f"{user_site()} assigns to a tensor's .data, which a graph cannot do"
            return Uncapturable(cause, "Use copy_() under torch.no_grad(), or move it out of the jit.")
        if func in _READS_MEMORY and is_called_by_the_user():
            cause = f"{user_site()} takes the address of a tensor, and a graph cannot see what is done there"
            return Uncapturable(cause, "Wrap that kernel in a torch.library.custom_op.")
        if (attribute or func) in _UNLIKE_IN_A_FAKE and is_input() and is_called_by_the_user():
            cause = f"{user_site()} uses {(attribute or func).__name__} on a tensor from outside"
            return Uncapturable(cause, "Move that out of the jit.")
        if func in _PRINTS and is_called_by_the_user():
            return Uncapturable(
                f"{user_site()} prints the values in a tensor", "Return it, and print it outside."
            )
        if func in _READS_VALUES or func in _FROM_DATA:
            given: Any = (
                args[:1] if func in _READS_VALUES else [arg for arg in args if type(arg) in (list, tuple)]
            )
            for data in (data_of(leaf) for leaf in optree.tree_leaves(given) if isinstance(leaf, Tensor)):
                if tracing.is_real(data):
                    return out_of_sight(data)
                if func is not Tensor.tolist or not tracing.is_constant(data):
                    return blame.needs_values()
        return None
