"""SciPy's matrices on three real ranks, and matrices that a script builds in parts."""

import gc
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support import rank_functions
from support.generators.sparse_products import SparseProduct
from support.oracle import ROOT, assert_matches, prepare, read_case, run
from support.processes import under_mpiexec
from support.random_programs import seeds

from stencil_nb.compile.backends.mpi.notebook import cluster, matrices

pytest.importorskip("scipy")
pytestmark = [pytest.mark.xdist_group("mpi"), pytest.mark.usefixtures("ranks_end_with_the_module")]

GRAPH = """
import scipy.sparse as sp
rng = np.random.default_rng(0)
n = 3000
lengths = np.where(np.arange(n) < n // 10, 60, 2)
rows = np.arange(n).repeat(lengths)
links = sp.csr_array((rng.random(len(rows)), (rows, (rows + rng.integers(-40, 40, len(rows))) % n)))
A = (sp.diags_array(abs(links + links.T).sum(axis=1) + 1) - links - links.T).tocsr()
x, r = np.zeros(n), rng.random(n)
p, size, history = r.copy(), r @ r, []
"""
CELL = ROOT / "benchmarks/cells/everyday/sparse_conjugate_gradients.py"


def on_each(function):
    return cluster.ranks_for(3).call(function, [()] * 3)


def distributed(cell, setup, **options):
    report = assert_matches(cell, partial(prepare, setup), target="mpi:3", **options)
    assert not report.fallbacks and not any(kernel.undistributed for kernel in report.kernels)
    return report


def test_conjugate_gradients_on_a_banded_matrix():
    setup, cell, options = read_case(CELL)
    distributed(cell.replace("600", "30"), setup, rtol=float(options["rtol"]))
    assert max(on_each(rank_functions.largest_buffer)) <= 500 * 500 // 3 + 2 * 500 + 1


def test_conjugate_gradients_on_rows_that_are_balanced_by_their_entries():
    report = distributed(read_case(CELL)[1].replace("600", "12"), GRAPH, rtol=1e-9)
    assert "a sparse product" in report.kernels[0].distribution
    namespace = prepare(GRAPH)
    run("for k in range(2):\n    r = A @ r", namespace, target="mpi:3")
    entries = [count for count, *_ in on_each(rank_functions.entries_held)]
    assert sum(entries) == namespace["A"].nnz
    assert max(entries) < 1.02 * namespace["A"].nnz / 3
    assert sum(on_each(rank_functions.largest_buffer)) == 3000


def test_a_matrix_is_sent_once_and_again_when_it_has_changed():
    namespace, cell = prepare(GRAPH), "for k in range(2):\n    x += A @ r"
    matrix, r = namespace["A"], namespace["r"]
    run(cell, namespace, target="mpi:3")
    held = on_each(rank_functions.entries_held)
    run(cell, namespace, target="mpi:3")
    assert on_each(rank_functions.entries_held) == held
    assert [products for _, products, _ in held] == [1, 1, 1]
    matrix.data[5:] *= 3
    matrix.indices[0] = 2999
    namespace["x"][:] = 0
    run(cell, namespace, target="mpi:3")
    np.testing.assert_array_equal(namespace["x"], 2 * (matrix @ r))
    del matrix, namespace
    gc.collect()
    run("u += 1", {"u": np.zeros(9)}, target="mpi:3")
    assert on_each(rank_functions.matrices_held) == [0, 0, 0]


def test_transposes_and_multiples_are_sent_once_too(monkeypatch):
    sent, send = [], matrices._send
    monkeypatch.setattr(matrices, "_send", lambda *arguments: sent.append(send(*arguments)))
    namespace = prepare(GRAPH)
    cell = "for k in range(2):\n    x = A.T @ r + dt * A @ r + 2 * dt * A @ r"
    A, r, held = namespace["A"], namespace["r"], []
    for dt in (0.5, 0.5, 0.25):
        namespace["dt"] = dt
        run(cell, namespace, target="mpi:3")
        np.testing.assert_array_equal(namespace["x"], A.T @ r + dt * A @ r + 2 * dt * A @ r)
        held.append(len(sent))
    assert held == [3, 3, 5]


@pytest.mark.parametrize("matrix", ["sp.diags([1.0, -2, 1], [-50, 0, 1], shape=(n, n))", "A"])
@pytest.mark.parametrize("halo", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_a_product_between_stencils(matrix, halo):
    cell = """for k in range(4):
    u[1:-1] = 0.5 * (u[2:] + u[:-2])
    flux = (M @ u.ravel()).reshape(u.shape)
    u[1:] += 0.001 * flux[:-1]
    x = M.T @ x + np.roll(r, 1)
    r[1:-1] = (M @ x)[2:]"""
    distributed(cell, f"{GRAPH}M = {matrix}\nu = rng.random((60, 50))", schedule=f"halo={halo}")


def test_a_matrix_that_the_loop_changes_stays_on_threads():
    cell = "for k in range(3):\n    A.data *= 0.5\n    x += A @ r"
    report = assert_matches(cell, partial(prepare, GRAPH), target="mpi:3")
    assert report.kernels[0].undistributed == "a sparse product on line 3 needs whole arrays"


@pytest.mark.parametrize("seed", seeds(range(3), range(3, 150)))
def test_random_sparse_products_on_ranks(seed):
    product = SparseProduct(seed)
    setup, rtol = partial(prepare, product.setup), 0 if product.is_exact else 1e-14
    report = assert_matches(product.cell, setup, target="mpi:3", rtol=rtol)
    assert "A.data" in product.cell or not any(kernel.undistributed for kernel in report.kernels)


@pytest.mark.parametrize("ranks", [3, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 4))])
def test_a_script_builds_a_matrix_in_parts(ranks):
    done = under_mpiexec(ranks, Path(__file__).with_name("scripts") / "sparse_matrices.py")
    parts = ["building", "solving", "arithmetic", "scipys_own", "numpy_arrays", "refusals"]
    assert done.stdout.split() == parts, done.stderr
