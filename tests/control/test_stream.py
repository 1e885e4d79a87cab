"""`stream`: what stacked batches give, with few of them held."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
from control.training import NESTS, batch_at, seeded, stacked, trained
from measure import peak_bytes
from support import BACKENDS, MIB, assert_equal, rotated
from torch.utils.data import DataLoader, TensorDataset

import ftcheck as ft

pytestmark = pytest.mark.usefixtures("float64")

ALL_NESTS = NESTS | {"twice": lambda fn: ft.grad(lambda w: ft.grad(fn)(w).square().sum())}
WRAPS = {"unrolled": lambda fn: fn, "rolled": lambda fn: ft.jit(fn, strict=True)}


def total(xs, **options):
    return lambda a: ft.scan(lambda h, x: ((h * a + x.sum()).sin(), None), a, xs, **options)[0]


@rotated(nest=[name for name in ALL_NESTS if name != "autograd"], wrap=WRAPS, reverse=[False, True, True])
def test_it_gives_what_stacked_batches_give(nest, wrap, reverse, device):
    run = lambda xs: seeded(WRAPS[wrap](ALL_NESTS[nest](trained(xs, reverse=reverse))))
    assert_equal(run(ft.stream(batch_at, 5)), run(stacked(5)), 1e-10)


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_capture_serves_streams_that_are_alike(backend):
    captures = []
    gradient = ft.jit(lambda xs, a: captures.append(0) or ft.grad(total(xs))(a), backend=backend, strict=True)
    for data in torch.randn(2, 6, 3):
        assert_equal(
            gradient(ft.stream(list(data)), torch.ones(())), ft.grad(total(data))(torch.ones(())), 1e-10
        )
    assert len(captures) == 1


@pytest.mark.parametrize("wrap", WRAPS)
def test_it_holds_a_few_batches(wrap):
    gradient = WRAPS[wrap](ft.grad(total(ft.stream(lambda i: torch.full((MIB // 8,), i / 100), 40))))
    gradient(torch.ones(()))
    assert peak_bytes(lambda: gradient(torch.ones(()))) <= 4 * MIB  # the source's, its copy, and a checksum's


@dataclasses.dataclass
class Batch:
    x: np.ndarray
    scale: float


@pytest.mark.parametrize("wrap", WRAPS)
def test_arrays_numbers_and_a_buffer_that_the_source_reuses(wrap):
    buffer, data = np.zeros(3), torch.randn(5, 3)

    def source(i):
        buffer[:] = data[i].numpy()
        return Batch(buffer, float(i))

    xs = ft.stream(source, 5)
    final = lambda a: ft.scan(lambda h, b: ((h * b.x * b.scale + a).sin(), None), a, xs)[0].sum()
    want = lambda a: ft.scan(lambda h, x: ((h * x + a).sin(), None), a, data * torch.arange(5)[:, None])[
        0
    ].sum()
    assert_equal(WRAPS[wrap](ft.grad(final))(torch.ones(3)), ft.grad(want)(torch.ones(3)), 1e-10)


@pytest.mark.parametrize("wrap", WRAPS)
def test_a_batch_that_changes_is_refused_with_its_step_and_path(wrap):
    counts = [itertools.count() for _ in range(6)]
    source = lambda i: {"a": torch.ones(2), "b": torch.full((2,), 1.0 + (i == 4) * next(counts[i]))}
    xs = ft.stream(source, 6)
    final = lambda a: ft.scan(lambda h, x: ((h * x["b"]).sin(), None), a, xs)[0].sum()
    with pytest.raises(ft.RematError, match=r"batch\['b'\] of step 4"):
        WRAPS[wrap](ft.grad(final))(torch.ones(2))


def test_a_source_that_draws_without_a_seed_is_refused_and_moves_no_generator():
    state = torch.get_rng_state()
    with pytest.raises(ft.RematError, match="Seed any augmentation"):
        ft.jit(ft.grad(total(ft.stream(lambda _: torch.randn(2), 4))))(torch.ones(()))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({"x": torch.ones(1)}, r"batch\['x'\] is float32\[1\] on cpu at step 3"),
        ({"y": 1.0}, "batch 3 is not like"),
    ],
)
def test_a_batch_unlike_the_first_is_refused(odd, words):
    xs = ft.stream(lambda i: odd if i == 3 else {"x": torch.ones(2)}, 4)
    with pytest.raises(ft.RematError, match=words):
        ft.scan(ft.jit(lambda h, x: (h + x["x"], None)), torch.ones(2), xs)


@pytest.mark.parametrize("wrap", [lambda fn: fn, ft.jit])
@pytest.mark.parametrize("nest", [ft.grad, ft.vmap, ft.jacfwd, NESTS["autograd"]])
@pytest.mark.filterwarnings("ignore:jit")
def test_a_transformed_tensor_cannot_come_through_a_source(nest, wrap):
    with pytest.raises(ft.RematError, match="close over"):
        nest(wrap(lambda table: total(ft.stream(lambda i: 2 * table[i], 3))(torch.ones(()))))(torch.ones(3, 3))


@pytest.mark.parametrize("nest", [ft.grad, ft.jacfwd])
def test_a_constant_that_is_made_under_a_transform_can(nest):
    def final(a, stream):
        table = torch.arange(6.0).view(3, 2) * a.detach()
        return total(stream(table))(a)

    streamed = lambda table: ft.stream(lambda i: table[i], 3)
    assert_equal(nest(final)(torch.ones(()), streamed), nest(final)(torch.ones(()), lambda table: table), 1e-12)


def test_a_loader_is_refused_with_lines_that_work():
    loader = DataLoader(TensorDataset(data := torch.randn(6, 2)), batch_size=2)
    for refused in (
        lambda: ft.stream(loader),
        lambda: total(loader)(torch.ones(())),
        lambda: ft.stream(iter([])),
    ):
        with pytest.raises(TypeError, match="batch_sampler") as caught:
            refused()
    names = {"loader": loader, "ftcheck": ft}
    exec("\n".join(line.strip() for line in str(caught.value).splitlines()[1:]), names)
    assert_equal(ft.scan(lambda h, x: (h, x[0]), None, names["xs"])[1], data.view(3, 2, 2))
