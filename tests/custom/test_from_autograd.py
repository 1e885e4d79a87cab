"""Code that was written for plain autograd."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from lines import NESTS, disagreements, scalar_line, smooth_line, third_order_disagreements
from support import assert_equal, logged, no_remat
from torch import nn
from torch.autograd.function import once_differentiable
from torch.func import functional_call
from torch.utils.checkpoint import CheckpointError, checkpoint

import ftcheck as ft

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore:Full backward hook", "ignore:jit")


class Sine(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x.sin())
    backward = staticmethod(lambda ctx, g: g * ctx.saved_tensors[0].cos())


@torch.library.custom_op("ftcheck_tests::sine", mutates_args=())
def sine(x: torch.Tensor) -> torch.Tensor:
    return x.sin()


sine.register_autograd(Sine.backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
hooked = nn.Identity()
hooked.register_full_backward_hook(lambda *_: None)


def force(x):
    return torch.autograd.grad(-x.requires_grad_().cos().sum(), x, create_graph=True)[0]


SINES = {
    "Sine": Sine.apply,
    "sine": lambda x: sine(x),
    "backward hook": lambda x: hooked(x).sin(),
    "requires_grad_": force,
    "compressed sparse": lambda x: torch.eye(3).to_sparse_csr() @ x.sin(),
    "numpy": lambda x: x.sin() * float(x.detach().numpy()[0] < 99),
}


@pytest.mark.parametrize("name", SINES)
@pytest.mark.parametrize("wrap", [no_remat, ft.remat])
def test_every_nest_with_a_closure(name, wrap, float64):
    points = [torch.randn(3), torch.randn(3)]
    fn = wrap(lambda x, scale: ft.from_autograd(lambda tree: [SINES[name](tree["x"] * scale)])({"x": x})[0])
    line, (_, estimates) = (
        scalar_line(ft.vmap(fn, (0, None)), [points[0][None], points[1]]),
        smooth_line(lambda x, scale: (x * scale).sin(), [points[0][None], points[1]]),
    )
    assert disagreements(line, estimates, [nest for nest in NESTS if "mixed" not in nest]) == {}
    assert name != "Sine" or third_order_disagreements(line) == {}


@pytest.mark.parametrize("name", SINES)
def test_without_it_the_error_names_the_line_and_the_way_out(name):
    what = "a custom Function" if name.lower() == "sine" and torch.__version__ >= "2.14" else name
    with pytest.raises(
        ft.RematError, match=rf"test_from_autograd\.py.*{what}.*ftcheck\.from_autograd"
    ) as caught:
        ft.grad(lambda x: SINES[name](x * 2).sum())(torch.ones(3))
    assert "checkpointing" not in str(caught.value)


@pytest.mark.parametrize("form", ["outside", "inside"])
def test_with_jit(form, float64):
    fn, x = ft.from_autograd(lambda x: Sine.apply(x).sum()), torch.randn(3)
    second = ft.jit(lambda x: ft.hvp(fn, x, x)) if form == "outside" else lambda x: ft.hvp(ft.jit(fn), x, x)
    assert_equal(second(x), -x.sin() * x, 1e-12)


def test_it_runs_once_and_finds_a_modules_parameters_however_they_are_given(float64):
    class Model(nn.Module):
        def __init__(self, wrap):
            super().__init__()
            self.linear, self.wrap = nn.Linear(3, 3), wrap

        def forward(self, x):
            return self.wrap(body := logged(lambda x: self.linear(x).sin()))(x).sum(), body.log

    results, x = [], torch.randn(3)
    for wrap in (ft.from_autograd, no_remat):
        torch.manual_seed(1)
        model = Model(wrap)
        params = dict(model.named_parameters())
        model.linear.weight.register_hook(lambda gradient: 2 * gradient)
        hessian, log = ft.hessian(lambda p: functional_call(model, p, x), has_aux=True)(params)
        ft.grad(lambda x: model(x)[0])(x).square().sum().backward()
        results.append((hessian, log, [each.grad for each in model.parameters()]))
    assert_equal(*results, 1e-12)


def test_random_numbers_under_vmap():
    fn, xs = ft.from_autograd(lambda x: x * torch.rand(())), torch.ones(3)
    value, gradient = ft.vmap(ft.value_and_grad(fn), randomness="different")(xs)
    assert torch.equal(value, gradient) and len(value.unique()) == 3
    assert len(ft.vmap(fn, randomness="same")(xs).unique()) == 1
    with pytest.raises(ft.RematError, match="randomness"):
        ft.vmap(fn)(xs)


@pytest.mark.parametrize("backward", [once_differentiable(Sine.backward), torch.no_grad()(Sine.backward)])
def test_a_backward_that_cannot_be_differentiated_gives_one_derivative(backward):
    fn, x = (
        ft.from_autograd(type("Opaque", (Sine,), {"backward": staticmethod(backward)}).apply),
        torch.tensor(0.5),
    )
    assert ft.grad(fn)(x) == x.cos()
    for more in (ft.grad(ft.grad(fn)), ft.jacfwd(fn), lambda x: ft.linearize(fn, x)[1](x)):
        with pytest.raises(ft.RematError, match="Opaque cannot be differentiated"):
            more(x)


@pytest.mark.parametrize("solver", ["odeint", "odeint_adjoint"])
def test_torchdiffeq(solver, float64):
    class Field(nn.Linear):
        def forward(self, t, y):
            return super().forward(y).tanh()

    solve, field = getattr(pytest.importorskip("torchdiffeq"), solver), Field(2, 2)
    loss, ys = lambda y: solve(field, y, torch.tensor([0.0, 1.0]))[-1].square().sum(), torch.randn(2, 2)
    got = ft.vmap(ft.grad(ft.from_autograd(loss)))(ys)
    assert_equal(got[1], torch.autograd.grad(loss(y := ys[1].clone().requires_grad_()), y)[0], 1e-10)
    through_vmap = torch.autograd.grad(ft.vmap(ft.from_autograd(loss))(ys).sum(), field.weight)
    assert_equal(through_vmap, torch.autograd.grad(sum(map(loss, ys)), field.weight), 1e-10)


@pytest.mark.filterwarnings("ignore")
def test_bloom():
    transformers = pytest.importorskip("transformers")
    config = transformers.BloomConfig(vocab_size=20, hidden_size=8, n_layer=1, n_head=2)
    model, tokens = transformers.BloomForCausalLM(config).eval(), torch.randint(20, (2, 5))
    params = {name: each.detach() for name, each in model.named_parameters()}
    loss = lambda p, row: F.cross_entropy(functional_call(model, p, row[None]).logits[0], row)
    got = ft.vmap(ft.grad(ft.from_autograd(loss)), (None, 0))(params, tokens)
    want = torch.autograd.grad(loss(dict(model.named_parameters()), tokens[1]), list(model.parameters()))
    assert_equal(tuple(each[1] for each in got.values()), want, 1e-5)


def test_an_adjoint_method_sees_the_parameters_of_functional_call(float64):
    torchdiffeq = pytest.importorskip("torchdiffeq")

    class Flow(nn.Linear):
        def forward(self, *args):
            if len(args) == 2:
                return super().forward(args[1]).tanh()
            return args[2](self, args[0], args[1], **args[3])[-1].sum()

    flow, given = Flow(2, 2), (torch.randn(2), torch.tensor([0.0, 1.0]))
    params = {name: 2 * each.detach() for name, each in flow.named_parameters()}
    adjoint = lambda p: (torchdiffeq.odeint_adjoint, {"adjoint_params": tuple(p.values())})
    gradient = lambda how: ft.grad(ft.from_autograd(lambda p: functional_call(flow, p, (*given, *how(p)))))(
        params
    )
    assert_equal(gradient(adjoint), gradient(lambda _: (torchdiffeq.odeint, {})), 1e-5)


@pytest.mark.parametrize("nest", [lambda f, x: ft.jvp(f, (x,), (x,)), ft.linearize])
def test_forward_mode_through_a_backward_that_clips_is_refused(nest):
    class Clip(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, g: g.clamp(-5, 5))

    with pytest.raises(ft.RematError, match="not linear"):
        nest(ft.from_autograd(Clip.apply), torch.ones(2))


def test_a_vmap_that_splits_inside_on_a_closure():
    x, branch = torch.tensor([1.0, -1.0, 2.0]), ft.vmap(lambda v: v * 2 if v > 0 else v * 3)
    assert ft.grad(lambda x: ft.from_autograd(lambda: branch(x))().sum())(x).tolist() == [2, 3, 2]


def test_jit_around_a_vmap_runs_as_it_is():
    per_sample = ft.jit(ft.vmap(ft.grad(ft.from_autograd(Sine.apply))))
    with pytest.warns(UserWarning, match="one by one"):
        assert_equal(per_sample(x := torch.randn(3)), x.cos())


def sine_in_a_script(x):
    return x.sin().sum()


@pytest.mark.parametrize("hide", [torch.jit.script, ft.from_autograd])
@pytest.mark.parametrize("inner", [ft.grad, torch.func.grad, ft.vmap, torch.vmap])
def test_a_transform_inside_on_results_that_no_function_mode_sees(hide, inner):
    x, hidden = torch.randn(2, 2), hide(sine_in_a_script)
    want = ft.vmap(inner(sine_in_a_script))(x)
    assert_equal(ft.vmap(ft.from_autograd(inner(lambda x: hidden(x) * 1)))(x), want, 1e-6)


@pytest.mark.parametrize("inner", [torch.func.grad, torch.vmap])
def test_torch_func_inside_on_a_constant(inner):
    x, fn = torch.randn(3), lambda w: inner(lambda x: (x * w).sin().sum())(x).sum()
    assert_equal(ft.grad(ft.from_autograd(fn))(x[0]), ft.grad(fn)(x[0]), 1e-6)


def test_a_rule_on_a_tensor_that_is_closed_over():
    w, rule = torch.randn(2), ft.custom_jvp(lambda x: x.detach().sin())
    rule.defjvp(lambda primals, tangents: (rule(*primals), primals[0].cos() * tangents[0]))
    assert_equal(ft.hvp(lambda w: ft.from_autograd(lambda: rule(w).sum())(), w, w), -w.sin() * w, 1e-6)


def test_inside_functional_call_a_backward_sees_its_parameters(float64):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2))

        def forward(self, x, call):
            return call(self.layers, x).square().sum()

    block, x = Block(), torch.randn(2)
    params = {name: 2 * each.detach() for name, each in block.named_parameters()}
    product = lambda call: ft.hvp(lambda p: functional_call(block, p, (x, call)), params, params)
    checkpointed = ft.from_autograd(lambda f, x: checkpoint(f, x, use_reentrant=False))
    assert_equal(product(checkpointed), product(lambda f, x: f(x)), 1e-10)


class Reversible(torch.autograd.Function):
    """Reaches what `fn` closes over by a backward pass of its own."""

    @staticmethod
    def forward(ctx, fn, x):
        ctx.fn, ctx.x = fn, x.detach().requires_grad_()
        return fn(x)

    @staticmethod
    def backward(ctx, g):
        with torch.enable_grad():
            ctx.fn(ctx.x).backward(g)
        return None, ctx.x.grad


def closing_over(w, x, wrap=Reversible.apply, made=lambda w: w):
    """The graph has no path from the Function to `w`."""
    weight = made(w)
    return wrap(lambda x: x.sin() * weight, x.clone().requires_grad_()).sum()


@pytest.mark.parametrize("wrap", [Reversible.apply, lambda f, x: checkpoint(f, x, use_reentrant=True)])
@pytest.mark.parametrize("made", [lambda w: w, torch.exp])
@pytest.mark.parametrize("passed", [True, False])
def test_a_reentrant_backward_to_a_differentiated_tensor_is_refused(wrap, made, passed):
    def loss(w):
        fn = ft.from_autograd(lambda given: closing_over(given if passed else w, torch.ones(2), wrap, made))
        return fn(w if passed else None)

    for transform in (ft.grad, ft.jacfwd, lambda f: ft.vmap(ft.grad(f))):
        with pytest.raises(RuntimeError, match="reentrant"):
            transform(loss)(torch.ones(2))
    assert not torch.overrides.has_torch_function((torch.ones(()),))  # no mode is left behind


def test_a_reentrant_backward_reaches_a_parameter_under_plain_autograd():
    w, xs = nn.Parameter(torch.ones(2)), torch.randn(3, 2)
    ft.vmap(ft.from_autograd(lambda x: closing_over(w, x)))(xs).sum().backward()
    assert_equal(w.grad, xs.sin().sum(0), 1e-6)


def test_a_function_of_constants_needs_no_second_derivative():
    class Opaque(Sine):
        backward = staticmethod(once_differentiable(Sine.backward))

    def loss(w, sine):
        return (sine(torch.ones(2).requires_grad_()) * w.exp()).sum()

    w = torch.tensor([1.0, 2.0])
    assert_equal(ft.hessian(ft.from_autograd(loss))(w, Opaque.apply), (torch.ones(2).sin() * w.exp()).diag())


def test_a_custom_backward_may_close_over_a_mapped_tensor():
    def loss(x, w):
        class Scale(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * w)
            backward = staticmethod(lambda ctx, g: g * w)

        return ft.from_autograd(Scale.apply)(x).sum()

    xs, ws = torch.randn(2, 3, 2)
    assert_equal(ft.vmap(ft.grad(loss))(xs, ws), ws)


def test_a_function_takes_a_view_whose_base_has_been_written():
    def loss(w):
        view = (base := w.sin())[:1]
        base.mul_(2)
        return Sine.apply(view).sum()

    loss(w := torch.ones(2, requires_grad=True)).backward()
    assert_equal(ft.grad(ft.from_autograd(loss))(w.detach()), w.grad)


def test_remat_serves_where_torchs_checkpoint_meets_a_corrected_layer():
    norm, x = nn.LayerNorm(3), torch.randn(3)
    gradient = lambda fn: ft.grad(ft.from_autograd(lambda x: fn(x).exp().sum()))(x)
    with pytest.raises(CheckpointError):
        gradient(lambda x: checkpoint(norm, x, use_reentrant=False))
    assert_equal(gradient(ft.remat(norm)), gradient(norm))


def test_a_result_that_leaves_another_way_is_refused():
    log, x = [], torch.ones(2)
    fn = ft.from_autograd(lambda x: log.append(x.square().sum()) or x.sum())
    assert ft.grad(lambda x: (fn(x), log[-1]), has_aux=True)(x)[1] == 2
    with pytest.raises(ft.RematError, match="has left it"):
        ft.grad(lambda x: fn(x) + log[-1])(x)
    ft.vmap(fn)(x.requires_grad_())
    with pytest.raises(ft.RematError, match="has left it"):
        log[-1].backward()


def test_forward_mode_through_an_opaque_custom_vjp_is_refused():
    rule, x = ft.custom_vjp(lambda x: x.sin()), torch.ones(2)
    rule.defvjp(lambda x: (x.sin(), x), lambda x, g: (g.detach() * x.detach().cos(),))
    with pytest.raises(ft.RematError, match="a custom_vjp cannot be differentiated"):
        ft.jvp(ft.from_autograd(lambda x: rule(x) + x), (x,), (x,))


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return x * y

    @staticmethod
    def backward(ctx, cotangent):
        return tuple(cotangent * each for each in ctx.saved_tensors[::-1])


@pytest.mark.parametrize("multiply", [torch.mul, Product.apply])
def test_a_weight_may_be_both_passed_and_closed_over(multiply):
    weight, xs = torch.tensor(2.0, requires_grad=True), torch.tensor([1.0, 2.0])
    ft.vmap(ft.from_autograd(lambda a, x: multiply(a * x, weight)), (None, 0))(weight, xs).sum().backward()
    assert weight.grad == 12


@pytest.mark.parametrize("transform", [ft.vmap, torch.vmap, torch.func.grad, torch.func.jacfwd, ft.jacfwd])
def test_no_transform_takes_a_tensor_that_has_left_in_a_list_for_a_constant(transform):
    log, x = [], torch.tensor([1.0, 2.0])
    fn = ft.from_autograd(lambda x: log.append(x.square().sum()) or x.sum())
    with pytest.raises(ft.RematError, match="has left it through a list"):
        transform(lambda x: fn(x) + log[-1])(x)
    assert (log[-1] * 2).item() in (8, 10) and "Escaped" not in repr(log[-1])
    assert type(pickle.loads(pickle.dumps(log[-1].detach()))) is torch.Tensor


def test_what_has_left_may_be_a_constant_or_detached():
    cache, x = {}, torch.tensor([1.0, 2.0])

    @ft.from_autograd
    def fn(x):
        cache["last"] = x.square()
        return cache.setdefault("scale", torch.ones(()).exp().log()) * x

    assert_equal(ft.vmap(lambda x: fn(x) * cache["scale"])(x), x, 1e-6)
    assert_equal(ft.grad(lambda x: (fn(x) * cache["last"].detach()).sum())(x), x.square(), 1e-6)


@pytest.mark.parametrize("in_the_context", [False, True])
def test_a_saved_intermediate_result_has_no_second_derivative(in_the_context):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            setattr(ctx, "slope", x.cos()) if in_the_context else ctx.save_for_backward(x.cos())
            return x.sin()

        @staticmethod
        def backward(ctx, cotangent):
            return cotangent * (ctx.slope if in_the_context else ctx.saved_tensors[0])

    fn, x = ft.from_autograd(lambda x: Sine.apply(x).square()), torch.tensor(1.0)
    assert_equal([ft.grad(fn)(x), ft.jacfwd(fn)(x)], [(2 * x).sin()] * 2, 1e-6)
    for nest in (ft.grad(ft.grad(fn)), ft.hessian(fn), ft.grad(ft.jacfwd(fn))):
        with pytest.raises(ft.RematError, match="Sine saves an intermediate result"):
            nest(x)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_reentrant_checkpoint_of_constants_does_not_hide_what_it_closes_over():
    fn = ft.from_autograd(lambda w: w + checkpoint(lambda x: x * w, torch.ones(()), use_reentrant=True))
    with pytest.raises(ft.RematError, match="reentrant checkpoint"):
        ft.grad(fn)(torch.ones(()))
