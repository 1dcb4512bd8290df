"""Lower a function of the source language to the text of an LLVM module.

It has C's calling convention and returns nothing. A stage also has parameters after a `*`. Those lie in one
further table, its launch's record, at the cells that the first entries of its `sizes` name. So a stage's code
does not depend on what else its kernel takes.
"""

import ast
import functools
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stencil_nb.compile.backends.numba import support
from stencil_nb.compile.backends.numba.llvm.emitter import Emitter
from stencil_nb.compile.backends.numba.llvm.expressions import ExpressionLowering, Variable, unknown
from stencil_nb.compile.backends.numba.llvm.memory import Grid, load_at
from stencil_nb.compile.backends.numba.llvm.primitives import Memory, at, integer_in, past
from stencil_nb.compile.backends.numba.llvm.processor import Processor
from stencil_nb.compile.backends.numba.llvm.values import POINTER, Slot, Value
from stencil_nb.compile.backends.numba.llvm.vector_loops import VectorLoop
from stencil_nb.system.pacing import give_way


@functools.cache
def support_functions() -> dict[str, ast.FunctionDef]:
    folder = Path(support.__file__).parent
    paths = (path for path in sorted(folder.glob("[!_]*.py")) if path.name != "table_layout.py")
    trees = [ast.parse(path.read_bytes()) for path in paths]
    return {node.name: node for tree in trees for node in tree.body if isinstance(node, ast.FunctionDef)}


def lower(function: ast.FunctionDef, symbol: str, processor: Processor, fast_math: bool) -> str:
    lowering = _FunctionLowering(Emitter(processor, fast_math))
    parameters = lowering.take_parameters(function.args)
    lowering.steady = _set_once(function)
    lowering.block(function.body)
    return lowering.code.module(symbol, parameters)


def statements_in(node: ast.stmt) -> list[ast.stmt]:
    """At any depth."""
    found = [node]
    for statement in found:
        for field in ("body", "orelse", "finalbody"):
            found += getattr(statement, field, ())
    return found[1:]


def _targets(statement: ast.stmt) -> list[ast.Name]:
    targets = statement.targets if isinstance(statement, ast.Assign) else [getattr(statement, "target", None)]
    items = (item for target in targets for item in getattr(target, "elts", [target]))
    return [item for item in items if type(item) is ast.Name]


def _set_once(function: ast.FunctionDef) -> set[ast.expr]:
    """The targets that alone set their variable, and do so ahead of all its uses."""
    statements = statements_in(function)
    counts = Counter(target.id for statement in statements for target in _targets(statement))
    ahead = [*function.body, *(statement for statement in statements if isinstance(statement, ast.For))]
    return {target for statement in ahead for target in _targets(statement) if counts[target.id] == 1}


class _FunctionLowering(ExpressionLowering):
    def __init__(self, code: Emitter) -> None:
        super().__init__(code)
        self._main = code.main
        self.steady: set[ast.expr] = set()
        """The targets whose variables need no memory. No source reads a counter after its loop."""
        self._loop_ends: list[str] = []
        self._finally: str | None = None
        """Where a `return` goes on. A `try` has to be its function's last statement."""

    def take_parameters(self, parameters: ast.arguments) -> list[str]:
        taken: list[Value] = []
        for parameter in parameters.args:
            assert parameter.annotation
            taken.append(Value(self.code, f"%p{len(taken)}", self.expression(parameter.annotation)))
        scope: dict[str, Any] = {p.arg: value for p, value in zip(parameters.args, taken, strict=True)}
        record = Value(self.code, "%record", POINTER)
        for number, parameter in enumerate(parameters.kwonlyargs):
            place = past(record, integer_in(taken[1], number))
            match parameter.annotation:
                case ast.Call(ast.Name("Memory"), [dtype, *strides]):
                    known = tuple(map(self.expression, strides))
                    scope[parameter.arg] = Memory(self.expression(dtype), known, at(integer_in(place, 0)))
                case ast.expr() as dtype:
                    scope[parameter.arg] = load_at(place, self.expression(dtype))
        self.scope = scope
        return [str(value) for value in (*taken, *[record] * bool(parameters.kwonlyargs))]

    def inline(self, name: str, arguments: list[Any]) -> Any:
        function, outer = support_functions()[name], self.scope
        self.scope = {p.arg: given for p, given in zip(function.args.args, arguments, strict=True)}
        *body, last = function.body
        result = last.value if isinstance(last, ast.Return) else None
        self.block(body if result else function.body)
        thing = self.expression(result) if result else None
        self.scope = outer
        return thing

    def block(self, body: list[ast.stmt]) -> None:
        for statement in body:
            give_way()
            self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        main = self._main
        match node:
            case ast.Assign(targets, value):
                thing = self.expression(value)
                for target in targets:
                    self._assign(target, thing)
            case ast.AugAssign(target, op, value):
                self._assign(target, self.binary(op, self.expression(target), self.expression(value)))
            case ast.Expr(value):
                self.expression(value)
            case ast.If(test, then, otherwise):
                self._branch(self.condition(test), then, otherwise)
            case ast.While(test, body):
                self._loop(lambda: self.condition(test), body)
            case ast.For(target, ast.Call(ast.Name("range" | "vectors" as kind), arguments), body):
                *start, stop = map(self.number, arguments[:2])
                low = start[0] if start else stop.like(0)
                if kind == "vectors":
                    VectorLoop(self, node, low, stop).lower()
                else:
                    self._count(target, low, stop, self.number(arguments[2]) if arguments[2:] else 1, body)
            case ast.Try(body, [], [], last):
                self._finally = main.label()
                with main.scope():
                    self.block(body)
                main.go_on_at(self._finally)
                self._finally = None
                self.block(last)
            case ast.Break() | ast.Return(None):
                label = self._finally if isinstance(node, ast.Return) else self._loop_ends[-1]
                main.jump(label) if label else main.add("ret void")
                main.begin(main.label())
            case ast.Pass():
                pass
            case _:
                raise unknown(node)

    def _assign(self, target: ast.expr, thing: Any) -> None:
        match target:
            case ast.Name(name) if type(thing) is Grid or target in self.steady:
                self.scope[name] = thing
            case ast.Name(name):
                if name not in self.scope:
                    self.scope[name] = Variable(self.code, thing)
                self.scope[name].store(thing)
            case ast.Tuple(targets):
                for each, item in zip(targets, thing, strict=True):
                    self._assign(each, item)
            case ast.Subscript(container, key):
                grid, indices = self.element(container, key)
                grid.store(indices, thing, None)
            case _:
                raise unknown(target)

    def _branch(self, condition: Value, then: list[ast.stmt], otherwise: list[ast.stmt]) -> None:
        main = self._main
        other, after = main.label(), main.label()
        main.leave_unless(condition.name, other if otherwise else after)
        with main.scope():
            self.block(then)
        if otherwise:
            main.jump(after)
            main.begin(other)
            with main.scope():
                self.block(otherwise)
        main.go_on_at(after)

    def _loop(
        self, goes_on: Callable[[], Value], body: list[ast.stmt], begin: Callable[[], None] | None = None
    ) -> None:
        main = self._main
        again, done = main.label(), main.label()
        main.go_on_at(again)
        self._loop_ends.append(done)
        with main.scope():
            main.leave_unless(goes_on().name, done)
            if begin:
                begin()
            self.block(body)
        self._loop_ends.pop()
        main.jump(again)
        main.begin(done)

    def _count(
        self, target: ast.expr, low: Value, high: Value, step: Value | int, body: list[ast.stmt]
    ) -> None:
        counter = Slot.holding(low, 0)

        def begin() -> None:
            self._assign(target, counter.load())
            counter.store(counter.load().stepped(step))

        self._loop(lambda: counter.load() < high, body, begin)
