"""`ir:PASS` prints the program after any pass of any target."""

import numpy as np
import pytest

import stencil_nb
from stencil_nb.compile.backends import cuda, mpi, numba, xla
from stencil_nb.compile.passes import common_passes
from stencil_nb.compile.passes.pipeline import names_of
from stencil_nb.compile.schedule_settings import ScheduleSettings

CELL = "for n in range(3):\n    u[1:-1] = 0.5 * (u[2:] + u[:-2])"
NAMES = ["capture", *names_of(common_passes(()))]
for family, backend in {"numba": numba, "cupy": cuda, "jax": xla, "mpi": mpi}.items():
    NAMES += [f"{family}.{name}" for name in names_of(backend.pipeline(ScheduleSettings()))]


@pytest.fixture(scope="module")
def report():
    return stencil_nb.run(CELL, {"u": np.arange(40.0)}, "numpy")


@pytest.mark.parametrize("name", NAMES)
def test_each_pass_has_a_listing(report, name):
    assert "loop n from" in report.source(f"ir:{name}")


@pytest.mark.parametrize(
    ("before", "after", "text"),
    [
        ("eliminate_dead_code3", "inline_temporaries", " * (u[i0 + 2] + u[i0]))"),
        ("tally_integer_errors", "numba.double_buffer_small_arrays", "swap u, "),
        ("cupy.rejoin_updates", "cupy.double_buffer", "swap u, "),
    ],
)
def test_a_listing_stops_at_its_pass(report, before, after, text):
    assert text not in report.source(f"ir:{before}")
    assert text in report.source(f"ir:{after}")


@pytest.mark.parametrize(
    ("name", "listed"), [("fuse", "inline_temporaries"), ("jax.fuse", "jax.rejoin_updates")]
)
def test_an_unknown_pass_is_refused_with_the_names(report, name, listed):
    with pytest.raises(ValueError, match=f"unknown pass '{name}'.* {listed}"):
        report.source(f"ir:{name}")
