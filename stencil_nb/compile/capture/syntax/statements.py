"""The interpreter, and its cases for statements.

`break`, `continue` and `return` set flags, and what follows them runs under an `if`. The IR therefore has no
jumps, which suits every back end:

    if done: break       ->       broke = done
    u += v                        if not broke: u += v
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from functools import partial, reduce

from stencil_nb.compile.capture.effects import lists, output
from stencil_nb.compile.capture.library import operators
from stencil_nb.compile.capture.objects import scalars, subscripts
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.scopes import BROKE, CONTINUED, FLAGS, RESULT, RETURNED, Scope
from stencil_nb.compile.capture.state.values import Array, Masked, Value
from stencil_nb.compile.capture.syntax import calls, consuming, for_while, joins
from stencil_nb.compile.capture.syntax.expressions import Expressions, statement_span
from stencil_nb.compile.errors import Decline, Reason, WouldRaise
from stencil_nb.compile.ir.nodes import BOOL, Expr, Op


def _fail() -> None:
    raise WouldRaise("AssertionError")


class Interpreter(Expressions):
    def __init__(self, b: Builder, scope: Scope) -> None:
        super().__init__(b, scope)
        self.lower(*FLAGS)

    def call(self, node: ast.Call) -> Value:
        return calls.call(self, node)

    def invoke(self, node: ast.AST, callee: Value, *args: Value) -> Value:
        return calls.invoke(self, node, ast.unparse(node), callee, list(args), {})

    def lower(self, *flags: str) -> None:
        """Clear these flags."""
        for flag in flags:
            self.b.write(self.scope.own(flag), self.b.guards.constant(False))

    def raised(self, *flags: str) -> bool | Expr:
        """Whether any of these flags is set."""
        truths = [scalars.truth(self.b, self.b.path.bindings[self.scope.own(flag)]) for flag in flags]
        unknown = [truth for truth in truths if not isinstance(truth, bool)]
        if True in truths or not unknown:
            return True in truths
        return reduce(lambda one, other: Op("bitwise_or", (one, other), BOOL), unknown)

    def _unless(self, flags: Sequence[str], node: ast.AST, action: Callable[[], object]) -> None:
        def go_on() -> None:
            self.lower(*flags)
            action()

        joins.branch(self.b, self.join(node, *flags), self.raised(*flags), joins.nothing, go_on)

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
        self.b.env.facts.spend()
        outer, self.b.span = self.b.span, statement_span(self.scope.filename, node)
        try:
            with self.blame(node):
                (self._execute_or_skip if self.b.mode.estimating else self._execute)(node)
        finally:
            self.b.span = outer

    def _execute_or_skip(self, node: ast.stmt) -> None:
        try:
            with self.b.tentatively():
                self._execute(node)
        except Decline:
            if isinstance(node, ast.Return):
                raise

    def _execute(self, node: ast.stmt) -> None:
        b = self.b
        match node:
            case ast.Expr() | ast.AugAssign() if lists.grow(self, node):
                pass
            case ast.Expr(ast.Call() as call) if output.show(self, call):
                pass
            case ast.Assign() if lists.store(self, node):
                pass
            case ast.Expr(value):
                self.evaluate(value)
            case ast.Assign([ast.Tuple(names) as pattern], value) if all(
                isinstance(n, ast.Name) for n in names
            ):
                self.bind(pattern, consuming.evaluate(self, value))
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
                    b, self.join(node), scalars.truth(b, self.condition(test)), joins.nothing, _fail, True
                )
            case ast.For() | ast.While():
                for_while.run(self, node)
                left = self.raised(BROKE, RETURNED) if node.orelse else True
                self.lower(BROKE)
                joins.branch(
                    b, self.join(node, "else"), left, joins.nothing, partial(self.block, node.orelse)
                )
            case ast.Return(value):
                b.write(self.scope.own(RESULT), self.evaluate(value) if value else b.guards.constant(None))
                b.write(self.scope.own(RETURNED), b.guards.constant(True))
            case ast.Break() | ast.Continue():
                flag = BROKE if isinstance(node, ast.Break) else CONTINUED
                b.write(self.scope.own(flag), b.guards.constant(True))
            case ast.FunctionDef(name) if self.scope.calls or b.loops:
                b.write(self.scope.location(b, name), self.closure(node))
            case ast.Raise():
                raise WouldRaise("an exception")
            case ast.Pass():
                pass
            case ast.Global() | ast.Nonlocal() if self.scope.is_function:
                pass
            case _:
                word = ast.unparse(node).split()[0].rstrip(":")
                raise Decline(Reason(f"`{word}` has no compiled form", "Move it out of the loop."))

    def _augment(self, node: ast.AugAssign) -> None:
        b = self.b

        def updated(current: Value) -> Value:
            return operators.operate_in_place(b, node.op, current, self.evaluate(node.value))

        match node.target:
            case ast.Subscript(container, key):
                where = self.evaluate(container), self.evaluate(key)
                result = updated(subscripts.load(b, *where))
                is_stored = (
                    isinstance(where[0], Array | Masked) and isinstance(result, Masked) and result.is_view
                )
                if not is_stored:
                    subscripts.store(b, *where, result)
            case ast.Attribute(owner) as attribute:
                holder = self.evaluate(owner)
                self.set_attribute(attribute, holder, updated(self.attribute(attribute, holder)))
            case target:
                self.bind(target, updated(self.evaluate(target)))
