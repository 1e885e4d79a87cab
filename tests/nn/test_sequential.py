import copy

import pytest
import torch
from measure import held_bytes
from support import MIB, assert_equal, big_leaf
from torch import nn

import ftcheck as ft


@pytest.mark.parametrize(
    "length, segments, regions", [(16, None, 4), (7, 3, 3), (5, 5, 5), (5, 1, 1), (1, None, 1)]
)
def test_each_segment_holds_one_input(length, segments, regions, device):
    x, chain = big_leaf(), ft.remat_sequential([torch.sin] * length, segments)
    assert round(held_bytes(lambda: chain(x), device) / MIB) == regions


@pytest.mark.parametrize("container", [nn.Sequential, lambda *layers: nn.ModuleList(layers)])
def test_modules_get_gradients_from_an_input_that_needs_none(container, device):
    layers = [layer for _ in range(4) for layer in (nn.Linear(3, 3), nn.ReLU(inplace=True))]
    plain, x = nn.Sequential(*layers), torch.randn(8, 3)
    ours = ft.remat_sequential(container(*layers), 3, policy=ft.save_matmuls)
    assert list(ours.state_dict()) == list(plain.state_dict())
    gradients = lambda model: torch.autograd.grad(model(x).sum(), list(model.parameters()))
    assert_equal([gradients(ours), gradients(copy.deepcopy(ours))], [gradients(plain)] * 2)


def test_pytrees_pass_along():
    start = lambda a, *, b: {"pair": (a, b)}
    mix = lambda tree: {"pair": (tree["pair"][1].sin(), tree["pair"][0] * tree["pair"][1])}
    end = lambda tree: sum(tree["pair"])
    a, b = torch.randn(2)
    got = ft.grad(ft.remat_sequential(iter([start, mix, mix, end])))(a, b=b)
    assert_equal(got, torch.func.grad(lambda a: end(mix(mix(start(a, b=b)))))(a))


@pytest.mark.parametrize(
    "args, error, words",
    [
        ((nn.ReLU(),), TypeError, "sequence"),
        (([torch.sin, 3],), TypeError, r"functions\[1\]"),
        (([],), ValueError, "empty"),
        (([torch.sin], 2), ValueError, "from 1 to 1"),
        (([torch.sin], 0), ValueError, "from 1 to 1"),
        (([torch.sin], 1.0), TypeError, "segments"),
    ],
)
def test_bad_input(args, error, words):
    with pytest.raises(error, match=words):
        ft.remat_sequential(*args)


def test_hooks_and_slices_work_and_a_custom_forward_is_refused():
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    plain, x = nn.Sequential(nn.Tanh(), nn.Sigmoid()), torch.ones(2, requires_grad=True)
    plain.register_forward_hook(lambda module, args, output: -output)
    ours = ft.remat_sequential(plain)
    assert_equal((ours(x), ours[:1](x)), (plain(x), x.tanh()))
    with pytest.raises(ValueError, match="forward of its own"):
        ft.remat_sequential(Residual(nn.Tanh()))
