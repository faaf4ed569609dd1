PYTHON ?= python3
# Tests start hundreds of processes, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE
BIN := .venv/bin
READY := .venv/ready
READY_CUDA := .venv/ready-cuda
READY_MODELS := .venv/ready-models
# Each worker has its own pools of ranks, so a file stays on one.
PYTEST := pytest -n 2 --dist loadfile
ON_THE_CARD := activation_checkpoint attention bad_input calculator cases checkpoint comm \
	dist_tensor distribute formulas functions gcn generated graph habits layers layers_batch_norm layers_dropout \
	message models moe numbering odd_tensors ops points pyg_fused pyg_layers random_models \
	rank_local reuse scripts sharded softmax steps torch_features traffic
# These lean most on torch's internals, so other releases run their sweeps too.
ON_INTERNALS := compat compile func
# The emulator needs the pinned torch, a CPU build.
ON_THE_EMULATOR := cuda_* emulator*
WITH_PYG = $(shell grep -rlE --include='test_*.py' 'torch_geometric|pyg_reference|needs_pyg' tests)
files = $(foreach name,$(1),$(or $(shell find tests -name test_$(name).py),$(error no test_$(name).py)))
without = $(patsubst %,'--ignore-glob=*/test_%.py',$(1))

.PHONY: setup bench test test-all test-card test-gpu-script test-oldest test-newest \
	test-formulas test-potentials lint setup-launchers

setup: $(READY)

# As root, on Debian. Without these programs, the tests of srun and mpirun are skipped.
setup-launchers:
	apt-get update -qq
	apt-get install -qq --no-install-recommends iproute2 openmpi-bin mpich \
		munge slurmctld slurmd slurm-client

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

# An environment at one end of pyproject.toml's ranges. It is installed as a user's is, so pip
# fails if the ranges do not admit the pins. Other versions are those of ci/requirements.txt.
.venv/oldest/ready: EXTRAS := ase,pyg,plot
.venv/newest/ready: EXTRAS := ase,cu13,plot
.venv/newest-pyg/ready: EXTRAS := pyg,plot
# These have a pretrained potential each. SevenNet and MACE need different releases of e3nn.
.venv/sevenn/ready .venv/chgnet/ready: EXTRAS := ase
.venv/sevenn/ready .venv/chgnet/ready: POTENTIAL = -r $<
.venv/%/ready: ci/requirements-%.txt ci/requirements.txt pyproject.toml setup.py
	$(PYTHON) -m venv $(@D)
	awk -F== '/==/ && !seen[$$1]++' $< ci/requirements.txt | grep -v ^setuptools > $(@D)/pins.txt
	$(@D)/bin/pip install --quiet --constraint $(@D)/pins.txt --editable ".[$(EXTRAS)]" \
		pytest pytest-timeout pytest-xdist "setuptools>=70.1" $(POTENTIAL)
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
	$(MAKE) --keep-going test-formulas test-card test-gpu-script test-oldest test-newest test-potentials

# The tests' graphs are too small to be worth a formula, so here every row per edge is made one.
test-formulas: $(READY)
	GNNSCATTER_TEST_FORMULAS=1 GNNSCATTER_TEST_BACKENDS=shm $(BIN)/$(PYTEST) -m "not slow" \
		tests/ase tests/parallel tests/pyg tests/rules tests/tensor

test-card: $(READY_CUDA)
	GNNSCATTER_TEST_DEVICE=emulated GNNSCATTER_TEST_BACKENDS=nvshmem $(BIN)/$(PYTEST) \
		$(call files,$(ON_THE_CARD))

test-gpu-script: $(READY_CUDA)
	PYTHON=$(BIN)/python ci/gpu.sh --emulated

test-oldest: .venv/oldest/ready
	.venv/oldest/bin/$(PYTEST) $(call files,$(ON_INTERNALS))
	.venv/oldest/bin/$(PYTEST) -m "not slow" $(call without,$(ON_INTERNALS) $(ON_THE_EMULATOR))

# The newest torch has no PyG, so the tests that need it run on the newest that has.
test-newest: .venv/newest/ready .venv/newest-pyg/ready
	.venv/newest/bin/$(PYTEST) $(call files,$(ON_INTERNALS) cuda_compile cuda_libraries)
	.venv/newest/bin/$(PYTEST) -m "not slow" $(call without,$(ON_INTERNALS) $(ON_THE_EMULATOR))
	.venv/newest-pyg/bin/$(PYTEST) -m "not slow" $(WITH_PYG)

test-potentials: .venv/sevenn/ready .venv/chgnet/ready
	.venv/sevenn/bin/pytest $(call files,sevennet)
	.venv/chgnet/bin/pytest $(call files,chgnet)
