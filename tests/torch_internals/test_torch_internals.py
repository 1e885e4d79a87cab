"""What ftcheck assumes of torch's private names. A failure here means that torch has changed.

A name that is gone fails the import. These tests are for names that stay and come to mean something else.
"""

import copy
import re
import subprocess
import sys
import warnings
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from measure import op_count
from support import needs_compiler
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd.graph import disable_saved_tensors_hooks, saved_tensors_hooks
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from ftcheck._torch import (
    autograd,
    backends,
    dispatch,
    distributed,
    functorch,
    messages,
    nodes,
    ops,
    overrides,
    profiler,
    pytree,
    tensors,
)
from ftcheck._torch.compilers import dynamo, inductor, libraries, script, tracing

aten = torch.ops.aten


def test_a_missing_name_is_a_clear_import_error():
    code = "import torch; del torch._C._functorch.maybe_get_bdim; import ftcheck"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "ImportError: ftcheck needs torch._C._functorch.maybe_get_bdim" in error


class Spy(dispatch.Mode):
    def __init__(self, probe=lambda op, args: op):
        super().__init__()
        self.probe, self.seen = probe, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(self.probe(op, args))
        return op(*args, **(kwargs or {}))


def test_a_mode_sits_below_the_transforms():
    x = torch.ones(2, 3)
    with dispatch.below_user_modes(Spy(lambda op, args: tensors.kind_of(args[0]).dense)):
        spy = dispatch.innermost_mode(Spy)
        torch.vmap(torch.func.grad(lambda x: x.sin().sum()))(x)
    assert spy.seen and all(spy.seen) and dispatch.mode_count() == 0


def test_bare_ops_are_hidden_from_autograd_autocast_and_modes():
    x = torch.ones(2, 2, requires_grad=True)
    with Spy() as spy, torch.autocast("cpu"), dispatch.Bare():
        y = x @ x
    assert (spy.seen, y.requires_grad, y.dtype) == ([], False, torch.float32)


def test_a_handler_ignores_lazy_conjugates_until_they_are_restored():
    z = torch.tensor(1j)
    excluded = lambda: torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Conjugate)
    with Spy(lambda op, args: (excluded(), dispatch.restore_math_bits(), excluded())) as spy:
        z.sin()
    assert spy.seen == [(True, None, False)] and not excluded()


def test_tracing_is_noticed():
    seen = []
    torch.fx.experimental.proxy_tensor.make_fx(lambda x: seen.append(dispatch.is_tracing()) or x)(torch.ones(1))
    assert seen == [True] and not dispatch.is_tracing()


def test_kinds_of_tensor():
    x = torch.ones(2, dtype=torch.complex64)
    with torch.inference_mode():
        assert not tensors.kind_of(torch.ones(1)).versioned
    assert tensors.kind_of(x.conj()) == (True, True, False, True, True, False)
    assert tensors.kind_of(x.conj().imag).neg
    zero = torch._efficientzerotensor(2)
    assert tensors.is_zero_tensor(zero)
    assert not any(
        tensors.kind_of(each).dense for each in (x.to_sparse(), x.real.contiguous().to_mkldnn(), zero)
    )


def test_a_counter_follows_writes_and_holds_no_memory():
    x = torch.ones(3)
    counter, storage = tensors.counter_of(x), weakref.ref(x.untyped_storage())
    x[0] = 2
    tensors.with_counter(torch.ones(2), counter).add_(1)
    assert tensors.version(counter) == tensors.version(x) == 2
    del x
    assert storage() is None


@pytest.mark.parametrize(
    "touch", [torch.Tensor.data_ptr, torch.Tensor.numpy, torch.Tensor.zero_, torch.Tensor.__dlpack__]
)
def test_the_tripwire_springs_without_moving_the_data(touch):
    x = torch.ones(3)
    address = x.data_ptr()
    assert tensors.arm(x) and x.sum() == 3 and tensors.is_armed(x)
    touch(x)
    assert not tensors.is_armed(x) and x.data_ptr() == address


def test_hooks_are_silent_under_a_ban_until_it_is_lifted():
    seen, x = [], torch.ones(1, requires_grad=True)
    hooks = (lambda t: seen.append(1), lambda _: x)
    with disable_saved_tensors_hooks("banned"), autograd.hooks_pushed(hooks):
        x.sin()
        with autograd.ban_lifted():
            x.sin()
        assert autograd.hooks_are_banned() and autograd.top_hooks() == hooks
    assert seen == [1] and autograd.top_hooks() is None


class OldStyle(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())


def beside_hooks(x):
    with saved_tensors_hooks(id, id):
        torch.func.grad(torch.sum)(x)


def fake_numpy(x):
    with tracing.fake_tensors():
        x.sin().numpy()


def armed_in_a_loop(_):
    loss = F.ctc_loss(torch.zeros(3, 1, 2, requires_grad=True), torch.tensor([[1]]), [3], [1])
    with Spy(lambda op, args: [tensors.arm(arg) for arg in args if isinstance(arg, torch.Tensor)]):
        loss.backward()


def csr_under_grad(x):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.func.grad(lambda x: (x.to_sparse_csr() @ x).sum())(x[0])


def escaped(x):
    leaked = []
    torch.vmap(lambda row: leaked.append(row) or row)(x)
    leaked[0].sin()


def dual_dtensor(x):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        shared = DTensor.from_local(x, init_device_mesh("cpu", (1,)))
        torch.func.jvp(torch.sin, (shared,), (shared,))
    finally:
        dist.destroy_process_group()


FAILURES = {
    "NO_TANGENT_FOR_A_DTENSOR": dual_dtensor,
    "ARMED_IN_A_LOOP": armed_in_a_loop,
    "HOOKS_REFUSED": beside_hooks,
    "NO_SETUP_CONTEXT": torch.func.grad(OldStyle.apply),
    "REQUIRES_GRAD_REFUSED": torch.func.grad(lambda x: x.detach().requires_grad_()),
    "CAPTURED_TENSOR_WRITTEN": lambda x: torch.func.grad(lambda _: x.add_(1))(x),
    "BATCHED_BATCH_NORM": lambda x: torch.vmap(nn.BatchNorm1d(2))(x),
    "RANDOM_UNDER_VMAP": torch.vmap(F.dropout),
    "NO_FORWARD_DERIVATIVE": lambda x: torch.func.jvp(lambda x: x.igamma(x), (x,), (x,)),
    "NO_STORAGE": torch.func.grad(lambda x: x.untyped_storage()),
    "NO_DATA_POINTER": torch.func.grad(lambda x: x.detach().numpy()),
    "NO_STRIDES": csr_under_grad,
    "ESCAPED_VMAP": escaped,
    "BRANCH_UNDER_VMAP": torch.vmap(lambda row: row if row.sum() else -row),
    "NO_NUMPY": fake_numpy,
    "MODIFIED_IN_PLACE": lambda x: x.requires_grad_().exp().add_(1).sum().backward(),
}


@pytest.mark.parametrize("name", [name for name in vars(messages) if name.isupper()])
def test_torch_fails_in_the_words_that_we_look_for(name):
    with pytest.raises(RuntimeError) as caught:
        FAILURES[name](torch.ones(2, 2, 2))
    assert getattr(messages, name) in str(caught.value)


def test_nodes_say_what_they_are():
    x = torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
    for y in (F.layer_norm(x, (3,)), F.batch_norm(x, None, None, training=True)):
        (slope,) = torch.autograd.grad(y, x, x, create_graph=True)
        assert [nodes.norm_order(each.grad_fn) for each in (x.sin(), y, slope)] == [0, 1, 2]
    assert [nodes.temporaries(each.grad_fn) for each in (x + 1, x.sin(), x.erf(), x.sinc())] == [0, 1, 2, 7]
    assert nodes.cotangent_bytes(x.sin().grad_fn, 0) == x.nbytes


def test_the_profiler_reports_each_allocation_in_order():
    with profiler.allocations() as changes:
        torch.empty(256), torch.empty(512)
    assert [(device, size) for device, _, size in changes][:2] == [("cpu", 1024), ("cpu", 2048)]
    assert sum(size for _, _, size in changes) == 0


def test_the_profiler_can_be_paused_inside_a_backward_pass_and_leaves_no_callback():
    def hook(_):
        with profiler.current_recording().paused():
            torch.empty(1000)
        torch.empty(2000)

    (x := torch.ones((), requires_grad=True)).register_hook(hook)
    with profiler.allocations() as changes:
        x.backward()
        torch.empty(3000)
    assert [size for _, _, size in changes if size > 100] == [8000, 12000]
    with torch.profiler.profile(acc_events=True) as recorded:
        x.sin()
    assert [event.name for event in recorded.events()] == ["aten::sin"] and profiler.current_recording() is None


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.nonzero])
def test_a_fake_tensor_says_when_its_data_is_needed(read):
    x = torch.ones(1)
    with tracing.fake_tensors(), pytest.raises(tracing.NEEDS_DATA):
        read(x.sin())


def test_an_edge_outlives_its_data():
    x = torch.ones(3, requires_grad=True)
    y = x * 2
    attach, storage = autograd.save_edge(y), weakref.ref(y.untyped_storage())
    del y
    assert storage() is None
    assert torch.autograd.grad(attach(torch.zeros(3)).sum(), x)[0].tolist() == [2, 2, 2]


def test_a_running_backward_can_be_inspected():
    seen, number = [], autograd.next_sequence_number()
    y = torch.ones((), requires_grad=True).sin()

    def inspect(_):
        seen.extend(
            (autograd.running_sequence_number(), autograd.graph_task_id() >= 0, autograd.graph_is_retained())
        )
        autograd.after_backward(lambda: seen.append("after"))

    y.grad_fn.register_prehook(inspect)
    y.backward()
    assert seen == [number, True, False, "after"]
    assert (autograd.running_sequence_number(), autograd.graph_task_id()) == (-1, -1)


def test_a_mode_is_shown_the_setting_of_a_tensors_hooks():
    seen = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return seen.append(func) or func(*args, **(kwargs or {}))

    with Watch():
        torch.ones(())._backward_hooks = None
    assert overrides.set_hooks in seen


def test_forward_grad_is_off_inside_a_custom_function():
    class Probe(torch.autograd.Function):
        forward = staticmethod(lambda ctx: torch.tensor(autograd.forward_grad_enabled()))

    assert autograd.forward_grad_enabled() and not Probe.apply()


def test_levels_and_wrappers():
    escaped = []

    def inner(x):
        escaped.append(x)
        assert functorch.active_levels() == [("Vmap", 1), ("Jvp", 2), ("Grad", 3)]
        assert (functorch.batch_size(), functorch.jvp_levels(), autograd.in_dual_level()) == (4, [2], True)
        _, dual, batched, plain = functorch.layers(x)
        assert functorch.data_of(functorch.tangent_of(dual)).tolist() == [2] * 4
        assert (functorch.level_of(dual), functorch.batch_dim(batched), plain.shape) == (2, 0, (4,))
        assert functorch.is_tracked(x) and not functorch.started_under_no_grad(0)
        return x

    torch.vmap(lambda x: torch.func.jvp(torch.func.grad(inner), (x,), (2 * x,)))(torch.ones(4))
    assert functorch.is_dead(escaped[0]) and not functorch.is_tracked(escaped[0])
    assert functorch.unwrap_dead(functorch.wrap_dead(plain := torch.ones(1))) is plain


def all_aten_ops():
    names = (
        name[6:].partition(".") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")
    )
    return [getattr(getattr(aten, packet), overload or "default") for packet, _, overload in names]


def test_every_listed_op_exists():
    listed = ops._QUERIES | ops._HIDDEN_WRITES | ops._HIDDEN_VIEWS | ops._IMPURE | ops._MATMULS
    assert listed | ops._FLAGLESS <= {op.overloadpacket.__name__ for op in all_aten_ops()}


ARGUMENTS = {
    "view": ([],),
    "expand": ([2, 1],),
    "transpose": (0, 1),
    "permute": ([1, 0],),
    "unsqueeze": (0,),
    "select": (0, 0),
    "native_layer_norm": ([1], None, None, 0.1),
    "_softmax": (0, False),
    **dict.fromkeys(("add", "sub", "mul", "div"), (2.5,)),
}


@pytest.mark.parametrize("op", ops.BINDINGS, ids=str)
def test_a_binding_runs_exactly_its_op(op):
    name = op.overloadpacket.__name__
    x = torch.ones((1, 1, 1) if name == "bmm" else (1, 1))
    rest = ARGUMENTS.get(name, (x,) * {"mm": 1, "bmm": 1, "addmm": 2}.get(name, 0))
    options = {each.name: each.default_value for each in op._schema.arguments if each.kwarg_only}
    with Spy(lambda op, args: (op, args[1:])) as spy:
        ops.direct_call(op)(x, *rest, **options)
    assert spy.seen == [(op, rest)]


def test_bare_can_be_nested():
    x = torch.ones(2, requires_grad=True)
    for _ in range(2):
        with dispatch.Bare():
            with dispatch.Bare():
                assert not x.sin().requires_grad
            assert not x.sin().requires_grad
        assert x.sin().requires_grad


def test_no_op_hides_a_write_that_torch_knows_of():
    for op in filter(ops.reaches_modes, all_aten_ops()):
        info = torch._C._SchemaInfo(op._schema)
        known = {each.name for each in op._schema.arguments if info.is_mutable(each.name)}
        assert known <= {each.name for each in ops.written_parameters(op)}, op


def test_every_op_with_a_generator_is_tagged_random():
    with_generator = [op for op in all_aten_ops() if ops.generator_parameter(op) and ops.reaches_modes(op)]
    assert with_generator and all(torch.Tag.nondeterministic_seeded in op.tags for op in with_generator)
    assert ops.overload_with_generator(aten.randn.default) is aten.randn.generator


def public_flags():
    cudnn, mkldnn, matmul = torch.backends.cudnn, torch.backends.mkldnn, torch.backends.cuda.matmul
    return [
        *(torch.are_deterministic_algorithms_enabled(), mkldnn.enabled, torch._C._get_nnpack_enabled()),
        *(cudnn.enabled, cudnn.benchmark, cudnn.deterministic, matmul.allow_fp16_accumulation),
        *(matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction),
        *(
            each.fp32_precision
            for each in (matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn)
        ),
    ]


@pytest.mark.parametrize("switch", dict.fromkeys([*backends.CPU_SWITCHES, *backends.ACCELERATOR_SWITCHES]))
def test_a_switch_moves_one_of_torchs_flags_and_back(switch):
    value, before = switch.get(), public_flags()
    other = {str: "ieee", bool: not value, tuple: (False, False)}[type(value)]
    switch.set(other)
    try:
        assert switch.get() == other != value
        assert sum(now != then for now, then in zip(public_flags(), before)) == 1
    finally:
        switch.set(value)
    assert public_flags() == before


def test_dynamo_stays_out():
    probe = lambda: torch.compiler.is_compiling()
    hidden = dynamo.graph_break(probe)
    assert torch.compile(lambda x: (x + 1, probe(), hidden()), backend="eager")(torch.ones(1))[1:] == (
        True,
        False,
    )


def test_a_function_mode_sees_inside_a_copied_function():
    class Names(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    seen, x = [], torch.ones(2)
    with Names() as mode:
        overrides.body_of(F.layer_norm)(x, (2,))
        assert overrides.find_mode(Names) is mode
    assert seen == [torch.layer_norm]


def test_torchs_pytree_registry():
    children, context, keys = pytree.flatten_one({"a": 1})
    assert dict in pytree.REGISTERED and keys == ["a"]
    assert pytree.unflatten_one(dict, context, children) == {"a": 1}


def test_a_level_can_be_peeled_by_hand():
    def mapped(x):
        level = functorch.innermost_level()
        assert (level.kind, level.batch(), level.unwrap_batched(x)[1]) == ("Vmap", (3, "same"), 1)
        with level.lower():
            assert functorch.innermost_level().kind == "Grad"
        return x

    def differentiated(x):
        level = functorch.innermost_level()
        assert level.lift(x) is x and functorch.level_of(level.lift(outside)) == level.number
        assert functorch.level_of(level.unwrap(x)) < level.number
        return torch.vmap(mapped, 1, randomness="same")(x).sum()

    torch.func.grad(differentiated)(outside := torch.ones(2, 3))
    assert functorch.innermost_level() is None


def test_a_single_level_function_sees_the_wrappers():
    class Doubles(functorch.SingleLevelFunction):
        forward = staticmethod(lambda ctx, x: x * functorch.is_tracking(x))
        backward = staticmethod(lambda ctx, cotangent: 2 * cotangent)

    with functorch.single_level_functions():
        assert torch.func.grad_and_value(Doubles.apply)(torch.tensor(3.0)) == (2, 3)


def test_nothing_reaches_outside_everything_and_nothing_is_lost():
    def inside(x):
        with torch.autocast("cpu"), Spy(), torch.device("meta"), torch.no_grad():
            with dispatch.no_torch_function(), tracing.outside_everything():
                y = torch.ones(2, 2, requires_grad=True)
                assert (y @ y).dtype is torch.float32 and (y @ y).grad_fn and y.is_cpu
                assert not (functorch.current_level() or dispatch.mode_count() or autograd.hooks_are_banned())
                torch._C._dispatch_tls_set_dispatch_key_excluded(
                    torch._C.DispatchKey.AutogradFunctionality, True
                )
                with TorchFunctionMode() as mode:
                    assert overrides.function_modes() == [mode] and torch._C._is_torch_function_mode_enabled()
            assert torch.is_autocast_enabled("cpu") and overrides.function_modes() == []
        return x.sin()

    assert torch.func.grad(inside)(torch.tensor(0.0)) == 1


def test_the_graph_grows_as_it_is_traced():
    def body():
        x, two = torch.empty(2), torch.tensor(2.0)
        assert tracing.is_constant(two) and not tracing.is_constant(x) and not tracing.is_real(x)
        y = x.sin()[:1]
        *_, sine, view = tracing.graph_being_traced().nodes
        assert sine.meta["val"].untyped_storage() is view.meta["val"].untyped_storage()
        return [y]

    assert aten.sin.default in [node.target for node in tracing.trace(body).graph.nodes]


def test_a_tensor_can_pose_as_a_parameter():
    tracing.pose_as_parameter(x := torch.ones(1))
    x.scale = 2
    assert isinstance(x, nn.Parameter) and tracing.is_parameter(x) and tracing.attributes_of(x) == ("scale",)


def test_a_generator_is_known_again_inside_a_mode():
    generator, other = torch.Generator(), torch.Generator()
    with Spy(lambda op, args: args[-1]) as spy:
        torch.poisson(torch.ones(1), generator)
    assert tracing.generator_id(spy.seen[-1]) == tracing.generator_id(generator) != tracing.generator_id(other)


def test_a_missing_tangent_is_an_efficient_zero():
    x = torch.ones(2)
    with Spy() as spy:
        torch.func.jvp(lambda y: y * x, (x,), (x,))
    assert tracing.EFFICIENT_ZEROS in spy.seen


def test_bits_are_flipped_by_ops():
    z = torch.tensor([1 + 2j])
    flipped = tensors.flip_bits(z, conj=True, neg=True)
    assert flipped.is_conj() and flipped.is_neg() and flipped.item() == -1 + 2j


def test_a_fake_has_no_attributes_of_its_own():
    with tracing.fake_tensors():
        fake = torch.ones(2).sin()
    fake.scale = 2
    assert tracing.attributes_of(fake) == ("scale",)


def test_a_module_keeps_its_tensors_in_two_tables():
    module = nn.BatchNorm1d(2)
    assert [name for table in tracing.MODULE_TABLES for name in vars(module)[table]] == [*module.state_dict()]


def test_a_node_names_its_custom_function():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)

    x = torch.ones(1, requires_grad=True)
    assert [autograd.custom_function_of(y.grad_fn) for y in (Double.apply(x), x * 2)] == [Double, None]


def test_hooks_are_seen_after_their_tensor_is_gone():
    y = torch.ones(1, requires_grad=True) * 2
    is_observed = autograd.observers_of(y, but=y.register_hook(id).id)
    assert not is_observed() and len(autograd.hooks_of(y)) == 1
    y.register_hook(torch.neg)
    z = y * 2  # noqa: F841
    del y
    assert is_observed()


def test_batched_gradients_can_be_unwrapped():
    def double(cotangent):
        level = functorch.legacy_level(cotangent)
        batch = functorch.unwrap_legacy(cotangent, level)
        assert batch.shape == (3, 2)
        return functorch.wrap_legacy(batch * 2, level)

    y = (x := torch.ones(2, requires_grad=True)) * 1
    y.register_hook(double)
    assert torch.autograd.grad(y, x, torch.ones(3, 2), is_grads_batched=True)[0].tolist() == [[2, 2]] * 3


def test_spellings_are_what_a_mode_is_shown():
    class Seen(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    x, seen = torch.eye(2), []
    with Seen():
        x.det(), torch.det(x), torch.linalg.det(x), aten.linalg_det(x), aten.det.default(x)
    assert len(set(seen)) == 5 and set(seen) <= set(overrides.spellings("det"))


def test_the_private_kernels_that_have_rules():
    x = torch.tensor([[1.0, 3.0], [3.0, 1.0]])
    assert overrides.segment_reduce(x, "max", lengths=torch.tensor([2])).tolist() == [[3, 3]]
    assert overrides.safe_softmax(torch.full((2,), -torch.inf), 0).tolist() == [0, 0]
    assert torch.equal(overrides.batch_norm_legit(x, None, None, True, 0.1, 0)[0], x - 2)
    assert torch.equal(overrides.batch_norm_with_update(x, None, None, *torch.ones(2, 2), 0.1, 0)[0], x - 2)


def test_autocast_rules_and_custom_ops_are_told_apart():
    assert ops.has_autocast_rule("cdist", torch.ones(1)) and not ops.has_autocast_rule("sin", torch.ones(1))
    assert ops.is_custom(torch.ops.quantized.add) and not any(map(ops.is_custom, (aten.sin, torch.sin)))


def test_the_tangent_of_one_level_can_be_dropped():
    def inner(x):
        primal = functorch.primal_of(x)
        assert functorch.has_tangent(primal) and not functorch.has_tangent(x.detach())
        return primal * x

    push = lambda fn: lambda x: torch.func.jvp(fn, (x,), (torch.ones(2),))[1]
    assert push(push(torch.vmap(inner)))(torch.ones(2)).tolist() == [1, 1]


def test_an_unpacked_tensor_can_be_given_attributes():
    x = torch.ones(2, requires_grad=True)
    with saved_tensors_hooks(
        torch.Tensor.detach, lambda data: autograd.with_attributes(data, {"tag": 1}, True)
    ):
        saved = x.sin().grad_fn._saved_self
    assert (type(saved), saved.tag, saved.requires_grad) == (torch.Tensor, 1, True)
    assert not autograd.in_custom_backward()


def test_a_collective_writes_to_its_first_argument():
    written = lambda op: [each.name for each in ops.written_parameters(op.default)]
    assert written(torch.ops.c10d.allgather_) == ["output_tensors"] and written(torch.ops.c10d.send) == []


def test_mps_has_a_default_generator_to_ask_for():
    assert "Generator" in str(backends.mps_generator.__annotations__["return"])


def test_cudnn_attention_is_known_by_its_node():
    query = torch.ones(1, 1, 8, 8, dtype=torch.float16, device="meta", requires_grad=True)
    assert nodes.needs_a_cotangent(
        aten._scaled_dot_product_cudnn_attention(query, query, query, None, True)[0].grad_fn
    )
    assert not nodes.needs_a_cotangent(query.sin().grad_fn)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_runs_a_bfloat16_lstm_where_it_says_that_it_can():
    with torch.autocast("cpu", torch.bfloat16):
        output, _ = nn.LSTM(2, 2)(torch.ones(3, 1, 2, dtype=torch.bfloat16), [torch.ones(1, 1, 2)] * 2)
    assert (output.dtype is torch.bfloat16) == backends.onednn_has_bfloat16()


def test_a_storage_counts_its_tensors():
    x = torch.ones(2)
    assert tensors.owner_count(x) == 1
    alias = x.detach()
    assert tensors.owner_count(alias) == 2


def test_a_node_shows_what_it_has_saved_without_unpacking_it():
    x, y, index = torch.ones(2, requires_grad=True), torch.ones(2), torch.tensor([0])
    assert [each is y for each in nodes.saved_by((x * y).grad_fn)] == [True]
    assert [each is index for each in nodes.saved_by(x[index].grad_fn)] == [True]
    with saved_tensors_hooks(lambda tensor: tensor, pytest.fail):
        assert nodes.saved_by((x * y).grad_fn) == []


@pytest.mark.parametrize("shape", [(1, 2, 3, 4), (2, 3, 4)])
@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
def test_attention_takes_the_kernel_that_torch_names(shape, dropout_p):
    x = torch.ones(shape, requires_grad=True)
    args = x, x, x, torch.zeros(3, 3), dropout_p, False
    count = op_count(
        lambda: F.scaled_dot_product_attention(*args), "_scaled_dot_product_flash_attention_for_cpu"
    )
    assert backends.picks_flash(*args) == (count == 1)


def test_the_engine_says_which_nodes_it_will_run():
    x, y, seen = torch.ones((), requires_grad=True), torch.ones((), requires_grad=True), []
    product = x.sin() * y.sin()
    below = [node for node, _ in product.grad_fn.next_functions]
    asked = [*below, nodes.edge_of(x)[0], None]
    product.register_hook(lambda _: seen.extend(map(autograd.will_run, asked)))
    torch.autograd.grad(product, x)
    assert seen == [True, False, True, False]


def test_a_node_knows_the_dtype_of_each_result():
    y = torch.ones(2, requires_grad=True).bfloat16()
    assert nodes.cotangent_dtype(*nodes.edge_of(y)) is torch.bfloat16
    assert tensors.is_view(y[0]) and not tensors.is_view(y) and tensors.base_of(y[0]) is y


def test_a_jvp_level_remembers_whether_forward_mode_was_on():
    seen, x = [], torch.ones(())
    note = lambda x: seen.append((functorch.hands_on_tangents(1), functorch.derivative_count())) or x
    torch.func.jvp(note, (x,), (x,))
    with autograd.set_forward_grad_enabled(False):
        torch.func.jvp(torch.vmap(note), (x[None],), (x[None],))
    assert seen == [(True, 1), (False, 1)]


def test_vmaps_can_be_entered_again_under_their_numbers():
    with functorch.vmaps_at({2: (3, "different")}):
        assert functorch.active_levels() == [("Vmap", 1), ("Vmap", 2)]
        assert functorch.data_of(torch.rand(())).numel() == 3
    assert not functorch.current_level()


def test_a_mode_is_not_watching_while_it_handles_a_call():
    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return overrides.is_watching(self)

    with Watch() as mode:
        assert overrides.is_watching(mode) and not torch.ones(())
        with dispatch.no_torch_function():
            assert not overrides.is_watching(mode)


def test_a_subclass_can_be_passed_over():
    x = torch.ones(2).as_subclass(type("Marked", (torch.Tensor,), {}))
    with dispatch.no_subclass_functions():
        assert type(x.sin()) is torch.Tensor
    assert type(x.sin()) is type(x)


def test_a_warm_script_is_found_and_loses_its_fused_plan():
    wave = torch.jit.CompilationUnit("def wave(x):\n    return (x * x).sin() * x + x\n").wave
    assert any(each is wave for each in script.live_scripts())
    assert script.calls_any(wave, ["sin"]) and not script.calls_any(wave, ["cos"])
    x = torch.ones(2, requires_grad=True)
    is_fused = lambda: "DifferentiableGraph" in wave(x).grad_fn.name()
    assert [is_fused() for _ in range(4)][-1] and script.has_run_fused()
    script.drop_fused_plans([wave])
    with script.optimized_execution(False):
        assert not any(is_fused() for _ in range(4)) and not script.has_run_fused()


def test_collectives_and_scopes_are_known_by_their_ops():
    functional = torch.ops._c10d_functional
    assert {functional.all_reduce, torch.ops.c10d.allreduce_.default} <= set(distributed.collective_ops())
    assert functional.wait_tensor not in distributed.collective_ops()
    assert distributed.is_collective(torch.ops.c10d.allreduce_.default)
    with Spy(lambda op, args: (op.overloadpacket, args[0])) as spy, torch.profiler.record_function("FSDP::x"):
        pass
    assert spy.seen[0] == (distributed.open_scope, "FSDP::x") and distributed.is_fsdp_scope("FSDP::x")


def test_the_switches_of_attention_are_all_that_sdpa_kernel_sets():
    before = [switch.get() for switch in backends.ATTENTION_SWITCHES]
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH], set_priority=True):
        inside = [switch.get() for switch in backends.ATTENTION_SWITCHES]
        for switch, value in zip(backends.ATTENTION_SWITCHES, before):
            switch.set(value)
        assert [switch.get() for switch in backends.ATTENTION_SWITCHES] == before
        assert torch.backends.cuda.flash_sdp_enabled() and torch.backends.cuda.mem_efficient_sdp_enabled()
    assert sum(a != b for a, b in zip(before, inside)) == 4  # three kernels, and the order


def test_the_precision_of_matmuls_says_when_they_may_use_tf32():
    assert not backends.may_use_tf32(cuda := torch.device("cuda"), ["matmul"])
    torch.set_float32_matmul_precision("high")
    try:
        assert backends.may_use_tf32(cuda, ["matmul"])
    finally:
        torch.set_float32_matmul_precision("highest")


def test_the_tables_that_layers_read_have_the_names_that_the_guard_knows():
    for module in (nn.modules.module, nn.utils.parametrize):
        tables = [name for name, value in vars(module).items() if isinstance(value, dict) and name[1] != "_"]
        assert tables and all(re.match(r"_global_\w*hooks|_cache", name) for name in tables)
        assert any(map(backends.LAYER_TABLES.fullmatch, tables))


def test_the_python_that_torch_calls_from_its_dispatcher_is_known():
    assert dispatch.aborts_on_errors(FakeTensorMode.__module__, FakeTensorMode.__torch_dispatch__.__name__)
    lookup = torch._library.simple_registry.find_torch_dispatch_rule
    assert dispatch.aborts_on_errors(lookup.__module__, lookup.__name__)


@needs_compiler
@pytest.mark.slow
def test_inductor_compiles_from_fake_examples_and_merges_no_pattern():
    graph = torch.fx.symbolic_trace(lambda a, b: [aten.add.Tensor(aten.mm.default(a, b), b)])
    x, examples = torch.ones(64, 64), lambda: [torch.empty(64, 64), torch.empty(64, 64)]
    for _ in range(2):  # the second time, Inductor's own cache has the graph
        wrapped, files = (
            inductor.compile_graph(copy.deepcopy(graph), examples, direct)
            for direct in (None, inductor.Direct(False, x.nbytes))
        )
        for run in (wrapped, inductor.load(files)):
            assert op_count(lambda: run(x, x), "addmm") == 0 and torch.equal(run(x, x)[0], 65 * x)
    assert "pattern_matcher" in repr(inductor.settings())


def test_torch_says_that_it_is_compiling_during_a_trace_and_patches_modules_from_one_place():
    seen = []
    tracing.trace(
        lambda: seen.extend([torch.compiler.is_compiling(), nn.Module.__call__.__globals__["__name__"]])
    )
    assert seen == [True, tracing.PATCHING_MODULE] and not torch.compiler.is_compiling()


def test_the_kernels_behind_packed_sequences_and_experts():
    called = []

    class Log(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            called.append(func)
            return func(*args, **(kwargs or {}))

    with Log():
        nn.utils.rnn.pad_packed_sequence(nn.utils.rnn.pack_padded_sequence(torch.ones(2, 1), [2]))
        F.grouped_mm(torch.ones(4, 4), torch.ones(1, 4, 4), offs=torch.tensor([4], dtype=torch.int32))
    assert {overrides.pack_padded, overrides.pad_packed, overrides.grouped_mm} <= set(called)
    assert isinstance(aten.sin, overrides.OpPacket)


def test_the_flash_kernels_of_the_cpu_are_attention_and_its_gradient():
    query, key, value = inputs = [torch.randn(1, 2, 3, 4, requires_grad=True) for _ in range(3)]
    result, logsumexp = ops.FLASH_ON_A_CPU(query, key, value, 0.0, True)
    torch.testing.assert_close(result, want := F.scaled_dot_product_attention(*inputs, is_causal=True))
    gradients = ops.FLASH_ON_A_CPU_BACKWARD(result, *inputs, result, logsumexp, 0.0, True)
    torch.testing.assert_close(gradients, torch.autograd.grad(want, inputs, result))


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize(("threads", "count"), [(1, 1), (4, 2)])
def test_kernels_share_a_library_for_each_core_that_has_enough_to_do(threads, count):
    code = """
#include <torch/csrc/inductor/cpp_prefix.h>
extern "C"  void  kernel(float* out, const int64_t at, float value) { out[at] = value + NUMBER; }
"""
    with torch._inductor.config.patch(compile_threads=threads):
        built = libraries.build({f"cpp_{i}": code.replace("NUMBER", str(i)) for i in range(9)})
    loaded, out = libraries.load(built), torch.zeros(9)
    for i in range(9):
        loaded[f"cpp_{i}"](out, i, 0.5)
    assert len(built) == count and torch.equal(out, torch.arange(9) + 0.5)
    with pytest.raises(RuntimeError, match="number of arguments"):
        loaded["cpp_0"](out)
    assert sys.modules.keys().isdisjoint(built)  # where Inductor would find them when it builds the same again


def test_restarted_levels_are_the_same_levels_and_let_autograd_see_ops():
    leaf, seen = torch.ones(2, requires_grad=True), []

    def inner(x):
        levels = functorch.active_levels()
        with torch.enable_grad(), functorch.restarted_levels():
            seen.append((functorch.active_levels() == levels, functorch.data_of(leaf.sin()).requires_grad))
        seen.append(functorch.active_levels() == levels)
        return x.sum()

    with torch.no_grad():
        torch.vmap(lambda x: torch.func.jvp(torch.func.grad(inner), (x,), (x,)))(torch.ones(3, 2))
    assert seen == [(True, True), True]


def test_a_fake_and_its_node_lead_to_each_other():
    def twice(x):
        node = tracing.node_of(x.sin())
        assert node.target is aten.sin.default
        return tracing.fake_of(node) * 2

    traced = make_fx(twice, tracing_mode="fake")(torch.ones(2))
    assert torch.equal(traced(torch.ones(2)), torch.ones(2).sin() * 2)


def test_a_process_group_has_a_name_a_timeout_and_a_device():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timedelta(seconds=33))
    try:
        group = dist.group.WORLD
        assert distributed.group_named(group.group_name) is group
        assert (distributed.timeout_of(group).seconds, distributed.device_of(group).type) == (33, "cpu")
    finally:
        dist.destroy_process_group()


def test_the_names_of_nodes_that_only_rearrange_and_of_the_reentrant_checkpoint():
    x = torch.ones(2, 3, requires_grad=True)
    assert all(
        nodes.only_rearranges(y.grad_fn) for y in (x.T, x.t(), x.double(), x.view(6), x[None], x.T.flatten())
    )
    assert not any(nodes.only_rearranges(y.grad_fn) for y in (x[:1], x.roll(1), x.expand(2, 2, 3)))
    assert nodes.is_reentrant(torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=True).grad_fn)
