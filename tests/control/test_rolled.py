"""A rolled scan equals the unrolled one, in every nest and wherever the `jit` stands."""

import gc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import BACKENDS, assert_equal, assert_is_gradient, leaf, logged, no_remat, rotated
from torch import nn

import ftcheck as ft


def plain_gradients(f, order):
    def run(x):
        y = f(x := x.clone().requires_grad_())
        for i in range(order):
            (y,) = torch.autograd.grad(y.sin().sum(), x, create_graph=i < order - 1)
        return y

    return run


pair = lambda x: torch.stack([x, x.cos()])
vmap = partial(ft.vmap, randomness="different")
NESTS = {
    "value": lambda f: f,
    "grad": ft.value_and_grad,
    "backward": lambda f: plain_gradients(f, 1),
    "two backwards": lambda f: plain_gradients(f, 2),
    "grad(grad)": lambda f: ft.grad(lambda x: ft.grad(f)(x).sin().sum()),
    "jvp": lambda f: lambda x: ft.jvp(f, (x,), (x.cos(),)),
    "hvp": lambda f: lambda x: ft.hvp(f, x, x.cos()),
    "grad(jvp)": lambda f: ft.grad(lambda x: ft.jvp(f, (x,), (x.cos(),))[1]),
    "jacrev": lambda f: ft.jacrev(lambda x: f(x) * x),
    "vmap(grad)": lambda f: lambda x: vmap(ft.grad(f))(pair(x)),
    "grad(vmap)": lambda f: ft.grad(lambda x: vmap(f)(pair(x)).sin().sum()),
}
# From the function of a step's wrapper, and a nest, to what is called.
FORMS = {
    "jitted step": lambda f, nest, jit: nest(partial(f, jit)),
    "in a region": lambda f, nest, jit: nest(ft.remat(partial(f, jit))),
    "jit around the scan": lambda f, nest, jit: nest(jit(partial(f, no_remat))),
    "jit around the nest": lambda f, nest, jit: jit(nest(partial(f, no_remat))),
}


def recurrence(wrap, a, dropout=0.0, reverse=False):
    """It has an integer and an untracked carry, a carry that starts twice as one tensor, and a closure."""

    def step(carry, x):
        h, m, time, count = carry
        m = 0.5 * m + ft.grad(lambda h: (a * h + x).sin().sum())(h)
        h = h - 0.3 * F.dropout(m, dropout) * time.cos()
        return (h, m, time + 0.1, count + 1), {"y": h.sin() * count, "x": x, "label": "same"}

    zeros = torch.zeros(3)
    init, xs = (zeros, zeros, torch.zeros(()), torch.tensor(0)), torch.arange(7.0)[:, None] * a
    (h, *_), ys = ft.scan(wrap(step), init, xs, reverse=reverse, checkpoints=2)
    return h.sum() + (ys["y"] * ys["x"]).sin().sum()


def assert_rolls_exactly(f, form, nest, jit=ft.jit):
    x, results = torch.randn(3), []
    for each in (no_remat, jit):
        torch.manual_seed(1)
        results.append((FORMS[form](f, NESTS[nest], each)(x), torch.rand(2)))
    assert_equal(results[1], results[0], 1e-9)


@pytest.mark.slow
@rotated(form=FORMS, nest=NESTS)
def test_every_nest_with_dropout(form, nest, device, float64):
    assert_rolls_exactly(partial(recurrence, dropout=0.3, reverse=True), form, nest)


@rotated(form=["jitted step", "jit around the scan"], nest=["grad", "grad(grad)", "hvp", "grad(vmap)"])
def test_without_dropout(form, nest, device, float64):
    assert_rolls_exactly(recurrence, form, nest)


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("form", ["jitted step", "jit around the scan"])
def test_compiled(form, backend, device, float64):
    assert_rolls_exactly(partial(recurrence, dropout=0.3), form, "grad", partial(ft.jit, backend=backend))


@pytest.mark.slow
def test_third_derivatives_against_finite_differences(float64):
    f, x = partial(recurrence, ft.jit), torch.randn(3) / 10
    second = lambda x: ft.grad(lambda x: ft.grad(f)(x).sum())(x).sum()
    assert_is_gradient(ft.grad(second)(x), second, x)


def shuffled(wrap, a):
    """Each way in which an output can be one of the step's own tensors, and a gradient that takes a while."""

    def step(carry, x):
        p, q, r, _, _, u = carry
        return (q, r, (twice := p.sin() + x), twice, a, u), (p, twice[:2])

    carry, ys = ft.scan(wrap(step), (a, a * 2, a.cos(), a, a, a.exp()), a[:, None] * a, checkpoints=2)
    return carry[0].sin().sum() + (carry[4] * carry[5]).sum() + ys[1].cos().sum()


@pytest.mark.slow
@pytest.mark.parametrize("nest", ["grad", "two backwards", "jvp", "grad(vmap)"])
@pytest.mark.parametrize("form", ["jitted step", "jit around the nest"])
def test_outputs_that_are_inputs(form, nest, float64):
    assert_rolls_exactly(shuffled, form, nest)


def layers(wrap, a):
    block = ft.remat(lambda h, w: (h @ w["matrix"].T + w["bias"][1:]).tanh()[:, :3].mT)
    weights = {"matrix": (torch.arange(45.0).view(5, 3, 3) * a).sin(), "bias": a.repeat(5, 2)[:, :4]}
    return ft.scan(wrap(lambda h, w: (block(h, w), None)), a[:, None] * a.cos(), weights)[0].sin().sum()


def nested(wrap, a):
    inner = lambda h, x: ft.scan(lambda h, t: ((h * a + t).sin(), None), h, x)[0]
    return ft.scan(wrap(lambda h, x: (inner(h, x), h.sum())), a, a[:, None] * a)[1].sin().sum()


@pytest.mark.parametrize("nest", ["grad", "hvp", "vmap(grad)"])
@pytest.mark.parametrize("program", [layers, nested])
def test_stacked_weights_and_nested_scans(program, nest, device, float64):
    assert_rolls_exactly(program, "jitted step", nest)


@pytest.mark.parametrize("form", ["jitted step", "jit around the scan"])
def test_an_unused_carry_passes_on_no_nan_and_no_zeros(form):
    def f(wrap, x):
        step = lambda c, _: ((c[0].sin(), c[1].sqrt() * unused), None)
        return ft.scan(wrap(step), (x, (x * 0).sqrt()), length=4)[0][0]

    unused, x = leaf(3), leaf(3)
    FORMS[form](f, NESTS["value"], ft.jit)(x).sum().backward()
    assert_equal(x.grad, torch.autograd.grad(f(no_remat, x).sum(), x)[0], 1e-6)
    assert unused.grad is None


def test_only_results_that_depend_on_a_tracked_tensor_require_grad():
    step = lambda c, x: ((c[0] * x, c[0], c[2] + 1), (c[1], c[0].detach()))
    carry, ys = ft.scan(ft.jit(step), tuple(torch.ones(3, 2)), leaf(4, 2))
    assert [each.requires_grad for each in (*carry, *ys)] == [True, True, False, True, False]


def test_a_graph_that_is_retained_gives_the_same_gradient_again():
    y = ft.scan(ft.jit(lambda h, _: (F.dropout(h).sin() + h, None)), x := leaf(), length=9)[0].sum()
    assert_equal(torch.autograd.grad(y, x, retain_graph=True), torch.autograd.grad(y, x))


def test_a_write_to_the_last_carry_reaches_no_checkpoint(float64):
    def gradient(wrap):
        (_, old), _ = ft.scan(wrap(lambda c, _: ((c[0].sin() * c[1], c[0]), None)), (x, x), length=6)
        return torch.autograd.grad(old.mul_(3).sum(), x)

    x = leaf()
    assert_equal(gradient(ft.jit), gradient(no_remat), 1e-12)


def test_a_write_to_an_input_is_an_error():
    xs = torch.ones(4, 5)
    y, _ = ft.scan(ft.jit(lambda h, x: ((h * x).sin(), None)), leaf(), xs)
    xs.add_(1)
    with pytest.raises(ft.RematError, match="modified by an inplace"):
        y.sum().backward()


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(3, 3), nn.BatchNorm1d(3)

    def forward(self, h, x):
        return self.norm(self.linear(h) + x).tanh(), h.sum()


@pytest.mark.parametrize("order", [1, 2])
def test_a_module_updates_its_statistics_once_for_each_step(order, device, float64):
    def run(wrap):
        torch.manual_seed(0)
        cell, xs = Cell(), torch.randn(6, 4, 3)
        step = wrap(cell)
        f = lambda h: ft.scan(step, h, xs, checkpoints=2)[1]
        gradient = plain_gradients(f, order)(torch.randn(4, 3))
        f(torch.randn(4, 3)).sum().backward()
        return gradient, cell.state_dict(), [each.grad for each in cell.parameters()]

    assert_equal(run(ft.jit), run(no_remat), 1e-9)


def test_a_step_may_call_torch_autograd_grad_for_its_carry(float64):
    def step(p, x):
        (g,) = torch.autograd.grad((p * x).sin().sum(), p, create_graph=True)
        return p - 0.1 * g, None

    xs, p = torch.randn(5, 3), torch.randn(3)
    f = lambda wrap: lambda p: ft.scan(wrap(step), p, xs)[0].sum()
    for nest in ("backward", "two backwards", "hvp"):
        assert_equal(NESTS[nest](f(ft.jit))(p), NESTS[nest](f(no_remat))(p), 1e-9)


class Halve(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.clone())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, gradient: gradient / 2)


@pytest.mark.parametrize("form", FORMS)
def test_a_custom_backward_and_detach_keep_their_meaning(form, float64):
    def f(wrap, a):
        return ft.scan(wrap(lambda h, _: (Halve.apply(h * a).sin() * h.detach(), None)), a, length=4)[0].sum()

    assert_rolls_exactly(f, form, "grad(grad)")


def test_complex_carries():
    step, x = lambda h, _: ((h.conj() * h.exp()).sin(), None), leaf(dtype=torch.complex128)
    gradient = lambda wrap: torch.autograd.grad(ft.scan(wrap(step), x / 4, length=3)[0].conj().abs().sum(), x)
    assert_equal(gradient(ft.jit), gradient(no_remat), 1e-9)


def test_the_backward_pass_repeats_steps_under_the_autocast_of_the_forward(device):
    def gradient(wrap):
        with torch.autocast(device, torch.bfloat16):
            h, _ = ft.scan(wrap(lambda h, _: (h + (h @ w).tanh(), None)), x, length=6, checkpoints=2)
        return h, torch.autograd.grad(h.sum(), x)

    x, w = leaf(2, 4), torch.randn(4, 4) / 4
    assert_equal(gradient(ft.jit), gradient(no_remat), 1e-6)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("wrap", [no_remat, ft.jit])
def test_a_python_number_keeps_its_precision_and_finds_the_device(wrap, reverse, device):
    xs = torch.ones(3, dtype=torch.float64)
    with torch.device("cpu"):
        carry, (ys, twos) = ft.scan(wrap(lambda c, x: (c + x, (c, 2))), 0.1, xs, reverse=reverse)
    want = torch.tensor([0.1, 0.1 + 1, 0.1 + 1 + 1], dtype=torch.float64)
    assert_equal((carry, ys, twos.tolist()), (want[2] + 1, want.flip(0) if reverse else want, [2, 2, 2]))


def test_a_step_sees_its_dict_in_the_order_that_the_last_one_gave():
    step = lambda c, _: ({"b": c["b"] + 1, "a": c["a"] * 2}, torch.stack(list(c.values())))
    init = {"a": torch.tensor(1.0), "b": torch.tensor(5.0)}
    assert_equal(ft.scan(ft.jit(step), init, length=4), ft.scan(step, init, length=4))


def counts_its_steps():
    count = 0

    def step(h, _):
        nonlocal count
        count += 1
        return h * count, None

    return step


def reads_its_log():
    log = []
    return lambda h, _: (log.append(None) or h * len(log), None)


def takes_the_next():
    numbers = iter([1, 2, 3])
    return lambda h, _: (h * next(numbers), None)


@pytest.mark.parametrize("make", [counts_its_steps, reads_its_log, takes_the_next])
def test_under_jit_a_step_that_changes_python_state_is_unrolled(make):
    assert ft.jit(lambda h: ft.scan(make(), h, length=3)[0])(torch.ones(())) == 6


def test_under_jit_a_log_has_an_entry_for_each_step():
    def f(h):
        log = []
        return ft.scan(lambda h, _: (log.append(None) or h + 1, None), h, length=5)[0] * len(log)

    assert ft.jit(f)(torch.zeros(())) == 25


@pytest.mark.parametrize(
    "step, init, words",
    [
        (lambda c, x: ((c[0] * c[1], c[1] + 1), None), (torch.ones(2), 1), r"carry\[1\] changes"),
        (lambda c, x: (c + F.dropout(c), None), torch.ones(2, 3).T, "transposed or expanded"),
        (lambda c, x: (c.add_(x), None), torch.ones(2, dtype=torch.int64), "writes to one of its"),
    ],
)
def test_a_jitted_step_that_cannot_be_rolled_says_why(step, init, words):
    def run(wrap):
        torch.manual_seed(1)
        return ft.scan(wrap(step), init.clone() if torch.is_tensor(init) else init, torch.arange(3))

    with pytest.warns(UserWarning, match=f"cannot be (rolled|captured).*because .*{words}"):
        assert_equal(run(ft.jit), run(no_remat))


def test_a_wrong_carry_is_the_usual_error():
    with pytest.raises(TypeError, match=r"carry is float32\[3\] and new_carry is float32\[1\]"):
        ft.scan(ft.jit(lambda c, _: (c[:1], None)), torch.ones(3), length=3)


@pytest.mark.parametrize("nest", ["grad", "hvp"])
def test_a_partial_of_a_jitted_step_is_captured_once_and_holds_no_tensor(nest, float64):
    jitted, counts, bound = ft.jit(step := logged(lambda w, h, _: ((h * w).sin(), None))), [], []
    for _ in range(3):
        w, x = torch.randn(2, 3).clone().unbind()
        bound.append(weakref.ref(w))
        f = lambda step, w=w: NESTS[nest](lambda h: ft.scan(partial(step, w), h, length=3)[0].sum())
        step.log.clear()
        got = f(jitted)(x)
        counts.append(len(step.log))
        assert_equal(got, f(step)(x), 1e-9)
    gc.collect()
    assert counts[1:] == [0, 0] and [each() for each in bound[:2]] == [None, None]


def frozen(wrap, a):
    step = lambda c, _: ([p.sin() * a if p.requires_grad else p for p in c], None)
    return sum(ft.scan(wrap(step), [a, torch.ones(3)], length=3)[0]).prod()


def thawing(wrap, a):
    step = lambda c, _: ((c[1] * 2, c[2] * 3, c[0].sin() if c[0].requires_grad else c[0] + 1), None)
    return sum(ft.scan(wrap(step), (torch.ones(3), torch.ones(3), a), length=7)[0]).prod()


def accumulating(wrap, a):
    total = torch.zeros(())
    ft.scan(wrap(lambda h, _: (h * a, total.add_(h.sum()).detach())), a, length=4)
    return total


@pytest.mark.filterwarnings("ignore:jit")
@pytest.mark.parametrize("nest", ["grad", "hvp", "two backwards"])
@pytest.mark.parametrize("form", ["jitted step", "jit around the nest"])
@pytest.mark.parametrize("program", [thawing, accumulating])
def test_what_needs_a_gradient_may_change_along_the_loop(program, form, nest, float64):
    assert_rolls_exactly(program, form, nest)


def leapfrog(wrap, a):
    return ft.scan(wrap(lambda c, _: ((c[1], c[0] + c[1].sin() * torch.rand(3)), None)), (a, a), length=3)[0][
        0
    ].sum()


def transposed_dropout(wrap, a):
    step = lambda h, _: ((h + F.dropout(h.sin().T).T).contiguous(), None)
    return ft.scan(wrap(step), a[:, None] * a.cos(), length=6, checkpoints=2)[0].sin().sum()


def statistics_in_the_xs(wrap, a):
    step = lambda h, x: (F.batch_norm(h, *x).sin(), None)
    return ft.scan(wrap(step), a[:, None] * a, (torch.zeros(4, 3), torch.ones(4, 3)))[0].sum()


@pytest.mark.parametrize("nest", ["grad", "two backwards", "hvp"])
@pytest.mark.parametrize("program", [frozen, leapfrog, transposed_dropout, statistics_in_the_xs])
def test_steps_that_could_tell_one_run_from_another(program, nest, float64):
    assert_rolls_exactly(program, "jitted step", nest)


@pytest.mark.parametrize("nest", ["grad", "two backwards"])
def test_dropout_on_a_transposed_tensor_inside_jit(nest, float64):
    assert_rolls_exactly(transposed_dropout, "jit around the scan", nest)


def test_the_last_carry_is_laid_out_as_the_first():
    init = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    last, _ = ft.scan(ft.jit(lambda h, _: (h * 2, None)), init, length=3)
    assert last.stride() == init.stride() and torch.equal(last, init * 8)


def test_batched_cotangents(float64):
    x = leaf(3)
    jacobian = lambda wrap: torch.autograd.grad(
        ft.scan(wrap(lambda h, _: (h.sin() * x, None)), x, length=7)[0], x, torch.eye(3), is_grads_batched=True
    )
    assert_equal(jacobian(ft.jit), jacobian(no_remat), 1e-12)


@pytest.mark.parametrize("form", ["jitted step", "jit around the scan"])
@pytest.mark.filterwarnings("ignore:jit")
def test_a_mask_that_would_be_laid_out_otherwise_is_refused(form):
    y = FORMS[form](transposed_dropout, NESTS["value"], ft.jit)(x := leaf(3))
    with pytest.raises(ft.RematError, match="draws other random numbers"):
        torch.autograd.grad(y, x, torch.ones(2), is_grads_batched=True)


@pytest.mark.filterwarnings("ignore:jit")
def test_sparse_gradients():
    table, rows = nn.Embedding(5, 3, sparse=True), torch.tensor([[0], [3], [0]])
    ft.scan(ft.jit(lambda h, i: (h + table(i), None)), torch.ones(1, 3), rows)[0].sum().backward()
    assert table.weight.grad.to_dense()[:, 0].tolist() == [2, 0, 0, 1, 0]


@pytest.mark.filterwarnings("ignore:jit.*under several transforms")
def test_an_ensemble_with_batch_norm(float64):
    def run(wrap):
        torch.manual_seed(0)
        cell, h, xs = Cell(), torch.randn(4, 3), torch.randn(5, 4, 3)
        params, buffers = torch.func.stack_module_state([cell, Cell()])
        step = wrap(lambda state, h, x: torch.func.functional_call(cell, state, (h, x)))
        ft.vmap(lambda *state: ft.scan(partial(step, state), h, xs)[1])(params, buffers).sum().backward()
        return buffers, [each.grad for each in params.values()]

    assert_equal(run(ft.jit), run(no_remat), 1e-9)


def test_remat_around_a_jitted_step_is_rolled():
    h, _ = ft.scan(ft.remat(ft.jit(lambda h, _: (h.sin(), None))), x := leaf(), length=9)
    assert [node.variable for node, _ in h.grad_fn.next_functions] == [x]


@pytest.mark.parametrize("nest", ["grad", "vmap(grad)"])
@pytest.mark.parametrize("form", ["plain step", *FORMS])
def test_progress_covers_both_passes(form, nest, capsys):
    step = lambda c, _: ((c[0].sin(), c[1] + c[0].sum()), None)
    f = lambda wrap, x: ft.scan(wrap(step), (x, 0.0), length=9, progress=True)[0][1]
    FORMS.get(form, FORMS["jitted step"])(f, NESTS[nest], ft.jit if form in FORMS else no_remat)(torch.ones(2))
    lines = [line.split("\r")[-1].split() for line in capsys.readouterr().err.split("\n")[:-1]]
    assert [(words[1], words[3]) for words in (lines[0], lines[-1])] == [
        ("forward", "9/9"),
        ("backward", "9/9"),
    ]


def python_loop(step, carry, xs):
    for x in xs:
        carry, _ = step(carry, x)
    return carry


@pytest.mark.parametrize("around", [no_remat, ft.jit])
@pytest.mark.parametrize("length", [1, 2, 9])
def test_a_backward_that_clips_sees_the_summed_cotangent_of_a_shared_first_carry(around, length):
    clip = ft.custom_vjp(lambda x: x)
    clip.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent.clamp(-1, 1),))
    step, xs = lambda h, x: (clip(h) * x, None), torch.full((4, length), 2.0)
    total = lambda loop: lambda h: ft.vmap(partial(loop, h))(xs).sum()
    rolled = lambda h, xs: ft.scan(ft.jit(step), h, xs)[0]
    h = torch.tensor(1.0)
    assert_equal(around(ft.grad(total(rolled)))(h), ft.grad(total(partial(python_loop, step)))(h))


@pytest.mark.parametrize(
    "step, shared",
    [
        (lambda c, x: ((x * 2, c[1], c[2]), None), (None, None, None)),
        (lambda c, x: ((c[0], c[0], c[1] * x), None), (0, 0, None)),
        (lambda c, x: ((c[2], c[0] * x, c[1]), None), (None, 0, None)),
    ],
    ids=["lost", "late", "circling"],
)
def test_a_last_carry_has_the_batch_only_if_it_depends_on_it(step, shared):
    xs, first = torch.randn(4 if shared[0] is None else 1, 3), torch.randn(2, 3)
    last = lambda loop: ft.vmap(lambda h: loop((h, xs[0], xs[0])), out_dims=shared)(first)
    assert_equal(last(lambda c: ft.scan(ft.jit(step), c, xs)[0]), last(lambda c: python_loop(step, c, xs)))
