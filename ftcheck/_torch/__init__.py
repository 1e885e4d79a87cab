"""Every private torch name that ftcheck relies on, behind small typed functions.

Names are resolved at import, so that a missing one fails there and not in the middle of a backward pass.
"""

import pkgutil
from typing import Any

import torch


def optional(name: str) -> Any:
    """The object that `name` spells, or None if this torch lacks it."""
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return None


def private(name: str) -> Any:
    """The object that `name` spells, such as "torch._C:_functorch.get_unwrapped"."""
    found = optional(name)
    if found is None:
        raise ImportError(
            f"ftcheck needs {name.replace(':', '.')}, which torch {torch.__version__} does not have. "
            "Install a torch release from 2.11 to 2.14, or a newer ftcheck."
        )
    return found
