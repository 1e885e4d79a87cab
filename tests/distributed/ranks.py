"""Run a test on each rank of a pool of processes on loopback. They start once."""

import datetime
import functools
import importlib
import inspect
import multiprocessing.connection
import os
import sys
import traceback
import warnings

import optree
import pytest
import torch
import torch.distributed as dist

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
_PATIENCE = 120  # seconds


def _serve(rank, size, device, folder, pipe):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    if device == "cuda":
        torch.cuda.set_device(rank)
        torch.set_default_device("cuda")
    options = {"rank": rank, "world_size": size, "timeout": datetime.timedelta(seconds=_PATIENCE)}
    dist.init_process_group("nccl" if device == "cuda" else "gloo", f"file://{folder}/store", **options)
    for module, name, arguments in iter(pipe.recv, None):
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "jit|scan")
                torch.manual_seed(0)
                getattr(importlib.import_module(module), name).__wrapped__(**arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(f"on rank {rank}:\n{traceback.format_exc()}")


class Pool:
    def __init__(self, size, device, folder):
        context, self._pipes, self._processes = multiprocessing.get_context("spawn"), [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, size, device, folder, theirs), daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def run(self, *job):
        """The first failure, if any. The other ranks may be waiting for that one, and are not waited for."""
        for pipe in self._pipes:
            pipe.send(job)
        waiting = list(self._pipes)
        while waiting:
            if not (ready := multiprocessing.connection.wait(waiting, _PATIENCE)):
                return "a rank hangs"
            for pipe in ready:
                waiting.remove(pipe)
                if failure := pipe.recv():
                    return failure
        return None

    def close(self):
        for process, pipe in zip(self._processes, self._pipes):
            process.kill(), process.join(), pipe.close()


def on_ranks(size):
    """With NCCL too, where there are that many GPUs."""
    has_gpus = dist.is_nccl_available() and torch.cuda.device_count() >= size

    def decorate(test):
        @functools.wraps(test)
        def run(pools, tmp_path_factory, backend, **arguments):
            if (key := (size, backend)) not in pools:
                pools[key] = Pool(size, backend, tmp_path_factory.mktemp("ranks"))
            if failure := pools[key].run(test.__module__, test.__name__, arguments):
                pools.pop(key).close()
                pytest.fail(failure, pytrace=False)

        names = ["pools", "tmp_path_factory", "backend", *inspect.signature(test).parameters]
        run.__signature__ = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
        )
        return pytest.mark.parametrize("backend", ["cpu", *["cuda"] * has_gpus])(run)

    return decorate


def device():
    return torch.get_default_device().type


def mine(tree, dim=0, group=None):
    """This rank's piece."""
    piece = lambda x: x.tensor_split(dist.get_world_size(group), dim)[dist.get_rank(group)].clone()
    return optree.tree_map(piece, tree)
