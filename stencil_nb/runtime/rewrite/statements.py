"""Rewrite statements. Each is offered with those after it, and is taken apart if the offer is declined.

To take a statement apart is to give each load, operation and store a site of its own, in Python's order of
evaluation. `u[i] += x` becomes: keep `u` and `i` in the frame's temporaries, load, add in place, and store.
"""

import ast
import itertools
from typing import Any

from stencil_nb.compile.capture.state.scopes import BROKE, CONTINUED, RETURNED
from stencil_nb.runtime.dispatch.syntax import is_docstring, is_output, jumps, mentions, temporaries
from stencil_nb.runtime.rewrite.expressions import ExpressionRewriter
from stencil_nb.runtime.rewrite.site_table import Detail, Operation, SiteTable
from stencil_nb.runtime.rewrite.templates import changed, map_children

_ASSIGNMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign)
_SIMPLE = (*_ASSIGNMENTS, ast.Expr, ast.Return, ast.Assert, ast.Break, ast.Continue, ast.Pass)
_IN_PLACE: dict[type, str] = {ast.Mult: "imul", ast.Div: "itruediv", ast.MatMult: "imatmul"}
_JUMPS = {
    ast.Return: (RETURNED, "return F.take()"),
    ast.Break: (BROKE, "break"),
    ast.Continue: (CONTINUED, "continue"),
}

_FOR = """
for F.is_plain in F.iterations(HEAD):
    if F.is_plain:
        for TARGET in F.take():
            PLAIN
        else:
            continue
        break
    TARGET = F.take()
    BODY
else:
    RETURNS
    if not F.must_jump(BROKE):
        ELSE
"""
_WHILE = """
while F.try_lap() or (F.take() if F.try_test() else HEAD):
    if F.is_plain:
        for F.ticket in F.take():
            if not TEST:
                F.fail_test()
                break
            PLAIN
        else:
            continue
        if F.is_plain:
            break
        continue
    if F.try_iterations():
        RETURNS
        if F.must_jump(BROKE):
            break
        continue
    BODY
else:
    ELSE
"""
_STORE = """
if not F.try_operation(N, VALUE, CONTAINER, KEY):
    F.take()[F.take()] = F.take()
    F.finish(F.pending, None)
"""
_SET = """
if F.try_property(N, VALUE, OWNER):
    F.take()(F.take())
else:
    TARGET = F.take()
    F.finish(F.pending, None)
"""


class Rewriter(ExpressionRewriter):
    def __init__(self, table: SiteTable, detail: Detail) -> None:
        super().__init__(table, detail)
        self._dead = table.private_names
        self._mentions = mentions(())
        self._slots = itertools.count()

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for offered, group in itertools.groupby(body, self._is_offered):
            run = list(group)
            if offered:
                numbers = [self.site(run[k:], dead=self._dead) for k in range(len(run))]
                result += itertools.chain.from_iterable(map(self._offer, numbers, run))
            else:
                result += itertools.chain.from_iterable(map(self._statement, run))
        return result

    def function_body(self, body: list[ast.stmt]) -> list[ast.stmt]:
        self._mentions = mentions(body)
        return self.block(body)

    def iterated(self, node: ast.For) -> ast.expr:
        return self._iterable(node.iter)

    def _iterable(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Call(ast.Name("enumerate" | "zip") as function, parts, []) if not any(
                isinstance(part, ast.Starred) for part in parts
            ):
                return self.fill_expression(
                    "F.iterator(E, PARTS)", node, E=function, PARTS=[*map(self._iterable, parts)]
                )
        return self.whole(node)

    def _is_offered(self, statement: ast.stmt) -> bool:
        may_compile = isinstance(statement, (*_SIMPLE, ast.If, ast.For))
        return (
            self.detail > Detail.LOOPS
            and may_compile
            and not (is_docstring(statement) or is_output(statement))
        )

    def _offer(self, number: int, node: ast.stmt) -> list[ast.stmt]:
        body = self._statement(node)
        if isinstance(node, _SIMPLE) and self.detail is Detail.OPERATIONS:
            body = self.fill(
                "if F.runs_as_written: BODY\nelse: PARTS", node, BODY=body, PARTS=self._in_parts(node)
            )
        leaving = self._jump(node, jumps(node))
        return self.fill("if F.needs_python(N): BODY\nelse: JUMPS", node, N=number, BODY=body, JUMPS=leaving)

    def _jump(self, at: ast.stmt, kinds: set[type]) -> list[ast.stmt]:
        taken = [_JUMPS[kind] for kind in _JUMPS if kind in kinds]
        return [s for flag, text in taken for s in self.fill(f"if F.must_jump(FLAG): {text}", at, FLAG=flag)]

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        """With its blocks rewritten. A simple statement stays whole."""
        match node:
            case ast.For() | ast.While():
                return self._loop(node)
            case ast.Expr(value) if is_output(node):
                return [changed(node, value=self.as_written(value, "exempt_callee"))]
            case ast.Assign() | ast.AugAssign() | ast.AnnAssign() if node.value:
                return [changed(node, value=self.as_written(node.value))]
            case ast.Expr() | ast.Return() | ast.Assert():
                return [map_children(node, self.as_written)]
            case ast.If():
                return [self._compound(node)]
            case ast.With() | ast.Try() | ast.TryStar() | ast.Match():
                # A function's variables outlive a `return` in here.
                outer, self._dead = self._dead, frozenset()
                rewritten = self._compound(node)
                self._dead = outer
                return [rewritten]
        return [node]

    def _compound(self, node: Any) -> Any:
        fields: dict[str, Any] = {}
        for name, value in ast.iter_fields(node):
            if isinstance(value, ast.expr):
                fields[name] = self.whole(value)
            elif name in ("body", "orelse", "finalbody"):
                fields[name] = self.block(value)
            elif name in ("handlers", "cases"):
                fields[name] = [self._compound(clause) for clause in value]
            elif name == "items":
                fields[name] = [map_children(item, self.whole) for item in value]
        return changed(node, **fields)

    def _loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        dead = self.table.private_names & temporaries(node, self._mentions)
        number, outer = self.site([node], is_loop=True, dead=dead), self.counters
        if isinstance(node, ast.For):
            text, at, parts = _FOR, node.iter, {"TARGET": node.target, "HEAD": self.iterated(node)}
            self.counters |= frozenset(mentions([node.target]))
        else:
            text, at, parts = _WHILE, node.test, {"HEAD": self.whole(node.test), "TEST": node.test}
        body = self.block(node.body)
        self.counters = outer
        otherwise = self.block(node.orelse) or self.fill("pass", node)
        returns = self._jump(node, jumps(node) & {ast.Return})
        plain = node.body if self.table.sites[number].has_plain_form else self.fill("pass", node)
        loop = self.fill(
            text, at, **parts, BODY=body, PLAIN=plain, RETURNS=returns, BROKE=BROKE, ELSE=otherwise
        )
        return self.fill("with F.loop(N): LOOP", at, N=number, LOOP=loop)

    def _in_parts(self, node: ast.stmt) -> list[ast.stmt]:
        """A simple statement that has been declined as a whole."""
        match node:
            case ast.Assign(targets, value):
                return self._assign(targets, self.expression(value), node)
            case ast.AugAssign():
                return self._augment(node)
            case ast.AnnAssign(value=value):
                return [changed(node, value=value and self.expression(value))]
        return [map_children(node, self.expression)]

    def _hold(self, at: ast.AST) -> tuple[ast.expr, ast.expr, ast.expr]:
        """A slot for an intermediate value: to store, to load, and to load for the last time."""
        number = next(self._slots)
        load = self.fill_expression("F.temporaries[N]", at, N=number)
        return (
            changed(load, ctx=ast.Store()),
            load,
            self.fill_expression("F.temporaries.pop(N)", at, N=number),
        )

    def _assign(self, targets: list[ast.expr], value: ast.expr, at: ast.stmt) -> list[ast.stmt]:
        nodes = (node for target in targets for node in ast.walk(target))
        match targets:
            case _ if not any(isinstance(node, ast.Subscript | ast.Attribute) for node in nodes):
                pass
            case [ast.Subscript(container, key)]:
                return self._store(value, self.expression(container), self.key(key), at)
            case [ast.Attribute(owner) as target]:
                return self._set(value, self.expression(owner), target)
            case [ast.Tuple(parts) | ast.List(parts) as target]:
                slots, after = [], []
                for part in parts:
                    store, _, take = self._hold(at)
                    slots.append(changed(part, value=store) if isinstance(part, ast.Starred) else store)
                    after += self._assign([part.value if isinstance(part, ast.Starred) else part], take, at)
                return self.fill("T = V", at, T=changed(target, elts=slots), V=value) + after
            case [*others, last] if others:
                store, load, take = self._hold(at)
                each = [statement for target in others for statement in self._assign([target], load, at)]
                return self.fill("T = V", at, T=store, V=value) + each + self._assign([last], take, at)
        return [ast.copy_location(ast.Assign(targets, value), at)]

    def _store(self, value: ast.expr, container: ast.expr, key: ast.expr, at: ast.stmt) -> list[ast.stmt]:
        number = self.table.add_operation(Operation.STORE, self.fill("operand_1[operand_2] = operand_0", at))
        return self.fill(_STORE, at, N=number, VALUE=value, CONTAINER=container, KEY=key)

    def _set(self, value: ast.expr, owner: ast.expr, at: ast.Attribute) -> list[ast.stmt]:
        number = self.table.add_attribute(at.attr, self.fill("pass", at))
        target = changed(at, value=self.fill_expression("F.take()", at))
        return self.fill(_SET, at, N=number, VALUE=value, OWNER=owner, TARGET=target)

    def _augment(self, node: ast.AugAssign) -> list[ast.stmt]:
        def updated(current: ast.expr) -> ast.expr:
            target, value = (self.fill_expression(f"operand_{k}", node) for k in range(2))
            update = changed(node, target=changed(target, ctx=ast.Store()), value=value)
            number = self.table.add_operation(
                Operation.ARITHMETIC, [update, *self.fill("return operand_0", node)]
            )
            name = _IN_PLACE.get(type(node.op), "i" + type(node.op).__name__.lower().removeprefix("bit"))
            in_python = self.fill_expression(f"F.operator.{name}(F.take(), F.take())", node)
            return self.either(number, [current, self.expression(node.value)], in_python, node)

        match node.target:
            case ast.Subscript(container, key):
                (keep, load, take), (keep_key, load_key, take_key) = self._hold(node), self._hold(node)
                first = self.fill("T = V", node, T=keep, V=self.expression(container))
                first += self.fill("T = V", node, T=keep_key, V=self.key(key))
                value = updated(self.load(load, load_key, node.target))
                return first + self._store(value, take, take_key, node)
            case ast.Attribute(owner):
                keep, load, take = self._hold(node)
                first = self.fill("A = O", node, A=keep, O=self.expression(owner))
                return first + self._set(updated(self.attribute(load, node.target)), take, node.target)
        return self.fill("T = V", node, T=node.target, V=updated(changed(node.target, ctx=ast.Load())))
