"""Stop tangents wherever reverse mode stops, so that forward over reverse gives the Hessian of double backward.

torch's forward mode goes on through `no_grad`, `create_graph=False` and an embedding's `padding_idx`.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import optree
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ftcheck._torch import functorch
from ftcheck._torch.autograd import forward_grad_enabled, in_dual_level, set_forward_grad_enabled
from ftcheck._torch.dispatch import Context, no_torch_function
from ftcheck._torch.overrides import function_modes, set_grad_enabled, spellings
from ftcheck._util.sites import is_called_by_the_user, user_site
from ftcheck.errors import RematError

_EMBEDDINGS = {F.embedding, *spellings("embedding")}


def _is_not_padding(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    names = ("input", "weight") if func is F.embedding else ("weight", "indices")
    given = dict(zip((*names, "padding_idx"), args, strict=False)) | kwargs
    if (padding := given.get("padding_idx")) is None or (padding < 0 and func is not F.embedding):
        return None
    indices: Tensor = given["input" if func is F.embedding else "indices"]
    return indices.ne(padding % len(given["weight"]))[..., None]


class StopsTangents(TorchFunctionMode):
    """Around the function of a grad level. What that level does not record gets no tangent from outside it."""

    def __init__(self) -> None:
        super().__init__()
        self.level, self._pause = functorch.current_level(), ExitStack()

    def __exit__(self, *exception: Any) -> None:
        self._pause.close()
        super().__exit__(*exception)

    def _follow_grad_mode(self, is_enabled: bool) -> None:
        """The user's `no_grad` turns forward mode off too, for the ops of TorchScript, which no mode sees."""
        if not any(level > self.level for level in functorch.jvp_levels()) and is_called_by_the_user():
            self._pause.close()
            if not is_enabled:
                self._pause.enter_context(set_forward_grad_enabled(False))

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # the graph's calls come here again when it runs
            return func(*args, **kwargs)
        if func is set_grad_enabled:
            self._follow_grad_mode(*args)
            return func(*args)
        if not (kwargs["create_graph"] if func is torch.autograd.grad else torch.is_grad_enabled()):
            return self.without_tangents(func, args, kwargs)
        if functorch.current_level() > self.level and functorch.started_under_no_grad(self.level):
            return self.without_tangents(func, args, kwargs, detach=False)  # an inner level records it
        result = func(*args, **kwargs)
        if func in _EMBEDDINGS and (is_used := _is_not_padding(func, args, kwargs)) is not None:
            with torch.no_grad():
                constant = self.without_tangents(Tensor.clone, [result], {})
            return result.where(is_used, constant)
        return result

    def is_hidden(self) -> bool:
        return not torch.is_grad_enabled() or functorch.started_under_no_grad(self.level)

    def without_tangents(self, func: Callable[..., Any], args: Any, kwargs: Any, detach: bool = True) -> Any:
        """Make the call with no tangent from outside. A `jvp` that has started inside keeps its own."""
        arguments: Any = args, kwargs
        given = set(map(id, optree.tree_leaves(arguments)))
        is_new = lambda leaf: isinstance(leaf, Tensor) and id(leaf) not in given
        inner = [level for level in functorch.jvp_levels() if level > self.level]
        if inner and forward_grad_enabled():
            result = func(*args, **kwargs)
            made = filter(is_new, optree.tree_leaves(result))
            if functorch.hands_on_tangents(inner[0]) and any(map(self._has_an_outer_tangent, made)):
                raise RematError(
                    f"a Hessian must stop at the no_grad or padding_idx at {user_site()}, and a jvp inside the "
                    "function must not. Use detach() there, or put the no_grad around a call of ftcheck.jvp."
                )
            return result
        with set_forward_grad_enabled(False):
            result = func(*args, **kwargs)
        # A view would still have the tangent of its base.
        return optree.tree_map(lambda tensor: tensor.detach() if detach and is_new(tensor) else tensor, result)

    def _has_an_outer_tangent(self, tensor: Tensor) -> bool:
        with no_torch_function():
            layers = functorch.layers(tensor)
            return any(
                functorch.level_of(layer) < self.level and functorch.has_tangent(layer) for layer in layers
            )


def active_stops() -> list[StopsTangents]:
    """Outermost first."""
    return [mode for mode in function_modes() if type(mode) is StopsTangents] if in_dual_level() else []


def hiding_outer_tangents() -> Context:
    """Around a whole `jvp`. One that starts with forward mode off hands nothing on to the levels outside it."""
    is_hidden = any(mode.is_hidden() for mode in active_stops())
    return set_forward_grad_enabled(forward_grad_enabled() and not is_hidden)
