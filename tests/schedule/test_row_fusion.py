"""Neighbouring statements that go in step share one row loop."""

import re

import numpy as np
import pytest

FIELDS = dict(zip("uvw", map(np.copy, np.random.default_rng(0).random((3, 29, 139))), strict=True))
SCHEDULES = ["", "spare=off,depth=3,tile=24,chunk=2", "pair=on,depth=4,tile=40,split=1x2", "simd=off"]


@pytest.fixture
def target():
    return "numba"


def row_loops(report):
    """The lines of the cell that each function quotes."""
    stages = report.source().split("def drive")[0].split("def ")[1:]
    return [sorted(set(map(int, re.findall(r"# line (\d+):", stage)))) for stage in stages]


def loop_of(step):
    return "\n    ".join(["for n in range(7):", *step.split("; ")])


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(
    "step",
    [
        pytest.param("u += 0.1 * w; v -= 0.1 * w", id="a shared load"),
        pytest.param("u += 0.1 * v; v -= 0.1 * u; w *= u", id="each reads the last one's store"),
        pytest.param("v += u; u *= 0.5", id="a load ahead of a store"),
        pytest.param("u[1:] += w[:-1] - w[1:]; v[1:] -= w[:-1] * u[1:]", id="neighbours in another array"),
        pytest.param("u += np.roll(w, 1, 1); v -= np.roll(w, -2, 1) * u", id="wraps"),
        pytest.param("u -= 0.1 * v; top = abs(u).max()", id="a maximum"),
        pytest.param("u -= 0.1 * v; some = (u < -0.6).any()", id="any"),
    ],
)
def test_they_share_a_loop(step, schedule, matches_numpy, eager_threads):
    report = matches_numpy(loop_of(step), threads=2, schedule=schedule, **FIELDS)
    assert list(range(2, 3 + step.count(";"))) in row_loops(report)


@pytest.mark.parametrize(
    "step",
    [
        pytest.param("u[:, 1:] += v[:, 1:]; w[:, 1:] += u[:, :-1] * v[:, 1:]", id="a neighbour of a store"),
        pytest.param("w[:, 1:] += u[:, :-1] * v[:, 1:]; u[:, 1:] += v[:, 1:]", id="a store to a neighbour"),
        pytest.param("u += v; w += v * u[:, -1:]", id="a column of a store"),
        pytest.param("u[:] = v * 2; u[:] = v", id="a store that is overwritten"),
        pytest.param("u += 0.5; v += 0.5", id="nothing is shared"),
        pytest.param("u += v; total = u.sum()", id="a sum"),
    ],
)
def test_they_stay_apart(step, matches_numpy):
    report = matches_numpy(loop_of(step), rtol=1e-15 * ("sum" in step), **FIELDS)
    assert [2, 3] not in row_loops(report)


@pytest.mark.parametrize("length", [3, 8, 9, 17, 131])
@pytest.mark.parametrize("reduction", ["max", "min"])
def test_a_shared_extremum_sees_each_end_of_a_row(reduction, length, matches_numpy):
    for place, value in [(0, 9.0), (-1, -9.0), (-1, np.nan)]:
        u = np.ones((5, length))
        u[2, place] = value
        report = matches_numpy(loop_of(f"u *= 1.5; top = u.{reduction}()"), u=u)
        assert [2, 3] in row_loops(report)


@pytest.mark.parametrize("schedule", ["", "depth=3,chunk=3,tile=9,split=2x1", "chunk=1"])
@pytest.mark.parametrize("shape", [(12, 5), (13, 21), (31, 64), (13, 70)])
def test_short_rows_go_two_at_a_time(shape, schedule, matches_numpy, eager_threads):
    u, v = map(np.copy, np.random.default_rng(0).random((2, *shape)))
    cell = loop_of("v[1:-1, 1:] -= 0.2 * (u[2:, 1:] - u[:-2, :-1]) + u[1:-1, 1:]; u, v = v, u")
    assert "i += 2" in matches_numpy(cell, u=u, v=v, threads=2, schedule=schedule).source()


@pytest.mark.parametrize("use", ["v = u[k] + k", "top = (u[k] + k[:, :1]).max()", "top = u[k].max()"])
def test_indices_are_stored_before_they_are_used(use, matches_numpy):
    k = np.arange(60).reshape(3, 20)
    matches_numpy(loop_of(f"k += 2; {use}"), k=k, u=np.arange(99.0) ** 2)


def test_receivers_whose_indices_are_worked_out_together(matches_numpy):
    i, j = np.random.default_rng(0).integers(0, 25, (2, 20))
    cell = loop_of("heard[n] = u[i, j] + 3 * u[i + 2, j + 1]; u += 0.1 * np.roll(u, -1, 1)")
    matches_numpy(cell, u=FIELDS["u"], i=i.copy(), j=j.copy(), heard=np.zeros((7, 20)))


def test_an_index_reads_what_the_statement_before_has_stored(matches_numpy):
    cell = """
    for n in range(5):
        heard[n] = 2 * u[rows, columns] + u[rows + 2, columns + 1]
        u += np.roll(u, -1, 1)
    """
    rng = np.random.default_rng(0)
    rows, columns = rng.integers(0, 50, (2, 20))
    matches_numpy(cell, u=rng.random((60, 59)), rows=rows, columns=columns, heard=np.zeros((5, 20)))
