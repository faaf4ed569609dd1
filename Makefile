PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
READY_CUDA := .venv/ready-cuda
ON_THE_CARD := $(patsubst %,tests/test_%.py,bad_input cases checkpoint comm gcn graph layers \
	layers_batch_norm layers_dropout moe odd_tensors ops pyg_layers pyg_models pyg_reuse pyg_torch \
	sharded softmax torch_features traffic)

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
	GNNSCATTER_TEST_DEVICE=emulated GNNSCATTER_TEST_BACKENDS=nvshmem $(BIN)/pytest $(ON_THE_CARD)
