"""Send each rank its rows of a sparse matrix. They stay there until the matrix changes or is deleted."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from stencil_nb.compile.backends.host_calls import object_at
from stencil_nb.compile.backends.mpi.algebra.sparse import rows_of_ranks
from stencil_nb.compile.backends.mpi.notebook import server
from stencil_nb.compile.backends.mpi.notebook.link import Handle, Link, RankDevice
from stencil_nb.compile.capture.library.sparse.by_rows import Snapshot
from stencil_nb.compile.distribute.decomposition import Decomposition
from stencil_nb.compile.distribute.distribution import Distribution
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk


def sent_matrices(
    link: Link, decomposition: Decomposition, scalars: Mapping[ir.Var, Any]
) -> Iterator[tuple[ir.Var, Handle]]:
    for call in walk.calls(decomposition.program.body):
        for variable in (argument for argument in call.arguments if isinstance(argument, ir.Var)):
            matrix, slabs = object_at(scalars[variable]), decomposition.partition.distribution(call.result)
            if link not in matrix.prepared:
                matrix.prepared[link] = link.handle(), set()
            handle, sent = matrix.prepared[link]
            if slabs not in sent:
                _send(link, matrix, slabs, handle)
                sent.add(slabs)
            yield variable, handle


def _send(link: Link, matrix: Snapshot, slabs: Distribution, handle: Handle) -> None:
    """The entries are arrays like any other, whose slabs end where the ranks' rows do."""
    pointers, columns, values = matrix.whole
    starts = [rows.start for rows in rows_of_ranks(slabs, matrix.shape[0], link.ranks.count)]
    edges = (*pointers[starts].tolist(), matrix.nnz)
    entries = Distribution(tuple(cut._replace(edges=edges) for cut in slabs.cuts if matrix.nnz))
    parts = [RankDevice(link, slabs).upload(np.diff(pointers))]
    parts += map(RankDevice(link, entries).upload, (columns, values))
    link.enqueue(server.keep_rows, handle.number, *(part.number for part in parts))
