"""Execute statements.

`break`, `continue` and `return` set flags, and what follows them runs under an `if`. The IR therefore
has no jumps, which suits every back end.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

from stencil_nb.compile.capture import calls, joins, loops, objects, operators, scalars
from stencil_nb.compile.capture.builder import Builder
from stencil_nb.compile.capture.expressions import Expressions, statement_span
from stencil_nb.compile.capture.scopes import BROKE, CONTINUED, FLAGS, RESULT, RETURNED, Scope
from stencil_nb.compile.capture.tape import Known
from stencil_nb.compile.capture.values import Items, Native, Value
from stencil_nb.compile.errors import Decline, WouldRaise
from stencil_nb.compile.ir.nodes import BOOL, INT, Const, Expr, Index, Op, Var

_PEELS = 2
_SHORT_RANGE = 16


def _nothing() -> None:
    pass


def _fail() -> None:
    raise WouldRaise("AssertionError")


class Interpreter(Expressions):
    def __init__(self, b: Builder, scope: Scope) -> None:
        super().__init__(b, scope)
        self._lower(*FLAGS)

    def call(self, node: ast.Call) -> Value:
        return calls.call(self, node)

    def _lower(self, *flags: str) -> None:
        for flag in flags:
            self.b.write(self.scope.own(flag), self.b.tape.constant(False))

    def raised(self, *flags: str) -> bool | Expr:
        """Whether any of these flags is set."""
        truths = [scalars.truth(self.b, self.b.path.bindings[self.scope.own(flag)]) for flag in flags]
        unknown = [truth for truth in truths if not isinstance(truth, bool)]
        if True in truths or not unknown:
            return True in truths
        return reduce(lambda one, other: Op("bitwise_or", (one, other), BOOL), unknown)

    def _unless(self, flags: Sequence[str], node: ast.AST, action: Callable[[], object]) -> None:
        def go_on() -> None:
            self._lower(*flags)
            action()

        joins.branch(self.b, self.join(node, *flags), self.raised(*flags), _nothing, go_on)

    def in_turn(self, node: ast.AST, flags: Sequence[str], actions: Sequence[Callable[[], object]]) -> None:
        """Do each action, until one of the flags is set."""
        for position, action in enumerate(actions):
            action()
            if self.raised(*flags) is not False and actions[position + 1 :]:
                self._unless(flags, node, partial(self.in_turn, node, flags, actions[position + 1 :]))
                return

    def block(self, body: Sequence[ast.stmt]) -> None:
        if body:
            self.in_turn(body[0], FLAGS, [partial(self.execute, statement) for statement in body])

    def execute(self, node: ast.stmt) -> None:
        outer, self.b.span = self.b.span, statement_span(self.scope.filename, node)
        try:
            with self.blame(node):
                self._execute(node)
        finally:
            self.b.span = outer

    def _execute(self, node: ast.stmt) -> None:
        b = self.b
        match node:
            case ast.Expr(value):
                self.evaluate(value)
            case ast.Assign(targets, value):
                result = self.evaluate(value)
                for target in targets:
                    self.bind(target, result)
            case ast.AnnAssign(ast.Name() as target, _, ast.expr() as value) if self.scope.is_function:
                self.bind(target, self.evaluate(value))
            case ast.AugAssign():
                self._augment(node)
            case ast.If(test, body, orelse):
                truth = scalars.truth(b, self.condition(test))
                joins.branch(
                    b, self.join(node), truth, partial(self.block, body), partial(self.block, orelse), True
                )
            case ast.Assert(test):
                joins.branch(
                    b, self.join(node), scalars.truth(b, self.condition(test)), _nothing, _fail, True
                )
            case ast.For() | ast.While():
                self._loop(node)
                left = self.raised(BROKE, RETURNED) if node.orelse else True
                self._lower(BROKE)
                joins.branch(b, self.join(node, "else"), left, _nothing, partial(self.block, node.orelse))
            case ast.Return(value):
                b.write(self.scope.own(RESULT), self.evaluate(value) if value else b.tape.constant(None))
                b.write(self.scope.own(RETURNED), b.tape.constant(True))
            case ast.Break() | ast.Continue():
                b.write(
                    self.scope.own(BROKE if isinstance(node, ast.Break) else CONTINUED), b.tape.constant(True)
                )
            case ast.Pass():
                pass
            case ast.Global() | ast.Nonlocal() if self.scope.is_function:
                pass
            case _:
                raise Decline(f"this kind of statement ({type(node).__name__}) has no compiled form")

    def _augment(self, node: ast.AugAssign) -> None:
        b = self.b

        def updated(current: Value) -> Value:
            return operators.operate_in_place(b, node.op, current, self.evaluate(node.value))

        match node.target:
            case ast.Subscript(container, key):
                where = self.evaluate(container), self.evaluate(key)
                objects.set_item(b, *where, updated(objects.get_item(b, *where)))
            case ast.Attribute(owner, name):
                holder = self.evaluate(owner)
                objects.set_attribute(b, holder, name, updated(objects.get_attribute(b, holder, name)))
            case target:
                self.bind(target, updated(self.evaluate(target)))

    def trip(self, node: ast.For | ast.While, item: Value) -> bool | Expr:
        """Run the body once, and say whether the loop may go on."""
        b = self.b
        if isinstance(node, ast.For):
            self.bind(node.target, item)
        self.block(node.body)
        self._lower(CONTINUED)
        left = self.raised(BROKE, RETURNED)
        if isinstance(node, ast.For):
            return not left if isinstance(left, bool) else Op("logical_not", (left,), BOOL)
        test = b.tape.constant(left) if isinstance(left, bool) else Native(b.let(left), bool)
        return scalars.truth(
            b, self.choose(node, test, lambda: b.tape.constant(False), lambda: self.condition(node.test))
        )

    def _loop(self, node: ast.For | ast.While) -> None:
        b = self.b
        if isinstance(node, ast.While):
            self._require_enclosing_loop()
            enters = scalars.truth(b, self.condition(node.test))
            again = partial(self._repeat, node, b.tape.constant(0), None, 1, _PEELS)
            joins.branch(b, self.join(node, "enter"), enters, again, _nothing)
        elif not self.is_iterator(node.iter):
            iterable = self.evaluate(node.iter)
            if isinstance(iterable, Items) and iterable.kind is range:
                self._count(node, iterable)
            else:
                self._unroll(node, objects.elements(b, iterable))
        else:
            self._unroll(node, self.iterate(node.iter))

    def _require_enclosing_loop(self) -> None:
        if not self.b.loops:
            raise Decline("an outermost loop is compiled on its own")

    def _unroll(self, node: ast.For, items: list[Value]) -> None:
        self.in_turn(node, (BROKE, RETURNED), [partial(self.trip, node, item) for item in items])

    def _count(self, node: ast.For, numbers: Items) -> None:
        b = self.b
        self._require_enclosing_loop()
        start, stop = (self._python_int(bound) for bound in numbers.parts[:2])
        try:
            with b.on(b.path.fork()) as path:
                self._count_from(node, start, stop, scalars.fixed_integer(b, numbers.parts[2]), _PEELS)
            b.follow(path)
        except Decline as decline:
            # The counter may decide the structure, as an axis or the index of a tuple does.
            known = [part for part in numbers.parts if isinstance(part, Known)]
            if len(known) < 3 or not b.tape.assume(_is_short, *known):
                raise decline from None
            self._unroll(node, objects.elements(b, numbers))

    def _python_int(self, value: Value) -> Value:
        if isinstance(value, Native):
            return scalars.to_int(self.b, value)
        assert isinstance(value, Known)
        return value if type(value.value) is int else scalars.on_host(self.b, operator.index, value)

    def _count_from(self, node: ast.For, start: Value, stop: Value, step: int, peels: int) -> None:
        enters = scalars.truth(
            self.b, operators.operate(self.b, ast.Lt() if step > 0 else ast.Gt(), start, stop)
        )
        again = partial(self._repeat, node, start, stop, step, peels)
        joins.branch(self.b, self.join(node, "enter", peels), enters, again, _nothing)

    def _repeat(
        self, node: ast.For | ast.While, start: Value, stop: Value | None, step: int, peels: int
    ) -> None:
        """One trip or more."""
        b = self.b
        try:
            with b.on(b.path.fork()) as path:
                counting = self._counting(node, start, stop, step)
                loops.capture_loop(
                    b, self.join(node, peels), counting, partial(self.trip, node, counting.counter)
                )
            b.follow(path)
        except loops.Unsettled:
            if not peels:
                raise
            go_on = self.trip(
                node, replace(start, varying=True, literal=False) if isinstance(start, Known) else start
            )

            def rest() -> None:
                self._lower(BROKE, RETURNED)
                if isinstance(node, ast.For) and stop is not None:
                    following = operators.operate(b, ast.Add(), start, b.tape.constant(step))
                    self._count_from(node, following, stop, step, peels - 1)
                else:
                    self._repeat(node, start, stop, step, peels - 1)

            joins.branch(b, self.join(node, "peel", peels), go_on, rest, _nothing)

    def _counting(
        self, node: ast.For | ast.While, start: Value, stop: Value | None, step: int
    ) -> loops.Counting:
        b = self.b
        if stop is None:
            return loops.Counting(counter_of(node, (0, 0)), Const(0, INT), None, step)
        (low, high), (least, most) = scalars.bounds(b, start), scalars.bounds(b, stop)
        counter = counter_of(node, (low, most - 1) if step > 0 else (least + 1, high))
        if not (isinstance(start, Known) and isinstance(stop, Known)):
            return loops.Counting(
                counter, scalars.expression(b, start, INT), scalars.expression(b, stop, INT), step
            )
        # The number of trips is passed even where it is a literal, so that editing it compiles nothing.
        end = b.parameter(b.tape.apply(INT.type, stop), INT, b.world.labels.get(stop.entry, "stop"))
        return loops.Counting(
            counter, b.scalar(start, INT), end, step, len(range(start.value, stop.value, step))
        )


def counter_of(node: ast.For | ast.While, bounds: tuple[int, int]) -> Native:
    name = node.target.id if isinstance(node, ast.For) and isinstance(node.target, ast.Name) else "trip"
    variable = Var(name.strip("_") or "trip", INT)
    return Native(variable, int, bounds, Index.of(variable))


def _is_short(start: int, stop: int, step: int) -> bool:
    return not range(start, stop, step)[_SHORT_RANGE:]
