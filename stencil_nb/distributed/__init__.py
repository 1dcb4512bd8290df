"""Global arrays that no rank holds whole, for scripts that run under `mpiexec`.

`@stencil` functions slice them in global coordinates, as they do NumPy's.
Every rank has to make the same calls.

`arrays.py` has the array and its views, and `making.py` and `files.py` create and collect arrays.
`sparse.py` has the sparse matrices. Outside a compiled function, `operations.py` compiles each operation by
itself, and `stand_ins.py` has the results that are no arrays. `failures.py` ends all ranks when one fails,
when `exits.py` sees one leave with an error, or when `stalls.py` finds them waiting for one that has left.
The compiler and the runtime see an array only through its `__sharding__` method.
"""

import importlib.util

if not importlib.util.find_spec("mpi4py"):
    raise ImportError("stencil_nb.distributed needs MPI: run `pip install mpi4py mpich`")

from stencil_nb.distributed import failures
from stencil_nb.distributed.arrays import Array
from stencil_nb.distributed.files import load, save
from stencil_nb.distributed.making import from_function, full, gather, rank, ranks, scatter, zeros
from stencil_nb.distributed.sparse import SparseMatrix, sparse_matrix

__all__ = [
    "Array",
    "SparseMatrix",
    "from_function",
    "full",
    "gather",
    "load",
    "rank",
    "ranks",
    "save",
    "scatter",
    "sparse_matrix",
    "zeros",
]

failures.install()
