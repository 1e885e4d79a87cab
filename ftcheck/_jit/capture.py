"""Trace a function of tensors on fake ones, and refuse whatever a graph would freeze."""

import pickle
import random
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Generator, Tensor
from torch.overrides import TorchFunctionMode

from ftcheck._tape.ops import rng
from ftcheck._tape.ops.opclass import classify
from ftcheck._tape.tape import tick
from ftcheck._torch.dispatch import below_user_modes
from ftcheck._torch.functorch import data_of
from ftcheck._torch.messages import NO_NUMPY
from ftcheck._torch.tracing import NEEDS_DATA, FakeTensor, OnRealTensors, trace
from ftcheck._util.sites import Site, is_library, user_site
from ftcheck._util.sizes import describe
from ftcheck._util.state import RandomState, default_generator
from ftcheck.errors import RematError

_MARK = 0x5EED << 32  # far from any seed that a user would type


def _refuse_closure(tensor: Tensor) -> NoReturn:
    raise RematError(
        f"jit: the {describe(tensor)} used at {user_site()} is not an argument, so the graph would go stale "
        "when it changes. Pass it in. For a module, pass its detached parameters and its buffers, and use "
        "torch.func.functional_call."
    )


def _refuse_grad() -> NoReturn:
    raise RematError(
        "jit: fn uses the .grad of an argument, which a graph does not have. Pass and return gradients."
    )


class _CheckOps(OnRealTensors):
    """Also notices a generator being set. Fake draws do not move one, so this gives it a new seed for each."""

    def __init__(self, state: RandomState, devices: set[torch.device]) -> None:
        super().__init__(_refuse_closure)
        self._state, self._seeds = state, dict[int, tuple[Generator, int]]()
        self._mark([generator for device in devices if (generator := default_generator(device))])

    def _mark(self, generators: Sequence[Generator]) -> None:
        self._state.add_from(generators)
        for generator in generators:
            self._seeds[id(generator)] = generator, generator.manual_seed(_MARK + tick()).initial_seed()

    def check_generators(self) -> None:
        if any(generator.initial_seed() != seed for generator, seed in self._seeds.values()):
            raise RematError(
                f"jit: before {user_site()}, fn seeds or rewinds a generator, and a graph only draws afresh. "
                'Seed outside the jit. With random ops, use ftcheck.remat and mode="reverse" in place of '
                'torch.utils.checkpoint and mode="mixed".'
            )

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if classify(op).random and rng.draws(op, args, kwargs or {}):
            self.check_generators()
            self._mark([generator for generator, _ in self._seeds.values()])
        return super().__torch_dispatch__(op, types, args, kwargs)


class _CheckReads(TorchFunctionMode):
    """For the reads that are no op."""

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self._arguments = {id(each) for each in arguments}

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__) and type(data_of(args[0])) is not FakeTensor:
            _refuse_closure(args[0])
        if getattr(func, "__self__", None) is Tensor.grad and id(args[0]) in self._arguments:
            _refuse_grad()
        return func(*args, **(kwargs or {}))


def _last_user_line(error: BaseException) -> Site:
    frames = [
        (frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if "__name__" in frame.f_globals
    ]
    sites = [Site(f.f_code.co_filename, line) for f, line in frames if not is_library(f.f_globals["__name__"])]
    return sites[-1] if sites else user_site()


def _other_random_states(generators: Sequence[object]) -> bytes:
    numpy = sys.modules.get("numpy")
    return pickle.dumps((random.getstate(), numpy and numpy.random.get_state(), generators))


def capture(
    fn: Callable[..., list[Tensor]], tensors: Sequence[Tensor], generators: Sequence[object]
) -> torch.fx.GraphModule:
    """`generators` are those of Python and numpy that `fn` can reach."""
    devices = {torch.device("cpu"), *(tensor.device for tensor in tensors)}
    state, before = RandomState(devices), _other_random_states(generators)

    def checked(*fakes: Tensor) -> list[Tensor]:
        with below_user_modes(ops := _CheckOps(state, devices)), _CheckReads(fakes):
            outputs = fn(*fakes)
        ops.check_generators()
        if any(fake.is_leaf and fake.grad is not None for fake in fakes):
            _refuse_grad()
        return outputs

    try:
        graph = trace(checked, tensors)
    except RuntimeError as error:
        if not isinstance(error, NEEDS_DATA) and NO_NUMPY not in str(error):
            raise
        raise RematError(
            f"jit: {_last_user_line(error)} needs the values in a tensor, for a branch, a shape or a Python "
            "number, and those differ between calls. Use torch.where or a mask, or move it out of the jit."
        ) from error
    finally:
        state.rewind()
    if _other_random_states(generators) != before:
        raise RematError(
            "jit: fn draws from Python's or numpy's generator, and a graph would repeat those numbers. "
            "Draw them with torch, or pass them in as tensors."
        )
    return graph
