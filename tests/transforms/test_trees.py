"""Mappings are pytrees, leaves match by key path, and nothing is passed whole where it was to be mapped."""

import dataclasses
import types
from collections import ChainMap, Counter, OrderedDict, UserDict, defaultdict
from collections.abc import Mapping

import pytest
import torch
from support import assert_equal, no_remat
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ftcheck as ft


class Tagged(UserDict):
    def __init__(self, entries):
        super().__init__(entries)
        self.tag = "kept"


class OwnAttributes(dict):
    def __init__(self, entries):
        super().__init__(entries)
        self.__dict__ = self


class Mirrored(dict):
    def __init__(self, entries):
        super().__init__(entries)
        vars(self).update(entries)


class Defaulted(defaultdict):
    def __init__(self, entries):
        super().__init__(list, entries)


class Fields(Mapping):
    def __init__(self, entries):
        vars(self).update(entries)

    def __getitem__(self, key):
        return getattr(self, key)

    def __iter__(self):
        return iter(vars(self))

    def __len__(self):
        return len(vars(self))


class Lowered(Mapping):
    """Its entries are stored in a form of its own, so no copy can be trusted."""

    def __init__(self, entries):
        self.pairs = list(entries.items())

    def __getitem__(self, key):
        return dict(self.pairs)[key.lower()]

    def __iter__(self):
        return iter(dict(self.pairs))

    def __len__(self):
        return len(self.pairs)


@dataclasses.dataclass(frozen=True)
class Record:
    value: object


MAPPINGS = [Tagged, OwnAttributes, Mirrored, Defaulted, Fields, Counter, ChainMap, types.MappingProxyType]


def product(tree):
    return (tree["b"] * tree["a"].sin()).sum()


@pytest.mark.parametrize("cls", MAPPINGS)
@pytest.mark.parametrize("wrap", [no_remat, ft.jit])
def test_a_mapping_gives_what_a_dict_gives(cls, wrap):
    entries, fn = {"b": torch.randn(3, 2), "a": torch.randn(3, 2)}, wrap(product)
    tree, swapped = cls(entries), cls(dict(reversed(entries.items())))
    gradients = ft.vmap(ft.grad(fn))(tree)
    assert type(gradients) is cls and list(gradients) == ["b", "a"]
    assert_equal(dict(gradients), ft.grad(product)(entries))
    assert_equal(dict(ft.hvp(fn, tree, swapped)), ft.hvp(product, entries, entries), 1e-6)
    want = ft.vmap(product, ({"a": 0, "b": None},))(entries)
    assert_equal(ft.vmap(fn, (cls({"a": 0, "b": None}),))(entries), want)
    assert_equal(ft.vmap(fn, ({"a": 0, "b": None},))(tree), want)
    _, ys = ft.scan(wrap(lambda carry, x: (carry, x)), torch.zeros(()), tree)
    assert type(ys) is cls
    assert_equal(dict(ys), entries)


def test_a_mapping_keeps_its_attributes_and_they_follow_its_entries():
    x = torch.arange(3.0)
    assert ft.vmap(lambda tree: tree)(Tagged({"a": x})).tag == "kept"
    assert ft.vmap(lambda tree: tree)(Defaulted({"a": x}))["missing"] == []
    for cls in (OwnAttributes, Mirrored):
        assert_equal(ft.vmap(lambda tree: tree.a.sum())(cls({"a": x})), x)


def test_jit_sees_a_mappings_attributes_and_the_order_of_a_dict_inside():
    fn, tree = ft.jit(lambda tree: next(iter(tree["inner"].values())) * len(tree.tag)), Tagged({})
    tree["inner"] = {"a": torch.tensor(1.0), "b": torch.tensor(2.0)}
    assert fn(tree) == 4
    tree.tag = "changed"
    assert fn(tree) == 7
    tree["inner"] = dict(reversed(tree["inner"].items()))
    assert fn(tree) == 14


def test_a_mapping_that_cannot_be_copied_is_refused():
    x, with_a_tensor = torch.ones(2), Tagged({"a": torch.ones(2)})
    with_a_tensor.lengths = x
    for tree in (Lowered({"a": x}), with_a_tensor):
        with pytest.raises(TypeError, match=r"args\[1\] is a \w+ with tensors inside.*None in in_dims"):
            ft.vmap(lambda x, tree: x * tree["a"], (0, 0))(x, tree)


def test_a_mapping_that_contains_itself_is_refused():
    tree = UserDict(x=torch.ones(2))
    tree["again"] = tree
    with pytest.raises(ValueError, match=r"args\[0\]\['again'\] contains itself"):
        ft.grad(lambda tree: tree["x"].sum())(tree)


@pytest.mark.parametrize("wrap", [no_remat, ft.jit])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("cls", [OrderedDict, UserDict])
def test_a_scan_stacks_each_key_with_itself(cls, reverse, wrap):
    start, step = cls(b=torch.tensor(1.0), a=torch.tensor(0.0)), lambda p, _: ({k: p[k] + 10 for k in p}, p)
    _, ys = ft.scan(wrap(step), start, length=3, reverse=reverse)
    order = -1 if reverse else 1
    assert {key: each.tolist()[::order] for key, each in ys.items()} == {"b": [1, 11, 21], "a": [0, 10, 20]}


@pytest.mark.parametrize("options", [{}, {"chunk_size": 1}, {"chunk_size": 1, "reduce": "sum"}])
@pytest.mark.parametrize("wrap", [no_remat, ft.from_autograd])
def test_examples_may_order_their_keys_differently(wrap, options):
    fn = lambda x: OrderedDict(a=x, b=x[None] * 2) if x > 0 else OrderedDict(b=x[None] * 2, a=x)
    x = torch.tensor([3.0, -1.0])
    want = ft.vmap(lambda x: {"a": x, "b": x[None] * 2}, **options)(x)
    assert_equal(dict(ft.vmap(wrap(fn), **options)(x)), want)


def test_a_dataclass_is_mapped_and_scanned():
    xs = torch.randn(2, 3)
    nested = Record({"inner": types.SimpleNamespace(value=xs)})
    assert_equal(ft.vmap(lambda x, r: x @ r.value["inner"].value, (0, 0))(xs, nested), xs.square().sum(1), 1e-6)
    assert_equal(ft.vmap(lambda r: r.value.sum())(Record(xs)), xs.sum(1))
    _, ys = ft.scan(lambda carry, r: (carry, Record(0 * r.value)), None, Record(xs))
    assert_equal(ys.value, 0 * xs)
    assert ft.scan(lambda carry, r: (carry, r), None, Record(xs[:0]))[1].value.shape == (0, 3)


def test_one_dimension_for_all_leaves_constants_alone():
    xs, model, settings = torch.randn(2, 2), nn.Linear(2, 2), Record(torch.ones(5))
    fn = lambda x, model, settings, dims: model(x) * settings.value.sum() * len(dims)
    assert_equal(ft.vmap(fn)(xs, model, settings, range(2)), 10 * model(xs), 1e-5)
    with pytest.raises(TypeError, match=r"args\[2\] is a Record .* mapped or shared"):
        ft.vmap(fn)(torch.ones(5, 2), model, settings, range(2))
    with pytest.raises(TypeError, match=r"args\[1\] is a Linear"):
        ft.vmap(fn, (0, 0, None, None))(xs, model, settings, range(2))
    with pytest.raises(TypeError, match=r"args\[3\] must be a tensor to be mapped, got range"):
        ft.vmap(fn, (0, None, None, 0))(xs, model, settings, range(2))


DATA = TensorDataset(torch.ones(2))


@pytest.mark.parametrize("xs", [range(2), DATA, DataLoader(DATA), iter([1, 2]), [nn.Linear(1, 1)] * 2])
def test_xs_that_would_go_whole_to_every_step_are_refused(xs):
    with pytest.raises(
        TypeError, match=r"scan: xs(\[0\])? (must be a tensor to scan over|is a Linear|.*read once)"
    ):
        ft.scan(lambda carry, x: (carry, None), torch.ones(()), xs, length=2)
