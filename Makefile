# Each target sets up .venv first, if it is missing or out of date.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
NEWER_PYTHON ?= python3.13
# Colab's Python if there is one, also behind pyenv. Otherwise Colab's packages go on PYTHON.
COLAB_PYTHON ?= $(or $(shell PYENV_VERSION=3.13 python3.13 -c 'import sys; print(sys.executable)' 2>/dev/null),$(PYTHON))
PYTEST := -m pytest -n auto --maxprocesses 8 --dist loadgroup
# Its packages are compiled to bytecode as they are used, which saves most of the time to install them.
ON_COLAB := CI= PYTHONDONTWRITEBYTECODE= .venv-colab/bin/python $(PYTEST)
CLUSTER_PACKAGES := openmpi-bin iproute2 vde-switch vde-wirefilter munge slurmctld slurmd slurm-client
TESTING := hatchling pytest pytest-timeout pytest-xdist tqdm

.PHONY: lab doctor test-fast test test-all test-clusters test-openmpi gpu test-install test-colab test-colab-all test-lowest test-newer lint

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

# The tests of networks and of Slurm make namespaces of their own, as root. CLUSTERS forbids them to skip.
test-clusters: $(READY) $(VENV)/.cluster-packages
	CLUSTERS=1 $(BIN)/python -m pytest tests/backends/mpi $(ARGS)
	CLUSTERS=1 $(MAKE) test-openmpi

test-openmpi: $(READY) $(if $(OPENMPI),,$(VENV)/.cluster-packages)
	export MPI4PY_LIBMPI=$(or $(OPENMPI),$$(dpkg -L libopenmpi3 libopenmpi40 2>/dev/null | grep '/libmpi.so.40$$' | head -1)) && \
	ls "$$MPI4PY_LIBMPI" && \
	OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader \
	OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe \
	$(BIN)/python -m pytest tests/backends/mpi $(ARGS)

$(VENV)/.cluster-packages: | $(READY)
	apt-get update -qq
	DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $(CLUSTER_PACKAGES)
	touch $@

# On a GPU node, in under eight minutes. It sets up nothing: PYTHON needs NumPy, Numba, JAX, CuPy and pytest.
gpu:
	$(PYTHON) benchmarks/gpu_suite.py $(ARGS)

# From a wheel, from a git URL and editable, each in an empty environment.
test-install: $(READY)
	$(BIN)/python $(PYTEST) tests/package/test_installing.py $(ARGS)

# These have environments of their own, without CuPy or a browser. With CI set, that would be a failure.
test-colab: .venv-colab/.installed
	$(ON_COLAB) -m "not slow" tests/colab/on_the_pins.py tests/notebook tests/backends/numba/test_lowering.py $(ARGS)

test-colab-all: .venv-colab/.installed
	$(ON_COLAB) tests/colab/on_the_pins.py $(ARGS)
	$(ON_COLAB) -m "not slow" $(ARGS)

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

# stencil_nb is left out: a test installs it, as a user would.
.venv-colab/.installed: .ci/colab.txt
	$(COLAB_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --disable-pip-version-check --quiet --no-compile --no-deps -r $<
	$(@D)/bin/python -m pip install --disable-pip-version-check --quiet --no-warn-conflicts -c $< $(TESTING)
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
