"""Dense contractions on ranks that are threads, with every message counted."""

import concurrent.futures
import itertools
import math
import random
from functools import partial

import numpy as np
import pytest
from support import reference_ranks
from support.oracle import assert_matches, prepare
from support.thread_communicator import Communicator

from stencil_nb.compile import boxes
from stencil_nb.compile.backends.mpi.algebra import summa
from stencil_nb.compile.distribute.distribution import REPLICATED, Distribution
from stencil_nb.compile.distribute.exchange_plan import Operand
from stencil_nb.compile.ir.contraction import Contraction, Window
from stencil_nb.runtime.dispatch import builds


def window(array, labels, key=()):
    planes = [
        range(n)[part] for n, part in itertools.zip_longest(array.shape, key or [np.s_[:]] * array.ndim)
    ]
    axes = tuple(axis for axis, side in enumerate(planes) if len(side) > 1)
    return Window(tuple(planes), axes, tuple(map(ord, labels)))


def multiply(meaning, result, left, right, distributions, ranks):
    """Fill `result`, whose owners must agree to the bit. Return the communicators."""
    post = {}
    arrays = list(zip((result, left, right), distributions, strict=True))
    operands = [Operand(array.shape, array.dtype, each, ()) for array, each in arrays]
    communicators = [Communicator(rank, ranks, post) for rank in range(ranks)]

    def on_rank(rank):
        blocks = [array[boxes.key(each.box(array.shape, rank))].copy() for array, each in arrays]
        summa.Summa(meaning, operands, communicators[rank], 64)(*blocks)
        return boxes.key(distributions[0].box(result.shape, rank)), blocks[0]

    with concurrent.futures.ThreadPoolExecutor(ranks) as pool:
        blocks = list(pool.map(on_rank, range(ranks)))
    for key, block in blocks:
        result[key] = block
    assert all(result[key].tobytes() == block.tobytes() for key, block in blocks)
    return communicators


def counted(subscripts, shapes, grids):
    """The communicators, after a product of whole arrays. A grid of None stands for a replicated array."""
    rng, (*terms, output) = np.random.default_rng(0), subscripts.replace("->", ",").split(",")
    left, right = map(rng.random, shapes)
    want = np.einsum(subscripts, left, right, optimize=True)
    arrays = np.full(want.shape, np.nan), left, right
    distributions = [
        Distribution.in_blocks(array.shape, range(array.ndim), grid) if grid else REPLICATED
        for array, grid in zip(arrays, grids, strict=True)
    ]
    meaning = Contraction(*map(window, arrays, (output, *terms)))
    communicators = multiply(meaning, *arrays, distributions, math.prod(grids[1] or grids[2]))
    np.testing.assert_allclose(arrays[0], want, rtol=1e-13)
    return communicators


@pytest.fixture
def small_panels(monkeypatch):
    monkeypatch.setattr(summa, "_FEWEST_PANEL_BYTES", 64)


@pytest.mark.parametrize(("rows", "columns"), [(2, 2), (2, 3), (3, 3)])
def test_a_rank_receives_what_summa_says_in_panels_from_its_row_and_column(rows, columns, small_panels):
    m, k, n = 120, 108, 132
    for rank in counted("ik,kj->ij", [(m, k), (k, n)], [(rows, columns)] * 3):
        row, column = divmod(rank.rank, columns)
        of_left, of_right = m // rows * (k // columns), k // rows * (n // columns)
        assert rank.received == {
            peer: 8 * (of_left * (peer // columns == row) + of_right * (peer % columns == column))
            if peer != rank.rank
            else 0
            for peer in range(rows * columns)
        }
        assert rank.largest <= 8 * of_left // 4


def test_many_slabs_multiply_as_square_blocks_would(small_panels):
    n = 128
    for rank in counted("ik,kj->ij", [(n, n)] * 2, [(16, 1)] * 3):
        assert sum(rank.received.values()) <= 8 * (2 * n * n // 4 + n * n // 16)


@pytest.mark.parametrize(
    ("subscripts", "shapes", "grids", "most"),
    [
        ("ij,j->i", [(200, 200), (200,)], [(4,), (2, 2), (4,)], 200),
        ("ij,j->i", [(200, 200), (200,)], [None, (4, 1), None], 150),
        ("i,ij->j", [(200,), (200, 200)], [None, None, (2, 2)], 200),
        ("ki,kj->ij", [(4000, 8), (4000, 8)], [None, (4, 1), (4, 1)], 2 * 64),
    ],
)
def test_a_large_factor_stays_where_it_is(subscripts, shapes, grids, most):
    assert max(sum(rank.received.values()) for rank in counted(subscripts, shapes, grids)) <= 8 * most


def random_distribution(rng, shape, grid):
    if rng.random() < 0.2:
        return REPLICATED
    if rng.random() < 0.1:
        return Distribution.balanced((0, 0, 1, shape[0]), math.prod(grid))
    axes = rng.sample(range(len(shape)), rng.randint(1, min(len(shape), 3)))
    cuts = Distribution.in_blocks(shape, axes, rng.choice([grid, (math.prod(grid),)])).cuts
    return Distribution(cuts[len(cuts) > 1 and rng.random() < 0.3 :])


def random_factor(rng, labels, lengths, dtype):
    """An array, and a key that gives the lengths with steps, offsets and perhaps a constant index."""
    key = []
    for label in labels:
        step, start = rng.choice([1, 1, 1, 2, -1, -3]), rng.randrange(3)
        planes = range(start, start + lengths[label] * abs(step), abs(step))[:: 1 if step > 0 else -1]
        key.append(slice(planes.start, planes.stop if planes.stop >= 0 else None, step))
    shape = [
        3 * lengths[label] + 2 if part != slice(0, lengths[label], 1) else lengths[label]
        for label, part in zip(labels, key, strict=True)
    ]
    if rng.random() < 0.2:
        axis = rng.randint(0, len(key))
        key.insert(axis, slice(2, 3))
        shape.insert(axis, 4)
    return np.random.default_rng(rng.randrange(99)).integers(0, 9, shape).astype(dtype), tuple(key)


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(k, marks=pytest.mark.slow) for k in range(40, 1000, 40))]
)
def test_any_labels_windows_and_distributions(first, small_panels):
    for seed in range(first, first + 40):
        rng = random.Random(seed)
        stack, rows, columns = (letters[: rng.randint(0, 2)] for letters in ("b", "ij", "mn"))
        rows, terms = rows or "i" * (not stack + columns), "kl"[: rng.randint(1, 2)]
        lengths = {label: rng.choice([2, 3, 5, 11]) for label in "bijmnkl"}
        output, *labels = (
            "".join(rng.sample(each, len(each)))
            for each in (stack + rows + columns, stack + rows + terms, stack + terms + columns)
        )
        dtypes = rng.choice(["dd", "df", "Df", "bb", "??", "lB"])
        (left, of_left), (right, of_right) = map(random_factor, [rng] * 2, labels, [lengths] * 2, dtypes)
        want = np.einsum(f"{','.join(labels)}->{output}", left[of_left].squeeze(), right[of_right].squeeze())
        got, grid = np.ones(want.shape, want.dtype), rng.choice([(1,), (2,), (5,), (2, 2), (3, 2), (2, 2, 2)])
        windows = window(got, output), window(left, labels[0], of_left), window(right, labels[1], of_right)
        distributions = [random_distribution(rng, array.shape, grid) for array in (got, left, right)]
        multiply(Contraction(*windows), got, left, right, distributions, math.prod(grid))
        np.testing.assert_array_equal(got, want, f"seed {seed}")
        got[...] = 1
        Contraction(*windows).bound(np, left, right, got)()
        np.testing.assert_array_equal(got, want, f"seed {seed}")


ARRAYS = """
rng = np.random.default_rng(0)
A, B, u = (rng.integers(-2, 3, (72, 72)) / 8 for _ in range(3))
X, T = rng.integers(-2, 3, (900, 40)) / 8, rng.integers(-2, 3, (12, 40, 40)) / 8
x, M, log = np.ones(72), np.eye(40)[::-1].copy(), []
view = np.arange(80.0 * 75).reshape(80, 75)[:7:-1, 3:]
"""


def partitions(cell, grid, monkeypatch):
    """Of the cell's programs, once it has been seen to give NumPy's result."""
    backend = reference_ranks.Backend(*grid)
    monkeypatch.setattr(builds, "load_backend", lambda target: backend)
    assert_matches(cell, partial(prepare, ARRAYS), target="mpi:4")
    assert not backend.refusals
    return [machine.decomposition.partition for machine in backend.machines]


@pytest.mark.parametrize("grid", [(3,), (2, 2)])
@pytest.mark.parametrize(
    "body",
    [
        "A += A[::-1] @ B.T",
        "A, B = B @ A, A",
        "C = A @ B; A[0, 0] += 1",
        "B[n] = A[n + 1] @ B + A[:, n]",
        "C = np.roll(A, 1, 0) @ (B + 1j)",
        "v = A @ u; u[1:-1, 1:] += v[2:, :-1] - v[:-2, 1:]",
        "x = x @ A + B @ x; log.append(x @ x)",
        "u += (2 * u[:, 3]) @ B + np.roll(u[n], 1) @ B",
        "M -= X.T @ (X @ M)",
        "A += A.T",
        "view += view.T",
        "A[1:-1] = A.T[2:] + np.roll(A, 1, 0).T[1:-1] * A[:-2]",
        "log.append(abs(A - A.T).max()); A = A @ A",
        "T = T + T.transpose(0, 2, 1) + np.einsum('ij,ajk->aik', M, T)",
    ],
)
def test_products_and_transposes_in_loops(body, grid, monkeypatch, fresh_sites):
    (partition,) = partitions(f"for n in range(3): {body}", grid, monkeypatch)
    assert partition.in_calls


@pytest.mark.parametrize(
    ("cell", "cuts"),
    [
        ("C = A @ B", {"A": [0, 1], "B": [0, 1], "C": [0, 1]}),
        ("C = T @ T", {"T": [0], "C": [0]}),
        ("C = np.einsum('ij,ajk->aik', M, T)", {"T": [2], "C": [2]}),
        ("C = X.T @ X", {"X": [0]}),
    ],
)
def test_factors_are_cut_where_least_has_to_travel(cell, cuts, monkeypatch, fresh_sites):
    (partition,) = partitions(cell, (4,), monkeypatch)
    assert (
        cuts.items() <= {buffer.name: each.axes for buffer, each in partition.distributions.items()}.items()
    )
