"""A sparse matrix times a vector or a dense matrix.

In a loop that does not change the matrix, the product is one array statement over the matrix's slots, which
fuses, vectorises and is threaded as any other. Every other product is a call to SciPy from compiled code.
On ranks, that is a collective call unless the slots are diagonals.
"""

import ast
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from stencil_nb.compile.capture.library.filters.one_pass import silent_result, total
from stencil_nb.compile.capture.library.host_calls.emit import emit_call
from stencil_nb.compile.capture.library.sparse import matrices, slots
from stencil_nb.compile.capture.library.sparse.analyses import Analysis
from stencil_nb.compile.capture.library.sparse.by_rows import ByRows, Snapshot
from stencil_nb.compile.capture.objects import attributes, ufuncs
from stencil_nb.compile.capture.state.aliasing import Sharded
from stencil_nb.compile.capture.state.builder import Builder, Products
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import Array, Value, as_array, supported
from stencil_nb.compile.errors import Decline, WouldRaise
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.routines import Routine, SparseProduct

_WRAPPER_WORK, _WORK_PER_ENTRY = 100_000, 16
_WORK_PER_ROW = 150
"""Where rows differ in length, the processor mispredicts the end of each."""
_SLOTS, _SNAPSHOTS = Analysis(slots.slots_for), Analysis(Snapshot)


def operate(b: Builder, op: ast.AST, *operands: Value) -> Value:
    """An operator of which one operand is a sparse matrix."""
    if not any(isinstance(operand, Array) for operand in operands):
        return matrices.arithmetic(b, op, *operands)
    left, right = operands
    matrix = matrices.admitted(b, right if isinstance(left, Array) else left)
    # For SciPy's sparse arrays, unlike its matrices, `*` is elementwise.
    is_product = isinstance(op, ast.Mult) and type(matrix.value).__name__.endswith("matrix")
    if not (is_product or isinstance(op, ast.MatMult)):
        raise Decline("this arithmetic on a sparse matrix and an array has no compiled form")
    if not isinstance(left, Array):
        return product(b, matrix, right)
    result = product(b, matrices.transpose(b, matrix), attributes.get_attribute(b, left, "T"))
    return attributes.get_attribute(b, result, "T")


def product(b: Builder, sparse: Value, dense: Value, /) -> Array:
    matrix, array = matrices.admitted(b, sparse), as_array(dense)
    (height, width), is_steady = matrix.value.shape, matrices.is_steady(b, matrix)
    parts = [] if is_steady else matrices.parts(b, matrix)
    is_distributed = matrices.is_distributed(matrix)
    if len(array.shape) not in (1, 2) or 0 in (height, *array.shape) or (height == 1 and not is_distributed):
        raise Decline("a sparse product of these shapes has no compiled form")
    if array.shape[0] != width:
        raise WouldRaise("ValueError")
    is_on_ranks = is_steady and _is_for_ranks(b, array, is_distributed)
    if not is_on_ranks and (is_distributed or b.env.sharded):
        raise Decline("this sparse product has no compiled form beside distributed arrays")
    own_type, entries = (
        (parts[0].dtype, parts[0].buffer.size) if parts else b.guards.assume(_contents_of, matrix)
    )
    dtype, shape = supported(np.result_type(own_type, array.dtype)), (height, *array.shape[1:])
    if is_steady and b.loops and not (b.mode.estimating or is_distributed) and dtype != ir.BOOL:
        arranged = _SLOTS.of(b, matrix)
        # Halos can serve a stencil, but no gather.
        if (form := b.guards.assume(_form_of, arranged)) and not (is_on_ranks and form.offsets is None):
            name = b.env.labels.get(matrix.entry, "matrix")
            return silent_result(b, _by_slots(b, name, arranged, form, array, dtype), shape)
    work = _WRAPPER_WORK + _WORK_PER_ROW * height + _WORK_PER_ENTRY * entries * math.prod(shape[1:])
    routine = Routine("a sparse product", operator.matmul if is_steady else _product_with, work)
    if is_on_ranks:
        name = b.env.labels.get(matrix.entry, "matrix")
        matrix = matrix if is_distributed else _SNAPSHOTS.of(b, matrix)
        b.env.labels.setdefault(matrix.entry, name)
        shares = b.guards.assume(getattr, matrix, b.guards.constant("shares"))
        routine = replace(routine, function=_whole_product, meaning=SparseProduct(shares, is_distributed))
    elif is_steady:
        b.guards.apply(matrices.arrays_of, matrix)
    arguments: list[Array | HostValue] = [matrix, array, *parts]
    return emit_call(b, routine, arguments, shape, np.zeros((2,) * len(shape), dtype), may_fail=False)


def _is_for_ranks(b: Builder, array: Array, is_distributed: bool) -> bool:
    """In a script, SciPy's matrix times NumPy's array stays an array of NumPy's."""
    if b.products() is not Products.ON_RANKS or b.mode.estimating:
        return False
    is_numpys = array.buffer in b.env.inputs and array.buffer not in b.env.sharded
    return not Sharded.is_in_use or (bool(b.env.sharded) and (is_distributed or not is_numpys))


def _whole_product(matrix: ByRows, array: np.ndarray) -> Any:
    return matrix.times(array)


def _contents_of(matrix: Any) -> tuple[np.dtype, int]:
    """The type of the entries, and about how many there are."""
    entries = matrix.nnz if isinstance(matrix, ByRows) else matrix.data.size
    return matrix.dtype, 1 << entries.bit_length()


def _product_with(matrix: Any, array: np.ndarray, data: np.ndarray, *indices: np.ndarray) -> Any:
    """Compiled code has changed the matrix's arrays, and may keep them elsewhere."""
    present = object.__new__(type(matrix))
    names = matrices.ARRAYS[matrix.format][1:]
    structure = {"coords": indices} if matrix.format == "coo" else dict(zip(names, indices, strict=True))
    vars(present).update(vars(matrix), data=data, **structure)
    return present @ array


def _form_of(arranged: slots.Slots | None) -> slots.Form | None:
    return arranged.form if arranged else None


def _number_in(arranged: slots.Slots, slot: int) -> Any:
    return arranged.numbers[slot]


def _by_slots(
    b: Builder, name: str, arranged: HostValue, form: slots.Form, array: Array, dtype: np.dtype
) -> ir.Expr:
    row, *others = ir.identity(len(array.shape))
    zero, width = b.neutral("add", dtype), array.shape[0]

    def stored(part: str, *indices: ir.Index) -> ir.Access:
        return b.access(as_array(b.env.attribute(arranged, part, f"{name}_{part}"))).substitute(indices)

    def term(slot: int) -> ir.Expr:
        if form.offsets is None:
            column = ir.Index.of(ir.Lookup(stored("columns", ir.Index(slot), row), width))
        elif form.is_full[slot]:
            column = row + form.offsets[slot]
        else:
            column = ir.Index.of(ir.Wrap(row + form.offsets[slot], width))
        if form.is_uniform[slot]:
            number = b.guards.apply(_number_in, arranged, b.guards.constant(slot))
            b.env.labels.setdefault(number.entry, f"{name}_entry")
            entry = b.scalar(number, dtype)
        else:
            entry = ufuncs.convert(
                stored("values", ir.Index(form.is_uniform[:slot].count(False)), row), dtype
            )
        value = ir.Op(
            "multiply", (entry, ir.cast(b.access(array).substitute((column, *others)), dtype)), dtype
        )
        if form.is_full[slot]:
            return value
        # An entry that is absent is not a zero, which would make a NaN of an infinity.
        bits = stored("present", row)
        bit = ir.Op("bitwise_and", (bits, b.scalar(b.guards.constant(1 << slot), bits.dtype)), bits.dtype)
        return ir.Op("where", (ir.cast(bit, ir.BOOL), value, zero), dtype)

    return total([zero, *map(term, range(len(form.is_full)))])


METHODS: dict[str, Callable[..., Value]] = {
    "dot": product,
    "T": matrices.transpose,
    "transpose": matrices.transpose,
    **{name: partial(matrices.converted, operator.methodcaller(name)) for name in ("tocsr", "tocsc")},
    "diagonal": matrices.diagonal,
    "shape": partial(matrices.attribute, "shape"),
    "get_shape": partial(matrices.attribute, "shape"),
    "dtype": partial(matrices.attribute, "dtype"),
}
"""By the names of SciPy's methods, and of the getters of its properties."""
