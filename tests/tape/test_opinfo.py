"""torch's own database of ops and samples, inside remat. `--all-opinfos` runs all of it."""

import contextlib

import optree
import pytest
import torch
from databases import OPS, chosen, real, some
from support import no_remat
from torch.utils._python_dispatch import TorchDispatchMode

import ftcheck as ft

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def pytest_generate_tests(metafunc):
    everything = metafunc.config.getoption("--all-opinfos")
    cases = chosen(metafunc, OPS, 120)
    metafunc.parametrize("op, dtype", cases, ids=[f"{op.full_name}-{dtype}" for op, dtype in cases])
    metafunc.parametrize("most_samples", [12 if everything else 3], ids=[""])


def outcome(variant, sample, remat, order):
    """The op's results and derivatives. Its operands are made inside the region, and its results used there."""
    leaves, spec = optree.tree_flatten((sample.input, sample.args, sample.kwargs))
    leaves = [t.detach().requires_grad_(t.requires_grad) if isinstance(t, torch.Tensor) else t for t in leaves]
    scale = torch.ones((), requires_grad=True)
    inputs = [scale, *(t for t in leaves if isinstance(t, torch.Tensor) and t.requires_grad)]

    def region():
        first, args, kwargs = spec.unflatten(t.clone() if isinstance(t, torch.Tensor) else t for t in leaves)
        results = [
            t for t in optree.tree_leaves(variant(first, *args, **kwargs)) if isinstance(t, torch.Tensor)
        ]
        return sum(((real(t) * scale).sin().sum() for t in results), scale.sin())

    torch.manual_seed(0)
    outputs = [remat(region)()]
    for k in range(order):
        target = sum(real(t).sin().sum() for t in outputs[-len(inputs) :] if t is not None)
        outputs += torch.autograd.grad(target, inputs, create_graph=k + 1 < order, allow_unused=True)
    return [t.to_dense() for t in outputs if t is not None]


def test_each_call_in_both_passes_has_flops(op, dtype, most_samples):
    if not (op.supports_dtype(dtype, "cpu") and dtype is torch.float32):
        pytest.skip("no such kernel")
    counts = []

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            output = op(*args, **(kwargs or {}))
            is_dense = lambda x: isinstance(x, torch.Tensor) and not x.is_nested
            given = optree.tree_map(lambda x: x.shape if is_dense(x) else x, (list(args), kwargs or {}))
            shapes = tuple(x.shape for x in optree.tree_leaves(output) if is_dense(x))
            counts.append(ft.OpCall(op, shapes, 0, frozenset(), lambda: given, None))
            return output

    for sample in some(op.sample_inputs("cpu", dtype, requires_grad=op.supports_autograd), most_samples):
        with contextlib.suppress(Exception), Count():  # torch has no second derivative for some
            outcome(op.op, sample, no_remat, 2)
    assert counts and all(type(call.flops) is int and call.flops >= 0 for call in counts)


def test_op(op, dtype, most_samples, device):
    if not op.supports_dtype(dtype, device):
        pytest.skip("no such kernel")
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes(device)
    samples = list(op.sample_inputs(device, dtype, requires_grad=differentiable))
    compared = 0
    for sample in some(samples, most_samples):
        for variant in filter(None, (op.op, op.inplace_variant)):
            for order in (1, 2):
                try:
                    want = outcome(variant, sample, no_remat, order)
                except Exception:  # torch itself has no such variant or derivative
                    continue
                got = outcome(variant, sample, lambda fn, on=order == 1: ft.remat(fn, verify=on), order)
                torch.testing.assert_close(got, want, rtol=2e-3, atol=2e-3, equal_nan=True)
                compared += 1
    if not compared:
        pytest.skip("torch runs none of its samples")
