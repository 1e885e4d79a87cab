"""What a GPU brings: raw kernels, streams, fused attention, cuDNN, and waiting for the device."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from measure import held_bytes
from support import MIB, assert_equal, assert_exact, big_leaf, leaf, logged, with_gradient
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import _disable_current_modes

import ftcheck as ft
from ftcheck._torch.compilers import inductor
from ftcheck._torch.tensors import is_armed

aten = torch.ops.aten
# Its name lets `-k cuda` find these.
on_cuda = pytest.mark.parametrize(
    "device",
    [pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))],
    indirect=True,
)


def launch(kernel, *tensors):
    """As Triton does: take the pointers, and work where neither a mode nor a version counter sees it."""
    for each in tensors:
        each.data_ptr()
    with _disable_current_modes(), torch.no_grad():
        kernel(*(each.data for each in tensors))


class Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        launch(lambda x: x.copy_(x.flip(0)), x)
        return x.view_as(x)

    backward = staticmethod(lambda ctx, cotangent: cotangent.flip(0))


def filled_twice(x):
    scale = torch.empty_like(x)
    launch(lambda out: out.fill_(2), scale)
    first = (x + scale).sin() + (x - scale).sin()
    launch(lambda out: out.fill_(3), scale)
    return first * (x + scale).sin()


@pytest.mark.parametrize("fn", [lambda x: (Rotate.apply(x * 2) * x).sin(), filled_twice])
@pytest.mark.parametrize("policy", [ft.save_nothing, ft.save_everything], ids=str)
def test_a_raw_kernels_write(fn, policy, device):
    assert_exact(lambda remat: with_gradient(remat(fn, policy=policy)))


def test_a_raw_write_to_indices(device):
    def fn(x):
        picked = x.topk(2)[1]
        first = x[picked + 0].sin()
        launch(lambda picked: picked.zero_(), picked)
        return first

    assert_exact(lambda remat: with_gradient(remat(fn)))


def test_a_backward_kernel_may_reuse_what_it_saved(device):
    class Square(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x * x)

        @staticmethod
        def backward(ctx, cotangent):
            launch(lambda x, cotangent: x.mul_(2 * cotangent), x := ctx.saved_tensors[0], cotangent)
            return x

    fn = lambda x: ((hidden := x @ x) + 1).sin() + Square.apply(hidden).sin()
    assert_exact(lambda remat: with_gradient(remat(fn, policy=ft.save_matmuls), 4, 4))


class Swish(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x * x.sigmoid())
    backward = staticmethod(lambda ctx, cotangent: cotangent * ctx.saved_tensors[0])


def test_a_custom_function_is_recomputed_and_a_sort_keeps_only_its_indices(device):
    x = big_leaf()
    held = lambda op: held_bytes(lambda: ft.remat(lambda x: op(x.sin()).sin().sum())(x), device)
    assert held(Swish.apply) < MIB / 8
    assert held(lambda x: x.sort()[0]) < (2.1 if device == "cuda" else 0.1) * MIB


def test_reads_of_a_raw_kernels_result_share_one_copy(device):
    def fn(x):
        launch(lambda out: out.fill_(2), made := torch.empty_like(x))
        return sum((x + k * made).sin().sum() for k in range(4))

    x = big_leaf()
    assert held_bytes(lambda: ft.remat(fn)(x), device) < 1.1 * MIB


@torch.library.custom_op("ftcheck_tests::product", mutates_args=())
def product(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x * w


product.register_autograd(lambda ctx, cotangent: (cotangent, cotangent))


def waits(run):
    """How often it reads a value from the device, or compares two tensors there."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as seen:
        run()
    is_state = lambda event: event.input_shapes[0] == [16]  # of a generator, which is on the CPU
    names = ("aten::equal", "aten::_local_scalar_dense", "aten::nonzero")
    return [event.name for event in seen.events() if event.name in names and not is_state(event)]


@on_cuda
def test_a_training_step_never_waits_for_the_device(device):
    x, w = leaf(64), leaf(64)
    block = ft.remat(lambda x: product(F.dropout(x.sin() * w), w).sin() + product(x, w))
    assert waits(lambda: block(x).sum().backward()) == []
    loss = lambda x: (x * w).sin().sum()
    assert waits(lambda: ft.grad(loss, mode="mixed")(x).sum().backward()) == []


@on_cuda
def test_mixed_mode_gives_nan_after_a_change_that_nothing_else_shows(device, monkeypatch):
    monkeypatch.setattr("ftcheck._transforms.mixed.gradient.watch_inputs", lambda inputs, results: None)
    x, w = leaf(), torch.ones(2**17)
    gradient = ft.grad(lambda x: (x * w[:5]).sin().sum(), mode="mixed")(x)
    w.data.add_(1)
    assert torch.autograd.grad(gradient.sum(), x)[0].isnan().all()
    torch.accelerator.synchronize()
    with pytest.raises(ft.RematError, match="earlier step"):
        ft.grad(torch.sum, mode="mixed")(x)


@on_cuda
def test_record_stream_is_not_lost_on_a_tripwire_and_is_no_write(device, monkeypatch):
    recorded, side, x = [], torch.Stream(device), big_leaf()
    original = torch.Tensor.record_stream
    spy = lambda tensor, stream: recorded.append((is_armed(tensor), stream)) or original(tensor, stream)
    monkeypatch.setattr(torch.Tensor, "record_stream", spy)

    def fn(x):
        aten.record_stream(hidden := x.sin(), side)
        return hidden.sin().sum()

    assert held_bytes(lambda: ft.remat(fn)(x), device) < MIB / 8
    assert recorded == [(False, side)]


@on_cuda
def test_what_another_stream_reads_is_recorded_there(device, monkeypatch):
    recorded, side, main = [], torch.Stream(device), torch.accelerator.current_stream()
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: recorded.append(stream))

    def fn(x):
        hidden = x.cos()
        side.wait_stream(main)
        with side:
            result = (hidden * 2).sin().sum()
        main.wait_stream(side)
        return result

    result = ft.remat(fn)(x := leaf())
    assert side in recorded
    recorded.clear()
    assert_equal(torch.autograd.grad(result, x), torch.autograd.grad(fn(x), x))
    assert side in recorded  # the replay of `cos`, from the kept `x`


@on_cuda
def test_second_order_across_streams_is_right_or_explained(device):
    side, main = torch.Stream(device), torch.accelerator.current_stream()

    def fn(x):
        hidden = x.sin()
        side.wait_stream(main)
        with side:
            hidden = hidden.sin()
        main.wait_stream(side)
        return hidden.sum()

    x = leaf()
    want = torch.autograd.grad(ft.grad(fn)(x).sum(), x)[0]
    try:
        assert_equal(ft.grad(lambda x: ft.grad(fn)(x).sum())(x), want, 1e-6)
    except ft.RematError as error:
        assert "one device and stream" in str(error)


@contextlib.contextmanager
def attention_kernel(backend, dtype):
    with sdpa_kernel(backend):
        try:
            F.scaled_dot_product_attention(*torch.ones(3, 1, 2, 16, 64, dtype=dtype))
        except RuntimeError:
            pytest.skip("this device has no such kernel")
        yield


KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
NESTS = {
    "backward over grad": lambda f, x: with_leaf(lambda x: f(x - 0.1 * ft.grad(f)(x)), x),
    "backward over a weight": lambda f, x: with_leaf(lambda w: ft.grad(lambda x: w * f(x))(x).sum(), x.sum()),
    "backward over vmap": lambda f, x: with_leaf(lambda x: ft.vmap(f)(torch.stack([x, 2 * x])).sum(), x),
    "grad over vmap": lambda f, x: ft.grad(lambda x: ft.vmap(f)(torch.stack([x, 2 * x])).sum())(x),
    "vmap over grad": lambda f, x: ft.vmap(ft.grad(f))(torch.stack([x, 2 * x])),
    "verify": lambda f, x: with_leaf(ft.remat(f, verify=True), x),
}


def with_leaf(fn, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(fn(x), x)[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", KERNELS, ids=lambda backend: backend.name)
@pytest.mark.parametrize("nest", NESTS)
@pytest.mark.parametrize("masked", [False, True])
def test_fused_attention(backend, nest, masked, device):
    x, mask = torch.randn(2, 2, 16, 64) / 2, torch.ones(16, 16).tril().bool() if masked else None
    if masked and backend is SDPBackend.FLASH_ATTENTION and device == "cuda":
        pytest.skip("it takes no mask")
    fused = lambda x: F.scaled_dot_product_attention(*[x.half()] * 3, mask).float().sin().sum()
    scores = lambda x: x @ x.mT / 8 if mask is None else (x @ x.mT / 8).masked_fill(~mask, -1e9)
    with attention_kernel(backend, torch.float16):
        got = NESTS[nest](fused, x)
    want = NESTS[nest](lambda x: (scores(x).softmax(-1) @ x).sin().sum(), x)
    assert (got - want).norm() < 0.02 * want.norm()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", KERNELS, ids=lambda backend: backend.name)
def test_mixed_mode_with_dropout_in_attention_and_autocast_inside(backend, device):
    @torch.autocast(device, torch.bfloat16)
    def fn(x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.3).float().sin().sum()

    def meta_gradient(mode):
        torch.manual_seed(0)
        return with_leaf(lambda x: ft.grad(fn, mode=mode)(x).square().sum(), torch.randn(1, 2, 16, 64) / 2)

    with attention_kernel(backend, torch.bfloat16):
        got, want = meta_gradient("mixed"), meta_gradient("reverse")
    assert (got - want).norm() < 0.1 * want.norm()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", KERNELS[1:], ids=lambda backend: backend.name)
@pytest.mark.parametrize("dims", [(0, None), (None, 0)])
def test_vmap_of_attention_over_the_query_or_the_mask_alone(backend, dims, device):
    fn = lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask)
    batches = torch.randn(3, 2, 2, 16, 64).half(), torch.rand(3, 16, 16) > 0.3
    given = [each if dim == 0 else each[0] for each, dim in zip(batches, dims)]
    with attention_kernel(backend, torch.float16):
        assert_equal(ft.vmap(fn, dims)(*given)[0], fn(*(each[0] for each in batches)), 1e-2)


@pytest.mark.filterwarnings("ignore")
def test_an_lstm_under_functional_call(device):
    model, x = nn.LSTM(4, 4), torch.randn(3, 2, 4)
    loss = lambda params: torch.func.functional_call(model, params, (x,))[0].sum()
    got = ft.grad(loss)({name: each.detach() for name, each in model.named_parameters()})
    assert_equal(tuple(got.values()), torch.autograd.grad(model(x)[0].sum(), list(model.parameters())), 1e-3)


@pytest.mark.filterwarnings("ignore")
def test_dropout_in_a_region_leaves_that_of_an_rnn_alone(device):
    def program(remat):
        model, x, results = nn.LSTM(4, 4, 2, dropout=0.5), leaf(3, 2, 4), []
        for _ in range(3):
            hidden = remat(lambda x: (F.dropout(x) + torch.rand_like(x)).sin())(model(x)[0])
            results.append(torch.autograd.grad(hidden.sum(), x))
        return results

    assert_exact(program, tolerance=1e-6)


def test_explain_a_backward_pass_that_clones(device):
    x = leaf(4, 4)
    assert ft.explain(lambda: x.T.reshape(-1).view(4, 4).T.reshape(-1).sin().sum().backward()).peak_bytes > 0


def test_mixed_mode_keeps_the_default_device():
    fn = lambda x: (x * torch.arange(4.0)).sin().sum()
    with torch.device("meta"):
        assert with_leaf(lambda x: ft.grad(fn, mode="mixed")(x).sum(), torch.ones(4)).is_meta


@on_cuda
def test_mixed_mode_copies_no_generator_in_a_graph_capture(device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    calls, x = [], leaf()
    fn = lambda x: calls.append(None) or F.dropout(x, 0.0).sin().sum()
    assert_equal(with_leaf(lambda x: ft.grad(fn, mode="mixed")(x).sum(), x), -x.sin().detach(), 1e-6)
    assert len(calls) == 1


@on_cuda
def test_jit_copies_no_generator_in_a_graph_capture(device, monkeypatch):
    x, fn = leaf(), logged(lambda x: F.dropout(x).sin().sum())
    (jitted := ft.jit(fn))(x).backward()
    calls = len(fn.log)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    jitted(x).backward()
    assert len(fn.log) == calls + 1


def test_inductor_compiles_with_no_autocast_on_any_device(device, monkeypatch):
    seen = []
    compile_ = lambda graph, *_: seen.append(torch.is_autocast_enabled(device)) or graph.forward
    monkeypatch.setattr(inductor, "compile_graph", compile_)
    with torch.autocast(device, torch.bfloat16):
        ft.jit(lambda x: (x @ x).float().sum() * 1.234, backend="inductor")(torch.ones(3, 3))
    assert seen == [False]


S = lambda *shape: torch.Size(shape)
QKV = [S(2, 8, 3, 16)] * 3


@pytest.mark.parametrize(
    "op, args, result, flops",
    [
        (aten.bmm.dtype, [S(2, 3, 4), S(2, 4, 5), torch.float32], S(2, 3, 5), 240),
        (aten.addmm.dtype, [S(5), S(3, 4), S(4, 5), torch.float32], S(3, 5), 120),
        (aten.linear.default, [S(3, 4), S(5, 4)], S(3, 5), 120),
        (aten._scaled_mm_v2.default, [S(3, 4), S(4, 5)], S(3, 5), 120),
        (aten._flash_attention_forward.default, [*QKV, None, None, 8, 8], QKV[0], 4 * 6 * 64 * 16),
        (aten._efficient_attention_forward.default, [*QKV, *[None] * 5], QKV[0], 4 * 6 * 64 * 16),
    ],
    ids=lambda each: each.name() if hasattr(each, "name") else "",
)
def test_the_matmuls_of_other_devices(op, args, result, flops):
    call = ft.OpCall(op, (result,), 0, frozenset(), lambda: (args, {}), None)
    assert ft.save_matmuls(call) and call.flops == flops


@on_cuda
def test_a_budget_sees_what_only_the_allocator_knows(device):
    def fn(x):
        with _disable_current_modes():
            hidden = x.new_empty(6 * MIB, dtype=torch.uint8)
        for _ in range(6):
            x = x.sin()
        held.append(torch.cuda.memory_allocated() - before)
        return x.sum() + 0 * hidden.numel()

    x, held, before = big_leaf(), [], torch.cuda.memory_allocated() + MIB
    ft.remat(lambda x: fn(x.cos()), policy=ft.memory_budget(10 * MIB))(x)
    assert held[0] <= 10 * MIB


def seeded_gradient(fn, x):
    torch.manual_seed(0)
    return with_leaf(lambda x: fn(x).float().sin().sum(), x)


@pytest.mark.filterwarnings("error:jit", "ignore::UserWarning:torch")
@pytest.mark.parametrize("backend", KERNELS[1:], ids=lambda backend: backend.name)
@pytest.mark.parametrize("rolled", [False, True])
def test_jitted_attention_has_the_same_dropout(backend, rolled, device):
    step = lambda h, _: (F.scaled_dot_product_attention(h, h, h, dropout_p=0.2).contiguous(), None)
    twice = lambda step: lambda h: step(step(h, None)[0], None)[0]
    fn = (lambda h: ft.scan(ft.jit(step), h, length=2)[0]) if rolled else twice(ft.jit(ft.remat(step)))
    x = torch.randn(1, 2, 16, 64).half()
    with attention_kernel(backend, torch.float16):
        assert_equal(seeded_gradient(fn, x), seeded_gradient(twice(step), x), 1e-2)


@pytest.mark.parametrize("rolled", [False, True])
def test_jacrev_of_jitted_dropout_sees_the_forward_mask(rolled, device):
    jitted, x = ft.jit(lambda h, _=None: (F.dropout(h), None)), torch.rand(16) + 1
    fn = (lambda h: ft.scan(jitted, h, length=2)[0]) if rolled else lambda h: jitted(h)[0]
    jacobian, y = ft.jacrev(lambda x: (fn(x),) * 2, has_aux=True)(x)
    assert_equal(jacobian, (y / x).diag(), 1e-6)


@pytest.mark.filterwarnings("ignore")
def test_a_capture_leaves_the_dropout_of_an_rnn_alone(device):
    def program(jit):
        model, x, results = nn.LSTM(4, 4, 2, dropout=0.5), leaf(3, 2, 4), []
        for _ in range(3):
            hidden = jit(lambda x: F.dropout(x).sin())(model(x)[0])
            results.append(torch.autograd.grad(hidden.sum(), x))
        return results

    assert_exact(program, ft.jit, 1e-6)


@on_cuda
def test_a_function_that_waits_for_a_stream_is_not_captured(device):
    side = torch.Stream(device=device)
    jitted = ft.jit(lambda x: (torch.accelerator.current_stream().wait_stream(side), 2 * x)[1])
    with pytest.warns(UserWarning, match="cannot be captured.*because fn uses"):
        jitted(torch.ones(2))


@on_cuda
def test_a_loop_that_draws_runs_as_it_is_in_a_graph_capture(device, monkeypatch):
    loss = logged(lambda h: ft.scan(lambda h, _: (F.dropout(h.tanh()), None), h, length=4)[0].sum())
    (jitted := ft.jit(ft.grad(loss)))(x := torch.ones(8))
    loss.log.clear()
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    jitted(x)
    assert len(loss.log) == 1


def test_custom_root_allows_for_the_rounding_of_convolutions(device):
    kernel, x = torch.randn(8, 8, 3, 3) / 10, torch.randn(2, 8, 8, 8)
    layer = lambda z, x: (F.conv2d(z, kernel, padding=1) + x).tanh()
    iterate = lambda z, x: functools.reduce(layer, [x] * 40, z)
    implicit = ft.custom_root(lambda z, x: layer(z, x) - z)(iterate)
    want, got = (ft.grad(lambda x: solve(0 * x, x).square().sum())(x) for solve in (iterate, implicit))
    assert (got - want).norm() <= 1e-2 * want.norm()
