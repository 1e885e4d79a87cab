"""A call of a jitted function, taken apart."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ftcheck._guard.failures import Uncapturable
from ftcheck._guard.signature import atom_key, is_plain, signature_of
from ftcheck._tape.ops.settings import restored
from ftcheck._torch.backends import ACCELERATOR_SWITCHES, ATTENTION_SWITCHES, CPU_SWITCHES
from ftcheck._torch.functorch import unwrap_dead
from ftcheck._torch.overrides import default_device
from ftcheck._util.state import Precision
from ftcheck._util.trees import Flat, static_parts

_FLAGS = (
    *ATTENTION_SWITCHES,
    *CPU_SWITCHES,
    *(ACCELERATOR_SWITCHES if torch.accelerator.current_accelerator() else ()),
)


class Settings(NamedTuple):
    """The state of torch that a function is called in."""

    grad_enabled: bool
    precision: Precision
    device: torch.device
    flags: tuple[Any, ...]  # torch reads some to choose its ops, and a compiler to choose its kernels

    @classmethod
    def now(cls) -> "Settings":
        return cls(
            torch.is_grad_enabled(), Precision.now(), default_device(), tuple([flag.get() for flag in _FLAGS])
        )

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as exits:
            exits.enter_context(torch.set_grad_enabled(self.grad_enabled))
            exits.enter_context(self.precision.restored())
            pairs = zip(_FLAGS, self.flags, strict=True)
            if moved := [(flag, then, now) for flag, then in pairs if (now := flag.get()) != then]:
                exits.enter_context(restored(moved))
            if self.device != default_device():
                exits.enter_context(self.device)
            yield


def _frozen(context: Any) -> Hashable:
    """What `==` on two static parts would miss: the order of keys, and 1 against 1.0 or True."""
    if type(context) in (tuple, list):
        return tuple(map(_frozen, context))
    if isinstance(context, dict):
        return tuple(map(_frozen, context.items()))
    return atom_key(context)


class Arguments:
    """Tensors are inputs, and plain values go in the key. The function and other objects are `roots`."""

    def __init__(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._flat = flat = Flat((args, kwargs), "arguments")
        self.tensors = [unwrap_dead(tensor) for tensor in flat.tensors]
        self.count = len(self.tensors)
        self.settings = Settings.now()
        self.roots: list[Any] = [fn]
        self._root_indices: list[int] = []
        is_nested = flat.spec.num_nodes > len(flat.leaves) + 3  # beyond the pair, the tuple and the dict
        orders, self._contexts = static_parts((args, kwargs)) if is_nested else ((tuple(kwargs),), [])
        self._static: list[Any] = [flat.spec, orders, *map(_frozen, self._contexts)]
        are_all_tensors = all(issubclass(cls, Tensor) for cls in set(map(type, flat.leaves)))
        for index, leaf in enumerate(() if are_all_tensors else flat.leaves):
            key = Tensor if issubclass(type(leaf), Tensor) else atom_key(leaf)
            self._static.append(key or type(leaf))
            if key is None:
                self.roots.append(leaf)
                self._root_indices.append(index)

    @property
    def reachable(self) -> list[Any]:
        """The roots, and then the static parts of registered classes, which may be changed in place."""
        return [*self.roots, *self._contexts]

    def check(self) -> None:
        for index, tensor in zip(self._flat.indices, self.tensors, strict=True):
            if not is_plain(tensor):
                cause = f"{self._path(index)} is a sparse, nested or lazily conjugated tensor, or a subclass"
                raise Uncapturable(cause, "Pass a plain tensor.")
        for index in self._root_indices:
            if (cls := type(self._flat.leaves[index])).__hash__ is None:  # each change would capture again
                cause = f"{self._path(index)} is a {cls.__name__}, which is no pytree and is not hashable"
                raise Uncapturable(cause, "Pass a tensor, or register the class as a pytree.")

    def _path(self, index: int) -> str:
        return self._flat.path(index).replace("arguments[0]", "args").replace("arguments[1]", "kwargs")

    def key(self) -> Hashable:
        return *self._static, self.settings, signature_of(self.tensors)

    def modules(self) -> list[nn.Module]:
        return [root for root in self.roots if issubclass(type(root), nn.Module)]

    @property
    def has_objects(self) -> bool:
        """Whether an argument is an object other than a module, which may be a new one at each call."""
        return not all(issubclass(type(root), nn.Module) for root in self.roots[1:])

    def without_values(self) -> "Arguments":
        """Let go of the tensors and the roots, where only the structure is needed later."""
        self._flat.drop_tensors()
        for index in self._root_indices:
            self._flat.leaves[index] = None
        self.tensors, self.roots, self._contexts = [], [], []
        return self

    def rebuild(self, tensors: Sequence[Tensor], roots: Sequence[Any]) -> tuple[Any, Any]:
        leaves = list(self._flat.leaves)
        for index, root in zip(self._root_indices, roots[1:], strict=False):
            leaves[index] = root
        args, kwargs = self._flat.rebuild(tensors, leaves)
        return args, kwargs
