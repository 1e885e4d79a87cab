"""Pytrees, which are optree's, torch's registered classes and all mappings. Leaves match by key path."""

import numbers
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import optree
from optree import PyTreeSpec
from torch import Size, Tensor
from torch.nn import Parameter

from ftcheck._torch import pytree
from ftcheck._util.mappings import Shell, taken_apart
from ftcheck._util.objects import attributes_of, is_only_attributes, tensors_in, with_attributes

NAMESPACE = "ftcheck"
_NOT_DIFFERENTIATED = "A constant belongs in an argument that is not differentiated."

_WITHOUT_CONTEXT = {Tensor, Parameter, tuple, list, type(None), bool, int, float, str}

Flattened = tuple[list[Any], PyTreeSpec]


@dataclass
class _TorchNode:
    """Presents an instance of a class from torch's registry to optree, whose own is left alone."""

    instance: object


def _flatten_torch_node(node: _TorchNode) -> tuple[list[Any], Any, list[Any]]:
    children, context, keys = pytree.flatten_one(node.instance)
    return children, (type(node.instance), context), keys


optree.register_pytree_node(
    _TorchNode,  # type: ignore[arg-type]
    _flatten_torch_node,  # type: ignore[arg-type]
    lambda metadata, children: pytree.unflatten_one(metadata[0], metadata[1], children),  # type: ignore[index]
    path_entry_type=optree.GetItemEntry,
    namespace=NAMESPACE,
)


@dataclass
class _MappingNode:
    """Presents a mapping that neither library knows."""

    values: list[Any]
    shell: Shell


optree.register_pytree_node(
    _MappingNode,  # type: ignore[arg-type]
    lambda node: (node.values, node.shell, node.shell.keys),  # type: ignore[attr-defined]
    lambda shell, values: shell.filled(values),  # type: ignore[union-attr]
    path_entry_type=optree.GetItemEntry,
    namespace=NAMESPACE,
)


@dataclass
class _Object:
    """Presents any other object as a node of its attributes."""

    instance: object


def _flatten_object(node: _Object) -> tuple[list[Any], Any, list[str]]:
    attributes = attributes_of(node.instance)
    return list(attributes.values()), (type(node.instance), tuple(attributes)), list(attributes)


optree.register_pytree_node(
    _Object,  # type: ignore[arg-type]
    _flatten_object,  # type: ignore[arg-type]
    lambda metadata, children: with_attributes(metadata[0], dict(zip(metadata[1], children, strict=True))),  # type: ignore[index]
    path_entry_type=optree.GetAttrEntry,
    namespace=NAMESPACE,
)


def is_inexact(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def _is_none(node: object) -> bool:
    return node is None


def _as_a_node(leaf: object) -> object | None:
    """What presents it to optree, if it is a node to ftcheck alone."""
    if type(leaf) is Tensor:
        return None
    if type(leaf) in pytree.REGISTERED:
        return _TorchNode(leaf)
    parts = taken_apart(leaf) if isinstance(leaf, Mapping) else None
    return parts and _MappingNode(*parts)


def _flatten(tree: Any, keep_none: bool) -> Flattened:
    leaves, spec = optree.tree_flatten(tree, _is_none if keep_none else None, namespace=NAMESPACE)
    if {*map(type, leaves)} <= _WITHOUT_CONTEXT or not any(nodes := list(map(_as_a_node, leaves))):
        return leaves, spec
    pairs = zip(leaves, nodes, strict=True)
    return _graft(spec, [_flatten(node, keep_none) if node else _leaf(leaf) for leaf, node in pairs])


def _leaf(leaf: object) -> Flattened:
    return [leaf], optree.treespec_leaf()


def _graft(spec: PyTreeSpec, parts: Sequence[Flattened]) -> Flattened:
    """Put a tree in place of each leaf."""
    specs = (spec for _, spec in parts)
    return [leaf for leaves, _ in parts for leaf in leaves], spec.transform(None, lambda _: next(specs))


def _find_cycle(tree: Any, name: str) -> str | None:
    """The path at which `tree` first contains one of its own ancestors."""
    stack: list[tuple[Any, str, tuple[Any, ...]]] = [(tree, name, ())]
    while stack:
        node, path, ancestors = stack.pop()
        if any(node is ancestor for ancestor in ancestors):
            return path
        if len(ancestors) > 200:
            break
        presented: Any = (_as_a_node(node) or node) if optree.tree_is_leaf(node, namespace=NAMESPACE) else node
        if optree.tree_is_leaf(presented, namespace=NAMESPACE):
            continue
        children, _, keys, _ = optree.tree_flatten_one_level(presented, namespace=NAMESPACE)
        stack += [(c, f"{path}[{key!r}]", (*ancestors, node)) for c, key in zip(children, keys, strict=True)]
    return None


def torch_nodes(tree: Any) -> Iterator[Any]:
    """The instances of torch's registered classes in a tree, each after those inside it."""
    for leaf in optree.tree_leaves(tree, namespace=NAMESPACE):
        if node := _as_a_node(leaf):
            yield from torch_nodes(node)
            yield from [leaf] if type(node) is _TorchNode else ()


def static_parts(tree: Any) -> tuple[tuple[tuple[Any, ...], ...], list[Any]]:
    """The order of each dict's keys, and what else than children each registered class is rebuilt from."""
    orders: list[tuple[Any, ...]] = []
    contexts: list[Any] = []

    def note(node: Any) -> bool:
        if type(node) in _WITHOUT_CONTEXT:
            return False
        if isinstance(node, dict):
            orders.append(tuple(node))
        if type(node) in (dict, OrderedDict):
            return False
        if optree.tree_is_leaf(node, namespace=NAMESPACE):
            pending.extend(filter(None, [_as_a_node(node)]))
        else:
            context: Any = optree.tree_flatten_one_level(node, namespace=NAMESPACE)[1]
            contexts.append(context.others if type(node) is _MappingNode else context)
        return False

    pending = [tree]
    while pending:
        optree.tree_leaves(pending.pop(), note, namespace=NAMESPACE)
    return tuple(orders), contexts


def key_orders(tree: Any) -> tuple[tuple[Any, ...], ...]:
    """The equality of tree structures ignores them."""
    return static_parts(tree)[0]


class Flat:
    """A flattened pytree that knows which of its leaves are tensors, and what to call each."""

    def __init__(self, tree: Any, name: str, *, keep_none: bool = False) -> None:
        self.name = name
        try:
            self._hold(*_flatten(tree, keep_none))
        except RecursionError:
            path = _find_cycle(tree, name)
            problem = f"{path} contains itself" if path else f"{name} is nested too deeply"
            raise ValueError(f"{problem}; a pytree must be finite and have no cycle") from None

    def _hold(self, leaves: list[Any], spec: PyTreeSpec) -> None:
        self.leaves, self.spec = leaves, spec
        self.indices = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]

    @property
    def tensors(self) -> list[Tensor]:
        return [self.leaves[i] for i in self.indices]

    def path(self, index: int, root: str | None = None) -> str:
        """The key path of a leaf, such as `args[0]['w']`, from its own name or another."""
        return self.spec.accessors()[index].codify(root or self.name)

    def rebuild(self, tensors: Iterable[Any], leaves: Sequence[Any] | None = None) -> Any:
        """The tree with other values in place of its tensors, and of its other leaves if given."""
        leaves = list(self.leaves if leaves is None else leaves)
        for index, tensor in zip(self.indices, tensors, strict=True):
            leaves[index] = tensor
        return self.spec.unflatten(leaves)

    def holders(
        self, wanted: Callable[[Tensor], bool], only: Callable[[Any], bool] = lambda leaf: True
    ) -> list[int]:
        """The leaves that are no tensors, but have a wanted one inside."""
        others = ((i, leaf) for i, leaf in enumerate(self.leaves) if not isinstance(leaf, Tensor))
        return [i for i, leaf in others if only(leaf) and any(map(wanted, tensors_in(leaf)))]

    def refuse_holders(self, wanted: Callable[[Tensor], bool], transform: str) -> None:
        for index in self.holders(wanted):
            self.refuse(index, transform)

    def refuse(self, index: int, transform: str, constant: str = _NOT_DIFFERENTIATED) -> NoReturn:
        """That leaf holds tensors, and cannot be taken apart."""
        name = type(self.leaves[index]).__name__
        raise TypeError(
            f"{transform}: {self.path(index)} is a {name} with tensors inside, and is not registered as a "
            f"pytree node. Call torch.export.register_dataclass({name}) for a dataclass, or "
            f'optree.register_pytree_node({name}, flatten, unflatten, namespace="{NAMESPACE}"). {constant}'
        )

    def open(self, chosen: Collection[int]) -> list[int]:
        """Take these leaves apart into their attributes. Returns which old leaf each new one has come from."""
        parts = [_flatten(_Object(x), False) if i in chosen else _leaf(x) for i, x in enumerate(self.leaves)]
        self._hold(*_graft(self.spec, parts))
        return [i for i, (leaves, _) in enumerate(parts) for _ in leaves]

    def opened(
        self, wanted: Callable[[Tensor], bool], transform: str, only: Callable[[Any], bool] = lambda leaf: True
    ) -> "Flat":
        """Take apart the objects that have a wanted tensor inside, as if they were nodes.

        Refuses one that leads back to itself, or is to be stacked and has a shape, as a distribution does.
        """
        ancestors: list[tuple[object, ...]] = [()] * len(self.leaves)
        while chosen := self.holders(wanted, only):
            for i, leaf in ((i, self.leaves[i]) for i in chosen):
                is_stale = transform in ("vmap", "scan") and Size in map(type, attributes_of(leaf).values())
                if (
                    is_stale
                    or not is_only_attributes(leaf)
                    or any(leaf is ancestor for ancestor in ancestors[i])
                ):
                    self.refuse(i, transform, "Or use the tensors in its place.")
                ancestors[i] += (leaf,)
            ancestors = [ancestors[i] for i in self.open(chosen)]
        return self

    def arrange_like(self, other: "Flat") -> "Flat":
        """Take on its structure, with each leaf at its own key path. Raises ValueError if they do not fit."""
        if self.spec != other.spec:
            places = _match(
                other.spec, self.spec, list(range(len(self.leaves))), (other.name, self.name), False
            )
            self._hold([self.leaves[i] for i in places], other.spec)
        return self

    def is_like(self, other: "Flat") -> bool:
        """Whether, once arranged alike, they differ only in tensors and in objects that cannot be compared."""
        try:
            pairs = zip(self.arrange_like(other).leaves, other.leaves, strict=True)
        except ValueError:
            return False
        constants = (a == b for a, b in pairs if isinstance(a, str | numbers.Number))
        return self.indices == other.indices and all(constants)

    def drop_tensors(self) -> "Flat":
        """Let go of the tensors, where only the structure is needed later."""
        for index in self.indices:
            self.leaves[index] = None
        return self

    def match(self, tree: Any, name: str, *, prefix: bool = False) -> list[Any]:
        """For each leaf, its counterpart in `tree`. A None, or any leaf of a prefix, covers a subtree."""
        other = Flat(tree, name, keep_none=True)
        if other.spec == self.spec and other.spec.paths() == self.spec.paths():
            return other.leaves
        return list(_match(self.spec, other.spec, other.leaves, (self.name, name), prefix))


def _match(
    ours: PyTreeSpec, theirs: PyTreeSpec, leaves: list[Any], paths: tuple[str, str], prefix: bool
) -> Iterator[Any]:
    """The one place where two trees are paired up: their `leaves`, in the order of our key paths."""
    if theirs.is_leaf() and (prefix or ours.is_leaf() or leaves[0] is None):
        yield from leaves * ours.num_leaves
        return
    if _family(ours) is not _family(theirs) or set(ours.entries()) != set(theirs.entries()):
        raise ValueError(f"{paths[1]} is {_describe(theirs)}, which does not fit {paths[0]}, {_describe(ours)}")
    children, start = {}, 0
    for key, child in zip(theirs.entries(), theirs.children(), strict=True):
        children[key] = child, leaves[start : start + child.num_leaves]
        start += child.num_leaves
    for key, child in zip(ours.entries(), ours.children(), strict=True):
        yield from _match(child, *children[key], (f"{paths[0]}[{key!r}]", f"{paths[1]}[{key!r}]"), prefix)


def _family(spec: PyTreeSpec) -> type | None:
    return dict if spec.type and issubclass(spec.type, dict | _MappingNode) else spec.type


def _describe(spec: PyTreeSpec) -> str:
    if spec.type is None:
        return "a leaf"
    if spec.type is type(None):
        return "None"
    if spec.type in (list, tuple):
        return f"a {spec.type.__name__} of {spec.num_children}"
    names: dict[type, str] = {_TorchNode: "node", _Object: "node", _MappingNode: "mapping"}
    return f"a {names.get(spec.type, spec.type.__name__)} with keys {spec.entries()}"
