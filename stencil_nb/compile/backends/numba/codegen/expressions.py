"""Python source for scalar expressions, shared by the kernels and the driver."""

import contextlib
from collections.abc import Callable, Hashable, Iterable

import numpy as np

from stencil_nb.compile.backends.numba.llvm.arithmetic import OPERATIONS
from stencil_nb.compile.backends.numba.llvm.complex_numbers import ON_COMPLEX
from stencil_nb.compile.backends.numba.llvm.vector_math import FORMULAS
from stencil_nb.compile.backends.printer import (
    ATOM,
    BOOLEAN_INFIX,
    UNARY,
    Text,
    Writer,
    bound,
    call,
    changes_nothing,
    infix,
)
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.cost import is_costly
from stencil_nb.compile.ir.footprint import masked_store
from stencil_nb.compile.ir.printing import INFIX


def type_name(dtype: np.dtype) -> str:
    return "boolean" if dtype == ir.BOOL else dtype.name


def struct_code(dtype: np.dtype) -> str:
    if dtype.kind in "bfc":
        return dtype.char
    return {"i": "bhiq", "u": "BHIQ"}[dtype.kind][dtype.itemsize.bit_length() - 1]


def code_of(key: Hashable) -> str:
    """NumPy's type code for an entry of a table. All but scalars are addresses or sizes."""
    return struct_code(key.dtype) if isinstance(key, ir.Var) else "q"


def cells_of(keys: Iterable[Hashable]) -> int:
    return sum(1 + (code_of(key) == "D") for key in keys)


class Code(Writer):
    def constant(self, constant: ir.Const) -> Text:
        return _constant(constant)

    def operation(self, op: ir.Op, args: list[Text]) -> Text:
        return operation(op, args)

    def store(
        self, statement: ir.Assign, element: Callable[[ir.Access | ir.Position], str], has_other_writers: bool
    ) -> None:
        """Storing an old value again is faster than a masked store, but could undo another thread's write."""
        value = statement.value
        with contextlib.ExitStack() as stack:
            if has_other_writers and (masked := masked_store(statement)):
                stack.enter_context(self.under(f"if {self.expression(masked[0], element)}"))
                value = masked[1]
            text = self.expression(value, element)
            self.add(f"{element(statement.target)} = {text}")


def _constant(constant: ir.Const) -> Text:
    text = repr(constant.value)
    if constant.dtype in (ir.BOOL, ir.INT, ir.FLOAT):
        return text, UNARY if text.startswith("-") else ATOM
    return f"{type_name(constant.dtype)}({text})", ATOM


def _varies_along_an_axis(op: ir.Op, lanes: ir.Var | None) -> bool:
    """A single value gains nothing from vectors, and with the C library it equals that of `math`."""
    parts = (part for part in walk.subexpressions(op) if isinstance(part, ir.Access | ir.Position))
    return any(isinstance(atom, ir.Axis) or atom is lanes for part in parts for atom in part.atoms())


def operation(op: ir.Op, args: list[Text], lanes: ir.Var | None = None) -> Text:
    """Nothing is promoted in the source, so every cast is explicit. `lanes` is the counter of a vector loop."""
    name, kind = op.name, op.args[-1].dtype.kind
    if name in ("real", "imag"):
        return f"{bound(args[0], ATOM)}.{name}", ATOM
    if name == "complex":
        return call(type_name(op.dtype), [call(name, args)])
    if kind == "c" and name in ("add", "subtract", "multiply", "divide"):
        return infix(INFIX[name], *args)
    if kind == "c" and name not in ("cast", "positive"):
        return call(name if name in ON_COMPLEX else f"np.{name}", args)
    if name == "cast":
        if op.dtype == ir.BOOL:
            return infix("!=", args[0], _constant(ir.Const(0.0 if kind == "f" else 0, op.args[0].dtype)))
        if kind == "f" and op.dtype.kind in "iu":
            return f"truncate({args[0][0]}, {type_name(op.dtype)})", ATOM
        return f"{type_name(op.dtype)}({args[0][0]})", ATOM
    if changes_nothing(op):
        return args[0]
    if kind == "b" and name in BOOLEAN_INFIX:
        return infix(BOOLEAN_INFIX[name], *args)
    if kind == "b" and name in ("invert", "logical_not"):
        return f"(not {args[0][0]})", ATOM
    if name in INFIX and (kind == "f" or op.dtype == ir.BOOL):
        return infix(INFIX[name], *args)
    if kind == "f" and name == "negative":
        return f"-{bound(args[0], ATOM)}", UNARY
    if kind == "f" and name == "where" and any(map(is_costly, walk.subexpressions(*op.args[1:]))):
        return call("blend", args)
    if name in OPERATIONS and (kind, name) != ("f", "power"):
        return call(name, args)
    if _varies_along_an_axis(op, lanes):
        return call(name if name in FORMULAS else f"np.{name}", args)
    return call(f"{'libm' if op.dtype == ir.FLOAT else 'np'}.{name}", args)
