"""Hugging Face models, with their default attention, dropout, caches and outputs."""

import pytest
import torch
from measure import peak_bytes
from support import assert_equal, assert_is_gradient
from torch.func import functional_call

import ftcheck as ft

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")


def tiny(name):
    """A model with random weights, deep enough for remat to matter."""
    sizes = {"vocab_size": 5000, "hidden_size": 32, "num_hidden_layers": 10, "num_attention_heads": 4}
    llama = {"intermediate_size": 96, "num_key_value_heads": 2, "attention_dropout": 0.1}
    config = transformers.AutoConfig.for_model(name, **sizes, **(llama if name == "llama" else {}))
    return transformers.AutoModel.from_config(config).requires_grad_(False)


class Problem:
    def __init__(self, model):
        self.model, self.tokens = model, torch.randint(0, 5000, (2, 6))
        self.params = {name: 1.1 * p for name, p in model.named_parameters() if p.dim() == 1}

    def loss(self, params, tokens, **options):
        return functional_call(self.model, params, tokens, options).last_hidden_state.sin().mean()

    def turn_remat_on(self):
        ft.remat_modules(self.model, transformers.modeling_layers.GradientCheckpointingLayer)

    def assert_same_with_remat(self, run, tolerance=0.0):
        torch.manual_seed(1)
        want = run(torch.func)
        self.turn_remat_on()
        torch.manual_seed(1)
        assert_equal(run(ft), want, tolerance)


@pytest.fixture(params=["gpt2", "llama"])
def problem(request):
    return Problem(tiny(request.param).eval())


def test_first_order_with_dropout(problem):
    problem.model.train()
    problem.assert_same_with_remat(lambda lib: lib.grad(problem.loss)(problem.params, problem.tokens), 1e-6)


def test_memory_falls(problem):
    problem.model.train()
    tokens = torch.randint(0, 5000, (1, 96))
    plain = peak_bytes(lambda: torch.func.grad(problem.loss)(problem.params, tokens))
    problem.turn_remat_on()
    assert peak_bytes(lambda: ft.grad(problem.loss)(problem.params, tokens)) < plain / 6


def test_per_sample_gradients(problem):
    problem.model.train()
    gradients = lambda lib: lib.vmap(lib.grad(problem.loss), (None, 0), randomness="different")
    problem.assert_same_with_remat(lambda lib: gradients(lib)(problem.params, problem.tokens[:, None]), 1e-6)


def test_a_cache_carries_gradients_between_calls(problem):
    def loss(params):
        first = functional_call(problem.model, params, problem.tokens, {"use_cache": True})
        value = problem.loss(params, problem.tokens[:, :1], past_key_values=first.past_key_values)
        assert first.past_key_values.get_seq_length() == 7
        return value

    problem.assert_same_with_remat(lambda lib: lib.grad(loss)(problem.params), 1e-6)


def test_a_model_output_is_a_pytree(problem):
    run = ft.remat(lambda params, tokens: functional_call(problem.model, params, tokens, {"use_cache": False}))
    output, pullback = ft.vjp(lambda params: run(params, problem.tokens), problem.params)
    assert list(pullback(output)[0]) == list(problem.params)
    mapped = ft.vmap(run, (None, 0))(problem.params, problem.tokens[:, None])
    assert type(mapped) is type(output)
    assert_equal(mapped.last_hidden_state[:, 0], output.last_hidden_state, 1e-3)


@pytest.mark.parametrize("mode", ["reverse", "mixed"])
@pytest.mark.slow
def test_second_order(problem, mode):
    problem.turn_remat_on()
    loss = lambda params: problem.loss(params, problem.tokens[:1])
    v = {name: torch.randn_like(p) for name, p in problem.params.items()}
    along_v = lambda params: sum((g * v[name]).sum() for name, g in ft.grad(loss, mode=mode)(params).items())
    flat = lambda tree: torch.cat(list(tree.values()))
    got, want = flat(ft.grad(along_v)(problem.params)), flat(ft.hvp(loss, problem.params, v))
    assert (got - want).norm() < 1e-3 * want.norm()


def test_maml_against_finite_differences(float64):
    problem = Problem(tiny("gpt2").double().eval())
    problem.turn_remat_on()
    loss = lambda gain, tokens: problem.loss({"h.0.ln_1.weight": gain}, tokens)
    adapted = lambda gain, tokens: loss(gain - ft.grad(loss)(gain, tokens), tokens)
    fn = lambda gain: ft.vmap(adapted, (None, 0))(gain, problem.tokens[:, None]).sum()
    gain = problem.params["h.0.ln_1.weight"].detach()
    assert_is_gradient(ft.grad(fn)(gain), fn, gain)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("remat", [lambda fn: fn, ft.remat])
def test_the_models_own_checkpointing_points_to_remat_modules(problem, reentrant, remat):
    problem.model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    with pytest.raises(ft.RematError, match="remat_modules"):
        ft.grad(remat(problem.loss))(problem.params, problem.tokens)


@pytest.mark.slow
def test_the_examples():
    import lm_data_weights
    import lm_gradient_norms
    import lm_long_hvp

    assert lm_long_hvp.main(length=8) < 1e-3
    weights, peak = lm_data_weights.main(steps=2, meta_steps=1, length=10, sentences=2, budget="100MiB")
    assert weights[:2].min() > weights[2:].max() and peak <= 100 * 2**20
    norms = lm_gradient_norms.main(
        length=3, sentences=["One two three", "Red green blue", "One two three"]
    ).tolist()
    assert norms[0] == pytest.approx(norms[2], rel=1e-4) != norms[1]
