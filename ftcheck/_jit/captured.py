"""The first capture of a function: what it reads and writes, what it returns, and its plain graph."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ftcheck._jit.capture import Capture
from ftcheck._jit.failures import RunAsIs, Uncapturable
from ftcheck._jit.graph import graph_of
from ftcheck._jit.passes import nodes
from ftcheck._jit.signature import atom_key, is_plain, meta_of, signature_of
from ftcheck._jit.state.guard import Guard
from ftcheck._jit.state.walk import Reads
from ftcheck._jit.state.watch import Watch, current_watch, holds_a_fake
from ftcheck._program.program import Results
from ftcheck._torch import tracing
from ftcheck._torch.functorch import unwrap_dead
from ftcheck._util.state import Precision
from ftcheck._util.trees import Flat
from ftcheck.errors import RematError


class Settings(NamedTuple):
    """The state of torch that a function is called in."""

    grad_enabled: bool
    precision: Precision
    device: torch.device

    @classmethod
    def now(cls) -> "Settings":
        return cls(torch.is_grad_enabled(), Precision(), torch.get_default_device())

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as exits:
            exits.enter_context(torch.set_grad_enabled(self.grad_enabled))
            exits.enter_context(self.precision.restored())
            if self.device != torch.get_default_device():
                exits.enter_context(self.device)
            yield


class Arguments:
    """The arguments of a call. The function and the leaves that are not plain values are its `roots`."""

    def __init__(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.flat = flat = Flat((args, kwargs), "")
        self.tensors = [unwrap_dead(each) for each in flat.tensors]
        self.roots, self._root_indices, self.key = [fn], [], [flat.spec]
        for index, leaf in enumerate(flat.leaves):
            key = Tensor if issubclass(type(leaf), Tensor) else atom_key(leaf)
            self.key.append(key or type(leaf))
            if key is None:
                self._check_hashable(index)
                self.roots.append(leaf)
                self._root_indices.append(index)

    def _check_hashable(self, index: int) -> None:
        if (cls := type(self.flat.leaves[index])).__hash__ is None:
            path = self.flat.path(index).replace("[0]", "args", 1) if self.flat.path(index)[1] == "0" else None
            path = path or self.flat.path(index).replace("[1]", "kwargs", 1)
            raise Unfit(f"jit: {path} must be a tensor, a pytree or hashable, got {cls.__name__}")

    def drop_values(self) -> "Arguments":
        self.flat.drop_tensors()
        for index in self._root_indices:
            self.flat.leaves[index] = None
        self.tensors, self.roots = [], []
        return self

    def rebuild(self, tensors: Sequence[Tensor], roots: Sequence[Any]) -> tuple[Any, Any]:
        leaves = list(self.flat.leaves)
        for index, root in zip(self._root_indices, roots[1:], strict=True):
            leaves[index] = root
        args, kwargs = self.flat.rebuild(tensors, leaves)
        return args, kwargs


class Unfit(TypeError):
    """An argument or a result that a graph cannot pass."""


def _reached_by_autograd(results: Sequence[Tensor]) -> tuple[set[int], bool]:
    """The ids of the leaves that get a gradient, and whether some node on the way is a custom Function's."""
    seen, stack = set(), [each.grad_fn for each in results]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [after for after, _ in node.next_functions]
    is_custom = any(isinstance(node, torch.autograd.function.FunctionCtx) for node in seen)
    return {id(node.variable) for node in seen if hasattr(node, "variable")}, is_custom


class Captured:
    """What all calls share whose arguments and state no executed line could tell apart.

    A call's *tensors* are those in its arguments, then those that its guard finds. The program's inputs are
    the distinct ones that some op touches. Its results are the outputs that are not among the tensors, then
    the new values of the inputs that it writes.
    """

    def __init__(self, arguments: Arguments, backend: str, tracked: list[Tensor]) -> None:
        """`tracked` gets the tensors that need a gradient as they are met, so also if the capture fails."""
        self.backend, self.settings, self.reads = backend, Settings.now(), Reads()
        self._capture = capture = Capture(each.device for each in arguments.tensors)
        self._fakes: dict[int, tuple[Tensor, int]] = {}  # by the id of a tensor: it, and the index of its fake
        self._tracked = tracked
        module = capture.run(lambda: self._body(arguments))
        if (outer := current_watch()) is not None:
            before = Guard(self.reads, arguments.roots).tensors()
            outer.absorb(self.reads)  # which swaps them for its own fakes
        guard = self.first_guard = Guard(self.reads, arguments.roots)
        tensors = [*arguments.tensors, *(guard.tensors() if outer is None else before)]
        self._check_output()
        self._number(module, [self._fakes.get(id(each), (None, None))[1] for each in tensors])
        self.fingerprint, self._by_identity = guard.fingerprint, guard.by_identity
        # An object that is returned must be the caller's own, and not one that only looks like it.
        self._roots = guard.roots if any(atom_key(each) is None for each in self.output.leaves) else None
        self.signature = signature_of([*arguments.tensors, *guard.tensors()])
        self.parameters = [i for i, at in enumerate(self.inputs) if tracing.is_parameter(tensors[at])]
        self.devices = {each.device for each in (*self.graph.inputs, *self.graph.results) if each is not None}
        del self._capture, self._fakes, self._tracked, self._returned

    def _fake_of(self, tensor: Tensor) -> Tensor:
        capture = self._capture
        if any(tensor is fake for fake in capture.fakes):
            return tensor
        if id(tensor) not in self._fakes:
            self._tracked += [tensor] if tensor.requires_grad else []
            self._fakes[id(tensor)] = tensor, len(capture.fakes)
            fake = capture.new_input(meta_of(tensor))
            if tracing.is_parameter(tensor):
                tracing.pose_as_parameter(fake)
        return capture.fakes[self._fakes[id(tensor)][1]]

    def _body(self, arguments: Arguments) -> Results:
        capture, watch = self._capture, Watch(self.reads, self._fake_of, self._capture.generators.add)
        given = arguments.rebuild([self._fake_of(each) for each in arguments.tensors], arguments.roots)
        before = Flat(given, "arguments")
        try:
            with self.settings.restored(), watch.following(arguments.roots):
                result = arguments.roots[0](*given[0], **given[1])
        finally:
            self._check_attributes()
        after, self.output = Flat(given, "arguments"), Flat(result, "output")
        if after.spec != before.spec or not all(map(operator.is_, after.leaves, before.leaves)):
            raise Uncapturable("fn changes a container among its arguments, which a graph cannot", "Return it.")
        for (tensor, index), fake in zip(self._fakes.values(), capture.fakes, strict=True):
            if meta_of(fake)[:4] != capture.metas[index][:4] or (
                tensor.requires_grad and not fake.requires_grad
            ):
                raise RunAsIs(
                    "fn changes the shape or the history of a tensor from outside", "Return a new one."
                )
        if not all(map(is_plain, self.output.tensors)):
            raise RunAsIs("fn returns a sparse, nested or lazily conjugated tensor", "Return a plain one.")
        indices = {id(fake): i for i, fake in enumerate(capture.fakes)}
        self._returned = [indices.get(id(each)) for each in self.output.tensors]
        results = [each for each in self.output.tensors if id(each) not in indices]
        self.constant = [i for i, each in enumerate(results) if not each.requires_grad]
        self._reached, is_custom = _reached_by_autograd([*results, *capture.fakes])
        capture.has_custom_backward |= is_custom or watch.has_met_a_custom_function()
        self._leaves = [id(fake) for fake in capture.fakes]
        self._needs_grad = [each.requires_grad for each in capture.fakes]
        self.output.drop_tensors()
        return list(results)

    def _check_attributes(self) -> None:
        for tensor, _ in self._fakes.values():
            if names := self.reads.attributes.intersection(tracing.attributes_of(tensor)):
                raise RunAsIs(f"fn reads the attribute `{min(names)}` of a tensor", "Pass it as an argument.")

    def _check_output(self) -> None:
        for index, leaf in enumerate(self.output.leaves):
            if holds_a_fake(leaf):
                name = type(leaf).__name__
                raise Unfit(f"jit: {self.output.path(index)} holds tensors, so {name} must be a pytree node")

    def _number(self, module: fx.GraphModule, fakes: list[int | None]) -> None:
        """`fakes` has the index of the fake of each of the call's tensors."""
        capture = self._capture
        touched = [i for i, node in enumerate(capture.inputs) if node.users or capture.has_custom_backward]
        if not set(touched) <= set(fakes):
            raise RunAsIs("fn moves a tensor within the state that it reads", "Pass it as an argument.")
        self.inputs = [fakes.index(i) for i in sorted(touched, key=fakes.index)]  # positions among the tensors
        order = [fakes[at] for at in self.inputs]
        self.input_at = [order.index(each) if each in order else None for each in fakes]
        self.returned = [None if each is None else fakes.index(each) for each in self._returned]
        graph = capture.finish(module, [capture.inputs[i] for i in order])  # type: ignore[index]
        self.graph = graph_of(module, graph, self.backend)
        self.written, self.aliased = (
            nodes.written_inputs(graph),
            nodes.aliased(nodes.outputs_of(graph), nodes.inputs_of(graph)),
        )
        self.count = len(nodes.outputs_of(graph))
        self.requires_grad = [capture.metas[i].requires_grad for i in order]  # type: ignore[index]
        self.unreached = [n for n, i in enumerate(order) if self._leaves[i] not in self._reached]  # type: ignore[index]
        gains_history = [self._needs_grad[order[i]] and not self.requires_grad[i] for i in self.written]  # type: ignore[index]
        self.constant += [self.count + i for i, gains in enumerate(gains_history) if not gains]
        self.is_tracked = len(self.constant) < self.count + len(self.written) and any(self.requires_grad)
        self.obstacle = self._find_obstacle(graph)

    def _find_obstacle(self, graph: fx.Graph) -> RunAsIs | None:
        """Why the function cannot be called again for a derivative, if it cannot."""
        if opaque := next(filter(nodes.is_opaque, graph.nodes), None):
            cause = f"a derivative would run {opaque.target} at {opaque.meta.get(nodes.SITE)} a second time"
            return RunAsIs(cause, "If that is safe, say so with ftcheck.declare_pure.")
        if any(self.requires_grad[i] for i in self.written) or (self.written and self.aliased):
            return RunAsIs(
                "fn writes to a tensor that needs a gradient, or returns a view too", "Use a clone()."
            )
        if self.is_tracked and not self.settings.grad_enabled:
            return RunAsIs(
                "fn turns gradients on under no_grad, and returns their graph", "Detach its results."
            )
        return None

    def admits(self, guard: Guard) -> bool:
        is_the_callers = self._roots is None or all(map(operator.is_, self._roots, guard.roots))
        return is_the_callers and guard.fingerprint == self.fingerprint

    def results_of(self, output: Any, inputs: Sequence[Tensor]) -> Results:
        """From what a later call of the function has returned."""
        flat = Flat(output, "output")
        if flat.spec != self.output.spec or flat.indices != self.output.indices:
            raise RematError("jit: fn returned another structure when it was called again for a derivative")
        results = [each for each, at in zip(flat.tensors, self.returned, strict=True) if at is None]
        return [*results, *(inputs[i] for i in self.written)]

    def output_of(self, results: Sequence[Any], tensors: Sequence[Tensor]) -> Any:
        remaining = iter(results)
        return self.output.rebuild([next(remaining) if at is None else tensors[at] for at in self.returned])
