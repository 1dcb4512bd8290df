"""Run under `mpiexec` by `test_distributed.py`, with the names of the parts to run."""

import signal
import sys
import tracemalloc

import numpy as np
import pytest
import threadpoolctl
from numpy.testing import assert_allclose, assert_array_equal

import stencil_nb
from stencil_nb import distributed
from stencil_nb.compile.backends.mpi.rank import world
from stencil_nb.compile.ir.contraction import Contraction


def whole(value):
    return distributed.gather(value, root=None) if isinstance(value, distributed.Array) else value


def pair(*shape, dtype=float):
    """Small integers, whose sums are exact in any order."""
    values = np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)
    return distributed.scatter(values if distributed.rank() == 0 else None), values


def same(function, *pairs):
    got, want = (function(*arrays) for arrays in zip(*pairs, strict=True))
    assert_array_equal(whole(got), want, strict=True)


def product(A, B):
    return A @ B


def own_parts():
    n, quarter = 1200, 1200 * 1200 * 8 // 4
    for multiply in product, stencil_nb.stencil(product, target="mpi:2x2", strict=True):
        A = distributed.from_function(lambda i, k: i + k, (n, n))
        B = distributed.from_function(lambda k, j: k - j, (n, n))
        multiply(A, B)  # It compiles, and moves the factors to their blocks.
        tracemalloc.start()
        C = multiply(A, B)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert [each.local.nbytes for each in (A, B, C)] == [quarter] * 3
        assert quarter < peak < 2.5 * quarter, peak / quarter
        (i, j), k = np.ogrid[C.owned], np.arange(n)
        assert_array_equal(C.local, (i - j) * k.sum() + k @ k - n * i * j)


def operators():
    A, x = pair(90, 70), pair(70)
    same(lambda A: A.T @ A, A)
    same(lambda S: S + S.T, pair(70, 70))
    same(lambda A, x: A.dot(x) @ A, A, x)
    same(lambda A: np.einsum("ij,kj->ki", A[::-2, 1:], A[3:, :-1]), A)
    same(product, A, (pair(70, 80)[1],) * 2)
    multiply, Contraction.multiply = Contraction.multiply, None  # A matrix that all ranks have needs no call.
    same(product, x, (pair(70, 80)[1],) * 2)
    Contraction.multiply = multiply


def more_operators():
    A, B, T, X = pair(90, 70), pair(70, 90), pair(30, 70, 40), pair(5000, 6)
    same(lambda X: X.T @ X, X)
    same(lambda X: X @ X[:6], X)
    same(product, pair(800, 700), pair(700))
    same(lambda A, B: A @ B + (A @ B).T, A, B)
    same(lambda A, B: A[7] @ B, A, B)
    same(lambda A, T: np.tensordot(A, T, (1, 1)), A, T)
    same(lambda A, T: A @ T, A, T)
    same(lambda A, B: np.einsum("ij,jk,kl->il", A, B, A, optimize=True), A, B)
    same(lambda A, B: np.matmul(A, B, out=A @ B * 0), A, B)
    same(lambda A, B: A[:, :9] @ B[:9], A, B)
    same(np.outer, pair(300), pair(200))
    for dtype in np.float32, complex, np.int8, bool:
        same(product, pair(90, 70, dtype=dtype), pair(70, 90, dtype=dtype))


def solve(S, b, x, u, log):
    r = b - S @ x
    p, squared = r.copy(), r @ r
    while squared > 1e-12:
        Sp = S @ p
        alpha = squared / (p @ Sp)
        x += alpha * p
        r -= alpha * Sp
        squared, before = r @ r, squared
        p = r + squared / before * p
        log.append(squared)
        u[1:-1] = 0.5 * (u[2:] + u[:-2])
        u += 0.01 * (S @ u + u @ S.T)


def loops():
    def matrix(i, j):
        return 2.0 * (i == j) + 0.5 ** abs(i - j)

    S, b, x, u = distributed.from_function(matrix, (80, 80)), pair(80), distributed.zeros(80), pair(80, 80)
    want_x, logs = np.zeros(80), ([], [])
    stencil_nb.stencil(solve, strict=True)(S, b[0], x, u[0], logs[0])
    solve(np.fromfunction(matrix, (80, 80)), b[1], want_x, u[1], logs[1])
    assert_allclose(whole(x), want_x, atol=1e-13)
    assert_allclose(whole(u[0]), u[1], atol=1e-13)
    assert_allclose(*logs, rtol=1e-9)
    assert world.communicator().allgather(logs[0]) == [logs[0]] * distributed.ranks()


def threads():
    seen, multiply = set(), Contraction.multiply

    def counts():
        return {each["num_threads"] for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas"}

    Contraction.multiply = lambda *arguments: (seen.update(counts()), multiply(*arguments))
    with threadpoolctl.threadpool_limits(3):
        same(product, pair(90, 70), pair(70, 80))
        assert counts() == {3}
        A = pair(90, 90)[0]
        seen.clear()
        stencil_nb.stencil(product, threads=2 * distributed.ranks())(A, A)
    Contraction.multiply = multiply
    assert seen == {2}


def overflow():
    A = distributed.from_function(lambda i, j: np.where(i + j, 1, 1e300), (90, 90))
    with np.errstate(over="ignore"):
        same(lambda A: A @ A, (A, whole(A)))
    with np.errstate(over="raise"), pytest.raises(FloatingPointError, match="overflow encountered in matmul"):
        A @ A


def interrupted():
    @stencil_nb.stencil(strict=True)
    def count(u, identity):
        for _ in range(10**12):
            u[:] = identity @ u + 1

    u, identity = distributed.zeros((70, 70)), distributed.from_function(np.equal, (70, 70))
    multiply = Contraction.multiply

    def interrupt(*arguments):
        Contraction.multiply = multiply
        multiply(*arguments)
        signal.raise_signal(signal.SIGINT)

    Contraction.multiply = interrupt
    with pytest.raises(KeyboardInterrupt):
        count(u, identity)
    assert len(np.unique(whole(u))) == 1 and u[0, 0] > 0


def out_of_memory():
    def fail(*arguments):
        raise MemoryError("no room for a panel")

    A = pair(90, 90)[0]
    if distributed.rank() == 1:
        Contraction.multiply = fail
    for _ in range(2):
        try:
            stencil_nb.stencil(lambda A: A @ A @ A)(A)
        except MemoryError:
            continue


for name in sys.argv[1:]:
    globals()[name]()
    if distributed.rank() == 0:
        print(name)
