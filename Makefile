PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# The tests mostly wait on agents, so more workers than cores pays.
PYTEST := $(BIN)/pytest -n 4 --dist loadfile

# Tests start the command hundreds of times; each start would compile it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test test-full test-vm lint bench chaos lock packages

$(READY): pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements.lock --editable '.[demo,dev]'
	touch $@

demo: $(READY)
	$(BIN)/consul-reconciler demo

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m tests.support.lint

quick: $(READY)
	$(BIN)/pytest -n 2 --quick

test: lint
	$(PYTEST) -m 'not full'

test-full: lint
	$(PYTEST) -m 'not vm'

test-vm: $(READY)
	$(BIN)/pytest -m vm tests/boot

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

chaos: $(READY)
	$(BIN)/python -m tests.chaos $(ARGS)

packages: $(READY)
	$(BIN)/python packaging/make_packages.py $(ARGS)

lock: $(READY)
	$(BIN)/pip freeze --exclude-editable > requirements.lock
