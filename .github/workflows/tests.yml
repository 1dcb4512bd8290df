name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  systems:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.11", "3.13"]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 90
    env:
      # With it set, a test that lacks CuPy, a browser or a C++ compiler fails instead of skipping.
      CI: ""
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Install the base alone
        run: python -m pip install -c constraints.txt .
      - name: Check it
        run: stencil-nb doctor
      - name: Add the extras
        run: python -m pip install -c constraints.txt -e ".[lab,jax,mpi]" hatchling pytest pytest-timeout pytest-xdist
      - run: python -m pytest -n auto --dist loadgroup -m "not slow"
      - name: Install from a git URL, and editable
        run: python -m pytest -m slow tests/package/test_installing.py

  make:
    strategy:
      fail-fast: false
      matrix:
        goal: [lint, test, test-colab, test-lowest]
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: make ${{ matrix.goal }}
