PYTHON ?= python3
# Tests start hundreds of processes, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE
BIN := .venv/bin
READY := .venv/ready
READY_CUDA := .venv/ready-cuda
READY_MODELS := .venv/ready-models
OLDEST := .venv/oldest
# Each worker has its own pools of ranks, so a file stays on one.
PYTEST := pytest -n 2 --dist loadfile
ON_THE_CARD := $(patsubst %,tests/test_%.py,attention bad_input cases checkpoint comm gcn gradient_scale graph layers \
	layers_batch_norm layers_dropout message moe numbering odd_tensors ops points pyg_checkpoint \
	pyg_fused pyg_habits pyg_layers pyg_models pyg_random pyg_reuse pyg_torch sharded softmax \
	torch_features traffic)

.PHONY: setup bench test test-all test-card test-oldest lint

setup: $(READY)

$(READY): pyproject.toml setup.py ci/requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r ci/requirements.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

$(READY_CUDA): ci/requirements-cuda.txt | $(READY)
	$(BIN)/pip install --quiet --no-deps -r $<
	touch $@

$(READY_MODELS): ci/requirements-models.txt | $(READY)
	$(BIN)/pip install --quiet -r $< -c ci/requirements.txt
	touch $@

$(OLDEST)/ready: pyproject.toml setup.py ci/requirements.txt ci/requirements-oldest.txt
	$(PYTHON) -m venv $(OLDEST)
	grep -v -e ^torch== -e ^setuptools== ci/requirements.txt > $(OLDEST)/requirements.txt
	$(OLDEST)/bin/pip install --quiet -r ci/requirements-oldest.txt -r $(OLDEST)/requirements.txt
	$(OLDEST)/bin/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

bench: $(READY)
	$(BIN)/gnnscatter bench gcn --ranks 2

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python ci/check_layout.py

test: lint $(READY_CUDA)
	$(BIN)/$(PYTEST) -m "not slow"

test-all: lint $(READY_CUDA) $(READY_MODELS)
	$(BIN)/$(PYTEST)
	$(MAKE) test-card test-oldest

test-card: $(READY_CUDA)
	GNNSCATTER_TEST_DEVICE=emulated GNNSCATTER_TEST_BACKENDS=nvshmem $(BIN)/$(PYTEST) $(ON_THE_CARD)

# The emulator is built on the pinned torch's C++ interface, so its tests are left out.
test-oldest: $(OLDEST)/ready
	$(OLDEST)/bin/$(PYTEST) tests/test_compat.py tests/test_compile.py tests/test_func.py
	$(OLDEST)/bin/$(PYTEST) -m "not slow" $(addprefix --ignore-glob=*/test_,compat* compile* func* cuda_* emulator*)
