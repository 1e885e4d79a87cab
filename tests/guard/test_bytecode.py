"""The guard reads each version of Python's bytecode alike, and guards more where it knows less."""

import dataclasses
import dis
import inspect
import types

import pytest
import torch
from support import assert_equal, logged

import ftcheck as ft
from ftcheck._guard.code import instructions
from ftcheck._guard.code.instructions import Kind, instructions_of, kind_of
from ftcheck._guard.code.lines import line_of, lines_of

X = torch.arange(4.0)
RATE = 1.0


def line(source):
    scope = {}
    exec(f"def fn(a, b, log): {source}", scope)
    return line_of([instruction for _, instruction in instructions_of(scope["fn"].__code__)])


def test_a_line_names_what_it_reads():
    found = line("return a.config.rate, b.size, RATE, getattr(a.layer, b), getattr(b, 'depth'), id(a.key)")
    assert {("a", "config", "rate"), ("b", "size"), ("RATE",)} <= found.chains
    assert found.attributes == {"config", "rate", "size", "layer", "depth", "key"}
    assert (found.globals, found.reflected) == ({"RATE", "getattr", "id"}, {("a", "layer")})
    assert (found.identified, found.compares) == ({("a", "key")}, False)


@pytest.mark.parametrize(
    "source, is_inspected",
    [
        ("log.append(a)", False),
        ("a, log.append(b)", False),
        ("log is None or log.append(a)", False),
        ("return a, log", True),
        ("return log, a", True),
        ("b = a; log[0]", True),
        ("return [x for x in log]", True),
        ("(log if a else b).append(1)", True),
    ],
)
def test_a_list_is_a_log_only_if_it_is_appended_to(source, is_inspected):
    assert ((True, "log") in line(source).inspected) == is_inspected


@pytest.mark.parametrize("source", ["a == b", "a in b", "f'{a}'", "'%s' % a", "repr(a)"])
def test_compiled_code_may_read_attributes_in(source):
    assert line(f"return {source}").compares


def test_every_instruction_in_the_standard_library_s_code_is_known():
    codes = [compile(inspect.getsource(module), "", "exec") for module in (dataclasses, dis)]
    for code in codes:
        codes += [constant for constant in code.co_consts if type(constant) is types.CodeType]
    kinds = {instruction.kind for code in codes[2:] for _, instruction in instructions_of(code)}
    assert Kind.UNKNOWN not in kinds and kind_of("LOAD_FROM_THE_FUTURE") is Kind.UNKNOWN


@pytest.fixture(params=["ATTRIBUTE", "GLOBAL", "VARIABLE", "CONSTANT", "CALL", "COMPARE", "SET_ATTRIBUTE"])
def a_newer_python(request, monkeypatch):
    """One whose instructions of some kind have names that ftcheck has never heard of."""
    for opname, kind in instructions._KIND_OF.items():
        if kind is Kind[request.param]:
            monkeypatch.setitem(instructions._KIND_OF, opname, Kind.UNKNOWN)
    lines_of.cache_clear()
    yield
    lines_of.cache_clear()


@pytest.mark.filterwarnings("ignore:jit. .* runs as it is")
def test_an_unknown_instruction_leaves_nothing_stale(a_newer_python, monkeypatch):
    config, default, log = types.SimpleNamespace(a=1.0, b=1.0, c=0, n=0), types.SimpleNamespace(a=1.0), []

    def counts(x):
        config.n += 1
        log.append(None)
        return x * config.n * len(log)

    fn = lambda x: x * config.a * getattr(config, "b") * RATE + (vars(config) == vars(default))  # noqa: B009
    jitted, counting = ft.jit(fn), ft.jit(counts)
    for name, owner in (("c", vars(config)), ("a", vars(config)), ("b", vars(config)), ("RATE", globals())):
        monkeypatch.setitem(owner, name, 2.0)
        assert_equal(jitted(X), fn(X))
    assert_equal([counting(X) for _ in range(3)], [X, 4 * X, 9 * X])


def test_a_list_that_is_read_through_super_is_no_log():
    class Base:
        seen = []  # noqa: RUF012

    class Model(Base):
        def forward(self, x):
            self.seen.append(None)
            return x * len(super().seen)

    jitted = ft.jit(Model().forward)
    with pytest.warns(UserWarning, match="overwrites `seen`"):
        assert_equal([jitted(X) for _ in range(3)], [X, 2 * X, 3 * X])


def test_to_follow_a_comprehension_changes_no_variable():
    k = 2.0

    def fn(x):
        total = sum([
            x * k
            for k in (3.0, 4.0)
        ])  # fmt: skip
        return total * k

    assert_equal((ft.jit(fn)(X), k), (14 * X, 2.0))


def test_what_an_annotated_class_has_besides_causes_no_capture():
    class Config:
        rate: float = 2.0
        step: int = 0

        def scaled(self, x: torch.Tensor) -> torch.Tensor:
            return x * self.rate

    config = Config()
    jitted = ft.jit(fn := logged(lambda x: config.scaled(x)))
    for Config.step in range(3):
        assert_equal(jitted(X), 2 * X)
    assert len(fn.log) == 1
