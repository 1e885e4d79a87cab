"""Fake tensors, which have shapes and no data."""

from ftcheck._torch.dispatch import Guard
from ftcheck._torch.lookup import private

_FakeTensorMode = private("torch._subclasses.fake_tensor:FakeTensorMode")

# What an op raises when its result's value or shape cannot be known without the data.
NEEDS_DATA: tuple[type[Exception], ...] = (
    private("torch._subclasses.fake_tensor:DataDependentOutputException"),
    private("torch._subclasses.fake_tensor:DynamicOutputShapeException"),
)


def fake_tensors() -> Guard:
    mode: Guard = _FakeTensorMode(allow_non_fake_inputs=True)
    return mode
