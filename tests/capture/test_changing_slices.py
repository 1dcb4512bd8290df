"""Slices whose lengths change compile as one loop, with their views, products and reductions."""

import pytest
from support.generators.changing_slices import SETUP, slicing_cell
from support.oracle import assert_matches, prepare
from support.passes import captured
from support.random_programs import seeds

from stencil_nb.compile.errors import Decline, LeftToBlas

IDIOMS = {
    "a reversed history": "for n in range(1, N): x[n] = np.dot(np.flip(y[:n]), x[:n]) % 5",
    "sparse rows": "for i in range(N): out[i] = x[ptr[i] : ptr[i + 1]] @ y[at[ptr[i] : ptr[i + 1]]]",
    "sparse columns": "for i in range(N): np.add.at(out, at[ptr[i] : ptr[i + 1]], x[i])",
    "substitution": "for i in range(N): x[i] = (y[i] - A[i, :i] @ x[:i]) % 7",
    "elimination": "for k in range(N): A[k + 1 :, k:] -= np.outer(x[k + 1 :], A[k, k:]) % 5",
    "a trailing block": "for k in range(N): B[k, k:] = x[k:] @ A[k:, k:]",
    "a row of products": "for k in range(N): B[k, k:] = A[:, k] @ A[:, k:] + A[:, k:].max(axis=0)",
    "a slice of a slice": "for i in range(1, N): row = A[i, :i]; out[i] = row[-1] + row[1:].sum()",
    "a loop over a slice": "for i in range(N):\n    for k in at[:i]: out[k] += i",
    "means along rows": "for i in range(1, N): P[i] = P[:i].mean(axis=0).max()",
}


def namespace(size):
    return prepare(SETUP, N=size)


@pytest.mark.parametrize("cell", IDIOMS.values(), ids=IDIOMS)
def test_an_idiom_is_one_loop(matches_numpy, cell):
    assert captured(cell, **namespace(23)).program.loop
    matches_numpy(cell, SETUP, rtol=1e-13, N=23)


@pytest.mark.parametrize("seed", seeds(range(40), range(40, 1000)))
def test_random_cells(on_reference, seed):
    cell = slicing_cell(seed)
    print(cell)
    assert captured(cell, **namespace(7)).program.loop
    assert_matches(cell, lambda: namespace(5 + seed % 7), raises=...)


@pytest.mark.parametrize("seed", seeds(range(1000, 1004), range(1004, 1100)))
def test_random_cells_compiled(target, seed):
    cell = slicing_cell(seed)
    print(cell)
    assert_matches(cell, lambda: namespace(5 + seed % 40), raises=..., target=target)


@pytest.mark.parametrize(
    ("value", "error"),
    [("x[:i][3]", "IndexError"), ("x[i:] @ y[1:]", "ValueError"), ("x[: 5 - i].max()", "ValueError")],
)
def test_an_error_is_numpys(matches_numpy, value, error):
    matches_numpy(f"for i in range(1, N): z += 1; out[i] = {value}", SETUP, raises=error, N=9)


def test_a_large_product_of_slices_is_left_to_blas():
    with pytest.raises(LeftToBlas):
        captured("for k in range(N): B[:k, :k] = A[:k, :k] @ A[:k, :k]", **namespace(200))


def test_a_product_does_not_broadcast():
    with pytest.raises(Decline, match="does not broadcast"):
        captured("for k in range(N): out[k] = x[:k] @ y[:1]", **namespace(9))
