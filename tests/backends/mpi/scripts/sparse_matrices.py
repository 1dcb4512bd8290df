"""Run under `mpiexec` by `test_sparse_on_ranks.py`."""

import weakref

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import stencil_nb
from stencil_nb import distributed

RANK, RANKS, N = distributed.rank(), distributed.ranks(), 900
rng = np.random.default_rng(0)
rows = np.arange(N).repeat(np.where(np.arange(N) < 90, 30, 2))
links = sp.csr_array((rng.random(len(rows)), (rows, (rows + rng.integers(-50, 50, len(rows))) % N)))
WHOLE = (sp.diags_array((links + links.T).sum(axis=1) + 1) - links - links.T).tocsr()
VECTOR = rng.random(N)


def in_parts(matrix):
    """Each rank gives entries from all over the matrix."""
    entries, own = matrix.tocoo(), slice(RANK, None, RANKS)
    return distributed.sparse_matrix((entries.data[own], (entries.row[own], entries.col[own])), matrix.shape)


def same(got, want):
    assert_array_equal(distributed.gather(got, root=None), want, strict=True)


def building():
    A = in_parts(WHOLE)
    assert (A.shape, A.nnz, A.dtype) == (WHOLE.shape, WHOLE.nnz, WHOLE.dtype)
    assert A.local.nnz < 1.03 * A.nnz / RANKS
    assert_array_equal(A.local.toarray(), WHOLE.toarray()[A.owned])
    assert_array_equal(A.T.local.toarray(), WHOLE.T.toarray()[A.T.owned])
    assert (distributed.gather(A, root=None) != WHOLE).nnz == 0
    assert (distributed.gather(A) is None) == (RANK > 0)
    added = distributed.sparse_matrix(([1, 2], ([4, 4], [0, 0])), (5, 2))
    same(added @ [1, 1], np.array([0, 0, 0, 0, 3 * RANKS]))
    from_one = distributed.sparse_matrix(WHOLE.astype(np.float32) if RANK == RANKS - 1 else None, (N, N))
    assert (from_one.dtype, from_one.nnz) == (np.float32, WHOLE.nnz)
    same(distributed.sparse_matrix(None, (4, 7)) @ np.ones(7), np.zeros(4))


def conjugate_gradients(A, b):
    x, r, p = np.zeros_like(b), b.copy(), b.copy()
    size, steps = r @ r, 0
    while size > 1e-20:
        pushed = A.dot(p)
        length = size / (p @ pushed)
        x += length * p
        r -= length * pushed
        size, former = r @ r, size
        p = r + size / former * p
        steps += 1
    return x, steps


def smooth(A, u, dt):
    for _ in range(5):
        u[1:-1] = 0.5 * (u[2:] + u[:-2])
        u -= dt * A.T @ u


def solving():
    A, b = in_parts(WHOLE), distributed.scatter(VECTOR)
    x, steps = stencil_nb.stencil(conjugate_gradients, strict=True)(A, b)
    assert steps > 10
    assert x.owned == b.owned
    assert_allclose(WHOLE @ distributed.gather(x, root=None), VECTOR, atol=1e-9)
    (product,) = A.prepared.values()
    assert product._outer.nnz <= A.local.nnz
    assert len(product._elements) <= A.local.shape[0] + 2 * 50
    want = VECTOR.copy()
    smooth(links, want, 0.01)
    stencil_nb.stencil(smooth, strict=True)(in_parts(links), b, 0.01)
    same(b, want)


def arithmetic():
    wide, block = links[:400], rng.random((N, 3)) + 1j
    A, R, x = in_parts(WHOLE), in_parts(wide), distributed.scatter(VECTOR)
    same(R @ x, wide @ VECTOR)
    same(x[:400] @ R, VECTOR[:400] @ wide)
    same(R @ distributed.scatter(block), wide @ block)
    same((-A / 3 + 2 * A.T) @ x, (-WHOLE / 3 + 2 * WHOLE.T) @ VECTOR)
    same(R.T.diagonal(), wide.T.diagonal())
    same(in_parts(links[:1]) @ x, links[:1] @ VECTOR)
    tiny = distributed.full(N, 3e-308)
    with np.errstate(under="raise"):
        same(R @ tiny, wide @ np.full(N, 3e-308))
        with pytest.raises(FloatingPointError, match="underflow encountered in multiply"):
            stencil_nb.stencil(lambda A, x: A @ (x * 1e-99))(R, tiny)
    assert 0.5 * A.T is 0.5 * A.T and -A is -A
    for factor in (2, 2.0, 3.0, np.float32(3), 3j):
        same(factor * R @ x, factor * wide @ VECTOR)
    scaled, made = A, weakref.WeakSet()
    for _ in range(9):
        made.add(scaled := 0.9 * scaled.T)
    assert len(made) == 2


def scipys_own():
    for matrix in (links, sp.diags_array([1.0, -2.0], offsets=[-1, 3], shape=(N, N))):
        u, want = distributed.scatter(VECTOR), VECTOR.copy()
        smooth(matrix, want, 0.01)
        stencil_nb.stencil(smooth, strict=True)(matrix, u, 0.01)
        same(u, want)
    if RANKS > 1:
        with pytest.raises(ValueError, match="a product with a sparse matrix with different arrays"):
            stencil_nb.stencil(smooth)(links * (RANK + 1), u, 0.01)


def multiply_beside(u, A, x, D):
    for _ in range(3):
        u[1:] += u[:-1]
        x[:] = A @ (2 * x)
        D[:] = D @ D * u[0]
        made = 2 * (D.T @ D)
        u += made[0, 0] + x[0]
    return made


def accumulate(A, x, b):
    for _ in range(3):
        x += A @ b


def numpy_arrays():
    """Their products stay NumPy's arrays."""
    n = 5000
    A = sp.csr_array((VECTOR, (rows[:N], rows[-N:])), (n, n)) + sp.eye_array(n) + sp.eye_array(n, k=70)
    got, want = (
        [u, A, np.ones(n), np.eye(90, k=1) / 2] for u in (distributed.scatter(VECTOR), VECTOR.copy())
    )
    made = stencil_nb.stencil(multiply_beside, strict=True)(*got)
    assert type(made) is np.ndarray
    assert_allclose(made, multiply_beside(*want))
    assert_allclose(distributed.gather(got[0], root=None), want[0])
    assert_array_equal(got[2], want[2])
    with pytest.raises(stencil_nb.CompileError, match="since x starts as a NumPy array"):
        stencil_nb.stencil(accumulate)(in_parts(A), np.zeros(n), distributed.zeros(n))


def refusals():
    A = in_parts(WHOLE)
    with pytest.raises(ValueError, match="exceeds"):
        distributed.sparse_matrix(([1.0], ([5 * (RANK == 0)], [0])), (5, 5))
    with pytest.raises(ValueError, match=r"\(900, 900\) cannot multiply one of \(7,\)"):
        A @ distributed.zeros(7)
    with pytest.raises(TypeError, match="no rank holds"):
        np.asarray(A)
    for other in A, WHOLE:
        with pytest.raises(TypeError, match="cannot be multiplied"):
            A @ other
    if RANKS > 1:
        with pytest.raises(ValueError, match="Every rank has to make the same calls"):
            (A * (RANK + 1)) @ distributed.zeros(N)


for part in (building, solving, arithmetic, scipys_own, numpy_arrays, refusals):
    part()
    if RANK == 0:
        print(part.__name__)
