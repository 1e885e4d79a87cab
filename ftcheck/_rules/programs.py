"""Call one of torch's ops as a program, so that its derivatives follow other rules than its own."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import optree
from torch import Tensor

from ftcheck._program.call import call
from ftcheck._program.function import FunctionProgram
from ftcheck._program.program import merged
from ftcheck._util.state import Precision


def as_a_program(kind: type[FunctionProgram], op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Its inputs are the tensors among the arguments."""
    arguments: Any = args, kwargs
    leaves, spec = optree.tree_flatten(arguments)
    mask, precision = tuple([isinstance(leaf, Tensor) for leaf in leaves]), Precision.now()
    constants = [None if is_tensor else leaf for leaf, is_tensor in zip(leaves, mask, strict=True)]
    output_spec = optree.treespec_leaf()

    def fn(tensors: Sequence[Tensor]) -> list[Tensor]:
        nonlocal output_spec
        filled: Any = spec.unflatten(merged(constants, mask, tensors))
        with precision.restored():
            results, output_spec = optree.tree_flatten(op(*filled[0], **filled[1]))
        return results

    results = call(kind(fn), list(compress(leaves, mask)))
    return output_spec.unflatten(results)
