# Every target sets up its own virtual environment. `make test TORCH=2.11.0` uses another torch.
PINNED := 2.13.0
TORCH ?= $(PINNED)
PYTHON ?= python3
VENV ?= $(if $(filter $(PINNED),$(TORCH)),.venv,.venv-$(TORCH))
BIN := $(abspath $(VENV))/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal

.PHONY: demo test test-slow test-combinations test-guard test-models test-opinfo test-derivatives test-fuzz lint bench gpu

demo: $(VENV)/.has-examples
	$(BIN)/python examples/clean_labels.py

test: $(VENV)/.has-examples $(VENV)/.has-models $(VENV)/.has-test
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.has-examples $(VENV)/.has-models $(VENV)/.has-test
	$(PYTEST) -m "(slow or hypothesis) and not combination" --hypothesis-profile whole

test-combinations: $(VENV)/.has-examples $(VENV)/.has-models $(VENV)/.has-test
	$(PYTEST) -m combination

test-guard: $(VENV)/.has-test
	$(PYTEST) -m "not slow" tests/guard tests/jit/test_refusals.py tests/transforms/test_second_calls.py

test-models: $(VENV)/.has-models $(VENV)/.has-test
	$(PYTEST) tests/jit/test_stock_models.py --all-models

test-opinfo: $(VENV)/.has-test
	$(PYTEST) tests/tape/test_opinfo.py tests/jit/test_databases.py --all-opinfos

test-derivatives: $(VENV)/.has-test
	$(PYTEST) tests/rules/test_every_op.py tests/transforms/test_taylor_every_op.py --all-opinfos

test-fuzz: $(VENV)/.has-test
	$(PYTEST) tests/test_random_programs.py --hypothesis-profile long

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.has-examples $(VENV)/.has-jax
	cd examples && $(BIN)/python -m benchmarks --write

# The benchmark runs even if a test fails.
gpu: $(VENV)/.has-examples $(VENV)/.has-models $(VENV)/.has-test
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'this torch sees no CUDA device'"
	$(BIN)/python -m pytest -k cuda; tests=$$?; cd examples && $(BIN)/python -m benchmarks --cuda && exit $$tests

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet "torch==$(TORCH)" --editable ".[$*]"
	touch $@
