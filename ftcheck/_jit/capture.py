"""Trace a function of tensors on fake ones, and refuse whatever a graph would freeze."""

import pickle
import random
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from ftcheck._engine.kept import describe
from ftcheck._engine.sites import Site, is_library, user_site
from ftcheck._torch.dispatch import below_user_modes
from ftcheck._torch.tracing import NEEDS_DATA, OnRealTensors, trace
from ftcheck.errors import RematError


def _refuse_closure(tensor: Tensor) -> NoReturn:
    raise RematError(
        f"jit: the {describe(tensor)} used at {user_site()} is not an argument, so the graph would go stale "
        "when it changes. Pass it in. For a module's parameters and buffers, use torch.func.functional_call."
    )


def _last_user_line(error: BaseException) -> Site:
    frames = traceback.walk_tb(error.__traceback__)
    sites = [
        Site(f.f_code.co_filename, line)
        for f, line in frames
        if not is_library(f.f_globals.get("__name__", ""))
    ]
    return sites[-1] if sites else user_site()


def _other_random_states() -> object:
    numpy = sys.modules.get("numpy")
    return random.getstate(), numpy and pickle.dumps(numpy.random.get_state())


def capture(fn: Callable[..., list[Tensor]], tensors: Sequence[Tensor]) -> torch.fx.GraphModule:
    def guarded(*fakes: Tensor) -> list[Tensor]:
        gradients = [fake.grad for fake in fakes if fake.is_leaf]
        with below_user_modes(OnRealTensors(_refuse_closure)):
            outputs = fn(*fakes)
        if any(
            fake.grad is not old for fake, old in zip((f for f in fakes if f.is_leaf), gradients, strict=True)
        ):
            raise RematError("jit: fn sets .grad on an argument, which a graph cannot do. Return the gradient.")
        return outputs

    before = _other_random_states()
    try:
        graph = trace(guarded, tensors)
    except RuntimeError as error:
        if not isinstance(error, NEEDS_DATA) and ".numpy() is not supported" not in str(error):
            raise
        raise RematError(
            f"jit: {_last_user_line(error)} needs the values in a tensor, for a branch, a shape or a Python "
            "number, and those differ between calls. Use torch.where or a mask, or move it out of the jit."
        ) from error
    if _other_random_states() != before:
        raise RematError(
            "jit: fn draws from Python's or numpy's generator, and a graph would repeat those numbers. "
            "Draw them with torch, or pass them in as tensors."
        )
    return graph
