"""torch's own databases of ops and modules, with samples for each."""

import random
import warnings

import torch
from hypothesis import settings

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    _profile = settings.get_current_profile_name()
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

    settings.load_profile(_profile)  # torch loads one of its own

UNINITIALIZED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
# Their samples look past the end of a view, into whatever the test's own copy left there.
BEYOND_THE_VIEW = {"as_strided.partial_views"}
OPS = [
    (op, dtype)
    for op in op_db
    for dtype in (torch.float32, torch.complex64)
    if op.name not in UNINITIALIZED and op.full_name not in BEYOND_THE_VIEW
]


MODULES = module_db


def chosen(metafunc, cases, count):
    """A seeded slice, or with `--all-opinfos` all of them."""
    return cases if metafunc.config.getoption("--all-opinfos") else random.Random(0).sample(cases, count)


def some(samples, count):
    samples = list(samples)
    return random.Random(0).sample(samples, min(len(samples), count))


def is_inexact(value):
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def real(tensor):
    tensor = tensor.to_dense()
    return tensor.real + tensor.imag if tensor.is_complex() else tensor
