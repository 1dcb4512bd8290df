"""Triangles, diagonals, repeats and outer ufuncs have NumPy's values, types and layouts."""

import pytest

SETUP = """
x, k = np.arange(1.0, 6.0), np.arange(4, dtype=np.int8)
A, cube = np.arange(20.0).reshape(4, 5) - 3, np.arange(24).reshape(2, 3, 4)
"""
FORMS = [
    *("np.triu(A)", "np.tril(A, -1)", "np.triu(A.T, 2)", "np.tril(cube, 9)", "np.triu(k)", "np.tril(A > 0)"),
    *("np.eye(3)", "np.eye(3, 5, 1)", "np.eye(4, k=-2, dtype=bool)", "np.eye(2, k=7)", "np.identity(3, int)"),
    *(
        "x.repeat(3)",
        "np.repeat(A, 2)",
        "np.repeat(A.T, 2, axis=0)",
        "cube.repeat(5, -2)",
        "np.repeat(2.5, 3)",
    ),
    *("np.add.outer(x, k)", "np.less.outer(A.T, x)", "np.subtract.outer(k, cube)", "np.add.outer(k, 1)"),
    "np.maximum.outer(x[:n], x[n:]).sum()",
]


@pytest.mark.parametrize("form", FORMS)
def test_a_form(matches_numpy, form):
    matches_numpy(f"for n in range(3):\n    A += 1\n    made = {form}", SETUP)


def test_the_constructor_is_empty(matches_numpy):
    matches_numpy(
        "for n in range(3):\n    made = np.ndarray((4, 5), dtype=np.float32)\n    made[:] = A", SETUP
    )


@pytest.mark.parametrize(
    ("form", "error"),
    [("x.repeat(-1)", "ValueError"), ("A.repeat(2, 2)", "AxisError"), ("np.sin.outer(x, x)", "ValueError")],
)
def test_an_error_is_numpys(matches_numpy, form, error):
    matches_numpy(f"A += 1\nmade = {form}", SETUP, raises=error, strict=False)
