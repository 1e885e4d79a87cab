"""The benchmark runs, in small form. Its comparisons check that all ways give the same gradients."""

import sys

import pytest
from benchmarks import attention, budgets, fresh, long_runs, loops, scale, solvers, tables, taylor, tiny
from benchmarks.transformer import Size

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SMALL = Size(1, 8, 2, 16)


@pytest.mark.parametrize("table", [tables.gradient, tables.per_sample, tables.hvp, tables.meta_gradient])
def test_comparisons(table):
    assert "| 1.00 |" in table(SMALL, compiles=False).splitlines()[4]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_long_rolled_run_hardly_grows_the_process():
    assert 0 < float(fresh.growth([3000]).splitlines()[-1].split("|")[2]) < 30


def test_the_other_sections(tmp_path):
    assert "| 1.00 |" in loops.adam_steps(4, 8, backends=["eager"]) and "| 1.00 |" in loops.burgers_steps(
        4, ["eager"]
    )
    assert "| 1.000 |" in tiny.maml(["eager"]) and "| 1.000 |" in tiny.learned_rates(4, ["eager"])
    assert all("| 1.000 |" in job(3, 64, ["eager"]) for job in (solvers.adaptive, solvers.equilibrium))
    assert "| a stream and a folder |" in long_runs.overhead(4, 8, 4) and "| 6 |" in long_runs.memory((6,), 8)
    assert all("| 1.000 |" in job(3, 4, ["eager"]) for job in (taylor.eighth_derivative, taylor.laplacian))
    assert "| 16 |" in attention.long_attention([16])
    assert "| 3 |" in loops.schedule(20, 3)
    assert "50 regions" in scale.scale((50,), (50,), 400)
    panel, table = budgets.under_jit("hvp", SMALL, (8,))
    assert "| budget 8 MiB |" in table
    assert "| 0.00 |" in budgets.budgets(tmp_path / "plot.png", SMALL, (8,), (0.5,), [panel])
    assert (tmp_path / "plot.png").stat().st_size > 0
