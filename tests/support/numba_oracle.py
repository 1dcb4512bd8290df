"""Compile the listing of a stage with Numba, as an oracle that shares no code with `backends/numba/llvm`.

A grid becomes a tuple of a pointer, an origin and strides, and a ufunc's name becomes Numba's own version.
"""

import ast
import functools

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

TYPES = {name: getattr(types, name) for name in ["boolean", "float32", "float64", "complex64", "complex128"]}
TYPES |= {
    f"{sign}int{bits}": getattr(types, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)
}
TABLE = types.CPointer(types.int64)


@intrinsic
def pointer(typing, dtype, address):
    kind = types.CPointer(types.uint8 if dtype.instance_type == types.boolean else dtype.instance_type)
    return kind(dtype, types.int64), lambda context, builder, _, args: builder.inttoptr(
        args[1], context.get_value_type(kind)
    )


@intrinsic
def address_of(typing, table):
    return types.int64(table), lambda context, builder, _, args: builder.ptrtoint(
        args[0], context.get_value_type(types.int64)
    )


@numba.njit
def where(condition, a, b):
    return a if condition else b


@numba.njit
def lookup(index, length):
    return index % length if -length <= index < length else 0


NAMES = {name: thing for name, thing in vars(np).items() if isinstance(thing, np.ufunc)} | TYPES
NAMES |= {
    "np": np,
    "libm": np,
    "pointer": pointer,
    "address_of": address_of,
    "vectors": range,
    "lookup": lookup,
}
NAMES |= {"where": where, "blend": where, "largest": np.maximum, "smallest": np.minimum}
NAMES["largest_magnitude"] = np.maximum
NAMES |= {"fused_multiply": np.multiply, "fused_square": np.square}
NAMES |= {
    "cube": numba.njit(lambda x: x * x * x),
    "truncate": numba.njit(lambda x, dtype: dtype(x)),
    "streamed": numba.njit(lambda grid: grid),
    "finish_streaming": numba.njit(lambda table: None),
    "fetch_ahead": numba.njit(lambda grid, key: None),
    "accumulate": numba.njit(lambda total, term: (total[0] + term, 0.0)),
    "as_complex": numba.njit(lambda total: complex(total[0], total[1])),
    "rounded": numba.njit(lambda total: total[0]),
}


def expression(text):
    return ast.parse(text, mode="eval").body


class Plain(ast.NodeTransformer):
    def __init__(self, memories):
        self.memories, self.dtypes = memories, {}

    def visit_Assign(self, node):
        match node:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Name("view"), [memory, table, first])):
                cells = (f"{table.id}[{first.value + k}]" for k in range(99))
                origin = next(cells)
                self.dtypes[name], *known = self.memories[memory.id]
                strides = [next(cells) if stride == "None" else stride for stride in known]
                node.value = expression(f"({memory.id}, {origin}, {', '.join(strides)})")
                return node
            case ast.Assign(_, ast.Call(ast.Name("read"), [table, first, layout])):
                kinds = enumerate((np.dtype(code).name for code in layout.value), first.value)
                cells = [f"pointer({kind}, address_of({table.id}) + {8 * k})[0]," for k, kind in kinds]
                node.value = expression("".join(cells))
                return node
        return self.generic_visit(node)

    def visit_Subscript(self, node):
        self.generic_visit(node)
        if (name := node.value.id) in self.dtypes:
            indices = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            steps = "".join(f" + ({ast.unparse(index)}) * {name}[{2 + k}]" for k, index in enumerate(indices))
            node.value, node.slice = expression(f"{name}[0]"), expression(f"{name}[1]{steps}")
            if isinstance(node.ctx, ast.Load):
                return ast.Call(ast.Name(self.dtypes[name]), [node], [])
        return node


@functools.cache
def compiled(source):
    (stage,) = ast.parse(source).body
    lines, memories = ["def stage(task, sizes, part, record_address):"], {}
    for number, parameter in enumerate(stage.args.kwonlyargs):
        place, kind = f"record_address + 8 * sizes[{number}]", parameter.annotation
        if isinstance(kind, ast.Call):
            dtype, *_ = memories[parameter.arg] = list(map(ast.unparse, kind.args))
            lines.append(f"{parameter.arg} = pointer({dtype}, pointer(int64, {place})[0])")
        else:
            lines.append(f"{parameter.arg} = {kind.id}(pointer({kind.id}, {place})[0])")
    lines += ast.unparse(list(map(Plain(memories).visit, stage.body))).splitlines()
    names = dict(NAMES)
    exec("\n    ".join(lines), names)
    return numba.cfunc(types.void(TABLE, TABLE, TABLE, types.int64), error_model="numpy")(names["stage"])
