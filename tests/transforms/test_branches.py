"""Branches on data under vmap."""

import pytest
import torch
from support import assert_equal, logged, no_remat
from torch import nn
from torch.func import functional_call

import ftcheck as ft

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:vmap")


def newton(a):
    y = a
    while (y * y - a).abs() > 1e-9:
        y = (y + a / y) / 2
    return {"root": y, "label": "same"}


def looped(fn, xs):
    return torch.stack([fn(x) for x in xs])


@pytest.mark.parametrize("wrap", [no_remat, ft.remat, ft.grad, lambda f: ft.grad(ft.grad(f, mode="mixed"))])
@pytest.mark.parametrize("chunk_size", [None, 3])
def test_a_loop_that_stops_at_a_tolerance(wrap, chunk_size, device, float64):
    fn, xs = wrap(lambda a: newton(a)["root"]), torch.tensor([2.0, 900, 1, 2.1, 30], requires_grad=True)
    got, want = ft.vmap(fn, chunk_size=chunk_size)(xs), looped(fn, xs)
    assert_equal(*((each, torch.autograd.grad(each.sum() + 0 * xs.sum(), xs)) for each in (got, want)), 1e-9)


def test_nested_vmaps_dims_and_sums():
    fn, xs = lambda x: x.sin() if x > 0 else x * int(x.floor().long()), torch.randn(4, 3) * 2
    want = looped(lambda row: looped(fn, row), xs)
    assert_equal(ft.vmap(ft.vmap(fn), 1, 1)(xs), want)
    assert_equal(ft.vmap(ft.vmap(fn), chunk_size=2, reduce="sum")(xs), want.sum(0), 1e-6)


def test_examples_that_agree_run_once_whatever_they_write():
    count = torch.zeros(())
    fn = logged(lambda x: x + count.add_(1) if torch.equal(x > 0, torch.tensor(True)) else -x)
    assert ft.vmap(fn)(torch.ones(3)).tolist() == [2, 2, 2] and len(fn.log) == 1


@pytest.mark.parametrize(
    "fn, randomness, words",
    [
        (lambda x, state: x if state.add_(1) * x > 0 else -x, "error", "writes to"),
        (lambda x, state: x if x * (state or state.add_(1)) > 0 else -x, "error", "writes to"),
        (lambda x, state: x.mul_(2) if x > 0 else x, "error", "writes to"),
        (lambda x, state: x if x + torch.rand(()) / 9 > 0 else -x, "different", "draws random"),
        (lambda x, state: (x, 1 if x > 0 else 2), "error", "constants"),
        (lambda x, state: x.expand(2 if x > 0 else 3), "error", "shapes"),
    ],
)
def test_what_a_second_call_would_get_wrong_is_refused(fn, randomness, words):
    state = torch.zeros(())
    with pytest.raises(ft.RematError, match=words):
        ft.vmap(fn, (0, None), randomness=randomness)(torch.tensor([1.0, -1.0]), state)
    assert state <= 1


def test_draws_that_a_second_call_cannot_change():
    xs = torch.tensor([1.0, -1.0, 1.0])
    same = ft.vmap(lambda x: torch.rand(()) if x > 0 else -torch.rand(()), randomness="same")(xs)
    assert same[0] == -same[1] == same[2]
    after = ft.vmap(lambda x: torch.rand(()) if x > 0 else -torch.rand(()), randomness="different")(xs)
    assert len(after.abs().unique()) == 3 and after.sign().tolist() == xs.tolist()


def test_groups_of_one_warn():
    with pytest.warns(UserWarning, match="5 examples into 5 groups"):
        ft.vmap(lambda n: sum(range(n)) * n)(torch.arange(5))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "encoder"])
def test_per_sample_gradients_with_padding_masks(name, float64):
    masks = torch.tensor([[1, 1, 1, 0], [1, 1, 1, 1], [1, 0, 0, 0]])
    if name == "encoder":
        model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
        xs, options = torch.randn(3, 4, 8), lambda mask: {"src_key_padding_mask": mask[None] == 0}
    else:
        transformers = pytest.importorskip("transformers")
        size = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model(name, vocab_size=20, **size)
        )
        xs, options = torch.randint(1, 20, (3, 4)), lambda mask: {"attention_mask": mask[None]}
    params = {key: each.detach() for key, each in model.eval().named_parameters()}
    gradient = ft.grad(
        lambda p, x, mask: functional_call(model, p, x[None], options(mask))[0].flatten()[:8].sin().sum()
    )
    got = ft.vmap(gradient, (None, 0, 0))(params, xs, masks)
    for i in range(3):
        assert_equal({key: each[i] for key, each in got.items()}, gradient(params, xs[i], masks[i]), 1e-6)


@pytest.mark.parametrize("reduce", [None, "sum"])
@pytest.mark.parametrize("other", [lambda x: 0.0, lambda x: x.expand(3), lambda x: x.double()])
def test_chunks_must_agree_as_groups_do(other, reduce):
    with pytest.raises(ft.RematError, match="on every branch"):
        ft.vmap(lambda x: x if x > 0 else other(x), chunk_size=2, reduce=reduce)(torch.tensor([-1.0, -2, 3, 4]))


def test_the_same_numbers_in_a_region_but_not_from_a_generator():
    x, generator = torch.tensor([[1.0] * 32, [-1.0] * 32]), torch.Generator()
    fn = lambda x, **options: (x * torch.rand(32, **options) * (1 if x[0] > 0 else 2)).sum()
    first, second = ft.vmap(ft.grad(ft.remat(fn)), randomness="same")(x)
    assert_equal(2 * first, second)
    with pytest.raises(ft.RematError, match="draws random"):
        ft.vmap(ft.grad(ft.remat(fn)), randomness="same")(x, generator=generator)
