"""What cannot be captured runs as it is and warns once. With `strict` or a budget, it raises."""

import dataclasses
import functools
import pickle
import random
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, leaf

import ftcheck as ft

X, ARRAY = torch.arange(4.0), np.ones(4)
cached = functools.cache(lambda: X + 1)
cached()


def assigns_data(x):
    x.data = x.data - 1
    return x


def catches(x):
    try:
        return x * x.sum().item()
    except RuntimeError:
        return x


REFUSED = {
    "out of sight": (lambda x: x + cached(), r"shape \[4\] used at .*test_refusals.py.*Pass it in"),
    "returned": (lambda x: cached(), "Pass it in"),
    "numpy memory": (lambda x: x + torch.from_numpy(ARRAY), "Pass it in"),
    "item": (lambda x: x + X.sum().item(), "needs the values"),
    "branch": (lambda x: x if x.sum() > 0 else -x, r"test_refusals.py:\d+ .*needs the values"),
    "caught": (catches, "needs the values"),
    "shape": (lambda x: len(x[x > 1]) * x, "needs the values"),
    "tolist": (lambda x: x + X.tolist()[0], "needs the values"),
    "numpy": (lambda x: x * X.numpy().sum(), "needs the values"),
    "in a list": (lambda x: x * torch.tensor([X[1]]), "needs the values"),
    "in torch": (
        lambda x: F.gaussian_nll_loss(x, X, X + 1),
        r"torch's own gaussian_nll_loss .*called from .*test_ref",
    ),
    "seed": (lambda x: (torch.manual_seed(0), F.dropout(x))[1], "seeds or rewinds"),
    "generator": (lambda x: x * torch.rand(4, generator=torch.Generator().manual_seed(1)), "makes, seeds"),
    "grad": (lambda x: x * (X.grad is None), r"\.grad"),
    "data": (lambda x: assigns_data(x * 1), r"\.data"),
    "pointer": (lambda x: x * (X.data_ptr() > 0), "address"),
    "own generator": (lambda x, rng=np.random.default_rng(0): x * (rng.normal() < 99), "numpy's"),  # noqa: B008
    "random": (lambda x: x * random.random(), "Python's or numpy's"),
    "numpy random": (lambda x: x * np.random.rand(), "Python's or numpy's"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_warning_and_the_error_have_one_message(name):
    (fn, words), messages = REFUSED[name], []
    for options in ({"strict": True}, {"budget": "1MB"}, {}):
        jitted = ft.jit(fn, **options)
        for _ in range(2 if options else 1):
            with (pytest.raises if options else pytest.warns)(
                ft.RematError if options else UserWarning, match=words
            ) as caught:
                jitted(X.clone())
            messages.append(str(caught.value if options else caught[0].message))
    assert len(set(messages)) == 1 and f"{__file__}:" in messages[0]
    assert (torch.ones(1, requires_grad=True) * 2).requires_grad and sys.gettrace() is TRACER


TRACER = sys.gettrace()


@pytest.mark.parametrize("name", REFUSED)
def test_under_a_transform_it_runs_as_it_is_with_one_warning(name):
    fn, words = REFUSED[name]

    def results(fn):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        return [torch.autograd.grad((fn(x) * x).sum(), x) for x in (leaf(4), leaf(4))]

    with pytest.warns(UserWarning, match=words) as caught:
        assert_equal(results(ft.jit(fn)), results(fn))
    assert len(caught) == 1


def test_mixed_mode_with_dropout_is_refused():
    step = ft.grad(lambda x: ft.grad(lambda y: F.dropout(y).sin().sum(), mode="mixed")(x).sum())
    with pytest.raises(ft.RematError, match="seeds or rewinds"):
        ft.jit(step, strict=True)(X)


def test_a_failure_of_the_tracer_names_the_op():
    @torch.library.custom_op("ftcheck_tests::no_fake", mutates_args=())
    def no_fake(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    with pytest.raises(ft.RematError, match=r"tracer failed at ftcheck_tests\.no_fake"):
        ft.jit(lambda x: no_fake(x), strict=True)(X)


@pytest.mark.filterwarnings("ignore")
def test_a_higher_order_op_is_right_or_named():
    loops = lambda x: torch.while_loop(lambda x: x.sum() < 20, lambda x: (x + 1,), (x,))[0]
    branches = lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
    for fn, name in ((loops, "while_loop"), (branches, "cond")):
        try:
            got = ft.jit(fn, strict=True)(X)
        except ft.RematError as error:
            assert name in str(error)
        else:
            assert_equal(got, fn(X))


def test_the_function_s_own_error_passes_through():
    missing = lambda x: {}["key"]
    for fn in (ft.jit(missing), ft.grad(ft.jit(missing))):
        with pytest.raises(KeyError):
            fn(X)
    with pytest.raises(ft.RematError, match="its capture raised KeyError") as caught:
        ft.jit(missing, strict=True)(X)
    assert type(caught.value.__cause__) is KeyError


@pytest.mark.parametrize("order", [lambda f: ft.grad(ft.jit(f)), lambda f: ft.jit(ft.grad(f))])
def test_verify_runs_the_function_as_it_is(order):
    with pytest.warns(UserWarning, match="verify=True"):
        assert_equal(order(ft.remat(torch.sum, verify=True))(X), torch.ones(4))


def test_attributes_of_a_tensor_are_read_at_each_call():
    x = torch.ones(2)
    jitted = ft.jit(lambda x: x * getattr(x, "scale", 1.0))
    assert_equal(jitted(x), x)
    with pytest.warns(UserWarning, match="attribute `scale`"):
        for x.scale in (2.0, 3.0):
            assert_equal(jitted(x), x * x.scale)


@dataclasses.dataclass(slots=True)
class Result:
    gradients: dict


@pytest.mark.parametrize("pack", [lambda y: Result({"w": [y]}), lambda y: lambda: y, lambda y: {y}])
def test_no_fake_tensor_gets_out(pack):
    with pytest.raises(ft.RematError, match=r"holds tensors\. Return a pytree"):
        ft.jit(lambda x: pack(-x), strict=True)(X)


def test_a_flag_that_is_set_for_a_part_of_the_function_holds():
    def halved(n):
        torch.set_default_dtype(torch.float64)
        try:
            return n / 2
        finally:
            torch.set_default_dtype(torch.float32)

    with pytest.warns(UserWarning, match="sets the default dtype or a backend flag"):
        assert ft.jit(halved)(torch.tensor(2**24 + 1)) == 2**23 + 0.5


class Ignores(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def overlapping(jitted):
    memory = torch.ones(3)
    return jitted(lambda a, b: a.add_(1) * b)(memory[:2], memory[1:])


def under(context):
    def call(jitted):
        with context():
            return jitted(torch.sin)(X)

    return call


def in_a_derivative(jitted):
    class Clipped(torch.autograd.Function):
        generate_vmap_rule, setup_context = True, staticmethod(lambda *_: None)
        forward, backward = staticmethod(lambda x: x.clone()), staticmethod(lambda _, cotangent: cotangent)
        jvp = staticmethod(lambda _, tangent: tangent / tangent.norm().item())

    return ft.jvp(jitted(Clipped.apply), (X,), (X,))


CALLS = {
    "anomaly detection": under(torch.autograd.detect_anomaly),
    "forward_ad": under(torch.autograd.forward_ad.dual_level),
    "the mode Ignores": under(Ignores),
    r"args\[0\] is a sparse": lambda jitted: jitted(lambda x: (x * 2).to_dense())(X.to_sparse()),
    "is not hashable": lambda jitted: jitted(lambda x, array: x * array.sum())(X, ARRAY),
    "changes a container": lambda jitted: jitted(lambda tree: tree.update(x=-tree["x"]) or tree)({"x": X}),
    "also reads as another tensor": overlapping,
    "cannot be rolled": lambda jitted: ft.scan(jitted(lambda c, x: ((c[0] + x, c[1] + 1), None)), (X[0], 0), X)[
        0
    ],
    r"jvp\(.*cannot be captured": in_a_derivative,
}


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@pytest.mark.parametrize("words", CALLS)
def test_every_other_way_out_of_a_graph_follows_the_rule(words):
    with pytest.warns(UserWarning, match=f"{__file__}:.*{words}|{words}.*{__file__}:"):
        assert_equal(CALLS[words](ft.jit), CALLS[words](lambda fn: fn))
    with pytest.raises(ft.RematError, match=words):
        CALLS[words](functools.partial(ft.jit, strict=True))


def test_a_fault_in_a_library_names_the_users_line_too():
    check_scalar = pytest.importorskip("sklearn.utils").check_scalar

    with pytest.raises(ft.RematError, match=rf"{__file__}:.*check_scalar.*validation.py"):
        ft.jit(lambda x: check_scalar(x[0], "x", torch.Tensor, min_val=0), strict=True)(X)


def test_a_function_whose_lines_join_an_outer_graph_is_captured():
    inner = lambda **options: ft.jit(lambda x: F.dropout(x).sum(), **options)
    assert ft.jit(ft.grad(inner(strict=True)), strict=True)(X).shape == X.shape
    assert ft.jit(ft.grad(inner(budget="2MB")), budget="1MB")(X).shape == X.shape
    with pytest.raises(ft.RematError, match="must rewind a generator"):
        ft.jit(ft.grad(inner(budget="2MB")), strict=True)(X)


def test_a_strict_module_is_strict_in_its_copies():
    model = pickle.loads(pickle.dumps(ft.jit(torch.nn.Identity(), strict=True)))
    with pytest.raises(ft.RematError, match="sparse"):
        model(X.to_sparse())
