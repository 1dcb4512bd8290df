# Each target sets up .venv first, if it is missing or out of date.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
NEWER_PYTHON ?= python3.13
PYTEST := -m pytest -n auto --maxprocesses 8 --dist loadgroup
TESTING := hatchling pytest pytest-timeout pytest-xdist tqdm

.PHONY: lab doctor test-fast test test-all gpu test-install test-lowest test-newer lint

lab: $(READY)
	$(BIN)/stencil-nb lab $(FOLDER) -- $(ARGS)

doctor: $(READY)
	$(BIN)/stencil-nb doctor $(ARGS)

# Under two minutes: the passes, and programs on the reference back end, with a few real kernels.
test-fast: $(READY)
	$(BIN)/python $(PYTEST) -m "fast and not slow" $(ARGS)

test: $(READY)
	$(BIN)/python $(PYTEST) -m "not slow" $(ARGS)

test-all: $(READY)
	$(BIN)/python $(PYTEST) $(ARGS)

# On a GPU node, in under eight minutes. It sets up nothing: PYTHON needs NumPy, Numba, JAX, CuPy and pytest.
gpu:
	$(PYTHON) benchmarks/gpu_suite.py $(ARGS)

# From a wheel, from a git URL and editable, each in an empty environment.
test-install: $(READY)
	$(BIN)/python $(PYTEST) tests/package/test_installing.py $(ARGS)

# These two have environments of their own, without CuPy or a browser. With CI set, that would be a failure.
test-lowest: .venv-lowest/.installed
	CI= .venv-lowest/bin/python $(PYTEST) -m "not slow" $(ARGS)

test-newer: .venv-$(notdir $(NEWER_PYTHON))/.installed
	CI= $(<D)/bin/python $(PYTEST) -m "not slow" $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: try make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --disable-pip-version-check -c constraints.txt -e ".[lab,jax,mpi,dev]"
	$(BIN)/python -m compileall -q stencil_nb
	touch $@

.venv-lowest/.installed: pyproject.toml .ci/lowest.py
	$(PYTHON) -m venv --clear $(@D)
	$(PYTHON) .ci/lowest.py > $(@D)/lowest.txt
	$(@D)/bin/python -m pip install --disable-pip-version-check -c $(@D)/lowest.txt -e ".[lab,jax,mpi]" $(TESTING)
	touch $@

.venv-$(notdir $(NEWER_PYTHON))/.installed: pyproject.toml constraints.txt
	$(NEWER_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --disable-pip-version-check -c constraints.txt -e ".[lab,jax,mpi]" $(TESTING)
	touch $@
