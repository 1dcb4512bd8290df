"""Which loops become array statements, and which must keep their order."""

import numpy as np
import pytest

rng = np.random.default_rng(0)
FIELDS = {"u": rng.random((20, 23)), "v": rng.random((20, 23)), "x": rng.random(20)}


def loops_left(report):
    return report.source("ir").count("loop ") - 1


def nest(body, inner="for j in range(1, 22):"):
    lines = "\n            ".join(body.split("\n"))
    return f"for _ in range(2):\n    for i in range(1, 19):\n        {inner}\n            {lines}"


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("v[i, j] = u[i - 1, j] + u[i + 1, j] + u[i, j - 2] + u[i, (j + 3) % 23]", 0),
        ("u[i, j] += u[i + 1, j] + u[i, j + 1]", 0),
        ("a = u[i, j]\nu[i, j] = v[i, j] * i\nv[i, j] = a + j", 0),
        ("if u[i, j] > 0.5: f = u[i, j]\nelse: f = 0\nv[i, j] = f * 0.5 + min(f, 0.7)", 0),
        ("if u[i, j] < 0.3: continue\nv[i, j] = math.sqrt(u[i, j] - 0.3)", 0),
        ("if j < 20: v[i, j] = u[i, j + 3]", 0),
        ("v[i, j] = x[int(u[i, j] * 19)]", 0),
        ("u[i, j] += 0.5 * u[i - 1, j]", 1),
        ("u[i, j] += 0.5 * u[i, j - 1]", 1),
        ("x[i] += u[i, j]", 1),
        ("u[i, j] = 0.5 * (u[i - 1, j] + u[i, j - 1])", 2),
        ("x[int(u[i, j] * 19)] += v[i, j]", 2),
        ("if u[i, j] > 0.9: seen = u[i, j] + i\nv[i, j] += 1", 2),
    ],
)
def test_loops_left_in_order(matches_numpy, eager_threads, body, left):
    assert loops_left(matches_numpy(nest(body), "import math", threads=3, **FIELDS)) == left


def test_a_solve_for_each_column_runs_across_the_columns(matches_numpy):
    setup = """
        def thomas(d):
            c, pivot = np.zeros(len(d)), 4.0
            d[0] /= pivot
            for i in range(1, len(d)):
                c[i] = 1 / pivot
                pivot = 4 - c[i] + d[i - 1] * 0.01
                d[i] = (d[i] - d[i - 1]) / pivot
            for i in range(len(d) - 2, -1, -1):
                d[i] -= c[i + 1] * d[i + 1]
        """
    assert (
        loops_left(
            matches_numpy("for _ in range(2):\n    for j in range(23): thomas(u[:, j])", setup, **FIELDS)
        )
        == 2
    )


def test_index_loops_fuse_with_slices_also_between_python_statements(matches_numpy):
    report = matches_numpy(nest("v[i, j] = u[i, j - 1]") + "\n    v *= 2\n    id(0)", **FIELDS)
    assert [kernel.lines for kernel in report.kernels] == [(4, 5)]


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("v[i, j] = math.sqrt(u[i, j])", "ValueError"),
        ("v[i, j] = x[int(-30 * u[i, j]) if u[i, j] < 0 else 0]", "IndexError"),
        ("v[i, j] += 1 / max(0, u[i, j])", "ZeroDivisionError"),
    ],
)
def test_an_error_that_depends_on_data_keeps_the_elements_before_it(
    matches_numpy, eager_threads, body, error
):
    cell = nest(body).replace("range(2):", "range(40):\n    u[7, 9] -= 1\n    w = v * 2")
    matches_numpy(cell, "import math\nu[7, 9] = 26.2", raises=error, threads=2, **FIELDS)


def test_a_print_that_depends_on_data(matches_numpy):
    cell = """
        for n in range(500):
            old = u.copy()
            u[1:] = 0.5 * (old[1:] + old[:-1])
            if np.abs(u - old).max() < 1e-3:
                print("converged after", n)
                break
        """
    assert matches_numpy(cell, **FIELDS).steps > 30
