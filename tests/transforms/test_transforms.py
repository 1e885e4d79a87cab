"""The transforms against torch.func, on pytrees, and on bad input."""

import collections
import dataclasses
import inspect

import numpy as np
import optree
import pytest
import torch
import torch.nn.functional as F
from measure import peak_bytes
from support import assert_equal, big_leaf, curve, no_remat, sines
from torch.utils import _pytree

import ftcheck as ft


def function(tree, y, scale=2.0):
    return {"v": curve(tree["b"] @ tree["a"][0]) * y * scale, "s": (tree["b"].sum() * y.sum(),)}


def scalar(*args, **kwargs):
    return function(*args, **kwargs)["v"].sum()


def with_aux(fn):
    return lambda tree, y: (fn(tree, y), {"aux": y.sin()})


def arguments():
    return {"a": [torch.randn(3)], "b": torch.randn(2, 3)}, torch.randn(2)


CALLS = {
    "grad": lambda lib, w, args: lib.grad(w(scalar))(*args, scale=3.0),
    "grad_argnums": lambda lib, w, args: lib.grad(w(scalar), (1, 0))(*args),
    "grad_negative_argnum": lambda lib, w, args: lib.grad(w(scalar), -1)(*args),
    "grad_aux": lambda lib, w, args: lib.grad(w(with_aux(scalar)), 1, True)(*args),
    "grad_unused": lambda lib, w, args: lib.grad(w(lambda tree, y: y.sum()))(*args),
    "vjp": lambda lib, w, args: lib.vjp(w(function), *args)[1](function(*args)),
    "vjp_aux": lambda lib, w, args: lib.vjp(w(with_aux(function)), *args, has_aux=True)[::2],
    "jvp": lambda lib, w, args: lib.jvp(w(function), args, args),
    "jvp_aux": lambda lib, w, args: lib.jvp(w(with_aux(function)), args, args, has_aux=True),
    "jacrev": lambda lib, w, args: lib.jacrev(w(function), (0, 1))(*args),
    "jacrev_chunks": lambda lib, w, args: lib.jacrev(w(function), chunk_size=2)(*args),
    "jacrev_rows": lambda lib, w, args: lib.jacrev(w(with_aux(function)), has_aux=True, chunk_size=1)(*args),
    "jacfwd": lambda lib, w, args: lib.jacfwd(w(function), (0, 1))(*args),
    "jacfwd_aux": lambda lib, w, args: lib.jacfwd(w(with_aux(function)), 1, True)(*args),
    "jacfwd_random": lambda lib, w, args: lib.jacfwd(w(F.dropout), randomness="same")(args[1]),
    "hessian": lambda lib, w, args: lib.hessian(w(scalar), (0, 1))(*args),
    "vmap": lambda lib, w, args: lib.vmap(w(function), ({"a": None, "b": 0}, -1))(*args, scale=3.0),
    "vmap_out_dims": lambda lib, w, args: lib.vmap(w(lambda b, y: (b.sin(), y)), (1, None), (-1, None))(
        args[0]["b"], args[1]
    ),
    "vmap_chunks": lambda lib, w, args: lib.vmap(w(curve), 1, 1, chunk_size=2)(args[0]["b"]),
    "vmap_same": lambda lib, w, args: lib.vmap(w(F.dropout), 1, 0, "same", chunk_size=2 if lib is ft else None)(
        args[0]["b"]
    ),
    "vmap_different": lambda lib, w, args: lib.vmap(w(F.dropout), 1, 0, "different", chunk_size=2)(
        args[0]["b"]
    ),
}


@pytest.mark.parametrize("outside", [no_remat, ft.remat])
@pytest.mark.parametrize("inside", [no_remat, ft.remat])
@pytest.mark.parametrize("name", CALLS)
def test_agrees_with_torch_func(name, inside, outside, device, float64):
    args = arguments()
    torch.manual_seed(1)
    want = CALLS[name](torch.func, no_remat, args)
    torch.manual_seed(1)
    assert_equal(outside(CALLS[name])(ft, inside, args), want, 1e-12)


def test_value_and_grad(device):
    args = arguments()
    gradients, (value, aux) = torch.func.grad_and_value(with_aux(scalar), has_aux=True)(*args)
    assert_equal(ft.value_and_grad(with_aux(scalar), has_aux=True)(*args), ((value, aux), gradients))
    assert_equal(ft.value_and_grad(scalar)(*args), (value, gradients))


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad])
def test_hvp_is_the_hessian_times_the_vector(grad_mode, device, float64):
    weight, (x, v) = torch.randn(3, requires_grad=True), torch.randn(2, 3)
    fn = ft.remat(lambda x: F.silu(x * weight).prod())
    with grad_mode():
        got = ft.hvp(lambda tree: fn(tree["x"]), {"x": x}, {"x": v})["x"]
    assert_equal(got, torch.func.hessian(fn)(x) @ v, 1e-12)
    assert got.requires_grad == (grad_mode is torch.enable_grad)


def test_no_grad_stops_outer_levels_only():
    def outer(x):
        with torch.no_grad():
            slope = ft.grad(ft.remat(torch.sin))(x)
        return slope * x

    x = torch.tensor(0.3)
    assert_equal(ft.grad(outer)(x), x.cos())


def test_grad_takes_no_more_memory_than_autograd(device):
    x, fn = big_leaf(), lambda x: sines(x).sum()
    plain = peak_bytes(lambda: torch.autograd.grad(fn(x), x), device)
    assert peak_bytes(lambda: ft.grad(fn)(x.detach()), device) <= plain + 1024


def test_other_arguments_can_be_written():
    counter = torch.zeros(())
    ft.grad(lambda x, state: x * state["n"].add_(1))(torch.tensor(1.0), state={"n": counter})
    assert counter == 1


Point = collections.namedtuple("Point", "x y")


@optree.dataclasses.dataclass(namespace="ftcheck")
class Ours:
    value: object


@dataclasses.dataclass
class Theirs:
    value: object


_pytree._private_register_pytree_node(
    Theirs,
    lambda node: ([node.value], None),
    lambda children, _: Theirs(*children),
    flatten_with_keys_fn=lambda node: ([(_pytree.GetAttrKey("value"), node.value)], None),
)


def test_every_kind_of_node_keeps_its_type_and_order():
    x = torch.tensor([1.0, 2.0])
    tree = {"z": Ours(Theirs([Theirs(x)])), "a": Point(x, None), "name": "relu", "size": 3, "rate": 0.5}
    fn = lambda t: (t["z"].value.value[0].value ** t["size"] + t["a"].x * t["rate"]).sum()
    for got in (
        ft.grad(ft.remat(fn))(tree),
        ft.vmap(ft.grad(fn))(tree),
        ft.jacrev(fn)(tree),
        ft.jacfwd(fn)(tree),
    ):
        assert list(got) == list(tree) and (got["name"], got["size"], got["rate"]) == ("relu", 3, None)
        assert_equal((got["z"].value.value[0].value, got["a"]), (3 * x**2, Point(x * 0 + 0.5, None)))


def test_dims_and_tangents_match_keys_in_any_order():
    tree = collections.OrderedDict(b=torch.ones(2), a=Theirs(torch.arange(3.0)))
    fn = lambda t: t["b"].sum() * t["a"].value
    assert ft.vmap(fn, ({"a": Theirs(0), "b": None},))(tree).tolist() == [0, 2, 4]
    assert ft.jvp(fn, (tree,), ({"a": Theirs(torch.zeros(3)), "b": torch.ones(2)},))[1].tolist() == [0, 2, 4]


@pytest.mark.parametrize(
    "transform", [ft.remat, ft.grad, ft.value_and_grad, ft.vmap, ft.jacrev, ft.jacfwd, ft.hessian]
)
def test_name_docstring_and_signature_survive(transform):
    def documented(x: torch.Tensor, *, flag: bool = False):
        """Words."""

    wrapped = transform(documented)
    assert (wrapped.__name__, wrapped.__doc__) == ("documented", "Words.")
    assert inspect.signature(wrapped) == inspect.signature(documented)


X, TOTAL = torch.ones(3), lambda *args: X.sum()
CYCLE = {"w": X, "inner": []}
CYCLE["inner"].append(CYCLE)


def torch_state():
    C = torch._C
    return (
        torch.is_grad_enabled(),
        C._len_torch_dispatch_stack(),
        C._len_torch_function_stack(),
        C._functorch.get_dynamic_layer_stack_depth(),
        C._autograd._top_saved_tensors_default_hooks(True),
        C._autograd._saved_tensors_hooks_is_enabled(),
        C._is_multithreading_enabled(),
        C._dispatch_tls_local_exclude_set().raw_repr(),
        C._dispatch_tls_local_include_set().raw_repr(),
        torch.autograd.forward_ad._current_level,
    )


@pytest.mark.parametrize("around", [no_remat, lambda f: lambda: ft.grad(ft.remat(lambda x: f()))(X)])
@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda: ft.grad(TOTAL)({"n": [X.long()]}), TypeError, r"args\[0\]\['n'\]\[0\].*int64"),
        (lambda: ft.grad(TOTAL)(Theirs(X.bool())), TypeError, r"args\[0\]\['value'\]"),
        (lambda: ft.grad(TOTAL)(1.0), TypeError, r"args\[0\] must be a tensor"),
        (lambda: ft.grad(TOTAL)(torch.nn.ReLU()), TypeError, "functional_call"),
        (lambda: ft.grad(TOTAL)(CYCLE), ValueError, r"args\[0\]\['inner'\]\[0\] contains itself"),
        (lambda: ft.grad(torch.sin)(X), ValueError, r"scalar, got shape \[3\]"),
        (lambda: ft.grad(lambda x: 1.0)(X), TypeError, "scalar tensor, got float"),
        (lambda: ft.grad(lambda x: (x.sum(), x))(X), TypeError, "has_aux=True"),
        (lambda: ft.grad(lambda x: x.argmax())(X), TypeError, "output must be a real"),
        (lambda: ft.grad(TOTAL, has_aux=True)(X), TypeError, "pair"),
        (lambda: ft.grad(TOTAL, 1)(X), ValueError, "argnums=1 is out of range"),
        (lambda: ft.grad(TOTAL, (0, -1))(X), ValueError, "twice"),
        (lambda: ft.grad(TOTAL, "0"), TypeError, "argnums"),
        (lambda: ft.grad(TOTAL, ()), ValueError, "argnums"),
        (lambda: ft.grad(TOTAL, mode="forward"), ValueError, "mode"),
        (lambda: ft.grad(X), TypeError, "callable"),
        (lambda: ft.vjp(lambda x: {"i": x.long()}, X), TypeError, r"output\['i'\]"),
        (lambda: ft.vjp(lambda x: {"y": x}, X)[1]({"y": X[:2]}), ValueError, r"cotangents\['y'\] has shape"),
        (lambda: ft.vjp(lambda x: {"y": x}, X)[1]([X]), ValueError, "cotangents is a list"),
        (lambda: ft.jvp(torch.sin, X, X), TypeError, "primals must be a tuple"),
        (lambda: ft.jvp(TOTAL, ([X],), ([1.0],)), TypeError, r"tangents\[0\]\[0\]"),
        (lambda: ft.jvp(lambda x: None, (X,), (X,)), TypeError, "must return a tensor"),
        (lambda: ft.hvp(TOTAL, {"w": X}, {"v": X}), ValueError, r"v is a dict with keys \['v'\]"),
        (lambda: ft.jacrev(torch.sin)(X.cfloat()), TypeError, "real"),
        (lambda: ft.jacfwd(lambda x: x.cfloat())(X), TypeError, "real"),
        (lambda: ft.jacrev(torch.sin, chunk_size=0), ValueError, "chunk_size"),
        (lambda: ft.vmap(TOTAL)(X, {"y": X[:2]}), ValueError, r"args\[0\] has 3.*args\[1\]\['y'\] has 2"),
        (lambda: ft.vmap(TOTAL, 1)([X]), ValueError, r"args\[0\]\[0\] over dimension 1"),
        (lambda: ft.vmap(TOTAL, (0, 0))(X), ValueError, "in_dims is a tuple of 2"),
        (lambda: ft.vmap(TOTAL, ({"a": 0},))({"b": X}), ValueError, r"in_dims\[0\] is a dict"),
        (lambda: ft.vmap(TOTAL, None)(X), ValueError, "no tensor"),
        (lambda: ft.vmap(TOTAL, ("0",)), TypeError, r"in_dims\[0\]"),
        (lambda: ft.vmap(TOTAL)(X, np.ones(3)), TypeError, r"args\[1\].*ndarray"),
        (lambda: ft.vmap(lambda x: [x], 0, None)(X), ValueError, r"None for output\[0\]"),
        (lambda: ft.vmap(torch.sin, 0, 2)(X), ValueError, "out_dims"),
        (lambda: ft.vmap(TOTAL, randomness="any"), ValueError, "randomness"),
        (lambda: ft.vmap(TOTAL, chunk_size=1.5), TypeError, "chunk_size"),
        (lambda: ft.hessian(ft.remat(lambda x: x.sin()[5]))(X), IndexError, "out of bounds"),
    ],
)
def test_bad_input_is_named_and_leaves_no_trace(call, error, words, around):
    before = torch_state()
    with pytest.raises(error, match=words):
        around(call)()
    assert torch_state() == before
    assert_equal(ft.grad(ft.remat(lambda x: x.sin().sum()))(X), X.cos())


def test_chunks_share_the_numbers_of_an_explicit_generator():
    generator = torch.Generator()
    draws = ft.vmap(lambda x: x * torch.rand((), generator=generator), randomness="same", chunk_size=2)
    assert len(set(draws(torch.ones(5)).tolist())) == 1
