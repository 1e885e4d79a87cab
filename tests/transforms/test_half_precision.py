"""The gradient of a tensor that many chunks or steps share adds up in float32."""

import gc
import weakref

import pytest
import torch
from support import no_remat, rotated

import ftcheck as ft

COUNT = 320  # bfloat16 holds this number, and a sum of ones in it stops at 256


def chunked(**options):
    return lambda term, xs: ft.vmap(term, chunk_size=1, **options)(xs).sum()


def scanned(wrap):
    return lambda term, xs: ft.scan(wrap(lambda carry, x: (carry, term(x))), torch.zeros(()), xs)[1].sum()


LOOPS = {
    "stacked": chunked(),
    "summed": chunked(reduce="sum"),
    "unrolled": scanned(no_remat),
    "rolled": scanned(ft.jit),
    "jitted chunks": lambda term, xs: chunked()(ft.jit(term), xs),
}
NESTS = {
    "grad of grad": lambda f, w: ft.grad(lambda w: ft.grad(f)(w).sum())(w),
    "backward": lambda f, w: torch.autograd.grad(f(w.requires_grad_()), w)[0],
    "hvp": lambda f, w: ft.hvp(f, w, w),
    "vmap(grad)": lambda f, w: ft.vmap(ft.grad(f))(w[None])[0],
    "grad": lambda f, w: ft.grad(f)(w),
}


@rotated(loop=LOOPS, nest=NESTS)
def test_every_term_counts(loop, nest, device):
    w, xs = torch.ones(2, dtype=torch.bfloat16), torch.ones(COUNT, 2, dtype=torch.bfloat16)
    gradient = NESTS[nest](lambda w: LOOPS[loop](lambda x: (w * w * x).sum() / 2, xs), w)
    assert (gradient.tolist(), gradient.dtype) == ([COUNT] * 2, w.dtype)


def test_a_rolled_sweep_and_the_cast_that_autocast_shares():
    w, xs = torch.ones(2, 2, requires_grad=True), torch.ones(COUNT, 2)
    with torch.autocast("cpu", torch.bfloat16):
        loss = chunked()(lambda x: (x @ w).sum(), xs)
    assert torch.autograd.grad(loss, w)[0].unique().tolist() == [COUNT]
    rolled = lambda w: LOOPS["rolled"](lambda x: (x @ w).sum(), xs.bfloat16())
    assert ft.jit(ft.grad(rolled))(w.bfloat16()).unique().tolist() == [COUNT]


def test_a_weight_that_only_the_second_derivative_follows():
    w, xs = torch.ones((), dtype=torch.bfloat16), torch.ones(COUNT, dtype=torch.bfloat16)
    forces = lambda w: ft.grad(lambda xs: chunked()(lambda x: w * x, xs))(xs).sum()
    assert ft.grad(forces)(w) == COUNT


def test_a_carry_that_is_cut_off_and_a_second_backward_pass():
    w = torch.ones((), dtype=torch.bfloat16, requires_grad=True)
    step = lambda carry, i: ((carry.detach() if i == 20 else carry) + w.float(), w * 1)
    carry, _ = ft.scan(step, torch.zeros(()), torch.arange(COUNT + 20))
    assert [torch.autograd.grad(carry, w, retain_graph=True)[0] for _ in range(2)] == [COUNT] * 2


def test_the_hooks_keep_no_graph_alive():
    w, scale = torch.ones((), dtype=torch.bfloat16, requires_grad=True), torch.ones((), dtype=torch.bfloat16)
    loss, alive = chunked()(lambda x, scale=scale: w * scale, torch.ones(16)), weakref.ref(scale)
    gc.disable()
    try:
        loss.backward(retain_graph=True)
        del loss, scale
        assert alive() is None
    finally:
        gc.enable()


def test_a_weight_in_the_carry_is_not_rolled():
    step = ft.jit(lambda w, x: (w, (w * x).sum()))
    w, xs = torch.ones((), dtype=torch.bfloat16), torch.ones(COUNT, dtype=torch.bfloat16)
    with pytest.warns(UserWarning, match="half-precision weight in its carry"):
        assert ft.grad(lambda w: ft.scan(step, w, xs)[1].sum())(w) == COUNT


def test_sparse_and_dense_terms_together():
    table = torch.nn.Embedding(2, 1, sparse=True, dtype=torch.bfloat16)
    step = lambda carry, i: (carry, (table.weight[1] if i else table(i)) * 1)
    ft.scan(step, None, torch.tensor([0] * 5 + [1] * 12))[1].sum().backward()
    assert table.weight.grad.tolist() == [[5], [12]]
