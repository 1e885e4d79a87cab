"""Each differentiable op of torch's OpInfo database, in every nest. `--all-opinfos` runs all of them."""

import optree
import pytest
import torch
from databases import BEYOND_THE_VIEW, UNINITIALIZED, chosen, op_db, some
from lines import (
    NESTS,
    disagreements,
    nested_vmap_disagreements,
    scalar_line,
    smooth_line,
    special_points,
    third_order_disagreements,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

# Where finite differences are not the judge. docs/derivatives.md lists these.
CONVENTIONS = {
    "bfloat16": "rounding has the derivative 1",
    "half": "likewise",
    "chalf": "likewise",
    "float": "likewise",
    "cfloat": "likewise",
    "nextafter": "likewise, and 0 where its arguments are equal",
    "normal": "a sample is a constant",
}
# Points at which an op, or a step inside it, has no derivative although the line is smooth.
KINKS = {
    "cholesky_inverse": ["wide"],  # too ill-conditioned for float64
    "lu_solve": ["zeros", "some zeros", "singular"],  # a pivot of 0
    "linalg.lu_solve": ["zeros", "some zeros", "singular"],
    "linalg.cholesky_ex": ["wide"],  # not positive definite
    "linalg.norm": ["ties"],  # the singular value 0 repeats
    "linalg.svdvals": ["ties"],
    "linalg.qr": ["ties"],  # the rank is not full
    "qr": ["ties"],
    "masked.normalize": ["zeros"],  # a norm of 0
    "nn.functional.cosine_embedding_loss": ["ties"],  # a cosine of 1 touches a margin of 1
    "nn.functional.hardshrink": ["zeros", "some zeros", "identity", "singular"],  # with lambd=0
    "to_sparse": ["zeros", "some zeros", "identity", "singular"],  # the pattern is a constant
}
# Nests in which torch raises, by words from its message.
REFUSALS = {
    "linalg.eig": "specified up to multiplication",
    "linalg.lu_solve": "bdim < tensor.dim()",
    "lu_solve": "bdim < tensor.dim()",
    "native_layer_norm": "Expected a proper Tensor",
    "nn.functional.alpha_dropout": "ZeroTensors are immutable",
    "nn.functional.feature_alpha_dropout": "ZeroTensors are immutable",
    "nn.functional.conv_transpose1d": "output_padding is not supported",
    "nn.functional.conv_transpose2d": "output_padding is not supported",
    "nn.functional.conv_transpose3d": "output_padding is not supported",
    "to_sparse": "",
}
OPS = [
    op
    for op in op_db
    if op.supports_autograd
    and torch.float64 in op.supported_backward_dtypes("cpu")
    and op.name not in {*UNINITIALIZED, *CONVENTIONS}
    and op.full_name not in BEYOND_THE_VIEW
    and not op.name.startswith("sparse.")  # their arguments cannot move along a dense line
]


def pytest_generate_tests(metafunc):
    ops = chosen(metafunc, OPS, 16)
    metafunc.parametrize("op", ops, ids=[op.full_name for op in ops])


def as_function(op, sample):
    """The sample as a function of its differentiable tensors, and those."""
    leaves, spec = optree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]

    def fn(*tensors):
        given = dict(zip(places, tensors))
        first, args, kwargs = spec.unflatten(given.get(i, leaf) for i, leaf in enumerate(leaves))
        output = op.gradcheck_wrapper(op.op, first, *args, **kwargs)
        if op.name == "linalg.lstsq":  # its singular values are constants
            return output[:2]
        has_statistics = "_norm" in op.name and ("native" in op.name or "update" in op.name)
        return output[0] if has_statistics else sample.output_process_fn_grad(output)

    return fn, [leaves[i].detach() for i in places]


def nests_for(line):
    """Those with vmap count only if torch can map the op at all."""
    try:
        torch.vmap(line, randomness="same")(torch.zeros(2, dtype=torch.float64))
    except RuntimeError:
        return [nest for nest in NESTS if "vmap" not in nest]
    return NESTS


def faults(op, fn, points, with_third_order):
    """What each nest gets wrong, or None if finite differences cannot tell."""
    try:
        smooth = smooth_line(fn, points)
    except (RuntimeError, ValueError):  # outside the op's domain
        return None
    if smooth is None:
        return None
    found = disagreements(*smooth, nests_for(smooth[0]))
    if with_third_order and "grad grad" not in found:
        found |= third_order_disagreements(smooth[0])
    return without_refusals(op, found)


def without_refusals(op, found):
    is_refusal = lambda each: isinstance(each, Exception) and REFUSALS.get(op.name, "\0") in str(each)
    return {nest: each for nest, each in found.items() if not is_refusal(each)}


def small_cases(op, device, count):
    cases = [as_function(op, each) for each in op.sample_inputs(device, torch.float64, requires_grad=True)]
    size = lambda case: sum(each.numel() for each in case[1])
    cases = sorted(filter(size, cases), key=size)
    return some([case for case in cases if size(case) < 5000] or cases[:1], count)


def test_nested_vmaps_equal_loops(op, device):
    """A batch as large as a matrix is wide can be taken for one of its dimensions."""
    results = {}
    for i, (fn, points) in enumerate(small_cases(op, device, 8)):
        line = scalar_line(fn, points)
        for size in {2, min(max((2, *points[0].shape[-1:])), 5)} if nests_for(line) is NESTS else ():
            try:
                found = nested_vmap_disagreements(line, size)
            except RuntimeError as error:
                found = {"loop": error}
            results[i, size] = without_refusals(op, found)
    if not results:
        pytest.skip("torch cannot map it")
    assert not any(results.values()), {key: str(each) for key, each in results.items() if each}


def test_op(op, device, request, record_property):
    is_long = request.config.getoption("--all-opinfos")
    cases = small_cases(op, device, 4 if is_long else 1)
    results = {}
    for i, (fn, points) in enumerate(cases):
        for name, at in [("sample", points), *(special_points(points) if i < 2 else ())]:
            if not name.startswith(tuple(KINKS.get(op.name, ()))):
                results[i, name] = faults(op, fn, at, with_third_order=i == 0 and is_long)
    judged = {key: each for key, each in results.items() if each is not None}
    record_property("lines", len(judged))
    if not judged:
        pytest.skip("it is smooth at none of the points")
    assert not (found := {key: each for key, each in judged.items() if each}), found
