PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
READY_CUDA := .venv/ready-cuda

.PHONY: setup bench test test-all lint

setup: $(READY)

$(READY): pyproject.toml setup.py ci/requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r ci/requirements.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

$(READY_CUDA): ci/requirements-cuda.txt | $(READY)
	$(BIN)/pip install --quiet --no-deps -r $<
	touch $@

bench: $(READY)
	$(BIN)/gnnscatter bench gcn --ranks 2

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint $(READY_CUDA)
	$(BIN)/pytest -m "not slow"

test-all: lint $(READY_CUDA)
	$(BIN)/pytest
