"""SciPy's sparse matrices as host values.

Arithmetic on matrices that the loop does not change is done by SciPy with the guards, once for a launch:

    for n: u += dt * A @ u      ->      B = dt * A; for n: u += B @ u
"""

import ast
import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import numpy as np

from stencil_nb.compile.capture.library.sparse.by_rows import ByRows
from stencil_nb.compile.capture.objects import attributes, containers, ufuncs
from stencil_nb.compile.capture.state import contents
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import Array, Value, as_array, scalar_type
from stencil_nb.compile.errors import Decline

_COMPRESSED = ("data", "indices", "indptr")
ARRAYS = {
    **dict.fromkeys(["csr", "csc", "bsr"], _COMPRESSED),
    "dia": ("data", "offsets"),
    "coo": ("data", "coords"),
}
"""For each format: the attributes that hold its arrays. That called `coords` is a pair of them."""
_TYPE_NAMES = {f"{form}_{kind}" for form in ARRAYS for kind in ("matrix", "array")}
_ARITHMETIC: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.MatMult: operator.matmul,
    ast.USub: operator.neg,
}


def is_distributed(value: Value) -> bool:
    return isinstance(value, HostValue) and issubclass(type(value.value), ByRows)


def is_matrix(value: Value) -> TypeGuard[HostValue]:
    if is_distributed(value):
        return True
    if not isinstance(value, HostValue) or (kind := type(value.value)).__name__ not in _TYPE_NAMES:
        return False
    return kind is getattr(sys.modules.get("scipy.sparse"), kind.__name__, None)


def arrays_of(matrix: Any) -> list[np.ndarray]:
    """With the contents that they have now."""
    parts = [getattr(matrix, name) for name in ARRAYS[matrix.format]]
    return [contents.on_the_host(a) for part in parts for a in (part if type(part) is tuple else [part])]


def admitted(b: Builder, matrix: Value) -> HostValue:
    if not is_matrix(matrix) or len(b.guards.assume(getattr, matrix, b.guards.constant("shape"))) != 2:
        raise Decline("only sparse matrices of two axes compile, in the formats CSR, CSC, BSR, DIA and COO")
    if b.has_no_host:
        raise Decline("a sparse matrix has no compiled form in to_jax")
    b.env.use_library(is_cupy=False)
    return matrix


def parts(b: Builder, matrix: HostValue) -> list[Array]:
    """Its arrays, as the region sees them at this point."""
    found: list[Value] = []
    for name in ARRAYS[matrix.value.format]:
        part = attributes.get_attribute(b, matrix, name)
        found += containers.elements(b, part) if name == "coords" else [part]
    return list(map(as_array, found))


def is_steady(b: Builder, matrix: HostValue) -> bool:
    """Whether the host may read the matrix ahead of the launch."""
    if matrix.entry in b.made_ahead or is_distributed(matrix):
        return True
    own = zip(parts(b, matrix), arrays_of(matrix.value), strict=True)
    return all(
        isinstance(part.origin, HostValue)
        and part.origin.value is array
        and contents.is_steady(b, part.buffer)
        for part, array in own
    )


@functools.cache
def _on_present_contents(function: Callable[..., Any]) -> Callable[..., Any]:
    def computed(_site: str, *operands: Any) -> Any:
        """Each site has a result of its own, as in Python."""
        for operand in operands:
            if not (np.isscalar(operand) or isinstance(operand, ByRows)):
                arrays_of(operand)
        return function(*operands)

    return computed


def _on_host(b: Builder, function: Callable[..., Any], *operands: Value) -> Value:
    known = [operand for operand in operands if isinstance(operand, HostValue)]
    if len(known) < len(operands) or not all(scalar_type(x) or is_steady(b, admitted(b, x)) for x in known):
        raise Decline("arithmetic on sparse matrices compiles only if the loop changes none of its operands")
    result = b.guards.apply(_on_present_contents(function), b.guards.constant(repr(b.span)), *known)
    first = next(filter(is_matrix, known))
    source, recipe = b.made_ahead.get(first.entry, (first, ""))
    number = 0 if function is _transposed else len(b.made_ahead)  # `a * A` and `b * A` differ.
    b.made_ahead.setdefault(result.entry, (source, f"{recipe} {getattr(function, '__name__', '')} {number}"))
    return b.env.admit(result, "matrix")


def arithmetic(b: Builder, op: ast.AST, *operands: Value) -> Value:
    """Of matrices and numbers. Outside a loop, nothing would be gained by doing it ahead."""
    function = _ARITHMETIC.get(type(op))
    is_dense = function is operator.truediv and not scalar_type(operands[1])
    needs_ranks = any(map(is_distributed, operands)) and not _is_scaling(op, operands)
    if not function or is_dense or needs_ranks or not b.loops or b.mode.estimating:
        raise Decline("this arithmetic on a sparse matrix has no compiled form")
    return _on_host(b, function, *operands)


def _is_scaling(op: ast.AST, operands: Sequence[Value]) -> bool:
    return isinstance(op, ast.Mult | ast.Div | ast.USub) and sum(map(is_matrix, operands)) == 1


def _transposed(matrix: Any) -> Any:
    return matrix.transpose()


def transpose(b: Builder, matrix: Value, /) -> Value:
    return _on_host(b, _transposed, matrix)


def converted(conversion: Callable[[Any], Any], b: Builder, matrix: Value, /) -> Value:
    if not b.loops:
        raise Decline("converting a sparse matrix compiles only inside a loop")
    return _on_host(b, conversion, matrix)


def is_for_building(value: Value) -> bool:
    """Whether it is a sparse matrix in a format that SciPy itself is slow to multiply."""
    kind = type(value.value) if isinstance(value, HostValue) else object
    return kind.__module__.startswith("scipy.sparse") and kind.__name__.startswith(("lil", "dok"))


def _diagonal(matrix: Any) -> Any:
    return matrix.diagonal()


def diagonal(b: Builder, matrix: Value, /) -> Value:
    if admitted(b, matrix).value.format == "dia":
        raise Decline("the diagonal of a DIA matrix is a view, which has no compiled form")
    return ufuncs.copy(b, as_array(_on_host(b, _diagonal, matrix)))


def attribute(name: str, b: Builder, matrix: Value, /) -> Value:
    return b.env.attribute(admitted(b, matrix), name, name)
