"""The benchmark runs, in small form. Its comparisons check that all ways give the same gradients."""

import pytest
from benchmarks import budgets, fresh, loops, scale, tables
from benchmarks.transformer import Size

pytestmark = pytest.mark.filterwarnings("ignore")

SMALL = Size(1, 8, 2, 16)


@pytest.mark.parametrize("table", [tables.gradient, tables.per_sample, tables.hvp, tables.meta_gradient])
def test_comparisons(table):
    assert "| 1.00 |" in table(SMALL, compiles=False).splitlines()[4]


def test_the_other_sections(tmp_path):
    assert "| 1.00 |" in loops.adam_steps(4, 8, backends=["eager"]) and "| 1.00 |" in loops.burgers_steps(
        4, ["eager"]
    )
    assert "| 3 |" in loops.schedule(20, 3)
    assert "| 30 |" in fresh.growth([30])
    assert "50 regions" in scale.scale((50,), (50,), 400)
    assert "| 0.00 |" in budgets.budgets(tmp_path / "plot.png", SMALL, (8,), (0.5,))
    assert (tmp_path / "plot.png").stat().st_size > 0
