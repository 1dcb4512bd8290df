"""Python source for scalar expressions, shared by the kernels and the driver."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from stencil_nb.compile.backends.numba.llvm.arithmetic import OPERATIONS
from stencil_nb.compile.backends.numba.llvm.complex_numbers import ON_COMPLEX, numpy_fuses_products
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

_CHEAPER_BY_A_CONSTANT = {
    "floor_divide",
    "remainder",
    "fmod",
    "power",
    "left_shift",
    "right_shift",
    "multiply",
}
_BY_PRODUCTS: dict[float, tuple[str, ...]] = {3: ("cube",), 4: ("square", "square")}
"""Powers of floats. Products are within 2 units in the last place, and ten times as fast or more."""


@functools.cache
def type_name(dtype: np.dtype) -> str:
    return "boolean" if dtype == ir.BOOL else dtype.name


def struct_code(dtype: np.dtype) -> str:
    if dtype.kind in "bfc":
        return dtype.char
    return {"i": "bhiq", "u": "BHIQ"}[dtype.kind][dtype.itemsize.bit_length() - 1]


def code_of(key: Hashable) -> str:
    """NumPy's type code for an entry of a table. All but scalars are addresses or sizes."""
    return struct_code(key.dtype) if isinstance(key, (ir.Var, ir.Const)) else "q"


def cells_of(keys: Iterable[Hashable]) -> int:
    return sum(1 + (code_of(key) == "D") for key in keys)


class Code(Writer):
    """Most constants are read from a table, so that editing one compiles nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.numbers: dict[ir.Const, str] = {}
        """The name of each constant that the text does not hold."""
        self.spells_integers = False
        """In a loop over single elements, where registers are scarce."""
        self._spelt: set[ir.Expr] = set()

    def expressions(
        self, roots: Sequence[ir.Expr], element: Callable[[ir.Access | ir.Position], str]
    ) -> list[str]:
        parts = walk.subexpressions(*roots)
        self._spelt = {op.args[1] for op in parts if isinstance(op, ir.Op) and self._is_faster_if_spelt(op)}
        return super().expressions(roots, element)

    def _is_faster_if_spelt(self, op: ir.Op) -> bool:
        """Whether LLVM finds a cheaper operation if it knows the second operand."""
        if not isinstance(second := op.args[-1], ir.Const):
            return False
        if second.dtype.kind == "f":
            return op.name == "divide" and abs(math.frexp(second.value)[0]) == 0.5
        return op.name in _CHEAPER_BY_A_CONSTANT and any(map(_is_along_an_axis, walk.subexpressions(op)))

    def constant(self, constant: ir.Const) -> Text:
        kind, size = constant.dtype.kind, abs(constant.value)
        is_lifted = size > 0 if kind == "f" else kind in "iu" and size > 1 and not self.spells_integers
        if not is_lifted or constant in self._spelt:
            return _constant(constant)
        return self.numbers.setdefault(constant, self.names.of(constant, "c")), ATOM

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


def _is_along_an_axis(part: ir.Expr, lanes: ir.Var | None = None) -> bool:
    atoms = part.atoms() if isinstance(part, (ir.Access, ir.Position)) else ()
    return any(isinstance(atom, ir.Axis) or atom is lanes for atom in atoms)


def _varies_along_an_axis(op: ir.Op, lanes: ir.Var | None) -> bool:
    """A single value gains nothing from vectors, and with the C library it equals that of `math`."""
    return any(_is_along_an_axis(part, lanes) for part in walk.subexpressions(op))


def operation(op: ir.Op, args: list[Text], lanes: ir.Var | None = None) -> Text:
    """Nothing is promoted in the source, so every cast is explicit. `lanes` is a vector loop's counter."""
    name, kind = op.name, op.args[-1].dtype.kind
    if name in ("real", "imag"):
        return f"{bound(args[0], ATOM)}.{name}", ATOM
    if name == "complex":
        return call(type_name(op.dtype), [call(name, args)])
    if kind == "c" and name in ("multiply", "square") and numpy_fuses_products():
        return call("fused_multiply", args) if name == "multiply" else call("fused_square", args)
    if kind == "c" and name in ("add", "subtract", "multiply", "divide"):
        return infix(INFIX[name], *args)
    if kind == "c" and name not in ("cast", "positive"):
        is_inline = name in ON_COMPLEX or (name == "exp" and _varies_along_an_axis(op, lanes))
        return call(name if is_inline else f"np.{name}", args)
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
        if (
            name == "power"
            and isinstance(exponent := op.args[1], ir.Const)
            and exponent.value in _BY_PRODUCTS
        ):
            return functools.reduce(lambda x, step: call(step, [x]), _BY_PRODUCTS[exponent.value], args[0])
        return call(name if name in FORMULAS else f"np.{name}", args)
    return call(f"{'libm' if op.dtype == ir.FLOAT else 'np'}.{name}", args)
