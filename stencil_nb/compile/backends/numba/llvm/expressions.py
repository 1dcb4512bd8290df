"""Lower expressions: operators, subscripts and calls."""

import abc
import ast
import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from stencil_nb.compile.backends import Request
from stencil_nb.compile.backends.numba.llvm import arithmetic, complex_numbers, libraries
from stencil_nb.compile.backends.numba.llvm.arithmetic import OPERATIONS
from stencil_nb.compile.backends.numba.llvm.complex_numbers import ON_COMPLEX, Complex, Number
from stencil_nb.compile.backends.numba.llvm.emitter import Emitter
from stencil_nb.compile.backends.numba.llvm.memory import Grid, Index, Lanes, Ramp, index_product, index_sum
from stencil_nb.compile.backends.numba.llvm.primitives import PRIMITIVES
from stencil_nb.compile.backends.numba.llvm.values import POINTER, Slot, Value, constant
from stencil_nb.compile.backends.numba.llvm.vector_math import FORMULAS, complex_exp
from stencil_nb.compile.backends.numba.support import table_layout
from stencil_nb.compile.ir.nodes import BOOL, FLOAT, INT

TYPES = {"boolean": BOOL, "Table": POINTER} | {np.dtype(code).name: np.dtype(code) for code in "bhiqBHIQfdFD"}
_ENUMERATIONS = vars(table_layout) | {"Request": Request}
_FUNCTIONS = OPERATIONS | FORMULAS
_ON_COMPLEX = ON_COMPLEX | {"exp": complex_exp.exp}
_LITERALS = {bool: BOOL, int: INT, float: FLOAT}
_UFUNCS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.BitAnd: "bitwise_and",
    ast.BitOr: "bitwise_or",
    ast.BitXor: "bitwise_xor",
    ast.LShift: "left_shift",
    ast.RShift: "right_shift",
}
_ON_FLOATS = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_COMPARISONS: dict[type, str] = {
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
}


class Variable:
    """One that holds a number, a table or a tuple of numbers."""

    def __init__(self, code: Emitter, like: Any) -> None:
        self._kind = type(like)
        self._slots = [Slot(code, part.dtype) for part in _parts(like)]

    def load(self) -> Any:
        if self._kind is Value:
            return self._slots[0].load()
        parts = [slot.load() for slot in self._slots]
        return Complex(*parts) if self._kind is Complex else tuple(parts)

    def store(self, thing: Any) -> None:
        for slot, part in zip(self._slots, _parts(thing), strict=True):
            slot.store(part)


def _parts(thing: Any) -> tuple[Value, ...]:
    return thing if isinstance(thing, tuple) else (thing,)


def unknown(node: ast.AST) -> NotImplementedError:
    return NotImplementedError(f"{ast.unparse(node).splitlines()[0]} has no lowering")


class ExpressionLowering(abc.ABC):
    def __init__(self, code: Emitter) -> None:
        self.code = code
        self.scope: dict[str, Any] = {}
        """A `Variable` for each name that can change, and the thing itself for any other."""
        self.lanes: Lanes | None = None
        """Inside a vector loop."""

    @abc.abstractmethod
    def inline(self, name: str, arguments: list[Any]) -> Any:
        """The result of a function that is itself written in the source language."""

    def number(self, node: ast.expr) -> Any:
        thing = self.expression(node)
        return thing.value if type(thing) is Ramp else thing

    def condition(self, node: ast.expr) -> Value:
        value: Value = self.number(node)
        return value.is_true

    def expression(self, node: ast.expr) -> Any:
        if type(node) is ast.Name:  # Half of all nodes, and a `match` is slow.
            thing = self.scope[node.id] if node.id in self.scope else TYPES[node.id]
            return thing.load() if type(thing) is Variable else thing
        match node:
            case ast.Constant(value):
                dtype = _LITERALS.get(type(value))
                return value if dtype is None else constant(self.code, cast(float, value), dtype)
            case ast.BinOp(left, op, right):
                return self.binary(op, self.expression(left), self.expression(right))
            case ast.Subscript(container, key):
                grid, indices = self.element(container, key)
                return grid.load(indices, self.lanes)
            case ast.Call(function, arguments):
                return self._call(function, [self.number(argument) for argument in arguments])
            case ast.Tuple(items):
                return tuple(map(self.expression, items))
            case ast.Attribute(owner, "real" | "imag" as part):
                return getattr(self.number(owner), part)
            case ast.Attribute(ast.Name("np"), "inf"):
                return constant(self.code, math.inf, FLOAT)
            case ast.Attribute(ast.Name(owner), member):
                return constant(self.code, getattr(_ENUMERATIONS[owner], member))
            case ast.UnaryOp(ast.USub(), operand):
                thing = self.expression(operand)
                return thing.times(constant(self.code, -1)) if type(thing) is Ramp else -thing
            case ast.UnaryOp(ast.Invert(), operand):
                return ~self.number(operand)
            case ast.UnaryOp(ast.Not(), operand):
                return ~self.condition(operand)
            case ast.Compare(first, ops, others):
                return self._compare(ops, [self.number(operand) for operand in (first, *others)])
            case ast.BoolOp(op, [first, *others]):
                return self._short_circuit(isinstance(op, ast.And), first, others)
            case ast.IfExp(test, chosen, other):
                return self._choose(test, chosen, other)
        raise unknown(node)

    def element(self, container: ast.expr, key: ast.expr) -> tuple[Grid, tuple[Index, ...]]:
        grid, index = self.expression(container), self.expression(key)
        if type(grid) is Value:
            grid = Grid(INT, grid, (constant(self.code, 1),))
        return grid, index if type(index) is tuple else (index,)

    def binary(self, op: ast.operator, a: Any, b: Any) -> Any:
        name = _UFUNCS[type(op)]
        if type(a) is Ramp or type(b) is Ramp:
            if name in ("add", "subtract"):
                return index_sum(a, b if name == "add" else index_product(b, constant(self.code, -1)))
            if name == "multiply":
                return index_product(a, b)
            a, b = (side.value if type(side) is Ramp else side for side in (a, b))
        if type(a) is tuple:
            return a + b
        if type(a) is Complex:
            return ON_COMPLEX[name](a, b)
        return self._on_floats(name, a, b) if a.is_float else OPERATIONS[name](a, b)

    def _on_floats(self, name: str, a: Value, b: Value) -> Value:
        if not self.code.fast_math:
            return a.apply(_ON_FLOATS[name], b)
        if name == "divide" and a.lanes and not b.lanes:
            name, b = "multiply", b.like(1) / b
        return a.apply(f"{_ON_FLOATS[name]} contract arcp reassoc", b)

    def _compare(self, ops: list[ast.cmpop], operands: list[Number]) -> Value:
        tests = []
        for op, a, b in zip(ops, operands, operands[1:], strict=False):
            if isinstance(a, Value) and isinstance(b, Value):
                tests.append(a.compare(_COMPARISONS[type(op)], b))
            else:
                tests.append(ON_COMPLEX["equal" if isinstance(op, ast.Eq) else "not_equal"](a, b).real)
        return tests[0] if len(tests) == 1 else tests[0] & tests[1]

    def _short_circuit(self, is_and: bool, first: ast.expr, others: list[ast.expr]) -> Value:
        result = Slot.holding(self.condition(first), 0)
        for other in others:
            with self.code.main.when((result.load() if is_and else ~result.load()).name):
                result.store(self.condition(other))
        return result.load()

    def _choose(self, test: ast.expr, chosen: ast.expr, other: ast.expr) -> Any:
        """Only the chosen side is evaluated, since the other may read through a null address."""
        holds = self.condition(test)
        with self.code.main.when(holds.name):
            thing = self.expression(chosen)
            result = Variable(self.code, thing)
            result.store(thing)
        with self.code.main.when((~holds).name):
            result.store(self.expression(other))
        return result.load()

    def _call(self, function: ast.expr, arguments: list[Any]) -> Any:
        match function:
            case ast.Name(name) if name in TYPES:
                return complex_numbers.cast(arguments[0], TYPES[name])
            case ast.Name(name) if name in _FUNCTIONS or name in ON_COMPLEX:
                return (_ON_COMPLEX if type(arguments[-1]) is Complex else _FUNCTIONS)[name](*arguments)
            case ast.Name(name):
                return PRIMITIVES[name](*arguments) if name in PRIMITIVES else self.inline(name, arguments)
            case ast.Attribute(ast.Name("np"), name):
                return libraries.call_numpy(name, *arguments)
            case ast.Attribute(ast.Name("libm"), name):
                return libraries.call_c(name, *arguments)
        raise unknown(function)

    def combiner(self, step: ast.expr) -> tuple[Callable[[Value, Value], Value], str]:
        """The operation of a reduction's step, such as `add(total, x)` or `total | x`, and its name."""
        match step:
            case ast.Call(ast.Name(name)):
                return arithmetic.OPERATIONS[name], name
            case ast.BinOp(op=op):
                return arithmetic.OPERATIONS[_UFUNCS[type(op)]], _UFUNCS[type(op)]
        raise unknown(step)
