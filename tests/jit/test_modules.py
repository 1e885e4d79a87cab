"""`jit(module)` and `remat_modules(..., jit=...)`."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from measure import held_bytes
from support import BACKENDS, MIB, assert_equal, no_remat
from torch import nn
from torch.func import functional_call

import ftcheck as ft

CAPTURES = []


class Block(nn.Module):
    def __init__(self, index=0, scale=1.0):
        super().__init__()
        self.index, self.scale, self.linear = index, scale, nn.Linear(4, 4)

    def forward(self, x):
        CAPTURES.append(None)
        return x + self.linear(x).sin().sin() * self.scale


def in_place(model):
    ft.remat_modules(model, lambda name, _: name == "", jit="eager")
    return model


@pytest.mark.parametrize("wrap", [ft.jit, lambda model: ft.jit(ft.remat(model)), in_place])
def test_training_with_batch_norm_dropout_and_frozen_weights(wrap, device, float64):
    def train(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(Block(), nn.BatchNorm1d(4), nn.Dropout(), Block())
        model[0].linear.bias.requires_grad_(False)
        model[3].linear.weight = model[0].linear.weight
        fast, optimizer = wrap(model), torch.optim.Adam(model.parameters(), 0.1)
        for step in range(8):
            model.train(step % 2 == 0)
            if step == 4:
                CAPTURES.clear()
            optimizer.zero_grad()
            fast(torch.randn(6, 4)).square().mean().backward()
            optimizer.step()
        return dict(model.state_dict())

    want = train(no_remat)
    assert_equal(train(wrap), want, 1e-6)
    assert CAPTURES == []


def test_blocks_share_a_capture_unless_they_read_something_different():
    def captures(*scales):
        model = nn.Sequential(*(Block(i, scale) for i, scale in enumerate(scales)))
        x = torch.randn(2, 4, requires_grad=True)
        want = torch.autograd.grad(model(x).sum(), [*model.parameters()])
        ft.remat_modules(model, Block, jit="eager")
        CAPTURES.clear()
        assert_equal(torch.autograd.grad(model(x).sum(), [*model.parameters()]), want, 1e-6)
        return len(CAPTURES)

    assert captures(1.0) == captures(1.0, 1.0, 1.0) == captures(1.0, 2.0, 1.0, 2.0) / 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("wrap", [lambda model: ft.jit(ft.remat(model)), in_place])
def test_a_copy_is_jitted_and_has_its_own_weights(wrap, duplicate):
    model, x = wrap(Block()), torch.randn(MIB // 16, 4)
    model(x)
    copied = duplicate(model)
    copied.linear.weight.data.zero_()
    assert_equal(copied(x), x + copied.linear.bias.sin().sin())
    CAPTURES.clear()
    assert held_bytes(lambda: copied(x).sum()) < 1.1 * MIB and CAPTURES == []


@pytest.mark.parametrize("wrap", [ft.jit, in_place])
def test_a_jitted_module_can_be_freed(wrap):
    model = wrap(Block())
    model(torch.ones(4)).sum().backward()
    weak = weakref.ref(model.linear)
    del model
    gc.collect()
    assert weak() is None


def test_the_handle_undoes_it_and_the_back_end_is_checked():
    model = Block()
    ft.remat_modules(model, Block, jit="eager").remove()
    assert type(model) is Block
    with pytest.raises(ValueError, match="jit must be 'eager' or 'inductor'"):
        ft.remat_modules(model, Block, jit=True)


@pytest.mark.parametrize("cls", [nn.LSTM, nn.GRU])
def test_a_recurrent_module(cls):
    model, x = cls(3, 3), torch.randn(4, 2, 3)
    gradients = lambda model: torch.autograd.grad(model(x)[0].sum(), [*model.parameters()])
    assert_equal(gradients(ft.jit(model)), gradients(model), 1e-5)


def test_a_lazy_module_and_a_parametrized_one():
    model = nn.Sequential(nn.LazyLinear(3), nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)))
    jitted, x = ft.jit(model), torch.randn(2, 4)
    gradients = lambda model: torch.autograd.grad(model(x).sum(), [*model.parameters()])
    for _ in range(3):
        assert_equal(gradients(jitted), gradients(model), 1e-5)


def llama(**options):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 16}
    transformers = pytest.importorskip("transformers")
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=3, **sizes, **options))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_language_model_under_functional_call(backend):
    model, ids = llama(use_cache=False).requires_grad_(False), torch.randint(16, (2, 5))
    params = {name: each.detach() + 0.1 for name, each in model.named_parameters() if "q_proj" in name}
    gradient = ft.grad(lambda params: functional_call(model, params, ids).logits.sin().sum())
    want = gradient(params)
    ft.remat_modules(model, type(model.model.layers[0]), jit=backend)
    assert_equal(gradient(params), want, 1e-5)
    assert len(ft.explain(gradient, params).graphs) <= 3  # the first layer's input needs no gradient


def test_a_kv_cache_runs_uncaptured_with_one_warning():
    model, ids = llama(), torch.randint(16, (2, 5))
    want = model(ids)
    ft.remat_modules(model, type(model.model.layers[0]), jit="eager")
    with pytest.warns(UserWarning, match="use_cache=False") as caught:
        got, _ = model(ids), model(ids)
    assert len(caught) == 1
    assert_equal(got.past_key_values.layers[2].keys, want.past_key_values.layers[2].keys)
    assert_equal(got.logits, want.logits)


def test_blocks_that_are_alike_share_their_derivatives_under_torch_func():
    class Block(nn.Linear):
        def forward(self, x):
            CAPTURES.append(None)
            return super().forward(x).tanh()

    def captures(depth):
        model = nn.Sequential(*(Block(3, 3) for _ in range(depth)))
        ft.remat_modules(model, Block, jit="eager")
        params = {name: each.detach() for name, each in model.named_parameters()}
        CAPTURES.clear()
        ft.hvp(lambda p: functional_call(model, p, torch.ones(3)).sum(), params, params)
        return len(CAPTURES)

    assert captures(8) == captures(3)
