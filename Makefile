PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: setup train ablation test test-integration test-slow test-gpu lint format docs bench bench-gpu constraints

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install $(PIP_FLAGS) --constraint constraints.txt --editable '.[dev]'
	touch $@

train: $(READY)
	$(BIN)/python -m lm.train model=auto $(ARGS)

ablation: $(READY)
	$(BIN)/python -m lm.train -m experiment=toggles $(ARGS)

test: $(READY)
	$(PYTEST) -m 'not integration and not gpu and not slow' $(ARGS)

test-integration: $(READY)
	$(PYTEST) -m 'integration and not slow' $(ARGS)

test-slow: $(READY)
	$(BIN)/pytest -m slow $(ARGS)

# With bench-gpu, 8 minutes of a rented card at the most.
test-gpu: $(READY)
	timeout --signal=INT --kill-after=10 230 $(BIN)/pytest tests/training/test_gpu.py --verbose --durations=0 $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: $(READY)
	$(BIN)/python -m tools.key_tables

bench: $(READY)
	$(BIN)/python -m benchmarks --device cpu $(ARGS)

bench-gpu: $(READY)
	$(BIN)/python -m benchmarks.gpu $(ARGS)

# Pin what is installed now. A build tag such as +cpu is dropped, so that each machine gets its own build of torch.
constraints:
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' > constraints.txt
