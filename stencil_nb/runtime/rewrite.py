"""Rewrite a syntax tree so that its code is offered to the compiler before Python runs it.

Each statement is offered together with those after it. If it is declined, Python runs a form of it in
which each subexpression is offered, and failing that each single operation, on the values that Python has
computed for its operands. So only what has no compiled form runs in NumPy, and in its own order.
"""

import ast
import copy
import enum
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from stencil_nb.compile.capture.region import Region
from stencil_nb.compile.capture.scopes import BROKE, CONTINUED, RETURNED
from stencil_nb.runtime.sites import Site

FRAME = "_stencil_frame"

_SIMPLE = (
    ast.Assign,
    ast.AugAssign,
    ast.AnnAssign,
    ast.Expr,
    ast.Return,
    ast.Assert,
    ast.Break,
    ast.Continue,
    ast.Pass,
)
_OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_IN_PLACE = {ast.Mult: "imul", ast.Div: "itruediv", ast.MatMult: "imatmul"}


class Operation(enum.Enum):
    ARITHMETIC = enum.auto()
    LOAD = enum.auto()
    STORE = enum.auto()
    CALL = enum.auto()


@dataclass
class Script:
    """The sites of one rewritten cell or function. The rewritten code knows them by number."""

    filename: str
    cell_names: list[str] | None = None
    dead_on_return: frozenset[str] = frozenset()
    sites: list[Site] = field(default_factory=list)
    operations: dict[int, Operation] = field(default_factory=dict)
    callees: dict[int, str] = field(default_factory=dict)


@functools.cache
def _template(text: str) -> list[ast.stmt]:
    return ast.parse(text).body


def fill(text: str, at: ast.AST, **parts: Any) -> list[ast.stmt]:
    """Statements from a template in which `F` is the frame and other capital names stand for `parts`."""

    def build(node: Any) -> Any:
        if isinstance(node, list):
            return [
                item for each in map(build, node) for item in (each if isinstance(each, list) else [each])
            ]
        if not isinstance(node, ast.AST):
            return node
        name = node.value if isinstance(node, ast.Expr) else node
        if (
            isinstance(name, ast.Name)
            and name.id in parts
            and (name is node or isinstance(parts[name.id], list))
        ):
            part = parts[name.id]
            return part if isinstance(part, ast.AST | list) else ast.copy_location(ast.Constant(part), at)
        if isinstance(node, ast.Name) and node.id == "F":
            return ast.copy_location(ast.Name(FRAME, ast.Load()), at)
        return ast.copy_location(
            type(node)(**{key: build(value) for key, value in ast.iter_fields(node)}), at
        )

    return build(_template(text))  # type: ignore[no-any-return]


def _fill(text: str, at: ast.AST, **parts: Any) -> ast.expr:
    (statement,) = fill(text, at, **parts)
    assert isinstance(statement, ast.Expr)
    return statement.value


def _changed(node: Any, **fields: Any) -> Any:
    """A shallow copy: the compiler keeps the original tree."""
    node = copy.copy(node)
    vars(node).update(fields)
    return node


def _jumps(node: ast.AST, in_loop: bool = False) -> set[type]:
    """The kinds of jump that can leave a statement."""
    if isinstance(node, ast.Return) or (isinstance(node, ast.Break | ast.Continue) and not in_loop):
        return {type(node)}
    body = node.body if isinstance(node, ast.For | ast.While) else []
    children = () if isinstance(node, (*_SCOPES, ast.expr)) else ast.iter_child_nodes(node)
    return set().union(*(_jumps(child, in_loop or child in body) for child in children))


def is_output(statement: ast.stmt) -> bool:
    """Printing and appending run in Python, with their arguments, and are not fallbacks."""
    match statement:
        case ast.Expr(ast.Call(ast.Name("print" | "display") | ast.Attribute(_, "append"))):
            return True
    return False


class Rewriter:
    def __init__(self, script: Script, offers: bool) -> None:
        """Without `offers`, only loops and calls are watched."""
        self._script = script
        self._offers = offers
        self._counters: frozenset[str] = frozenset()
        self._guarded = False
        """Inside `try` or `with`, where a function's variables outlive a `return`."""
        self._held = itertools.count()

    def _site(self, statements: Sequence[ast.stmt], is_loop: bool = False, returns: bool = False) -> int:
        script = self._script
        dead = script.dead_on_return if returns and not self._guarded else frozenset()
        script.sites.append(
            Site(Region(script.filename, statements, is_loop, script.cell_names, dead), self._counters)
        )
        return len(script.sites) - 1

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for offered, group in itertools.groupby(body, self._is_offered):
            run = list(group)
            numbers = [self._site(run[k:], returns=True) if offered else None for k in range(len(run))]
            for number, statement in zip(numbers, run, strict=True):
                rewritten = self._statement(statement)
                result += rewritten if number is None else self._offer(number, statement, rewritten)
        return result

    def _is_offered(self, statement: ast.stmt) -> bool:
        if isinstance(statement, ast.Expr) and (
            is_output(statement) or isinstance(statement.value, ast.Constant)
        ):
            return False
        return self._offers and isinstance(statement, (*_SIMPLE, ast.If, ast.For))

    def _offer(self, number: int, statement: ast.stmt, rewritten: list[ast.stmt]) -> list[ast.stmt]:
        if isinstance(statement, _SIMPLE):
            rewritten = fill("if F.plain: PLAIN\nelse: PARTS", statement, PLAIN=[statement], PARTS=rewritten)
        return fill(
            "if F.runs(N): BODY\nelse: JUMPS",
            statement,
            N=number,
            BODY=rewritten,
            JUMPS=self._jump(statement, _jumps(statement)),
        )

    def _jump(self, at: ast.stmt, kinds: set[type]) -> list[ast.stmt]:
        jumps = {
            ast.Return: (RETURNED, "return F.take()"),
            ast.Break: (BROKE, "break"),
            ast.Continue: (CONTINUED, "continue"),
        }
        return [
            s
            for kind, (flag, text) in jumps.items()
            if kind in kinds
            for s in fill(f"if F.leaves(FLAG): {text}", at, FLAG=flag)
        ]

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        match node:
            case ast.For() | ast.While():
                return self._loop(node)
            case ast.Expr(value) if is_output(node):
                return [_changed(node, value=self.watched(value))]
            case ast.Assign(targets, value) if self._offers:
                return self._assign(targets, self.expression(value), node)
            case ast.AugAssign() if self._offers:
                return self._augment(node)
            case ast.AnnAssign(value=ast.expr() as value):
                return [_changed(node, value=self.expression(value))]
            case ast.Assign(value=value) | ast.AugAssign(value=value):
                return [_changed(node, value=self.watched(value))]
            case ast.Expr() | ast.Return() | ast.Assert() | ast.If():
                return [self._parts(node)]
            case ast.With() | ast.Try() | ast.TryStar() | ast.Match():
                outer, self._guarded = self._guarded, True
                rewritten = self._parts(node)
                self._guarded = outer
                return [rewritten]
        return [node]

    def _parts(self, node: Any) -> Any:
        """A statement or clause with its blocks, clauses and expressions rewritten."""
        fields = {}
        for name, value in ast.iter_fields(node):
            if isinstance(value, ast.expr):
                fields[name] = self.expression(value)
            elif name in ("body", "orelse", "finalbody"):
                fields[name] = self.block(value)
            elif name in ("handlers", "cases"):
                fields[name] = [self._parts(clause) for clause in value]
        return _changed(node, **fields)

    def _loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        number, outer = self._site([node], is_loop=True), self._counters
        returns = self._jump(node, _jumps(node) & {ast.Return})
        head = self.expression(node.iter if isinstance(node, ast.For) else node.test)
        targets = ast.walk(node.target) if isinstance(node, ast.For) else ()
        self._counters |= {name.id for name in targets if isinstance(name, ast.Name)}
        body = self.block(node.body)
        self._counters = outer
        otherwise = self.block(node.orelse) or fill("pass", node)
        if isinstance(node, ast.For):
            text = "for TARGET in F.trips(HEAD): BODY\nelse:\n RETURNS\n if not F.leaves(FLAG): ELSE"
        else:
            text = "while HEAD:\n if F.ran_compiled():\n  RETURNS\n  if F.leaves(FLAG): break\n  continue\n BODY\nelse: ELSE"
        at = node.iter if isinstance(node, ast.For) else node.test
        target = getattr(node, "target", None)
        loop = fill(
            text, at, TARGET=target, HEAD=head, BODY=body, RETURNS=returns, FLAG=BROKE, ELSE=otherwise
        )
        return fill("with F.loop(N): LOOP", at, N=number, LOOP=loop)

    def _hold(self, at: ast.AST) -> tuple[ast.expr, ast.expr, ast.expr]:
        """A slot for an intermediate value: to store, to load, and to load for the last time."""
        number = next(self._held)
        load = _fill("F.held[N]", at, N=number)
        return _changed(load, ctx=ast.Store()), load, _fill("F.held.pop(N)", at, N=number)

    def _assign(self, targets: list[ast.expr], value: ast.expr, at: ast.stmt) -> list[ast.stmt]:
        match targets:
            case _ if not any(
                isinstance(part, ast.Subscript) for target in targets for part in ast.walk(target)
            ):
                pass
            case [ast.Subscript(container, key)]:
                return self._store(value, self.expression(container), self._key(key), at)
            case [ast.Tuple(parts) | ast.List(parts) as target] if not any(
                isinstance(p, ast.Starred) for p in parts
            ):
                slots = [self._hold(at) for _ in parts]
                unpack = fill("T = V", at, T=_changed(target, elts=[slot[0] for slot in slots]), V=value)
                return unpack + [
                    s
                    for part, slot in zip(parts, slots, strict=True)
                    for s in self._assign([part], slot[2], at)
                ]
            case [*others, last] if others:
                store, load, take = self._hold(at)
                each = [s for target in others for s in self._assign([target], load, at)]
                return fill("T = V", at, T=store, V=value) + each + self._assign([last], take, at)
        return [ast.copy_location(ast.Assign(targets, value), at)]

    def _store(self, value: ast.expr, container: ast.expr, key: ast.expr, at: ast.stmt) -> list[ast.stmt]:
        number = self._operation(Operation.STORE, fill("operand_1[operand_2] = operand_0", at))
        text = "if not F.operated(N, V, C, K):\n F.take()[F.take()] = F.take()\n F.after(F.pending, None)"
        return fill(text, at, N=number, V=value, C=container, K=key)

    def _augment(self, node: ast.AugAssign) -> list[ast.stmt]:
        def updated(current: ast.expr) -> ast.expr:
            target, value = ast.Name("operand_0", ast.Store()), _fill("operand_1", node)
            statement = _changed(node, target=ast.copy_location(target, node), value=value)
            number = self._operation(Operation.ARITHMETIC, [statement, *fill("return operand_0", node)])
            name = _IN_PLACE.get(type(node.op), "i" + type(node.op).__name__.lower().removeprefix("bit"))
            in_python = _fill(f"F.operator.{name}(F.take(), F.take())", node)
            return self._either(number, [current, self.expression(node.value)], in_python, node)

        match node.target:
            case ast.Subscript(container, key):
                (keep, load, take), (keep_key, load_key, take_key) = self._hold(node), self._hold(node)
                first = fill(
                    "A = C\nB = K", node, A=keep, C=self.expression(container), B=keep_key, K=self._key(key)
                )
                return first + self._store(
                    updated(self._load(load, load_key, node.target)), take, take_key, node
                )
            case ast.Attribute(owner):
                keep, load, take = self._hold(node)
                value = updated(_changed(node.target, value=load, ctx=ast.Load()))
                return fill(
                    "A = O\nT = V",
                    node,
                    A=keep,
                    O=self.expression(owner),
                    T=_changed(node.target, value=take),
                    V=value,
                )
        return fill("T = V", node, T=node.target, V=updated(_changed(node.target, ctx=ast.Load())))

    def _operation(self, operation: Operation, statements: list[ast.stmt]) -> int:
        self._script.sites.append(Site(Region(self._script.filename, statements)))
        self._script.operations[len(self._script.sites) - 1] = operation
        return len(self._script.sites) - 1

    def _either(self, number: int, operands: list[ast.expr], in_python: ast.expr, at: ast.AST) -> ast.expr:
        return _fill(
            "F.take() if F.operated(N, OPERANDS) else F.after(F.pending, PYTHON)",
            at,
            N=number,
            OPERANDS=operands,
            PYTHON=in_python,
        )

    def _key(self, key: ast.expr, in_scope: bool = True) -> ast.expr:
        return _fill("F.key[K]", key, K=self.expression(key, in_scope))

    def _load(self, container: ast.expr, key: ast.expr, at: ast.expr) -> ast.expr:
        number = self._operation(Operation.LOAD, fill("return operand_0[operand_1]", at))
        return self._either(number, [container, key], _fill("F.take()[F.take()]", at), at)

    def expression(self, node: ast.expr, in_scope: bool = True) -> ast.expr:
        """`in_scope`: the frame can see the variables, which it cannot inside a comprehension."""
        if not self._offers:
            return self.watched(node)
        taken_apart = self._taken_apart(node, in_scope)
        nested = any(isinstance(inner, _OPERATIONS) for inner in ast.walk(node) if inner is not node)
        if not (
            in_scope and nested and isinstance(node, (*_OPERATIONS, ast.BoolOp, ast.IfExp, ast.ListComp))
        ):
            return taken_apart
        return _fill(
            "F.take() if F.evaluated(N) else PARTS",
            node,
            N=self._site(fill("return E", node, E=node)),
            PARTS=taken_apart,
        )

    def _taken_apart(self, node: ast.expr, in_scope: bool) -> ast.expr:
        match node:
            case ast.Subscript(container, key, ast.Load()):
                return self._load(self.expression(container, in_scope), self._key(key, in_scope), node)
            case (
                ast.UnaryOp(ast.Not())
                | ast.UnaryOp(_, ast.Constant())
                | ast.Compare(_, [ast.Is() | ast.IsNot()])
            ):
                pass
            case ast.BinOp() | ast.UnaryOp() | ast.Compare(_, [_]) | ast.Call():
                return self._single(node, in_scope)
            case ast.Lambda() | ast.GeneratorExp():
                return node
            case ast.JoinedStr():
                return self.watched(node)
        return _map_children(
            node, lambda child: self.expression(child, in_scope and not isinstance(node, _COMPREHENSIONS))
        )

    def _single(self, node: ast.expr, in_scope: bool) -> ast.expr:
        operands: list[ast.expr] = []

        def operand(child: ast.expr) -> ast.expr:
            if isinstance(child, ast.GeneratorExp):  # As an argument, it is almost always used up at once.
                operands.append(_map_children(child, lambda part: self.expression(part, False)))
            else:
                operands.append(self.expression(child, in_scope))
            return _fill(f"operand_{len(operands) - 1}", child)

        symbolic = _map_children(node, operand)
        operation = Operation.CALL if isinstance(node, ast.Call) else Operation.ARITHMETIC
        number = self._operation(operation, fill("return E", node, E=symbolic))
        if isinstance(node, ast.Call):
            symbolic.written_as = self._script.callees[number] = ast.unparse(node.func)
        return self._either(
            number, operands, _map_children(node, lambda child: _fill("F.take()", child)), node
        )

    def watched(self, node: ast.expr) -> ast.expr:
        """The expression as it is, except that the user's functions are opened."""
        if isinstance(node, ast.Lambda | ast.GeneratorExp):
            return node
        rewritten = _map_children(node, self.watched)
        if isinstance(node, ast.Call):
            rewritten.func = _fill("F.callee(E)", node.func, E=rewritten.func)
        return rewritten  # type: ignore[no-any-return]


def _map_children(node: Any, transform: Any) -> Any:
    """A copy with each operand transformed, in the order of evaluation."""

    def visit(value: Any) -> Any:
        if isinstance(value, list):
            return [visit(item) for item in value]
        if isinstance(value, ast.Starred | ast.keyword | ast.comprehension):
            return _map_children(value, transform)
        is_target = isinstance(getattr(value, "ctx", None), ast.Store)
        return transform(value) if isinstance(value, ast.expr) and not is_target else value

    return _changed(node, **{name: visit(value) for name, value in ast.iter_fields(node)})
