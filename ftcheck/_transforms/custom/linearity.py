"""A `custom_jvp` rule is differentiated at tangents of zero. That is exact only if it is linear in them."""

import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import optree
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ftcheck._torch import functorch
from ftcheck._torch.autograd import forward_grad_enabled
from ftcheck._torch.compilers.tracing import outside_everything
from ftcheck._torch.dispatch import is_tracing, no_torch_function
from ftcheck._torch.ops import is_custom
from ftcheck._torch.overrides import custom_function_call, function_modes
from ftcheck._torch.tensors import base_of
from ftcheck._transforms.custom.levels import DerivativeLevel, levels_of
from ftcheck._transforms.mixed.calls import name_of_call
from ftcheck._util.caches import LRUCache
from ftcheck._util.objects import tensors_in
from ftcheck._util.refuse import refusing_if
from ftcheck._util.sites import Site, is_called_by_the_user, user_site
from ftcheck._util.state import RandomState
from ftcheck._util.trees import is_inexact
from ftcheck.errors import RematError

_CONVERSIONS = {"bool", "__bool__", "__float__", "item", "tolist", "numpy", "__array__"}
_READS = {*_CONVERSIONS, "equal", "allclose"}  # beside those that give a tensor of booleans or integers
_CUTS = {"detach", "data"}
# These need no trial. The first are linear in any one operand, and the second in all together.
_PRODUCTS = {
    "mul",
    "__rmul__",
    "matmul",
    "__rmatmul__",
    "neg",
    "sum",
    "mean",
    "to",
    "half",
    "bfloat16",
    "float",
}
_SUMS = {"add", "__radd__", "sub", "__rsub__", "view", "reshape", "clone", "__getitem__", "T", "mT"}
_SCALE = -(2.0**20)

_verdicts = LRUCache[Hashable, bool](1024)


def _is_affine(func: Any, leaves: list[Any], spec: optree.PyTreeSpec, moving: list[bool]) -> bool:
    """Try one of torch's calls on random tensors like these. One that fails on them is believed."""
    generator = torch.Generator().manual_seed(0)

    def example(leaf: Tensor) -> Tensor:
        if not is_inexact(leaf):
            return torch.zeros(leaf.shape, dtype=leaf.dtype)
        return torch.randn(
            leaf.shape, dtype=torch.promote_types(leaf.dtype, torch.float64), generator=generator
        )

    def at(scale: float) -> Tensor:
        scaled = (
            x * (scale if moves else 1) if is_inexact(x) else x
            for x, moves in zip(examples, moving, strict=True)
        )
        arguments: Any = spec.unflatten(scaled)
        with RandomState([]).rewound():
            result = func(*arguments[0], **arguments[1])
        results = filter(is_inexact, tensors_in(arguments[0][0] if result is None else result))
        return torch.cat([result.flatten() for result in results])

    with suppress(Exception), outside_everything(), torch.no_grad():
        examples = [example(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        zero, once, far = at(0), at(1), at(_SCALE)
        error = (far - zero) / _SCALE - (once - zero)
        return bool((error.abs() <= 1e-4 * (1 + once.abs().max()))[once.isfinite()].all())
    return True


def _is_linear_call(func: Any, leaves: list[Any], spec: optree.PyTreeSpec, moving: list[bool]) -> bool:
    """But for a constant term, which shows in the rule's result."""
    name = name_of_call(func)
    if name in _SUMS or (name in _PRODUCTS and sum(moving) == 1):
        return True
    is_the_users = is_custom(func) or func in (custom_function_call, torch.autograd.grad)
    if is_the_users or any(isinstance(leaf, torch.Generator) for leaf in leaves):
        return True
    with no_torch_function():
        key = func, spec, *moving, *[(x.shape, x.dtype) if isinstance(x, Tensor) else repr(x) for x in leaves]
        return _verdicts.get_or_make(key, lambda: _is_affine(func, leaves, spec, moving))


class Linear(TorchFunctionMode):
    """Follows what the rule of `function` computes from its tangents, whose derivative is at `level`."""

    def __init__(self, function: object, tangents: Iterable[Any], level: DerivativeLevel, name: str) -> None:
        super().__init__()
        self.function, self.level, self._name = function, level, name
        self._is_grad_enabled, self._is_in_the_function = torch.is_grad_enabled(), False
        self._tangents, self._lost = (weakref.WeakValueDictionary[int, Tensor]() for _ in range(2))
        self._cut: Site | None = None
        self._may_have_a_constant = False
        self._given = list(filter(self._moves, tangents))
        self._follow(self._given)

    def _moves(self, leaf: object) -> bool:
        return isinstance(leaf, Tensor) and self.level in levels_of(leaf)

    def _follow(self, leaves: Iterable[Any]) -> None:
        self._tangents.update({id(leaf): leaf for leaf in leaves if self._moves(leaf)})

    def follows(self, tensors: Iterable[Tensor]) -> bool:
        return any(id(layer) in self._tangents for tensor in tensors for layer in functorch.layers(tensor))

    @contextmanager
    def in_the_function(self) -> Iterator[None]:
        """The rule applies its own function to a tangent. There it is differentiated as it is written."""
        before, self._is_in_the_function = self._is_in_the_function, True
        try:
            yield
        finally:
            self._is_in_the_function = before

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        arguments: Any = tuple(args), kwargs or {}
        leaves, spec = optree.tree_flatten(arguments)
        name, moving = name_of_call(func), [isinstance(x, Tensor) and self.follows([x]) for x in leaves]
        is_off = torch.is_grad_enabled() < self._is_grad_enabled
        may_look = is_off and not forward_grad_enabled()  # in a custom Function
        cuts = name in _CUTS or (is_off and not may_look)
        is_lost = cuts and is_called_by_the_user()  # ftcheck's own code puts the derivative back
        if self._is_in_the_function and not any(moving) and (is_lost or name in _CONVERSIONS):
            self._check_outer_levels(leaves)
        if any(moving) and name in _READS and not may_look:
            self._refuse(f"looks at the value of a tangent at {user_site()}")
        result = func(*args, **arguments[1])
        if name.endswith("_like") or name.startswith("new_"):
            return result
        returned: list[Any] = optree.tree_leaves(args[0] if result is None and args else result)
        if not (made := list(filter(is_inexact, returned))):
            if any(moving) and not may_look and any(isinstance(result, Tensor) for result in returned):
                self._refuse(f"looks at the value of a tangent at {user_site()}")
            return result
        if any(id(leaf) in self._lost for leaf in leaves) or (
            any(moving) and is_lost and not self._moves(made[0])
        ):
            self._cut = self._cut or user_site()
            self._lost.update({id(tensor): tensor for tensor in made})
        if any(moving) and not may_look and not cuts:
            if not _is_linear_call(func, leaves, spec, moving):
                self._refuse(f"applies {name} to a tangent at {user_site()}")
            self._may_have_a_constant |= name not in _PRODUCTS and not all(moving)
        if any(moving):
            with no_torch_function():
                self._follow([*made, *(base_of(tensor) for tensor in made if tensor is leaves[0])])
        return result

    def _check_outer_levels(self, leaves: Sequence[Any]) -> None:
        with torch.set_grad_enabled(self._is_grad_enabled):
            if any(levels_of(leaf) for leaf in leaves if isinstance(leaf, Tensor)):
                raise RematError(
                    f"the rule of {self._name} calls that function on a tangent, and at {user_site()} it hides "
                    "an argument from a higher derivative. Write it in ops that can be differentiated, or use "
                    "ftcheck.custom_root."
                )

    def checked(self, tangent: Tensor) -> Tensor:
        """One of the rule's results, which must be zero, as the tangents are."""
        if id(tangent) in self._lost:
            self._refuse(f"uses a tangent under no_grad or detach at {self._cut}")
        if id(tangent) in self._tangents and not self._may_have_a_constant:
            return tangent
        message = self._message("returns a tangent with a term that does not depend on its tangents")
        keep = refusing_if(tangent.detach().abs() > 0, message)
        # A graph keeps the check only if a derivative goes through it.
        return keep(
            tangent + 0 * self._given[0].real.sum() if is_tracing() and not self._moves(tangent) else tangent
        )

    def _message(self, what: str) -> str:
        return (
            f"the rule of {self._name} {what}, but it must be linear in its tangents, in ops that can be "
            "differentiated. For a rule that is not, use custom_vjp, and for an iterative solver, custom_root."
        )

    def _refuse(self, what: str) -> NoReturn:
        raise RematError(self._message(what))


def running_rules() -> list[Linear]:
    return [mode for mode in function_modes() if type(mode) is Linear]
