"""Immutable arrays that record a graph, and compile it when asked.

The names listed in `__all__` are the public interface. Every submodule is private.
"""

from stencil_nb.lazy.api import array, compute, einsum, fuse, map, overwrite, reduce, report, reshape, source
from stencil_nb.lazy.arrays import Array

__all__ = [
    "Array",
    "array",
    "compute",
    "einsum",
    "fuse",
    "map",
    "overwrite",
    "reduce",
    "report",
    "reshape",
    "source",
]
