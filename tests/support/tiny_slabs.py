"""A pytest plugin that cuts even tiny arrays across JAX's devices, so that any test exercises slabs."""

import pytest

from stencil_nb.compile.backends.xla.sharding import plan


@pytest.fixture(autouse=True)
def tiny_slabs(monkeypatch):
    monkeypatch.setattr(plan, "_FEWEST_ELEMENTS", 5)
    monkeypatch.setattr(plan, "_FEWEST_PLANES", 4)
