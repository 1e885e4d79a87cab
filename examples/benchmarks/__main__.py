import argparse
import os
import platform
import sys
import tempfile
from pathlib import Path

# Before torch and JAX start their threads: one core for all, and no compiled code from an earlier run.
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
_cache = tempfile.TemporaryDirectory()
os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["XDG_CACHE_HOME"] = _cache.name

import torch  # noqa: E402

from benchmarks import attention, budgets, fresh, long_runs, loops, scale, solvers, tables, taylor, tiny  # noqa: E402

PAGE = Path(__file__).parents[2] / "docs/performance.md"
MARK = "<!-- Everything below is written by `make bench`. -->"


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure peak memory and time beside torch and JAX.")
    parser.add_argument("--write", action="store_true", help=f"replace the figures in docs/{PAGE.name}")
    parser.add_argument("--cuda", action="store_true", help="print the transformer's figures for this GPU")
    options = parser.parse_args()
    write = options.write
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if options.cuda:
        print(f"Measured with torch {torch.__version__} on {torch.cuda.get_device_name()}.", end="\n\n")
        for table in tables.on_a_gpu():
            print(table(), end="\n\n", flush=True)
        return
    sections = [
        f"Measured with torch {torch.__version__} and Python {platform.python_version()}, "
        f"on one {platform.machine()} core."
    ]
    for measure in (
        fresh.first_calls,
        tables.gradient,
        lambda: tables.gradient(tables.TINY),
        tables.per_sample,
        tables.hvp,
        tables.meta_gradient,
        attention.long_attention,
        loops.adam_steps,
        loops.burgers_steps,
        long_runs.overhead,
        long_runs.memory,
        tiny.maml,
        tiny.learned_rates,
        solvers.adaptive,
        solvers.equilibrium,
        taylor.eighth_derivative,
        taylor.laplacian,
        loops.schedule,
        *([fresh.growth] if sys.platform == "linux" else []),
        lambda: budgets.at_every_order((PAGE.parent if write else Path.cwd()) / "budgets.png"),
        scale.scale,
    ):
        sections.append(measure())
        print(sections[-1], end="\n\n", flush=True)
    if write:
        PAGE.write_text("\n\n".join([PAGE.read_text().partition(MARK)[0] + MARK, *sections]) + "\n")


if __name__ == "__main__":
    main()
