"""Resolve private torch names at import, so that a missing one fails there and not mid-backward."""

import pkgutil
from typing import Any

import torch

REQUIRED: set[str] = set()


def optional(name: str) -> Any:
    """The object that `name` spells, or None if this torch lacks it."""
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return None


def private(name: str) -> Any:
    """The object that `name` spells, such as "torch._C:_functorch.get_unwrapped"."""
    REQUIRED.add(name)
    found = optional(name)
    if found is None:
        raise ImportError(
            f"ftcheck needs {name.replace(':', '.')}, which torch {torch.__version__} does not have. "
            "Install a torch release from 2.11 to 2.14, or a newer ftcheck."
        )
    return found
