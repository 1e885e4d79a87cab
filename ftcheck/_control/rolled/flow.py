"""Where gradients flow in a rolled loop, over any number of steps, from where they flow in one."""

from itertools import compress

from ftcheck._jit.step import CapturedStep
from ftcheck._program.nests import Transposed
from ftcheck._program.program import Mask


def is_known(step: CapturedStep, mask: Mask) -> bool:
    """Whether the capture tracked all of these inputs. It sees only the innermost level."""
    return all(compress(step.requires_grad, mask))


def tracked_outputs(step: CapturedStep, mask: Mask) -> set[int]:
    """Those that need a gradient at some step, if the loop's inputs in `mask` do."""
    operands, outputs = set(compress(range(len(mask)), mask)), set[int]()
    while new := {i for i, reached in enumerate(step.reaches) if reached & operands} - outputs:
        outputs |= new
        operands |= {i for i in new if i < step.carried}
    return outputs


def reached(step: CapturedStep, backward: Transposed) -> Mask:
    """The inputs that this backward pass may give a gradient."""
    if not is_known(step, backward.mask):
        return backward.mask
    outputs, operands = set(compress(range(len(backward.used)), backward.used)), set[int]()
    while new := set[int]().union(*(step.reaches[i] for i in outputs)) - operands:
        operands |= new
        outputs |= {i for i in new if i < step.carried}
    return tuple(is_wanted and i in operands for i, is_wanted in enumerate(backward.mask))
