"""The arithmetic in one op call, from the shapes of its arguments and results."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch import Size
from torch.utils.flop_counter import flop_registry

from ftcheck._torch import ops


def flops(op: ops.Op, args: Sequence[Any], kwargs: dict[str, Any], results: Sequence[Size]) -> int | None:
    """None for an op that only passes over its elements. torch's own formulas want tensors, or every result."""
    given = ops.named_arguments(op, args, kwargs)
    name = op.name().partition("::")[2].partition(".")[0].strip("_") if op.namespace == "aten" else ""
    if "attention" in name and "query" in given:
        return _attention(name, given)
    if name in ("convolution", "convolution_backward"):
        return _convolution(given, given.get("grad_output") or results[0])
    if name in ("mm", "bmm", "scaled_mm", "scaled_mm_v2", "int_mm", "mv", "dot", "vdot", "linear"):
        return 2 * math.prod(results[0]) * int(args[0][-1])
    if name in ("addmm", "baddbmm", "addmv", "addmm_activation"):
        return 2 * math.prod(results[0]) * int(args[1][-1])
    if name == "addbmm":
        return 2 * math.prod(args[1]) * int(args[2][-1])
    if formula := flop_registry.get(op.overloadpacket):  # such as a custom op's
        with suppress(AttributeError):  # it reads more than shapes
            return int(formula(*args, **kwargs, out_val=results[0] if len(results) == 1 else results))
    return None


def _convolution(given: dict[str, Any], output: Size) -> int:
    places = given["input"] if given["transposed"] else output
    products = sum(given["output_mask"][:2]) if "output_mask" in given else 1
    return int(2 * places[0] * math.prod(places[2:]) * math.prod(given["weight"]) * products)


def _attention(name: str, given: dict[str, Any]) -> int:
    query, key, value = given["query"], given["key"], given["value"]
    has_heads_first = name.startswith("scaled_dot") or (name.startswith("cudnn") and len(query) > 3)
    longest = given.get("max_k") or given.get("max_seqlen_k")  # of sequences that are packed together
    pairs = math.prod(query[:-1]) * (longest or key[-2 if has_heads_first or len(key) < 3 else -3])
    widths = 3 * query[-1] + 2 * value[-1] if "backward" in name else query[-1] + value[-1]
    return int(2 * pairs * widths)
