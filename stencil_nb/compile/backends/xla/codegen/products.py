"""Source for a reduction that is a product of matrices. XLA is far faster at it when it is told so."""

import string
from collections.abc import Container

from stencil_nb.compile.backends.xla.codegen.expressions import type_name
from stencil_nb.compile.backends.xla.codegen.indexing import Indexer, axes_of
from stencil_nb.compile.ir import nodes as ir

_LETTERS = string.ascii_letters[8:]


def matrix_product(statement: ir.Reduce, indexer: Indexer, droppable: Container[ir.Op]) -> str | None:
    """None unless the statement sums a product whose factors each have their own axis of the result."""
    if statement.op != "add" or statement.value.dtype.kind != "f":
        return None
    value, part = statement.value, ""
    if isinstance(value, ir.Op) and value.name == "cast" and value.args[0].dtype.kind == "f":
        (value,) = value.args
    if isinstance(value, ir.Op) and value.name in ("real", "imag"):
        part, value = f".{value.name}", value.args[0]
    if not (isinstance(value, ir.Op) and value.name == "multiply") or value in droppable:
        return None
    left, right = map(axes_of, value.args)
    ndim, kept = len(statement.shape), set(range(statement.kept))
    if len(left | right) < ndim or not (kept - left and kept - right):
        return None
    inputs = ",".join(_LETTERS[min(axes) : ndim] for axes in (left, right))
    operands = ", ".join(map(indexer.value, value.args))
    # A GPU or a TPU would otherwise round float32 operands to fewer digits.
    text = f'jnp.einsum("{inputs}->{_LETTERS[: statement.kept]}", {operands}, precision="highest"){part}'
    return text if value is statement.value else f"{type_name(statement.value.dtype)}({text})"
