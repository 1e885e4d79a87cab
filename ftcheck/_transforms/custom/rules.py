"""`custom_jvp` and `custom_vjp`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, SupportsIndex, TypeVar

import torch
from torch import Tensor

from ftcheck._program.program import merged
from ftcheck._rules.routing import ExactLayers, exact_layers
from ftcheck._tape.scopes import name_of
from ftcheck._torch.autograd import next_sequence_number
from ftcheck._torch.overrides import find_mode
from ftcheck._transforms.common import check_callable, derivative_leaves
from ftcheck._transforms.copies import global_name
from ftcheck._transforms.custom import levels
from ftcheck._transforms.custom.levels import DerivativeLevel, in_the_same_vmaps
from ftcheck._transforms.custom.linearity import Linear, running_rules
from ftcheck._transforms.custom.plain import at_every_plain_order
from ftcheck._transforms.custom.shapes import Shapes
from ftcheck._transforms.grad import pullbacks_may_outlive_their_levels
from ftcheck._transforms.mixed.calls import shown
from ftcheck._transforms.refusals import explaining_escapes
from ftcheck._transforms.taylor.yielding import leave_taylor_mode
from ftcheck._util.interrupts import entry_point
from ftcheck._util.objects import Opaque, is_record
from ftcheck._util.trees import Flat, is_inexact
from ftcheck.errors import RematError

R = TypeVar("R")
Applied = tuple[Flat, list[Tensor], bool]

is_linearizing = ContextVar("is_linearizing", default=False)  # forward mode, by transposing a pullback


class WithRule(Generic[R]):
    """A function with a rule in place of its derivative."""

    _define = ""
    guarded_attributes = ("_fn", "_rule")  # of ftcheck's own objects, jit's guard follows only these

    def __init__(self, fn: Callable[..., R]) -> None:
        check_callable(fn, type(self).__name__)
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._name = fn, f"{type(self).__name__} of {name_of(fn)}"
        self._rule: Any = None
        self._shapes = Shapes(self._name)

    @property
    def rules(self) -> list[Callable[..., Any]]:
        """The functions that only a derivative calls."""
        return list(filter(callable, self._rule if isinstance(self._rule, tuple) else [self._rule]))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return global_name(self) or super().__reduce_ex__(protocol)

    @entry_point
    def __call__(self, *args: Any, **kwargs: Any) -> R:
        if self._rule is None:
            raise TypeError(f"{self._name} has no rule yet: call its {self._define} method first")
        levels.refuse_mixed_mode(self._name)
        leave_taylor_mode()
        flat = shown(Flat(_positional(self._fn, args, kwargs, self._name), "args"))
        for index in flat.holders(lambda tensor: bool(levels.levels_of(tensor)), only=is_record):
            flat.refuse(index, self._name, "Otherwise its rule would not be used.")
        return self._call(flat)  # type: ignore[no-any-return]

    def _call(self, args: Flat) -> Any:
        if (level := levels.innermost(args.tensors)) is None:
            return self._shapes.noted(args, self._fn(*args.rebuild(args.tensors)))
        for rule in running_rules():
            if rule.function is self and rule.level == level:
                with rule.in_the_function():
                    return self._fn(*args.rebuild(args.tensors))
        start = next_sequence_number()
        primals = args.rebuild(levels.stopped(tensor, level) for tensor in args.tensors)
        changes = [levels.change_of(tensor, level) if is_inexact(tensor) else None for tensor in args.tensors]
        output, results, can_repeat = self._apply(args, primals, changes, level)
        levels.note_first_order(results, self._name)
        if level == DerivativeLevel(0, False):
            again = lambda tensors: Flat(self._call(Flat(args.rebuild(tensors), "args")), "output").tensors
            results = at_every_plain_order(
                results, args.tensors, changes, again, self._name, start if can_repeat else None
            )
            args.drop_tensors()
        return output.rebuild(results)

    def _apply(self, args: Flat, primals: Any, changes: list[Any], level: DerivativeLevel) -> Applied:
        """The output, its tensors with this level's derivative, and whether that level may take a second."""
        raise NotImplementedError

    def _pair(self, result: Any, what: str) -> tuple[Any, Any]:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"{self._name}: {what}, got {type(result).__name__}")
        return result[0], result[1]

    def _matching(self, flat: Flat, shapes: Sequence[torch.Size], tree: Any, name: str) -> list[Tensor | None]:
        """What a rule's result has for each tensor of `flat`. None is zero."""
        try:
            leaves = flat.match(tree, name)
        except ValueError as error:
            raise TypeError(f"{self._name}: {error}") from None
        for index, shape in zip(flat.indices, shapes, strict=True):
            if (leaf := leaves[index]) is not None and not (isinstance(leaf, Tensor) and leaf.shape == shape):
                got = (
                    f"has shape {list(leaf.shape)}"
                    if isinstance(leaf, Tensor)
                    else f"is a {type(leaf).__name__}"
                )
                path = name + flat.path(index).removeprefix(flat.name)
                raise TypeError(f"{self._name}: {path} {got}, but {flat.path(index)} has shape {list(shape)}")
        return [leaves[index] for index in flat.indices]


def _positional(fn: Callable[..., Any], args: Any, kwargs: Any, name: str) -> tuple[Any, ...]:
    """A rule gets all arguments by position, defaults included."""
    try:
        bound = inspect.signature(fn).bind(*args, **kwargs)
    except ValueError:  # a builtin has no signature
        bound = inspect.signature(lambda *args: None).bind(*args, **kwargs)
    bound.apply_defaults()
    if kwargs.keys() & bound.kwargs.keys():
        raise TypeError(f"{name}: its rule cannot be given the keyword-only argument {min(bound.kwargs)!r}")
    return bound.args


class custom_jvp(WithRule[R]):
    """Give a function a forward derivative of your own. Reverse mode and higher orders follow from it.

    Args:
        fn: A function of pytrees. What it closes over is differentiated as usual.

    Returns:
        A function with the arguments of `fn`, and a `defjvp` method.

    Note:
        A Python float has the tangent 0.0, and an integer tensor None. In a rule's result, None stands for
        zero. If a rule does not call its function, that is called once for its shapes, with its side effects
        undone.

    >>> from ftcheck import grad
    >>> softplus = custom_jvp(lambda x: x.exp().log1p())
    >>> _ = softplus.defjvp(lambda xs, ts: (softplus(*xs), xs[0].sigmoid() * ts[0]))
    >>> grad(softplus)(torch.tensor(200.0))
    tensor(1.)
    """

    _define = "defjvp"

    def defjvp(self, rule: Callable[[Any, Any], tuple[R, Any]]) -> Callable[[Any, Any], tuple[R, Any]]:
        """`rule(primals, tangents)` returns `(output, tangent)`, and is linear in the tangents."""
        check_callable(rule, "defjvp", "rule")
        self._rule = rule
        return rule

    def _apply(self, args: Flat, primals: Any, changes: list[Any], level: DerivativeLevel) -> Applied:
        given = args.rebuild(changes, [0.0 if type(x) is float else x for x in args.leaves])
        with Linear(self, changes, level, self._name) as linear:
            returned = self._rule(primals, given)
        value, tangent = self._pair(returned, "its rule must return a pair (output, tangent)")
        self._shapes.check(self._fn, args, output := Flat(value, "output"))
        tangents = self._matching(output, [tensor.shape for tensor in output.tensors], tangent, "tangent")
        return (
            output,
            [
                y if dy is None or not is_inexact(y) else y + levels.zeroed(linear.checked(dy)).to(y.dtype)
                for y, dy in zip(output.tensors, tangents, strict=True)
            ],
            True,
        )


class custom_vjp(WithRule[R]):
    """Give a function a reverse derivative of your own. It has no forward mode then.

    Args:
        fn: A function of pytrees. What it closes over is differentiated as usual.

    Returns:
        A function with the arguments of `fn`, and a `defvjp` method.

    >>> from ftcheck import grad
    >>> clip_gradient = custom_vjp(lambda x: x)
    >>> clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (g.clamp(-1, 1),))
    >>> grad(lambda x: 5 * clip_gradient(x))(torch.tensor(2.0))
    tensor(1.)
    """

    _define = "defvjp"

    def defvjp(self, forward: Callable[..., tuple[R, Any]], backward: Callable[[Any, Any], Any]) -> None:
        """`forward(*args)` returns `(output, residuals)`. `backward(residuals, cotangent)` returns a tuple with
        a cotangent for each argument, where None is zero."""
        check_callable(forward, "defvjp", "forward")
        check_callable(backward, "defvjp", "backward")
        self._rule = forward, backward

    def _apply(self, args: Flat, primals: Any, changes: list[Any], level: DerivativeLevel) -> Applied:
        if level.is_forward or is_linearizing.get():
            raise RematError(
                f"{self._name} has no forward derivative, which jvp, jacfwd and linearize need. Give it a "
                "custom_jvp, or use reverse mode first, as grad, jacrev and hvp do."
            )
        forward, backward = self._rule
        with pullbacks_may_outlive_their_levels():
            value, saved = self._pair(forward(*primals), "forward must return a pair (output, residuals)")
        self._shapes.check(self._fn, args, Flat(value, "output"))
        output, residuals, shapes = (
            Flat(value, "output"),
            Flat(saved, "residuals").opened(lambda _: True, self._name, only=is_record),
            [x.shape for x in args.tensors],
        )
        closed_over = {outer for tensor in output.tensors for outer in levels.levels_of(tensor)}
        if any(outer > level for outer in closed_over):
            raise RematError(
                f"{self._name} closes over a tensor that an inner transform differentiates, and its rule "
                "cannot say how that derivative depends on the arguments. Pass that tensor as an argument."
            )
        inexact, moving = (
            tuple(map(is_inexact, output.tensors)),
            [i for i, x in enumerate(changes) if x is not None],
        )
        given, results, names = (
            residuals.tensors,
            output.tensors,
            Flat(args.rebuild([_EMPTY] * len(shapes)), "args"),
        )
        residuals.drop_tensors(), output.drop_tensors()
        routing = find_mode(ExactLayers)  # it knows which vmaps can split at a branch

        def pull(saved: Sequence[Tensor], cotangents: Sequence[Tensor]) -> list[Tensor | None]:
            cotangent = output.rebuild(
                merged([None] * len(inexact), inexact, cotangents), derivative_leaves(output)
            )
            with exact_layers(resume=routing), explaining_escapes(self._name):
                returned = backward(residuals.rebuild(saved), cotangent)
            found = self._matching(
                names, shapes, tuple(returned) if type(returned) is list else returned, "cotangents"
            )
            return [found[i] for i in moving]

        floats = list(filter(is_inexact, results))
        tensors = [*floats, *given, *(changes[i] for i in moving)]
        has_a_closure = any(map(callable, residuals.leaves))  # such as a pullback, with tensors of the vmaps
        rule = _Rule(
            in_the_same_vmaps(pull, tensors, level, self._name) if has_a_closure else pull,
            len(floats),
            len(given),
        )
        attached = _Pullback.apply(Opaque(rule), *tensors)
        return output, merged(results, inexact, attached), level not in closed_over


_EMPTY = torch.empty(0, device="meta")


class _Rule(NamedTuple):
    """A pullback, and how many of the tensors beside it are results and residuals."""

    pull: Callable[..., list[Tensor | None]]
    results: int
    residuals: int


class _Pullback(torch.autograd.Function):
    """The identity on some results. The level that follows the changes gives them the rule's cotangents."""

    generate_vmap_rule = True
    calls_a_rule = True

    @staticmethod
    def forward(box: Opaque[_Rule], *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.clone() for tensor in tensors[: box.value.results])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.rule, tensors = inputs[0].value, inputs[1:]
        ctx.count = len(tensors) - ctx.rule.results - ctx.rule.residuals
        ctx.save_for_backward(*tensors[ctx.rule.results : len(tensors) - ctx.count])
        ctx.save_for_forward(*tensors[ctx.rule.results : len(tensors) - ctx.count])

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> tuple[Tensor, ...]:
        return tuple(tangent.clone() for tangent in tangents[: ctx.rule.results])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        is_its_level = any(ctx.needs_input_grad[-ctx.count :])
        found = ctx.rule.pull(ctx.saved_tensors, cotangents) if is_its_level else [None] * ctx.count
        return None, *cotangents, *[None] * ctx.rule.residuals, *found
