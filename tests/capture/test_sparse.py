"""Products with SciPy's sparse matrices."""

import gc

import pytest
from support.generators.sparse_products import SparseProduct
from support.oracle import prepare, run
from support.random_programs import seeds

from stencil_nb.compile.capture.library.sparse import multiplying

pytest.importorskip("scipy")

SETUP = """
import scipy.sparse as sp
rng = np.random.default_rng(0)
line = sp.diags([-1.0, 2.0, -1.0], [-1, 0, 1], shape=(9, 9))
A = sp.kronsum(line, line).tocsr()
order = rng.permutation(81)
shuffled = A[order][:, order]
hub = sp.vstack([np.ones((1, 81)), A[1:]]).tocsr()
x, y, dt = rng.random(81), rng.random(81), 0.1
def smooth(M, v):
    for k in range(40):
        v -= 0.1 * (M @ v)
"""
ONE_TARGET = pytest.mark.parametrize("target", ["numba"])


def repeated(line):
    return f"for n in range(3):\n    {line}\n"


@ONE_TARGET
@pytest.mark.parametrize("seed", range(60))
def test_random_products_on_the_reference(on_reference, matches_numpy, seed):
    product = SparseProduct(seed)
    matches_numpy(product.cell, product.setup, rtol=0 if product.is_exact else 1e-14)


@pytest.mark.parametrize("seed", seeds(range(1000, 1010), range(1010, 1080)))
def test_random_products(matches_numpy, seed):
    product = SparseProduct(seed)
    matches_numpy(product.cell, product.setup, rtol=0 if product.is_exact else 1e-14)


def test_conjugate_gradients(matches_numpy, eager_threads):
    cell = """
        u, r = np.zeros(A.shape[0], A.dtype), x.copy()
        p, size = r.copy(), r @ r
        for _ in range(6):
            pushed = A.dot(p)
            length = size / (p @ pushed)
            u += length * p
            r -= length * pushed
            size, former = r @ r, size
            p = r + size / former * p
    """
    matches_numpy(cell, SETUP, rtol=1e-12, threads=2)


@ONE_TARGET
@pytest.mark.parametrize(
    ("name", "reads"),
    [("A", {"present"}), ("shuffled", {"present", "values", "columns"}), ("hub", set())],
)
def test_what_a_product_reads_of_the_matrix(matches_numpy, name, reads):
    listing = matches_numpy(repeated(f"x -= 0.1 * ({name} @ x)"), SETUP).source("ir")
    assert {part for part in ("present", "values", "columns") if f"{name}_{part}[" in listing} == reads


@pytest.mark.parametrize("name", ["A", "shuffled"])
def test_an_absent_entry_is_not_a_zero_and_a_stored_zero_is(matches_numpy, name):
    spoil = f"{name}.data[{name}.indices == 30] = 0; x[[0, 8, 30]] = np.inf"
    matches_numpy(repeated(f"y = {name} @ x"), SETUP + spoil)


@pytest.mark.parametrize(
    "change", ["A.data *= -1", "A.data[7] = 3", "A.indices[1] = 5", "A.data = A.data / 2", "A = A + hub"]
)
def test_a_matrix_that_changes_between_launches(matches_numpy, change):
    loop = repeated("x -= 0.1 * (A @ x)")
    report = matches_numpy(
        f"def relax():\n  global x\n  {loop}relax()\n{change}\nrelax()", SETUP, strict=False
    )
    assert report.kernels


@ONE_TARGET
def test_the_host_sees_what_a_device_has_written_to_a_matrix(matches_numpy, device_target):
    cell = repeated("A.data *= 2; hub.data *= 2") + repeated(
        "y = A @ x + hub @ x + shuffled.T @ x - 2 * A @ x"
    )
    matches_numpy(cell, SETUP, target=device_target)


@ONE_TARGET
@pytest.mark.parametrize(
    "cell",
    [
        "y = x - A @ x",
        repeated("x += (y - A @ x) / A.diagonal()"),
        repeated("M = A - dt * shuffled; x = M @ x"),
        repeated("x = (A / 8).transpose().dot(x)"),
        repeated("y = A @ x; A.data[n] = 0"),
        repeated("u = x.reshape(9, 9); w = u @ line; z = line @ u + w; x = z.flatten()"),
        repeated("for M in (A, shuffled): x = M * x"),
        repeated("smooth(A, x); smooth(shuffled, y)"),
        repeated("u = (A @ u.ravel()).reshape(9, 9)").replace("for", "u = x.reshape(9, 9).copy()\nfor"),
    ],
)
def test_ways_of_writing(on_reference, matches_numpy, cell):
    matches_numpy(cell, SETUP)


@ONE_TARGET
@pytest.mark.parametrize(
    ("line", "raises"),
    [
        ("B = A; A *= 2; y = B @ x", None),
        ("A = A * 2; y = A @ x", None),
        ("M = 2 * A; M.data += 1; y = M @ x", None),
        ("M = 2 * A; y = M @ x; M.data = A.data", None),
        ("y = 2 * A @ x; A.data += 1", None),
        ("y = n * A @ x", None),
        ("y = (sp.csr_array(A) * x).sum(axis=0)", None),
        ("y = A @ x[1:]", "ValueError"),
        ("y = A @ 2", "ValueError"),
        ("y = (A + line) @ x", "ValueError"),
    ],
)
def test_corners_and_errors_are_scipys(on_reference, matches_numpy, line, raises):
    matches_numpy(repeated(f"x += 1; {line}"), SETUP, strict=False, raises=raises)


def test_a_matrix_is_analysed_once_and_forgotten_with_it():
    namespace, cell = prepare(SETUP), repeated("x -= 0.1 * (A @ x)")
    run(cell, namespace)
    first = multiplying._SLOTS._known[key := id(namespace["A"])][""].number
    run(cell, namespace)
    assert multiplying._SLOTS._known[key][""].number == first
    del namespace["A"]
    gc.collect()
    assert key not in multiplying._SLOTS._known


def test_a_conversion_in_the_loop(matches_numpy):
    assert not matches_numpy(repeated("x = A.tocsc() @ x + A.tocsr() @ y"), SETUP).split_loops


def test_each_step_keeps_a_matrix_of_its_own(matches_numpy):
    cell = repeated("B = 0.1 * A; kept.append(B); x = x + B @ x") + "same = kept[0] is kept[1]"
    matches_numpy(cell, SETUP + "kept = []", strict=False)


def test_a_matrix_that_is_still_being_built_gets_advice():
    report = run(repeated("x = L @ x"), prepare(SETUP + "L = A.tolil()"))
    assert ".tocsr()" in report.fallbacks[0].reason.remedy
