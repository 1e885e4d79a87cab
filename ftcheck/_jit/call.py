"""One call of a jitted function, and how to call the function again in the state of that call."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

from torch import Tensor

from ftcheck._jit.binding import Binding
from ftcheck._program.draws import Draws
from ftcheck._program.program import Results
from ftcheck._torch.compilers import tracing
from ftcheck._transforms.derived import Function
from ftcheck.policies import save_nothing


class JitCall:
    """What the derivatives of one call must see again: its state, its untouched tensors, its random numbers."""

    def __init__(self, binding: Binding, tensors: Sequence[Tensor]) -> None:
        self.binding, self.captured = binding, binding.captured
        pairs = zip(tensors, self.captured.input_of, strict=True)
        self._untouched = [tensor if i is None else None for tensor, i in pairs]
        self._roots = binding.guard.roots
        hidden = tensors[binding.arguments.count :] if self.captured.has_custom_backward else ()
        self._hidden = list(map(weakref.ref, hidden))

    @property
    def recomputes_all(self) -> bool:
        return self.binding.region is not None and self.binding.region.policy == save_nothing

    @property
    def keeps_residuals(self) -> bool:
        """Whether its backward pass may start from more than the inputs."""
        return self.captured.options.budget is None and not self.recomputes_all

    def has_moved_on(self) -> bool:
        """Whether the user's code in a backward pass could now read other state than that of the call."""
        guard = self.binding.after or self.binding.guard
        if not self.captured.has_custom_backward:
            return False
        return not guard.holds(self._roots) or any(
            then() is not now and not is_a_modules  # or nothing under functional_call could be captured
            for then, now, is_a_modules in zip(self._hidden, guard.tensors(), guard.in_modules, strict=True)
        )

    def new_draws(self) -> Draws:
        graph = self.captured.graph
        return Draws(graph.devices, self.binding.guard.generators, graph.draws_by_level)

    draws = cached_property(new_draws)

    @contextmanager
    def again(self, in_its_region: bool = False, is_live: bool = False) -> Iterator[Function]:
        """The function, from the program's inputs to its results. It runs in the state of the call.

        That state lasts until the context exits, for the user's code in a backward pass to see. With `is_live`,
        such code sees the state of now, as it would without jit.
        """
        binding, captured, count = self.binding, self.captured, self.binding.arguments.count
        region, (original, *_) = binding.region if in_its_region else None, self._roots

        def fn(inputs: Sequence[Tensor]) -> Results:
            inputs = [tensor.clone() if i in captured.written else tensor for i, tensor in enumerate(inputs)]
            for i in captured.parameters:
                tracing.pose_as_parameter(inputs[i])
            pairs: Any = zip(self._untouched, captured.input_of, strict=True)
            tensors: list[Any] = [untouched if i is None else inputs[i] for untouched, i in pairs]
            state.enter_context(binding.guard.reinstated(tensors[count:]))
            args, kwargs = binding.arguments.rebuild(tensors[:count], self._roots)
            with captured.settings.restored():
                output = region(original, args, kwargs) if region else original(*args, **kwargs)
            if is_live and captured.has_custom_backward:
                state.close()
                pairs = zip(self._hidden, tensors[count:], strict=True)
                state.enter_context(binding.guard.with_stand_ins({id(real()): new for real, new in pairs}))
            return captured.results_of(output, inputs)

        with ExitStack() as state:
            yield fn
