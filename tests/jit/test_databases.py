"""torch's ops and modules inside and around jit: right, and captured unless torch itself needs their data.

`--all-opinfos` runs all of them.
"""

import contextlib

import optree
import pytest
import torch
from databases import MODULES, OPS, chosen, is_inexact, real, some
from support import logged, no_remat
from torch.func import functional_call
from torch.fx.experimental.proxy_tensor import make_fx

import ftcheck as ft

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

NESTS = {
    "jit(grad(remat))": lambda jit, remat, f: jit(ft.value_and_grad(remat(f))),
    "grad(jit)": lambda jit, remat, f: ft.value_and_grad(jit(f)),
}


def pytest_generate_tests(metafunc):
    if "op" in metafunc.fixturenames:
        cases = chosen(metafunc, OPS, 40)
        metafunc.parametrize("op, dtype", cases, ids=[f"{op.full_name}-{dtype}" for op, dtype in cases])
    else:
        cases = chosen(metafunc, MODULES, 10)
        metafunc.parametrize("info", cases, ids=[info.name for info in cases])


def total(output, scale):
    results = [each for each in optree.tree_leaves(output) if isinstance(each, torch.Tensor)]
    return sum(((real(each) * scale).sin().sum() for each in results), scale.sin())


def compare(fn, tree, overwrites_state=False):
    """`fn` of the tree, differentiated by its inexact tensors. Returns how many nests torch itself runs."""
    leaves, spec = optree.tree_flatten(tree)
    chosen = {i: each.detach() for i, each in enumerate(leaves) if is_inexact(each) and each.requires_grad}
    others = {i: each for i, each in enumerate(leaves) if isinstance(each, torch.Tensor) and i not in chosen}
    static = [None if isinstance(each, torch.Tensor) else each for each in leaves]

    def loss(inputs, others):
        tensors = {i: each.clone() for i, each in (inputs["tensors"] | others).items()}
        return total(
            fn(*spec.unflatten(tensors.get(i, each) for i, each in enumerate(static))), inputs["scale"]
        )

    arguments = {"tensors": chosen, "scale": torch.ones(())}, others

    def outcome(transformed):
        torch.manual_seed(0)
        return [each.to_dense() for each in optree.tree_leaves(transformed(*arguments))]

    compared = 0
    for nest in NESTS.values():
        try:
            want = outcome(nest(no_remat, no_remat, loss))
        except Exception:  # torch itself has no such derivative
            continue
        compared += 1
        jitted = nest(ft.jit, ft.remat, counted := logged(loss))
        got = outcome(jitted)
        torch.testing.assert_close(got, want, rtol=2e-3, atol=2e-3, equal_nan=True)
        calls = len(counted.log)
        outcome(jitted)
        is_captured = len(counted.log) == calls
        assert is_captured or overwrites_state or not is_traceable(nest(no_remat, no_remat, loss), arguments)
    return compared


def is_traceable(fn, arguments):
    """Whether torch's own tracer takes it on fake tensors, and finds only dense ones of known shapes."""
    try:
        graph = make_fx(fn, tracing_mode="fake", _allow_non_fake_inputs=True)(*arguments).graph
    except Exception:
        return False
    values = optree.tree_leaves([node.meta.get("val") for node in graph.nodes])
    is_known = lambda x: x.layout is torch.strided and all(type(size) is int for size in x.shape)
    return all(isinstance(each, torch.Tensor) and is_known(each) for each in values)


def test_op(op, dtype, device):
    if not op.supports_dtype(dtype, device):
        pytest.skip("no such kernel")
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes(device)
    samples = some(op.sample_inputs(device, dtype, requires_grad=differentiable), 2)
    call = lambda first, args, kwargs, fn=op.op: fn(first, *args, **kwargs)
    if not sum(compare(call, (each.input, each.args, each.kwargs)) for each in samples):
        pytest.skip("torch runs none of its samples")


@pytest.mark.parametrize("training", [True, False])
def test_module(info, training, device):
    compared = 0
    for sample in some(info.module_inputs_func(info, device, torch.float32, True, training), 2):
        if sample.forward_input is None:
            continue
        module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
        args, kwargs = sample.forward_input.args, sample.forward_input.kwargs
        with torch.no_grad(), contextlib.suppress(RuntimeError):  # `compare` skips what torch cannot run
            module.to(device).train(training)(*optree.tree_map(copied, args), **kwargs)  # fills a lazy one
        state = dict(module.named_parameters()) | dict(module.named_buffers())
        lists_its_weights = isinstance(module, torch.nn.RNNBase)  # anew, whenever they are swapped
        compared += compare(
            lambda *given: functional_call(module, *given), (state, args, kwargs), lists_its_weights
        )
    if not compared:
        pytest.skip("torch runs none of its samples")


def copied(leaf):
    return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf
