"""Classes registered with torch's own pytree, such as a Hugging Face `ModelOutput`."""

from collections.abc import Container, Iterable
from typing import Any

from ftcheck._torch import private

_NODES = private("torch.utils._pytree:SUPPORTED_NODES")

REGISTERED: Container[type] = _NODES


def flatten_one(node: object) -> tuple[list[Any], Any, list[Any]]:
    """The children of `node`, what else rebuilds it, and each child's key."""
    definition = _NODES[type(node)]
    children, context = definition.flatten_fn(node)  # for a dataclass, the other function's context is short
    if definition.flatten_with_keys_fn is None:
        return list(children), context, list(range(len(children)))
    pairs, _ = definition.flatten_with_keys_fn(node)
    keys = [getattr(entry, "key", getattr(entry, "name", i)) for i, (entry, _) in enumerate(pairs)]
    return list(children), context, keys


def unflatten_one(cls: type, context: Any, children: Iterable[Any]) -> Any:
    return _NODES[cls].unflatten_fn(list(children), context)
