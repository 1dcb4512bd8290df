"""Strided memory without Numba's arrays: no negative indices, no reference counts, no shape."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import intrinsic, lower_builtin, models, register_model

WORD = ir.IntType(64)
Table = types.CPointer(types.int64)

SCALARS = {
    "?": types.boolean,
    "f": types.float32,
    "d": types.float64,
    "F": types.complex64,
    "D": types.complex128,
}
SCALARS |= dict(zip("bhiq", (types.int8, types.int16, types.int32, types.int64), strict=True))
SCALARS |= dict(zip("BHIQ", (types.uint8, types.uint16, types.uint32, types.uint64), strict=True))


class Memory(types.Type):
    """An address, and those strides that are known when compiling. The others are None."""

    def __init__(self, dtype: Any, *strides: int | None) -> None:
        self.dtype, self.strides = dtype, strides
        super().__init__(f"{type(self).__name__}({dtype}, {strides})")


class Grid(types.Type):
    def __init__(self, dtype: Any, ndim: int) -> None:
        self.dtype, self.ndim = dtype, ndim
        super().__init__(f"Grid({dtype}, {ndim})")


@register_model(Memory)
class _MemoryModel(models.PointerModel):
    pass


@register_model(Grid)
class _GridModel(models.StructModel):
    def __init__(self, manager: Any, grid: Grid) -> None:
        strides = [(f"stride{axis}", types.int64) for axis in range(grid.ndim)]
        super().__init__(manager, grid, [("data", types.CPointer(grid.dtype)), *strides])


def cell(builder: ir.IRBuilder, table: ir.Value, position: ir.Value | int) -> ir.Value:
    return builder.gep(table, [WORD(position) if isinstance(position, int) else position], inbounds=True)


@intrinsic
def view(typing: Any, memory: Any, sizes: Any, first: Any) -> Any:
    """A grid whose origin and unknown strides stand in `sizes`, from `first` on."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        # The C library's copy can be five times slower than a plain loop on rows that are out of line.
        set.add(builder.function.attributes, '"no-builtin-memcpy"')
        data, table, position = args
        cells = (cell(builder, table, builder.add(position, WORD(k))) for k in itertools.count())
        numbers = map(builder.load, cells)
        data = builder.gep(data, [next(numbers)])
        strides = [next(numbers) if stride is None else WORD(stride) for stride in memory.strides]
        return cgutils.make_anonymous_struct(builder, [data, *strides])

    return Grid(memory.dtype, len(memory.strides))(memory, sizes, types.int64), lower


@intrinsic
def grid(typing: Any, dtype: Any, address: Any, strides: Any) -> Any:
    """A grid at an address that is held as an integer."""
    element, ndim = dtype.instance_type, len(strides)

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        data = builder.inttoptr(args[1], context.get_value_type(types.CPointer(element)))
        return cgutils.make_anonymous_struct(builder, [data, *cgutils.unpack_tuple(builder, args[2], ndim)])

    return Grid(element, ndim)(dtype, types.int64, _indices(ndim)), lower


def _indices(ndim: int) -> Any:
    return types.Tuple([types.int64] * ndim)


def key_type(ndim: int) -> Any:
    return types.int64 if ndim == 1 else _indices(ndim)


@infer_global(operator.getitem)
class _Load(AbstractTemplate):
    def generic(self, args: Any, keywords: Any) -> Any:
        return (
            signature(args[0].dtype, args[0], key_type(args[0].ndim)) if isinstance(args[0], Grid) else None
        )


@infer_global(operator.setitem)
class _Store(AbstractTemplate):
    def generic(self, args: Any, keywords: Any) -> Any:
        return (
            signature(types.none, args[0], key_type(args[0].ndim), args[0].dtype)
            if isinstance(args[0], Grid)
            else None
        )


def element_address(builder: ir.IRBuilder, ndim: int, value: ir.Value, key: ir.Value) -> ir.Value:
    offset = WORD(0)
    for axis, index in enumerate([key] if ndim == 1 else cgutils.unpack_tuple(builder, key, ndim)):
        step = builder.mul(index, builder.extract_value(value, axis + 1), flags=["nsw"])
        offset = builder.add(offset, step, flags=["nsw"])
    return builder.gep(builder.extract_value(value, 0), [offset])


@lower_builtin(operator.getitem, Grid, types.Any)
def _load(context: Any, builder: ir.IRBuilder, types_: Any, args: Any) -> ir.Value:
    kind = types_.args[0]
    return context.unpack_value(builder, kind.dtype, element_address(builder, kind.ndim, *args))


@lower_builtin(operator.setitem, Grid, types.Any, types.Any)
def _store(context: Any, builder: ir.IRBuilder, types_: Any, args: Any) -> ir.Value:
    kind = types_.args[0]
    context.pack_value(builder, kind.dtype, args[2], element_address(builder, kind.ndim, *args[:2]))
    return context.get_dummy_value()


def _typed_cell(
    context: Any, builder: ir.IRBuilder, table: ir.Value, position: ir.Value | int, kind: Any
) -> ir.Value:
    return builder.bitcast(cell(builder, table, position), context.get_value_type(types.CPointer(kind)))


def _placed(kinds: Any) -> Iterator[tuple[int, Any]]:
    """Each type with its first cell. A complex128 takes two."""
    return zip(
        itertools.accumulate((1 + (kind == types.complex128) for kind in kinds), initial=0),
        kinds,
        strict=False,
    )


def read_cells(context: Any, builder: ir.IRBuilder, table: ir.Value, kinds: Any) -> list[ir.Value]:
    return [
        context.unpack_value(builder, kind, _typed_cell(context, builder, table, k, kind))
        for k, kind in _placed(kinds)
    ]


def write_cells(context: Any, builder: ir.IRBuilder, table: ir.Value, kinds: Any, values: Any) -> None:
    for (k, kind), value in zip(_placed(kinds), values, strict=True):
        context.pack_value(builder, kind, value, _typed_cell(context, builder, table, k, kind))


@intrinsic(prefer_literal=True)
def read(typing: Any, table: Any, first: Any, layout: Any) -> Any:
    """A tuple from consecutive 8-byte cells. `layout` has one of NumPy's type codes for each."""
    if not isinstance(layout, types.StringLiteral):
        return None
    kinds = [SCALARS[code] for code in layout.literal_value]

    def lower(context: Any, builder: ir.IRBuilder, types_: Any, args: Any) -> ir.Value:
        values = read_cells(context, builder, cell(builder, args[0], args[1]), kinds)
        return context.make_tuple(builder, types_.return_type, values)

    return types.Tuple(kinds)(table, types.int64, layout), lower


@intrinsic
def write(typing: Any, table: Any, values: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        write_cells(context, builder, args[0], values, cgutils.unpack_tuple(builder, args[1]))

    return types.none(table, values), lower


@intrinsic
def at(typing: Any, address: Any) -> Any:
    return Table(types.int64), lambda context, builder, _, args: builder.inttoptr(args[0], WORD.as_pointer())


@intrinsic
def address_of(typing: Any, table: Any) -> Any:
    return types.int64(table), lambda context, builder, _, args: builder.ptrtoint(args[0], WORD)


@intrinsic
def past(typing: Any, table: Any, cells: Any) -> Any:
    return Table(table, types.int64), lambda context, builder, _, args: cell(builder, *args)


@intrinsic
def move_bytes(typing: Any, destination: Any, source: Any, count: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        cgutils.raw_memcpy(builder, *(builder.inttoptr(a, cgutils.voidptr_t) for a in args[:2]), args[2], 1)

    return types.none(*[types.int64] * 3), lower


NAMES = {"Memory": Memory, "Table": Table, "view": view, "grid": grid, "read": read, "write": write}
