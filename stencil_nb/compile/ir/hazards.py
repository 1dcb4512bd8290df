"""Which operations of a captured program can raise each floating-point error, and how far its signs hold."""

from collections.abc import Collection, Iterator

from stencil_nb.compile.errors import Span
from stencil_nb.compile.float_errors import NO_ERROR, FloatError
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.overlap import may_overlap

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
_INVALID_ON_INFINITIES = ("add", "subtract", "multiply", "sin", "cos", "tan")
INTEGER_DIVISIONS = ("floor_divide", "remainder", "fmod")
_KEEP_NAN_QUIETLY = (
    *("add", "subtract", "multiply", "divide", "square", "sqrt", "reciprocal", "negative", "positive"),
    *("absolute", "fabs", "conjugate", "real", "imag", "complex", "cast"),
)
"""The others may compare, and a comparison with NaN raises a flag that NumPy clears."""
_KEEP_NAN = (
    "exp",
    "exp2",
    "expm1",
    "log",
    "log2",
    "log10",
    "log1p",
    "sin",
    "cos",
    "tan",
    "sinh",
    "cosh",
    "tanh",
)

Source = tuple[str, Span]
"""An operation as NumPy names it in a warning, and its line."""


def _errors_of(op: ir.Op) -> FloatError:
    """What it can raise on finite operands."""
    source = op.args[-1].dtype
    if source.kind not in "fc":
        return _DIVIDE if op.name in INTEGER_DIVISIONS else NO_ERROR
    if op.name == "cast":
        if op.dtype.kind in "iu":
            return _INVALID
        return _OVERFLOW if op.dtype.kind in "fc" and op.dtype.itemsize < source.itemsize else NO_ERROR
    errors = _FROM_FINITE_OPERANDS.get(op.name, NO_ERROR)
    is_by_a_constant = op.name == "divide" and isinstance(op.args[1], ir.Const) and op.args[1].value
    return errors & _OVERFLOW if is_by_a_constant else errors


def may_wrap(op: ir.Op) -> bool:
    """Of integers. A small literal takes centuries to carry 64 bits to their limit."""
    is_a_step = op.dtype == ir.INT and op.name != "multiply" and isinstance(op.args[-1], ir.Const)
    return op.dtype.kind in "iu" and op.name in ("add", "subtract", "multiply") and not is_a_step


def _operations(program: ir.Program) -> Iterator[tuple[ir.Op, ir.Assign | ir.Reduce | ir.Let]]:
    for statement in walk.statements(program.body):
        if isinstance(statement, ir.Assign | ir.Reduce | ir.Let) and statement.spans:
            parts = walk.subexpressions(statement.value)
            if isinstance(statement, ir.Reduce):
                parts.append(ir.Op(statement.op, (statement.value,) * 2, statement.value.dtype))
            yield from ((part, statement) for part in parts if isinstance(part, ir.Op))


def overwrites_results(program: ir.Program) -> bool:
    """Whether one iteration may store a value, and then replace it by one that does not depend on it."""
    step = list(walk.statements(program.loop.body if program.loop else program.body))
    if any(isinstance(statement, ir.Loop) for statement in step):
        return True
    computed: dict[ir.Buffer, set[tuple[ir.Access, ir.Shape]]] = {}
    for store in (statement for statement in step if isinstance(statement, ir.Assign)):
        earlier = computed.setdefault(store.target.buffer, set())
        if store.target not in walk.loads(store.value) and any(
            may_overlap(target, shape, store.target, store.shape) for target, shape in earlier
        ):
            return True
        if not isinstance(store.value, ir.Const):
            earlier.add((store.target, store.shape))
    return False


class Hazards:
    def __init__(
        self,
        captured: ir.Program,
        optimised: ir.Program,
        numpy_scalars: Collection[ir.Var],
        has_masks: bool,
        silent: Collection[ir.Buffer] = (),
    ) -> None:
        """Scalars other than `numpy_scalars` are Python's own, which never warn. Nor do `silent` stores."""
        self.sources: dict[FloatError, dict[Source, None]] = {_DIVIDE: {}, _OVERFLOW: {}, _INVALID: {}}
        self.on_infinities: dict[Source, None] = {}
        """The further operations that are invalid on an infinity."""
        on_floats = []
        for op, statement in _operations(captured):
            is_scalar, is_on_floats = isinstance(statement, ir.Let), op.args[-1].dtype.kind in "fc"
            on_floats += [op] * is_on_floats
            if isinstance(statement, ir.Let) and statement.variable not in numpy_scalars:
                continue
            if isinstance(statement, ir.Assign) and statement.target.buffer in silent:
                continue
            is_operator = is_scalar and op.name in ("add", "subtract", "multiply", "divide")
            source = f"scalar {op.name}" if is_operator else op.name, statement.spans[-1]
            errors = _errors_of(op) | _OVERFLOW if is_scalar and may_wrap(op) else _errors_of(op)
            for kind in errors:
                self.sources[kind][source] = None
            if is_on_floats and op.name in _INVALID_ON_INFINITIES:
                self.on_infinities[source] = None
        calls = {(c.routine.name.removeprefix("np."), c.spans[-1]): None for c in walk.calls(captured.body)}
        self.sources[_OVERFLOW] |= calls
        self.on_infinities |= calls
        self.can_warn = bool(self.on_infinities) or any(self.sources.values())
        self.is_predicated = has_masks or any(isinstance(s, ir.If) for s in walk.statements(captured.body))
        """Elements that a mask or a branch rules out may be computed too, and raise flags."""
        self.compares = any(op.name not in _KEEP_NAN_QUIETLY for op in on_floats)
        self.may_drop_nan = any(op.name not in (*_KEEP_NAN_QUIETLY, *_KEEP_NAN) for op in on_floats)
        """As `np.where` does. Otherwise the arrays bear out each true flag for an invalid value."""
        # Only once scalars are inlined and index loops are array statements does an operand show its origin.
        with_poles = (op for op, _ in _operations(optimised) if _errors_of(op) not in _OVERFLOW)
        self.has_poles = any(walk.loads(op.args[-1]) for op in with_poles)
        """Ordinary data can raise a flag, as a zero does in a divisor."""
        self.absorbs = self.compares or self.has_poles or any(op.dtype.kind not in "fc" for op in on_floats)
        self.absorbs |= bool(calls)
        """An infinity or a NaN can vanish again, so that finite results prove nothing."""
