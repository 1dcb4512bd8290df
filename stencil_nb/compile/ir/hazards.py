"""Which operations of a captured program can raise each floating-point error, and how far its signs hold."""

from collections.abc import Iterator

from stencil_nb.compile.errors import Span
from stencil_nb.compile.float_errors import NO_ERROR, FloatError
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk

_DIVIDE, _OVERFLOW, _INVALID = FloatError.DIVIDE, FloatError.OVERFLOW, FloatError.INVALID
_FROM_FINITE_OPERANDS = {
    name: errors
    for names, errors in {
        "add subtract multiply square exp exp2 expm1 sinh cosh hypot": _OVERFLOW,
        "divide floor_divide power": _DIVIDE | _OVERFLOW | _INVALID,
        "reciprocal": _DIVIDE | _OVERFLOW,
        "log log2 log10 log1p arctanh": _DIVIDE | _INVALID,
        "sqrt arcsin arccos arccosh remainder fmod": _INVALID,
    }.items()
    for name in names.split()
}
_ON_INTEGERS = dict.fromkeys(("floor_divide", "remainder", "fmod"), _DIVIDE)
_KEEP_NAN_QUIETLY = (
    *("add", "subtract", "multiply", "divide", "square", "sqrt", "reciprocal", "negative", "positive"),
    *("absolute", "fabs", "conjugate", "real", "imag", "complex", "cast"),
)
"""The others may compare, and a comparison with NaN raises a flag that NumPy clears."""


def errors_of(op: ir.Op) -> FloatError:
    """What it can raise on finite operands."""
    source = op.args[-1].dtype
    if op.name == "cast":
        is_narrowing = source.kind in "fc" and op.dtype.kind in "fc" and op.dtype.itemsize < source.itemsize
        if source.kind == "f" and op.dtype.kind in "iu":
            return _INVALID
        return _OVERFLOW if is_narrowing else NO_ERROR
    errors = _FROM_FINITE_OPERANDS.get(op.name, NO_ERROR)
    if source.kind not in "fc":
        return _ON_INTEGERS.get(op.name, NO_ERROR)
    is_by_a_constant = op.name == "divide" and isinstance(op.args[1], ir.Const) and op.args[1].value
    return errors & _OVERFLOW if is_by_a_constant else errors


def loaded_scalars(program: ir.Program) -> set[ir.Var]:
    return {
        s.variable for s in walk.statements(program.body) if isinstance(s, ir.Let) and walk.loads(s.value)
    }


def scalar_that_may_wrap(let: ir.Let, elements: set[ir.Var]) -> str:
    """The operation, if it is on NumPy's integers. Capture keeps Python's, of 64 bits, in range."""
    match let.value:
        case ir.Op("add" | "subtract" | "multiply" as name, args, dtype) if dtype.kind in "iu" and let.spans:
            if dtype != ir.INT or (name == "multiply" and not elements.isdisjoint(args)):
                return name
    return ""


def _operations(program: ir.Program) -> Iterator[tuple[ir.Op, Span]]:
    for statement in walk.statements(program.body):
        if isinstance(statement, ir.Assign | ir.Reduce | ir.Let) and statement.spans:
            parts = walk.subexpressions(statement.value)
            if isinstance(statement, ir.Reduce):
                parts.append(ir.Op(statement.op, (statement.value,) * 2, statement.value.dtype))
            yield from ((part, statement.spans[-1]) for part in parts if isinstance(part, ir.Op))


class Hazards:
    def __init__(self, captured: ir.Program, optimised: ir.Program) -> None:
        operations = list(_operations(captured))
        elements = loaded_scalars(captured)
        on_floats = [op for op, _ in operations if op.args[-1].dtype.kind in "fc"]
        self.sources: dict[FloatError, list[tuple[str, Span]]] = {
            kind: list(dict.fromkeys((op.name, span) for op, span in operations if kind & errors_of(op)))
            for kind in (_DIVIDE, _OVERFLOW, _INVALID)
        }
        for statement in walk.statements(captured.body):
            if isinstance(statement, ir.Let) and (name := scalar_that_may_wrap(statement, elements)):
                self.sources[_OVERFLOW].append((f"scalar {name}", statement.spans[-1]))
        self.is_predicated = any(op.name == "where" for op, _ in operations) or any(
            isinstance(statement, ir.If) for statement in walk.statements(captured.body)
        )
        """Elements that a mask or a branch rules out may be computed too, and raise flags."""
        self.compares = any(op.name not in _KEEP_NAN_QUIETLY for op in on_floats)
        # Only once scalars are inlined and index loops are array statements does an operand show its origin.
        on_elements = [op for op, _ in _operations(optimised) if walk.loads(op.args[-1])]
        self.has_poles = any(errors_of(op) & ~_OVERFLOW for op in on_elements)
        """Ordinary data can raise a flag, as a zero does in a divisor."""
        self.absorbs = self.compares or self.has_poles or any(op.dtype.kind not in "fc" for op in on_floats)
        """An infinity or a NaN can vanish again, so that finite results prove nothing."""
