"""A pytest plugin that cuts even tiny arrays across JAX's devices, so that any test exercises slabs."""

import pytest

from stencil_nb.compile.backends.xla import slabs


@pytest.fixture(autouse=True)
def tiny_slabs(monkeypatch):
    monkeypatch.setattr(slabs, "_FEWEST_ELEMENTS", 5)
    monkeypatch.setattr(slabs, "_FEWEST_PLANES", 4)
