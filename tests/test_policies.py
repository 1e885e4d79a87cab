import pickle

import pytest
import torch
import torch.nn.functional as F
from measure import held_bytes, matmul_flops, op_count
from support import MIB, assert_exact, big_leaf, leaf, no_remat, sines

import ftcheck as ft

aten = torch.ops.aten


def costly(x):
    return ft.checkpoint_name({"y": x.erf()}, "costly")["y"].sin().sin().sum()


DERIVATIVES = {
    "grad": ft.grad,
    "second": lambda f: ft.grad(lambda x: ft.grad(f)(x).sum()),
    "third": lambda f: ft.grad(lambda x: ft.grad(lambda x: ft.grad(f)(x).sum())(x).sum()),
    "hessian": ft.hessian,
    "vmap": lambda f: lambda x: ft.vmap(ft.grad(f))(x[None]),
    "backward": lambda f: lambda x: f(x.requires_grad_()).backward(),
}


@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize(
    "policy, keeps",
    [
        (ft.save_nothing, False),
        (ft.save_matmuls, False),
        (ft.save_everything, True),
        (ft.save_names("costly"), True),
        (ft.save_ops(aten.erf), True),
        (ft.save_ops(aten.erf.default), True),
        (ft.save_matmuls | ft.save_names("costly"), True),
        (ft.save_matmuls & ft.save_names("costly"), False),
        (~ft.save_matmuls, True),
        (~ft.save_names("costly"), False),
        (lambda call: call.op is aten.erf.default, True),
        ((lambda call: call.bytes > 0) & ft.save_ops(aten.erf), True),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_what_a_policy_keeps_is_computed_once(policy, keeps, derivative):
    count = op_count(lambda: DERIVATIVES[derivative](ft.remat(costly, policy=policy))(torch.ones(3)), "erf")
    assert (count == 1) == keeps


def test_a_name_reaches_a_value_that_its_own_op_has_saved():
    fn = ft.remat(lambda x: ft.checkpoint_name(x.tan(), "tan").sum(), policy=ft.save_names("tan"))
    assert op_count(lambda: ft.grad(fn)(torch.ones(3)), "tan") == 1


@pytest.mark.parametrize("derivative", ["grad", "second", "vmap"])
def test_save_matmuls_repeats_none(derivative):
    weight = torch.randn(4, 4)
    fn = lambda x: ((x @ weight).relu_() @ x).sin().sum()
    flops = lambda remat: matmul_flops(
        lambda: DERIVATIVES[derivative](remat(fn, policy=ft.save_matmuls))(torch.ones(4, 4))
    )
    assert flops(ft.remat) == flops(no_remat)


@pytest.mark.parametrize(
    "layer, kernel",
    [
        (lambda x: F.conv2d(x, x), "convolution"),
        (lambda x: F.scaled_dot_product_attention(x, x, x), "_scaled_dot_product_flash_attention_for_cpu"),
    ],
)
def test_save_matmuls_covers_convolution_and_attention(layer, kernel):
    count = lambda policy: op_count(
        lambda: ft.remat(lambda x: layer(x).sin().sum(), policy=policy)(leaf(1, 1, 4, 4)).backward(), kernel
    )
    assert (count(ft.save_matmuls), count(ft.save_nothing)) == (1, 2)


def test_save_ops_follows_a_product_into_vmap():
    fn = ft.remat(lambda x: (x @ x).sin().sum(), policy=ft.save_ops(aten.mm))
    assert op_count(lambda: ft.vmap(ft.grad(fn))(torch.ones(2, 3, 3)), "bmm") == 3


def test_save_everything_holds_what_autograd_holds(device):
    x, fn = big_leaf(), lambda x: sines(x * 2 + 1).neg().sum()
    plain = held_bytes(lambda: fn(x), device)
    assert held_bytes(lambda: ft.remat(fn, policy=ft.save_everything)(x), device) == pytest.approx(
        plain, abs=1024
    )


def test_a_choice_that_backward_does_not_need_is_dropped(device):
    x, frozen = leaf(MIB // 256, 64), torch.eye(64)
    fn = ft.remat(lambda x: (x @ frozen @ frozen @ frozen).sum(), policy=ft.save_matmuls)
    assert held_bytes(lambda: fn(x), device) < 0.1 * MIB


def test_a_predicate_sees_shapes_bytes_and_flops():
    calls = []
    ft.remat(lambda x: (x @ torch.ones(3, 4)).sin(), policy=lambda call: bool(calls.append(call)))(leaf(2, 3))
    (call,) = (call for call in calls if call.op is aten.mm.default)
    assert (call.shapes, call.input_shapes, call.bytes, call.flops) == (((2, 4),), ((2, 3), (3, 4)), 32, 48)


@pytest.mark.parametrize("op", [aten.linear, aten.matmul, aten.softmax.int, aten.view, aten.dropout])
def test_an_op_that_cannot_match_warns_at_the_callers_line(op):
    with pytest.warns(UserWarning, match="can never match") as caught:
        ft.save_ops(op)
    assert caught[0].filename == __file__


def test_a_mistyped_name_warns():
    with pytest.warns(UserWarning, match="'cotsly'.*'costly'"):
        ft.grad(ft.remat(costly, policy=ft.save_names("cotsly")))(torch.ones(3))


def test_regions_may_share_a_policy_and_use_different_names():
    policy = ft.save_names("only first", "only second")
    block = lambda name: ft.remat(lambda x: ft.checkpoint_name(x.erf(), name).sin(), policy=policy)
    run = lambda: block("only second")(block("only first")(leaf())).sum().backward()
    assert op_count(run, "erf") == 2


def test_policies_are_values():
    make = lambda: ~(ft.save_ops(aten.mm) | ft.save_names("a")) & ft.save_matmuls | ft.save_nothing
    assert make() == make() == pickle.loads(pickle.dumps(make())) and hash(make()) == hash(make())


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda: ft.remat(costly, policy="matmuls"), "policy must be"),
        (lambda: ft.remat(costly, policy=None), "policy must be"),
        (lambda: ft.remat(costly, policy=aten.mm), r"save_ops\(aten.mm\)"),
        (lambda: ft.remat(costly, policy=ft.save_names), "call save_names"),
        (lambda: ft.remat(costly, policy=lambda ctx, op: True), "policy must be"),
        (lambda: ft.remat(costly, policy=lambda call: None)(leaf()), "must return a bool"),
        (lambda: ft.save_matmuls | 3, "policy must be"),
        (lambda: ft.save_matmuls or ft.save_nothing, "combine policies with"),
        (lambda: ft.save_ops(torch.mm), "takes ops"),
        (lambda: ft.save_names(["a"]), "as a str"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(TypeError, match=words):
        call()


def test_a_part_that_the_policy_cut_off_need_not_be_recomputable():
    def program(remat):
        x, weight, shift = leaf(4, 2), leaf(2, 2), torch.ones(2)
        block = lambda x: ((x + shift).sin(), (x @ weight).cos().sin())
        _unused, used = remat(block, policy=ft.save_matmuls)(x)
        shift.zero_()
        return torch.autograd.grad(used.sum(), (x, weight))

    assert_exact(program)


def test_a_whole_packet_prints_as_one_name():
    assert repr(ft.save_ops(aten.add, aten.mul.Tensor)) == "save_ops(aten.add, aten.mul.Tensor)"
