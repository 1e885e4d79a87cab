"""In-place writes: exact where the recorder can see them, and an error where it matters and cannot."""

import ctypes

import numpy as np
import pytest
import torch
from measure import held_bytes
from support import MIB, POLICIES, assert_exact, big_leaf, leaf, sines, with_gradient
from torch.autograd import grad

import ftcheck as ft


def in_place_chain(x):
    return x.cos().mul_(2).add_(x).tanh_()


def through_views(x):
    y = torch.stack([x, x.cos()])
    before = (y + 1).sin()
    y[0, 1:3].mul_(3)
    y.T[4].zero_()
    return before * y.sin()


def out_arguments(x):
    total, empty = torch.ones(5), torch.empty(0)
    before = x + total
    torch.add(x.detach(), 2, out=total)
    torch.mul(total, total, out=empty)
    return (before + total).sin() * (x + empty).sin()


def foreach(x):
    parts = [x.detach() + 1, x.detach() + 2]
    before = (x + parts[0]).sin()
    torch._foreach_mul_(parts, 3.0)
    return before * (x + parts[0] + parts[1]).sin()


def resized(x):
    grown = torch.ones(2)
    before = (x + grown.sum()).sin()
    return before * (x + grown.resize_(5).fill_(3)).sin()


def storage_swapped(x):
    other = torch.zeros(5)
    return (x + other).sin() * (x + other.set_(x.detach().cos())).sin()


def reshaped_in_place(x):
    y = x.cos()
    before = (y + 1).sin()
    return before * y.unsqueeze_(0).t_().sin()


def as_other_dtypes(x):
    y = x.detach().float().exp()
    y.view(torch.int32).bitwise_and_(-256)
    return (x + y).sin()


def through_data_after_it_was_saved(x):
    y = x.sigmoid()
    y.data.round_()
    return y.sin()


def hidden_in_a_schema(x):
    mean, variance = torch.zeros(1), torch.ones(1)
    before = (x + mean).sin()
    torch.batch_norm_update_stats(x.detach()[:, None], mean, variance, 0.5)
    return before * (x + mean + variance).sin()


def from_numpy_twice(x):
    scale = torch.zeros(5)
    array = scale.numpy()
    array[:] = 2
    first = (x + scale).sin()
    array[:] = 3
    second = (x + scale).sin()
    array[:] = 4
    return first * second


def a_reused_numpy_buffer(x):
    array = np.ones(5, np.float32)
    first = (x + torch.from_numpy(array)).sin()
    array += 1
    return first


def a_buffer_from_dlpack(x):
    array = np.zeros(5, np.float32)
    shift = torch.from_dlpack(array)
    for i in range(3):
        array[:] = i
        x = (x + shift).sin()
    return x


def numpy_into_a_kept_result(x):
    shift = torch.ones(5).to_sparse().to_dense()
    y = (x + shift).sin()
    shift.numpy()[:] = 0
    return y


def through_dlpack(x):
    y = x.detach().exp()
    before = (x + y).sin()
    np.from_dlpack(y)[:] = 5
    return before * (x + y).sin()


def numpy_after_it_was_saved(x):
    y = x.exp()
    y.detach().numpy()[:] = 1
    return y


class RawCopy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        source, result = x * 2, torch.zeros_like(x)
        ctypes.memmove(result.data_ptr(), source.data_ptr(), result.nbytes)
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]


class RawInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctypes.memset(x.data_ptr(), 0, 8)
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, g):
        return g


def a_raw_kernel(x):
    return RawCopy.apply(x.sin()).sin()


def a_raw_kernel_in_place(x):
    return RawInPlace.apply(x.sin()).sin()


def a_raw_kernel_into_empty(x):
    filled = torch.empty(5)
    ctypes.memset(filled.data_ptr(), 63, filled.nbytes)
    return (x + filled).sin()


SEEN = [
    in_place_chain,
    through_views,
    out_arguments,
    foreach,
    resized,
    storage_swapped,
    reshaped_in_place,
    as_other_dtypes,
    through_data_after_it_was_saved,
    hidden_in_a_schema,
]
RAW_KERNELS = [a_raw_kernel, a_raw_kernel_in_place, a_raw_kernel_into_empty]
FOREIGN = [
    a_buffer_from_dlpack,
    numpy_into_a_kept_result,
    from_numpy_twice,
    a_reused_numpy_buffer,
    through_dlpack,
    numpy_after_it_was_saved,
]


@pytest.mark.parametrize("policy", POLICIES[:2], ids=str)
@pytest.mark.parametrize("fn", SEEN)
def test_writes_by_ops(fn, policy, device):
    assert_exact(lambda remat: with_gradient(remat(fn, policy=policy)))


@pytest.mark.parametrize("policy", POLICIES[:2], ids=str)
@pytest.mark.parametrize("fn", [*RAW_KERNELS, *FOREIGN])
def test_writes_behind_the_dispatcher(fn, policy):
    assert_exact(lambda remat: with_gradient(remat(fn, policy=policy)))


@pytest.mark.parametrize("fn", [*SEEN, *RAW_KERNELS])
def test_writes_under_the_rules_for_accelerators(fn, no_tripwire):
    assert_exact(lambda remat: with_gradient(remat(fn)))


def test_accelerators_keep_indices(no_tripwire):
    x = big_leaf()
    assert held_bytes(lambda: ft.remat(lambda x: x.sin().sort()[0].sum())(x)) >= 2 * MIB


def test_the_region_overwrites_its_input_and_so_does_the_caller(device):
    def program(remat):
        x, state = leaf(), torch.ones(5)
        y = remat(lambda x: (x + state).sin() * (x + state.mul_(2)).sin())(x)
        state.add_(1)
        return grad(y.sum(), x), state

    assert_exact(program)


def test_a_small_write_costs_a_small_copy(device):
    x, cache = leaf(), torch.ones(MIB // 20, 5)

    def fn(x):
        before = (x + cache.sum(0)).sin()
        cache[3] = x.detach()
        return before * (x + cache.sum(0)).sin()

    assert held_bytes(lambda: ft.remat(fn)(x), device) < 0.01 * MIB


def test_the_users_numpy_views_stay_attached():
    shift = torch.ones(5)
    array = shift.numpy()
    y = ft.remat(lambda x: (x + shift).sin())(leaf())
    array[:] = 7
    assert shift.tolist() == [7] * 5 and not torch._C._is_cow_tensor(y)


def test_a_custom_function_in_torch_ops_still_saves_memory():
    class Sines(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.cos())
            return x.sin()

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensors[0]

    x = big_leaf()
    assert held_bytes(lambda: ft.remat(lambda x: sines(Sines.apply(x.sin())).sum())(x)) < 0.1 * MIB


def test_a_backward_that_overwrites_what_it_saved_spoils_no_other_use(device):
    class Destructive(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.square() / 2

        @staticmethod
        def backward(ctx, g):
            return ctx.saved_tensors[0].mul_(g)

    def program(remat):
        def fn(x):
            shared = x.cos()
            return remat(lambda y: (y + 1).sin())(shared) + 3 * Destructive.apply(shared)

        return with_gradient(remat(fn))

    assert_exact(program)


def an_input(x, shift):
    y = ft.remat(lambda: (x + shift).sin())()
    shift.mul_(2)
    return y


def an_input_read_through_data(x, shift):
    y = ft.remat(lambda: (x + shift.data).sin())()
    shift.mul_(2)
    return y


def a_saved_input(x, shift):
    y = ft.remat(lambda: x * shift)()
    shift.mul_(2)
    return y


def a_saved_result_inside(x, shift):
    return ft.remat(lambda: x.exp().mul_(2))()


def a_saved_result_outside(x, shift):
    return ft.remat(lambda: x.exp())().mul_(2)


def a_kept_product_with_its_own_counter(x, shift):
    def fn():
        y = (x[None, None] * 1).expand(2, 1, 5).contiguous() @ torch.eye(5)
        return y, (y + 1).sin()

    y, z = ft.remat(fn, policy=ft.save_matmuls)()
    y.add_(1)
    return z


@pytest.mark.parametrize(
    "program",
    [
        an_input,
        an_input_read_through_data,
        a_saved_input,
        a_saved_result_inside,
        a_saved_result_outside,
        a_kept_product_with_its_own_counter,
    ],
)
def test_a_write_to_what_backward_needs_names_the_shape_and_line(program, device):
    y = program(leaf(), torch.ones(1024, 5))  # too large to be copied
    with pytest.raises(ft.RematError, match=r"float32 tensor of shape \[.*5\].*test_writes\.py:\d+ \(.*clone"):
        y.sum().backward()


def test_freed_memory_is_an_error_and_not_a_crash(device):
    shift = torch.ones(1024, 5)
    y = ft.remat(lambda x: (x + shift).sin())(leaf())
    shift.untyped_storage().resize_(0)
    with pytest.raises(ft.RematError, match="freed"):
        y.sum().backward()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="such a storage survives")
@pytest.mark.parametrize("sizes", [[0], [0, 20], [40]])
def test_resizing_a_storage_of_the_region_is_an_error_and_not_a_crash(sizes):
    def fn(x):
        scratch = torch.ones(5)
        y = (x + scratch).sin()
        for size in sizes:
            scratch.untyped_storage().resize_(size)
        return y, scratch

    with pytest.raises(ft.RematError, match="freed or resized"):
        ft.remat(fn)(torch.ones(5, requires_grad=True))
    assert ft.grad(ft.remat(torch.exp))(torch.tensor(0.0)) == 1


@pytest.mark.parametrize("write", [lambda t: t.data.add_(1), lambda t: t.numpy().fill(2)])
def test_verify_catches_an_unseen_write_to_an_input(write):
    shift = torch.ones(5)
    y = ft.remat(lambda x: ft.remat(lambda x: (x + shift).sin())(x), verify=True)(leaf())
    write(shift)
    with pytest.raises(ft.RematError, match=r"verify: .*\[5\] that aten.add.Tensor reads at .*test_writes"):
        y.sum().backward()


def test_verify_names_the_first_op_whose_replay_differs(no_tripwire):
    def fn(x):
        scale = torch.zeros(5)
        scale.numpy()[:] = 2
        return (x + scale).sin().sin()

    with pytest.raises(ft.RematError, match=r"verify: aten.zeros.default at .*scale = torch.zeros"):
        ft.remat(fn, verify=True)(leaf()).sum().backward()
