"""Conjugate gradients on ranks, against PETSc's. Usage: mpiexec -n 2 python krylov.py [ROUNDS]

It needs petsc4py, with mpi4py on the same MPI. conda-forge has both.
"""

import sys
import time

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph
import scipy.spatial
from harness import describe_machine, print_header, print_row, ratios, spread
from mpi4py import MPI
from petsc4py import PETSc

import stencil_nb
from stencil_nb import distributed

WORLD = MPI.COMM_WORLD
SIDE, ITERATIONS = 500, 600


def plate():
    line = scipy.sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], shape=(SIDE, SIDE))
    return scipy.sparse.kronsum(line, line).tocsr()


def mesh():
    """The Laplacian of a triangulation of random points, with a small shift."""
    rng = np.random.default_rng(0)
    pointers, neighbours = scipy.spatial.Delaunay(rng.random((SIDE**2, 2))).vertex_neighbor_vertices
    links = scipy.sparse.csr_array((np.ones(len(neighbours)), neighbours, pointers))
    order = scipy.sparse.csgraph.reverse_cuthill_mckee(links, symmetric_mode=True)
    links = links[order][:, order]
    return (scipy.sparse.diags_array(links.sum(axis=1) + 3e-3) - links).tocsr().sorted_indices()


@stencil_nb.stencil(strict=True, threads=WORLD.size)
def conjugate_gradients(A, b, history):
    x, r, p = np.zeros_like(b), b.copy(), b.copy()
    size = r @ r
    for _ in range(ITERATIONS):
        pushed = A @ p
        length = size / (p @ pushed)
        x += length * p
        r -= length * pushed
        size, former = r @ r, size
        history.append(np.sqrt(size))
        p = r + size / former * p
    return x


def ours(matrix, right_side):
    b = distributed.scatter(right_side)
    return lambda: conjugate_gradients(matrix, b, []).local


def petscs(matrix, right_side):
    """Its own CG, with no preconditioner. The natural norm costs it no further reduction."""
    (own,) = distributed.zeros(len(right_side)).owned
    rows, size = matrix[own], (own.stop - own.start, len(right_side))
    A = PETSc.Mat().createAIJ((size, size), csr=(rows.indptr, rows.indices, rows.data))
    x, b = A.createVecs()
    b.array[:] = right_side[own]
    solver = PETSc.KSP().create()
    solver.setOperators(A)
    solver.setType("cg")
    solver.getPC().setType("none")
    solver.setNormType(PETSc.KSP.NormType.NATURAL)
    solver.setTolerances(rtol=0, atol=0, max_it=ITERATIONS)

    def solve():
        solver.solve(b, x)
        assert solver.getIterationNumber() == ITERATIONS
        return x.array.copy()

    return solve


def microseconds(contenders, rounds):
    """For an iteration. Two rounds warm up, and every answer is checked against the first."""
    times, first = {name: [] for name in contenders}, None
    for number in range(-2, rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            WORLD.Barrier()
            start = time.perf_counter()
            answer = contenders[name]()
            seconds = WORLD.allreduce(time.perf_counter() - start, MPI.MAX)
            times[name] += [1e6 * seconds / ITERATIONS] * (number >= 0)
            first = answer.copy() if first is None else first
            np.testing.assert_allclose(answer, first, rtol=0, atol=1e-6 * abs(first).max())
    return times


def main(rounds=7):
    if WORLD.rank == 0:
        describe_machine()
        print("PETSc {}.{}.{}\n".format(*PETSc.Sys.getVersion()))
        print_header("Matrix", "Given as", "PETSc, µs", "Ours, µs", "Our speed over PETSc's")
    for make in (plate, mesh):
        whole, right_side = make(), np.random.default_rng(0).random(SIDE**2)
        in_parts = distributed.sparse_matrix(None if WORLD.rank else whole, whole.shape)
        forms = {"SciPy's": whole, "`sparse_matrix`": in_parts}
        contenders = {name: ours(matrix, right_side) for name, matrix in forms.items()}
        times = microseconds(contenders | {"PETSc": petscs(whole, right_side)}, rounds)
        for name in forms if WORLD.rank == 0 else ():
            theirs, own = times["PETSc"], times[name]
            print_row(make.__name__, name, spread(theirs), spread(own), spread(ratios(theirs, own)))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
